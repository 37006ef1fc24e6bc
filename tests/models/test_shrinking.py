import pytest
from hypothesis import given
from hypothesis import strategies as st

from repro_templates.models import language
from repro_templates.models.context import Sizes, StandInContext
from repro_templates.models.diffusion.shrink import ENTRIES, guess, unet
from repro_templates.models.families import FAMILIES, family_of_pipeline, part_for
from repro_templates.models.live_code import LiveCode


def context_of(script):
    context = StandInContext("tiny", [])
    context.script = LiveCode(script)
    return context


@pytest.mark.parametrize(
    ("model", "pipeline"),
    [
        ("CompVis/stable-diffusion-v1-4", "StableDiffusionPipeline"),
        ("stabilityai/sdxl-turbo", "StableDiffusionXLPipeline"),
        ("stabilityai/stable-diffusion-xl-refiner-1.0", "StableDiffusionXLImg2ImgPipeline"),
        ("stabilityai/stable-diffusion-3.5-large", "StableDiffusion3Pipeline"),
        ("PixArt-alpha/PixArt-Sigma-XL-2-1024-MS", "PixArtSigmaPipeline"),
        ("DeepFloyd/IF-II-L-v1.0", "IFSuperResolutionPipeline"),
        ("Wan-AI/Wan2.1-I2V-14B-480P-Diffusers", "WanImageToVideoPipeline"),
        ("black-forest-labs/FLUX.2-dev", None),
        ("someone/swan-lake", None),
        ("wangqixun/YamerMIX_v8", None),
        ("wangqixun/sdxl-base", "StableDiffusionXLPipeline"),
        ("flux-fans/dreamshaper-8", "StableDiffusionPipeline"),
        ("https://huggingface.co/wan/mix/blob/main/sd_xl_base.safetensors", "StableDiffusionXLPipeline"),
        ("/home/wan/models/sd3", "StableDiffusion3Pipeline"),
        ("someone/wanderer-i2v", None),
        ("someone/influx", None),
        ("someone/AnimeFluxDev", "FluxPipeline"),
        ("SG161222/RealVisXL_V4.0", "StableDiffusionXLPipeline"),
        ("DeepFloyd/IF-I-XL-v1.0", "IFPipeline"),
        ("runwayml/stable-diffusion-inpainting", "StableDiffusionInpaintPipeline"),
        ("someone/sdxl-inpainting", "StableDiffusionXLInpaintPipeline"),
    ],
)
def test_an_id_tells_the_pipeline(model, pipeline):
    assert getattr(family_of_pipeline(None, model), "pipeline", None) == pipeline


@pytest.mark.parametrize("name", ["StableDiffusionXLPipeline", "StableDiffusionXLImg2ImgPipeline"])
def test_an_unknown_id_gets_the_plain_family_of_its_class(name):
    assert (
        family_of_pipeline(type(name, (), {"__module__": "diffusers.pipelines"}), "me/mine")
        is FAMILIES["sdxl"]
    )


@pytest.mark.parametrize(
    ("script", "width"),
    [
        ("StableDiffusionXLControlNetPipeline()", 2048),
        ('load("stabilityai/stable-diffusion-2-1")', 1024),
        ("", 768),
        (
            'picture.save("out/sdxl.png")  # StableDiffusionXLControlNetPipeline, "stabilityai/sdxl-turbo"',
            768,
        ),
    ],
)
def test_a_controlnet_of_unknown_id_fits_the_rest_of_the_script(script, width):
    assert part_for("ControlNetModel", "me/mine", "", LiveCode(script)).config["cross_attention_dim"] == width


@pytest.mark.parametrize(("model", "channels"), [("taef1", 16), ("taesd3", 16), ("taesdxl", 4), ("mine", 4)])
def test_a_tiny_autoencoder_has_the_latents_of_its_family(model, channels):
    assert part_for("AutoencoderTiny", f"me/{model}", "", LiveCode("")).config["latent_channels"] == channels


