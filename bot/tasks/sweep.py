"""The tasks that begin and end a sweep, and that file an issue for each regression of watched tests.

Results are posted only when the sweep ends, because only then are the broken versions known.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from bot.github.api import GitHubError
from bot.github.events import Installation, IssueEvent, Repository, RepositoryEvent
from bot.policy.sweeps import faults_among, issue_text, key_of_issue
from bot.policy.text import read_thread
from bot.repository_config import PATH
from bot.store.columns import now
from bot.store.issues import get_or_add_issue
from bot.store.jobs import add_job
from bot.store.leases import Priority
from bot.store.marks import is_paused
from bot.store.repositories import known_repository
from bot.store.sweeps.results import notify_operator, take_result
from bot.store.sweeps.rounds import RoundLeases
from bot.store.sweeps.schedule import (
    begin_sweep,
    create_checks,
    drop_unfinished_checks,
    is_nightly_due,
    is_over,
    running_sweep,
)
from bot.store.tables import ChangeRow, CheckRow, IssueRow, JobRow, RegressionRow, RepositoryRow, SweepRow
from bot.store.work import due_ids, update_if, update_if_held
from bot.tasks.dispatch import FILE, PUBLISH, Context, TaskCall, wake
from bot.tasks.github_calls import (
    NotYetError,
    acquire_unless_paused,
    open_remote,
    postpone,
    prepare_write,
    refresh_config,
    schedule_retry,
    within_rate_limit,
)
from bot.tasks.repository_sync import repository_of
from workers.schema.sweep import CheckResult, Regression

log = logging.getLogger(__name__)


def sweep(context: Context) -> None:
    """Begin the nightly sweep if it is due, and end the running sweep if it is over."""
    with context.database() as session:
        is_due = not running_sweep(session) and is_nightly_due(session, context.settings.sweep_hour)
    if is_due:
        begin(context, nightly=True)
    advance(context)


def begin(context: Context, *, nightly: bool) -> SweepRow | None:
    """Begin a sweep and wake a runner. Return None if one is running, or if a `nightly` one is not due."""
    read_watch_lists(context)
    create_checks(context.database, context.matrix, context.settings)
    with context.database.begin() as session:
        begun = begin_sweep(session, context.matrix, context.settings, nightly=nightly)
    if begun:
        log.info("sweep %d: begun, with %d repros", begun.id, begun.repros)
        context.send(wake(context.matrix.device))
    return begun


def advance(context: Context) -> None:
    """Fail the running sweep's expired leases. If it is over, store its results, end it and post them."""
    database = context.database
    with database.begin() as session:
        running = running_sweep(session)
        if running is None:
            return
        RoundLeases(session, context.settings).expire()
        if not (running.finished_at or is_over(session, running, context.settings)):
            return
        # Lock the sweep's row first, or a slow task could drop the next sweep's checks.
        if not update_if(session, SweepRow, running.id, SweepRow.running.is_not(None), running=True):
            return
        drop_unfinished_checks(session)
        # Issues go first, so that a known bug that has come back is not filed as a new regression.
        done = select(CheckRow.id).filter_by(state="done").order_by(CheckRow.issue_id.is_(None), CheckRow.id)
        check_ids = session.scalars(done).all()
    if not running.finished_at:
        _record_versions(context, running)
    _take_results(context, running, check_ids)


def send_due_writes(context: Context) -> None:
    with context.database() as session:
        if is_paused(session):
            return
        calls = [TaskCall(FILE, row_id) for row_id in due_ids(session, RegressionRow)]
        calls += [TaskCall(PUBLISH, row_id) for row_id in due_ids(session, IssueRow)]
    for call in calls:
        context.send(call)


def _record_versions(context: Context, running: SweepRow) -> None:
    parts = select(CheckRow.probe, CheckRow.result["sightings"], CheckRow.result["faults"])
    with context.database() as session:
        done = [
            (probe, CheckResult(sightings=seen, faults=faults))
            for probe, seen, faults in session.execute(parts.filter_by(state="done"))
        ]
    results = [result for _, result in done]
    probes = [result for probe, result in done if probe]
    tried = {(seen.package, seen.version) for result in results for seen in result.sightings}
    tried |= {(fault.package, fault.version) for result in results for fault in result.faults}
    values = {"finished_at": now(), "versions": [" ".join(pair) for pair in sorted(tried)]}
    with context.database.begin() as session:
        if update_if(session, SweepRow, running.id, SweepRow.finished_at.is_(None), **values):
            for fault, summary in faults_among(results, probes).items():
                notify_operator(session, ChangeRow(sweep_id=running.id, summary=summary, **dict(fault)))


def _take_results(context: Context, running: SweepRow, check_ids: Sequence[int]) -> None:
    is_running = SweepRow.running.is_not(None)
    # A transaction for each, so that no webhook waits long for the lock.
    for check_id in check_ids:
        with context.database.begin() as session:
            if update_if(session, SweepRow, running.id, is_running, running=True):
                take_result(session, check_id, running.id, context.settings)
    with context.database.begin() as session:
        if ended := update_if(session, SweepRow, running.id, is_running, running=None):
            unsent = update(RegressionRow).filter_by(state="pending", due_at=None)
            session.execute(unsent.values(due_at=now()))
            log.info(
                "sweep %d: %d of %d checked, in %d trials",
                ended.id,
                ended.checked,
                ended.repros,
                ended.trials,
            )
    send_due_writes(context)


