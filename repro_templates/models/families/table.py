"""Every family with its variants, in the order in which a model's id is tried against them.

A part has the real model's options, where they differ from its class's defaults and outlive shrinking.
"""

from __future__ import annotations

from dataclasses import replace

from repro_templates.harness.request import Json
from repro_templates.models.families.spec import Family, Part, clip, flow, part, unet_blocks, vae

PLAIN, CROSS = "DownBlock2D", "CrossAttnDownBlock2D"
BETAS: Json = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
SD_SCHEDULE: Json = {**BETAS, "steps_offset": 1, "clip_sample": False, "set_alpha_to_one": False}
T5_XXL = part("T5EncoderModel", d_model=4096, feed_forward_proj="gated-gelu")
VAE_16: Json = {
    "latent_channels": 16,
    "sample_size": 1024,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
}

SD = Family(
    r"stable-diffusion|sd-?v?1|sd-controlnet|dreamshaper|realistic.?vision",
    "StableDiffusionPipeline",
    {
        "unet": part("UNet2DConditionModel", sample_size=64, cross_attention_dim=768),
        "controlnet": part("ControlNetModel", cross_attention_dim=768),
        "vae": vae(sample_size=512),
        "text_encoder": clip(768),
        "scheduler": part("PNDMScheduler", skip_prk_steps=True, **SD_SCHEDULE),
    },
    prefix="StableDiffusion",
    size=(512, 512),
)
SD2_UNET: Json = {"cross_attention_dim": 1024, "use_linear_projection": True}
SD2 = SD.variant(
    r"stable-diffusion-2|sd-turbo|sd-?2",
    unet=SD2_UNET,
    controlnet=SD2_UNET,
    text_encoder=clip(1024),
    scheduler=part("DDIMScheduler", **SD_SCHEDULE),
)
UPSCALER = SD2.variant(
    r"x4-upscaler",
    "StableDiffusionUpscalePipeline",
    unet={"in_channels": 7, "num_class_embeds": 1000, **unet_blocks(PLAIN, CROSS, CROSS, CROSS)},
    vae=vae(3, scaling_factor=0.08333, sample_size=256),
    low_res_scheduler=part("DDPMScheduler", beta_schedule="scaled_linear"),
)

