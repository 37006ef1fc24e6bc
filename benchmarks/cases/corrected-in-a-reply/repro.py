import torch


def pool(x, axes):
    if 1 in map(abs, axes):
        return x.mean(-1)
    return x


torch.compile(pool, backend="eager", fullgraph=True)(torch.ones(4, 5), [-1])
