"""Renders the HTML templates, and defines the filters that they use.

The style sheet and the script are inlined, so a page is a single file. Its policy lets nothing else run.
"""

import re
from base64 import b64encode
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

from bot.web.dashboard.views.issues import ListedIssue, heat_map_row
from bot.web.dashboard.views.search import QUERY_LENGTH
from bot.web.dashboard.views.stats import chart_of
from bot.writing.advice import workaround_heading
from bot.writing.follow_ups import HOW_TO_APPLY, patch_title
from bot.writing.markdown import counted
from bot.writing.reasons import reason_text
from bot.writing.transitions import is_released, transition_words
from bot.writing.verdict import LAYERS
from workers.schema.channels import channel_of, commit_of
from workers.schema.kinds import KINDS
from workers.schema.triage import Transition, Trial

# Don't highlight longer scripts: anyone can write one, and some of the lexer's patterns take quadratic time.
HIGHLIGHT_LENGTH = 8_000
MARKS = {
    "bad": ("✕", "fails"),
    "good": ("✓", "passes"),
    "flaky": ("~", "fails at times"),
    "other": ("?", "no answer"),
    "between": ("", "not tried, between two failures"),
}
UNITS = (("d", 86_400), ("h", 3_600), ("min", 60))
TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# Control characters, and the bidirectional marks that can make code look different from what runs.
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


class RestrictedMarkdown(MarkdownIt):
    """A renderer for only the Markdown that the bot writes: no HTML, no images, and links only to GitHub."""

    def __init__(self) -> None:
        super().__init__("zero")
        self.enable(["backticks", "emphasis", "link", "list"])

    def validateLink(self, url: str) -> bool:  # noqa: N802
        return url.startswith("https://github.com/")


MARKDOWN = RestrictedMarkdown()


def markdown(text: str) -> Markup:
    return Markup(MARKDOWN.render(plain(text)))


def plain(text: str) -> str:
    """Strip terminal colour codes from text, and replace the characters that could disguise it."""
    return DISGUISING.sub("\ufffd", TERMINAL_CODE.sub("", text))


def python(script: str) -> Markup | str:
    """Return a script as highlighted HTML, or as plain text if it is too long to highlight."""
    if len(script) > HIGHLIGHT_LENGTH:
        return plain(script)
    return Markup(highlight(plain(script), PythonLexer(stripnl=False), HtmlFormatter(nowrap=True)))


def heat_cells(results: dict[str, str], versions: list[str]) -> Markup:
    return Markup("".join(starmap(_heat_cell, heat_map_row(results, versions))))


@lru_cache(maxsize=4096)  # a page has about a thousand cells, but few distinct ones
def _heat_cell(version: str, result: str | None) -> str:
    if not result:
        return "<td></td>"
    return Markup('<td class="{0}" title="{1}: {3}">{2}</td>').format(result, version, *MARKS[result])


def version_label(version: str) -> str:
    commit = commit_of(version)
    return f"main {commit[:7]}" if commit else version


def broke_in_words(issue: ListedIssue) -> str:
    """Return the list's 'Broke in' text, such as 'torch 2.5.1, back in 2.8.0'."""
    parts = []
    for package, changes in _by_package(issue).items():
        words = [] if changes[0].passes else [_beginning(changes[0])]
        words += [transition_words(each) for each in changes[1:] if is_released(each) and not each.passes]
        if words:
            parts.append(f"{package} {', '.join(words)}")
    return "; ".join(parts)


def fixed_in_words(issue: ListedIssue) -> str:
    """Return the list's 'Fixed in' text, such as '2.6.0, but back' or '2.9.0, first in 2.6.0'."""
    parts, by_package = [], _by_package(issue)
    for package, changes in by_package.items():
        passing = [change for change in changes if change.passes]
        fixes = [fix for fix in passing if is_released(fix) or fix.version == issue.fixed_in]
        if not fixes:
            continue
        *earlier, last = fixes
        words = version_label(last.version) if last.sharp else f"by {version_label(last.version)}"
        if changes[0].passes or len(by_package) > 1:  # otherwise 'Broke in' has named the package
            words = f"{package} {words}"
        if earlier:
            words += f", first {'in' if earlier[0].sharp else 'by'} {earlier[0].version}"
        parts.append(words)
    if not parts:
        return "no release yet" if issue.is_fixed_ahead else ""
    return "; ".join(parts) + ("" if issue.is_fixed else ", but back")


def _by_package(issue: ListedIssue) -> dict[str, list[Transition]]:
    found: dict[str, list[Transition]] = {}
    for change in issue.history:
        found.setdefault(change.package, []).append(change)
    return found


def _beginning(change: Transition) -> str:
    version = version_label(change.version)
    return version if change.sharp else f"after {version_label(change.after)}, by {version}"


def trial_anchor(trial: Trial) -> str:
    """Return an HTML id for a trial that stays the same if the trial is reordered or judged again."""
    environment = trial.python, trial.packages, trial.companions
    identity = trial.form, *environment, trial.override, trial.seed, trial.seconds
    return f"trial-{crc32(repr(identity).encode(errors='replace'))}"


def duration(seconds: float) -> str:
    for unit, length in UNITS:
        if seconds >= 1.5 * length:
            return f"{seconds / length:.0f} {unit}"
    if seconds < 10 and seconds % 1:
        return f"{seconds:.1f} s"
    return f"{max(seconds, 0):.0f} s"


def since(moment: datetime) -> str:
    return duration(round((datetime.now(UTC) - moment).total_seconds()))


def share(part: int, whole: int) -> str:
    percent = 100 * part / whole if whole else 0
    return f"{percent:.1f}%" if 0 < percent < 10 or 99 < percent < 100 else f"{percent:.0f}%"


def _hash_source(text: str) -> str:
    """Return the Content-Security-Policy source that allows exactly this inline style or script."""
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"


POLICY = (
    f"default-src 'none'; style-src {_hash_source(STYLE)}; script-src {_hash_source(SCRIPT)}; img-src data:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'"
)

TEXT_FILTERS = (markdown, plain, python, reason_text, workaround_heading, patch_title, trial_anchor)
VERSION_FILTERS = (version_label, channel_of, broke_in_words, fixed_in_words, heat_cells)
NUMBER_FILTERS = (duration, since, share, counted)
TEMPLATES.filters |= {each.__name__: each for each in (*TEXT_FILTERS, *VERSION_FILTERS, *NUMBER_FILTERS)}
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
