"""Every family with its variants, in the order in which a model's id is tried against them."""

from __future__ import annotations

from dataclasses import replace

from repro_templates.models import families
from repro_templates.models.families import COGVIDEOX, FLUX, PIXART, SD, SD2, SD3, SDXL, WAN
from repro_templates.models.family import flow, part
from repro_templates.models.rarer_families import RARER

SD2_INPAINTING = r"stable-diffusion-2.*inpaint(ing)?"
FAMILIES = [
    *RARER,
    FLUX.variant(r"flux.*schnell", transformer={"guidance_embeds": False}, scheduler=flow()),
    FLUX.variant(r"flux.*fill", "FluxFillPipeline", transformer={"in_channels": 384, "out_channels": 64}),
    FLUX.variant(
        r"flux.1-(canny|depth)-dev$",
        "FluxControlPipeline",
        transformer={"in_channels": 128, "out_channels": 64},
    ),
    FLUX.variant(r"flux.*kontext", "FluxKontextPipeline"),
    FLUX.variant(r"flux.*union(?!.*2\.0)", controlnet={"num_mode": 10, "num_single_layers": 10}),
    FLUX.variant(r"taef1", vae=part("AutoencoderTiny", latent_channels=16)),
    FLUX,
    PIXART.variant(r"pixart.*sigma", "PixArtSigmaPipeline", transformer={"use_additional_conditions": False}),
    PIXART.variant(r"pixart.*512", transformer={"sample_size": 64}),
    PIXART,
    replace(families.IF_II, size=(256, 256)),
    families.IF,
    WAN.variant(
        r"wan2\.2.*i2v-a14b",
        "WanImageToVideoPipeline",
        {"boundary_ratio": 0.9},
        transformer={"in_channels": 36},
        transformer_2=part("WanTransformer3DModel", in_channels=36),
    ),
    WAN.variant(r"wan2\.2.*a14b", "", {"boundary_ratio": 0.875}, transformer_2=WAN.parts["transformer"]),
    WAN.variant(
        r"wan.*[^t]i2v",
        "WanImageToVideoPipeline",
        transformer={"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120},
        image_encoder=part("CLIPVisionModel", hidden_size=1280, num_attention_heads=16, patch_size=14),
        image_processor=part("CLIPImageProcessor"),
    ),
    WAN,
    COGVIDEOX.variant(
        r"cogvideox.*i2v",
        "CogVideoXImageToVideoPipeline",
        transformer={"in_channels": 32, "use_learned_positional_embeddings": True},
    ),
    COGVIDEOX.variant(r"cogvideox1\.5", transformer={"patch_size_t": 2, "patch_bias": False}),
    COGVIDEOX.variant(r"cogvideox-2b", transformer={"use_rotary_positional_embeddings": False}),
    COGVIDEOX,
    families.HUNYUAN_VIDEO,
    families.LTX,
    families.QWEN_IMAGE,
    SD3.variant(r"3\.5.medium", transformer={"qk_norm": "rms_norm", "dual_attention_layers": [0]}),
    SD3.variant(r"(stable-diffusion-|sd)3\.5", transformer={"qk_norm": "rms_norm"}),
    SD3.variant(r"taesd3", vae=part("AutoencoderTiny", latent_channels=16)),
    SD3,
    families.REFINER,
    SDXL.variant(r"(sd)?xl.*inpainting", "StableDiffusionXLInpaintPipeline", unet={"in_channels": 9}),
    SDXL.variant(r"sdxl-vae-fp16-fix", vae={"force_upcast": False}),
    SDXL.variant(r"lcm-sdxl", unet={"time_cond_proj_dim": 256}),
    SDXL,
    families.DDPM,
    families.UPSCALER,
    SD2.variant(SD2_INPAINTING, "StableDiffusionInpaintPipeline", unet={"in_channels": 9}),
    SD2,
    SD.variant(r"stable-diffusion.*inpaint(ing)?", "StableDiffusionInpaintPipeline", unet={"in_channels": 9}),
    SD.variant(r"instruct-pix2pix", "StableDiffusionInstructPix2PixPipeline", unet={"in_channels": 8}),
    SD.variant(
        r"lcm.dreamshaper",
        "LatentConsistencyModelPipeline",
        unet={"time_cond_proj_dim": 256},
        scheduler=part("LCMScheduler"),
    ),
    SD.variant(r"taesd(xl)?", vae=part("AutoencoderTiny", latent_channels=4)),
    SD,
]
