import torch
from diffusers import DiffusionPipeline

pipe = DiffusionPipeline.from_pretrained(
    "stabilityai/stable-diffusion-xl-base-1.0", torch_dtype=torch.float16
).to("cuda")
pipe.load_lora_weights("nerijs/pixel-art-xl", weight_name="pixel-art-xl.safetensors", adapter_name="pixel")
pipe.fuse_lora()
pipe.unload_lora_weights()
pipe.unet = torch.compile(pipe.unet, mode="reduce-overhead", fullgraph=True)

pipe("a heron on a frozen canal, pixel art").images[0].save("heron.png")
