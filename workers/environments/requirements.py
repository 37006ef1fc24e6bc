"""Works out which packages a project's tests need, and installs them once for use with every torch release.

A project may name packages, but never an index, a URL or a path.
"""

import logging
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from importlib import metadata
from pathlib import Path

from packaging.markers import UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from repro_templates.harness.request import WHEELS
from workers.environments.declarations import Declarations, path_in, read_text
from workers.environments.disk_cache import digest_parts
from workers.environments.installer import OLDEST, TORCH_FAMILY, TRITONS, InstallError
from workers.environments.interpreters import Environment, Interpreter
from workers.environments.wheels import PublicWheels
from workers.errors import UnusableInputError
from workers.schema.triage import Activity, Cell, Project

log = logging.getLogger(__name__)

MOST_REQUIREMENTS = 1000
# The usual names of the extra, group or requirements file for tests. The second set is a fallback.
FOR_TESTS = (("test", "tests", "testing"), ("dev", "develop", "development"))
BASE_FILES = ("requirements.txt", "requirements/base.txt", "requirements/common.txt")
FILES_FOR = ("requirements-{}.txt", "requirements_{}.txt", "{}-requirements.txt", "{}_requirements.txt")
FOLDERS_FOR = ("requirements/{}.txt", "{}/requirements.txt")
INCLUDE = re.compile(r"(?:-r|--requirement)[ =]*(\S.*)")
SELF_REFERENCE = re.compile(r"(?:(?:-e|--editable)[ =]*)?\./?(?:\[(.*)\])?")
COMMENT_OR_OPTION = re.compile(r"(?:^|\s)#.*|\s--\w.*")


@dataclass(frozen=True)
class Needs:
    required: list[Requirement]
    optional: list[Requirement]  # for the whole test suite, so the selected tests may not need them
    left_out: list[str]  # lines that don't name a package on an index

    @property
    def all(self) -> list[Requirement]:
        return [*self.required, *self.optional]

    @property
    def oldest_torch(self) -> str | None:
        """Return the lower bound on torch. An exact pin counts as one, since the user wants to upgrade."""
        torch = [each for each in self.required if each.name == "torch" and not each.marker]
        specifiers = [specifier for requirement in torch for specifier in requirement.specifier]
        lower = [each.version for each in specifiers if each.operator in (">=", ">", "~=", "==")]
        bounds = [bound for text in lower if (bound := version_or_none(text.removesuffix(".*")))]
        return max(bounds).base_version if bounds else None


