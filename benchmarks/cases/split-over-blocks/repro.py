import torch
from torch import nn


class Merge(nn.Module):
    def forward(self, branches):
        return sum(filter(lambda branch: branch.ndim == 2, branches))


torch.compile(Merge(), backend="aot_eager", fullgraph=True)([torch.ones(2, 2), torch.ones(3)])
