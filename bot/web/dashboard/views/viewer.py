"""Who is looking, and so which issues there are. Every view reads through it."""

from datetime import datetime
from functools import cache
from typing import Literal

from sqlalchemy import ColumnElement, Select, select
from sqlalchemy.orm import QueryableAttribute, Session

from bot.settings import ServerSettings
from bot.store.deliveries import awaits_an_edit
from bot.store.issues import is_withheld
from bot.store.overview import WaitScope
from bot.store.repositories import is_public
from bot.store.tables import IssueRow, PullRequestRow, RepositoryRow, SummaryRow


@cache
def _unseen(*, is_operator: bool) -> tuple[ColumnElement[bool], Select[int]]:
    """Built once, as that takes longer than SQLite does to run it."""
    unseen = IssueRow.state == "gone" if is_operator else is_withheld() | awaits_an_edit()
    return unseen, select(IssueRow.id).where(unseen).correlate(None)


class Viewer:
    def __init__(
        self, session: Session, settings: ServerSettings, *, is_operator: bool, listening_since: datetime
    ) -> None:
        self.session = session
        self.settings = settings
        self.is_operator = is_operator
        known = select(RepositoryRow.id, RepositoryRow.name).order_by(RepositoryRow.key)
        if not is_operator:  # before we listened, an event may have been missed
            known = known.where(is_public(settings), RepositoryRow.confirmed_at >= listening_since)
        self.repositories: dict[int, str] = dict(session.execute(known).all())
        self._unseen, self._unseen_ids = _unseen(is_operator=is_operator)

    def visibility_of(self, issue: IssueRow) -> Literal["shown", "edit-unread", "hidden"]:
        # One statement, as the edit may be read between two.
        query = select(self.issues, self._has(IssueRow.repository_id) & ~is_withheld())
        row = self.session.execute(query.where(IssueRow.id == issue.id)).first()
        is_shown, is_public_once_read = row or (False, False)
        if is_shown:
            return "shown"
        return "edit-unread" if is_public_once_read else "hidden"

    @property
    def scope(self) -> WaitScope:
        return WaitScope(self.issues, self._has(PullRequestRow.repository_id))

    @property
    def issues(self) -> ColumnElement[bool]:
        return self._has(IssueRow.repository_id) & ~self._unseen

    @property
    def summaries(self) -> ColumnElement[bool]:
        return self.shows(SummaryRow.repository_id, SummaryRow.issue_id)

    def shows(
        self, repository: QueryableAttribute[int], issue: QueryableAttribute[int]
    ) -> ColumnElement[bool]:
        return self._has(repository) & issue.not_in(self._unseen_ids)

    def _has(self, repository: QueryableAttribute[int]) -> ColumnElement[bool]:
        # IS TRUE, or SQLite takes this for a narrow search, and goes through every issue by its repository.
        return repository.in_(self.repositories).is_(True)
