"""One issue: its verdict, and the trials behind it or those of the run under way."""

from datetime import datetime

from pydantic import BaseModel
from sqlalchemy import select

from bot.reading.report import Report
from bot.repository_config import RepositoryConfig
from bot.store.comment_context import load_comment_context
from bot.store.issues import find_issue
from bot.store.jobs import latest_job, trials_of
from bot.store.tables import ChangeRow, CheckRow, IssueRow, JobRow, JobState
from bot.web.dashboard.views.sweeps import Change, changes
from bot.web.dashboard.views.viewer import Viewer
from bot.writing.comment_context import CommentContext, TextState
from bot.writing.grids import grids_so_far
from bot.writing.issue_page import IssuePage, issue_page_of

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
    job: JobView
    text_state: TextState  # of the text that the verdict is on
    checked_at: datetime | None  # by a sweep
    news: list[Change]  # what sweeps found

    @property
    def is_live(self) -> bool:
        return self.job.state in ("queued", "running")


def visible_issue(viewer: Viewer, repository: str, number: int) -> IssueRow | None:
    """The issue at this address, or the one that has moved from it."""
    issue = find_issue(viewer.session, repository, number)
    for _hop in range(MOST_TRANSFERS):
        if issue is None or issue.moved_to is None:
            break
        if issue.repository_id not in viewer.repositories:
            return None
        name, _, moved = issue.moved_to.rpartition("#")
        issue = find_issue(viewer.session, name, int(moved))
    return issue if issue and viewer.sees(issue) else None


def issue_view(viewer: Viewer, issue: IssueRow) -> IssueView | None:
    # The job is read first: if it ends in between, the page is live once more, and doesn't stop too soon.
    job = latest_job(viewer.session, issue.id)
    if job is None:
        return None
    # Any other reason may hold a runner's paths.
    note = job.note if viewer.is_operator or job.unusable else None
    latest = JobView(state=job.state, step=job.step, note=note, has_logs=job.has_logs)
    comment_context = load_comment_context(viewer.session, issue, viewer.settings)
    return IssueView(
        **dict(_account(viewer, issue, job, comment_context)),
        url=f"{viewer.settings.github_site}/{issue.repository.name}/issues/{issue.number}",
        author=issue.author,
        opened_at=issue.opened_at,
        is_open=issue.is_open,
        is_muted=issue.muted,
        is_shadow=issue.state == "shadow",
        job=latest,
        text_state=comment_context.shown_verdict.text_state if comment_context.shown_verdict else "current",
        checked_at=viewer.session.scalar(select(CheckRow.checked_at).filter_by(issue_id=issue.id)),
        news=changes(viewer, ChangeRow.issue_id == issue.id),
    )


def _account(viewer: Viewer, issue: IssueRow, job: JobRow, comment_context: CommentContext) -> IssuePage:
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
    if job.state == "done" or (verdict and not job.is_active):
        return account
    report = Report.model_validate(job.report)
    trials = trials_of(viewer.session, job.id)
    so_far = {"trials": trials, "grids": grids_so_far(trials), "reported": report.environment}
    given = {"script": report.snippet, "changes": report.repairs, "variables": report.variables}
    return account.model_copy(update=so_far | given)
