"""Column types that behave alike on SQLite and PostgreSQL, and helpers for the current time in UTC."""

from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import JSON, Dialect, Text
from sqlalchemy.types import DateTime, TypeDecorator

from bot.masking import storable, storable_json

NOTE_CHARACTERS = 2000
DAY_SECONDS = 86_400


def now() -> datetime:
    return datetime.now(UTC)


def after(seconds: float) -> datetime:
    return now() + timedelta(seconds=seconds)


class UtcDateTime(TypeDecorator[datetime]):
    """A time in UTC. SQLite keeps no zone, and PostgreSQL answers in its own."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=value.tzinfo or UTC).astimezone(UTC)


class StorableText(TypeDecorator[str]):
    """A column for untrusted text. Credentials are masked, and unstorable characters replaced."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and storable(value)


class TruncatedText(TypeDecorator[str]):
    """A StorableText column that also cuts a long value, for notes and error messages."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and storable(value)[:NOTE_CHARACTERS]


class StorableJSON(TypeDecorator[Any]):
    """A column for untrusted JSON, cleaned like StorableText. A NUL would break PostgreSQL's JSON queries."""

    impl = JSON
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> Any:
        return storable_json(value)