XL_UNET: Json = {
    **unet_blocks(PLAIN, CROSS, CROSS),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
SDXL = Family(
    r"sd.?xl|diffusion-xl|ssd-1b|playground-v2|(juggernaut|realvis|animagine|dreamshaper|pony).*xl",
    "StableDiffusionXLPipeline",
    {
        "unet": part("UNet2DConditionModel", sample_size=128, **XL_UNET),
        "controlnet": part("ControlNetModel", **XL_UNET),
        "vae": vae(sample_size=1024, scaling_factor=0.13025),
        "text_encoder": clip(768),
        "text_encoder_2": clip(1280, "CLIPTextModelWithProjection"),
        "scheduler": part("EulerDiscreteScheduler", timestep_spacing="leading", **SD_SCHEDULE),
    },
    prefix="StableDiffusionXL",
)
REFINER = SDXL.variant(
    r"(sd)?xl.refiner",
    "StableDiffusionXLImg2ImgPipeline",
    {"requires_aesthetics_score": True, "force_zeros_for_empty_prompt": False},
    unet={"cross_attention_dim": 1280, "projection_class_embeddings_input_dim": 2560},
    text_encoder=None,
)

SD3 = Family(
    r"stable-diffusion-3|sd3",
    "StableDiffusion3Pipeline",
    {
        "transformer": part("SD3Transformer2DModel", pos_embed_max_size=192),
        "controlnet": part("SD3ControlNetModel", pos_embed_max_size=192),
        "vae": vae(scaling_factor=1.5305, shift_factor=0.0609, **VAE_16),
        "text_encoder": clip(768, "CLIPTextModelWithProjection"),
        "text_encoder_2": clip(1280, "CLIPTextModelWithProjection"),
        "text_encoder_3": T5_XXL,
        "scheduler": flow(shift=3.0),
    },
    prefix="StableDiffusion3",
)

FLUX = Family(
    r"flux(?!.?2)",
    "FluxPipeline",
    {
        "transformer": part("FluxTransformer2DModel", guidance_embeds=True),
        "controlnet": part("FluxControlNetModel", guidance_embeds=True, num_single_layers=0),
        "vae": vae(scaling_factor=0.3611, shift_factor=0.1159, **VAE_16),
        "text_encoder": clip(768),
        "text_encoder_2": T5_XXL,
        "scheduler": flow(shift=3.0, use_dynamic_shifting=True),
    },
    prefix="Flux",
)

PIXART = Family(
    r"pixart",
    "PixArtAlphaPipeline",
    {
        # Spelled out, for the releases in which the general class served.
        "transformer": part(
            "PixArtTransformer2DModel Transformer2DModel",
            sample_size=128,
            patch_size=2,
            in_channels=4,
            out_channels=8,
            caption_channels=4096,
            attention_bias=True,
            num_embeds_ada_norm=1000,
            norm_type="ada_norm_single",
            norm_elementwise_affine=False,
            activation_fn="gelu-approximate",
        ),
        "vae": vae(sample_size=768),
        "text_encoder": T5_XXL,
        "scheduler": part("DPMSolverMultistepScheduler"),
    },
    prefix="PixArt",
)

IF_SCHEDULER = part(
    "DDPMScheduler", beta_schedule="squaredcos_cap_v2", variance_type="learned_range", thresholding=True
)
IF = Family(
    r"if-i-",
    "IFPipeline",
    {
        "unet": part(
            "UNet2DConditionModel",
            **unet_blocks("ResnetDownsampleBlock2D", *["SimpleCrossAttnDownBlock2D"] * 3),
            sample_size=64,
            in_channels=3,
            out_channels=6,
            encoder_hid_dim=4096,
            mid_block_type="UNetMidBlock2DSimpleCrossAttn",
            addition_embed_type="text",
            act_fn="gelu",
            cross_attention_norm="group_norm",
            resnet_time_scale_shift="scale_shift",
        ),
        "text_encoder": T5_XXL,
        "scheduler": IF_SCHEDULER,
    },
    prefix="IF",
    size=(64, 64),
)
IF_II = IF.variant(
    r"if-ii-",
    "IFSuperResolutionPipeline",
    unet={"sample_size": 256, "in_channels": 6, "class_embed_type": "timestep"},
    image_noising_scheduler=part("DDPMScheduler", beta_schedule="squaredcos_cap_v2"),
)

WAN = Family(
    r"wan",
    "WanPipeline",
    {
        "transformer": part("WanTransformer3DModel"),
        "vae": part("AutoencoderKLWan"),
        "text_encoder": part("UMT5EncoderModel", d_model=4096),
        "scheduler": part(
            "UniPCMultistepScheduler", prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
    },
    prefix="Wan",
)

COGVIDEOX = Family(
    r"cogvideox",
    "CogVideoXPipeline",
    {
        "transformer": part("CogVideoXTransformer3DModel", use_rotary_positional_embeddings=True),
        "vae": part("AutoencoderKLCogVideoX"),
        "text_encoder": T5_XXL,
        "scheduler": part(
            "CogVideoXDDIMScheduler",
            prediction_type="v_prediction",
            timestep_spacing="trailing",
            clip_sample=False,
            rescale_betas_zero_snr=True,
        ),
    },
    prefix="CogVideoX",
    size=(480, 720),
)

HUNYUAN_VIDEO = Family(
    r"hunyuan.?video",
    "HunyuanVideoPipeline",
    {
        "transformer": part("HunyuanVideoTransformer3DModel"),
        "vae": part("AutoencoderKLHunyuanVideo"),
        "text_encoder": part("LlamaModel", hidden_size=4096, num_key_value_heads=8),
        "text_encoder_2": clip(768),
        "scheduler": flow(shift=7.0),
    },
    prefix="HunyuanVideo",
)

LTX = Family(
    r"ltx.?video",
    "LTXPipeline",
    {
        "transformer": part("LTXVideoTransformer3DModel"),
        "vae": part("AutoencoderKLLTXVideo"),
        "text_encoder": T5_XXL,
        "scheduler": flow(use_dynamic_shifting=True, base_shift=0.95, max_shift=2.05, shift_terminal=0.1),
    },
    prefix="LTX",
    multiple=32,
)

QWEN_IMAGE = Family(
    r"qwen.?image",
    "QwenImagePipeline",
    {
        "transformer": part("QwenImageTransformer2DModel"),
        "controlnet": part("QwenImageControlNetModel"),
        "vae": part("AutoencoderKLQwenImage"),
        "text_encoder": part(
            "Qwen2_5_VLForConditionalGeneration",
            hidden_size=3584,
            num_attention_heads=28,
            num_key_value_heads=4,
            rope_scaling={"type": "mrope", "mrope_section": [16, 24, 24]},
        ),
        "scheduler": flow(use_dynamic_shifting=True, max_shift=0.9, shift_terminal=0.02),
    },
    prefix="QwenImage",
)

DDPM = Family(
    r"ddpm",
    "DDPMPipeline",
    {"unet": part("UNet2DModel", sample_size=32), "scheduler": part("DDPMScheduler")},
    prefix="DD",
)


AURA_FLOW = Family(
    r"aura.?flow",
    "AuraFlowPipeline",
    {
        "transformer": part("AuraFlowTransformer2DModel", pos_embed_max_size=9216),
        "vae": vae(sample_size=1024, scaling_factor=0.13025),
        "text_encoder": part("UMT5EncoderModel", d_model=2048),
        "scheduler": flow(shift=1.73),
    },
    prefix="AuraFlow",
)

DIT = Family(
    r"dit-xl",
    "DiTPipeline",
    {
        "transformer": part(
            "DiTTransformer2DModel Transformer2DModel",
            sample_size=32,
            patch_size=2,
            in_channels=4,
            out_channels=8,
            attention_bias=True,
            num_embeds_ada_norm=1000,
            norm_type="ada_norm_zero",
            norm_elementwise_affine=False,
            activation_fn="gelu-approximate",
        ),
        "vae": vae(sample_size=256),
        "scheduler": part("DDIMScheduler", clip_sample=False),
    },
    prefix="DiT",
)

HUNYUAN_DIT = Family(
    r"hunyuan.?dit",
    "HunyuanDiTPipeline",
    {
        "transformer": part("HunyuanDiT2DModel", in_channels=4, patch_size=2, sample_size=128),
        "vae": vae(sample_size=1024, scaling_factor=0.13025),
        "text_encoder": part("BertModel", hidden_size=1024, num_attention_heads=16),
        "text_encoder_2": part("T5EncoderModel", d_model=2048, feed_forward_proj="gated-gelu"),
        "scheduler": part("DDPMScheduler", prediction_type="v_prediction", **SD_SCHEDULE),
    },
    prefix="HunyuanDiT",
)

LUMINA_2 = Family(
    r"lumina.?(image.?)?2",
    "Lumina2Pipeline",
    {
        "transformer": part("Lumina2Transformer2DModel", cap_feat_dim=2304),
        "vae": vae(scaling_factor=0.3611, shift_factor=0.1159, **VAE_16),
        "text_encoder": part("Gemma2Model"),
        "scheduler": flow(shift=6.0),
    },
    prefix="Lumina2",
)

STABLE_VIDEO = Family(
    r"stable-video-diffusion",
    "StableVideoDiffusionPipeline",
    {
        "unet": part("UNetSpatioTemporalConditionModel", sample_size=96),
        "vae": Part("AutoencoderKLTemporalDecoder", vae(sample_size=768).config),
        "image_encoder": part("CLIPVisionModelWithProjection", projection_dim=1024, patch_size=14),
        "feature_extractor": part("CLIPImageProcessor"),
        "scheduler": part(
            "EulerDiscreteScheduler",
            prediction_type="v_prediction",
            timestep_type="continuous",
            use_karras_sigmas=True,
            **BETAS,
        ),
    },
    prefix="StableVideoDiffusion",
    size=(576, 1024),
)

TEXT_TO_VIDEO = Family(
    r"text-to-video-ms|zeroscope",
    "TextToVideoSDPipeline",
    {
        "unet": part("UNet3DConditionModel", sample_size=32),
        "vae": vae(sample_size=512),
        "text_encoder": clip(1024),
        "scheduler": part("DDIMScheduler", **SD_SCHEDULE),
    },
    prefix="TextToVideoSD",
    size=(256, 256),
)

RARER = [AURA_FLOW, DIT, HUNYUAN_DIT, LUMINA_2, STABLE_VIDEO, TEXT_TO_VIDEO]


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
    replace(IF_II, size=(256, 256)),
    IF,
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
    HUNYUAN_VIDEO,
    LTX,
    QWEN_IMAGE,
    SD3.variant(r"3\.5.medium", transformer={"qk_norm": "rms_norm", "dual_attention_layers": [0]}),
    SD3.variant(r"(stable-diffusion-|sd)3\.5", transformer={"qk_norm": "rms_norm"}),
    SD3.variant(r"taesd3", vae=part("AutoencoderTiny", latent_channels=16)),
    SD3,
    REFINER,
    SDXL.variant(r"(sd)?xl.*inpainting", "StableDiffusionXLInpaintPipeline", unet={"in_channels": 9}),
    SDXL.variant(r"sdxl-vae-fp16-fix", vae={"force_upcast": False}),
    SDXL.variant(r"lcm-sdxl", unet={"time_cond_proj_dim": 256}),
    SDXL,
    DDPM,
    UPSCALER,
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
