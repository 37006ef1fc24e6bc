import pytest

from workers.hub import extra_libraries, loads_models, model_ids

HEAD = "import diffusers\n"


@pytest.mark.parametrize(
    ("code", "ids"),
    [
        ('P.from_pretrained("a/b"); Q.from_pretrained("gpt2"); R.from_pretrained("a/b")', ["a/b", "gpt2"]),
        ('name = "a/b"\nP.from_pretrained(name, subfolder="vae")', ["a/b"]),
        ('P.from_pretrained(pretrained_model_name_or_path="a/b")', ["a/b"]),
        ('def load(name="a/b"):\n    P.from_pretrained(name)\nload()', ["a/b"]),
        ('for name in ["a/b", "c/d"]:\n    P.from_pretrained(name)', ["a/b", "c/d"]),
        ('parser.add_argument("--model-id", default="a/b")\nP.from_pretrained(args.model_id)', ["a/b"]),
        ('from transformers import pipeline\npipeline("fill-mask", model="a/b")', ["a/b"]),
        ('pipe.load_lora_weights("a/b")', []),
        ('P.from_single_file("model.safetensors")', []),
    ],
)
def test_ids_are_found_where_scripts_put_them(code, ids):
    assert model_ids(HEAD + code) == ids
    assert loads_models(HEAD + code)


@pytest.mark.parametrize(
    "source",
    [
        "../a",
        "a/..",
        "/a/b",
        "./a",
        "a/b/c",
        "https://a.example/b",
        "a/b?c",
        "a/b#c",
        "a@b/c",
        "a--b",
        "a/b\n",
        "",
    ],
)
def test_an_id_cannot_choose_a_host_or_a_path(source):
    assert model_ids(f"{HEAD}P.from_pretrained({source!r})") == []


@pytest.mark.parametrize(
    "script",
    [
        "import torch\ntorch.nn.Embedding.from_pretrained(weights)",
        HEAD + "nn.Embedding.from_pretrained(weights)",
        HEAD + "# P.from_pretrained('a/b')\ndiffusers.UNet2DModel()",
        "def (",
    ],
)
def test_other_scripts_load_no_models(script):
    assert not loads_models(script)
    assert extra_libraries(script) == []


@pytest.mark.parametrize(
    ("code", "libraries"),
    [
        ('FluxTransformer2DModel.from_pretrained("a/b")', []),
        ('DDPMPipeline.from_pretrained("a/b")', []),
        ('FluxPipeline.from_pretrained("a/b")  # .load_lora_weights("c/d")', ["transformers"]),
        (
            'import transformers\nFluxPipeline.from_pretrained("a/b").enable_model_cpu_offload()',
            ["accelerate"],
        ),
        (
            'FluxPipeline.from_pretrained("a/b").load_lora_weights("c/d")',
            ["transformers", "accelerate", "peft"],
        ),
    ],
)
def test_a_library_is_added_only_when_needed(code, libraries):
    assert extra_libraries(HEAD + code) == libraries
