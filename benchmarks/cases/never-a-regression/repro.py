import itertools

import torch


def segment_sums(x, edges):
    return torch.stack([x[start:end].sum() for start, end in itertools.pairwise(edges)])


torch.compile(segment_sums, backend="eager", fullgraph=True)(torch.arange(10.0), [0, 3, 7, 10])
