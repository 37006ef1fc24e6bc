"""Codes for why a trial has its outcome, or an issue no verdict. bot/writing/reasons.py words them."""

from dataclasses import dataclass
from typing import Literal

Limit = Literal["time-limit", "memory-limit", "output-limit", "process-limit", "disk-limit"]
# Why the script didn't run, or gave no report.
NotRun = Limit | Literal["not-installed", "unsupported-python", "models-lost", "missing-setting", "no-report"]
TrialCode = Literal[
    "the-bug",
    "graph-break",
    "falls-back",
    "fails-later",
    "plain-run",
    "another-failure",
    "fails-in-eager",
    "eager-timed-out",
    "no-stand-in",
    "compiles-in-eager",
    "fails-on-wrapper",
    "compile-timed-out",
    "arguments-refused",
    "runner-lacks-backend",
    "killed",
    "ended-early",
    "raises-where-eager-survives",
    "not-as-traced",
    "export-refuses",
    "check-unsteady",
    "check-borderline",
    "check-on-random-numbers",
    "check-incomparable",
    "check-on-ops",
    "never-called",
    "unrecorded",
    "no-graph",
    "gpu-skips-frame",
    "borderline",
    "incomparable",
    "too-rare",
    "untimed",
    "cost-between",
    "cost-measured",
    "many-tests",
    "skipped",
    "no-such-test",
    "needs-build",
]
VerdictCode = Literal[
    "uses-gpu",
    "known-gpu-failure",
    "passes-on-cpu",
    "differs-on-cpu",
    "stops-on-cpu",
    "needs-other-device",
    "no-tie",
    "no-tie-on-cpu",
    "no-quoted-error",
    "missing-file",
    "no-network",
    "seen-once",
    "not-in-plain-run",
    "differs-in-plain-run",
    "perhaps-own-mistake",
    "own-path",
    "own-patch",
    "fails-otherwise-in-eager",
    "not-as-shown",
    "passes-without-import",
    "passes-with-added",
    "passes-repaired",
    "passes-with-stand-ins",
    "passes-elsewhere",
    "passes-lacking-package",
    "other-code",
    "line-not-reached",
    "test-skipped",
    "gpu-skips-templates",
    "missing-package",
    "not-as-reported",
    "fragment-fails-otherwise",
    "fails-by-itself",
    "too-few-runs",
    "many-graphs",
    "side-effect",
    "prints-differ",
    "prints-without-calls",
    "cost-on-cpu",
    "cost-of-stand-ins",
    "cost-not-seen",
    "nothing-to-compare",
    "only-with-other-tests",
    "text-removed",
    "as-stored",
]
ReasonCode = NotRun | TrialCode | VerdictCode


@dataclass(frozen=True)
class Reason:
    code: ReasonCode
    # Fills the blank in the code's text: a package, a setting, a kind of failure or a count.
    subject: str = ""

    def __str__(self) -> str:
        """Return a short form for logs. Comments use the texts in bot/writing/reasons.py."""
        return f"{self.code.replace('-', ' ')} {self.subject}".strip()
