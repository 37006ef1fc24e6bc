"""The command `read`, which shows what compile-triage extracts from an issue."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from workers.errors import UnusableInputError

if TYPE_CHECKING:
    from bot.reading.report import Report


def read(
    source: Annotated[
        str, typer.Argument(help="A file, - for standard input, an issue's URL or owner/repo#123.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON: a line for each issue.")] = False,
) -> None:
    """Show the script, versions and error in an issue, or in each line of a .jsonl file. Runs nothing."""
    from bot.reading.reader import read_issue
    from bot.sources import load_issue, load_issue_lines

    if not source.lower().endswith(".jsonl"):
        report = read_issue(load_issue(source))
        print(json.dumps(_as_json(report)) if as_json else _summary(report))
        return
    for number, issue in load_issue_lines(source):
        try:
            if isinstance(issue, UnusableInputError):
                raise issue
            report = read_issue(issue)
        except UnusableInputError as error:
            record = {"error": str(error), "line": number}
            print(json.dumps(record) if as_json else f"line {number}: error: {error}")
        else:
            print(json.dumps(_as_json(report)) if as_json else f"line {number}: {_headline(report)}")


def _labels(report: "Report") -> list[str]:
    from bot.writing.labels import labels_for

    return labels_for(report, None)


def _as_json(report: "Report") -> dict[str, Any]:
    return {**report.model_dump(mode="json"), "labels": _labels(report)}


def _headline(report: "Report") -> str:
    if not report.is_compile:
        return "not about torch.compile"
    failure = report.failure
    parts = [
        "torch.compile",
        f"torch {report.environment.torch or 'not given'}",
        (failure.type or failure.kind) if failure else "no failure",
        "a script" if report.snippet else "no script",
    ]
    return ", ".join(parts)


def _summary(report: "Report") -> str:
    environment, failure = report.environment, report.failure
    rows = {
        "torch.compile": "yes: " + "; ".join(report.evidence) if report.is_compile else "no",
        "defect": None
        if report.is_defect
        else "no: a question, a feature request or a complaint about speed",
        "torch": environment.torch or "not given",
        "python": environment.python,
        "packages": _pairs(environment.packages, " "),
        "works on": _pairs(environment.works_on, " "),
        "cuda": environment.cuda,
        "gpu": environment.gpu,
        "os": environment.os,
        "failure": failure and ": ".join(filter(None, [failure.kind, failure.type, failure.message])),
        "failing line": failure and failure.line,
        "variables": _pairs(report.variables, "="),
        "repairs": "\n".join(report.repairs),
        "undefined": ", ".join(report.undefined_names),
        "syntax error": report.syntax_error,
        "labels": ", ".join(_labels(report)),
        "script": report.snippet or ("behind a link" if report.script_link else "none"),
    }
    lines = (
        f"{name:15}{value}".rstrip().replace("\n", "\n" + " " * 15) for name, value in rows.items() if value
    )
    # Replace control characters, so that an issue can't send escape codes to the terminal.
    return "".join(char if char.isprintable() or char in "\n\t" else "?" for char in "\n".join(lines))


def _pairs(values: dict[str, str], between: str) -> str:
    return ", ".join(f"{name}{between}{value}" for name, value in values.items())