def test_every_model_of_a_common_family_has_an_entry():
    names = ("unet", "transformer", "vae", "controlnet")
    common = list(FAMILIES.values())[6:]
    parts = [family.parts[name] for family in common for name in names if name in family.parts]
    assert {name for part in parts for name in part.classes.split()} <= ENTRIES.keys()


@pytest.mark.parametrize(
    ("script", "width"), [("pipe('a cat')", 128), ("unet(torch.randn(2, 77, 2048))", 2048)]
)
def test_a_unet_keeps_each_kind_of_block_and_the_width_of_the_scripts_inputs(script, width):
    tiny = unet(FAMILIES["sdxl"].parts["unet"].config, context_of(script))
    assert tiny["down_block_types"] == ["DownBlock2D", "CrossAttnDownBlock2D"]
    assert tiny["up_block_types"] == ["CrossAttnUpBlock2D", "UpBlock2D"]
    assert tiny["cross_attention_dim"] == width


@pytest.mark.parametrize(("script", "width"), [("", 64), ("model.head = nn.Linear(1152, 2)", 1152)])
def test_a_language_model_keeps_the_options_that_steer_its_code(script, width):
    real = {"hidden_size": 1152, "num_attention_heads": 16, "num_key_value_heads": 8, "num_hidden_layers": 6}
    real |= {"layer_types": ["sliding"] * 5 + ["full"], "sliding_window": 512, "vocab_size": 32000}
    tiny = language.shrink(real, context_of(script), component=False)
    assert (tiny["hidden_size"], tiny["sliding_window"], tiny["vocab_size"]) == (width, 512, 32000)
    assert tiny["layer_types"] == ["sliding", "full"]
    assert 1 < tiny["num_key_value_heads"] < tiny["num_attention_heads"]


@pytest.mark.parametrize(
    ("real", "changed"),
    [
        (
            {"num_attention_heads": 12, "attention_head_dim": 256, "caption_projection_dim": 3072},
            {"num_attention_heads": 2, "caption_projection_dim": 512},
        ),
        (
            {"dim": 3840, "n_heads": 30, "n_kv_heads": 10, "n_layers": 30, "axes_dims": [32, 48, 48]},
            {"dim": 256, "n_heads": 2, "n_kv_heads": 1, "n_layers": 2},
        ),
        (
            {"down_block_types": list("AAB"), "block_out_channels": [320] * 3, "cross_attention_dim": 1024},
            {"down_block_types": list("AB"), "block_out_channels": [64, 64]},
        ),
        ({"block_out_channels": [128] * 3, "latent_channels": 12}, {"block_out_channels": [32] * 3}),
    ],
)
def test_a_guess_keeps_heads_and_inputs_as_wide_as_they_were(real, changed):
    assert real | guess(real, context_of("model(torch.randn(1))")) == real | changed


@given(st.lists(st.integers(1, 64).map(lambda n: 32 * n), max_size=12), st.sampled_from([16, 32]))
def test_sizes_are_equal_exactly_where_they_were(real, multiple):
    sizes = Sizes()
    small = [sizes.side(each, multiple, in_latents=True, keeps_remainder=False) for each in real]
    assert len(set(real)) == len(set(small)) == len(set(zip(real, small, strict=True)))
    assert all(each % multiple == 0 for each in small)


@given(st.lists(st.integers(1, 129), max_size=8))
def test_numbers_of_frames_are_equal_exactly_where_they_were(real):
    few = list(map(Sizes().frames, real))
    assert len(set(real)) == len(set(few)) == len(set(zip(real, few, strict=True)))


def test_latents_that_a_unet_cannot_halve_stay_so():
    sides = [Sizes().side(real, 16, in_latents=True, keeps_remainder=True) for real in (512, 520)]
    assert [side // 8 % 2 for side in sides] == [0, 1]
