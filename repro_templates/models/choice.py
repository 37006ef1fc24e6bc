"""Tells which family a model belongs to: by its id, else by the rest of the script."""

from __future__ import annotations

import re
from typing import Any, Sequence

from repro_templates.models.family import Family, Part
from repro_templates.models.variants import FAMILIES


def letters(text: str) -> str:
    return re.sub(r"[^a-z0-9]", "", text.lower())


def families_of(pipeline: Any) -> list[Family]:
    """Those with the longest prefix that fits the class, or the library's class that it derives from."""
    name = next(base.__name__ for base in pipeline.__mro__ if base.__module__.startswith("diffusers."))
    # Flux2 and LTX2 are other models than Flux and LTX.
    fitting = [each for each in FAMILIES if re.match(rf"{each.prefix}\D", name) or each.pipeline == name]
    longest = max((len(each.prefix) for each in fitting), default=0)
    return [each for each in fitting if len(each.prefix) == longest]


def family_of_pipeline(pipeline: Any, model: str) -> Family | None:
    if pipeline is None:
        return _by_id(FAMILIES, model)
    candidates = families_of(pipeline)
    named = [
        each for each in candidates if each.pipeline == pipeline.__name__ and "Inpaint" not in each.pipeline
    ]
    # A family's plain form comes after its variants.
    plain = [each for each in named if "Img2Img" not in each.pipeline] or candidates
    return _by_id(candidates, model) or next(reversed(plain), None)


def part_for(class_name: str | None, model: str, subfolder: str, script: str) -> Part | None:
    """Without a class, the subfolder alone names the part."""

    def find(family: Family) -> Part | None:
        fitting = {
            name: part
            for name, part in family.parts.items()
            if (class_name in part.classes.split() if class_name else name == subfolder)
        }
        return fitting.get(subfolder) or next(iter(fitting.values()), None)

    candidates = [each for each in FAMILIES if find(each)]
    family = _by_id(candidates, model) or _by_script(candidates, script)
    if not family and class_name and candidates:
        family = candidates[-1]
    return find(family) if family else None


def _by_id(candidates: Sequence[Family], model: str) -> Family | None:
    return next((each for each in candidates if re.search(each.ids, model.lower())), None)


def _by_script(candidates: Sequence[Family], script: str) -> Family | None:
    ids = re.findall(r"""["']([\w.-]+/[\w.-]+)["']""", script)
    for family in candidates:
        if any(_by_id([family], model) for model in ids):
            return family
    named = [each for each in candidates if re.search(rf"\b{each.prefix}\w*Pipeline", script)]
    return max(reversed(named), key=lambda each: len(each.prefix), default=None)
