"""What a reporter can do next, where the bot has found no bug."""

from bot.reading.report import Report
from bot.writing.history import trials_in
from workers.schema.observation import Observation
from workers.schema.triage import Findings

AGREEMENTS = {"identical": "the results match eager", "rounding": "the results match eager, but for rounding"}


def errors_against_float64(seen: Observation) -> str:
    comparison = seen.comparison
    if not comparison or comparison.eager_error is None or comparison.compiled_error is None:
        return ""
    eager = f"off by up to {comparison.eager_error:.3g}" if comparison.eager_error else "exact"
    return f" Against float64, eager is {eager} and compiled is off by up to {comparison.compiled_error:.3g}."


def passing_account(report: Report, findings: Findings) -> tuple[str, str]:
    """How far the passing script agrees with eager, and what to do about it."""
    trials = trials_in(findings.baseline, findings) if findings.baseline else []
    seen = trials[0].observation if trials else Observation()
    runs = sum(trial.outcome == "good" for trial in trials)
    agreement = AGREEMENTS.get(seen.comparison.result if seen.comparison else "", "the script passes")
    return f" in {runs} runs: {agreement}.{errors_against_float64(seen)}", _after_a_pass(report, seen)


def _after_a_pass(report: Report, seen: Observation) -> str:
    traces = seen.compiled and seen.compiled.traces  # the plain run takes out torch.compile alone
    prints_alike = seen.passes_unwrapped and not (seen.prints_differ or traces)
    if prints_alike and report.failure and report.failure.kind == "wrong-result":
        return (
            "The script prints the same with torch.compile taken out. If that still looks wrong, "
            "look for random numbers, or for state that changes between calls."
        )
    if report.environment.python and report.environment.os:
        return "If it still fails for you, please add what differs from this script, and the whole output."
    return "If it still fails for you, please add the output of `python -m torch.utils.collect_env`."
