import torch
from diffusers import LTXPipeline
from diffusers.utils import export_to_video

pipe = LTXPipeline.from_pretrained("Lightricks/LTX-Video", torch_dtype=torch.bfloat16).to("cuda")
pipe.transformer = torch.compile(pipe.transformer, fullgraph=True)

video = pipe("a heron on a frozen canal", height=512, width=768, num_frames=161).frames[0]
export_to_video(video, "heron.mp4", fps=24)
