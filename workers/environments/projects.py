"""Prepares a project's test for a trial: finds how to start it, and provides its files and requirements.

A test is started by pytest, as a script, or through a launcher such as torchrun. The checkout is read-only.
"""

import ast
import fcntl
import hashlib
import io
import logging
import os
import re
import secrets
import shlex
import shutil
import threading
import tokenize
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from repro_templates.harness.request import CHECKOUT, Json
from repro_templates.parsing import parse_python
from workers.environments.declarations import (
    Declarations,
    copy_checkout,
    path_in,
    read_bytes,
    read_declarations,
)
from workers.environments.disk_cache import CacheDir, locked
from workers.environments.interpreters import Environment, Interpreter
from workers.environments.packages import LIBRARIES
from workers.environments.repositories import Repositories
from workers.environments.requirements import ProjectWheels, installed_for, needs_of, version_or_none
from workers.environments.wheels import PublicWheels
from workers.errors import UnusableInputError
from workers.schema.triage import Activity, Cell, Findings, Job, Launch, Project, ProjectTest

log = logging.getLogger(__name__)

PYTHON = re.compile(r"python[\d.]*")
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.ASCII | re.DOTALL)
LAUNCHERS = ("torchrun", "accelerate", "bash", "sh")
# The value after one of these pytest options may look like a test's path, but selects no test.
OPTIONS_WITH_VALUES = (
    "-k",
    "-m",
    "-p",
    "--ignore",
    "--deselect",
    "--rootdir",
    "--confcutdir",
    "--basetemp",
    "--cov",
)
# Used when only a build could compute the project's version.
UNKNOWN_VERSION = Version("0.0.0")
VERSION_MODULE = '__version__ = version = "{}"\n__version_tuple__ = version_tuple = {}\n'


@dataclass(frozen=True)
class OpenProject:
    """A project that is ready for trials: its checkout, its metadata and its installed requirements."""

    root: Path
    declared: Declarations
    wheels: ProjectWheels | None

    @property
    def wheel_folders(self) -> list[Path]:
        return [self.wheels.folder] if self.wheels else []

    def cell_for(self, cell: Cell) -> Cell:
        """Add torchvision and torchaudio to the cell if needed, since they must match its torch."""
        tied = self.wheels.tied_to_torch if self.wheels else set()
        companions = sorted({*cell.companions, *tied} - {*cell.packages})
        return cell.model_copy(update={"companions": companions})

    def added_to(self, environment: Environment) -> Environment:
        wheels = self.wheels.mounts if self.wheels else {}
        return replace(environment, mounts={**environment.mounts, CHECKOUT: self.root, **wheels})

    def setup(self, test: ProjectTest, script: str, cell: Cell, environment: Environment) -> Json:
        """Return what the harness needs to know to run the test as if the project were installed."""
        declared, launch = self.declared, test.launch
        version = version_or_none(declared.version) or UNKNOWN_VERSION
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
        self._cleanup = ExitStack()
        self._warned: set[str] = set()
        self._lock = threading.Lock()

    def add_folder(self, folder: str) -> None:
        """Copy a local checkout into the cache, so that a `Project` may name this folder until `close`.

        It is copied because the sandbox's user may be unable to read it, and its owner may go on editing it.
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
            self._cleanup.enter_context(locked(place, fcntl.LOCK_SH))
        self._cleanup.callback(shutil.rmtree, place)
        copy_checkout(root, place / "checkout", without=self._disk.root)
        self._copies[folder] = place / "checkout"

    def close(self) -> None:
        self._copies.clear()
        self._cleanup.close()

    def completed(self, job: Job) -> Job:
        """Return the job with its test's snippet and launch read from the project, unless it has a snippet.

        A repository with no commit is fetched, and pinned to its newest one. Raises UnusableInputError.
        """
        if job.test is None or job.snippet is not None:
            return job
        project = job.test.project
        if project.repository and not project.commit:
            head = self.repositories.mirror(project.repository).head()
            project = project.model_copy(update={"commit": head})
        with self._folder_of(project) as root:
            launch, text = launch_of(job.test.id, root)
            declared = read_declarations(root)
            needs = needs_of(root, declared, project)
            package_folders = _package_folders(root, declared)
        self._warn_once(needs.left_out)
        required = {requirement.name for requirement in needs.all}
        facts = {
            "libraries": [name for name in LIBRARIES if name in required],
            "oldest_torch": needs.oldest_torch,
            "pythons": _specifiers(declared.pythons),
            "package_folders": package_folders,
        }
        test = job.test.model_copy(update={"project": project, "launch": launch.model_copy(update=facts)})
        return job.model_copy(update={"snippet": text, "test": test})

    def with_test_of(self, job: Job, findings: Findings) -> Job:
        """Return the job with the findings' test, and with its file's text at that commit as the snippet."""
        if findings.test is None:
            return job
        with self._folder_of(findings.test.project) as root:
            text = with_file(findings.test.launch, root)[1]
        return job.model_copy(update={"snippet": text, "test": findings.test})

    def narrowed(self, job: Job, test_id: str) -> Job:
        """Return a completed job cut down to the test `test_id`, or unchanged if pytest doesn't run it."""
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
        """Yield the project with its requirements installed, or with none if `interpreter` is None.

        Raises InstallError or UnusableInputError.
        """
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

    def _warn_once(self, left_out: list[str]) -> None:
        with self._lock:
            for line in left_out:
                if line not in self._warned:
                    self._warned.add(line)
                    log.warning(
                        "The project's requirement %r is left out: it names no package of an index", line
                    )


