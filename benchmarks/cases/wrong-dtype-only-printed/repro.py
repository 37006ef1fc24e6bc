import torch


def positions():
    return torch.full((3, 4), 2).cumsum(1, dtype=torch.float32)


torch.testing.assert_close(torch.compile(positions)(), positions())
