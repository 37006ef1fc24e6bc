"""Finds the Pythons on this machine, and describes one with its packages as a sandbox's `Environment`."""

import hashlib
import json
import os
import shutil
import stat
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path

from packaging.version import Version
from uv import find_uv_bin

from workers.environments.packages import ALLOWED
from workers.environments.releases import PYTHONS, Release
from workers.errors import UnusableInputError
from workers.sandbox.spec import SYSTEM_PATH, SandboxSpec, is_system_path

# These let distributed ranks find each other on the sandbox's loopback.
HOST_FILES = {"/etc/hosts": b"127.0.0.1 localhost sandbox\n", "/etc/nsswitch.conf": b"hosts: files\n"}

PROBE = (
    "import json, os, sys, sysconfig; print(json.dumps([sys.version_info[:3],"
    " os.path.realpath(sys.executable), os.path.realpath(sys.base_prefix),"
    " os.path.exists(sysconfig.get_path('include') + '/Python.h')]))"
)
TORCH_PROBE = """
import importlib.metadata, json, os, sys, torch
versions = {each.metadata["Name"].lower(): each.version for each in importlib.metadata.distributions()}
folders = [sys.prefix, sys.base_prefix, os.path.dirname(torch.__path__[0]), *filter(os.path.isdir, sys.path)]
print(json.dumps(["%d.%d" % sys.version_info[:2], {**versions, "torch": str(torch.__version__)}, folders]))
"""


@dataclass(frozen=True, order=True)
class Interpreter:
    """An installed Python. Its repr is hashed into cached folders' names, so it must not change."""

    version: tuple[int, ...]
    executable: Path
    prefix: Path

    @property
    def is_system(self) -> bool:
        """Return whether it is in the system folders, which every sandbox mounts."""
        return is_system_path(self.prefix)

    @property
    def is_open_to_all(self) -> bool:
        return all(folder.stat().st_mode & stat.S_IXOTH for folder in self.executable.parents)

    def copy_to(self, target: Path) -> None:
        """Make a world-readable copy, since the sandbox's user may be unable to read pyenv's or uv's."""
        unwanted = shutil.ignore_patterns("site-packages", "__pycache__", "test", "*.a")
        for folder in ("lib", "include"):
            shutil.copytree(self.prefix / folder, target / folder, symlinks=True, ignore=unwanted)
        program = target / self.executable.relative_to(self.prefix)
        program.parent.mkdir(exist_ok=True)
        shutil.copy2(self.executable, program)
        subprocess.run(["chmod", "-R", "a+rX", target], check=True)


class Pythons:
    def __init__(self, downloads: Path, *, in_place: bool = False) -> None:
        """With `in_place`, find only interpreters that the sandbox's user can run without a copy."""
        self.downloads = downloads
        self.in_place = in_place
        self.found: dict[str, Interpreter | None] = {}

    def available(self) -> list[str]:
        return [python for python in PYTHONS if self.find(python)]

    def find(self, python: str) -> Interpreter | None:
        """Return the newest build of a minor version that has Python.h, which Inductor needs, or None."""
        if python not in self.found:
            probed = list(filter(None, map(_probe, self._candidates(python))))
            if self.in_place:
                probed = [interpreter for interpreter in probed if interpreter.is_open_to_all]
            matching = [each for each in probed if "{}.{}".format(*each.version) == python]
            self.found[python] = max(matching, default=None)
        return self.found[python]

    def download(self, python: str) -> bool:
        """Install this Python with uv, and return whether it is now usable."""
        options = ["--no-bin", "--install-dir", str(self.downloads)]
        subprocess.run(
            [find_uv_bin(), "python", "install", *options, python], capture_output=True, umask=0o022
        )
        self.found.pop(python, None)
        return self.find(python) is not None

    def _candidates(self, python: str) -> set[Path]:
        name, home = f"python{python}", Path.home()
        collections = [
            Path(os.environ.get("PYENV_ROOT") or home / ".pyenv") / "versions",
            Path(os.environ.get("UV_PYTHON_INSTALL_DIR") or home / ".local/share/uv/python"),
            self.downloads,
        ]
        folders = [*os.get_exec_path(), "/usr/bin", "/usr/local/bin", f"{sys.base_prefix}/bin"]
        # Skip pyenv's shims: they are slow, and their targets are found in `collections`.
        paths = [Path(folder, name) for folder in folders if Path(folder).name != "shims"]
        # Under sudo or su, these variables may name another user's folders.
        readable = [collection for collection in collections if os.access(collection, os.R_OK | os.X_OK)]
        paths += [build / "bin" / name for collection in readable for build in collection.iterdir()]
        return {path.resolve() for path in paths if os.access(path, os.X_OK)}


