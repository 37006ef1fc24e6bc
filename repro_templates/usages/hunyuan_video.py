import torch
from diffusers import HunyuanVideoPipeline
from diffusers.utils import export_to_video

pipe = HunyuanVideoPipeline.from_pretrained(
    "hunyuanvideo-community/HunyuanVideo", torch_dtype=torch.bfloat16
).to("cuda")
pipe.transformer = torch.compile(pipe.transformer)

video = pipe("a heron on a frozen canal", height=320, width=512, num_frames=61).frames[0]
export_to_video(video, "heron.mp4", fps=15)
