import torch
from diffusers import FluxTransformer2DModel

model = FluxTransformer2DModel.from_pretrained(
    "black-forest-labs/FLUX.1-schnell", subfolder="transformer", torch_dtype=torch.bfloat16
).to("cuda")
model = torch.compile(model, fullgraph=True)

like = {"device": "cuda", "dtype": torch.bfloat16}
with torch.no_grad():
    model(
        hidden_states=torch.randn(1, 1024, 64, **like),
        encoder_hidden_states=torch.randn(1, 256, 4096, **like),
        pooled_projections=torch.randn(1, 768, **like),
        timestep=torch.tensor([0.5], **like),
        img_ids=torch.zeros(1024, 3, **like),
        txt_ids=torch.zeros(256, 3, **like),
        return_dict=False,
    )
