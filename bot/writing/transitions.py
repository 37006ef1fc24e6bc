"""Works out and words a bug's transitions: the versions at which it broke, was fixed or came back.

The transitions come from the triage and from later sweeps. The comment, the labels and the dashboard all
take them from here, so that they agree.
"""

from collections.abc import Iterable, Iterator, Sequence

from bot.writing.history import ReleaseTrials, releases_tried, version_key
from workers.schema.channels import channel_of, commit_of
from workers.schema.reasons import Reason
from workers.schema.triage import Findings, History, Transition


def version_name(version: str) -> str:
    if commit := commit_of(version):
        return f"main at {commit}"
    return f"{version} (nightly)" if channel_of(version) == "nightly" else version


def git_ref(version: str) -> str | None:
    """Return a version's git tag or commit hash, or None for a nightly, which has no tag."""
    return commit_of(version) or (f"v{version}" if channel_of(version) == "release" else None)


def transition_words(change: Transition) -> str:
    """Return 'fixed in X' or 'back in X', or 'passing/failing again by X' if the exact release is unknown."""
    # For a nightly or a commit, "in" only says where the change was seen.
    if change.sharp or not is_released(change):
        return f"{'fixed' if change.passes else 'back'} in {version_name(change.version)}"
    return f"{'passing' if change.passes else 'failing'} again by {change.version}"


def transition_lines(findings: Findings) -> list[str]:
    """Return lines on the last change that sweeps saw in each package: in a release, and in any version.

    The fix that the headline already names is left out.
    """
    last_released = {change.package: change for change in findings.turns if is_released(change)}
    changes = dict.fromkeys([*last_released.values(), *_latest(findings)])
    in_headline = findings.package, findings.next_good
    return [_sentence(change) for change in changes if (change.package, change.version) != in_headline]


def news_comment(changes: Sequence[Transition]) -> str:
    """Return the new comment that tells an issue's subscribers what a sweep has found."""
    ending = "Each side was run again in a fresh process. The bot's verdict above has the details."
    return "  \n".join([*map(_sentence, changes), ending])


def is_released(change: Transition) -> bool:
    return channel_of(change.version) == "release"


def is_back(findings: Findings) -> bool:
    """Return whether a sweep has seen the bug come back, and no newer version has fixed it again."""
    relapsed = {history.package for history in [findings, *findings.others] if history.fails_again}
    failing = [change for change in _latest(findings) if not change.passes]
    return any(change.package in relapsed or not is_released(change) for change in failing)


def is_fixed_ahead(findings: Findings) -> bool:
    """Return whether the newest change that sweeps saw in some package is a fix in a nightly or a commit."""
    return any(change.passes and not is_released(change) for change in _latest(findings))


def is_fixed_in_a_release(findings: Findings) -> bool:
    has_fix = any(history.next_good and not history.fails_again for history in [findings, *findings.others])
    return has_fix and not is_back(findings)


def is_regression(findings: Findings) -> bool:
    return any(not change.passes for change in transitions_of(findings))


def transitions_of(findings: Findings) -> list[Transition]:
    """Return each version at which the outcome changed: package by package, and the oldest first."""
    return [change for history in [findings, *findings.others] for change in _transitions(history, findings)]


def boundaries_of(findings: Findings) -> list[Transition]:
    """Return the transitions that the dashboard counts: all but those that sweeps saw in unreleased code."""
    return [
        change for change in transitions_of(findings) if is_released(change) or change not in findings.turns
    ]


def relapse_of(history: History, findings: Findings) -> str:
    """Return the release in which a fixed bug last came back. `history.fails_again` must be true."""
    failures = [each for each in _transitions(history, findings) if is_released(each) and not each.passes]
    return failures[-1].version if failures else history.releases[-1]


def newest_passing(findings: Findings) -> str | None:
    """Return the newest release if the issue may be closed as fixed: every run on that release passed.

    Return None for a bug that came back, an intermittent one, or a cost such as slowness.
    """
    if findings.status != "reproduced" or findings.failure_rate or findings.measurement:
        return None
    if not findings.next_good or findings.fails_again or is_back(findings):
        return None
    newest = [entry for entry in releases_tried(findings, findings) if entry.version == findings.releases[-1]]
    # If the script goes on to a second failure, the issue must stay open.
    passes = newest and all(
        trial.outcome == "good" and trial.why != Reason("fails-later") for trial in newest[0].trials
    )
    return newest[0].version if passes and channel_of(newest[0].version) == "release" else None


def _sentence(change: Transition) -> str:
    before = f"On {version_name(change.after)} the script {'still fails' if change.passes else 'passes'}"
    return f"{change.package}: **{transition_words(change)}**. {before}."


def _latest(findings: Findings) -> list[Transition]:
    """Return, for each package, the transition at the newest version among those that sweeps saw."""
    return list({change.package: change for change in _oldest_first(findings.turns)}.values())


def _transitions(history: History, findings: Findings) -> list[Transition]:
    entries = releases_tried(history, findings)
    swept = [change for change in findings.turns if change.package == history.package]
    # A sweep that finds the first fix also writes it into the history, so drop the duplicate.
    unique = {(each.version, each.passes): each for each in [*_break_and_fix(history, entries), *swept]}
    changes = _oldest_first(unique.values())
    return _oldest_first([*changes, *_relapse_at_triage(history, entries, changes)])


def _break_and_fix(history: History, entries: list[ReleaseTrials]) -> Iterator[Transition]:
    """Yield the transitions at which the bug first broke and was first fixed, as far as they are known."""
    package, failing = history.package or "", [entry.version for entry in entries if entry.fails]
    if good := history.last_good:
        later = (version for version in failing if version_key(version) > version_key(good))
        if bad := history.first_bad or next(later, None):
            sharp = history.first_bad is not None
            yield Transition(package=package, version=bad, passes=False, after=good, sharp=sharp)
    if good := history.fixed_in or history.next_good:
        earlier = [version for version in failing if version_key(version) < version_key(good)]
        bad, sharp = max(earlier, key=version_key, default=""), history.fixed_in is not None
        yield Transition(package=package, version=good, passes=True, after=bad, sharp=sharp)


def _relapse_at_triage(
    history: History, entries: list[ReleaseTrials], changes: list[Transition]
) -> list[Transition]:
    """Find in the trials where a fixed bug came back. A triage records only that the newest release fails."""
    if not (fix := history.next_good):
        return []
    later = [each for each in changes if is_released(each) and version_key(each.version) > version_key(fix)]
    # Failures after the fix count only if the verdict rests on them, or a sweep has seen them end.
    has_relapsed = later[0].passes if later else history.fails_again
    if not has_relapsed:
        return []
    tried = [entry for entry in entries if version_key(entry.version) >= version_key(fix)]
    if later:
        tried = [entry for entry in tried if version_key(entry.version) < version_key(later[0].version)]
    good = max((entry.version for entry in tried if entry.word == "pass"), key=version_key, default=fix)
    failing = [each.version for each in tried if each.fails and version_key(each.version) > version_key(good)]
    if not failing:
        return []
    bad = failing[0]
    sharp = not any(version_key(good) < version_key(each) < version_key(bad) for each in history.releases)
    return [Transition(package=history.package or "", version=bad, passes=False, after=good, sharp=sharp)]


def _oldest_first(changes: Iterable[Transition]) -> list[Transition]:
    return sorted(changes, key=lambda change: version_key(change.version))
