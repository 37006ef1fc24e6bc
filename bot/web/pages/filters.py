"""The templates' filters."""

import re
from collections.abc import Callable
from datetime import UTC, datetime
from itertools import pairwise

from markdown_it import MarkdownIt
from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from workers.schema.channels import commit_of

# Some of the lexer's patterns take quadratic time, and a stranger writes the script.
MOST_COLOURED = 8_000
UNITS = (("d", 86_400), ("h", 3_600), ("min", 60))
TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# Controls, and the characters that make a script read in another order than it runs.
DISGUISING = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\u202a-\u202e\u2066-\u2069]")


class OwnMarkdown(MarkdownIt):
    """What the comment uses: no HTML, no image, and links to GitHub alone."""

    def __init__(self) -> None:
        super().__init__("zero")
        self.enable(["backticks", "emphasis", "link", "list"])

    def validateLink(self, url: str) -> bool:  # noqa: N802
        return url.startswith("https://github.com/")


MARKDOWN = OwnMarkdown()


def markdown(text: str) -> Markup:
    return Markup(MARKDOWN.render(plain(text)))


def plain(text: str) -> str:
    return DISGUISING.sub("\ufffd", TERMINAL_CODE.sub("", text))


def python(script: str) -> Markup | str:
    if len(script) > MOST_COLOURED:
        return plain(script)
    return Markup(highlight(plain(script), PythonLexer(stripnl=False), HtmlFormatter(nowrap=True)))


def across(results: dict[str, str], versions: list[str]) -> list[tuple[str, str | None]]:
    """A row of the heat map. What wasn't tried is marked where its neighbours on both sides fail."""
    row: list[tuple[str, str | None]] = [(version, results.get(version)) for version in versions]
    tried = [place for place, (_, result) in enumerate(row) if result]
    for left, right in pairwise(tried):
        if row[left][1] == row[right][1] == "bad":
            row[left + 1 : right] = [(version, "between") for version in versions[left + 1 : right]]
    return row


def version_label(version: str) -> str:
    commit = commit_of(version)
    return f"main {commit[:7]}" if commit else version


def duration(seconds: float) -> str:
    for unit, length in UNITS:
        if seconds >= 1.5 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.1f} s" if seconds < 10 and seconds % 1 else f"{max(seconds, 0):.0f} s"


def since(moment: datetime) -> str:
    return duration(round((datetime.now(UTC) - moment).total_seconds()))


def share(part: int, whole: int) -> str:
    percent = 100 * part / whole if whole else 0
    return f"{percent:.1f}%" if 0 < percent < 10 or 99 < percent < 100 else f"{percent:.0f}%"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


BY_NAME: dict[str, Callable[..., object]] = {
    each.__name__: each
    for each in (markdown, plain, python, across, version_label, duration, since, share, counted)
}
