"""Files a regression of watched tests. The new issue gets its verdict, and is swept, like any other."""

import logging

from sqlalchemy import update
from sqlalchemy.orm import Session

from bot.github.api import GitHubError
from bot.github.events import Installation, IssueEvent, RepositoryEvent
from bot.policy.text import read_thread
from bot.policy.watch import issue_text, key_of_issue
from bot.store.columns import after, now
from bot.store.issues import note_issue
from bot.store.jobs import add_job
from bot.store.marks import is_paused
from bot.store.queue import Priority
from bot.store.tables import ChangeRow, JobRow, RegressionRow, RepositoryRow
from bot.store.work import acquire, update_if_held
from bot.tasks.context import Context
from bot.tasks.dispatch import PUBLISH, TaskCall
from bot.tasks.github_calls import NotYetError, put_off, refresh_config, reserve_write, try_again, visit
from bot.tasks.repository_events import repository_of
from workers.schema.sweep import Regression

log = logging.getLogger(__name__)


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
