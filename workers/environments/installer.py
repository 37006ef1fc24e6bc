"""Installs a cell's packages with uv: wheels only, with dependencies of their own date."""

import os
import subprocess
from collections.abc import Mapping
from datetime import datetime, timedelta
from pathlib import Path

from packaging.version import Version
from uv import find_uv_bin

from workers.environments.index import Release
from workers.environments.packages import LIBRARIES
from workers.errors import BrokenRunnerError
from workers.messages import Cell

# The wheels of one release, and of those that go with it, reach the index over hours.
GRACE = timedelta(days=1)
SECONDS = 3600
TORCH_FAMILY = ["torch", "torchaudio", "torchvision"]
TRITONS = ["triton", "pytorch-triton"]


class InstallError(Exception):
    """This cell can't be built; others may."""


class Installer:
    def __init__(self, index_url: str, cache: Path) -> None:
        self.index_url = index_url
        self.cache = cache

    def install(self, cell: Cell, python: Path, venv: Path, releases: Mapping[str, Release]) -> None:
        self._uv(None, "venv", "--python", str(python), str(venv))
        torch = releases["torch"]
        constraints = [
            f"{name}=={each.version}" + (f"+{each.build}" if each.build else "")
            for name, each in releases.items()
        ]
        if Version(torch.version) < Version("2.3") and "numpy" not in releases:
            constraints.append("numpy<2")  # these releases don't say that they need it
        (venv / "constraints.txt").write_text("\n".join(constraints))
        (venv / "excludes.txt").write_text("\n".join(TRITONS) if cell.device == "cpu" else "")

        # Inductor imports setuptools, which not every release of torch asks for.
        wanted = {*releases, *cell.companions, "numpy", "setuptools"}
        libraries = sorted(wanted & set(LIBRARIES))
        # torch goes first, at its own date. Libraries keep what it needs, and get the rest at theirs.
        self._install(
            venv, wanted & {"setuptools", *TORCH_FAMILY} if libraries else wanted, releases, torch.date
        )
        if libraries:
            dates = [date for name in libraries if (date := releases[name].date)]
            try:
                self._install(venv, wanted, releases, max(dates, default=None))
            except InstallError:
                # A library may be older than this Python's first wheels of what it needs.
                if not (dates and torch.date and torch.date > max(dates)):
                    raise
                self._install(venv, wanted, releases, torch.date)

    def _install(
        self, venv: Path, names: set[str], releases: Mapping[str, Release], date: datetime | None
    ) -> None:
        arguments = ["pip", "install", "--python", str(venv / "bin/python"), "--only-binary", ":all:"]
        arguments += [
            "--constraints",
            str(venv / "constraints.txt"),
            "--excludes",
            str(venv / "excludes.txt"),
        ]
        torch_index = releases["torch"].index_url if releases["torch"].index_url != self.index_url else None
        if torch_index:
            # PyTorch's indexes hold stale copies of common packages, and give no dates.
            arguments += ["--index-strategy", "unsafe-best-match"]
        if date:
            arguments += ["--exclude-newer", (date + GRACE).isoformat()]
            for name in {*releases, *([*TORCH_FAMILY, *TRITONS] if torch_index else [])}:
                arguments += ["--exclude-newer-package", f"{name}=false"]
        self._uv(torch_index, *arguments, *sorted(names))

    def _uv(self, torch_index: str | None, *arguments: str) -> None:
        # uv's own settings could add an index or switch off the hard links that the disk budget counts on.
        kept = ("UV_HTTP_", "UV_NATIVE_TLS", "UV_SYSTEM_CERTS", "UV_INSECURE_HOST")
        variables = {k: v for k, v in os.environ.items() if not k.startswith("UV_") or k.startswith(kept)}
        variables |= {"UV_DEFAULT_INDEX": self.index_url, "UV_LINK_MODE": "hardlink"}
        variables |= {"UV_INDEX": torch_index} if torch_index else {}
        command = [find_uv_bin(), "--no-config", "--quiet", "--cache-dir", str(self.cache), *arguments]
        try:
            done = subprocess.run(
                command, env=variables, cwd="/", capture_output=True, text=True, timeout=SECONDS, umask=0o022
            )
        except subprocess.TimeoutExpired:
            raise InstallError(f"could not be installed: uv took over {SECONDS} seconds") from None
        if "No space left" in done.stderr:
            raise BrokenRunnerError(f"the disk under {self.cache.parent} is full")
        if done.returncode:
            raise InstallError(f"could not be installed: {' '.join(done.stderr.split())[:1000]}")
