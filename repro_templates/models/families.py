"""Looks a model up in families.json, which has well-known models' configs for when the hub gives none.

A family has the fields of `Family`, or is `like` another and lists what differs. A model's id is tried
against the families in order, so a variant comes before its base family.

A part names its `class`, or is `like` one of the shared parts. Its other keys are those options of the real
model that differ from the class's defaults and survive shrinking. In a variant, a part with neither key
changes the options of the inherited part, and null removes it.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Sequence

from repro_templates.harness.request import Json
from repro_templates.models.live_code import LiveCode

TABLE = json.loads(Path(__file__).with_name("families.json").read_bytes())
# Configs by name pattern, for models whose id doesn't give their type or that differ from its defaults.
LANGUAGE_MODELS: dict[str, Json] = TABLE["language_models"]


SCRIPT_MODULES = ("__main__", "__mp_main__")
# Matches the owner at the start of a model's id, a URL, or a path in somebody's home folder.
OWNER = re.compile(r"^(https?://[^/]+/|/home/|/Users/)?[^/]*/")
# Matches anywhere but inside a word. A capital starts a new word: SDXL|Turbo, juggernaut|XL.
EDGE = r"(?-i:(?<![A-Za-z])|(?![A-Za-z])|(?<=[a-z])(?=[A-Z])|(?=[A-Z][a-z]))"
ID = re.compile(r"[\w.-]+/[\w.-]+(?<!\.png|\.jpg|\.gif|\.mp4)")


@dataclass(frozen=True)
class Part:
    """A component of a pipeline."""

    classes: str  # names separated by spaces; the first that the installed release has is used
    config: Json


@dataclass(frozen=True)
class Family:
    """Diffusion models that share a pipeline and its components' options."""

    ids: str  # a regular expression, matched against the words of the model's name
    pipeline: str
    parts: dict[str, Part]
    prefix: str  # the start of the names of all its pipeline classes
    size: Sequence[int] = (1024, 1024)  # the default height and width
    multiple: int = 16  # height and width must be multiples of this
    options: Json = field(default_factory=dict)  # the pipeline's own options


def _load_family(name: str) -> Family:
    entry = dict(TABLE["families"][name])
    inherited = vars(_load_family(entry.pop("like"))) if "like" in entry else {}
    parts = dict(inherited.get("parts", {}))
    for component, change in entry.get("parts", {}).items():
        if change is None:
            del parts[component]
        else:
            parts[component] = _load_part(change, parts.get(component))
    return Family(**{**inherited, **entry, "parts": parts})


def _load_part(entry: Json, inherited: Part | None) -> Part:
    config = dict(entry)
    if "like" in config:
        config = {**TABLE["shared_parts"][config.pop("like")], **config}
    if inherited and "class" not in config:
        return Part(inherited.classes, {**inherited.config, **config})
    return Part(config.pop("class"), config)


FAMILIES = {name: _load_family(name) for name in TABLE["families"]}


def is_named(pattern: str, model: str) -> bool:
    """Return whether the pattern matches whole words in the model's name, ignoring its owner."""
    words = pattern.replace(".*", f"{EDGE}.*{EDGE}")
    return bool(re.search(f"{EDGE}(?:{words}){EDGE}", OWNER.sub("", model), re.IGNORECASE))


def name_pattern(name: str) -> str:
    """Return a pattern that matches the name, with or without separators between its characters."""
    return "[-_.]?".join(re.findall("[a-z0-9]", name.lower()))


def library_name(cls: Any) -> str:
    """Return the class's name or, for a class of the script's, that of its library base class."""
    return str(next(base.__name__ for base in cls.__mro__ if base.__module__ not in SCRIPT_MODULES))


def families_of(pipeline: Any) -> list[Family]:
    """Return the families that a pipeline class may belong to: those with the longest matching prefix."""
    name = library_name(pipeline)
    # No digit may follow the prefix, because Flux2 and LTX2 aren't Flux and LTX.
    fitting = [
        family
        for family in FAMILIES.values()
        if re.match(rf"{family.prefix}\D", name) or family.pipeline == name
    ]
    longest = max((len(family.prefix) for family in fitting), default=0)
    return [family for family in fitting if len(family.prefix) == longest]


def family_of_pipeline(pipeline: Any, model: str) -> Family | None:
    """Return the class's family that the model's id names, else its default. With no class, use the id."""
    if pipeline is None:
        return _by_id(list(FAMILIES.values()), model)
    candidates = families_of(pipeline)
    named = [
        candidate
        for candidate in candidates
        if candidate.pipeline == library_name(pipeline) and "Inpaint" not in candidate.pipeline
    ]
    # A base family comes after its variants in the table, so the last one is the default.
    plain = [family for family in named if "Img2Img" not in family.pipeline] or candidates
    return _by_id(candidates, model) or next(reversed(plain), None)


def part_for(class_name: str | None, model: str, subfolder: str, script: LiveCode) -> Part | None:
    """Return the table's entry for a component, found by its class or, with no class, by its subfolder."""

    def find(family: Family) -> Part | None:
        fitting = {
            name: part
            for name, part in family.parts.items()
            if (class_name in part.classes.split() if class_name else name == subfolder)
        }
        return fitting.get(subfolder) or next(iter(fitting.values()), None)

    candidates = [family for family in FAMILIES.values() if find(family)]
    family = _by_id(candidates, model) or _by_script(candidates, script)
    if not family and class_name and candidates:
        family = candidates[-1]
    return find(family) if family else None


def _by_id(candidates: Sequence[Family], model: str) -> Family | None:
    return next((candidate for candidate in candidates if is_named(candidate.ids, model)), None)


def _by_script(candidates: Sequence[Family], script: LiveCode) -> Family | None:
    ids = list(filter(ID.fullmatch, script.strings))
    for family in candidates:
        if any(_by_id([family], model) for model in ids):
            return family
    named = [candidate for candidate in candidates if script.uses(rf"\.{candidate.prefix}\w*Pipeline")]
    return max(reversed(named), key=lambda family: len(family.prefix), default=None)
