"""The libraries import lazily, so importing them alone leaves no bytecode for what a trial loads."""

from __future__ import annotations

import contextlib
import importlib.util

from repro_templates.models.diffusion.layouts import library_with
from repro_templates.models.families.table import FAMILIES


def import_usual_classes() -> None:
    names = ["AutoModelForCausalLM", "AutoTokenizer"]
    if importlib.util.find_spec("diffusers"):
        names += [family.pipeline for family in FAMILIES.values()]
        names += [
            name
            for family in FAMILIES.values()
            for part in family.parts.values()
            for name in part.classes.split()
        ]
    for name in dict.fromkeys(names):
        # What fails here fails again in the trial, which reports it.
        with contextlib.suppress(Exception):
            library_with(name)
