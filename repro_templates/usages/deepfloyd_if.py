import torch
from diffusers import DiffusionPipeline

half = {"variant": "fp16", "torch_dtype": torch.float16}
first = DiffusionPipeline.from_pretrained("DeepFloyd/IF-I-M-v1.0", **half).to("cuda")
second = DiffusionPipeline.from_pretrained("DeepFloyd/IF-II-M-v1.0", text_encoder=None, **half).to("cuda")
first.unet = torch.compile(first.unet, mode="reduce-overhead", fullgraph=True)
second.unet = torch.compile(second.unet, mode="reduce-overhead", fullgraph=True)

wanted, unwanted = first.encode_prompt("a heron on a frozen canal")
text = {"prompt_embeds": wanted, "negative_prompt_embeds": unwanted}
small = first(**text, output_type="pt").images
second(image=small, **text).images[0].save("heron.png")
