"""What was read from an issue, as the command in a comment carries it."""

from typing import Any

from pydantic import ValidationError

from bot.reading.report import Issue, Report
from bot.reading.snippets.syntax import parse, parses
from bot.reading.text import refuse_oversize
from workers.errors import UnusableInputError
from workers.variables import is_allowed


def issue_from_report(document: Any) -> Issue:
    """Anyone may have written it, so it gets no further than an issue's text could."""
    try:
        report = Report.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(["report", *map(str, first["loc"])])
        raise UnusableInputError(f"this JSON is not a saved report: {field}: {first['msg']}") from None
    refuse_oversize([report.snippet or "", report.given_script or "", report.issue_text or ""])
    if not parses(report.given_script or ""):
        raise UnusableInputError("this report's given_script is not valid Python")
    if refused := [name for name, value in report.variables.items() if not is_allowed(name, value)]:
        raise UnusableInputError(f"a report may not set the variable {refused[0]!r} to that value")
    if isinstance(parsed := parse(report.snippet or ""), str):
        report = report.model_copy(update={"syntax_error": parsed})
    return Issue(title="A saved report", report=report)
