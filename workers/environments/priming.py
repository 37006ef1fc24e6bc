"""Fills an environment's bytecode and Inductor's seed, by running our own code in it once."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from repro_templates.harness.request import BYTECODE, INDUCTOR_FAILED
from workers.environments.cache_dir import locked
from workers.environments.disk_usage import family_of
from workers.environments.environment import Environment
from workers.environments.installer import InstallError
from workers.sandbox.gpus import Gpu
from workers.sandbox.spec import Sandbox
from workers.sandbox.supervision import Limits, ProcessResult

LIMITS = Limits(seconds=900)
BYTECODE_SECONDS = 60  # for one folder of a project


def prime_imports(sandbox: Sandbox, environment: Environment, folder: Path, modules: Sequence[str]) -> None:
    with locked(folder / "priming.lock", fcntl.LOCK_EX):
        if (folder / "primed").exists():
            return
        if sibling := _sibling_with(folder, "primed"):
            _link(sibling / "bytecode", folder / "bytecode")
        (folder / "bytecode").mkdir(exist_ok=True)
        primed = _run(sandbox, environment, {"/bytecode": folder / "bytecode"}, ["imports", *modules])
        if primed.status:
            raise InstallError(f"torch can't be imported: {primed.complaint}")
        (folder / "primed").touch()


def prime_inductor(sandbox: Sandbox, environment: Environment, folder: Path, gpu: Gpu | None = None) -> None:
    """Where Inductor doesn't work the seed stays empty, and trials show why."""
    with locked(folder / "priming.lock", fcntl.LOCK_EX):
        if (folder / "seed").exists():
            return
        unfinished = folder / "unfinished-seed"
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir()
        if sibling := _sibling_with(folder, "seed"):
            _link(sibling / "bytecode", folder / "bytecode")
            _link(sibling / "seed", unfinished)
        else:
            writable = {"/bytecode": folder / "bytecode", "/seed": unfinished}
            if _run(sandbox, environment, writable, ["inductor"], gpu).status not in (0, INDUCTOR_FAILED):
                return  # it was cut short, and the next job tries again
        unfinished.rename(folder / "seed")


def compile_bytecode(sandbox: Sandbox, environment: Environment, folder: Path, python: str) -> None:
    """Give a project's files or wheels their bytecode, once. None of their code runs for that."""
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
        program = [environment.python, "-m", "repro_templates.harness.project.bytecode"]
        sandbox.run([*program, "/source", "/target", str(BYTECODE_SECONDS)], contents, LIMITS)
        draft.rename(bytecode)


def _sibling_with(folder: Path, name: str) -> Path | None:
    """An environment with the same torch and Python, whose files can be shared."""
    return next((path.parent for path in folder.parent.glob(f"{family_of(folder)}-*/{name}")), None)


def _link(source: Path, target: Path) -> None:
    subprocess.run(["cp", "-alnT", source, target], capture_output=True)


def _run(
    sandbox: Sandbox,
    environment: Environment,
    writable: dict[str, Path],
    arguments: list[str],
    gpu: Gpu | None = None,
) -> ProcessResult:
    command = [environment.python, "-m", "repro_templates.harness.priming", *arguments]
    contents = replace(environment.contents(), writable=writable)
    return sandbox.run(command, gpu.added_to(contents) if gpu else contents, LIMITS)
