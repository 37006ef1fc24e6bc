"""The allow-list of packages that may be installed, and which of them a script needs."""

import logging
import re
from dataclasses import dataclass

from packaging.utils import canonicalize_name
from packaging.version import Version

from repro_templates.models.live_code import LiveCode
from workers.errors import UnusableInputError

log = logging.getLogger(__name__)

# Libraries whose releases can be pinned and searched.
LIBRARIES = ("diffusers", "transformers", "accelerate", "peft")
HOMES = {"torch": "pytorch/pytorch", **{name: f"huggingface/{name}" for name in LIBRARIES}}  # on GitHub
# A library behaves differently when these are installed beside it.
NEIGHBOURS = {
    "diffusers": ("transformers", "accelerate", "peft"),
    "transformers": ("accelerate", "peft"),
    "peft": ("transformers", "accelerate"),
}
# Optional dependencies without which a library's most common models don't load.
EXTRAS = {"diffusers": "ftfy", "transformers": "sentencepiece"}
# Other allowed packages, by import name. Unless pinned, each gets the release that fits the rest.
COMPANIONS = {
    "einops": "einops",
    "expecttest": "expecttest",
    "numpy": "numpy",
    "PIL": "pillow",
    "pytest": "pytest",
    "safetensors": "safetensors",
    "scipy": "scipy",
    "timm": "timm",
    "torchaudio": "torchaudio",
    "torchvision": "torchvision",
    "tqdm": "tqdm",
}
# Packages outside the allow-list whose name differs from their import name.
PROJECTS = {
    "attr": "attrs",
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python-headless",
    "dateutil": "python-dateutil",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}
# Packages that may be installed for a script even if its issue doesn't show that they are packages.
WELL_KNOWN = {
    *PROJECTS.values(),
    "absl-py",
    "bitsandbytes",
    "datasets",
    "einx",
    "fairscale",
    "gymnasium",
    "h5py",
    "huggingface-hub",
    "hydra-core",
    "jaxtyping",
    "kornia",
    "librosa",
    "lightning",
    "loguru",
    "matplotlib",
    "monai",
    "networkx",
    "numba",
    "omegaconf",
    "onnx",
    "onnxruntime",
    "onnxscript",
    "opt-einsum",
    "optree",
    "packaging",
    "pandas",
    "parameterized",
    "psutil",
    "pydantic",
    "pytorch-lightning",
    "requests",
    "rich",
    "sentence-transformers",
    "sympy",
    "tabulate",
    "tensordict",
    "tiktoken",
    "tokenizers",
    "torch-geometric",
    "torchao",
    "torchdata",
    "torchmetrics",
    "torchrl",
    "torchtune",
    "triton",
    "typing-extensions",
}
TORCH_TEST_TOOLS = re.compile(r"torch\.(testing\._internal|_(dynamo|inductor)\.test_case)")
ALLOWED = ("torch", *LIBRARIES, *sorted(COMPANIONS.values()))
OLDEST_TORCH = Version("2.0")
# The first torch whose Dynamo supports each Python. Earlier releases may have wheels, but can't compile.
FIRST_TORCH_FOR_PYTHON = {"3.11": "2.1", "3.12": "2.4", "3.13": "2.6", "3.14": "2.10"}


@dataclass(frozen=True)
class Requirements:
    libraries: list[str]
    companions: list[str]


def check_allowed(package: str) -> None:
    if package not in ALLOWED:
        raise UnusableInputError(
            f"{package} is not a package that we install; these are: {', '.join(ALLOWED)}"
        )


def requirements_of(script: str) -> Requirements:
    """Return the allowed packages, other than torch and numpy, that the script's reachable code imports."""
    modules = LiveCode(script).imports
    imported = {module.partition(".")[0] for module in modules}
    if any(map(TORCH_TEST_TOOLS.match, modules)):
        imported.add("expecttest")
    # numpy is in every environment.
    companions = sorted(COMPANIONS[name] for name in imported & COMPANIONS.keys() - {"numpy"})
    return Requirements([name for name in LIBRARIES if name in imported], companions)


def project_of(module: str) -> str:
    """Return the name on PyPI of a top-level module's package. An unknown one is taken to share its name."""
    return COMPANIONS.get(module) or PROJECTS.get(module) or canonicalize_name(module)


def is_pinned_wheel(companion: str) -> bool:
    """Return whether a cell's companion is a `name==version` pin, and not an allow-listed name."""
    return "==" in companion


def can_compile(torch: str, python: str) -> bool:
    """Return whether torch.compile works in this release of torch on this Python."""
    return Version(torch) >= Version(FIRST_TORCH_FOR_PYTHON.get(python, "2.0"))