def _probe(path: Path) -> Interpreter | None:
    probe = subprocess.run([path, "-I", "-S", "-c", PROBE], capture_output=True)
    if probe.returncode:
        return None
    version, executable, prefix, has_headers = json.loads(probe.stdout)
    return Interpreter(tuple(version), Path(executable), Path(prefix)) if has_headers else None


@dataclass(frozen=True)
class Environment:
    """A Python with its packages, described by the folders that a sandbox must mount to run it."""

    python: str  # the interpreter's path inside the sandbox
    mounts: dict[str, Path]  # the host's folders, by their paths inside the sandbox
    folder: Path | None = None  # None for an interpreter that we didn't build
    has_torch: bool = True
    sources: tuple[str, ...] = ()  # folders inside the sandbox that go before site-packages on the path

    def contents(self) -> SandboxSpec:
        """Return what a sandbox needs to run the harness in this environment."""
        variables = {
            "PATH": f"{Path(self.python).parent}:{SYSTEM_PATH}",
            "PYTHONPATH": ":".join(["/harness", *self.sources]),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
            # A pool of compile workers would import torch again, and a fork couldn't use it.
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }
        if "/bytecode" in self.mounts:
            variables["PYTHONPYCACHEPREFIX"] = "/bytecode"
        return SandboxSpec(read_only=self.mounts, files=_harness_files() | HOST_FILES, variables=variables)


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
    """Return a hash of the harness's files, by which results of an older harness are recognised."""
    return hashlib.sha256(repr(sorted(_harness_files().items())).encode()).hexdigest()


@dataclass(frozen=True)
class LocalTorch:
    """A torch that the user installed and named with --interpreter, and the allowed packages beside it."""

    program: str
    python: str
    releases: dict[str, Release]
    environment: Environment


def inspect_interpreter(program: str) -> LocalTorch:
    """Run this Python outside the sandbox, to list its torch and packages. Raises UnusableInputError."""
    found = shutil.which(program)
    if not found:
        raise UnusableInputError(f"no such interpreter: {program}")
    executable = str(Path(found).absolute())  # not resolved, because a venv's python is a symlink
    probe = subprocess.run([executable, "-I", "-c", TORCH_PROBE], capture_output=True, text=True)
    if probe.returncode or not probe.stdout.endswith("]]\n"):
        raise UnusableInputError(
            f"{program} is no Python that can import torch: {probe.stderr.strip().rpartition(chr(10))[2]}"
        )
    python, versions, paths = json.loads(probe.stdout.splitlines()[-1])
    # A local label distinguishes it from the index's release with the same number.
    torch = Version(versions["torch"])
    versions["torch"] = str(torch) if torch.local else f"{torch}+own"
    releases = {
        name: Release(versions[name], None, frozenset([python]), own=True)
        for name in ALLOWED
        if name in versions
    }
    folders = {Path(path) for path in paths if not is_system_path(Path(path))}
    outermost = [folder for folder in folders if not folders & set(folder.parents)]
    environment = Environment(executable, {str(folder): folder for folder in sorted(outermost)})
    return LocalTorch(program, python, releases, environment)
