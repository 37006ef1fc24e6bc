"""Gives a cell its environment, built on first use."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from workers.environments import priming
from workers.environments.cache_dir import GB, CacheDir
from workers.environments.environment import Environment
from workers.environments.installer import Installer
from workers.environments.interpreters import Interpreter
from workers.environments.packages import EXTRAS
from workers.environments.releases import Release
from workers.sandbox.gpus import Gpu
from workers.sandbox.spec import Sandbox
from workers.schema.triage import Activity, Cell

# A release of torch with its CUDA libraries, and some to spare.
INSTALL_ROOM = 7 * GB
DESCRIPTION = "cell.json"


@dataclass(frozen=True)
class EnvironmentStore:
    disk: CacheDir
    installer: Installer
    sandbox: Sandbox

    @contextmanager
    def open(
        self,
        cell: Cell,
        interpreter: Interpreter,
        releases: Mapping[str, Release],
        on_work: Callable[[Activity], None],
        *,
        inductor: bool = False,
        borrow_gpu: Callable[[], AbstractContextManager[Gpu | None]] = nullcontext,
    ) -> Iterator[Environment]:
        """The environment, safe from eviction meanwhile. Raises InstallError."""
        torch = releases["torch"]
        family = f"torch-{torch.version}-py{cell.python}-{_digest(torch.build, cell.device, interpreter)}"
        if torch.is_candidate:  # it has the release's number, and must never be taken for it
            family = f"candidate-{_digest(torch.checksums)}-{family}"
        extras = [EXTRAS[name] for name in cell.packages if name in EXTRAS]
        name = f"{family}-{_digest(sorted(cell.packages.items()), sorted([*cell.companions, *extras]))}"
        with self.disk.using(name) as folder:
            if not folder.exists():
                on_work(Activity.INSTALLING)
                self._install(cell, interpreter, releases, folder)
            environment = self._environment(folder, interpreter)
            priming.prime_imports(self.sandbox, environment, folder, [*cell.packages, *cell.companions])
            if inductor and not (folder / "seed").exists():
                on_work(Activity.PRIMING)
                with borrow_gpu() as gpu:
                    priming.prime_inductor(self.sandbox, environment, folder, gpu)
            yield self._environment(folder, interpreter)

    def bare(self, interpreter: Interpreter) -> Environment:
        """The interpreter alone, for the self-test."""
        with self.disk.building() as workshop:
            self._copy(interpreter, workshop)
        mounts = self._mounts_of(interpreter)
        return Environment(str(interpreter.executable), mounts, self.disk.pythons, has_torch=False)

    def cells(self) -> dict[Path, Cell]:
        """The environments on disk, least recently used first."""
        described = [folder for folder in self.disk.by_last_use() if (folder / DESCRIPTION).exists()]
        return {folder: Cell.model_validate_json((folder / DESCRIPTION).read_bytes()) for folder in described}

    def source_of(self, package: str, version: str, file: str) -> str | None:
        """From any environment that has the release. `file` is a path from site-packages."""
        family = f"torch-{version}-*" if package == "torch" else "torch-*"
        # The version ends at a build's label, or at the suffix.
        for record in self.disk.ready.glob(
            f"{family}/venv/lib/*/site-packages/{package}-{version}[+.][!0-9]*"
        ):
            with suppress(FileNotFoundError):  # it may have just been evicted
                return (record.parent / file).read_text(encoding="utf-8")
        return None

    def _install(
        self, cell: Cell, interpreter: Interpreter, releases: Mapping[str, Release], folder: Path
    ) -> None:
        with self.disk.building() as workshop:
            if folder.exists():  # another job built it while we waited
                return
            self.disk.make_room(free=INSTALL_ROOM)
            self._copy(interpreter, workshop)
            built = workshop / "environment"
            self.installer.install(cell, interpreter.executable, built / "venv", releases)
            (built / DESCRIPTION).write_text(cell.model_dump_json())
            built.rename(folder)
            self.disk.make_room(free=0)

    def _copy(self, interpreter: Interpreter, workshop: Path) -> None:
        for copy in self._mounts_of(interpreter).values():
            if not copy.exists():
                interpreter.copy_to(workshop / "python")
                (workshop / "python").rename(copy)

    def _mounts_of(self, interpreter: Interpreter) -> dict[str, Path]:
        """An interpreter is shown at its own path, where its libraries and headers are looked for."""
        if interpreter.is_system:
            return {}
        if not self.sandbox.can_mount:
            return {str(interpreter.prefix): interpreter.prefix}
        return {str(interpreter.prefix): self.disk.pythons / _digest(interpreter)}

    def _environment(self, folder: Path, interpreter: Interpreter) -> Environment:
        mounts = {"/env": folder / "venv", "/bytecode": folder / "bytecode"}
        if (folder / "seed").exists():
            mounts["/seed"] = folder / "seed"
        return Environment("/env/bin/python", mounts | self._mounts_of(interpreter), folder)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:10]
