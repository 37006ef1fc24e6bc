"""The tables of `/triage check`. A change here needs a migration in migrations/versions."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    ForeignKey,
    String,
    UniqueConstraint,
    delete,
    func,
    select,
    update,
)
from sqlalchemy.orm import Mapped, Session, mapped_column, relationship

from bot.store.columns import StorableText, now
from bot.store.tables import (
    FRESH_IDS,
    CheckState,
    ControlWork,
    JobRow,
    Numbered,
    OptionalJSON,
    RepositoryRow,
    Work,
)
from workers.schema.triage import Device


class PullRequestRow(ControlWork):
    """A pull request that a maintainer wants checked. Its work is to bring our comment up to date."""

    __tablename__ = "pull_requests"
    __table_args__ = (UniqueConstraint("repository_id", "number"), FRESH_IDS)

    repository_id: Mapped[int] = mapped_column(ForeignKey("repositories.id", ondelete="CASCADE"))
    repository: Mapped[RepositoryRow] = relationship(lazy="selectin")
    number: Mapped[int]
    asked_in: Mapped[int] = mapped_column(BigInteger)  # the comment with the last command; 0 before the first
    is_cancelled: Mapped[bool] = mapped_column(default=False)
    requests: Mapped[int] = mapped_column(default=0)  # to publish; one that comes mid-task calls for another
    comment_id: Mapped[int | None] = mapped_column(BigInteger)

    @property
    def source(self) -> str:
        return f"{self.repository.name}#{self.number}"


class PullNoticeRow(Numbered):
    """A reaction or a reply that a pull request is owed. It never quotes the comment that it answers."""

    __tablename__ = "pull_notices"
    __table_args__ = (UniqueConstraint("pull_request_id", "key"),)

    pull_request_id: Mapped[int] = mapped_column(ForeignKey("pull_requests.id", ondelete="CASCADE"))
    key: Mapped[str] = mapped_column(String(200))  # in a reply's marker
    addressee: Mapped[str | None] = mapped_column(String(100), index=True)
    reacts_to: Mapped[int | None] = mapped_column(BigInteger)  # a comment's id; None for a reply
    content: Mapped[str] = mapped_column(StorableText)
    owed: Mapped[bool] = mapped_column(default=True)


class PullCheckRow(Work):
    """One stored script on one pull request's base and head."""

    __tablename__ = "pull_checks"
    __table_args__ = (FRESH_IDS,)

    pull_request_id: Mapped[int] = mapped_column(
        ForeignKey("pull_requests.id", ondelete="CASCADE"), index=True
    )
    job_id: Mapped[int] = mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"), index=True)
    device: Mapped[Device] = mapped_column(String(20))
    state: Mapped[CheckState] = mapped_column(String(20), default="queued", index=True)
    claim_key: Mapped[str | None] = mapped_column(String(100))
    token: Mapped[str | None] = mapped_column(String(100))
    answer: Mapped[Any | None] = mapped_column(OptionalJSON)  # which holds nothing of the script

    def __str__(self) -> str:
        return f"pull request check {self.id}"


def request_comments(session: Session, which: ColumnElement[bool]) -> None:
    """A task under way keeps its lease, and a wait for GitHub its end."""
    values = {"requests": PullRequestRow.requests + 1, "due_at": func.coalesce(PullRequestRow.due_at, now())}
    session.execute(update(PullRequestRow).where(which).values(values))


def drop_pull_checks(session: Session, jobs: ColumnElement[bool]) -> None:
    """Before those jobs or their scripts go. A comment may name their issues, or wait for their answers."""
    theirs = delete(PullCheckRow).where(PullCheckRow.job_id.in_(select(JobRow.id).where(jobs)))
    if ids := set(session.scalars(theirs.returning(PullCheckRow.pull_request_id))):
        request_comments(session, PullRequestRow.id.in_(ids))
