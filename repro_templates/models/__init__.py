"""Stand-ins for the models that a script loads from a hub."""

from __future__ import annotations

import functools
from typing import Callable

from repro_templates.models import (
    adapters,
    calls,
    diffusers_loading,
    media,
    offloading,
    transformers_loading,
)
from repro_templates.models.blame import blamed
from repro_templates.models.session import NoStandInError, Session

__all__ = ["NoStandInError", "stand_in"]


def stand_in(mode: str, notes: list[str]) -> Callable[[BaseException], BaseException]:
    """Hook the libraries as the script imports them. `mode` is tiny, meta or real.

    Returns what turns the error that ended an uncompiled run into a NoStandInError, where it may be ours.
    """
    session = Session(mode, notes)
    for part in (diffusers_loading, transformers_loading, calls, adapters, offloading, media):
        part.install(session)
    return functools.partial(blamed, session)
