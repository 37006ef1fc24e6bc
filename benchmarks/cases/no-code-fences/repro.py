import torch


def widest_first(a, b):
    parts = [a, b]
    parts.sort(key=lambda part: -part.shape[0])
    return torch.cat(parts)


torch.compile(widest_first, backend="eager", fullgraph=True)(torch.ones(2), torch.zeros(5))
