"""The script as the author's replies correct it: a line in place of another, or the whole script again.

Edits that a post's sentences say its script needs in order to fail.
"""

import ast
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from difflib import SequenceMatcher

from bot.reading.posts import ParsedPost
from bot.reading.snippets.choose import SETTINGS_ONLY, find_repro
from bot.reading.snippets.complete import Script, complete
from bot.reading.snippets.syntax import parse, parses

OWNS_UP = re.compile(
    r"\b(?:sorry|apolog|oops|whoops|my (?:bad|mistake|fault)|typo|correction"
    r"|i(?:'ve| had| have)? (?:\w{1,12} )?(?:over-?simplified|forgot|meant|pasted"
    r"|posted|left out|missed|trimmed|cut))",
    re.IGNORECASE,
)
CORRECTS = re.compile(
    r"\bshould (?:be|read|have been)|\bcorrected\b|\bline \d"
    r"|\b(?:exact|actual|real|full|whole|complete|updated) "
    r"(?:\w{1,12} )?(?:script|code|repro)|\bto repro",
    re.IGNORECASE,
)
CURES = re.compile(r"work-? ?around|\bit works|goes away|disappears|\bsolved|no longer fails", re.IGNORECASE)
CODE = r"`([^`\n]{1,300})`"
OLD_THEN_NEW = re.compile(
    rf"{CODE} (?:should (?:be|read|have been)|with|by|to|->|\u2192) {CODE}|^-(.{{1,300}})\n\+(.{{1,300}})$",
    re.MULTILINE,
)
NEW_THEN_OLD = re.compile(rf"{CODE},? (?:instead of|not|rather than) {CODE}")
NEW_LINE = re.compile(rf"\b[Ll]ine (?:\d{{1,5}} )?(?:should (?:be|read|have been)|is(?: really)?):? {CODE}")
LINE_NUMBER = re.compile(r"\b[Ll]ine (\d{1,5})\b")
# Comparing takes the square of the length.
MOST_LINES, MOST_FRAGMENT_LINES = 1000, 30
ALIKE = 0.6


@dataclass(frozen=True)
class Corrected:
    script: Script | None
    earlier: list[Script]  # the latest first
    has_further_code: bool  # a reply may change the script in a way that could not be applied


def with_corrections(script: Script | None, replies: list[ParsedPost], author: str | None) -> Corrected:
    earlier: list[Script] = []
    has_further_code = False
    for reply in replies:
        newer = _corrected(script, reply, author) if script else None
        if script and newer and newer.code != script.code:
            earlier, script, has_further_code = [script, *earlier], newer, False
        elif not newer:
            has_further_code |= _has_further_code(reply, author)
    return Corrected(script, earlier, has_further_code)


def _corrected(script: Script, reply: ParsedPost, author: str | None) -> Script | None:
    """Return the script as this reply gives it, or None if it is no correction by the author."""
    if not _is_a_correction(reply, author):
        return _posted_again(script, reply) if author and reply.author == author else None
    if whole := find_repro(reply, is_reply=True, allow_fixes=True):
        # A copied thread may not say who opened it.
        return whole if author else replace(whole, repairs=[*whole.repairs, "Took the script from a reply."])
    code = script.code.rstrip("\n")
    for old, new in _replacements(reply):
        code = code.replace(old, new) if old.strip() else code
    for fragment in _fragments(reply):
        code = _with_fragment(code, fragment, reply) or code
    if code == script.code.rstrip("\n") or not parses(code):
        return None
    return complete(code, [*script.repairs, "Changed the script as a reply corrects it."])


def _has_further_code(reply: ParsedPost, author: str | None) -> bool:
    is_theirs = _is_a_correction(reply, author) or (author is not None and reply.author == author)
    has_code = any(piece.is_sound for piece in reply.pieces) or (
        _is_a_correction(reply, author) and "`" in reply.words
    )
    return is_theirs and has_code and not CURES.search(reply.words)


def _is_a_correction(reply: ParsedPost, author: str | None) -> bool:
    if (author is not None and reply.author != author) or CURES.search(reply.words):
        return False
    return bool(OWNS_UP.search(reply.words) or CORRECTS.search(reply.words))


def _posted_again(script: Script, reply: ParsedPost) -> Script | None:
    """Return the reply's script if it is a version of the first one, and so not another failure's."""
    whole = None if CURES.search(reply.words) else find_repro(reply, is_reply=True, allow_fixes=False)
    if not whole:
        return None
    first, second = (each.code.split("\n")[:MOST_LINES] for each in (script, whole))
    return whole if SequenceMatcher(None, first, second).ratio() >= ALIKE else None


