"""Looks in torch and the standard library for a name that a script lacks, or knows by an older address."""

from __future__ import annotations

import importlib.util
import inspect
import re

from repro_templates.harness.request import HOMES_OF_NAMES, Json

MISSING_NAME = re.compile(
    r"name '(?P<name>\w+)' is not defined"
    r"|cannot import name '(?P<imported>\w+)' from '(?P<source>torch[\w.]*)'"
    r"|module '(?P<module>torch[\w.]*)' has no attribute '(?P<attribute>\w+)'"
)


def find_name(message: str) -> Json | None:
    """`message` is that of the script's error."""
    match = MISSING_NAME.match(message)
    if not match:
        return None
    name = match["name"] or match["imported"] or match["attribute"]
    wanted_in = match["source"] or match["module"]
    # A plain word, such as `input` or `device`, is as likely the reporter's own variable.
    if not wanted_in and name.islower() and "_" not in name:
        return None
    if match["module"] and _is_a_submodule(wanted_in, name):
        return {"name": name, "module": wanted_in, "found": name, "is_a_module": True}
    # torch makes a function private, or public, by its underscore.
    renamed = [(wanted_in, other) for other in (f"_{name}", name.lstrip("_")) if wanted_in and other != name]
    for module, found in [*renamed, *((home, name) for home in HOMES_OF_NAMES)]:
        if _defines(module, found):
            return {"name": name, "wanted_in": wanted_in, "module": module, "found": found}
    return None


def _is_a_submodule(package: str, name: str) -> bool:
    try:
        return importlib.util.find_spec(f"{package}.{name}") is not None
    except ModuleNotFoundError:  # it is no package
        return False


def _defines(module: str, name: str) -> bool:
    try:
        value = getattr(importlib.import_module(module), name, None)
    except ImportError:  # not in this release
        return False
    return callable(value) and not inspect.ismodule(value)
