"""Puts one release's code into the other's words, so that no change depends on a sweeping rename."""

import difflib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile

from workers.follow_ups.cause.changes import Changes

TOKEN = re.compile(r"\w+|\W")
WORD = re.compile(r"[A-Za-z_]\w*")
FEWEST_USES = 3
LONGEST = 60  # characters
MOST_LINES = 400  # of a function that is looked through


def translation(changes: Changes, files: Iterable[str]) -> Callable[[str], str] | None:
    """From the donor's words to the base's, line for line. None if nothing was renamed."""
    files = list(files)
    known = {word for file in files for word in WORD.findall(changes.base(file).text)}
    counts = Counter(pair for file in files for pair in _replacements(changes, file))
    table: dict[str, str] = {}
    for (new, old), count in counts.most_common():
        if count >= FEWEST_USES and set(WORD.findall(new)) - known:
            table.setdefault(new, old)
    if not table:
        return None
    ends = (
        re.escape(new) + (r"(?!\w)" if new[-1].isalnum() else "")
        for new in sorted(table, key=len, reverse=True)
    )
    pattern = re.compile(rf"(?<!\w)(?:{'|'.join(ends)})")
    return lambda text: pattern.sub(lambda match: table[match[0]], text)


def _replacements(changes: Changes, file: str) -> Iterator[tuple[str, str]]:
    """The part that differs, wherever one line became one line."""
    base, donor = changes.base(file), changes.donor(file)
    for key in changes.changed_in(file):
        ours, theirs = base.definitions.get(key), donor.definitions.get(key)
        if not (ours and theirs and ours.end - ours.start <= MOST_LINES):
            continue
        old, new = base.lines_of(ours), donor.lines_of(theirs)
        for tag, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
            if tag == "replace" and end - start == new_end - new_start:
                pairs = map(_differing, new[new_start:new_end], old[start:end])
                yield from (pair for pair in pairs if all(map(_is_a_phrase, pair)))


def _differing(one: str, other: str) -> tuple[str, str]:
    tokens = [TOKEN.findall(line) for line in (one, other)]
    for _ in ("from the start", "from the end"):
        same = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(*tokens, strict=False))))
        tokens = [line[same:][::-1] for line in tokens]
    return "".join(tokens[0]), "".join(tokens[1])


def _is_a_phrase(text: str) -> bool:
    is_balanced = all(text.count(pair[0]) == text.count(pair[1]) for pair in ("()", "[]"))
    return (
        bool(WORD.match(text)) and len(text) <= LONGEST and is_balanced and not re.search(r"""["'#:]""", text)
    )
