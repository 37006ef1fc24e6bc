"""What is kept of a job once its author has removed text that it quotes. A field that isn't listed goes."""

from bot.reading.report import Report
from bot.store.allowing import AllowList, keep_allowed
from workers.schema.observation import Observation
from workers.schema.triage import Cell, Diagnosis, Findings, History, ReportedEnvironment, Transition, Trial

REMOVED = "the reason went with the text that it quoted"
CELL = "python device packages companions"
HISTORY = "package releases cells last_good first_bad fixed_in next_good nightlies fails_again"
KEPT: AllowList = {
    Findings: f"""{HISTORY} format status kind others known layer place baseline failure_rate form
        passes_as_written moved_to_cpu models turns trials""",
    History: HISTORY,
    Cell: CELL,
    Diagnosis: "name title cause",
    Transition: "package version passes after sharp",
    Trial: f"{CELL} form outcome seconds seed fresh observation",
    Observation: "",
}


def bare_findings(findings: Findings) -> Findings:
    """The verdict and its releases. An override may name the script's functions, so its trials go whole."""
    trials = [trial for trial in findings.trials if not trial.override]
    kept = keep_allowed(findings.model_copy(update={"trials": trials}), KEPT)
    # Without the op, the verdict would read as an error in eager.
    custom_op = findings.custom_op and "(removed)"
    return kept.model_copy(update={"reason": findings.reason and REMOVED, "custom_op": custom_op})


def bare_report(report: Report) -> Report:
    release = report.environment.torch and report.environment.torch.partition("+")[0]
    return Report(is_compile=report.is_compile, environment=ReportedEnvironment(torch=release))
