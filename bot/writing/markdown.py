"""Keeps foreign text text: inside code, GitHub makes no mention, link, image or command of it."""

import re

from markdown_it import MarkdownIt

# A fence must be longer than any run of backticks inside, so an endless run would double the size.
LONG_RUN = re.compile(r"`{10,}")
LONG_NUMBER = re.compile(r"(\d{20})\d{20,}")
LEFT_OUT = "*(Left out, as it is too long for a comment.)*\n\n"
BLOCKS = MarkdownIt("commonmark").disable("inline")


def block(text: str, limit: int, language: str = "text") -> str:
    text = _cut(LONG_RUN.sub("`" * 10, text).strip("\n"), limit)
    fence = "`" * max(3, _longest_run(text) + 1)
    return f"{fence}{language}\n{text}\n{fence}"


def span(text: str, limit: int = 200) -> str:
    """Inline code on one line, safe in a table's cell too."""
    text = _cut(" ".join(text.split()), limit).replace("`", "'").replace("|", "¦")
    return f"`{text}`" if text else ""


def folded(summary: str, *paragraphs: str) -> str:
    return "\n\n".join([f"<details><summary>{summary}</summary>", *filter(None, paragraphs), "</details>"])


def table(*rows: list[str]) -> str:
    ruled = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(row)} |" for row in ruled)


def shortened(markdown: str, limit: int) -> str:
    """Return the text within the limit: first without its endless numbers, then without its longest blocks.

    Blocks go whole, because a cut could end a fence or a code span and set the foreign text in it free.
    """
    if len(markdown) <= limit:
        return markdown
    blocks = [text if is_code else LONG_NUMBER.sub(r"\1…", text) for text, is_code in _blocks_of(markdown)]
    excess = sum(map(len, blocks)) - limit
    for place in sorted(range(len(blocks)), key=lambda place: -len(blocks[place])):
        if excess <= 0 or len(blocks[place]) <= len(LEFT_OUT):
            break
        excess -= len(blocks[place]) - len(LEFT_OUT)
        blocks[place] = LEFT_OUT
    while excess > 0:  # only very many short blocks are left
        excess -= len(blocks.pop())
    return "".join(blocks).rstrip()


def _blocks_of(markdown: str) -> list[tuple[str, bool]]:
    """Return each outermost block with the blank lines after it, and whether it is a fence."""
    lines = re.split(r"(?<=\n)|(?<=\r)(?!\n)", markdown)  # Markdown ends a line at no other character
    outermost = [token for token in BLOCKS.parse(markdown) if token.level == 0]
    is_fence = {0: False} | {token.map[0]: token.type == "fence" for token in outermost if token.map}
    starts = list(is_fence)
    ends = [*starts[1:], len(lines)]
    return [("".join(lines[start:end]), is_fence[start]) for start, end in zip(starts, ends, strict=True)]


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]} [{len(text) - limit} more characters]"


def _longest_run(text: str) -> int:
    return max(map(len, re.findall(r"`+", text)), default=0)
