"""Makes a writable copy of a project's checkout, and makes it look installed without building it.

Run as a program, this compiles one folder to bytecode, so that trials needn't. It imports nothing from that
folder, because its output outlives the sandbox.
"""

from __future__ import annotations

import contextlib
import functools
import os
import py_compile
import shutil
import sys
import sysconfig
import tempfile
import time
from importlib import metadata
from pathlib import Path
from types import ModuleType

from repro_templates.harness.request import (
    BYTECODE,
    CHECKOUT,
    IMPORTED_ANEW,
    ROOT,
    Json,
    Request,
    project_root,
    wheel_folders,
)
from repro_templates.harness.sharing import copy_or_link

NEVER_IMPORTED = ("test", "tests", "docs", "examples", "benchmarks")
LINKED_FROM_BYTES = 8 << 20  # larger files are weights or data that are only read, and the copy is in memory
PROGRAM = """\
#!{python}
import functools, importlib, sys
if __name__ == "__main__":
    sys.exit(functools.reduce(getattr, {names!r}, importlib.import_module({module!r}))())
"""


def compile_folder(folder: Path, target: Path, seconds: float) -> None:
    """Write a folder's bytecode to `target`, laid out as for PYTHONPYCACHEPREFIX. Stop after `seconds`."""
    end = time.monotonic() + seconds
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if name.isidentifier() and name not in NEVER_IMPORTED)
        for source in (Path(parent, name) for name in files if name.endswith(".py")):
            if time.monotonic() > end:
                return
            compiled = target / source.relative_to(folder).with_suffix(f".{sys.implementation.cache_tag}.pyc")
            with contextlib.suppress(py_compile.PyCompileError, OSError):  # an import would report it
                py_compile.compile(str(source), str(compiled), doraise=True)


def use_bytecode(places: dict[Path, Path]) -> None:
    """Let Python find precompiled bytecode. `places` maps each import path to the folder that holds it."""
    if not sys.pycache_prefix:
        return
    prefix = Path(tempfile.gettempdir(), "bytecode")
    prefix.symlink_to(sys.pycache_prefix)
    for place, folder in places.items():
        bytecode = folder / BYTECODE.format("{}.{}".format(*sys.version_info))
        if bytecode.is_dir():
            link = prefix / place.relative_to("/")
            for parent in reversed(link.relative_to(prefix).parents):
                _make_writable(prefix / parent)
            link.symlink_to(bytecode)
    sys.pycache_prefix = os.environ["PYTHONPYCACHEPREFIX"] = str(prefix)


def _make_writable(folder: Path) -> None:
    """Replace a link to a folder by a folder of links."""
    entries = list(folder.resolve().iterdir()) if folder.is_symlink() else []
    if folder.is_symlink():
        folder.unlink()
    folder.mkdir(exist_ok=True)
    for entry in entries:
        (folder / entry.name).symlink_to(entry)


def copy_checkout(request: Request) -> None:
    """Copy the checkout, write any edited test into it, and set the variables that make it look installed."""
    project, root = request.project, project_root()
    checkout, bytecode = Path(f"{ROOT}{CHECKOUT}"), shutil.ignore_patterns(BYTECODE.format("*"))
    copy = functools.partial(copy_or_link, link_from=LINKED_FROM_BYTES)
    shutil.copytree(checkout, root, symlinks=True, ignore=bytecode, copy_function=copy)
    use_bytecode({root: checkout, **{Path(folder): Path(folder) for folder in wheel_folders()}})
    for name, text in project["made_by_a_build"].items():
        if (root / name).parent.is_dir() and not (root / name).exists():
            (root / name).write_text(text)
    if project["is_edited"] and not request.is_reproducer:
        (root / project["file"]).write_text(request.source, encoding="utf-8")
    _install(project)
    # Wheels come last, so that they hide no installed package. `_install` links those that must come first.
    path = [*_folders(project), os.environ["PYTHONPATH"], sysconfig.get_path("purelib"), *wheel_folders()]
    os.environ["PYTHONPATH"] = os.pathsep.join(path)
    os.environ["PATH"] = os.pathsep.join([str(_installed() / "bin"), os.environ["PATH"]])
    for name, value in project["variables"].items():
        is_a_path = name in ("PATH", "PYTHONPATH")
        os.environ[name] = os.pathsep.join([value, os.environ[name]]) if is_a_path else value


def enter(project: Json) -> None:
    """Give this fork the working folder and the `sys.path` that a new process in the project would have."""
    os.chdir(project_root())
    given = project["variables"].get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:0] = [*(str(Path(folder).absolute()) for folder in given if folder), *_folders(project)]
    sys.path += [folder for folder in wheel_folders() if folder not in sys.path]
    if f"{IMPORTED_ANEW}.py" in project["ahead"]:
        sys.modules.pop(IMPORTED_ANEW, None)
    sys.modules["__main__"] = ModuleType("__main__")


def _installed() -> Path:
    return Path(tempfile.gettempdir(), "installed")


def _folders(project: Json) -> list[str]:
    return [*(str(project_root() / name) for name in project["package_folders"]), str(_installed())]


def _install(project: Json) -> None:
    """Write what an installer would: the project's metadata, and the console scripts of all packages."""
    folder = _installed()
    (folder / "bin").mkdir(parents=True)
    for name in project["ahead"]:
        (folder / name).symlink_to(Path(wheel_folders()[0], name))
    if project["name"]:
        information = folder / f"{project['name'].replace('-', '_').replace('/', '_')}-0.dist-info"
        information.mkdir()
        (information / "METADATA").write_text(project["metadata"], encoding="utf-8")
        (information / "entry_points.txt").write_text(project["entry_points"], encoding="utf-8")
    # uv's own scripts name an interpreter that lacks torch, or a folder outside the sandbox.
    for distribution in metadata.distributions(
        path=[*wheel_folders(), sysconfig.get_path("purelib"), str(folder)]
    ):
        for point in distribution.entry_points:
            module, _, names = point.value.partition("[")[0].strip().partition(":")
            if point.group == "console_scripts" and "/" not in point.name:
                program = folder / "bin" / point.name
                program.write_text(
                    PROGRAM.format(python=sys.executable, module=module, names=names.split("."))
                )
                program.chmod(0o755)


if __name__ == "__main__":
    compile_folder(Path(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3]))
