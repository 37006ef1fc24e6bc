import torch


def polynomial(x):
    return (x * x * 0.3 + x) * 1.7 - x


x = torch.linspace(-4, 4, 256, dtype=torch.bfloat16)
eager, compiled, exact = polynomial(x), torch.compile(polynomial)(x), polynomial(x.double())
# The two results differ, but the compiled one is no further from float64 than eager is.
assert not torch.equal(eager, compiled)
assert (compiled - exact).abs().max() <= (eager - exact).abs().max()
