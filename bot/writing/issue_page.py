"""Collects what an issue's page shows of its triage, on the dashboard and in an `--html` file."""

from pydantic import BaseModel

from bot.reading.report import Report
from bot.writing.comment import repeating_command, try_results
from bot.writing.follow_ups import follow_up_paragraphs
from bot.writing.history import Grid, grids_of
from bot.writing.transitions import transition_lines
from bot.writing.upstream import UpstreamDraft, upstream_draft
from bot.writing.verdict import diagnosis, verdict
from workers.schema.follow_up import FollowUpResult
from workers.schema.triage import Findings, ReportedEnvironment, Trial


class IssuePage(BaseModel):
    title: str
    source: str
    status: str = "pending"
    verdict: list[str] = []  # paragraphs of Markdown, as in the comment
    labels: list[str] = []
    reported: ReportedEnvironment = ReportedEnvironment()
    findings: Findings | None = None  # with their trials moved to `trials`
    grids: list[Grid] = []
    trials: list[Trial] = []
    script: str | None = None
    reproducer: str | None = None
    variables: dict[str, str] = {}
    changes: list[str] = []
    command: str | None = None  # the shell command that repeats the triage
    sequel: FollowUpResult = FollowUpResult()  # what the follow-ups found; their trials are in `trials`
    upstream: UpstreamDraft | None = None


def issue_page_of(
    title: str,
    source: str,
    report: Report,
    findings: Findings,
    labels: list[str],
    followed: FollowUpResult,
    public_name: str | None,
) -> IssuePage:
    """Build the page of a finished triage. `write_comment` explains the arguments that the two share."""
    is_template = findings.status == "known-failure"
    paragraphs = [
        *verdict(report, findings),
        *transition_lines(findings),
        *follow_up_paragraphs(followed, source),
        diagnosis(findings),
        try_results(findings),
    ]
    return IssuePage(
        title=title,
        source=source,
        status=findings.status,
        verdict=list(filter(None, paragraphs)),
        labels=labels,
        reported=report.environment,
        findings=findings.model_copy(update={"trials": []}),
        grids=grids_of(findings),
        trials=[*findings.trials, *followed.further_trials],
        script=findings.script or report.snippet,
        reproducer=findings.reproducer,
        variables={} if is_template else report.variables,
        changes=findings.changes if is_template else [*findings.changes, *report.repairs],
        command=findings.baseline and repeating_command(report, findings, findings.baseline, source),
        sequel=followed.model_copy(update={"further_trials": []}),
        upstream=upstream_draft(report, findings, followed, public_name),
    )
