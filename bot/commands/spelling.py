"""Finds the word that a typo was meant to be."""

from collections.abc import Iterable
from difflib import get_close_matches

MAX_WORD_LENGTH = 100  # difflib is quadratic


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(get_close_matches(word[:MAX_WORD_LENGTH], list(choices), 1, cutoff)), None)
