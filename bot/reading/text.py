"""The size limit, and one spelling for text however it was saved."""

import re
from collections.abc import Iterable

from workers.errors import UnusableInputError

LIMIT_BYTES = 2 * 1024 * 1024
MAX_COMMENTS = 2500  # GitHub closes a thread at that many
TOO_LARGE = "the issue's text is over the limit of 2 MB; cut its logs down"

COLOUR_CODE = re.compile(r"[\x1b\ufffd\u241b]\[[0-9;]{0,20}[mKA]")
UNWRITABLE = re.compile(r"[\x00\ud800-\udfff]")


def refuse_oversize(texts: Iterable[str]) -> None:
    if sum(len(text.encode(errors="replace")) for text in texts) > LIMIT_BYTES:
        raise UnusableInputError(TOO_LARGE)


def clean(text: str) -> str:
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    text = UNWRITABLE.sub("\ufffd", COLOUR_CODE.sub("", text))
    return "\n".join(line.rstrip() for line in text.split("\n")).strip("\n")
