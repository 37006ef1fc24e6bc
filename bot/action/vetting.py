"""Checks Markdown that was written from a result of `run`, whose every field may be a stranger's.

The comment sets a script's output as code, but takes other fields for the runner's own words. So the
finished text is parsed, and refused if anything outside code could notify someone, lead away or hide.
"""

import re

from markdown_it import MarkdownIt
from markdown_it.token import Token

from workers.environments.packages import HOMES

MARKDOWN = MarkdownIt("commonmark").enable("table")
DEEPEST = 10  # the parser drops what is nested much deeper, and GitHub doesn't
FOLDS = re.compile(r"</?details( open)?>|</?summary>")
# What GitHub turns into a mention, a reference to an issue, or a link.
ACTIVE = re.compile(r"@|#\d|\bGH-\d|://|\bwww\.", re.IGNORECASE)
GITHUB_PAGE = re.compile(
    r"https://github\.com/(?P<repository>[\w.-]+/[\w.-]+)/"
    r"(commit/[0-9a-f]+|pull/\d+|compare/\w[\w.+-]*|issues/new\?template=[\w.-]+)",
    re.ASCII,
)


class UnsafeTextError(Exception):
    """The message names the kind of thing that was found, and never quotes it."""


def vet(markdown: str, repository: str) -> None:
    """Raises UnsafeTextError. A link may lead into this repository, torch's or a library's."""
    linkable = {name.lower() for name in (repository, *HOMES.values())}
    for block in MARKDOWN.parse(markdown):
        for token in (block, *(block.children or [])):
            _vet_token(token, linkable)


def _vet_token(token: Token, linkable: set[str]) -> None:
    if token.level > DEEPEST:
        raise UnsafeTextError("deeply nested text")
    if token.type == "image":
        raise UnsafeTextError("an image")
    if token.type == "link_open":
        page = GITHUB_PAGE.fullmatch(str(token.attrGet("href")))
        if not (page and page["repository"].lower() in linkable):
            raise UnsafeTextError("a link that leads elsewhere")
    is_html = token.type in ("html_block", "html_inline")
    if is_html and re.search("[<&]", FOLDS.sub("", token.content)):
        raise UnsafeTextError("HTML")
    if (is_html or token.type == "text") and ACTIVE.search(token.content):
        raise UnsafeTextError("a mention, a reference or an address")
