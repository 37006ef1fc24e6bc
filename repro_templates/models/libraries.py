"""Finds a part's class in the releases under test."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any

from repro_templates.models.family import Part
from repro_templates.models.session import NoStandInError


def class_of(part: Part) -> Any:
    name = exported_name(part)
    return getattr(library_with(name), name)


def exported_name(part: Part) -> str:
    for name in part.classes.split():
        if library_with(name):
            return name
    raise NoStandInError(f"these releases have no {part.classes.split()[0]}")


def library_with(name: str) -> Any:
    installed = filter(importlib.util.find_spec, ("diffusers", "transformers"))
    return next((each for each in map(importlib.import_module, installed) if hasattr(each, name)), None)
