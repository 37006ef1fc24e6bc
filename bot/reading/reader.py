"""Issue in, Report out."""

import ast
import re

from bot.reading.report import Issue, Report
from bot.reading.text import clean, refuse_oversize
from workers.messages import ReportedEnvironment, ReportedFailure

FENCED = re.compile(r"^(?:```|~~~)\w*\n(.*?)^(?:```|~~~)", re.MULTILINE | re.DOTALL)
COMPILE = re.compile(r"torch[./](?:compile|_dynamo|_inductor)")
TORCH = re.compile(r"torch(?: version)?(?: \(GPU\?\))?[:= ]{1,3}v?(\d\.\d+(?:[.+]\w+)*)", re.IGNORECASE)
PYTHON = re.compile(r"python(?: version:)? ?(3\.\d+(?:\.\d+)?)", re.IGNORECASE)
EXCEPTION = re.compile(r"\b(\w*Error|Unsupported): (?!\w*Error: )(.*)")


def read_issue(issue: Issue) -> Report:
    texts = [issue.title, issue.body, *(comment.body for comment in issue.comments)]
    refuse_oversize(texts)
    text = clean("\n\n".join(texts[1:]))
    evidence = sorted(set(COMPILE.findall(issue.title + "\n" + text)))
    torch, python, raised = TORCH.search(text), PYTHON.search(text), EXCEPTION.search(text)
    blocks = [text + "\n"] if issue.is_script else FENCED.findall(text)
    return Report(
        is_compile=bool(evidence),
        evidence=evidence,
        environment=ReportedEnvironment(
            torch=torch[1] if torch else None, python=python[1] if python else None
        ),
        snippet=next(filter(_parses, blocks), None),
        failure=ReportedFailure(type=raised[1], message=raised[2]) if raised else None,
    )


def _parses(code: str) -> bool:
    try:
        ast.parse(code)
    except SyntaxError:
        return False
    return True
