import torch
from ranker_internal.models import load_ranker

ranker = torch.compile(load_ranker("prod-v7"), backend="aot_eager", fullgraph=True)
ranker(torch.load("failing_batch.pt"))
