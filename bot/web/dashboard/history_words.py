"""An issue's history in the few words that the list has room for."""

from bot.web.dashboard.views.issues import ListedIssue
from bot.writing.releases import is_released
from bot.writing.transitions import transition_words
from workers.schema.channels import commit_of
from workers.schema.triage import Transition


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
