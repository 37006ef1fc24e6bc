"""One history of a bug, from its verdict and from sweeps, for the comment, the list and the charts.

What sweeps have seen change: 'fixed in' and 'back in'.
"""

from collections.abc import Iterator, Sequence

from packaging.version import Version

from bot.writing.history import ReleaseTrials, entries_of, in_order
from workers.schema.channels import channel_of, commit_of
from workers.schema.reasons import Reason
from workers.schema.triage import Findings, History, Transition


def version_name(version: str) -> str:
    if commit := commit_of(version):
        return f"main at {commit}"
    return f"{version} (nightly)" if channel_of(version) == "nightly" else version


def git_name(version: str) -> str | None:
    """What the repository calls it. A nightly has no tag."""
    return commit_of(version) or (f"v{version}" if channel_of(version) == "release" else None)


def transition_words(turn: Transition) -> str:
    # Of a nightly or a commit, "in" only says where it was seen.
    if turn.sharp or channel_of(turn.version) != "release":
        return f"{'fixed' if turn.passes else 'back'} in {version_name(turn.version)}"
    return f"{'passing' if turn.passes else 'failing'} again by {turn.version}"


def transition_lines(findings: Findings) -> list[str]:
    """For the verdict comment, whose headline has the first fix already."""
    headline = findings.package, findings.next_good
    return [_line(turn) for turn in _standing(findings) if (turn.package, turn.version) != headline]


def news_comment(turns: Sequence[Transition]) -> str:
    ending = "Each side was run again in a fresh process. The bot's verdict above has the details."
    return "  \n".join([*map(_line, turns), ending])


def is_back(findings: Findings) -> bool:
    relapsed = {history.package for history in [findings, *findings.others] if history.fails_again}
    return any(
        not turn.passes and (turn.package in relapsed or channel_of(turn.version) != "release")
        for turn in _latest(findings)
    )


def is_fixed_ahead(findings: Findings) -> bool:
    """In a nightly, or on a main branch."""
    return any(turn.passes and channel_of(turn.version) != "release" for turn in _latest(findings))


def _line(turn: Transition) -> str:
    before = "still fails" if turn.passes else "passes"
    return f"{turn.package}: **{transition_words(turn)}**. On {version_name(turn.after)} the script {before}."


def _latest(findings: Findings) -> list[Transition]:
    """Of each package, the turn at its newest version."""
    in_order = sorted(findings.turns, key=lambda turn: Version(turn.version))
    return [*{turn.package: turn for turn in in_order}.values()]


def _standing(findings: Findings) -> list[Transition]:
    """The latest, and each package's last turn in a release."""
    released = {turn.package: turn for turn in findings.turns if channel_of(turn.version) == "release"}
    return list(dict.fromkeys([*released.values(), *_latest(findings)]))


def turns_of(findings: Findings) -> list[Transition]:
    """Return each version at which the outcome changed: package by package, and the oldest first."""
    return [turn for history in [findings, *findings.others] for turn in _turns_in(history, findings)]


def boundaries_of(findings: Findings) -> list[Transition]:
    """Return the turns that the pages count. A sweep's turn in a nightly is counted once a release has it."""
    return [turn for turn in turns_of(findings) if is_released(turn) or turn not in findings.turns]


def relapse_of(history: History, findings: Findings) -> str:
    """Return the release since which a history with `fails_again` has been failing."""
    failures = [turn for turn in _turns_in(history, findings) if is_released(turn) and not turn.passes]
    return failures[-1].version if failures else history.releases[-1]


def is_released(turn: Transition) -> bool:
    return channel_of(turn.version) == "release"


def is_regression(findings: Findings) -> bool:
    return any(not turn.passes for turn in turns_of(findings))


def is_fixed_in_a_release(findings: Findings) -> bool:
    histories = [findings, *findings.others]
    return any(history.next_good and not history.fails_again for history in histories) and not is_back(
        findings
    )


def newest_passing(findings: Findings) -> str | None:
    """The newest release of the verdict's package, if a fix has been confirmed and every run there passed."""
    if findings.status != "reproduced" or findings.failure_rate or findings.measurement:
        return None
    if not findings.next_good or findings.fails_again or is_back(findings):
        return None
    newest = [entry for entry in entries_of(findings, findings) if entry.version == findings.releases[-1]]
    # An issue whose script goes on to a second failure is not done with.
    passes = newest and all(
        trial.outcome == "good" and trial.why != Reason("fails-later") for trial in newest[0].trials
    )
    return newest[0].version if passes and channel_of(newest[0].version) == "release" else None


def _turns_in(history: History, findings: Findings) -> list[Transition]:
    entries = entries_of(history, findings)
    swept = [turn for turn in findings.turns if turn.package == history.package]
    # A sweep that finds the first fix also writes it into the history, so keep each turn once.
    once = {(turn.version, turn.passes): turn for turn in [*_ends_of_the_bad_run(history, entries), *swept]}
    turns = _sorted(list(once.values()))
    return _sorted([*turns, *_relapse_at_triage(history, entries, turns)])


def _ends_of_the_bad_run(history: History, entries: list[ReleaseTrials]) -> Iterator[Transition]:
    package, failing = history.package or "", [entry.version for entry in entries if entry.fails]
    if good := history.last_good:
        later = (version for version in failing if in_order(version) > in_order(good))
        if bad := history.first_bad or next(later, None):
            sharp = history.first_bad is not None
            yield Transition(package=package, version=bad, passes=False, after=good, sharp=sharp)
    if good := history.fixed_in or history.next_good:
        earlier = [version for version in failing if in_order(version) < in_order(good)]
        bad, sharp = max(earlier, key=in_order, default=""), history.fixed_in is not None
        yield Transition(package=package, version=good, passes=True, after=bad, sharp=sharp)


def _relapse_at_triage(
    history: History, entries: list[ReleaseTrials], turns: list[Transition]
) -> list[Transition]:
    """Triage records only that the newest release fails again, so read from its trials where that began."""
    if not (fix := history.next_good):
        return []
    later = [turn for turn in turns if is_released(turn) and in_order(turn.version) > in_order(fix)]
    # Failures after the fix count only if the verdict rests on them, or a sweep has seen them end.
    if not (later[0].passes if later else history.fails_again):
        return []
    tried = [entry for entry in entries if in_order(entry.version) >= in_order(fix)]
    if later:
        tried = [entry for entry in tried if in_order(entry.version) < in_order(later[0].version)]
    good = max((entry.version for entry in tried if entry.word == "pass"), key=in_order, default=fix)
    bad = next(
        (each.version for each in tried if each.fails and in_order(each.version) > in_order(good)), None
    )
    if bad is None:
        return []
    sharp = not any(in_order(good) < in_order(version) < in_order(bad) for version in history.releases)
    return [Transition(package=history.package or "", version=bad, passes=False, after=good, sharp=sharp)]


def _sorted(turns: list[Transition]) -> list[Transition]:
    return sorted(turns, key=lambda turn: in_order(turn.version))
