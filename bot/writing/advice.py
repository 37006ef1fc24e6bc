"""What a reporter can do next, where the bot has found no bug."""

from bot.reading.report import Report
from bot.writing.history import trials_in
from workers.investigation.judging import FAILS_IN_EAGER, REFUSED
from workers.messages import Findings

# By a part of the findings' reason.
NEXT_STEPS = {
    REFUSED: "Please check them against the error below.",
    FAILS_IN_EAGER: "Please add a script that runs uncompiled, and needs no file of its own.",
    "doesn't install": "A script without that package can be run.",
    " limit": "A script with smaller tensors or fewer steps may fit.",
    "can't be compared": "Can the script do without random numbers and `is_compiling()`?",
}
AGREEMENTS = {"identical": "results are eager's", "rounding": "results are eager's, but for rounding"}


def next_step(findings: Findings) -> str:
    return next((f" {step}" for part, step in NEXT_STEPS.items() if part in (findings.reason or "")), "")


def passing_account(report: Report, findings: Findings) -> tuple[str, str]:
    """How far the passing script agrees with eager, and what to do about it."""
    trials = trials_in(findings.baseline, findings) if findings.baseline else []
    seen = trials[0].observation if trials else None
    agreement = AGREEMENTS.get(
        seen.comparison.result if seen and seen.comparison else "", "the script passes"
    )
    prints_alike = seen and seen.plain and seen.plain.ended == "finished" and not seen.prints_differ
    if prints_alike and report.failure and report.failure.kind == "wrong-result":
        return agreement, (
            "The script prints the same with torch.compile taken out. If that still looks wrong, "
            "look for random numbers, or for state that changes between calls."
        )
    return (
        agreement,
        "If it still fails for you, please add the output of `python -m torch.utils.collect_env`.",
    )
