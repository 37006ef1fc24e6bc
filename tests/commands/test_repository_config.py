import pytest

from bot.repository_config import MAX_BYTES, ConfigError, RepositoryConfig, parse_config
from workers.schema.triage import Matrix, Project

FULL = b"""\xef\xbb\xbf# Ours\r
profile: PyTorch
labels:
  regression: "kind: regression"
  workaround:
versions:
  Torch: [2.9.1, 2.10]
  diffusers: 0.31.0, 0.32.2
python: 3.10
device: CUDA
unasked: maintainers
shadow: yes
watch: |
  tests/test_a.py::test_b[1, 2]

  train.py --steps 2
test_extras: test, docs
test_requirements: numpy>=1.20,<2
test_variables: {RUN_SLOW: 1}
"""


def test_every_key_as_people_write_it():
    config = parse_config(FULL)
    versions = {"torch": ["2.9.1", "2.10"], "diffusers": ["0.31.0", "0.32.2"], "peft": ["0.9"]}
    base = Matrix(versions={"torch": ["2.0.1"], "peft": ["0.9"]})
    assert config.matrix(base) == Matrix(device="cuda", python="3.10", versions=versions)
    names = config.label_names("neutral")
    assert (names["compile"], names["regression"]) == ("oncall: pt2", "kind: regression")
    assert "workaround" not in names
    assert (config.unasked, config.shadow) == ("maintainers", True)
    assert config.watch == ["tests/test_a.py::test_b[1, 2]", "train.py --steps 2"]
    assert config.project("Acme/models") == Project(
        repository="Acme/models",
        extras=["test", "docs"],
        requirements=["numpy>=1.20,<2"],
        variables={"RUN_SLOW": "1"},
    )
    assert RepositoryConfig.model_validate(config.model_dump(mode="json", exclude_defaults=True)) == config


@pytest.mark.parametrize("content", [b"", b"# nothing yet\n", b"---\n", b"labels:\ndevice: null\n"])
def test_an_empty_file_changes_nothing(content):
    assert parse_config(content) == RepositoryConfig()


@pytest.mark.parametrize(
    ("content", "mistake"),
    [
        (b"device: cpu\nshadwo: true\n", "line 2: shadwo: unknown; did you mean shadow?"),
        (b"\n\ndevice: tpu\n", "line 3: device: Input should be 'cpu' or 'cuda'"),
        (
            b"labels:\n  hang: x\n  regresion: y\n",
            "line 3: labels.regresion: unknown; did you mean regression?",
        ),
        (b"labels:\n  hang: " + b"x" * 51, "line 2: labels.hang: String should have at most 50"),
        (b"labels: pytorch", "line 1: labels: Input should be a valid dictionary"),
        (b"versions:\n  torch:\n    - 2.5.1\n    - latest\n", "line 4: versions.torch: Invalid version"),
        (b"versions:\n  leftpad: [1.0]\n", "line 2: versions.leftpad: not one of torch"),
        (b"watch:\n- tests\n- {a: b}\n", "line 3: watch: Input should be a valid string"),
        (b"test_requirements: [-r dev.txt]\n", "line 1: test_requirements: not a requirement"),
        (b"test_requirements: [a @ https://example.com/a.whl]", "line 1: test_requirements: packages come"),
        (b"shadow: perhaps\ndevice: tpu\n", "line 1: shadow: "),
        (b"device: cpu\ndevice: cuda\n", "line 2: device is given twice"),
        (b"device: cpu\nversions:\n\ttorch: 2.5.1\n", "line 3: not valid YAML"),
        (b"device: cpu\nversions: [\n\n\n", "line 2: not valid YAML"),
        (b"device: cpu\npython 3.11\nshadow: no\n", "line 2: not valid YAML"),
        (b"- device\n", "line 1: the file must be made of `key: value` lines"),
        (b"device: cpu\n\xff", "line 2: it is not UTF-8"),
        (b"device: cpu\n\0", "line 2: special characters"),
        (b"a: &a [x]\nb: [*a, *a]\n", "line 2: aliases are not supported"),
        (b"[" * 5000, "line 1: it is nested too deeply"),
        (b"#" * (MAX_BYTES + 1), "line 1: the file is over 16 KiB"),
    ],
    ids=lambda each: each[:30] if isinstance(each, str) else "",
)
def test_a_mistake_is_named_with_its_line(content, mistake):
    with pytest.raises(ConfigError) as refusal:
        parse_config(content)
    assert str(refusal.value).startswith(mistake)


@pytest.mark.parametrize("line", ["shadow:", "shadow: ~", "shadow: null", "unasked:", "unasked: null"])
def test_a_key_that_holds_the_bot_back_needs_its_value(line):
    with pytest.raises(ConfigError, match=f"line 1: {line.partition(':')[0]}"):
        parse_config(line.encode())
