"""Provides each cell's environment. On first use it is installed, and its caches are primed.

Priming runs our own code once, to write Python's bytecode and the seed, an initial cache for Inductor.
"""

import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from repro_templates.harness.request import BYTECODE, INDUCTOR_FAILED
from workers.environments.disk_cache import GB, CacheDir, digest_parts, family_of, locked
from workers.environments.installer import Installer, InstallError
from workers.environments.interpreters import Environment, Interpreter
from workers.environments.packages import EXTRAS
from workers.environments.releases import Release
from workers.sandbox.gpus import Gpu
from workers.sandbox.spec import Sandbox
from workers.sandbox.supervision import Limits, ProcessResult
from workers.schema.triage import Activity, Cell

LIMITS = Limits(seconds=900)
BYTECODE_SECONDS = 60  # for one folder of a project
# Enough for a torch release with its CUDA libraries, and some to spare.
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
        """Yield the cell's environment, safe from eviction. Raises InstallError.

        A missing one is installed first, which may evict others. `inductor` also builds Inductor's seed.
        """
        torch = releases["torch"]
        family = (
            f"torch-{torch.version}-py{cell.python}-{digest_parts(torch.build, cell.device, interpreter)}"
        )
        if torch.is_candidate:  # it has the final release's version, but must not share its folder
            family = f"candidate-{digest_parts(torch.checksums)}-{family}"
        extras = [EXTRAS[name] for name in cell.packages if name in EXTRAS]
        name = f"{family}-{digest_parts(sorted(cell.packages.items()), sorted([*cell.companions, *extras]))}"
        with self.disk.using(name) as folder:
            if not folder.exists():
                on_work(Activity.INSTALLING)
                self._install(cell, interpreter, releases, folder)
            environment = self._environment(folder, interpreter)
            prime_imports(self.sandbox, environment, folder, [*cell.packages, *cell.companions])
            if inductor and not (folder / "seed").exists():
                on_work(Activity.PRIMING)
                with borrow_gpu() as gpu:
                    prime_inductor(self.sandbox, environment, folder, gpu)
            yield self._environment(folder, interpreter)

    def bare(self, interpreter: Interpreter) -> Environment:
        """Return an environment with only the interpreter, for the sandbox's self-test."""
        with self.disk.building() as staging:
            self._copy_interpreter(interpreter, staging)
        mounts = self._mounts_of(interpreter)
        return Environment(str(interpreter.executable), mounts, self.disk.pythons, has_torch=False)

    def cells(self) -> dict[Path, Cell]:
        """Return the cell of each environment on disk, least recently used first."""
        described = [folder for folder in self.disk.by_last_use() if (folder / DESCRIPTION).exists()]
        return {folder: Cell.model_validate_json((folder / DESCRIPTION).read_bytes()) for folder in described}

    def source_of(self, package: str, version: str, file: str) -> str | None:
        """Read a release's file, relative to site-packages, or return None if no environment has it."""
        family = f"torch-{version}-*" if package == "torch" else "torch-*"
        # After the version comes either "+cpu" or the like, or ".dist-info".
        dist_info = f"{package}-{version}[+.][!0-9]*"
        for record in self.disk.ready.glob(f"{family}/venv/lib/*/site-packages/{dist_info}"):
            with suppress(FileNotFoundError):  # it may have just been evicted
                return (record.parent / file).read_text(encoding="utf-8")
        return None

    def _install(
        self, cell: Cell, interpreter: Interpreter, releases: Mapping[str, Release], folder: Path
    ) -> None:
        with self.disk.building() as staging:
            if folder.exists():  # another job built it while we waited
                return
            self.disk.make_room(free=INSTALL_ROOM)
            self._copy_interpreter(interpreter, staging)
            built = staging / "environment"
            self.installer.install(cell, interpreter.executable, built / "venv", releases)
            (built / DESCRIPTION).write_text(cell.model_dump_json())
            built.rename(folder)
            self.disk.make_room(free=0)

    def _copy_interpreter(self, interpreter: Interpreter, staging: Path) -> None:
        for copy in self._mounts_of(interpreter).values():
            if not copy.exists():
                interpreter.copy_to(staging / "python")
                (staging / "python").rename(copy)

    def _mounts_of(self, interpreter: Interpreter) -> dict[str, Path]:
        """Map the interpreter's prefix to the folder to mount there. A system Python needs no mount."""
        if interpreter.is_system:
            return {}
        if not self.sandbox.can_mount:
            return {str(interpreter.prefix): interpreter.prefix}
        return {str(interpreter.prefix): self.disk.pythons / digest_parts(interpreter)}

    def _environment(self, folder: Path, interpreter: Interpreter) -> Environment:
        mounts = {"/env": folder / "venv", "/bytecode": folder / "bytecode"}
        if (folder / "seed").exists():
            mounts["/seed"] = folder / "seed"
        return Environment("/env/bin/python", mounts | self._mounts_of(interpreter), folder)


