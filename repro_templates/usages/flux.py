import torch
from diffusers import FluxPipeline

pipe = FluxPipeline.from_pretrained("black-forest-labs/FLUX.1-dev", torch_dtype=torch.bfloat16).to("cuda")
pipe.transformer = torch.compile(pipe.transformer, mode="reduce-overhead", fullgraph=True)

pipe("a heron on a frozen canal", height=768, width=1360, guidance_scale=3.5).images[0].save("heron.png")
