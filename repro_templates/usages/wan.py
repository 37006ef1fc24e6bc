import torch
from diffusers import AutoencoderKLWan, WanPipeline
from diffusers.utils import export_to_video

model = "Wan-AI/Wan2.1-T2V-14B-Diffusers"
vae = AutoencoderKLWan.from_pretrained(model, subfolder="vae", torch_dtype=torch.float32)
pipe = WanPipeline.from_pretrained(model, vae=vae, torch_dtype=torch.bfloat16).to("cuda")
pipe.transformer = torch.compile(pipe.transformer, fullgraph=True)

video = pipe("a heron on a frozen canal", num_frames=81, guidance_scale=5.0).frames[0]
export_to_video(video, "heron.mp4", fps=16)
