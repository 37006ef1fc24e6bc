"""What a project declares in pyproject.toml, setup.cfg or setup.py. None of its code is run to find out.

Reads and copies a project's files. They may be a stranger's, so no link is followed out of them.
"""

import ast
import codecs
import configparser
import logging
import os
import re
import shutil
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from workers.environments.cache_dir import GB
from workers.errors import UnusableInputError

log = logging.getLogger(__name__)

MOST_FILES, MOST_BYTES = 100_000, GB
MOST_TEXT_BYTES = 2 << 20
# Version control may hold a token, and the others are made by tools.
LEFT_OUT = {".git", ".hg", ".svn", ".tox", ".nox", ".pixi", "node_modules", "__pycache__"}
LEFT_OUT |= {".pytest_cache", ".mypy_cache", ".ruff_cache"}
MARKS_OF_ENVIRONMENTS = ("pyvenv.cfg", "conda-meta")


def path_in(root: Path, name: str) -> Path | None:
    """Return the file or folder of this name, if it exists and lies inside the checkout."""
    if "\0" in name:
        return None
    path = Path(os.path.realpath(root / name))
    return path if os.path.exists(path) and path.is_relative_to(root.resolve()) else None  # noqa: PTH110


def read_bytes(root: Path, name: str) -> bytes | None:
    """Return None if the checkout has no such file."""
    path = path_in(root, name)
    if not (path and path.is_file()):
        return None
    if path.stat().st_size > MOST_TEXT_BYTES:
        raise UnusableInputError(f"the project's {name} is larger than {MOST_TEXT_BYTES >> 20} MB")
    return path.read_bytes()


def read_text(root: Path, name: str) -> str | None:
    data = read_bytes(root, name)
    if data is None:
        return None
    # PowerShell saves `pip freeze > requirements.txt` as UTF-16.
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace").replace("\r\n", "\n")


def copy_checkout(root: Path, target: Path, *, without: Path) -> None:
    """Make a copy that every user may read. `without` is a folder of ours that may lie inside."""
    try:
        entries = _within_limits(_entries(root, without))
        target.mkdir()
        target.chmod(0o755)
        for entry in entries:
            _copy(entry, root, target / Path(entry.path).relative_to(root))
    except PermissionError as error:
        raise UnusableInputError(f"the project's {error.filename} can't be read") from None


def _entries(folder: Path, without: Path) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if entry.name not in LEFT_OUT]
    for entry in entries:
        path = Path(entry.path)
        if not entry.is_dir(follow_symlinks=False):
            yield entry
        elif path != without and not any((path / mark).exists() for mark in MARKS_OF_ENVIRONMENTS):
            yield entry
            yield from _entries(path, without)


def _within_limits(entries: Iterator[os.DirEntry[str]]) -> list[os.DirEntry[str]]:
    listed, size = [], 0
    for entry in entries:
        listed.append(entry)
        size += entry.stat(follow_symlinks=False).st_size
        if len(listed) > MOST_FILES or size > MOST_BYTES:
            raise UnusableInputError(
                f"the project has over {MOST_FILES:,} files or {MOST_BYTES / GB:g} GB: use a clean clone"
            )
    return listed


def _copy(entry: os.DirEntry[str], root: Path, copy: Path) -> None:
    """Sockets, pipes and devices are left out."""
    path = Path(entry.path)
    if entry.is_symlink():
        place = path.readlink()
        is_absolute_and_inside = place.is_relative_to(root)
        copy.symlink_to(os.path.relpath(place, path.parent) if is_absolute_and_inside else place)
    elif entry.is_dir():
        copy.mkdir()
        copy.chmod(0o755)
    elif entry.is_file():
        shutil.copyfile(path, copy)
        copy.chmod(0o755 if entry.stat().st_mode & 0o100 else 0o644)


T = TypeVar("T")
BUILDS_EXTENSIONS = re.compile(r"\b(?:ext[_-]modules|rust_extensions|scikit_build_core|mesonpy|maturin)\b")
EXTENSION = re.compile(r"""Extension\(\s{0,80}(?:name ?= ?)?["']([\w.]{1,200})""")
# Where build tools write a module with the version, which a fresh clone lacks.
VERSION_FILE_KEYS = (
    "tool.setuptools_scm.write_to",
    "tool.setuptools_scm.version_file",
    "tool.hatch.build.hooks.vcs.version-file",
)


