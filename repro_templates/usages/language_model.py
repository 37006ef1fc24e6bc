import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

name = "google/gemma-2b"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, torch_dtype=torch.bfloat16).to("cuda")
model.generation_config.cache_implementation = "static"
model.forward = torch.compile(model.forward, mode="reduce-overhead", fullgraph=True)

prompt = tokenizer("A heron stood on the frozen canal and", return_tensors="pt").to("cuda")
print(tokenizer.batch_decode(model.generate(**prompt, max_new_tokens=8)))
