"""Gives a trial a project's checkout, read-only, with its requirements as wheels beside the cell's torch."""

import fcntl
import logging
import secrets
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from repro_templates.harness.request import CHECKOUT, Json
from workers.environments.cache_dir import CacheDir, locked
from workers.environments.declarations import Declarations, read_declarations
from workers.environments.environment import Environment
from workers.environments.interpreters import Interpreter
from workers.environments.launching import digest_of, launch_of, with_file
from workers.environments.packages import LIBRARIES
from workers.environments.project_files import copy_checkout, path_in
from workers.environments.project_wheels import ProjectWheels, installed_for
from workers.environments.repositories import Repositories
from workers.environments.requirements import needs_of, version_or_none
from workers.environments.wheels import PublicWheels
from workers.errors import UnusableInputError
from workers.schema.project import Project, ProjectTest
from workers.schema.triage import Activity, Cell, Findings, Job

log = logging.getLogger(__name__)

# In place of a version that only a build would compute.
UNKNOWN_VERSION = "0.0.0"
VERSION_MODULE = '__version__ = version = "{}"\n__version_tuple__ = version_tuple = {}\n'


@dataclass(frozen=True)
class OpenProject:
    root: Path
    declared: Declarations
    wheels: ProjectWheels | None

    @property
    def wheel_folders(self) -> list[Path]:
        return [self.wheels.folder] if self.wheels else []

    def cell_for(self, cell: Cell) -> Cell:
        """Return the cell with torchvision and torchaudio, if they are needed: each torch has its own."""
        tied = self.wheels.tied_to_torch if self.wheels else set()
        companions = sorted({*cell.companions, *tied} - {*cell.packages})
        return cell.model_copy(update={"companions": companions})

    def added_to(self, environment: Environment) -> Environment:
        wheels = self.wheels.mounts if self.wheels else {}
        return replace(environment, mounts={**environment.mounts, CHECKOUT: self.root, **wheels})

    def setup(self, test: ProjectTest, script: str, cell: Cell, environment: Environment) -> Json:
        """Return what the harness needs to know to run the test as if the project were installed."""
        declared, launch = self.declared, test.launch
        version = version_or_none(declared.version) or version_or_none(UNKNOWN_VERSION)
        assert version
        name = canonicalize_name(declared.name)
        return {
            **launch.model_dump(include={"pytest", "options", "script", "command", "file"}),
            "is_edited": digest_of(script) != launch.digest,
            "variables": {**test.project.variables, **launch.variables},
            "package_folders": _package_folders(self.root, declared),
            "ahead": self.wheels.ahead_of(environment, cell) if self.wheels else [],
            "name": name,
            "metadata": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            "entry_points": _entry_points(declared),
            "made_by_a_build": dict.fromkeys(
                declared.version_files, VERSION_MODULE.format(version, version.release)
            ),
            "extensions": declared.extensions,
        }


