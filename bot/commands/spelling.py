"""Finding what was meant."""

from collections.abc import Iterable
from difflib import get_close_matches

LONGEST_WORD = 100  # difflib is quadratic


def nearest(word: str, choices: Iterable[str], likeness: float = 0.6) -> str | None:
    return next(iter(get_close_matches(word[:LONGEST_WORD], list(choices), 1, likeness)), None)
