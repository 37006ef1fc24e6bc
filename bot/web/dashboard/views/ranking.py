"""The issues that are nearest to a pasted error, where none has every word of it."""

import re
from collections.abc import Sequence
from math import log

from sqlalchemy.orm import Session

from bot.store.full_text import issues_with, words_of

MOST_NAMES = 60
LEAST_SHARE = 0.5  # of the weight of the query's words, which an issue must exceed
LEAST_SHARE_OF_BEST = 0.8  # or the hints that torch adds to every error would list every issue
QUOTED_OR_NAME = re.compile(r'(?<!file )"([^"]+)"|(\w+)')
# They differ from machine to machine, where the name of the file doesn't.
FOLDERS = re.compile(r"(?<![\w/\\.-])(?:[\w.~:-]*[/\\]){2,}")


def nearest_issues(session: Session, text: str, candidates: Sequence[int]) -> list[int]:
    """Rank the candidates by the words that they share with the text. Equals keep their order.

    The rarer a word is among the candidates, the more it weighs. No other issue has a say, so the order
    tells nothing of those that are private.
    """
    allowed = set(candidates)
    scores = dict.fromkeys(candidates, 0.0)
    shares = dict.fromkeys(candidates, 0.0)
    whole = 0.0
    for name in _names_in(text):
        having = issues_with(session, name) & allowed
        weight = log(1 + len(allowed) / max(len(having), 1))
        _add(scores, having, weight)
        # A size, a line or a name such as s77 changes from run to run. It ranks, but excludes no issue.
        if not any(character.isdigit() for word in name for character in word):
            _add(shares, having, weight)
            whole += weight
    near = [each for each in candidates if shares[each] > LEAST_SHARE * whole]
    best = max((scores[each] for each in near), default=0)
    near = [each for each in near if scores[each] >= LEAST_SHARE_OF_BEST * best]
    return sorted(near, key=lambda each: -scores[each])


def _names_in(text: str) -> list[tuple[str, ...]]:
    found = QUOTED_OR_NAME.findall(FOLDERS.sub("", text))
    names = dict.fromkeys(tuple(words_of(quoted or name)) for quoted, name in found)
    return [name for name in names if name][:MOST_NAMES]


def _add(totals: dict[int, float], issues: set[int], weight: float) -> None:
    for issue in issues:
        totals[issue] += weight