def version_or_none(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None


def needs_of(root: Path, declared: Declarations, project: Project) -> Needs:
    """Collect the project's requirements, the user's from `project`, which override them, and pytest."""
    reader = _Reader(root, declared)
    base = [f"-r {name}" for name in BASE_FILES if path_in(root, name)]
    for line in project.requirements:
        if not parse_requirement(line):
            raise UnusableInputError(f"{line!r} is no requirement such as einops or scipy>=1.12")
    asked = [line for name in project.extras for line in _named(name, root, declared)]
    required = [*reader.read([*(declared.requirements or base), *project.requirements, *asked])]
    usual = [] if project.extras else _for_tests(root, declared)
    optional = [*reader.read([*base, *usual])]
    if len(required) + len(optional) > MOST_REQUIREMENTS:
        raise UnusableInputError(f"the project has over {MOST_REQUIREMENTS} requirements")
    # A requirement from the user replaces the project's own, so that the user can lift a pin.
    given = {each.name: each for each in reader.read(project.requirements)}
    return Needs(
        [*(each for each in required if each.name not in given), *given.values(), Requirement("pytest")],
        [each for each in optional if each.name not in given],
        reader.left_out,
    )


def _named(name: str, root: Path, declared: Declarations) -> list[str]:
    """Return the lines of an extra, a dependency group or a requirements file that the user names."""
    if canonicalize_name(name) in declared.extras:
        return [f".[{name}]"]
    if read_text(root, name) is not None:
        return [f"-r {name}"]
    known = f"; it has {', '.join(sorted(declared.extras))}" if declared.extras else ""
    raise UnusableInputError(f"the project has no extra, dependency group or file named {name!r}{known}")


def _for_tests(root: Path, declared: Declarations) -> list[str]:
    for names in FOR_TESTS:
        files = [pattern.format(name) for name in names for pattern in (*FILES_FOR, *FOLDERS_FOR)]
        lines = [f".[{name}]" for name in names if name in declared.extras]
        lines += [f"-r {file}" for file in files if path_in(root, file)]
        if lines:
            return lines
    return []


def parse_requirement(line: str) -> Requirement | None:
    """Parse a requirement. Return None unless it names a package on an index, and no URL or file."""
    try:
        requirement = Requirement(line)
    except InvalidRequirement:
        return None
    # uv expands `${NAME}` from the runner's environment, and could leak the value in an error.
    if requirement.url or "$" in line or requirement.name.lower().endswith((".whl", ".zip", ".gz")):
        return None
    requirement.name = canonicalize_name(requirement.name)
    return requirement


@dataclass
class _Reader:
    """Expands requirement lines, following each included file and each extra only once."""

    root: Path
    declared: Declarations
    seen: set[tuple[str, str]] = field(default_factory=set)
    left_out: list[str] = field(default_factory=list)

    def read(self, lines: Sequence[str]) -> Iterator[Requirement]:
        pending = [(line, "") for line in reversed(lines)]  # each with the folder of its file
        while pending:
            line, folder = pending.pop()
            line = COMMENT_OR_OPTION.sub("", line).strip()
            requirement = parse_requirement(line)
            if include := INCLUDE.fullmatch(line):
                pending += self._file(posixpath.normpath(posixpath.join(folder, include[1])))
            elif itself := SELF_REFERENCE.fullmatch(line):
                pending += self._extras((itself[1] or "").split(","))
            elif requirement and requirement.name == canonicalize_name(self.declared.name):
                pending += self._extras(sorted(requirement.extras))
            elif requirement:
                yield requirement
            elif line:
                self.left_out.append(line)

    def _file(self, name: str) -> list[tuple[str, str]]:
        if not self._is_new("file", name):
            return []
        text = read_text(self.root, name)
        if text is None:
            self.left_out.append(f"-r {name}")
        lines = (text or "").replace("\\\n", " ").splitlines()
        return [(line, posixpath.dirname(name)) for line in reversed(lines)]

    def _extras(self, names: Iterable[str]) -> list[tuple[str, str]]:
        new = [name for each in names if self._is_new("extra", name := canonicalize_name(each.strip()))]
        return [(line, "") for name in new for line in reversed(self.declared.extras.get(name, []))]

    def _is_new(self, kind: str, name: str) -> bool:
        is_new = (kind, name) not in self.seen
        self.seen.add((kind, name))
        return is_new


@dataclass(frozen=True)
class ProjectWheels:
    folder: Path
    wanted: list[Requirement]  # the requirements of the project and of each installed wheel

    @property
    def mounts(self) -> dict[str, Path]:
        return {f"{WHEELS}/0": self.folder}

    @property
    def tied_to_torch(self) -> set[str]:
        """Return which of torchvision and torchaudio are wanted. Their releases must match torch's."""
        return {requirement.name for requirement in self.wanted} & OLDEST.keys()

    def ahead_of(self, environment: Environment, cell: Cell) -> list[str]:
        """Return the project's top-level modules that must go before the environment's copies on the path.

        As with pip, the environment's copy is kept if it satisfies the requirements.
        """
        mounts = environment.mounts.values()
        folders = (site for mount in mounts for site in mount.glob("lib/*/site-packages"))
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
    """Install a project's requirements except torch's family, and yield them. Raises InstallError."""
    provided = sorted({*TORCH_FAMILY, *TRITONS, canonicalize_name(project)} - {""})

    def lines(requirements: list[Requirement]) -> list[str]:
        # `pip freeze` also lists the nvidia-* libraries of one particular torch.
        kept = [
            each for each in requirements if not (each.name in provided or each.name.startswith("nvidia-"))
        ]
        return sorted({str(each) for each in kept if _applies(each, python)})

    required, optional = lines(needs.required), lines(needs.optional)
    key = digest_parts(required, optional, provided, interpreter, length=16)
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
    """Install all required lines, and as many optional ones as can be resolved together with them."""

    def can_install(lines: list[str]) -> bool:
        try:
            for line in lines:
                wheels.check_allowed(Requirement(line).name)
            wheels.resolve(lines, provided, interpreter)
        except InstallError as error:
            log.info("%s can't be installed together: %s", lines, error)
            return False
        return True

    chosen = [*required, *optional]
    if optional and not can_install(chosen):
        wheels.resolve(required, provided, interpreter)
        chosen = list(required)
        for line in optional:
            if can_install([*chosen, line]):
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
    """Read the packages in a folder. `made_at` keys the cache, so a rebuilt folder is read again."""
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
