"""Templates to HTML. Style and script are inline, so that a page is one file, and nothing else may run.

An issue's history in the few words that the list has room for.
"""

import re
from base64 import b64encode
from collections.abc import Callable
from datetime import UTC, datetime
from functools import lru_cache
from hashlib import sha256
from importlib.resources import files
from itertools import starmap
from zlib import crc32

from jinja2 import Environment, PackageLoader, StrictUndefined
from markdown_it import MarkdownIt
from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from bot.web.dashboard.views.issues import ListedIssue, across
from bot.web.dashboard.views.search import QUERY_LENGTH
from bot.web.dashboard.views.stats import chart_of
from bot.writing.advice import workaround_heading
from bot.writing.follow_ups import HOW_TO_APPLY, patch_title
from bot.writing.reasons import reason_text
from bot.writing.releases import is_released, transition_words
from bot.writing.verdict import LAYERS
from workers.schema.channels import channel_of, commit_of
from workers.schema.kinds import KINDS
from workers.schema.triage import Transition, Trial


def version_label(version: str) -> str:
    commit = commit_of(version)
    return f"main {commit[:7]}" if commit else version


def broke_in_words(issue: ListedIssue) -> str:
    """Such as 'torch 2.5.1, back in 2.8.0' or 'torch after 2.4.1, by 2.6.0'."""
    told = []
    for package, turns in _by_package(issue).items():
        words = [] if turns[0].passes else [_beginning(turns[0])]
        words += [transition_words(turn) for turn in turns[1:] if is_released(turn) and not turn.passes]
        if words:
            told.append(f"{package} {', '.join(words)}")
    return "; ".join(told)


def fixed_in_words(issue: ListedIssue) -> str:
    """Such as '2.6.0, but back' or '2.9.0, first in 2.6.0'."""
    told, by_package = [], _by_package(issue)
    for package, turns in by_package.items():
        fixes = [
            turn for turn in turns if turn.passes and (is_released(turn) or turn.version == issue.fixed_in)
        ]
        if not fixes:
            continue
        *earlier, last = fixes
        words = version_label(last.version) if last.sharp else f"by {version_label(last.version)}"
        if turns[0].passes or len(by_package) > 1:  # or else the column before has named the package
            words = f"{package} {words}"
        if earlier:
            words += f", first {'in' if earlier[0].sharp else 'by'} {earlier[0].version}"
        told.append(words)
    if not told:
        return "no release yet" if issue.is_fixed_ahead else ""
    return "; ".join(told) + ("" if issue.is_fixed else ", but back")


def _by_package(issue: ListedIssue) -> dict[str, list[Transition]]:
    found: dict[str, list[Transition]] = {}
    for turn in issue.history:
        found.setdefault(turn.package, []).append(turn)
    return found


def _beginning(turn: Transition) -> str:
    version = version_label(turn.version)
    return version if turn.sharp else f"after {version_label(turn.after)}, by {version}"


# Some of the lexer's patterns take quadratic time, and a stranger writes the script.
MOST_COLOURED = 8_000
MARKS = {
    "bad": ("✕", "fails"),
    "good": ("✓", "passes"),
    "flaky": ("~", "fails at times"),
    "other": ("?", "no answer"),
    "between": ("", "not tried, between two failures"),
}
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


def heat_cells(results: dict[str, str], versions: list[str]) -> Markup:
    return Markup("".join(starmap(_heat_cell, across(results, versions))))


@lru_cache(maxsize=4096)  # a page has a thousand, of few kinds
def _heat_cell(version: str, result: str | None) -> str:
    if not result:
        return "<td></td>"
    return Markup('<td class="{0}" title="{1}: {3}">{2}</td>').format(result, version, *MARKS[result])


def trial_anchor(trial: Trial) -> str:
    """It stays the same wherever the trial moves in the list, and however it is judged."""
    identity = (
        trial.form,
        trial.python,
        trial.packages,
        trial.companions,
        trial.override,
        trial.seed,
        trial.seconds,
    )
    return f"trial-{crc32(repr(identity).encode(errors='replace'))}"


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
    for function in (
        markdown,
        plain,
        python,
        heat_cells,
        trial_anchor,
        version_label,
        duration,
        since,
        share,
        counted,
    )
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
    "broke_in_words": broke_in_words,
    "fixed_in_words": fixed_in_words,
    "channel_of": channel_of,
}
TEMPLATES.globals |= {
    "STYLE": Markup(STYLE),
    "SCRIPT": Markup(SCRIPT),
    "POLICY": POLICY,
    "MARKS": MARKS,
    "QUERY_LENGTH": QUERY_LENGTH,
    "HOW_TO_APPLY": HOW_TO_APPLY,
    "LAYERS": LAYERS | {"user": "the script"},
    "KINDS": {name: kind.title for name, kind in KINDS.items()},
    "chart_of": chart_of,
}


def render(template: str, **values: object) -> bytes:
    return TEMPLATES.get_template(f"{template}.html").render(values).encode(errors="replace")
