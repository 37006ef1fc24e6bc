"""Who is looking, and so which issues there are. Every view reads through it."""

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import QueryableAttribute, Session

from bot.settings import ServerSettings
from bot.store.tables import IssueRow, RepositoryRow, SummaryRow


class Audience:
    def __init__(self, session: Session, settings: ServerSettings, *, is_operator: bool) -> None:
        self.session = session
        self.settings = settings
        self.is_operator = is_operator
        known = select(RepositoryRow.id, RepositoryRow.name, RepositoryRow.private)
        # Of an owner who is no longer served, we would not hear that a repository has turned private.
        self.repositories = {
            row.id: row.name
            for row in session.execute(known.order_by(RepositoryRow.key))
            if is_operator or (not row.private and settings.serves(row.name))
        }

    def sees(self, issue: IssueRow) -> bool:
        return issue.repository_id in self.repositories and issue.state != "gone"

    @property
    def issues(self) -> ColumnElement[bool]:
        """A deleted issue is gone, and so is a transferred one, perhaps to a private repository."""
        return self._has(IssueRow.repository_id) & (IssueRow.state != "gone")

    @property
    def summaries(self) -> ColumnElement[bool]:
        gone = select(IssueRow.id).filter_by(state="gone").correlate(None)
        return self._has(SummaryRow.repository_id) & SummaryRow.issue_id.not_in(gone)

    def _has(self, repository: QueryableAttribute[int]) -> ColumnElement[bool]:
        # IS TRUE, or SQLite takes this for a narrow search, and goes through every issue by its repository.
        return repository.in_(self.repositories).is_(True)