@dataclass
class Declarations:
    """Requirements are lines as in a requirements file, so `-r FILE` names one."""

    name: str = ""
    version: str = ""
    pythons: str = ""
    requirements: list[str] = field(default_factory=list)
    extras: dict[str, list[str]] = field(default_factory=dict)  # with the dependency groups
    package_folders: list[str] = field(default_factory=list)
    entry_points: dict[str, dict[str, str]] = field(default_factory=dict)
    version_files: list[str] = field(default_factory=list)
    extensions: list[str] | None = None  # None if it builds none; else those whose names are spelt out

    def add_extras(self, extras: dict[str, list[str]]) -> None:
        for name, lines in extras.items():
            self.extras.setdefault(re.sub(r"[-_.]+", "-", name).lower(), []).extend(lines)


def read_declarations(root: Path) -> Declarations:
    """Raises UnusableInputError for a file that can't be parsed."""
    found = Declarations()
    pyproject, setup_py = (read_text(root, name) or "" for name in ("pyproject.toml", "setup.py"))
    try:
        table = tomllib.loads(pyproject)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UnusableInputError(f"the project's pyproject.toml is not valid TOML: {error}") from None
    _add_standard_tables(found, table)
    _add_tools(found, table)
    _add_poetry(found, _at(table, "tool.poetry", dict))
    _add_setup_arguments(found, _setup_cfg(read_text(root, "setup.cfg") or ""))
    _add_setup_arguments(found, _setup_py(setup_py))
    if BUILDS_EXTENSIONS.search(f"{pyproject}\n{setup_py}"):
        declared = _at(table, "tool.setuptools.ext-modules", list)
        found.extensions = [*EXTENSION.findall(setup_py), *(_at(each, "name", str) for each in declared)]
    return found


def _at(table: object, path: str, kind: type[T]) -> T:
    """Return the value at a dotted path, or an empty one if it is missing or of another type."""
    for key in path.split("."):
        table = table.get(key) if isinstance(table, dict) else None
    return table if isinstance(table, kind) else kind()


def _lines(value: object) -> list[str]:
    values = value if isinstance(value, list | tuple) else [value]
    lines = (line.strip() for each in values if isinstance(each, str) for line in each.splitlines())
    return [line for line in lines if line]


def _add_standard_tables(found: Declarations, table: dict[str, Any]) -> None:
    project = _at(table, "project", dict)
    found.name, found.version = _at(project, "name", str), _at(project, "version", str)
    found.pythons = _at(project, "requires-python", str)
    found.requirements += _lines(project.get("dependencies"))
    found.add_extras({k: _lines(v) for k, v in _at(project, "optional-dependencies", dict).items()})
    groups = _at(table, "dependency-groups", dict)
    for name, members in groups.items():
        included = [_at(each, "include-group", str) for each in members] if isinstance(members, list) else []
        found.add_extras({name: [*_lines(members), *(f".[{group}]" for group in included if group)]})
    points = {**_at(project, "entry-points", dict), "console_scripts": _at(project, "scripts", dict)}
    found.entry_points = {group: named for group, named in points.items() if isinstance(named, dict)}


def _add_tools(found: Declarations, table: dict[str, Any]) -> None:
    def files(value: object) -> list[str]:
        return [f"-r {name}" for name in _lines(value.get("file"))] if isinstance(value, dict) else []

    setuptools, hatch = _at(table, "tool.setuptools", dict), _at(table, "tool.hatch", dict)
    dynamic = _at(setuptools, "dynamic", dict)
    found.requirements += files(dynamic.get("dependencies"))
    found.add_extras({k: files(v) for k, v in _at(dynamic, "optional-dependencies", dict).items()})
    found.add_extras({k: _lines(v) for k, v in _at(table, "tool.pdm.dev-dependencies", dict).items()})
    for name, path in (("dev", "tool.uv.dev-dependencies"), ("test", "tool.hatch.envs.test.dependencies")):
        if lines := _lines(_at(table, path, list)):
            found.add_extras({name: lines})
    found.package_folders += [
        *_lines(_at(setuptools, "package-dir", dict).get("")),
        *_lines(_at(setuptools, "packages.find", dict).get("where")),
        *(str(Path(each).parent) for each in _lines(_at(hatch, "build.targets.wheel.packages", list))),
        *_lines(_at(table, "tool.pdm.build.package-dir", str)),
        *_lines(_at(table, "tool.maturin.python-source", str)),
    ]
    found.version_files += [name for key in VERSION_FILE_KEYS if (name := _at(table, key, str))]


