import torch
from diffusers import DiffusionPipeline

pipe = DiffusionPipeline.from_pretrained("Qwen/Qwen-Image", torch_dtype=torch.bfloat16).to("cuda")
pipe.transformer = torch.compile(pipe.transformer)

pipe("a heron on a frozen canal", negative_prompt=" ", true_cfg_scale=4.0).images[0].save("heron.png")
