"""Splits one post of an issue into its prose, its code fragments and its files."""

import re
from collections.abc import Container
from dataclasses import dataclass, field, replace
from itertools import islice

from bot.reading.blocks import Block, split_blocks
from bot.reading.snippets.fragments import CodeFragment, find_fragments, find_runs, make_fragment
from bot.reading.snippets.usage import effective_lines
from bot.reading.text import clean, mark_output

# Joining fragments takes quadratic time.
MAX_FRAGMENTS = 24
# A longer line is a dump of settings or a flattened log, and only its start can be prose.
LONGEST_PARAGRAPH = 2000
# The `<!--` of an HTML comment, at the start of a line or after a colon. Elsewhere it may be in a string.
COMMENT_START = re.compile(r"<!--(?:(?<=^<!--)|(?<=: <!--))", re.MULTILINE)
# Several lines of code inside one or two backticks, where a fence was meant.
BACKTICKED_CODE = re.compile(r"^`{1,2}((?:import|from|def|class) [^`\n]*+\n[^`]*+)`{1,2}$", re.MULTILINE)
# A whole script on one line in backticks: "`import torch; print(torch.ones(1))`".
ONE_LINE_SCRIPT = re.compile(r"^`{1,3}((?:import|from) [^`\n;]*+;[^`\n]*+)`{1,3}$", re.MULTILINE)
ESCAPED_TRACEBACK = "Traceback (most recent call last):\\n"


@dataclass(frozen=True, slots=True)
class ParsedPost:
    """An issue's body or one of its comments. `text` is all of it, cleaned."""

    author: str | None
    text: str
    words: str  # the author's prose, without code, logs and tracebacks
    fragments: list[CodeFragment]
    shows_output: bool  # a fence after the code holds something else, or a session was pasted
    files: dict[str, str] = field(default_factory=dict)  # the text of each block that is captioned as a file


def parse_post(body: str, author: str | None) -> ParsedPost:
    text = _without_html_comments(clean(body))
    words: list[str] = []
    fragments: list[CodeFragment] = []
    files: dict[str, str] = {}
    shows_output = False
    fenced = ONE_LINE_SCRIPT.sub(r"```\n\1\n```", BACKTICKED_CODE.sub(r"```\n\1\n```", text))
    for block in split_blocks(fenced):
        is_output = mark_output(block.lines)
        runs = [] if block.is_fenced else find_runs(block.lines, is_output)
        found = list(islice(find_fragments(block, is_output, runs), MAX_FRAGMENTS - len(fragments)))
        fragments += found
        if block.is_fenced:
            if block.file_name and len(files) < MAX_FRAGMENTS and not any(is_output):
                files.setdefault(block.file_name, "\n".join(block.lines))
            opening = "\n".join([block.heading, *block.lines[:3]])
            is_environment = re.search("version|environment|system", opening, re.IGNORECASE)
            shows_output |= bool(fragments) and not found and not is_environment and not _only_warns(block)
        else:
            words += _prose_lines(block, is_output, runs)
    shows_output |= ">>> " in text
    return ParsedPost(author, _unescaped(text), "\n".join(words), fragments, shows_output, files)


def post_from_script(body: str) -> ParsedPost:
    """Treat a Python file as a post: all of it is one fragment, and its comments are the prose."""
    text = clean(body)
    lines = text.split("\n")
    comments = [line.lstrip("# ")[:LONGEST_PARAGRAPH] for line in lines if line.lstrip().startswith("#")]
    words = "\n".join(comments)
    return ParsedPost(None, words, words, [make_fragment(text, [], Block(lines, is_fenced=True), "")], False)


def without_idle_code(post: ParsedPost, unused: Container[str]) -> ParsedPost:
    """Blank the parts of the code in `post.text` that can't affect a run, so that they aren't read as facts.

    Those are comments, docstrings, the `unused` definitions, and the names of its functions and classes.
    """
    lines = post.text.split("\n")
    unindented = "\n".join(["", *(line.strip() for line in lines), ""]) if post.fragments else ""
    position = 0
    for fragment in post.fragments:
        written = "\n".join(["", *(line.strip() for line in fragment.code.split("\n")), ""])
        found = unindented.find(written, position) if fragment.is_valid else -1
        if found >= 0:
            first, effective = unindented.count("\n", 0, found), effective_lines(fragment.code, unused)
            lines[first : first + len(effective)] = [
                _mask_names(line, fragment.defines) for line in effective
            ]
            position = found + len(written) - 1
    return replace(post, text="\n".join(lines))


def _mask_names(line: str, names: frozenset[str]) -> str:
    """Replace each of these names in the line with `_`."""
    return re.sub(r"(?<![\w.])\w++", lambda word: "_" if word[0] in names else word[0], line)


def _without_html_comments(text: str) -> str:
    """Remove HTML comments, in which issue templates give instructions and sample versions."""
    first, *others = COMMENT_START.split(text)
    return first + "".join(part.partition("-->")[2] if "-->" in part else "<!--" + part for part in others)


def _unescaped(text: str) -> str:
    """Unescape a traceback that a server or a JSON log printed as one string."""
    if ESCAPED_TRACEBACK not in text:
        return text
    return "\n".join(
        line.replace("\\n", "\n").replace('\\"', '"') if ESCAPED_TRACEBACK in line else line
        for line in text.split("\n")
    )


def _only_warns(block: Block) -> bool:
    unindented = [line for line in block.lines if line and not line.startswith(" ")]
    return all("Warning: " in line for line in unindented)


def _prose_lines(block: Block, is_output: list[bool], runs: list[tuple[int, int]]) -> list[str]:
    """Return the lines of an unfenced block that are neither output nor several lines of code."""
    is_other = list(is_output)
    for start, end in runs:
        if end - start > 1:
            is_other[start:end] = [True] * (end - start)
    return [
        line[:LONGEST_PARAGRAPH]
        for line, skip in zip(block.lines, is_other, strict=True)
        if line and not skip
    ]
