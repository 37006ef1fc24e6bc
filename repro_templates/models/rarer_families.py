"""Families whose classes have no entry, and whose real options are not those classes' defaults."""

from __future__ import annotations

from repro_templates.models.families import BETAS, SD_SCHEDULE, VAE_16
from repro_templates.models.family import Family, Part, clip, flow, part, vae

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
