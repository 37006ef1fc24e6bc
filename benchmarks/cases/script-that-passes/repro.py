import torch


def weigh(heads, weights):
    return sum(head * weight for head, weight in zip(heads, weights, strict=True))


inputs = [torch.ones(3), torch.arange(3.0)], [0.25, 0.75]
torch.testing.assert_close(torch.compile(weigh, backend="eager", fullgraph=True)(*inputs), weigh(*inputs))
