"""Gives a cell its environment, built on first use."""

import hashlib
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache
from importlib.resources import files
from pathlib import Path

from workers.environments.disk import GB, Disk
from workers.environments.installer import Installer, InstallError
from workers.environments.pythons import Interpreter
from workers.messages import Cell
from workers.sandbox.bubblewrap import SYSTEM_PATH, Contents, Sandbox

PYTHON = "/env/bin/python"
# A release of torch with its CUDA libraries, and some to spare.
INSTALL_ROOM = 7 * GB
PRIMING_SECONDS = 900


@cache
def harness_files() -> dict[str, bytes]:
    package = Path(str(files("repro_templates")))
    return {
        f"/harness/{path.relative_to(package.parent)}": path.read_bytes() for path in package.rglob("*.py")
    }


@dataclass(frozen=True)
class Store:
    disk: Disk
    installer: Installer
    sandbox: Sandbox

    @contextmanager
    def open(
        self,
        cell: Cell,
        interpreter: Interpreter,
        dates: Mapping[str, datetime | None],
        on_install: Callable[[], None],
    ) -> Iterator[Contents]:
        """What a sandbox needs to run `PYTHON` in this cell. Raises InstallError."""
        digest = _digest(sorted(cell.packages.items()), sorted(cell.companions), cell.device, interpreter)
        with self.disk.using(f"torch-{cell.packages['torch']}-py{cell.python}-{digest}") as folder:
            if not folder.exists():
                on_install()
                with self.disk.building() as workshop:
                    if not folder.exists():  # another job may have built it while we waited
                        self._build(cell, interpreter, dates, workshop).rename(folder)
                        self.disk.make_room(free=0)
            yield self._contents(folder, interpreter)

    def _build(
        self, cell: Cell, interpreter: Interpreter, dates: Mapping[str, datetime | None], workshop: Path
    ) -> Path:
        self.disk.make_room(free=INSTALL_ROOM)
        if not interpreter.is_system and not self._copy_of(interpreter).exists():
            interpreter.copy_to(workshop / "python")
            (workshop / "python").rename(self._copy_of(interpreter))
        folder = workshop / "environment"
        self.installer.install(cell, interpreter.executable, folder / "venv", dates)
        self._prime(folder, interpreter, cell)
        return folder

    def _prime(self, folder: Path, interpreter: Interpreter, cell: Cell) -> None:
        bytecode = folder / "bytecode"
        bytecode.mkdir()
        shutil.chown(bytecode, self.sandbox.identity.get("user", os.geteuid()))
        contents = replace(self._contents(folder, interpreter), writable={"/bytecode": bytecode})
        command = [PYTHON, "-m", "repro_templates.harness.priming", *cell.packages, *cell.companions]
        primed = self.sandbox.run(command, contents, PRIMING_SECONDS)
        if primed.status:
            raise InstallError(f"torch can't be imported: {primed.complaint}")
        subprocess.run(["chown", "-hR", str(os.geteuid()), bytecode], check=True)
        subprocess.run(["chmod", "-R", "a+rX", bytecode], check=True)

    def _copy_of(self, interpreter: Interpreter) -> Path:
        return self.disk.pythons / f"copy-{_digest(interpreter)}"

    def _contents(self, folder: Path, interpreter: Interpreter) -> Contents:
        mounts = {"/env": folder / "venv", "/bytecode": folder / "bytecode"}
        if not interpreter.is_system:
            # At its own path, where its libraries and headers are looked for.
            mounts[str(interpreter.prefix)] = self._copy_of(interpreter)
        variables = {
            "PATH": f"/env/bin:{SYSTEM_PATH}",
            "PYTHONPATH": "/harness",
            "PYTHONPYCACHEPREFIX": "/bytecode",
            "PYTHONHASHSEED": "0",
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
        }
        return Contents(read_only=mounts, files=harness_files(), variables=variables)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
