"""Finding what no webhook told us: missed deliveries, existing issues (backfill), and unreported edits."""

import logging
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from http import HTTPStatus

from sqlalchemy import func, select, update

from bot.github.api import GitHubError
from bot.github.app import GitHubApp, LoggedDelivery
from bot.github.events import EVENTS, EventIssue, Installation, IssueEvent, Repository, parse_event
from bot.reading.reader import read_issue
from bot.reading.report import Issue
from bot.store.columns import DAY_SECONDS, after, now
from bot.store.database import Database
from bot.store.deliveries import BACKFILL, Delivery, prepare_delivery, store_delivery, stored_guids
from bot.store.issues import find_issue
from bot.store.marks import CAUGHT_UP, read_mark, set_mark
from bot.store.orphans import schedule_rereads
from bot.store.repositories import is_served
from bot.store.tables import DeliveryRow, IssueRow, RepositoryRow
from bot.store.work import update_if
from bot.tasks.dispatch import CATCH_UP, INGEST, REREAD, TEND, Context, TaskCall
from bot.tasks.github_calls import NotYetError
from bot.tasks.intake.issue_event import erase_gone_issue, resync_issue
from bot.tasks.repository_sync import IssueGoneError, fetch_current_issue

log = logging.getLogger(__name__)

GITHUB_LOG_SECONDS = 3 * DAY_SECONDS
OVERLAP = timedelta(minutes=15)  # GitHub's log lags
MOST_AT_ONCE = 100  # other tasks wait meanwhile
ISSUES_AT_ONCE = 20  # two requests each, of the 5,000 an hour that GitHub allows
PENDING_BACKFILLS = (DeliveryRow.event == BACKFILL, DeliveryRow.state == "pending")


def catch_up(context: Context) -> None:
    """Fetch missed deliveries from GitHub's log. GitHub never resends one, but keeps it for three days."""
    with context.database() as session:
        since = (read_mark(session, CAUGHT_UP) or after(-GITHUB_LOG_SECONDS)) - OVERLAP
    try:
        listed = context.github.deliveries.since(since)
        with context.database() as session:
            stored = stored_guids(session, [sent.guid for sent in listed])
        missed = [sent for sent in listed if sent.event in EVENTS and sent.guid not in stored]
        for sent in missed[:MOST_AT_ONCE]:
            _fetch(context, sent)
    except GitHubError as error:
        log.warning("can't look for missed deliveries: %s", error)
        return
    left = missed[MOST_AT_ONCE:]
    if listed:
        with context.database.begin() as session:
            set_mark(session, CAUGHT_UP, (left[0] if left else listed[-1]).delivered_at)
    if left:
        context.send(TaskCall(CATCH_UP))


def _fetch(context: Context, sent: LoggedDelivery) -> None:
    payload = context.github.deliveries.payload(sent)
    if delivery_id := store_delivery(context.database, prepare_delivery(sent.guid, sent.event, payload)):
        log.info("delivery %s: it was missed, and is fetched from GitHub's log", sent.guid)
        context.send(TaskCall(INGEST, delivery_id))


@dataclass(frozen=True)
class Backfill:
    """Queues a repository's existing issues for triage, as deliveries that come due one by one."""

    database: Database
    github: GitHubApp

    def candidates(self, name: str, state: str, labels: Sequence[str]) -> Iterator[IssueEvent]:
        """Yield an `opened` event for each torch.compile issue that is neither triaged nor queued.

        Locked and muted issues, and those that a bot filed, are left out. It may raise GitHubError.
        """
        installation = Installation(id=self.github.installation_of(name))
        with self.database() as session:
            payloads = session.scalars(select(DeliveryRow.payload).where(*PENDING_BACKFILLS))
            waiting = {parse_event(IssueEvent, payload).source for payload in payloads}
        with self.github.repository(installation.id, name) as remote:
            repository = remote.describe()
            for issue in remote.issues(state, labels):
                event = IssueEvent(
                    action="opened", repository=repository, installation=installation, issue=issue
                )
                if event.source not in waiting and self._is_wanted(repository, issue):
                    waiting.add(event.source)  # a new issue shifts the pages
                    yield event

    def schedule(self, event: IssueEvent, per_hour: int) -> float:
        """Queue the issue behind all other backfilled issues, and return the seconds until it is due."""
        with self.database() as session:
            last = session.scalar(select(func.max(DeliveryRow.due_at)).where(*PENDING_BACKFILLS))
        wait = max(0, (last - now()).total_seconds() + 3600 / per_hour) if last else 0
        delivery = Delivery(f"{BACKFILL}-{uuid.uuid4()}", BACKFILL, event.model_dump_json().encode())
        store_delivery(self.database, delivery, wait)
        return wait

    def _is_wanted(self, repository: Repository, issue: EventIssue) -> bool:
        with self.database() as session:
            known = find_issue(session, repository.full_name, issue.number)
        if known and known.repository.github_id not in (None, repository.id):
            known = None  # it is of an earlier repository with this name
        if issue.locked or (known and (known.taken_up_at or known.muted)) or issue.is_by_bot:
            return False
        return read_issue(Issue(title=issue.title, body=issue.body or "")).is_compile


def reread(context: Context, issue_id: int | None = None) -> None:
    """Compare an issue with GitHub, to find missed edits. Without an id, send this task for the next issues.

    Each issue is a task of its own, so that webhook events can be handled in between.
    """
    if issue_id is None:
        _send_rereads(context)
        return
    with context.database() as session:
        issue = session.get(IssueRow, issue_id)
    if issue is None or issue.state == "gone":
        return
    try:
        resync_issue(context, issue, fetch_current_issue(context, issue))
    except IssueGoneError as gone:
        erase_gone_issue(context, issue, gone)
    except NotYetError:
        log.info("%s: it is read again at its next turn", issue.source)
        if issue.missing_since:  # its page is hidden until then, so put it first
            with context.database.begin() as session:
                update_if(session, IssueRow, issue_id, reread_at=None)
    except GitHubError as error:
        log.warning("%s: can't read it again: %s", issue.source, error)
        if error.status == HTTPStatus.NOT_FOUND:  # also the answer for one transferred out of our sight
            with context.database.begin() as session:
                update_if(session, IssueRow, issue_id, IssueRow.missing_since.is_(None), missing_since=now())


def _send_rereads(context: Context) -> None:
    query = (
        select(IssueRow.id)
        .join(RepositoryRow)
        .where(is_served(context.settings), RepositoryRow.missing_since.is_(None), IssueRow.state != "gone")
        .where(IssueRow.taken_up_at.is_not(None) | IssueRow.deferred)
    )
    with context.database() as session:
        urgent = session.scalars(query.where(IssueRow.reread_at.is_(None))).all()
        oldest = query.where(IssueRow.reread_at.is_not(None)).order_by(IssueRow.reread_at)
        ids = [*urgent, *session.scalars(oldest.limit(ISSUES_AT_ONCE))]
    for issue_id in ids:
        with context.database.begin() as session:
            session.execute(update(IssueRow).filter_by(id=issue_id).values(reread_at=now()))
        context.send(TaskCall(REREAD, issue_id))
    with context.database.begin() as session:
        orphan_ids = schedule_rereads(session, ISSUES_AT_ONCE)
    for orphan_id in orphan_ids:
        context.send(TaskCall(TEND, orphan_id))
