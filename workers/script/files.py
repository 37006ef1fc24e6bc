"""Makes one script of several files, by having it write the others before it uses them."""

import ast
import re
import sys
from collections.abc import Mapping
from pathlib import PurePosixPath

from workers.environments.packages import ALLOWED
from workers.script.editing import parses

# A path below the working folder.
RELATIVE_PATH = r"(?:\./)?(?:\w[\w-]{0,60}/){0,5}"


def with_files(script: str, files: Mapping[str, str]) -> tuple[str, list[str]]:
    """Return the script with those `files` that it imports or names, and their names."""
    needed: list[str] = []
    users = [script]
    for user in users:  # the list grows, as a module may need further files
        found = [name for name in files if name not in needed and _is_used(name, user)]
        needed += found
        users += [files[name] for name in found if name.endswith(".py")]
    if not (needed and parses(script)):
        return script, []
    code = "\n".join(users)
    writing = [
        writing_a_module(name, files[name])
        if name.endswith(".py")
        else _writing_data(name, files[name], code)
        for name in needed
    ]
    futures = [node for node in ast.parse(script).body if getattr(node, "module", "") == "__future__"]
    start, lines = max((node.end_lineno or 0 for node in futures), default=0), script.split("\n")
    return "\n".join([*lines[:start], *writing, *lines[start:]]), needed


def writing_a_module(name: str, module: str) -> str:
    """Return statements that put the module where an import finds it."""
    return (
        "import pathlib, sys, tempfile\n"
        "sys.path.insert(0, tempfile.mkdtemp())\n"
        f'pathlib.Path(sys.path[0], "{name}").write_text({_literal(f"{chr(10)}{module}")})'
    )


def _is_used(name: str, code: str) -> bool:
    if name.endswith(".py"):
        module = name.removesuffix(".py")
        if not module.isidentifier() or module in sys.stdlib_module_names or module in ALLOWED:
            return False  # an excerpt of a library's file must not hide the library
        return bool(re.search(rf"^ *(?:import|from) {module}\b", code, re.MULTILINE))
    return _path_of(name, code) is not None


def _path_of(name: str, code: str) -> str | None:
    found = re.search(rf"""(["'])({RELATIVE_PATH}{re.escape(name)})\1""", code)
    return found[2] if found else None


def _writing_data(name: str, text: str, code: str) -> str:
    path = PurePosixPath(_path_of(name, code) or name)
    lines = ["import pathlib"]
    if path.parent.name:
        lines.append(f"pathlib.Path({str(path.parent)!r}).mkdir(parents=True, exist_ok=True)")
    return "\n".join([*lines, f"pathlib.Path({str(path)!r}).write_text({_literal(text)})"])


def _literal(text: str) -> str:
    text = text.removesuffix("\n") + "\n"
    return repr(text) if "'''" in text else f"r'''{text}'''"
