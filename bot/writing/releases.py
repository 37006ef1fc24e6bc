"""A bug's course through the releases, from its verdict and from what sweeps have added."""

from packaging.version import Version

from bot.writing.history import entries_of
from bot.writing.transitions import is_back
from workers.schema.channels import channel_of
from workers.schema.triage import Findings, Transition


def released_turns(findings: Findings) -> list[Transition]:
    """Those in releases of the verdict's package, oldest first, but for the fix that the headline has."""
    turns = [turn for turn in findings.turns if turn.package == findings.package]
    later = [
        turn for turn in turns if channel_of(turn.version) == "release" and turn.version != findings.next_good
    ]
    return sorted(later, key=lambda turn: Version(turn.version))


def boundaries_of(findings: Findings) -> set[tuple[str, str, bool]]:
    """Each release in which it is known to have broken or been fixed: its package, and whether it passes."""
    own = [(findings.first_bad, False), (findings.fixed_in, True)]
    later = [turn for turn in findings.turns if turn.sharp and channel_of(turn.version) == "release"]
    return {
        *((findings.package or "", version, passes) for version, passes in own if version),
        *((turn.package, turn.version, turn.passes) for turn in later),
    }


def is_regression(findings: Findings) -> bool:
    return bool(findings.last_good or findings.fails_again or any(not turn.passes for turn in findings.turns))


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
    passes = newest and all(trial.outcome == "good" for trial in newest[0].trials)
    return newest[0].version if passes and channel_of(newest[0].version) == "release" else None
