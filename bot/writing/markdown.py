"""Keeps foreign text text: inside code, GitHub makes no mention, link, image or command of it."""

import re

# A fence must be longer than any run of backticks inside, so an endless run would double the size.
LONG_RUN = re.compile(r"`{10,}")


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


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]} [{len(text) - limit} more characters]"


def _longest_run(text: str) -> int:
    return max(map(len, re.findall(r"`+", text)), default=0)
