"""What the trials say of each release."""

from dataclasses import dataclass

from workers.messages import Findings, Trial


@dataclass(frozen=True)
class Entry:
    version: str
    trials: list[Trial]

    @property
    def word(self) -> str:
        outcomes = [trial.outcome for trial in self.trials]
        if len(set(outcomes)) > 1:
            return f"FAIL {outcomes.count('bad')} of {len(outcomes)}" if "bad" in outcomes else "unsteady"
        eager = self.trials[0].observation.plain
        if outcomes[0] == "other" and eager and eager.ended == "raised":
            return "fails in eager"
        return {"good": "pass", "bad": "FAIL", "other": "no answer"}[outcomes[0]]


def history(findings: Findings) -> list[Entry]:
    """The releases that were tried as written, oldest first; with one Python where a bug was followed."""
    python = findings.baseline.python if findings.baseline and findings.status == "reproduced" else None
    plain = [trial for trial in findings.trials if not trial.override and python in (None, trial.python)]
    entries = [
        Entry(version, [trial for trial in plain if trial.packages.get(findings.package or "") == version])
        for version in findings.releases
    ]
    return [entry for entry in entries if entry.trials]


def untested(findings: Findings) -> list[str]:
    """The releases that lie between those tried."""
    tried = [entry.version for entry in history(findings)]
    if not tried:
        return []
    between = findings.releases[findings.releases.index(tried[0]) : findings.releases.index(tried[-1])]
    return [version for version in between if version not in tried]