def _add_poetry(found: Declarations, poetry: dict[str, Any]) -> None:
    def lines(dependencies: dict[str, Any]) -> list[str]:
        wanted = {k: v for k, v in dependencies.items() if k != "python" and not _at(v, "optional", bool)}
        return [_poetry_requirement(name, value) for name, value in wanted.items()]

    found.name = found.name or _at(poetry, "name", str)
    found.version = found.version or _at(poetry, "version", str)
    found.requirements += lines(_at(poetry, "dependencies", dict))
    groups = {name: _at(group, "dependencies", dict) for name, group in _at(poetry, "group", dict).items()}
    groups = {"dev": _at(poetry, "dev-dependencies", dict), **groups}
    found.add_extras({name: lines(group) for name, group in groups.items() if group})
    found.package_folders += [_at(each, "from", str) for each in _at(poetry, "packages", list)]


def _poetry_requirement(name: str, value: object) -> str:
    """Translate Poetry's `^1.2`, `~1.2` and `1.2` into standard specifiers."""
    if any(_at(value, source, str) for source in ("git", "path", "url")):
        return f"{name} @ elsewhere"
    extras = ",".join(_lines(_at(value, "extras", list)))
    wanted = (value if isinstance(value, str) else _at(value, "version", str)).strip()
    if short := re.fullmatch(r"([\^~]) ?(\d+(?:\.\d+)*)", wanted):
        parts = short[2].split(".")
        zeros = next((place for place, part in enumerate(parts) if part != "0"), len(parts) - 1)
        fixed = parts[: zeros + 1] if short[1] == "^" else parts[:2]
        wanted = f">={short[2]},=={'.'.join(fixed)}.*"
    elif wanted == "*" or "|" in wanted:
        wanted = ""
    elif wanted[:1].isdigit():
        wanted = f"=={wanted}"
    return f"{name}[{extras}]{wanted}"


def _add_setup_arguments(found: Declarations, arguments: dict[str, Any]) -> None:
    found.name = found.name or _at(arguments, "name", str)
    found.version = found.version or _at(arguments, "version", str)
    found.pythons = found.pythons or _at(arguments, "python_requires", str)
    found.requirements += _lines(arguments.get("install_requires"))
    found.add_extras({str(k): _lines(v) for k, v in _at(arguments, "extras_require", dict).items()})
    if for_tests := _lines(arguments.get("tests_require")):
        found.add_extras({"test": for_tests})
    found.package_folders += _lines(_at(arguments, "package_dir", dict).get(""))
    for group, lines in _at(arguments, "entry_points", dict).items():
        pairs = (line.partition("=") for line in _lines(lines))
        found.entry_points.setdefault(group, {}).update({k.strip(): v.strip() for k, _, v in pairs})


def _setup_cfg(text: str) -> dict[str, Any]:
    """Return its settings as the arguments of `setup`."""
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        parser.read_string(text)
    except configparser.Error as error:
        raise UnusableInputError(f"the project's setup.cfg can't be parsed: {error.message}") from None
    sections = {
        name: {key: re.sub(r"^file: *", "-r ", value) for key, value in parser[name].items()}
        for name in parser.sections()
    }
    options = sections.get("options", {})
    folders = (line.partition("=") for line in _lines(options.get("package_dir")))
    return {
        **sections.get("metadata", {}),
        **options,
        "extras_require": sections.get("options.extras_require"),
        "entry_points": sections.get("options.entry_points"),
        "package_dir": {package.strip(): folder.strip() for package, _, folder in folders},
    }


def _setup_py(text: str) -> dict[str, Any]:
    """Return those arguments of `setup` that are literals, or names of literals."""
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        log.warning("the project's setup.py is left out, as it can't be parsed: %s", error)
        return {}
    named = {
        target.id: node.value
        for node in nodes
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name)
    }
    calls = (node for node in nodes if isinstance(node, ast.Call))
    setups = [call for call in calls if getattr(call.func, "attr", getattr(call.func, "id", "")) == "setup"]
    return {
        keyword.arg: _literal(keyword.value, named)
        for call in setups
        for keyword in call.keywords
        if keyword.arg
    }


def _literal(node: ast.expr | None, named: dict[str, ast.expr]) -> object:
    """Whatever is computed becomes None. A name is looked up only once, so that none can loop."""
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.Name(id=name) if name in named:
            return _literal(named[name], {})
        case ast.List(elts=members) | ast.Tuple(elts=members):
            return [_literal(member, named) for member in members]
        case ast.Dict(keys=keys, values=values):
            pairs = zip(keys, values, strict=True)
            return {
                key.value: _literal(value, named) for key, value in pairs if isinstance(key, ast.Constant)
            }
        case ast.BinOp(left=left, op=ast.Add(), right=right):
            sides = _literal(left, named), _literal(right, named)
            return [member for side in sides if isinstance(side, list) for member in side]
    return None
