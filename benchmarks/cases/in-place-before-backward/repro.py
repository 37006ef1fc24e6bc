import torch


def gate(weights):
    opened = weights.tanh()
    opened += 1
    return opened.sum()


# Nothing is compiled here, and it still fails.
gate(torch.randn(4, requires_grad=True)).backward()
