"""Beginning a sweep, and ending it. Nobody is told anything until broken versions are known, at the end.

Finds the repositories that watch tests. The App hears of no push, so each sweep reads their files anew.

Files a regression of watched tests. The new issue gets its verdict, and is swept, like any other.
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
from bot.store.columns import after, now
from bot.store.issues import note_issue
from bot.store.jobs import add_job
from bot.store.leases import Priority
from bot.store.marks import is_paused
from bot.store.repositories import known_repository
from bot.store.sweeps.results import notify, take_result
from bot.store.sweeps.rounds import RoundLeases
from bot.store.sweeps.schedule import (
    begin_sweep,
    drop_unfinished_checks,
    enrol,
    is_night_missing,
    is_over,
    running_sweep,
)
from bot.store.tables import ChangeRow, CheckRow, IssueRow, JobRow, RegressionRow, RepositoryRow, SweepRow
from bot.store.work import acquire, due_ids, update_if, update_if_held
from bot.tasks.dispatch import FILE, PUBLISH, Context, TaskCall, wake
from bot.tasks.github_calls import (
    NotYetError,
    put_off,
    refresh_config,
    reserve_write,
    try_again,
    visit,
    within_limits,
)
from bot.tasks.repository_sync import repository_of
from workers.schema.sweep import CheckResult, Regression

log = logging.getLogger(__name__)


def read_watch_lists(context: Context) -> None:
    with _or_as_last_read("the App's installations"):
        for installation_id in context.github.installations():
            with _or_as_last_read(f"installation {installation_id}"):
                _read_installation(context, installation_id)


def _read_installation(context: Context, installation_id: int) -> None:
    with within_limits(context, installation_id):
        repositories = context.github.repositories(installation_id)
    for shown in repositories:
        if context.settings.serves(shown.full_name):
            with _or_as_last_read(shown.full_name):
                _read_repository(context, installation_id, shown)


def _read_repository(context: Context, installation_id: int, shown: Repository) -> None:
    with context.database() as session:
        known = known_repository(session, shown)
    # A repository that has no business with the bot gets no row.
    if not (known and (known.config or {}).get("watch")):
        with (
            within_limits(context, installation_id),
            context.github.repository(installation_id, shown.full_name) as remote,
        ):
            if b"watch" not in (remote.read_file(PATH) or b""):
                return
    event = RepositoryEvent(action="watched", repository=shown, installation=Installation(id=installation_id))
    row = repository_of(context, event)
    with visit(context, row) as remote:
        refresh_config(context, row, remote)


@contextmanager
def _or_as_last_read(what: str) -> Iterator[None]:
    try:
        yield
    except GitHubError as error:
        log.warning("%s: the `watch` lists stay as they were last read: %s", what, error)
    except NotYetError:
        log.warning("%s: the `watch` lists stay as they were last read, as GitHub's rate limit holds", what)


def sweep(context: Context) -> None:
    """The task: whatever step is owed."""
    with context.database() as session:
        is_due = not running_sweep(session) and is_night_missing(session, context.settings.sweep_hour)
    if is_due:
        begin(context, nightly=True)
    advance(context)


def begin(context: Context, *, nightly: bool) -> SweepRow | None:
    """None if another has just begun."""
    read_watch_lists(context)
    enrol(context.database, context.matrix, context.settings)
    with context.database.begin() as session:
        begun = begin_sweep(session, context.matrix, context.settings, nightly=nightly)
    if begun:
        log.info("sweep %d: begun, with %d repros", begun.id, begun.repros)
        context.send(wake(context.matrix.device))
    return begun


def advance(context: Context) -> None:
    database = context.database
    with database.begin() as session:
        running = running_sweep(session)
        if running is None:
            return
        RoundLeases(session, context.settings).expire()
        if not (running.finished_at or is_over(session, running, context.settings)):
            return
        # Under the sweep's lock, or a slow task could drop the next sweep's checks.
        if not update_if(session, SweepRow, running.id, SweepRow.running.is_not(None), running=True):
            return
        drop_unfinished_checks(session)
        # The issues go first, so that a bug that one of them has back is not filed again.
        done = select(CheckRow.id).filter_by(state="done").order_by(CheckRow.issue_id.is_(None), CheckRow.id)
        check_ids = session.scalars(done).all()
    if not running.finished_at:
        _judge_versions(context, running)
    _take_results(context, running, check_ids)


def send_owed_writes(context: Context) -> None:
    with context.database() as session:
        owed = (
            {}
            if is_paused(session)
            else {FILE: due_ids(session, RegressionRow), PUBLISH: due_ids(session, IssueRow)}
        )
    for task, row_ids in owed.items():
        for row_id in row_ids:
            context.send(TaskCall(task, row_id))


def _judge_versions(context: Context, running: SweepRow) -> None:
    parts = select(CheckRow.probe, CheckRow.result["sightings"], CheckRow.result["faults"])
    with context.database() as session:
        done = [
            (probe, CheckResult(sightings=sightings, faults=faults))
            for probe, sightings, faults in session.execute(parts.filter_by(state="done"))
        ]
    results, probes = [result for _, result in done], [result for probe, result in done if probe]
    tried = {(sighting.package, sighting.version) for result in results for sighting in result.sightings} | {
        (fault.package, fault.version) for result in results for fault in result.faults
    }
    values = {"finished_at": now(), "versions": [" ".join(pair) for pair in sorted(tried)]}
    with context.database.begin() as session:
        if update_if(session, SweepRow, running.id, SweepRow.finished_at.is_(None), **values):
            for fault, summary in faults_among(results, probes).items():
                notify(session, ChangeRow(sweep_id=running.id, summary=summary, **dict(fault)))


def _take_results(context: Context, running: SweepRow, check_ids: Sequence[int]) -> None:
    is_ours = SweepRow.running.is_not(None)
    # A transaction for each, so that no webhook waits long for the lock.
    for check_id in check_ids:
        with context.database.begin() as session:
            if update_if(session, SweepRow, running.id, is_ours, running=True):
                take_result(session, check_id, running.id, context.settings)
    with context.database.begin() as session:
        if ended := update_if(session, SweepRow, running.id, is_ours, running=None):
            unsent = update(RegressionRow).filter_by(state="pending", due_at=None)
            session.execute(unsent.values(due_at=now()))
            log.info(
                "sweep %d: %d of %d checked, in %d trials",
                ended.id,
                ended.checked,
                ended.repros,
                ended.trials,
            )
    send_owed_writes(context)


class NotFiledError(Exception):
    """Says why not."""


def file_regression(context: Context, regression_id: int) -> None:
    with context.database.begin() as session:
        row = (
            None
            if is_paused(session)
            else acquire(session, RegressionRow, regression_id, context.settings.task_lease_seconds)
        )
    if row is None:
        return
    found = Regression.model_validate(row.regression)
    try:
        repository, event = _file(context, row, found)
    except NotYetError as wait:
        put_off(context, row, wait.seconds)
        return
    except (GitHubError, NotFiledError) as error:
        if not (isinstance(error, GitHubError) and try_again(context, row, f"regression {row.id}", error)):
            log.error("regression %d: not filed in %s: %s", row.id, row.repository, error)
            with context.database.begin() as session:
                update_if_held(session, row, state="failed", due_at=None, note=str(error))
        return
    with context.database.begin() as session:
        if not update_if_held(session, row, state="filed", due_at=None, note=None):
            return
        issue_id = _adopt(session, repository, event, found)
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
    with visit(context, repository) as remote:
        config = refresh_config(context, repository, remote)
        if repository.config_mistake:
            raise NotFiledError("the repository's configuration has a mistake")
        if config.shadow:
            raise NotFiledError("the repository is in shadow mode")
        # GitHub may have taken an earlier attempt's, whatever it answered, or one from after a backup.
        issue = remote.our_issue(key_of_issue(found))
        if issue is None:
            _before_write(context, row, repository.installation_id)
            issue = remote.file_issue(*issue_text(found))
    return repository, IssueEvent(**dict(tracker), issue=issue)


def _look_up(context: Context, name: str) -> RepositoryEvent:
    installation = Installation(id=context.github.installation_of(name))
    with context.github.repository(installation.id, name) as remote:
        return RepositoryEvent(action="opened", repository=remote.describe(), installation=installation)


def _before_write(context: Context, row: RegressionRow, installation_id: int) -> None:
    with context.database.begin() as session:
        if not update_if_held(session, row, due_at=after(context.settings.task_lease_seconds)):
            raise NotYetError(0)  # it is another task's now, and putting it off changes nothing
        reserve_write(session, installation_id, context.settings)


def _adopt(session: Session, repository: RepositoryRow, event: IssueEvent, found: Regression) -> int:
    issue, job = note_issue(session, repository, event), found.job
    issue.watched, issue.taken_up_at = True, now()
    # It is read from the text, as later edits of the issue are compared with it.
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
