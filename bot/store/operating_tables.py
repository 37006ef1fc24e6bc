"""The tables of the operator's own affairs. A change here needs a migration in migrations/versions."""

from datetime import datetime

from sqlalchemy import BigInteger, ForeignKey, String, Text
from sqlalchemy.orm import Mapped, mapped_column

from bot.store.columns import TruncatedText, UtcDateTime
from bot.store.tables import Row
from workers.schema.triage import Device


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


class JournalRow(Row):
    """A file that some backup's restore will read, and that must so hear of each revoke and erase."""

    __tablename__ = "journals"

    path: Mapped[str] = mapped_column(Text, primary_key=True)
