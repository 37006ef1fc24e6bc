import math

import torch


def split_tiles(x, grid):
    tiles = math.prod(map(int, grid.split("x")))
    return x.reshape(tiles, -1)


torch.compile(split_tiles, backend="eager", fullgraph=True)(torch.arange(24.0), "2x3")
