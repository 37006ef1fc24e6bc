"""The tables. A change here needs a migration in migrations/versions."""

from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from sqlalchemy import JSON, BigInteger, Dialect, ForeignKey, MetaData, String, Text, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
from sqlalchemy.types import DateTime, TypeDecorator

DeliveryState = Literal["pending", "taken-up", "ignored", "failed"]
IssueState = Literal["investigating", "publishing", "published", "failed"]
JobState = Literal["queued", "running", "done", "failed"]

NOTE_CHARACTERS = 2000


def now() -> datetime:
    return datetime.now(UTC)


def after(seconds: float) -> datetime:
    return now() + timedelta(seconds=seconds)


class Moment(TypeDecorator[datetime]):
    """A time in UTC, which SQLite would give back without its zone."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=value.tzinfo or UTC)


class Note(TypeDecorator[str]):
    """Words for the operator, which may quote anyone. PostgreSQL refuses NUL; both refuse surrogates."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value[:NOTE_CHARACTERS].replace("\0", "?").encode(errors="replace").decode()


class Row(DeclarativeBase):
    # SQLite can alter a constraint only by its name.
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        }
    )


class Work(Row):
    """A row that asks for something to be done."""

    __abstract__ = True

    id: Mapped[int] = mapped_column(primary_key=True)
    created_at: Mapped[datetime] = mapped_column(Moment, default=now)
    # When `recover` should step in: the end of a lease or of a wait. None when nothing is owed.
    due_at: Mapped[datetime | None] = mapped_column(Moment, index=True)
    # Rises each time the work is taken, so that a late writer finds its number gone.
    attempt: Mapped[int] = mapped_column(default=0)
    note: Mapped[str | None] = mapped_column(Note)  # why it was ignored, put off or given up


class DeliveryRow(Work):
    __tablename__ = "deliveries"

    guid: Mapped[str] = mapped_column(String(100), unique=True)
    event: Mapped[str] = mapped_column(String(100))
    payload: Mapped[bytes]
    state: Mapped[DeliveryState] = mapped_column(String(20), default="pending")


class IssueRow(Work):
    """An issue that we took up. Its work is to get the verdict onto GitHub."""

    __tablename__ = "issues"
    __table_args__ = (UniqueConstraint("repository", "number"),)

    repository: Mapped[str] = mapped_column(String(200))
    number: Mapped[int]
    installation_id: Mapped[int] = mapped_column(BigInteger)
    comment_id: Mapped[int | None] = mapped_column(BigInteger)
    state: Mapped[IssueState] = mapped_column(String(20), default="investigating")

    @property
    def source(self) -> str:
        return f"{self.repository}#{self.number}"


class JobRow(Work):
    __tablename__ = "jobs"

    issue_id: Mapped[int] = mapped_column(ForeignKey("issues.id"), index=True)
    delivery_id: Mapped[int | None] = mapped_column(ForeignKey("deliveries.id"))
    report: Mapped[Any] = mapped_column(JSON)
    job: Mapped[Any | None] = mapped_column(JSON)  # None when there was nothing to run
    findings: Mapped[Any | None] = mapped_column(JSON)
    state: Mapped[JobState] = mapped_column(String(20), default="queued")
    failures: Mapped[int] = mapped_column(default=0)  # attempts, less those that were handed back
    held_until: Mapped[datetime] = mapped_column(Moment, default=now)  # no claim before this
    runner: Mapped[str | None] = mapped_column(Note)
    step: Mapped[str | None] = mapped_column(Note)
    finished_at: Mapped[datetime | None] = mapped_column(Moment)


class TrialRow(Row):
    __tablename__ = "trials"

    job_id: Mapped[int] = mapped_column(ForeignKey("jobs.id"), primary_key=True)
    attempt: Mapped[int] = mapped_column(primary_key=True)
    position: Mapped[int] = mapped_column(primary_key=True)
    trial: Mapped[Any] = mapped_column(JSON)
