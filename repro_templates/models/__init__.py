"""Stand-ins for the models that a script loads from a hub."""

from __future__ import annotations

import functools
from typing import Callable

from repro_templates.models import media
from repro_templates.models.context import NoStandInError, StandInContext, blamed
from repro_templates.models.diffusion import calls, lora, offloading
from repro_templates.models.diffusion import loaders as diffusers_loaders
from repro_templates.models.language import loaders as transformers_loaders

__all__ = ["NoStandInError", "stand_in"]


def stand_in(mode: str, notes: list[str]) -> Callable[[BaseException], BaseException]:
    """Hook the libraries as the script imports them. `mode` is tiny, meta or real.

    Returns what turns the error that ended an uncompiled run into a NoStandInError, where it may be ours.
    """
    session = StandInContext(mode, notes)
    for part in (diffusers_loaders, transformers_loaders, calls, lora, offloading, media):
        part.install(session)
    return functools.partial(blamed, session)
