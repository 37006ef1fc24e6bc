import torch
from torch import nn

# Nothing is compiled here, and it still fails.
net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Linear(144, 10))
net(torch.randn(2, 1, 8, 8))
