"""What is waiting and why, and what has failed. `status`, `/healthz`, `/metrics` and the pages use this."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any

from sqlalchemy import ColumnElement, Row, Select, exists, func, select, true
from sqlalchemy.orm import QueryableAttribute, Session, aliased

from bot.settings import StoreSettings
from bot.store.columns import DAY_SECONDS, after, now
from bot.store.comment_context import verdict_of
from bot.store.leases import FairShare, WaitingJob
from bot.store.marks import RECOVERED, is_paused, rate_limit_wait, read_mark, write_pace_wait
from bot.store.orphans import owed_removals
from bot.store.runners import device_serving, live_runners, refused_runners, runner_failures
from bot.store.sweeps.results import sweep_problems
from bot.store.tables import DeliveryRow, IssueRow, JobRow, PullCheckRow, PullRequestRow, RepositoryRow
from bot.writing.reasons import LACKS_A_RUNNER, NEEDS_ATTENTION, Wait, Why
from bot.writing.verdict import verdict
from workers.schema.triage import Device

MISSED_TICKS = 3
# How long a failed check is shown. No event tells us when its pull request is closed.
FAILED_CHECK_SECONDS = 7 * DAY_SECONDS
MOST_SHADOWS = 50  # how many shadow verdicts `status` lists


@dataclass(frozen=True)
class WaitScope:
    """A filter for the issues and pull requests whose waiting work is listed. By default it allows all."""

    issues: ColumnElement[bool] = field(default_factory=true)
    pull_requests: ColumnElement[bool] = field(default_factory=true)
    has_pull_request_comments: bool = True  # they belong to no issue


def waits_in(session: Session, settings: StoreSettings, scope: WaitScope) -> list[Wait]:
    """Return all the work that is waiting, each with its reason. The many queued jobs come last."""
    finder = WaitFinder(session, settings, scope)
    comments = [*finder.comments(), *finder.pull_request_comments()]
    return [*finder.checks(), *finder.deferred(), *comments, *finder.given_up(), *finder.queued()]


def is_control_alive(session: Session, settings: StoreSettings) -> bool:
    recovered = read_mark(session, RECOVERED)
    max_age = MISSED_TICKS * settings.retry_seconds + settings.lease_seconds
    return recovered is not None and recovered > after(-max_age)


def is_last_failure() -> ColumnElement[bool]:
    """Return the SQL condition that an issue's last job failed, unless the issue is muted or retracted."""
    later, issue = aliased(JobRow), aliased(IssueRow)
    is_replaced = exists().where(later.issue_id == JobRow.issue_id, later.id > JobRow.id)
    # `retry` can't help a job that asked for the impossible, so stop listing it once its issue is closed.
    is_dropped = issue.muted | issue.retracted | (JobRow.unusable & ~issue.is_open)
    is_wanted = ~exists().where(issue.id == JobRow.issue_id, is_dropped)
    return (JobRow.state == "failed") & ~is_replaced & is_wanted


def is_check_given_up() -> ColumnElement[bool]:
    """Return the SQL condition that runners gave up on a pull request's check that is at most a week old."""
    is_recent = PullCheckRow.created_at > after(-FAILED_CHECK_SECONDS)
    return (PullCheckRow.state == "failed") & PullCheckRow.note.is_not(None) & is_recent


