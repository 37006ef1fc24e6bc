"""Who is signed in to the dashboard. A cookie holds only a key, so signing out ends its copies too."""

import secrets
from datetime import timedelta

from sqlalchemy import delete
from sqlalchemy.orm import Session

from bot.store.columns import now
from bot.store.operating_tables import SignInRow
from bot.store.runners import digest_of

SIGNED_IN_FOR = timedelta(days=30)


def start_sign_in(session: Session) -> str:
    """Gives the new key."""
    session.execute(delete(SignInRow).where(SignInRow.ends_at < now()))
    key = secrets.token_urlsafe()
    session.add(SignInRow(digest=digest_of(key), ends_at=now() + SIGNED_IN_FOR))
    return key


def is_signed_in(session: Session, key: str) -> bool:
    row = session.get(SignInRow, digest_of(key))
    return row is not None and row.ends_at > now()


def end_sign_in(session: Session, key: str) -> None:
    session.execute(delete(SignInRow).filter_by(digest=digest_of(key)))
