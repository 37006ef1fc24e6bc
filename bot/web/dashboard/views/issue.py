"""Builds the view of one issue: its verdict, and the trials behind it or those of a running job."""

from dataclasses import replace
from datetime import datetime

from pydantic import BaseModel
from sqlalchemy import select

from bot.reading.report import Report
from bot.repository_config import RepositoryConfig
from bot.store.comment_context import load_comment_context
from bot.store.issues import find_issue
from bot.store.jobs import latest_job, trials_of
from bot.store.overview import waits_in
from bot.store.tables import ChangeRow, CheckRow, IssueRow, JobRow, JobState
from bot.web.dashboard.views.sweeps import Change, changes
from bot.web.dashboard.views.viewer import Viewer
from bot.writing.comment_context import CommentContext, TextState
from bot.writing.history import Grid, grids_so_far
from bot.writing.issue_page import IssuePage, issue_page_of
from bot.writing.reasons import Wait
from workers.schema.follow_up import DRAFT

MOST_TRANSFERS = 5


class JobView(BaseModel):
    state: JobState
    step: str | None
    note: str | None  # why it failed or was cancelled
    has_logs: bool


class IssueView(IssuePage):
    """An issue's page on the dashboard: its triage, plus the state of its jobs and what sweeps found."""

    url: str
    author: str | None
    opened_at: datetime
    is_open: bool
    is_muted: bool
    is_shadow: bool  # in shadow mode, so the verdict was not posted
    job: JobView | None  # None while a mistake in the repository's configuration holds the job back
    waits: list[Wait]
    follow_up: JobView | None  # the follow-up that is queued or running
    is_publishing: bool  # the comment is being posted, and a follow-up may be queued next
    run_grids: list[Grid]  # the grids of a rerun, shown beside those of the earlier verdict
    text_state: TextState  # whether the issue was edited after the verdict
    checked_at: datetime | None  # when a sweep last checked it
    news: list[Change]  # what sweeps found

    @property
    def is_live(self) -> bool:
        """Return whether work on the issue is pending, so that its page should keep polling."""
        is_running = self.job is not None and self.job.state in ("queued", "running")
        is_waiting = any(wait.why != "given-up" for wait in self.waits)
        return is_running or is_waiting or self.follow_up is not None or self.is_publishing


def issue_at(viewer: Viewer, repository: str, number: int) -> IssueRow | None:
    """Find an issue, and follow its transfers out of the repositories that the viewer may see.

    The caller must still check that the viewer may see the issue.
    """
    issue = find_issue(viewer.session, repository, number)
    for _hop in range(MOST_TRANSFERS):
        if issue is None or issue.moved_to is None:
            break
        if issue.repository_id not in viewer.repositories:
            return None
        name, _, moved = issue.moved_to.rpartition("#")
        issue = find_issue(viewer.session, name, int(moved))
    return issue


def issue_view(viewer: Viewer, issue: IssueRow) -> IssueView | None:
    """Return what an issue's page shows, or None if the issue has no job and none is deferred."""
    # Read the job before the verdict. If it ends in between, the page polls once more and misses nothing.
    is_shown = JobRow.follows.is_(None) | JobRow.state.in_(["queued", "running"])
    newest = select(JobRow).filter_by(issue_id=issue.id).where(is_shown).order_by(JobRow.id.desc())
    job = viewer.session.scalar(newest.limit(1))
    follow_up = None
    if job and job.follows:
        follow_up, job = job, latest_job(viewer.session, issue.id)
    scope = replace(viewer.scope, issues=IssueRow.id == issue.id, has_pull_request_comments=False)
    waits = waits_in(viewer.session, viewer.settings, scope)
    if job is None and not issue.deferred:
        return None
    comment_context = load_comment_context(viewer.session, issue, viewer.settings)
    page = _verdict_page(viewer, issue, comment_context)
    page, run_grids = _with_unfinished_job(viewer, page, job) if job else (page, [])
    if follow_up:
        trials = [each for each in trials_of(viewer.session, follow_up.id) if not each.form.startswith(DRAFT)]
        page.trials += [trial for trial in trials if trial not in page.trials]
    return IssueView(
        **dict(page),
        run_grids=run_grids,
        follow_up=follow_up and _job_view(viewer, follow_up),
        is_publishing=issue.state == "publishing",
        url=f"{viewer.settings.github_site}/{issue.repository.name}/issues/{issue.number}",
        author=issue.author,
        opened_at=issue.opened_at,
        is_open=issue.is_open,
        is_muted=issue.muted,
        is_shadow=issue.state == "shadow",
        job=job and _job_view(viewer, job),
        waits=waits,
        text_state=comment_context.shown_verdict.text_state if comment_context.shown_verdict else "current",
        checked_at=viewer.session.scalar(select(CheckRow.checked_at).filter_by(issue_id=issue.id)),
        news=changes(viewer, ChangeRow.issue_id == issue.id),
    )


def _job_view(viewer: Viewer, job: JobRow) -> JobView:
    # Unless the job's input was unusable, the note may contain a runner's paths.
    note = job.note if viewer.is_operator or job.unusable else None
    return JobView(state=job.state, step=job.step, note=note, has_logs=job.has_logs)


def _verdict_page(viewer: Viewer, issue: IssueRow, context: CommentContext) -> IssuePage:
    verdict = context.shown_verdict
    if not verdict:
        status = "retracted" if issue.retracted else "pending"
        return IssuePage(title=issue.title, source=issue.source, status=status)
    config = RepositoryConfig.model_validate(issue.repository.config or {})
    labels = context.labels(config.label_names(viewer.settings.labels))
    followed = context.following.result
    page = issue_page_of(
        issue.title, issue.source, verdict.report, verdict.findings, labels, followed, context.public_name
    )
    if verdict.text_state == "removed":
        return page.model_copy(update={"verdict": page.verdict[:1], "command": None})
    return page


def _with_unfinished_job(viewer: Viewer, page: IssuePage, job: JobRow) -> tuple[IssuePage, list[Grid]]:
    """Add the trials of a job that has no verdict yet to the page.

    If the page shows an earlier verdict's trials, return the job's grids apart, to be shown beside them.
    """
    if job.state == "done" or (page.findings and not job.is_active):
        return page, []
    trials, job_trials = list(page.trials), trials_of(viewer.session, job.id)
    for trial in job_trials:
        if trial not in trials:
            trials.append(trial)
    grids = grids_so_far(job_trials, trials)
    if page.findings and page.trials:
        return page.model_copy(update={"trials": trials}), grids
    report = Report.model_validate(job.report)
    so_far = {"trials": trials, "grids": grids, "reported": report.environment}
    given = {"script": report.snippet, "changes": report.repairs, "variables": report.variables}
    return page.model_copy(update=so_far | given), []
