"""The Pythons on this machine that can serve a cell."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from uv import find_uv_bin

from workers.environments.index import PYTHONS

PROBE = (
    "import json, os, sys, sysconfig; print(json.dumps([sys.version_info[:3],"
    " os.path.realpath(sys.executable), os.path.realpath(sys.base_prefix),"
    " os.path.exists(sysconfig.get_path('include') + '/Python.h')]))"
)


@dataclass(frozen=True, order=True)
class Interpreter:
    version: tuple[int, ...]
    executable: Path
    prefix: Path

    @property
    def is_system(self) -> bool:
        """Whether every sandbox sees it anyway."""
        return self.prefix.is_relative_to("/usr")

    def copy_to(self, target: Path) -> None:
        """pyenv's and uv's Pythons lie in a home, which the sandbox's user may be unable to enter."""
        unwanted = shutil.ignore_patterns("site-packages", "__pycache__", "test", "*.a")
        for folder in ("lib", "include"):
            shutil.copytree(self.prefix / folder, target / folder, symlinks=True, ignore=unwanted)
        program = target / self.executable.relative_to(self.prefix)
        program.parent.mkdir(exist_ok=True)
        shutil.copy2(self.executable, program)
        subprocess.run(["chmod", "-R", "a+rX", target], check=True)


class Pythons:
    def __init__(self, downloads: Path) -> None:
        self.downloads = downloads
        self.found: dict[str, Interpreter | None] = {}

    def available(self) -> list[str]:
        return [python for python in PYTHONS if self.find(python)]

    def find(self, python: str) -> Interpreter | None:
        """The newest build of that minor version that has the headers which Inductor compiles against."""
        if python not in self.found:
            probed = filter(None, map(_probe, self._candidates(python)))
            matching = [each for each in probed if "{}.{}".format(*each.version) == python]
            self.found[python] = max(matching, default=None)
        return self.found[python]

    def download(self, python: str) -> bool:
        command = [
            find_uv_bin(),
            "python",
            "install",
            "--no-bin",
            "--install-dir",
            str(self.downloads),
            python,
        ]
        subprocess.run(command, capture_output=True, umask=0o022)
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
        # A pyenv shim is slow, and stands for a Python that its collection holds.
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
