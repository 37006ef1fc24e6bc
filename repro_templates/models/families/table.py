"""Loads table.json: the options of well-known models, for when the hub gives no config.

A family has the fields of `Family`, or is `like` another and gives what differs. A model's id is tried
against the families in order, so a variant comes before its plain form.

A part names its `class`, or is `like` one of the shared parts. Its other keys are the real model's options,
where they differ from the class's defaults and outlive shrinking. In a variant, a part with neither key
changes the options of the inherited part, and null removes it.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Sequence

from repro_templates.harness.request import Json

TABLE = json.loads(Path(__file__).with_name("table.json").read_bytes())


@dataclass(frozen=True)
class Part:
    """A component of a pipeline."""

    classes: str  # with spaces between: the first that the release has is used
    config: Json


@dataclass(frozen=True)
class Family:
    """Diffusion models that share a pipeline and its components' options."""

    ids: str  # a pattern, sought among the words of the model's name
    pipeline: str
    parts: dict[str, Part]
    prefix: str  # of the names of all its pipelines
    size: Sequence[int] = (1024, 1024)  # the default height and width
    multiple: int = 16  # of which height and width must be
    options: Json = field(default_factory=dict)  # of the pipeline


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
# By a pattern of their names: those whose id doesn't tell their type, or that differ from its defaults.
LANGUAGE_MODELS: dict[str, Json] = TABLE["language_models"]
