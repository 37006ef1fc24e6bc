"""Tells a stand-in's own trouble from the script's, in a run where nothing is compiled."""

from __future__ import annotations

import re
import traceback
from pathlib import Path

from repro_templates.models.session import NoStandInError, Session

# The real model has other sizes, more blocks, its values, and a GPU's kernels.
MISFIT = re.compile(
    r"shape|\bsizes?\b|dimension|channels|divisible|broadcast|out of (range|bounds)"
    r"|\bmeta\b|\bHalf\b|stand-in-",
    re.IGNORECASE,
)
OURS = str(Path(__file__).parent)


def blamed(session: Session, error: BaseException) -> BaseException:
    """The error itself, or a NoStandInError in its place."""
    if isinstance(error, (NoStandInError, ImportError)) or not isinstance(error, Exception):
        return error
    raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
    # A wrapper of ours is the last frame of a call with wrong arguments, too.
    is_ours = raised_in.startswith(OURS) and not isinstance(error, TypeError)
    is_suspect = session.mode != "real" and session.notes and (session.guessed or MISFIT.search(str(error)))
    if not (is_ours or is_suspect):
        return error
    return NoStandInError(f"the stand-in may not fit the script: {error!r}").with_traceback(
        error.__traceback__
    )
