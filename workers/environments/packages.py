"""The allow-list: what may be installed, and what a script's imports ask for.

An environment, as a sandbox is given it.

Tries a download again when it fails in a way that may pass.
"""

import hashlib
import logging
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import TypeVar

from packaging.utils import canonicalize_name
from packaging.version import Version

from repro_templates.models.live_code import LiveCode
from workers.errors import UnusableInputError
from workers.sandbox.spec import SYSTEM_PATH, SandboxSpec

log = logging.getLogger(__name__)

# Libraries whose releases can be pinned and searched.
LIBRARIES = ("diffusers", "transformers", "accelerate", "peft")
HOMES = {"torch": "pytorch/pytorch", **{name: f"huggingface/{name}" for name in LIBRARIES}}  # on GitHub
# A library behaves differently where these are installed beside it.
NEIGHBOURS = {
    "diffusers": ("transformers", "accelerate", "peft"),
    "transformers": ("accelerate", "peft"),
    "peft": ("transformers", "accelerate"),
}
# A library leaves these optional, but its commonest models don't load without them.
EXTRAS = {"diffusers": "ftfy", "transformers": "sentencepiece"}
# Import name to distribution. Unless pinned, these come in the release that goes with the rest.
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
# Outside the allow-list, a project is taken to have its module's name, but for these.
PROJECTS = {
    "attr": "attrs",
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python-headless",
    "dateutil": "python-dateutil",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}
# Projects that a script may have although its issue doesn't show them to be packages.
WELL_KNOWN = {
    *PROJECTS.values(),
    *[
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
    ],
}
TORCHS_TEST_TOOLS = re.compile(r"torch\.(testing\._internal|_(dynamo|inductor)\.test_case)")
ALLOWED = ("torch", *LIBRARIES, *sorted(COMPANIONS.values()))
OLDEST_TORCH = Version("2.0")
# The first torch whose Dynamo knows each Python. Wheels for it came earlier.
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
    """An import counts if it can run, even if nothing uses it: the script would fail without."""
    modules = LiveCode(script).imports
    imported = {module.partition(".")[0] for module in modules}
    if any(map(TORCHS_TEST_TOOLS.match, modules)):
        imported.add("expecttest")
    # numpy is in every environment.
    companions = sorted(COMPANIONS[name] for name in imported & COMPANIONS.keys() - {"numpy"})
    return Requirements([name for name in LIBRARIES if name in imported], companions)


def project_of(module: str) -> str:
    return COMPANIONS.get(module) or PROJECTS.get(module) or canonicalize_name(module)


def is_pinned_wheel(companion: str) -> bool:
    """A companion of the allow-list has no version: it comes in the one that goes with the rest."""
    return "==" in companion


def can_compile(torch: str, python: str) -> bool:
    return Version(torch) >= Version(FIRST_TORCH_FOR_PYTHON.get(python, "2.0"))


# So that ranks can find each other on the sandbox's own loopback.
NAMES = {"/etc/hosts": b"127.0.0.1 localhost sandbox\n", "/etc/nsswitch.conf": b"hosts: files\n"}


@dataclass(frozen=True)
class Environment:
    python: str  # its path inside the sandbox
    mounts: dict[str, Path]
    folder: Path | None = None  # None for an interpreter that we didn't build
    has_torch: bool = True
    sources: tuple[str, ...] = ()  # folders inside the sandbox whose packages go before the installed ones

    def contents(self) -> SandboxSpec:
        variables = {
            "PATH": f"{Path(self.python).parent}:{SYSTEM_PATH}",
            "PYTHONPATH": ":".join(["/harness", *self.sources]),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
            # A pool of compile workers imports torch once more, and no fork could use it.
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }
        if "/bytecode" in self.mounts:
            variables["PYTHONPYCACHEPREFIX"] = "/bytecode"
        return SandboxSpec(read_only=self.mounts, files=_harness_files() | NAMES, variables=variables)


@cache
def _harness_files() -> dict[str, bytes]:
    package = Path(str(files("repro_templates")))
    return {
        f"/harness/{path.relative_to(package.parent)}": path.read_bytes()
        for path in package.rglob("*")
        if path.suffix in (".py", ".json")
    }


@cache
def harness_digest() -> str:
    return hashlib.sha256(repr(sorted(_harness_files().items())).encode()).hexdigest()


T = TypeVar("T")
# In seconds, before each further try. Short, since a trial is waiting.
PAUSES = (1, 4)


class DownloadError(Exception):
    """No whole answer came: a dropped connection, a time-out, a server in trouble."""


def retried(what: str, download: Callable[[], T]) -> T:
    """Raises the DownloadError of the last try."""
    for pause in PAUSES:
        try:
            return download()
        except DownloadError as error:
            log.warning("The download of %s failed, and is tried again: %s", what, error)
            time.sleep(pause)
    return download()