def prime_imports(sandbox: Sandbox, environment: Environment, folder: Path, modules: Sequence[str]) -> None:
    """Import the modules once to write their bytecode, unless that is done. Raises InstallError."""
    with locked(folder / "priming.lock", fcntl.LOCK_EX):
        if (folder / "primed").exists():
            return
        if sibling := _sibling_with(folder, "primed"):
            _hard_link_tree(sibling / "bytecode", folder / "bytecode")
        (folder / "bytecode").mkdir(exist_ok=True)
        primed = _run_priming(sandbox, environment, {"/bytecode": folder / "bytecode"}, ["imports", *modules])
        if primed.status:
            raise InstallError(f"torch can't be imported: {primed.complaint}")
        (folder / "primed").touch()


def prime_inductor(sandbox: Sandbox, environment: Environment, folder: Path, gpu: Gpu | None = None) -> None:
    """Build Inductor's seed if it is missing. If Inductor fails, it stays empty and trials show why."""
    with locked(folder / "priming.lock", fcntl.LOCK_EX):
        if (folder / "seed").exists():
            return
        unfinished = folder / "unfinished-seed"
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir()
        if sibling := _sibling_with(folder, "seed"):
            _hard_link_tree(sibling / "bytecode", folder / "bytecode")
            _hard_link_tree(sibling / "seed", unfinished)
        else:
            writable = {"/bytecode": folder / "bytecode", "/seed": unfinished}
            primed = _run_priming(sandbox, environment, writable, ["inductor"], gpu)
            if primed.status not in (0, INDUCTOR_FAILED):
                return  # it was cut short, and the next job tries again
        unfinished.rename(folder / "seed")


def compile_bytecode(sandbox: Sandbox, environment: Environment, folder: Path, python: str) -> None:
    """Byte-compile a folder of a project's files or wheels, once. None of their code is run."""
    bytecode = folder / BYTECODE.format(python)
    with locked(folder, fcntl.LOCK_EX):
        if os.path.lexists(bytecode):
            return
        draft = Path(tempfile.mkdtemp(prefix=bytecode.name, dir=folder))
        draft.chmod(0o755)
        contents = environment.contents()
        contents = replace(
            contents, read_only={**contents.read_only, "/source": folder}, writable={"/target": draft}
        )
        program = [environment.python, "-m", "repro_templates.harness.project.checkout"]
        sandbox.run([*program, "/source", "/target", str(BYTECODE_SECONDS)], contents, LIMITS)
        draft.rename(bytecode)


def _sibling_with(folder: Path, name: str) -> Path | None:
    """Return an environment with the same torch and Python that has the entry `name`, if any."""
    return next((path.parent for path in folder.parent.glob(f"{family_of(folder)}-*/{name}")), None)


def _hard_link_tree(source: Path, target: Path) -> None:
    subprocess.run(["cp", "-alnT", source, target], capture_output=True)


def _run_priming(
    sandbox: Sandbox,
    environment: Environment,
    writable: dict[str, Path],
    arguments: list[str],
    gpu: Gpu | None = None,
) -> ProcessResult:
    command = [environment.python, "-m", "repro_templates.harness.priming", *arguments]
    contents = replace(environment.contents(), writable=writable)
    return sandbox.run(command, gpu.added_to(contents) if gpu else contents, LIMITS)
