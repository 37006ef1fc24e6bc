"""Installs a project's requirements once, in a folder that goes beside each release of torch."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from importlib import metadata
from pathlib import Path

from packaging.markers import UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from repro_templates.harness.request import WHEELS
from workers.environments.environment import Environment
from workers.environments.installer import OLDEST, TORCH_FAMILY, TRITONS, InstallError
from workers.environments.interpreters import Interpreter
from workers.environments.requirements import Needs, parse_requirement
from workers.environments.wheels import PublicWheels
from workers.schema.triage import Activity, Cell

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProjectWheels:
    folder: Path
    wanted: list[Requirement]  # by the project, and by each wheel

    @property
    def mounts(self) -> dict[str, Path]:
        return {f"{WHEELS}/0": self.folder}

    @property
    def tied_to_torch(self) -> set[str]:
        return {requirement.name for requirement in self.wanted} & OLDEST.keys()

    def ahead_of(self, environment: Environment, cell: Cell) -> list[str]:
        """Return the modules that must hide torch's copies. As with pip, one that is good enough stays."""
        folders = (
            site for mount in environment.mounts.values() for site in mount.glob("lib/*/site-packages")
        )
        present = {name: each.version for folder in folders for name, each in _installed_in(folder).items()}
        unfit = {
            requirement.name
            for requirement in self.wanted
            if requirement.name in present.keys() - cell.packages.keys()
            and not requirement.specifier.contains(present[requirement.name], prereleases=True)
        }
        ours = _installed_in(self.folder)
        tops = {file.parts[0] for name in unfit & ours.keys() for file in ours[name].distribution.files or ()}
        return sorted(tops - {"..", "bin", "__pycache__"})


@contextmanager
def installed_for(
    needs: Needs,
    project: str,
    python: str,
    interpreter: Interpreter,
    wheels: PublicWheels,
    on_work: Callable[[Activity], None],
) -> Iterator[ProjectWheels]:
    """The project's own pin of torch has no say. Raises InstallError."""
    provided = sorted({*TORCH_FAMILY, *TRITONS, canonicalize_name(project)} - {""})

    def lines(requirements: list[Requirement]) -> list[str]:
        # A frozen list names the CUDA libraries of one torch.
        own = (
            each for each in requirements if not (each.name in provided or each.name.startswith("nvidia-"))
        )
        return sorted({str(each) for each in own if _applies(each, python)})

    required, optional = lines(needs.required), lines(needs.optional)
    key = hashlib.sha256(repr((required, optional, provided, interpreter)).encode()).hexdigest()[:16]
    with wheels.disk.using(f"requirements-{key}") as folder:
        for line in required:
            wheels.check_allowed(Requirement(line).name)
        if not folder.exists():
            on_work(Activity.INSTALLING)
            _install(required, optional, provided, interpreter, wheels, folder)
        wanted = [*needs.all, *(line for each in _installed_in(folder).values() for line in each.requires)]
        yield ProjectWheels(folder, [each for each in wanted if _applies(each, python)])


def _install(
    required: list[str],
    optional: list[str],
    provided: list[str],
    interpreter: Interpreter,
    wheels: PublicWheels,
    folder: Path,
) -> None:
    def can_have(lines: list[str]) -> bool:
        try:
            for line in lines:
                wheels.check_allowed(Requirement(line).name)
            wheels.resolve(lines, provided, interpreter)
        except InstallError as error:
            log.info("%s can't be installed together: %s", lines, error)
            return False
        return True

    chosen = [*required, *optional]
    if optional and not can_have(chosen):
        wheels.resolve(required, provided, interpreter)
        chosen = list(required)
        for line in optional:
            if can_have([*chosen, line]):
                chosen.append(line)
            else:
                log.warning("The project's tests go without %r, which can't be installed as a wheel", line)
    wheels.install(chosen, provided, interpreter, folder)


@dataclass(frozen=True)
class _Installed:
    version: str
    requires: list[Requirement]
    distribution: metadata.Distribution


def _installed_in(folder: Path) -> dict[str, _Installed]:
    return _read_metadata(folder, folder.stat().st_mtime_ns)


@lru_cache(maxsize=64)
def _read_metadata(folder: Path, made_at: int) -> dict[str, _Installed]:
    """`made_at` tells a folder from the one that is built in its place after an eviction."""
    return {
        canonicalize_name(each.name): _Installed(
            each.version, list(filter(None, map(parse_requirement, each.requires or ()))), each
        )
        for each in metadata.distributions(path=[str(folder)])
        if each.name
    }


def _applies(requirement: Requirement, python: str) -> bool:
    facts = {"python_version": python, "python_full_version": f"{python}.99", "extra": ""}
    try:
        return requirement.marker is None or requirement.marker.evaluate(facts)
    except (UndefinedComparison, UndefinedEnvironmentName, InvalidVersion):
        log.warning("The requirement %r is left out, as its marker means nothing", str(requirement))
        return False