def _remove_abandoned(copies: Path) -> None:
    """Remove the checkout copies that killed commands left behind."""
    for place in copies.iterdir():
        with suppress(BlockingIOError), locked(place, fcntl.LOCK_EX | fcntl.LOCK_NB):
            shutil.rmtree(place)


def _entry_points(declared: Declarations) -> str:
    return "".join(
        f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in named.items())
        for group, named in declared.entry_points.items()
    )


def _package_folders(root: Path, declared: Declarations) -> list[str]:
    # With an __init__.py, src is itself a package.
    usual = [] if path_in(root, "src/__init__.py") else ["src"]
    folders = [name for name in [*declared.package_folders, *usual] if name and path_in(root, name)]
    return list(dict.fromkeys([*folders, "."]))


def _specifiers(pythons: str) -> str:
    try:
        return str(SpecifierSet(pythons))
    except InvalidSpecifier:
        raise UnusableInputError(f"the project's requires-python, {pythons!r}, names no versions") from None


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def launch_of(test: str, root: Path) -> tuple[Launch, str]:
    """Parse a test id or a command, and return it with its file's text. Raises UnusableInputError."""
    words, variables = _words(test, root), {}
    while words and (assignment := ASSIGNMENT.fullmatch(words[0])) and not _path_of(words[0], root):
        variables[assignment[1]] = assignment[2]
        words = words[1:]
    if not words:
        raise UnusableInputError("name a test, a folder of tests or a script of the project")
    return with_file(_launch(words, root).model_copy(update={"variables": variables}), root)


def with_file(launch: Launch, root: Path) -> tuple[Launch, str]:
    """Return the launch with `file` set to the first Python file that it names, and that file's text."""
    files = (_path_of(word, root) for word in (*launch.pytest, *launch.script, *launch.command))
    file = next((str(file) for file in files if file and file.suffix == ".py"), None)
    text = _source(root, file) if file else ""
    return launch.model_copy(update={"file": file, "digest": digest_of(text)}), text


def _words(test: str, root: Path) -> list[str]:
    """Split a command as a shell would. A single pytest id stays whole, even if it has spaces or quotes."""
    test = test.strip()
    path, _, name = test.partition("::")
    function, _, parameters = name.partition("[")
    if _path_of(path, root) and " " not in function and parameters[-1:] in ("", "]"):
        return [test]
    try:
        return shlex.split(test.replace("\\\n", " "))
    except ValueError as error:
        raise UnusableInputError(f"{test}: {str(error).lower()}") from None


def _launch(words: list[str], root: Path) -> Launch:
    program, *rest = words
    if PYTHON.fullmatch(program) and rest[:2] == ["-m", "pytest"]:
        return _by_pytest(rest[2:], root)
    if PYTHON.fullmatch(program) and rest and not rest[0].startswith("-"):
        return Launch(script=[str(_existing(rest[0], root)), *rest[1:]])
    if PYTHON.fullmatch(program):
        return Launch(command=["python", *rest])
    if program in ("pytest", "py.test"):
        return _by_pytest(rest, root)
    if program in LAUNCHERS and rest:
        return Launch(command=words)
    path = _existing(program, root)
    if path.suffix == ".sh":
        return Launch(command=["bash", str(path), *rest])
    if "::" in program or (root / path).is_dir() or _has_tests(_source(root, str(path))):
        return _by_pytest(words, root)
    return Launch(script=[str(path), *rest])


def _by_pytest(words: list[str], root: Path) -> Launch:
    """Split pytest's arguments into the selected tests, and the options that apply to each of them."""
    selected, options = [], []
    for before, word in pairwise(["", *words]):
        path, is_a_value = _path_of(word, root), before in OPTIONS_WITH_VALUES
        if path and not is_a_value and ("::" in word or path.suffix == ".py" or (root / path).is_dir()):
            selected.append(str(path) + "".join(word.partition("::")[1:]))
        else:
            options.append(word)
    return Launch(pytest=selected or ["."], options=options)


def _path_of(word: str, root: Path) -> Path | None:
    """Return the existing path, relative to the checkout, that a word or a pytest id names, or None."""
    name = word.partition("::")[0]
    return Path(os.path.relpath(root / name, root)) if name and path_in(root, name) else None


def _existing(word: str, root: Path) -> Path:
    if path := _path_of(word, root):
        return path
    raise UnusableInputError(f"the project has no file or folder {word.partition('::')[0]}")


def _source(root: Path, file: str) -> str:
    data = read_bytes(root, file) or b""
    try:
        return data.decode(tokenize.detect_encoding(io.BytesIO(data).readline)[0]).replace("\r\n", "\n")
    except (SyntaxError, UnicodeDecodeError):
        raise UnusableInputError(f"the project's {file} is no Python source") from None


def _has_tests(source: str) -> bool:
    """Return whether a file is for pytest. A `test` function that the file calls itself doesn't count."""
    try:
        tree = parse_python(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # it may use a newer Python's syntax
        return bool(re.search(r"^\s*def test", source, re.MULTILINE))
    nodes = list(ast.walk(tree))
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    tests = {function.name for function in functions if function.name.startswith("test")}
    callees = (node.func for node in nodes if isinstance(node, ast.Call))
    called = {getattr(callee, "id", None) or getattr(callee, "attr", None) for callee in callees}
    classes = (node for node in tree.body if isinstance(node, ast.ClassDef))
    inherits_tests = any(each.bases and re.search("^Test|Tests?$", each.name) for each in classes)
    return bool(tests - called) or inherits_tests