class WaitFinder:
    """Lists each kind of waiting work. It queries runners, quotas and rate limits only when needed."""

    def __init__(self, session: Session, settings: StoreSettings, scope: WaitScope) -> None:
        self._session = session
        self._settings = settings
        self._scope = scope
        self._rate_limit_wait = cache(partial(rate_limit_wait, session))
        self._write_pace_wait = cache(partial(write_pace_wait, session, settings=settings))

    def queued(self) -> Iterator[Wait]:
        query = self._jobs(
            *(JobRow.id, JobRow.priority, JobRow.requester, IssueRow.repository_id),
            *(JobRow.device, JobRow.created_at, JobRow.started_at, JobRow.held_until),
        )
        in_order = query.where(JobRow.state == "queued").order_by(JobRow.priority, JobRow.id)
        for row in self._session.execute(in_order).all():
            # A follow-up needs the verdict's own device, so no other stands in for it.
            why, device = self._runner_wait(row.device or "cpu", may_move=not row.follows)
            job = WaitingJob(row.id, row.priority, row.requester, row.repository_id, bool(row.started_at))
            if why == "turn" and row.held_until > now():
                why = "retry"
            yield Wait(
                repository=row.name,
                number=row.number,
                work="follow-up" if row.follows else "job",
                why=self._share.used_up_quota(job, self._settings) or why,
                device=device,
                queued_at=row.created_at,
                detail=row.note,
            )

    def given_up(self) -> Iterator[Wait]:
        newest_first = self._jobs().where(is_last_failure()).order_by(JobRow.id.desc())
        for row in self._session.execute(newest_first).all():
            yield Wait(
                repository=row.name,
                number=row.number,
                work="follow-up" if row.follows else "job",
                why="given-up",
                detail=row.note,
            )

    def deferred(self) -> Iterator[Wait]:
        """Yield the issues that can't get a job until their repository's configuration is fixed."""
        mistaken = select(RepositoryRow.id).where(RepositoryRow.config_mistake.is_not(None))
        query = self._issues(RepositoryRow.config_mistake).where(IssueRow.repository_id.in_(mistaken))
        for name, number, mistake in self._session.execute(query.where(IssueRow.deferred)).all():
            yield Wait(repository=name, number=number, work="job", why="invalid-config", detail=mistake)

    def comments(self) -> Iterator[Wait]:
        query = self._issues(
            *(IssueRow.state, IssueRow.failures, IssueRow.unfinished, IssueRow.due_at, IssueRow.note),
            *(RepositoryRow.config_mistake, RepositoryRow.installation_id),
        )
        owed = query.where(IssueRow.state.in_(["publishing", "held", "locked", "failed"]))
        stopped: dict[str, Why] = {"held": "invalid-config", "locked": "locked", "failed": "given-up"}
        for row in self._session.execute(owed.order_by(IssueRow.id)).all():
            if why := stopped.get(row.state) or self._github_wait(row):
                detail = row.config_mistake if why == "invalid-config" else row.note
                yield Wait(repository=row.name, number=row.number, work="comment", why=why, detail=detail)

    def pull_request_comments(self) -> Iterator[Wait]:
        """Yield the pull requests whose check comment or replies have not been posted."""
        if not self._scope.has_pull_request_comments:
            return
        query = select(
            *(RepositoryRow.name, RepositoryRow.installation_id, PullRequestRow.number, PullRequestRow.note),
            *(PullRequestRow.failures, PullRequestRow.unfinished, PullRequestRow.due_at),
        ).join_from(PullRequestRow, RepositoryRow)
        is_owed = PullRequestRow.due_at.is_not(None) | PullRequestRow.note.is_not(None)
        owed = query.where(is_owed, self._scope.pull_requests).order_by(PullRequestRow.id)
        for row in self._session.execute(owed).all():
            why: Why | None = self._github_wait(row) if row.due_at else "given-up"
            if why:
                yield Wait(repository=row.name, number=row.number, work="comment", why=why, detail=row.note)

    def checks(self) -> Iterator[Wait]:
        """Yield pull requests' queued and failed checks, as one wait for each device and state."""
        keys = (RepositoryRow.name, PullRequestRow.number, PullCheckRow.device, PullCheckRow.state)
        query = (
            select(*keys, func.min(PullCheckRow.created_at), func.min(PullCheckRow.note))
            .join_from(PullCheckRow, PullRequestRow)
            .join(RepositoryRow)
            .join(JobRow, JobRow.id == PullCheckRow.job_id)
            .join(IssueRow, IssueRow.id == JobRow.issue_id)
            .where((PullCheckRow.state == "queued") | is_check_given_up())
            .where(self._scope.issues, self._scope.pull_requests)
        )
        rows = self._session.execute(query.group_by(*keys).order_by(*keys)).all()
        for name, number, device, state, queued_at, note in rows:
            is_queued = state == "queued"
            yield Wait(
                repository=name,
                number=number,
                work="pull-request-check",
                why=self._runner_wait(device, may_move=False)[0] if is_queued else "given-up",
                device=device,
                queued_at=queued_at if is_queued else None,
                detail=note,
            )

    def _issues(self, *columns: QueryableAttribute[Any]) -> Select[*tuple[Any, ...]]:
        query = select(RepositoryRow.name, IssueRow.number, *columns).join_from(IssueRow, RepositoryRow)
        return query.where(self._scope.issues)

    def _jobs(self, *columns: QueryableAttribute[Any]) -> Select[*tuple[Any, ...]]:
        query = self._issues(JobRow.follows, JobRow.note, *columns)
        return query.join(JobRow, JobRow.issue_id == IssueRow.id)

    def _runner_wait(self, asked: Device, *, may_move: bool) -> tuple[Why, Device]:
        """Return why work for `asked` waits, and on which device. With `may_move`, a CPU may replace CUDA."""
        taker = self._device_for_cuda if may_move and asked == "cuda" else asked
        if taker in self._live_devices:
            return "turn", taker
        for device in (asked, taker):
            if device in self._refused_devices:
                return "runner-version", device
        return "no-runner", asked

    def _github_wait(self, row: Row[*tuple[Any, ...]]) -> Why | None:
        """Return why a comment is not posted yet, or None if a task is writing it or is about to."""
        if self._posting_stopped_by:
            return self._posting_stopped_by
        is_postponed = not row.unfinished and row.due_at is not None and row.due_at > now()
        if is_postponed and self._rate_limit_wait(row.installation_id):
            return "pace"
        if row.failures:
            return "github-errors"
        # If no limit applies, it was postponed only to see whether a failed attempt had posted after all.
        return "pace" if is_postponed and self._write_pace_wait(row.installation_id) else None

    @cached_property
    def _posting_stopped_by(self) -> Why | None:
        if is_paused(self._session):
            return "paused"
        return None if is_control_alive(self._session, self._settings) else "control-down"

    @cached_property
    def _live_devices(self) -> set[Device]:
        return {runner.device for runner in live_runners(self._session, self._settings)}

    @cached_property
    def _refused_devices(self) -> set[Device]:
        return {runner.device for runner in refused_runners(self._session)}

    @cached_property
    def _device_for_cuda(self) -> Device:
        return device_serving(self._session, "cuda", self._settings)

    @cached_property
    def _share(self) -> FairShare:
        return FairShare(self._session)


