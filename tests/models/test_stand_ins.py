"""Stand-ins under real libraries, in the sandbox. A script's own assertions end its run if they fail."""

import json
import struct
from textwrap import dedent

import pytest

from workers.script.substitutes import with_generate_compiling

pytestmark = pytest.mark.torch


def assert_clean(observation):
    for run in (observation.eager, observation.compiled):
        assert run.ended == "finished", run.error.traceback if run.error else run.output
    compiled = observation.compiled
    assert (compiled.graphs > 0, compiled.graph_breaks, compiled.recompiles) == (True, [], 0)
    assert observation.comparison.result == "identical"


def test_a_pipeline_compiles_whole_and_every_change_is_noted(observe):
    observation = observe("""
        import torch
        from diffusers import AutoPipelineForImage2Image, FluxImg2ImgPipeline
        from diffusers.utils import load_image

        pipe = AutoPipelineForImage2Image.from_pretrained("black-forest-labs/FLUX.1-dev", variant="fp16")
        assert type(pipe) is FluxImg2ImgPipeline and pipe.transformer.config.guidance_embeds
        pipe.load_lora_weights("someone/style")
        assert pipe.get_active_adapters()
        pipe.fuse_lora()
        pipe.unload_lora_weights()
        pipe.transformer = torch.compile(pipe.transformer, fullgraph=True)
        picture = pipe("a cat", image=load_image("https://example.com/cat.png"), strength=0.5).images[0]
        assert picture.size == (144, 144)
    """)
    assert_clean(observation)
    notes = " ".join(observation.compiled.stand_ins)
    for change in (
        "FLUX.1-dev has tiny",
        "someone/style",
        "cat.png",
        "28 steps",
        "1024 pixels",
        "Tokenizers",
    ):
        assert change in notes


@pytest.mark.parametrize("models", ["tiny", "meta"])
def test_a_bug_of_the_library_shows_on_the_scripts_own_inputs(observe, models):
    script = """
        import torch
        from diffusers import HunyuanVideoTransformer3DModel

        state = torch.get_rng_state()
        model = HunyuanVideoTransformer3DModel.from_pretrained("someone/video", subfolder="transformer")
        assert type(model) is HunyuanVideoTransformer3DModel and torch.equal(state, torch.get_rng_state())
        one, text = torch.ones(1), torch.randn(1, 8, 4096)
        inputs = torch.randn(1, 16, 2, 4, 4), one, text, torch.ones(1, 8), torch.randn(1, 768)
        torch.compile(model.to("cpu"), fullgraph=True)(*inputs, guidance=one)
    """
    observation = observe(script, models)
    if models == "tiny":
        assert observation.eager.ended == "finished"
    error = observation.compiled.error
    assert (error.stage, error.library_function) == ("dynamo", "forward")
    assert "Dynamic slicing" in error.message


@pytest.mark.parametrize(("models", "device", "blocks"), [("tiny", "cpu", 2), ("meta", "meta", 20)])
def test_a_class_without_an_entry_takes_the_scripts_own_inputs(observe, models, device, blocks):
    script = f"""
        import torch
        from diffusers import SanaTransformer2DModel

        model = SanaTransformer2DModel.from_pretrained("someone/sana").to("cpu")
        assert (model.device.type, len(model.transformer_blocks)) == {device, blocks}
        del model.transformer_blocks[1:]
        inputs = torch.randn(1, 32, 8, 8), torch.randn(1, 300, 2304), torch.ones(1)
        assert torch.compile(model, fullgraph=True)(*inputs).sample.shape == (1, 32, 8, 8)
    """
    compiled = observe(script, models).compiled
    assert (compiled.ended, compiled.graphs, compiled.graph_breaks) == ("finished", 1, [])


def test_a_stand_ins_misfit_inside_a_test_case_is_not_the_scripts(observe):
    script = """
        import unittest, torch
        from diffusers import AutoencoderKL

        class Decoding(unittest.TestCase):
            def test_width(self):
                vae = AutoencoderKL.from_pretrained("someone/vae")
                torch.ones(1, 512) @ vae.decoder.conv_in.weight.flatten(1)

        unittest.main()
    """
    assert observe(script).eager.error.type == "NoStandInError"


def test_a_pipeline_of_no_family_is_guessed_from_its_name_and_signature(observe):
    observation = observe("""
        import torch
        from diffusers import DiffusionPipeline

        pipe = DiffusionPipeline.from_pretrained("THUDM/CogView3-Plus-3B")
        assert type(pipe).__name__ == "CogView3PlusPipeline"
        pipe.transformer.norm_out = torch.compile(pipe.transformer.norm_out, fullgraph=True)
        assert pipe("a cat", num_inference_steps=2).images[0].size == (160, 160)
    """)
    assert_clean(observation)


