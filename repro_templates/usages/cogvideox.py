import torch
from diffusers import CogVideoXPipeline
from diffusers.utils import export_to_video

pipe = CogVideoXPipeline.from_pretrained("THUDM/CogVideoX-5b", torch_dtype=torch.bfloat16).to("cuda")
pipe.transformer = torch.compile(pipe.transformer, fullgraph=True)

video = pipe("a heron on a frozen canal", guidance_scale=6, num_inference_steps=50).frames[0]
export_to_video(video, "heron.mp4", fps=8)
