"""What the trials say of each release."""

from dataclasses import dataclass

from workers.schema.triage import Cell, Findings, History, Outcome, Trial, form_of_reproducer
from workers.verdict.judge import error_in_eager

JUDGED = ("reproduced", "known-failure", "not-reproduced")


@dataclass(frozen=True)
class ReleaseTrials:
    version: str
    trials: list[Trial]
    is_unedited: bool
    plain_run: Trial | None = None  # of the reproducer

    @property
    def fails(self) -> bool:
        return any(trial.outcome == "bad" for trial in self.trials)

    @property
    def word(self) -> str:
        word = word_for(self.trials, is_unedited=self.is_unedited)
        return "no answer" if word == "pass" and self.fails_by_itself else word

    @property
    def fails_by_itself(self) -> bool:
        """Whether the reproducer was run in this release, and didn't pass."""
        return self.plain_run is not None and self.plain_run.outcome != "good"


def word_for(trials: list[Trial], *, is_unedited: bool = False) -> str:
    """`is_unedited`: nothing that the runner changed in the script can have made it fail."""
    outcomes = [trial.outcome for trial in trials]
    if not outcomes:
        return ""
    if "bad" in outcomes and "good" in outcomes:
        return f"FAIL {outcomes.count('bad')} of {len(outcomes) - outcomes.count('other')}"
    if "bad" in outcomes:
        return "FAIL"
    if outcomes[0] == "good":
        return "pass" if outcomes.count("good") >= outcomes.count("other") else "unsteady"
    return "fails in eager" if is_unedited and error_in_eager(trials[0].observation) else "no answer"


def is_unedited(findings: Findings) -> bool:
    return not (findings.changes or findings.moved_to_cpu or findings.status == "known-failure")


def trials_in(cell: Cell, findings: Findings) -> list[Trial]:
    return [trial for trial in _unchanged(findings) if trial.cell == cell]


def entries_of(history: History, findings: Findings) -> list[ReleaseTrials]:
    """The releases that were tried, oldest first; in the search's own cells where a bug was followed."""
    cells = history.cells or ([findings.baseline] if findings.failure_rate and findings.baseline else [])
    trials = [trial for trial in _unchanged(findings) if not cells or trial.cell in cells]
    form = form_of_reproducer(findings.reproducer or "")
    plain_runs = {
        trial.packages.get(history.package or ""): trial
        for trial in findings.trials
        if trial.form == form and trial.cell in cells
    }
    entries = [
        ReleaseTrials(
            version,
            [trial for trial in trials if trial.packages.get(history.package or "") == version],
            is_unedited(findings),
            plain_runs.get(version),
        )
        for version in history.releases
    ]
    return [entry for entry in entries if entry.trials]


def outcome_on_the_newest(findings: Findings) -> Outcome | None:
    """Return what the table shows for the matrix's newest release, or None if nothing was run."""
    entries = entries_of(findings, findings)
    if not entries:
        return None
    newest = entries[-1]
    if newest.version != findings.releases[-1] or not (findings.status in JUDGED or findings.reproducer):
        return "other"
    if newest.fails:
        return "bad"
    return "good" if newest.word == "pass" else "other"


def untested(history: History, findings: Findings) -> list[str]:
    """The releases that lie between those tried."""
    tried = [entry.version for entry in entries_of(history, findings)]
    if not tried:
        return []
    between = history.releases[history.releases.index(tried[0]) : history.releases.index(tried[-1])]
    return [version for version in between if version not in tried]


def _unchanged(findings: Findings) -> list[Trial]:
    return [trial for trial in findings.trials if trial.form == findings.form and not trial.override]
