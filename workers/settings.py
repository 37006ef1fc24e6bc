"""What may be configured: a runner's COMPILE_TRIAGE_* settings, and the variables that an issue may set."""

import os
import re
from pathlib import Path
from typing import Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from workers.errors import UnusableInputError

PREFIX = "COMPILE_TRIAGE_"

# The environment variables that an issue may set for its script.
ALLOWED = re.compile(
    r"TORCH(?:DYNAMO|INDUCTOR)_[A-Z0-9_]+|ACCELERATE_(?:DYNAMO_[A-Z_]+|MIXED_PRECISION)|TORCH_LOGS"
    r"|ATEN_CPU_CAPABILITY|(?:OMP|MKL)_NUM_THREADS|CUDA_LAUNCH_BLOCKING|CUBLAS_WORKSPACE_CONFIG"
    r"|PYTORCH_(?:CUDA_)?ALLOC_CONF|NVIDIA_TF32_OVERRIDE|PYTHONHASHSEED"
)
# The exceptions: these name a path or a program, hide the failure, or replace it with the minifier's.
REFUSED = re.compile(
    r"_(?:DIR|PATH|FILE|ROOT|OUTPUT|CXX|CC|URL|HOST)\b|REMOTE|REPRO_|SUPPRESS_ERRORS|TORCHDYNAMO_DISABLE$"
)
VALUE = re.compile(r"[\w+,:.-]{1,100}", re.ASCII)


class Settings(BaseSettings):
    """The base class of all settings, which are read from variables that begin with COMPILE_TRIAGE_."""

    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, str_strip_whitespace=True)

    @classmethod
    def load(cls) -> Self:
        try:
            return cls()
        except ValidationError as error:
            causes = {
                str(each["loc"][0]).upper(): "it is not set" if each["type"] == "missing" else each["msg"]
                for each in error.errors()
            }
            raise UnusableInputError(
                "; ".join(f"{PREFIX}{n}: {cause}" for n, cause in causes.items())
            ) from None


def default_environments() -> Path:
    # The sandbox's user can't enter root's home.
    if os.geteuid() == 0:
        return Path("/var/cache/compile-triage")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "compile-triage"


class RunnerSettings(Settings):
    environments: Path = Field(default_factory=default_environments)
    disk_budget_gb: PositiveFloat = 60
    index_url: str | None = None
    torch_index_urls: str | None = None  # separated by spaces, or "-" for none
    nightly_index_url: str | None = None
    # Never use a private index here, because a script could print the source of its packages.
    public_index_url: str = "https://pypi.org/simple"
    wheels: str = "*"  # patterns for the packages outside the allow-list that a script may use
    wheel_gb: PositiveFloat = 1
    repositories: str = Field(default="", repr=False)  # entries such as diffusers=URL, separated by spaces
    trial_seconds: PositiveInt = 300
    trial_memory_gb: PositiveFloat = 6
    trial_scratch_gb: PositiveFloat = 2
    trial_output_mb: PositiveFloat = 16
    # Threads count too, and torch starts several for each core.
    trial_processes: PositiveInt = 256 + 16 * (os.cpu_count() or 1)
    parallel_trials: PositiveInt = len(os.sched_getaffinity(0))
    memory_budget_gb: PositiveFloat = 8
    warm_processes: bool = True
    warm_minutes: NonNegativeFloat = 5  # how long warm processes wait for the next command
    sandbox_user: str = "nobody"
    minimise_seconds: PositiveInt = 600
    cause_seconds: PositiveInt = 270

    @property
    def repository_entries(self) -> list[str]:
        return re.sub(r"\s*=\s*", "=", self.repositories).replace(",", " ").split()


def is_allowed(name: str, value: str) -> bool:
    """Return whether an issue may set this environment variable to this value in the sandbox."""
    return bool(ALLOWED.fullmatch(name) and not REFUSED.search(name) and VALUE.fullmatch(value))
