import torch
from diffusers import PixArtAlphaPipeline

pipe = PixArtAlphaPipeline.from_pretrained("PixArt-alpha/PixArt-XL-2-1024-MS", torch_dtype=torch.float16).to(
    "cuda"
)
pipe.transformer = torch.compile(pipe.transformer, mode="reduce-overhead", fullgraph=True)

pipe("a heron on a frozen canal").images[0].save("heron.png")
