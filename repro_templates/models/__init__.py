"""Stand-ins for the models that a script loads from a hub."""

from __future__ import annotations

import functools
from typing import Callable

from repro_templates.models import language, media
from repro_templates.models.context import NoStandInError, StandInContext, blamed
from repro_templates.models.diffusion import calls, loaders, lora

__all__ = ["NoStandInError", "stand_in"]


def stand_in(mode: str, notes: list[str]) -> Callable[[BaseException], BaseException]:
    """Hook the libraries as the script imports them. `mode` is tiny, meta or real.

    Returns what turns the error that ended an uncompiled run into a NoStandInError, where it may be ours.
    """
    session = StandInContext(mode, notes)
    for part in (loaders, language, calls, lora):
        part.install(session)
    loaders.install_offloading(session)
    media.install(session)
    return functools.partial(blamed, session)
