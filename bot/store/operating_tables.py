"""The tables of the operator's own affairs. A change here needs a migration in migrations/versions."""

from datetime import datetime
from typing import Any, Literal

from sqlalchemy import BigInteger, ForeignKey, String, Text, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column, relationship

from bot.store.columns import StorableJSON, TruncatedText, UtcDateTime, now
from bot.store.tables import FRESH_IDS, ControlWork, RepositoryRow, Row
from workers.schema.triage import Device

# `held`: only a retraction is left to do, and it waits for the end of a pause.
OrphanState = Literal["idle", "owed", "held", "failed"]


class SignInRow(Row):
    """A browser that has given the operator's token, until it signs out."""

    __tablename__ = "sign_ins"

    digest: Mapped[str] = mapped_column(String(64), primary_key=True)  # of the key in its cookie
    ends_at: Mapped[datetime] = mapped_column(UtcDateTime)


class RefusedRunnerRow(Row):
    """A runner that gets no work, as its version is not the bot's."""

    __tablename__ = "refused_runners"

    token: Mapped[str] = mapped_column(String(100), primary_key=True)
    name: Mapped[str] = mapped_column(String(200), primary_key=True)
    version: Mapped[str | None] = mapped_column(TruncatedText)  # None if it is too old to name one
    device: Mapped[Device] = mapped_column(String(20), server_default="cpu")
    shown_until: Mapped[datetime] = mapped_column(UtcDateTime)


class SuspendedTokenRow(Row):
    """A restored token that may have been revoked since its backup. It is refused until it is confirmed."""

    __tablename__ = "suspended_tokens"

    name: Mapped[str] = mapped_column(ForeignKey("tokens.name", ondelete="CASCADE"), primary_key=True)


class ErasedIssueRow(Row):
    """An issue that the operator has erased, and whose events must not bring it back."""

    __tablename__ = "erased_issues"

    github_id: Mapped[int] = mapped_column(BigInteger, primary_key=True, autoincrement=False)


class OrphanRow(ControlWork):
    """An issue on which our comments have outlived its record, as it was erased or transferred.

    Its work is to withdraw what they quote once that is removed, and to carry out a retraction.
    """

    __tablename__ = "orphans"
    __table_args__ = (UniqueConstraint("repository_id", "number"), FRESH_IDS)

    repository_id: Mapped[int] = mapped_column(ForeignKey("repositories.id", ondelete="CASCADE"))
    repository: Mapped[RepositoryRow] = relationship(lazy="selectin")
    number: Mapped[int]
    github_id: Mapped[int | None] = mapped_column(BigInteger)
    quotes: Mapped[Any] = mapped_column(StorableJSON)  # a `Quotes`, which holds digests and no text
    state: Mapped[OrphanState] = mapped_column(String(20), default="idle")
    requests: Mapped[int] = mapped_column(default=0)  # one that comes mid-task calls for another
    reread_at: Mapped[datetime] = mapped_column(UtcDateTime, default=now)

    @property
    def source(self) -> str:
        return f"{self.repository.name}#{self.number}"


class ShadowHoldRow(Row):
    """An issue whose shadow verdict a restore has lost. The verdict that replaces it is private too."""

    __tablename__ = "shadow_holds"

    github_id: Mapped[int] = mapped_column(BigInteger, primary_key=True, autoincrement=False)
    until: Mapped[datetime] = mapped_column(UtcDateTime)  # a run that is asked for after this is public


class JournalRow(Row):
    """A file that some backup's restore will read, and that must so hear of each revoke and erase."""

    __tablename__ = "journals"

    path: Mapped[str] = mapped_column(Text, primary_key=True)