@dataclass(frozen=True)
class Overview:
    paused: bool
    is_control_alive: bool
    runners: Counter[Device]
    waits: list[Wait]  # of private repositories too

    @property
    def has_its_runners(self) -> bool:
        return bool(self.runners) and not any(wait.why in LACKS_A_RUNNER for wait in self.waits)

    @property
    def stuck_on(self) -> list[Why]:
        """Return the reasons for which some work will wait until a person acts."""
        reasons = {wait.why for wait in self.waits}
        return [why for why in NEEDS_ATTENTION if why in reasons]


def overview(session: Session, settings: StoreSettings) -> Overview:
    return Overview(
        paused=is_paused(session),
        is_control_alive=is_control_alive(session, settings),
        runners=Counter(runner.device for runner in live_runners(session, settings)),
        waits=waits_in(session, settings, WaitScope()),
    )


def count_states(
    session: Session, table: type[DeliveryRow | IssueRow | JobRow], *which: ColumnElement[bool]
) -> dict[str, int]:
    return dict(session.execute(select(table.state, func.count()).where(*which).group_by(table.state)).all())


def count_verdicts(session: Session, *which: ColumnElement[bool]) -> dict[str, int]:
    query = select(JobRow.status, func.count()).filter_by(state="done", follows=None).group_by(JobRow.status)
    return {str(status): count for status, count in session.execute(query.where(*which))}


def failures(session: Session) -> list[tuple[str, str]]:
    """Return a (subject, reason) pair for all that was given up or keeps failing, for the operator."""
    is_retrying = (DeliveryRow.state == "pending") & (DeliveryRow.failures > 0)
    deliveries = session.scalars(select(DeliveryRow).where((DeliveryRow.state == "failed") | is_retrying))
    is_misconfigured = RepositoryRow.config_mistake.is_not(None) & RepositoryRow.missing_since.is_(None)
    repositories = session.scalars(select(RepositoryRow).where(is_misconfigured))
    unanswered = session.scalars(select(PullRequestRow).where(PullRequestRow.note.is_not(None)))
    return [
        *((f"delivery {row.guid}, {row.state}", str(row.note)) for row in deliveries),
        *issue_failures(session, true()),
        *(
            (f"{row.name}, configuration", f"{row.config_mistake}; the bot is quiet there")
            for row in repositories
        ),
        *((f"{row.source}, its check", str(row.note)) for row in unanswered),
        *owed_removals(session),
        *sweep_problems(session),
        *runner_failures(session),
    ]


def issue_failures(session: Session, which: ColumnElement[bool]) -> list[tuple[str, str]]:
    """Return a (subject, reason) pair for each failed job or comment of these issues."""
    jobs = select(IssueRow, JobRow).join_from(JobRow, IssueRow).where(is_last_failure(), which)
    never_answered = (
        (IssueRow.state == "gone") & IssueRow.taken_up_at.is_not(None) & IssueRow.commented_at.is_(None)
    )
    refused = (IssueRow.state == "publishing") & (IssueRow.failures > 0)
    given_up = IssueRow.state.in_(["failed", "locked"])
    issues = select(IssueRow).where(given_up | never_answered | refused, which)
    return [
        *((f"{issue.source}, {job}", str(job.note)) for issue, job in session.execute(jobs).all()),
        *((f"{row.source}, {row.state}", str(row.note)) for row in session.scalars(issues)),
    ]


def shadow_verdicts(session: Session) -> list[tuple[str, str]]:
    """Return the newest verdicts that shadow mode kept private, each as (issue, first line of comment)."""
    newest = select(IssueRow).filter_by(state="shadow").order_by(IssueRow.id.desc()).limit(MOST_SHADOWS)
    verdicts = ((issue.source, verdict_of(session, issue.id)) for issue in session.scalars(newest).all())
    return [(source, verdict(shadow.report, shadow.findings)[0]) for source, shadow in verdicts if shadow]
