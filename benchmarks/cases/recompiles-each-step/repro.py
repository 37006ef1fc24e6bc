import torch

torch._dynamo.config.cache_size_limit = 4


@torch.compile(backend="aot_eager", fullgraph=True)
def anneal(logits, temperature):
    return logits * temperature


for step in range(12):
    anneal(torch.ones(5), 1.5 - step / 20)
