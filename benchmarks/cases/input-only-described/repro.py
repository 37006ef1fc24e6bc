import torch


def dead_channels(activations):
    alive = torch.empty(0, dtype=torch.bool)
    torch.any(activations > 0, dim=0, out=alive)
    return ~alive


torch.compile(dead_channels, backend="eager", fullgraph=True)(torch.randn(8, 4, 6))
