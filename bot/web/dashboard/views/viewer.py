"""Limits database queries to the issues that the current visitor may see."""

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
def _hidden(*, is_operator: bool) -> tuple[ColumnElement[bool], Select[int]]:
    """Return the condition for hidden issues, and a query for their ids.

    The result is cached, because building it takes longer than SQLite needs to run it.
    """
    hidden = IssueRow.state == "gone" if is_operator else is_withheld() | awaits_an_edit()
    return hidden, select(IssueRow.id).where(hidden).correlate(None)


class Viewer:
    """A visitor to the dashboard. Every view filters its queries with this object's SQL conditions."""

    def __init__(
        self, session: Session, settings: ServerSettings, *, is_operator: bool, listening_since: datetime
    ) -> None:
        self.session = session
        self.settings = settings
        self.is_operator = is_operator
        known = select(RepositoryRow.id, RepositoryRow.name).order_by(RepositoryRow.key)
        if not is_operator:  # events may have been missed before this process started
            known = known.where(is_public(settings), RepositoryRow.confirmed_at >= listening_since)
        self.repositories: dict[int, str] = dict(session.execute(known).all())
        self._hidden, self._hidden_ids = _hidden(is_operator=is_operator)

    def visibility_of(self, issue: IssueRow) -> Literal["shown", "edit-unread", "hidden"]:
        """Return whether the issue is shown, hidden only until the bot has read an edit, or hidden."""
        # Use one statement, because the edit could be read between two.
        query = select(self.issues, self._sees_repository(IssueRow.repository_id) & ~is_withheld())
        row = self.session.execute(query.where(IssueRow.id == issue.id)).first()
        is_shown, is_public_once_read = row or (False, False)
        if is_shown:
            return "shown"
        return "edit-unread" if is_public_once_read else "hidden"

    @property
    def scope(self) -> WaitScope:
        return WaitScope(self.issues, self._sees_repository(PullRequestRow.repository_id))

    @property
    def issues(self) -> ColumnElement[bool]:
        return self._sees_repository(IssueRow.repository_id) & ~self._hidden

    @property
    def summaries(self) -> ColumnElement[bool]:
        return self.shows(SummaryRow.repository_id, SummaryRow.issue_id)

    def shows(
        self, repository: QueryableAttribute[int], issue: QueryableAttribute[int]
    ) -> ColumnElement[bool]:
        """Return the condition that the viewer may see a row, given its repository and issue columns."""
        return self._sees_repository(repository) & issue.not_in(self._hidden_ids)

    def _sees_repository(self, repository: QueryableAttribute[int]) -> ColumnElement[bool]:
        # Without IS TRUE, SQLite takes this filter for selective and reads every issue by its repository.
        return repository.in_(self.repositories).is_(True)