def test_the_hubs_config_steers_the_stand_in(observe, hub_server, make_hub):
    config = {"model_type": "llama", "hidden_size": 4096, "hidden_act": "relu", "vocab_size": 1234}
    hub_server.models["org/model"] = {
        "config.json": json.dumps(config | {"auto_map": {"AutoConfig": "a.B"}}).encode()
    }
    script = """
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained("org/model", trust_remote_code=True, torch_dtype=torch.bfloat16)
assert (model.config.hidden_act, model.dtype) == ("relu", torch.bfloat16) and model.num_parameters() < 10**6
words = AutoTokenizer.from_pretrained("org/model")("three small words", return_tensors="pt")
assert torch.compile(model, fullgraph=True)(**words, use_cache=False).logits.shape == (1, 5, 1234)
"""
    assert_clean(observe(script, mounts=make_hub().mounts(script, weights=False)))


def test_offloading_and_controlnet_work_without_a_gpu(observe):
    observation = observe("""
        import torch
        from diffusers import ControlNetModel, StableDiffusionXLControlNetPipeline
        from huggingface_hub import login

        login("token")
        controlnet = ControlNetModel.from_pretrained("someone/edges")
        pipe = StableDiffusionXLControlNetPipeline.from_single_file("mine.safetensors", controlnet=controlnet)
        pipe.enable_xformers_memory_efficient_attention()
        pipe.enable_model_cpu_offload()
        assert pipe.unet._hf_hook.execution_device == torch.device("cpu")
        pipe.unet.mid_block = torch.compile(pipe.unet.mid_block, fullgraph=True)
        pictures = pipe("a cat", image=torch.ones(1, 3, 512, 768), num_inference_steps=2).images
        assert pictures[0].size == (112, 80)
    """)
    assert_clean(observation)


def test_real_weights_are_the_hubs(observe, hub_server, make_hub):
    config = {"model_type": "gpt2", "vocab_size": 2, "n_embd": 2, "n_head": 1, "n_layer": 1}
    tensor = {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]}
    header = json.dumps({"__metadata__": {"format": "pt"}, "wte.weight": tensor}).encode()
    hub_server.models["org/model"] = {
        "config.json": json.dumps(config).encode(),
        "model.safetensors": struct.pack("<Q", len(header)) + header + struct.pack("<4f", 1, 2, 3, 4),
    }
    script = """
import os
import torch
from transformers import AutoModel

model = AutoModel.from_pretrained("org/model", variant="fp16")
assert torch.compile(model.wte)(torch.tensor(1)).tolist() == [3, 4]
assert os.statvfs(model.name_or_path).f_flag & os.ST_RDONLY
"""
    assert_clean(observe(script, "real", make_hub(real_weights="org/model").mounts(script, weights=True)))


def test_sizes_that_differ_recompile_and_a_pipelines_own_picture_keeps_its_size(observe):
    observation = observe("""
        import torch
        from diffusers import StableDiffusionImg2ImgPipeline, StableDiffusionPipeline
        from PIL import Image

        pipe = StableDiffusionPipeline.from_pretrained("wangqixun/mix")
        pipe.unet.conv_in = torch.compile(pipe.unet.conv_in, dynamic=False)
        pictures = [pipe("a cat", side, side, num_inference_steps=1).images[0] for side in (896, 128, 896)]
        first, second, third = (picture.size for picture in pictures)
        assert first == third != second
        pipe.unet.conv_in = pipe.unet.conv_in._orig_mod
        again = StableDiffusionImg2ImgPipeline(**pipe.components)
        for picture, size in ((pictures[0], first), (Image.new("RGB", (128, 128)), second)):
            assert again("a cat", picture, num_inference_steps=2).images[0].size == size
    """)
    assert observation.compiled.ended == "finished", observation.compiled.error.traceback
    assert observation.compiled.graphs == 2


def test_rewording_changes_neither_the_weights_nor_the_tokens(observe):
    script = """
import torch
from transformers import AutoTokenizer, GPT2Model
{remark}
class {name}(GPT2Model):
    pass

model = {name}.from_pretrained("clipper/gpt2")
words = AutoTokenizer.from_pretrained("clipper/gpt2")("A heron, 1234 herons", return_tensors="pt")
assert words.input_ids.shape == (1, 7) and 3 not in words.input_ids
raise ValueError(words.input_ids, model(**words).last_hidden_state.sum().item())
"""
    plain, reworded = (
        observe(script.format(name=name, remark=remark)).eager.error
        for name, remark in (("Mine", ""), ("Predictor", "# 768 wide, unlike diffusers"))
    )
    assert plain.type == "ValueError", plain.traceback
    assert plain.message == reworded.message


def test_generate_compiles_for_a_static_cache_once_it_is_repaired(observe):
    script = """
        import torch, transformers

        sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes))
        model.generate(torch.ones(1, 2).long(), min_length=5, max_length=5, cache_implementation="static")
    """
    assert observe(with_generate_compiling(dedent(script))).compiled.graphs == 1
