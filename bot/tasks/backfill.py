"""Taking up a repository's existing issues, each as a delivery that comes due in its turn."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sqlalchemy import func, select

from bot.github.app import GitHubApp
from bot.github.events import EventIssue, Installation, IssueEvent, Repository, parse_event
from bot.reading.reader import read_issue
from bot.reading.report import Issue
from bot.store.columns import now
from bot.store.database import Database
from bot.store.deliveries import BACKFILL, Delivery, store_delivery
from bot.store.issues import find_issue
from bot.store.tables import DeliveryRow

PENDING = (DeliveryRow.event == BACKFILL, DeliveryRow.state == "pending")


@dataclass(frozen=True)
class Backfill:
    database: Database
    github: GitHubApp

    def candidates(self, name: str, state: str, labels: Sequence[str]) -> Iterator[IssueEvent]:
        """The issues about torch.compile that are neither taken up nor waiting. Raises GitHubError."""
        installation = Installation(id=self.github.installation_of(name))
        with self.database() as session:
            payloads = session.scalars(select(DeliveryRow.payload).where(*PENDING))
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
        """After all that wait already, from any repository. Gives the seconds until its turn."""
        with self.database() as session:
            last = session.scalar(select(func.max(DeliveryRow.due_at)).where(*PENDING))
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
