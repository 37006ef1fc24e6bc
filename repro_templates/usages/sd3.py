import torch
from diffusers import StableDiffusion3Pipeline

pipe = StableDiffusion3Pipeline.from_pretrained(
    "stabilityai/stable-diffusion-3-medium-diffusers", torch_dtype=torch.float16
).to("cuda")
pipe.transformer = torch.compile(pipe.transformer, mode="reduce-overhead", fullgraph=True)

pipe("a heron on a frozen canal", height=1024, width=1024).images[0].save("heron.png")