def _replacements(reply: ParsedPost) -> Iterator[tuple[str, str]]:
    for found in OLD_THEN_NEW.finditer(reply.text):
        old, new = filter(None, found.groups())
        yield old.strip(), new.strip()
    yield from ((old, new) for new, old in NEW_THEN_OLD.findall(reply.words))


def _fragments(reply: ParsedPost) -> list[str]:
    fragments = [piece.code for piece in reply.pieces] or NEW_LINE.findall(reply.words)
    return [fragment for fragment in fragments if fragment.count("\n") < MOST_FRAGMENT_LINES]


def _with_fragment(code: str, fragment: str, reply: ParsedPost) -> str | None:
    lines, new = code.split("\n"), textwrap.dedent(fragment).strip("\n").split("\n")
    span = _definition_in(code, fragment) or _most_alike(lines, new, LINE_NUMBER.search(reply.words))
    if not span and SETTINGS_ONLY.fullmatch(fragment + "\n"):
        imports = [index for index, line in enumerate(lines) if line.startswith(("import ", "from "))]
        # torch reads its variables when it is imported.
        start = 0 if "environ" in fragment or not imports else imports[-1] + 1
        return "\n".join([*lines[:start], *new, *lines[start:]])
    if not span:
        return None
    first = lines[span.start]
    margin = first[: len(first) - len(first.lstrip())]
    return "\n".join([*lines[: span.start], *(margin + line for line in new), *lines[span.stop :]])


def _definition_in(code: str, fragment: str) -> range | None:
    """Return the lines of the script's function or class that the fragment defines anew."""
    trees = [parse(text) for text in (code, textwrap.dedent(fragment))]
    if isinstance(trees[0], str) or isinstance(trees[1], str) or len(trees[1].body) != 1:
        return None
    new = trees[1].body[0]
    for node in ast.walk(trees[0]):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == getattr(new, "name", None):
            decorators = node.decorator_list if getattr(new, "decorator_list", None) else []
            return range(min(part.lineno for part in [node, *decorators]) - 1, node.end_lineno or node.lineno)
    return None


def _most_alike(lines: list[str], new: list[str], named: re.Match[str] | None) -> range | None:
    """Return the lines most like the new ones. Our repairs may have moved a line that is named."""
    wanted = "".join(map(str.strip, new))[:2000]
    starts = range(min(len(lines), MOST_LINES) - len(new) + 1)

    def likeness(start: int) -> float:
        matcher = SequenceMatcher(
            None, "".join(map(str.strip, lines[start : start + len(new)]))[:2000], wanted
        )
        is_named = named is not None and int(named[1]) == start + 1
        bonus = ALIKE / 2 if is_named else 0
        return matcher.ratio() + bonus if matcher.quick_ratio() + bonus >= ALIKE else 0

    best = max(starts, key=likeness, default=None)
    return range(best, best + len(new)) if best is not None and likeness(best) >= ALIKE else None


SENTENCE_END = re.compile(r"\.\s|\n\n")
LONGEST_SENTENCE = 500
IS_NO_CONDITION = re.compile(r"\b(?:fix|work|pass|avoid|also|too\b|still|same|away|disappear)")
SETS = re.compile(r"\b(?:[Ss]et|[Cc]hang|[Ss]witch|[Ff]lip)\w{0,4} [^`]{0,20}`(\w+)(?: ?= ?|` to `)([^`]+)`")
READS_A_VARIABLE = re.compile(r"""(?:environ(?:\.get\(|\[)|getenv\()["']([A-Z]\w{1,80})["'](?!\] ?=[^=])""")
SET_BY_A_LAUNCHER = {"RANK", "LOCAL_RANK", "WORLD_SIZE"}
FAILS = re.compile(r"\b(?:fail|break|crash|error|rais|trigger|wrong|incorrect|repro)")


def says_to_uncomment(words: str) -> bool:
    return any(re.search("un-?comment", sentence.lower()) for sentence in _conditions(words))


def names_its_variable(words: str, script: str) -> bool:
    """Tell whether the words speak of an environment variable that the script reads."""
    return bool(set(READS_A_VARIABLE.findall(script)) & set(re.findall(r"\w+", words)) - SET_BY_A_LAUNCHER)


def says_to_set(words: str, script: str) -> bool:
    """Whether a name of the script is to get a value that it doesn't have there."""
    code = script.replace(" ", "").replace("'", '"')
    return any(
        f"{name}=" in code and f"{name}={value}".replace(" ", "").replace("'", '"') not in code
        for sentence in _conditions(words)
        if FAILS.search(sentence.lower())
        for name, value in SETS.findall(sentence)
    )


def _conditions(words: str) -> list[str]:
    sentences = (sentence[:LONGEST_SENTENCE] for sentence in SENTENCE_END.split(words))
    return [sentence for sentence in sentences if not IS_NO_CONDITION.search(sentence.lower())]