class Projects:
    def __init__(self, disk: CacheDir, wheels: PublicWheels, repositories: Repositories) -> None:
        self._disk, self._wheels, self.repositories = disk, wheels, repositories
        self._copies: dict[str, Path] = {}
        self._kept = ExitStack()
        self._told: set[str] = set()
        self._lock = threading.Lock()

    def add_folder(self, folder: str) -> None:
        """Copy a checkout of this machine, which a `Project` may then name until `close`.

        The sandbox's user may be unable to read the checkout itself, and its owner may go on editing it.
        """
        root = Path(folder).expanduser().resolve()
        if not root.is_dir():
            raise UnusableInputError(f"--project {folder}: no such folder")
        self._disk.create()
        # Other users of the machine can't list this folder, and so can't find a copy in it.
        copies = self._disk.root / "projects"
        copies.mkdir(exist_ok=True)
        copies.chmod(0o711)
        with locked(self._disk.locks / "projects", fcntl.LOCK_EX):
            _remove_abandoned(copies)
            place = copies / secrets.token_hex(16)
            place.mkdir()
            place.chmod(0o755)
            self._kept.enter_context(locked(place, fcntl.LOCK_SH))
        self._kept.callback(shutil.rmtree, place)
        copy_checkout(root, place / "checkout", without=self._disk.root)
        self._copies[folder] = place / "checkout"

    def close(self) -> None:
        self._copies.clear()
        self._kept.close()

    def completed(self, job: Job) -> Job:
        """Return the job with what its test's files say. Raises UnusableInputError."""
        if job.test is None or job.snippet is not None:
            return job
        project = job.test.project
        if project.repository and not project.commit:
            project = project.model_copy(
                update={"commit": self.repositories.mirror(project.repository).head()}
            )
        with self._folder_of(project) as root:
            launch, text = launch_of(job.test.id, root)
            declared = read_declarations(root)
            needs = needs_of(root, declared, project)
            package_folders = _package_folders(root, declared)
        self._tell_once(needs.left_out)
        required = {requirement.name for requirement in needs.all}
        facts = {
            "libraries": [name for name in LIBRARIES if name in required],
            "oldest_torch": needs.oldest_torch,
            "pythons": _specifiers(declared.pythons),
            "package_folders": package_folders,
        }
        test = job.test.model_copy(update={"project": project, "launch": launch.model_copy(update=facts)})
        return job.model_copy(update={"snippet": text, "test": test})

    def as_run_for(self, job: Job, findings: Findings) -> Job:
        """Return the job with its test as the verdict had it, however far the repository has moved since."""
        if findings.test is None:
            return job
        with self._folder_of(findings.test.project) as root:
            text = with_file(findings.test.launch, root)[1]
        return job.model_copy(update={"snippet": text, "test": findings.test})

    def narrowed(self, job: Job, test_id: str) -> Job:
        """Return the job for one of the tests that a completed job selects, with the same options."""
        assert job.test
        if not job.test.launch.pytest:
            return job
        with self._folder_of(job.test.project) as root:
            launch, text = with_file(job.test.launch.model_copy(update={"pytest": [test_id]}), root)
        test = job.test.model_copy(update={"id": test_id, "launch": launch})
        return job.model_copy(update={"snippet": text, "test": test})

    @contextmanager
    def open(
        self,
        test: ProjectTest,
        python: str,
        interpreter: Interpreter | None,
        on_work: Callable[[Activity], None],
    ) -> Iterator[OpenProject]:
        """With no interpreter, nothing is installed. Raises InstallError and UnusableInputError."""
        with self._folder_of(test.project) as root:
            declared = read_declarations(root)
            if interpreter is None:
                yield OpenProject(root, declared, None)
                return
            needs = needs_of(root, declared, test.project)
            if test.launch.command[:1] == ["accelerate"]:
                needs.required.append(Requirement("accelerate"))
            with installed_for(needs, declared.name, python, interpreter, self._wheels, on_work) as wheels:
                yield OpenProject(root, declared, wheels)

    @contextmanager
    def _folder_of(self, project: Project) -> Iterator[Path]:
        if project.repository and project.commit:
            with self.repositories.mirror(project.repository).checkout(project.commit) as folder:
                yield folder
        elif project.folder in self._copies:
            yield self._copies[project.folder]
        else:
            raise UnusableInputError("this runner was not given the project's checkout")

    def _tell_once(self, left_out: list[str]) -> None:
        with self._lock:
            for line in left_out:
                if line not in self._told:
                    self._told.add(line)
                    log.warning(
                        "The project's requirement %r is left out: it names no package of an index", line
                    )


def _remove_abandoned(copies: Path) -> None:
    """Remove the copies of commands that were killed."""
    for place in copies.iterdir():
        with suppress(BlockingIOError), locked(place, fcntl.LOCK_EX | fcntl.LOCK_NB):
            shutil.rmtree(place)


def _entry_points(declared: Declarations) -> str:
    return "".join(
        f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in named.items())
        for group, named in declared.entry_points.items()
    )


def _package_folders(root: Path, declared: Declarations) -> list[str]:
    usual = [] if path_in(root, "src/__init__.py") else ["src"]  # some projects import it as a package
    folders = [name for name in [*declared.package_folders, *usual] if name and path_in(root, name)]
    return list(dict.fromkeys([*folders, "."]))


def _specifiers(pythons: str) -> str:
    try:
        return str(SpecifierSet(pythons))
    except InvalidSpecifier:
        raise UnusableInputError(f"the project's requires-python, {pythons!r}, names no versions") from None
