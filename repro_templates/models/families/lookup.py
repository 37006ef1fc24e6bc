"""Tells which family a model belongs to: by its id, else by the rest of the script."""

from __future__ import annotations

import re
from typing import Any, Sequence

from repro_templates.models.families.table import FAMILIES, Family, Part
from repro_templates.models.live_code import LiveCode

SCRIPT = ("__main__", "__mp_main__")
# Of an id, an address, or a path in somebody's home.
OWNER = re.compile(r"^(https?://[^/]+/|/home/|/Users/)?[^/]*/")
# Anywhere but inside a word. A capital begins one: SDXL|Turbo, juggernaut|XL.
EDGE = r"(?-i:(?<![A-Za-z])|(?![A-Za-z])|(?<=[a-z])(?=[A-Z])|(?=[A-Z][a-z]))"
ID = re.compile(r"[\w.-]+/[\w.-]+(?<!\.png|\.jpg|\.gif|\.mp4)")


def is_named(pattern: str, model: str) -> bool:
    """Whether the pattern matches whole words of the model's name, without its owner's."""
    words = pattern.replace(".*", f"{EDGE}.*{EDGE}")
    return bool(re.search(f"{EDGE}(?:{words}){EDGE}", OWNER.sub("", model), re.IGNORECASE))


def spelling(name: str) -> str:
    """A pattern for the name, however it is hyphenated."""
    return "[-_.]?".join(re.findall("[a-z0-9]", name.lower()))


def library_name(cls: Any) -> str:
    """Of the class, or of the library's that the script has derived it from."""
    return str(next(base.__name__ for base in cls.__mro__ if base.__module__ not in SCRIPT))


def families_of(pipeline: Any) -> list[Family]:
    """Those with the longest prefix that fits the class, or the library's class that it derives from."""
    name = library_name(pipeline)
    # Flux2 and LTX2 are other models than Flux and LTX.
    fitting = [
        each for each in FAMILIES.values() if re.match(rf"{each.prefix}\D", name) or each.pipeline == name
    ]
    longest = max((len(each.prefix) for each in fitting), default=0)
    return [each for each in fitting if len(each.prefix) == longest]


def family_of_pipeline(pipeline: Any, model: str) -> Family | None:
    if pipeline is None:
        return _by_id(list(FAMILIES.values()), model)
    candidates = families_of(pipeline)
    named = [
        each
        for each in candidates
        if each.pipeline == library_name(pipeline) and "Inpaint" not in each.pipeline
    ]
    # A family's plain form comes after its variants.
    plain = [each for each in named if "Img2Img" not in each.pipeline] or candidates
    return _by_id(candidates, model) or next(reversed(plain), None)


def part_for(class_name: str | None, model: str, subfolder: str, script: LiveCode) -> Part | None:
    """Without a class, the subfolder alone names the part."""

    def find(family: Family) -> Part | None:
        fitting = {
            name: part
            for name, part in family.parts.items()
            if (class_name in part.classes.split() if class_name else name == subfolder)
        }
        return fitting.get(subfolder) or next(iter(fitting.values()), None)

    candidates = [each for each in FAMILIES.values() if find(each)]
    family = _by_id(candidates, model) or _by_script(candidates, script)
    if not family and class_name and candidates:
        family = candidates[-1]
    return find(family) if family else None


def _by_id(candidates: Sequence[Family], model: str) -> Family | None:
    return next((each for each in candidates if is_named(each.ids, model)), None)


def _by_script(candidates: Sequence[Family], script: LiveCode) -> Family | None:
    ids = list(filter(ID.fullmatch, script.strings))
    for family in candidates:
        if any(_by_id([family], model) for model in ids):
            return family
    named = [each for each in candidates if script.uses(rf"\.{each.prefix}\w*Pipeline")]
    return max(reversed(named), key=lambda each: len(each.prefix), default=None)
