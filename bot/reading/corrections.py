"""Applies the corrections that an issue's author makes to the script in later replies.

It also detects sentences that say that the script must be edited in order to fail.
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
from workers.script.editing import first_line, insert_lines, last_line

# Words that admit a mistake in an earlier post: "sorry", "I forgot".
ADMITS_A_MISTAKE = re.compile(
    r"\b(?:sorry|apolog|oops|whoops|my (?:bad|mistake|fault)|typo|correction"
    r"|i(?:'ve| had| have)? (?:\w{1,12} )?(?:over-?simplified|forgot|meant|pasted"
    r"|posted|left out|missed|trimmed|cut))",
    re.IGNORECASE,
)
# Words that announce a correction: "should be", "the full script".
CORRECTS = re.compile(
    r"\bshould (?:be|read|have been)|\bcorrected\b|\bline \d"
    r"|\b(?:exact|actual|real|full|whole|complete|updated) "
    r"(?:\w{1,12} )?(?:script|code|repro)|\bto repro",
    re.IGNORECASE,
)
# Words that say that the bug is gone: "workaround", "it goes away".
REPORTS_A_FIX = re.compile(
    r"work-? ?around|\bit works|goes away|disappears|\bsolved|no longer fails", re.IGNORECASE
)
CODE = r"`([^`\n]{1,300})`"
# A replacement with the old code first: "`x.sum()` should be `x.mean()`", or a two-line diff.
OLD_THEN_NEW = re.compile(
    rf"{CODE} (?:should (?:be|read|have been)|with|by|to|->|\u2192) {CODE}|^-(.{{1,300}})\n\+(.{{1,300}})$",
    re.MULTILINE,
)
# A replacement with the new code first: "`x.mean()` instead of `x.sum()`".
NEW_THEN_OLD = re.compile(rf"{CODE},? (?:instead of|not|rather than) {CODE}")
# The new text of a line: "line 3 should be `y = x.mean()`".
NEW_LINE = re.compile(rf"\b[Ll]ine (?:\d{{1,5}} )?(?:should (?:be|read|have been)|is(?: really)?):? {CODE}")
# A line's number: "line 3".
LINE_NUMBER = re.compile(r"\b[Ll]ine (\d{1,5})\b")
# Comparing two texts takes quadratic time, so both are limited.
MOST_LINES, MOST_FRAGMENT_LINES = 1000, 30
MIN_SIMILARITY = 0.6  # difflib's ratio, from which two texts count as versions of each other

# The end of a sentence: a full stop before a space, or a blank line.
SENTENCE_END = re.compile(r"\.\s|\n\n")
LONGEST_SENTENCE = 500
# A word that shows that a sentence doesn't describe the bug's trigger: "fixes", "still", "also".
NOT_A_TRIGGER = re.compile(r"\b(?:fix|work|pass|avoid|also|too\b|still|same|away|disappear)")
# A command in the prose, which is applied to the script elsewhere: "`SLOW=1 python a.py`".
COMMAND = re.compile(r"`[^`\n]{0,150}\bpython[\d.]* [^`\n]{1,150}`")
# Words that say that the script passes as it stands: "It is fine like this", "As posted it works".
PASSES_AS_POSTED = re.compile(
    r"(?i)\b(?:fine|works|passes|okay|ok),? (?:like this|as (?:it )?(?:is|stands|posted|written))\b"
    r"|\b(?:like this|as (?:posted|written)),? it (?:is fine|works|passes)"
)
# Code that reads an environment variable: `os.environ.get("USE_AMP")`.
READS_A_VARIABLE = re.compile(r"""(?:environ(?:\.get\(|\[)|getenv\()["']([A-Z]\w{1,80})["'](?!\] ?=[^=])""")
# A name that gets a plain value at the top level: `REPEAT = 1`.
CONSTANT = re.compile(r"""^(\w{1,80}) ?= ?(?:[-\d"']|True|False|None|int\(|bool\(|os\.)""", re.MULTILINE)
# A name that code defines, assigns or passes as a keyword: `def f`, `dynamic=`.
GIVEN_A_VALUE = re.compile(r"(?<=def )\w{1,80}|\b\w{1,80}(?= ?=[^=])")
SET_BY_A_LAUNCHER = {"RANK", "LOCAL_RANK", "WORLD_SIZE"}


@dataclass(frozen=True)
class Corrected:
    """A script after its author's corrections."""

    script: Script | None
    earlier: list[Script]  # the versions that replies replaced, the latest first
    has_further_code: bool  # a reply may change the script in a way that could not be applied


def with_corrections(script: Script | None, replies: list[ParsedPost], author: str | None) -> Corrected:
    """Apply the author's corrections in order. If `author` is None, anyone's correction counts."""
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
    """Return the script as the reply corrects or reposts it, or None if no change could be taken from it."""
    if not _is_a_correction(reply, author):
        return _posted_again(script, reply) if author and reply.author == author else None
    if whole := find_repro(reply, is_reply=True, allow_fixes=True):
        # A copied thread may not say who opened it, so the comment must say where the script came from.
        return whole if author else replace(whole, repairs=[*whole.repairs, "Took the script from a reply."])
    code = script.code.rstrip("\n")
    for old, new in _replacements(reply):
        code = code.replace(old, new) if old.strip() else code
    for new_code in _new_code_in(reply):
        code = _with_new_code(code, new_code, reply) or code
    if code == script.code.rstrip("\n") or not parses(code):
        return None
    return complete(code, [*script.repairs, "Changed the script as a reply corrects it."])


def _has_further_code(reply: ParsedPost, author: str | None) -> bool:
    """Return whether the author's reply has code that may change the script, and is not a fix."""
    has_code = any(fragment.is_valid for fragment in reply.fragments)
    if _is_a_correction(reply, author):
        return has_code or "`" in reply.words
    return (
        has_code and author is not None and reply.author == author and not REPORTS_A_FIX.search(reply.words)
    )


def _is_a_correction(reply: ParsedPost, author: str | None) -> bool:
    if (author is not None and reply.author != author) or REPORTS_A_FIX.search(reply.words):
        return False
    return bool(ADMITS_A_MISTAKE.search(reply.words) or CORRECTS.search(reply.words))


def _posted_again(script: Script, reply: ParsedPost) -> Script | None:
    """Return the reply's script if it is similar enough to be a new version of `script`."""
    whole = None if REPORTS_A_FIX.search(reply.words) else find_repro(reply, is_reply=True, allow_fixes=False)
    if not whole:
        return None
    first, second = (each.code.split("\n")[:MOST_LINES] for each in (script, whole))
    return whole if SequenceMatcher(None, first, second).ratio() >= MIN_SIMILARITY else None


def _replacements(reply: ParsedPost) -> Iterator[tuple[str, str]]:
    """Yield each (old, new) pair of code that the reply asks to replace."""
    for found in OLD_THEN_NEW.finditer(reply.text):
        old, new = filter(None, found.groups())
        yield old.strip(), new.strip()
    yield from ((old, new) for new, old in NEW_THEN_OLD.findall(reply.words))


def _new_code_in(reply: ParsedPost) -> list[str]:
    """Return the reply's short blocks of code, or else the lines that its sentences give."""
    blocks = [fragment.code for fragment in reply.fragments] or NEW_LINE.findall(reply.words)
    return [new_code for new_code in blocks if new_code.count("\n") < MOST_FRAGMENT_LINES]


def _with_new_code(code: str, new_code: str, reply: ParsedPost) -> str | None:
    """Put `new_code` in place of the definition or the lines that it corrects. Return None if none fit.

    A setting that replaces nothing is inserted near the imports.
    """
    lines, new = code.split("\n"), textwrap.dedent(new_code).strip("\n").split("\n")
    span = _definition_in(code, new_code) or _most_similar(lines, new, LINE_NUMBER.search(reply.words))
    if not span and SETTINGS_ONLY.fullmatch(new_code + "\n"):
        imports = [index for index, line in enumerate(lines) if line.startswith(("import ", "from "))]
        # torch reads environment variables on import, so they must be set first.
        start = 0 if "environ" in new_code or not imports else imports[-1] + 1
        return insert_lines(code, start + 1, *new)
    if not span:
        return None
    first = lines[span.start]
    margin = first[: len(first) - len(first.lstrip())]
    return "\n".join([*lines[: span.start], *(margin + line for line in new), *lines[span.stop :]])


def _definition_in(code: str, new_code: str) -> range | None:
    """Return the line indices of the function or class in `code` that `new_code` defines again."""
    tree, new_tree = parse(code), parse(textwrap.dedent(new_code))
    if isinstance(tree, str) or isinstance(new_tree, str) or len(new_tree.body) != 1:
        return None
    new = new_tree.body[0]
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == getattr(new, "name", None):
            # The old decorators stay, unless the new definition brings its own.
            start = first_line(node) if getattr(new, "decorator_list", None) else node.lineno
            return range(start - 1, last_line(node))
    return None


def _most_similar(lines: list[str], new: list[str], named: re.Match[str] | None) -> range | None:
    """Return the indices of the lines most similar to `new`, or None if none are similar enough.

    A line number that the reply names is only a hint, because our repairs may have moved lines.
    """
    wanted = "".join(map(str.strip, new))[:2000]
    starts = range(min(len(lines), MOST_LINES) - len(new) + 1)

    def similarity(start: int) -> float:
        matcher = SequenceMatcher(
            None, "".join(map(str.strip, lines[start : start + len(new)]))[:2000], wanted
        )
        is_named = named is not None and int(named[1]) == start + 1
        bonus = MIN_SIMILARITY / 2 if is_named else 0
        return matcher.ratio() + bonus if matcher.quick_ratio() + bonus >= MIN_SIMILARITY else 0

    best = max(starts, key=similarity, default=None)
    return range(best, best + len(new)) if best is not None and similarity(best) >= MIN_SIMILARITY else None


def says_to_uncomment(words: str) -> bool:
    """Return whether the prose says to uncomment something in order to trigger the bug."""
    return any(re.search("un-?comment", sentence.lower()) for sentence in _possible_triggers(words))


def may_need_an_edit(words: str, script: str) -> bool:
    """Return whether the prose says that the script passes, names one of its switches, or has code for it.

    A switch is a constant, or an environment variable that the script reads.
    """
    words = COMMAND.sub("", words)
    if PASSES_AS_POSTED.search(words):
        return True
    code = _squeezed(script)
    switches = {*READS_A_VARIABLE.findall(script), *CONSTANT.findall(script)} - SET_BY_A_LAUNCHER
    own_names = {*GIVEN_A_VALUE.findall(script), *switches}
    for sentence in _possible_triggers(words):
        for quoted in re.findall(CODE, sentence):
            is_code_for_it = re.search(r"=|\([^)]", quoted) and own_names & _names_in(quoted)
            if quoted in switches or (is_code_for_it and _squeezed(quoted) not in code):
                return True
        # Outside backticks, only a name in capitals can be told from an ordinary word.
        if any(name.isupper() and len(name) > 1 for name in switches & _names_in(re.sub(CODE, "", sentence))):
            return True
    return False


def _squeezed(code: str) -> str:
    return code.replace(" ", "").replace("'", '"')


def _names_in(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))


def _possible_triggers(words: str) -> list[str]:
    """Return the sentences that may describe what triggers the bug."""
    sentences = (sentence[:LONGEST_SENTENCE] for sentence in SENTENCE_END.split(words))
    return [sentence for sentence in sentences if not NOT_A_TRIGGER.search(sentence.lower())]
