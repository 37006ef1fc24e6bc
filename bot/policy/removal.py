"""Reduces a verdict to the fields that quote no text of the issue. A field that isn't listed here goes."""

from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

from pydantic import BaseModel

from bot.reading.report import Report
from workers.schema.observation import Observation
from workers.schema.reasons import Reason
from workers.schema.triage import (
    Cell,
    Design,
    Diagnosis,
    Findings,
    History,
    Measurement,
    ReportedEnvironment,
    Transition,
    Trial,
)

M = TypeVar("M", bound=BaseModel)

AllowList = Mapping[type[BaseModel], str]  # the names of each model's fields, with spaces between
CELL = "python device packages companions"
HISTORY = "package releases unlisted cells last_good first_bad fixed_in next_good nightlies fails_again"
MEASUREMENT = "kind release amounts against other_amounts is_at_least counts"
KEPT: AllowList = {
    Findings: f"""{HISTORY} format status kind others known layer place baseline failure_rate form
        passes_as_written moved_to_cpu models turns earlier_nights trials measurement design""",
    Measurement: MEASUREMENT,
    Design: "kind",
    History: HISTORY,
    Cell: CELL,
    Diagnosis: "name title cause",
    Transition: "package version passes after sharp",
    Trial: f"{CELL} form outcome seconds seed fresh observation",
    Observation: "",
}


def keep_allowed(model: M, allowed: AllowList) -> M:
    """At every depth, a field that isn't listed gets its default, or else None."""
    names, blank = _plan(type(model), allowed.get(type(model), ""))
    kept: dict[str, Any] = {
        name: _within(value, allowed) for name, value in vars(model).items() if name in names
    }
    return model.model_construct(**blank | kept)


@cache
def _plan(model: type[BaseModel], allowed: str) -> tuple[frozenset[str], dict[str, None]]:
    return frozenset(allowed.split()), {
        name: None for name, field in model.model_fields.items() if field.is_required()
    }


def _within(value: object, allowed: AllowList) -> object:
    if value is None or isinstance(value, str | int):  # most are, and the next test is slow
        return value
    if isinstance(value, BaseModel):
        return keep_allowed(value, allowed)
    if isinstance(value, list | tuple):
        return type(value)(_within(item, allowed) for item in value)
    if isinstance(value, dict):
        return {key: _within(item, allowed) for key, item in value.items()}
    return value


def bare_findings(findings: Findings) -> Findings:
    """The verdict and its releases. An override may name the script's functions, so its trials go whole."""
    trials = [trial for trial in findings.trials if not trial.override]
    kept = keep_allowed(findings.model_copy(update={"trials": trials}), KEPT)
    # Without the op, the verdict would read as an error in eager.
    custom_op = findings.custom_op and "(removed)"
    return kept.model_copy(update={"why": findings.why and Reason("text-removed"), "custom_op": custom_op})


def bare_report(report: Report) -> Report:
    release = report.environment.torch and report.environment.torch.partition("+")[0]
    return Report(is_compile=report.is_compile, environment=ReportedEnvironment(torch=release))
