"""One issue: its verdict, and the trials behind it or those of the run under way."""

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
    url: str
    author: str | None
    opened_at: datetime
    is_open: bool
    is_muted: bool
    is_shadow: bool  # its verdict was kept from GitHub
    job: JobView | None  # None while an invalid configuration keeps it from having one
    waits: list[Wait]
    follow_up: JobView | None  # one that waits or runs
    is_publishing: bool  # after which a follow-up may be queued
    run_grids: list[Grid]  # of a rerun, beside the standing verdict's
    text_state: TextState  # of the text that the verdict is on
    checked_at: datetime | None  # by a sweep
    news: list[Change]  # what sweeps found

    @property
    def is_live(self) -> bool:
        is_running = self.job is not None and self.job.state in ("queued", "running")
        is_waiting = any(wait.why != "given-up" for wait in self.waits)
        return is_running or is_waiting or self.follow_up is not None or self.is_publishing


def issue_at(viewer: Viewer, repository: str, number: int) -> IssueRow | None:
    """The issue at this address, or the one that has moved from it."""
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
    # The job is read first: if it ends in between, the page is live once more, and doesn't stop too soon.
    is_shown = JobRow.follows.is_(None) | JobRow.state.in_(["queued", "running"])
    newest = select(JobRow).filter_by(issue_id=issue.id).where(is_shown).order_by(JobRow.id.desc())
    job = viewer.session.scalar(newest.limit(1))
    follow_up = job if job and job.follows else None
    job = latest_job(viewer.session, issue.id) if follow_up else job
    scope = replace(viewer.scope, issues=IssueRow.id == issue.id, has_pull_request_comments=False)
    waits = waits_in(viewer.session, viewer.settings, scope)
    if job is None and not issue.deferred:
        return None
    comment_context = load_comment_context(viewer.session, issue, viewer.settings)
    account = _account(viewer, issue, comment_context)
    account, run_grids = _with_the_run(viewer, account, job) if job else (account, [])
    if follow_up:
        trials = [
            trial for trial in trials_of(viewer.session, follow_up.id) if not trial.form.startswith(DRAFT)
        ]
        account.trials += [trial for trial in trials if trial not in account.trials]
    return IssueView(
        **dict(account),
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
    # Any other reason may hold a runner's paths.
    note = job.note if viewer.is_operator or job.unusable else None
    return JobView(state=job.state, step=job.step, note=note, has_logs=job.has_logs)


def _account(viewer: Viewer, issue: IssueRow, comment_context: CommentContext) -> IssuePage:
    if verdict := comment_context.shown_verdict:
        config = RepositoryConfig.model_validate(issue.repository.config or {})
        labels = comment_context.labels(config.label_names(viewer.settings.labels))
        followed = comment_context.following.sequel
        told = verdict.report, verdict.findings, labels, followed
        account = issue_page_of(issue.title, issue.source, *told, comment_context.public_name)
        if verdict.text_state == "removed":
            account = account.model_copy(update={"verdict": account.verdict[:1], "command": None})
    else:
        status = "retracted" if issue.retracted else "pending"
        account = IssuePage(title=issue.title, source=issue.source, status=status)
    return account


def _with_the_run(viewer: Viewer, account: IssuePage, job: JobRow) -> tuple[IssuePage, list[Grid]]:
    """Adds the trials of a job that has no verdict. Its grids go beside a standing verdict's."""
    if job.state == "done" or (account.findings and not job.is_active):
        return account, []
    trials = list(account.trials)
    for trial in (of_the_run := trials_of(viewer.session, job.id)):
        trials += [] if trial in trials else [trial]
    grids = grids_so_far(of_the_run, trials)
    if account.findings and account.trials:
        return account.model_copy(update={"trials": trials}), grids
    report = Report.model_validate(job.report)
    so_far = {"trials": trials, "grids": grids, "reported": report.environment}
    given = {"script": report.snippet, "changes": report.repairs, "variables": report.variables}
    return account.model_copy(update=so_far | given), []
