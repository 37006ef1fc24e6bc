"""An environment, as a sandbox is given it."""

import hashlib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path

from workers.sandbox.spec import SYSTEM_PATH, SandboxSpec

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
