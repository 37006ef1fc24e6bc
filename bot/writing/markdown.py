"""Builds the pieces of a comment's Markdown.

Text from an issue or a script must go through `span` or `block`, because GitHub makes no mention, link, image
or command of what is inside code.
"""

import re
from collections.abc import Mapping

from markdown_it import MarkdownIt

# A fence must be longer than any run of backticks in it, so a huge run would blow up the block.
LONG_RUN = re.compile(r"`{10,}")
LONG_NUMBER = re.compile(r"(\d{20})\d{20,}")
LEFT_OUT = "*(Left out, as it is too long for a comment.)*\n\n"
BLOCKS = MarkdownIt("commonmark").disable("inline")


def block(text: str, limit: int, language: str = "text") -> str:
    """Return the text as a fenced code block that it can't break out of, cut to `limit` characters."""
    text = _cut(LONG_RUN.sub("`" * 10, text).strip("\n"), limit)
    longest_run = max(map(len, re.findall(r"`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}{language}\n{text}\n{fence}"


def span(text: str, limit: int = 200) -> str:
    """Return the text as one line of inline code, cut to `limit` characters and safe in a table's cell."""
    text = _cut(" ".join(text.split()), limit).replace("`", "'").replace("|", "¦")
    return f"`{text}`" if text else ""


def folded(summary: str, *parts: str) -> str:
    """Return a collapsed `<details>` section with the parts that aren't empty."""
    return paragraphs(f"<details><summary>{summary}</summary>", *parts, "</details>")


def paragraphs(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part)


def bullets(items: list[str], limit: int, rest: str = "more") -> str:
    """Return a bulleted list of the first `limit` items. A last bullet counts the others."""
    if len(items) > limit:
        items = [*items[:limit], f"and {len(items) - limit} {rest}"]
    return "\n".join(f"- {item}" for item in items)


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def with_variables(variables: Mapping[str, str]) -> str:
    """Return the line above a script that names the environment variables it needs, if there are any."""
    assignments = " ".join(f"{name}={value}" for name, value in variables.items())
    return f"With {span(assignments, 1000)}:" if variables else ""


def table(*rows: list[str]) -> str:
    ruled = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(row)} |" for row in ruled)


def shortened(markdown: str, limit: int) -> str:
    """Fit Markdown into `limit` characters: shorten very long numbers, then drop the longest blocks.

    A block is dropped whole, because a cut could open a fence or a code span and expose the text in it.
    """
    if len(markdown) <= limit:
        return markdown
    blocks = [text if is_code else LONG_NUMBER.sub(r"\1…", text) for text, is_code in _blocks_of(markdown)]
    excess = sum(map(len, blocks)) - limit
    for index in sorted(range(len(blocks)), key=lambda index: -len(blocks[index])):
        if excess <= 0 or len(blocks[index]) <= len(LEFT_OUT):
            break
        excess -= len(blocks[index]) - len(LEFT_OUT)
        blocks[index] = LEFT_OUT
    while excess > 0:  # only very many short blocks are left
        excess -= len(blocks.pop())
    return "".join(blocks).rstrip()


def _blocks_of(markdown: str) -> list[tuple[str, bool]]:
    """Split Markdown into its top-level blocks, each with whether it is a fenced code block."""
    lines = re.split(r"(?<=\n)|(?<=\r)(?!\n)", markdown)  # unlike splitlines, only at CR and LF
    outermost = [token for token in BLOCKS.parse(markdown) if token.level == 0]
    is_fence = {0: False} | {token.map[0]: token.type == "fence" for token in outermost if token.map}
    starts = list(is_fence)
    ends = [*starts[1:], len(lines)]
    return [("".join(lines[start:end]), is_fence[start]) for start, end in zip(starts, ends, strict=True)]


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]} [{len(text) - limit} more characters]"
