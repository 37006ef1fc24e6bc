"""Installs a cell's packages with uv: wheels only, with dependencies of their own date."""

import os
import subprocess
from collections.abc import Mapping
from datetime import datetime, timedelta
from pathlib import Path

from packaging.version import Version
from uv import find_uv_bin

from workers.environments.packages import LIBRARIES
from workers.errors import BrokenRunnerError
from workers.messages import Cell

# The wheels of one release, and of those that go with it, reach the index over hours.
GRACE = timedelta(days=1)
SECONDS = 3600
TIED_TO_TORCH = {"torchaudio", "torchvision"}


class InstallError(Exception):
    """This cell can't be built; others may."""


class Installer:
    def __init__(self, index_url: str, cache: Path) -> None:
        self.index_url = index_url
        self.cache = cache

    def install(self, cell: Cell, python: Path, venv: Path, dates: Mapping[str, datetime | None]) -> None:
        self._uv("venv", "--python", str(python), str(venv))
        constraints = [f"{name}=={version}" for name, version in cell.packages.items()]
        if Version(cell.packages["torch"]) < Version("2.3") and "numpy" not in cell.packages:
            constraints.append("numpy<2")  # these releases don't say that they need it
        (venv / "constraints.txt").write_text("\n".join(constraints))
        (venv / "excludes.txt").write_text("triton" if cell.device == "cpu" else "")

        # Inductor imports setuptools, which not every release of torch asks for.
        wanted = {*cell.packages, *cell.companions, "numpy", "setuptools"}
        libraries = wanted & set(LIBRARIES)
        with_torch = wanted & {"torch", "setuptools", *TIED_TO_TORCH} if libraries else wanted
        # torch goes first, at its own date. The libraries then keep what it needs, and get the rest at theirs.
        self._install(venv, with_torch, {name: dates[name] for name in with_torch & dates.keys()}, "torch")
        if libraries:
            newest = max(
                sorted(libraries), key=lambda name: ((date := dates[name]) and date.timestamp()) or 0
            )
            self._install(venv, wanted, dates, newest)

    def _install(
        self, venv: Path, names: set[str], dates: Mapping[str, datetime | None], leader: str
    ) -> None:
        arguments = ["pip", "install", "--python", str(venv / "bin/python"), "--only-binary", ":all:"]
        arguments += [
            "--constraints",
            str(venv / "constraints.txt"),
            "--excludes",
            str(venv / "excludes.txt"),
        ]
        if date := dates[leader]:
            arguments += ["--exclude-newer", (date + GRACE).isoformat()]
            for name, own in dates.items():
                if own and own > date:
                    arguments += ["--exclude-newer-package", f"{name}={(own + GRACE).isoformat()}"]
        self._uv(*arguments, *sorted(names))

    def _uv(self, *arguments: str) -> None:
        # uv's own settings could add an index or switch off the hard links that the disk budget counts on.
        kept = ("UV_HTTP_", "UV_NATIVE_TLS", "UV_SYSTEM_CERTS", "UV_INSECURE_HOST")
        variables = {k: v for k, v in os.environ.items() if not k.startswith("UV_") or k.startswith(kept)}
        variables |= {"UV_DEFAULT_INDEX": self.index_url, "UV_LINK_MODE": "hardlink"}
        command = [find_uv_bin(), "--no-config", "--quiet", "--cache-dir", str(self.cache), *arguments]
        try:
            done = subprocess.run(
                command, env=variables, cwd="/", capture_output=True, text=True, timeout=SECONDS, umask=0o022
            )
        except subprocess.TimeoutExpired:
            raise InstallError(f"uv took over {SECONDS} seconds") from None
        if "No space left" in done.stderr:
            raise BrokenRunnerError(f"the disk under {self.cache.parent} is full")
        if done.returncode:
            raise InstallError(" ".join(done.stderr.split())[:1000])
