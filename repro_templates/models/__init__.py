"""Stand-ins for the models that a script loads from a hub."""

from __future__ import annotations

import functools
from typing import Callable

from repro_templates.models import language, media
from repro_templates.models.context import NoStandInError, StandInContext, blamed
from repro_templates.models.diffusion import calls, loaders, lora

__all__ = ["NoStandInError", "stand_in"]


def stand_in(mode: str, notes: list[str]) -> Callable[[BaseException], BaseException]:
    """Patch the libraries' loaders so that they give stand-ins. `mode` is "tiny", "meta" or "real".

    Each change is described in `notes`. The returned function takes the error that ended an uncompiled run,
    and replaces it with a NoStandInError if a stand-in may have caused it.
    """
    context = StandInContext(mode, notes)
    for module in (loaders, language, calls, lora):
        module.install(context)
    loaders.install_offloading(context)
    media.install(context)
    return functools.partial(blamed, context)
