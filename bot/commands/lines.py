"""The lines that a comment's writer says in their own voice: none in a quote, in code or in hidden HTML."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from markdown_it import MarkdownIt
from markdown_it.token import Token

# With emphasis, the underscores of a setting's name could be eaten.
MARKDOWN = MarkdownIt("commonmark").disable("emphasis")
QUOTING_TAG = re.compile(r"<(/?)(?:blockquote|code|pre|q|samp|tt)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Speech:
    lines: list[str]
    has_code: bool  # a code block of the writer's own


def own_speech(body: str) -> Speech:
    lines, has_code, depth = [""], False, 0
    for token in _flat(MARKDOWN.parse(body)):
        if token.type in ("blockquote_open", "blockquote_close"):
            depth = max(0, depth + token.nesting)
        elif token.type in ("html_block", "html_inline"):
            for closes in QUOTING_TAG.findall(token.content):
                depth = max(0, depth + (-1 if closes else 1))
        if token.block or token.type in ("softbreak", "hardbreak"):
            has_code |= token.type in ("fence", "code_block") and not depth
            lines.append("")
        elif token.type == "text" and not depth:
            lines[-1] += token.content
        elif token.type == "code_inline" and not depth:
            # An argument may stand in backticks, but a command that opens in them is only talk of one.
            lines[-1] += token.content if "/" in lines[-1] else "`"
    return Speech([" ".join(line.split()) for line in lines if line.strip()], has_code)


def _flat(tokens: list[Token]) -> Iterator[Token]:
    for token in tokens:
        yield token
        yield from token.children or []