def read_watch_lists(context: Context) -> None:
    """Store the config of each repository with a `watch` list. No event tells the App that it changed."""
    with _keep_old_lists_on_error("the App's installations"):
        for installation_id in context.github.installations():
            with _keep_old_lists_on_error(f"installation {installation_id}"):
                _read_installation(context, installation_id)


def _read_installation(context: Context, installation_id: int) -> None:
    with within_rate_limit(context, installation_id):
        repositories = context.github.repositories(installation_id)
    for shown in repositories:
        if context.settings.serves(shown.full_name):
            with _keep_old_lists_on_error(shown.full_name):
                _read_repository(context, installation_id, shown)


def _read_repository(context: Context, installation_id: int, shown: Repository) -> None:
    with context.database() as session:
        known = known_repository(session, shown)
    # Don't store a repository whose config file doesn't mention `watch`.
    if not (known and (known.config or {}).get("watch")):
        with (
            within_rate_limit(context, installation_id),
            context.github.repository(installation_id, shown.full_name) as remote,
        ):
            if b"watch" not in (remote.read_file(PATH) or b""):
                return
    event = RepositoryEvent(action="watched", repository=shown, installation=Installation(id=installation_id))
    row = repository_of(context, event)
    with open_remote(context, row) as remote:
        refresh_config(context, row, remote)


@contextmanager
def _keep_old_lists_on_error(what: str) -> Iterator[None]:
    try:
        yield
    except GitHubError as error:
        log.warning("%s: the `watch` lists stay as they were last read: %s", what, error)
    except NotYetError:
        log.warning("%s: the `watch` lists stay as they were last read, as GitHub's rate limit holds", what)


class NotFiledError(Exception):
    """A regression's issue can't be filed. The message says why."""


def file_regression(context: Context, regression_id: int) -> None:
    """File a GitHub issue for a regression. It then gets a verdict comment and is swept like any other."""
    row = acquire_unless_paused(context, RegressionRow, regression_id)
    if row is None:
        return
    found = Regression.model_validate(row.regression)
    try:
        repository, event = _file(context, row, found)
    except NotYetError as wait:
        postpone(context, row, wait.seconds)
        return
    except (GitHubError, NotFiledError) as error:
        if isinstance(error, GitHubError) and schedule_retry(context, row, f"regression {row.id}", error):
            return
        log.error("regression %d: not filed in %s: %s", row.id, row.repository, error)
        with context.database.begin() as session:
            update_if_held(session, row, state="failed", due_at=None, note=str(error))
        return
    with context.database.begin() as session:
        if not update_if_held(session, row, state="filed", due_at=None, note=None):
            return
        issue_id = _record_filed_issue(session, repository, event, found)
        session.execute(update(ChangeRow).filter_by(id=row.change_id).values(issue_id=issue_id))
    log.info("regression %d: filed as %s", row.id, event.source)
    context.send(TaskCall(PUBLISH, issue_id))


def _file(context: Context, row: RegressionRow, found: Regression) -> tuple[RepositoryRow, IssueEvent]:
    if row.unfinished > context.settings.max_attempts:
        raise NotFiledError("each attempt to file it broke")
    tracker = _look_up(context, row.repository)
    repository = repository_of(context, tracker)
    if row.repository_id not in (None, repository.id):
        raise NotFiledError("another repository has this name by now")
    with open_remote(context, repository) as remote:
        config = refresh_config(context, repository, remote)
        if repository.config_mistake:
            raise NotFiledError("the repository's configuration has a mistake")
        if config.shadow:
            raise NotFiledError("the repository is in shadow mode")
        # It may exist already: an attempt may have succeeded despite an error, or a restore lost it.
        issue = remote.our_issue(key_of_issue(found))
        if issue is None:
            prepare_write(context, row, repository.installation_id)
            issue = remote.file_issue(*issue_text(found))
    return repository, IssueEvent(**dict(tracker), issue=issue)


def _look_up(context: Context, name: str) -> RepositoryEvent:
    installation = Installation(id=context.github.installation_of(name))
    with context.github.repository(installation.id, name) as remote:
        return RepositoryEvent(action="opened", repository=remote.describe(), installation=installation)


def _record_filed_issue(
    session: Session, repository: RepositoryRow, event: IssueEvent, found: Regression
) -> int:
    issue, job = get_or_add_issue(session, repository, event), found.job
    issue.watched, issue.taken_up_at = True, now()
    # Read the report from the issue's text, because later edits are compared with it.
    report = read_thread((issue.title, issue.body), issue.author, issue.opened_at, [])
    row = JobRow(
        issue_id=issue.id,
        requester=issue.author or "",
        priority=Priority.BACKFILL,
        report=report.model_dump(mode="json"),
        job=job.model_dump(mode="json"),
    )
    add_job(session, row, found.findings)
    return issue.id
