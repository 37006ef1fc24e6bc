"""Templates to HTML. Style and script are inline, so that a page is one file, and nothing else may run."""

import re
from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from hashlib import sha256
from importlib.resources import files
from itertools import pairwise

from jinja2 import Environment, PackageLoader, StrictUndefined
from markdown_it import MarkdownIt
from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from bot.web.dashboard.views.stats import ReleaseRegressions
from bot.writing.cause import patch_title
from bot.writing.reasons import reason_text
from bot.writing.verdict import LAYERS
from bot.writing.workarounds import workaround_heading
from workers.schema.channels import commit_of
from workers.schema.kinds import KINDS

STEP = 56  # wide enough for a version's name
PLOT_HEIGHT = 220
MARGIN = 24  # holds a bar's number
# Some of the lexer's patterns take quadratic time, and a stranger writes the script.
MOST_COLOURED = 8_000
UNITS = (("d", 86_400), ("h", 3_600), ("min", 60))
TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# Controls, and the characters that make a script read in another order than it runs.
DISGUISING = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\u202a-\u202e\u2066-\u2069]")
STYLE, SCRIPT = (files(__package__).joinpath(name).read_text("utf-8") for name in ("style.css", "live.js"))
TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)


@dataclass(frozen=True)
class Bar:
    release: ReleaseRegressions
    x: int  # of its middle
    up: float
    down: float


@dataclass(frozen=True)
class Chart:
    width: int
    height: int
    axis: float
    bars: list[Bar]


def chart_of(releases: list[ReleaseRegressions]) -> Chart:
    most_opened, most_fixed = (
        max(release.opened for release in releases),
        max(release.fixed for release in releases),
    )
    scale = PLOT_HEIGHT / max(most_opened + most_fixed, 4)
    bars = [
        Bar(
            release,
            STEP * place + STEP // 2,
            round(release.opened * scale, 1),
            round(release.fixed * scale, 1),
        )
        for place, release in enumerate(releases)
    ]
    height = round((most_opened + most_fixed) * scale) + 3 * MARGIN
    return Chart(STEP * len(releases), height, round(MARGIN + most_opened * scale, 1), bars)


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
    function.__name__: function
    for function in (markdown, plain, python, across, version_label, duration, since, share, counted)
}


def _only(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"


POLICY = (
    f"default-src 'none'; style-src {_only(STYLE)}; script-src {_only(SCRIPT)}; img-src data:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'"
)

TEMPLATES.filters |= BY_NAME | {
    "reason_text": reason_text,
    "workaround_heading": workaround_heading,
    "patch_title": patch_title,
}
TEMPLATES.globals |= {
    "STYLE": Markup(STYLE),
    "SCRIPT": Markup(SCRIPT),
    "POLICY": POLICY,
    "LAYERS": LAYERS | {"user": "the script"},
    "KINDS": {name: kind.title for name, kind in KINDS.items()},
    "chart_of": chart_of,
}


def render(template: str, **values: object) -> bytes:
    return TEMPLATES.get_template(f"{template}.html").render(values).encode(errors="replace")
