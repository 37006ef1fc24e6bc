"""The runners that have shown themselves, and the tokens that they sign in with."""

import hashlib
import secrets

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from bot.settings import StoreSettings
from bot.store.columns import after, now
from bot.store.tables import RunnerRow, TokenRow
from bot.store.work import insert
from workers.messages import Device
from workers.protocol import Presence

LOCAL = "local"  # the name of the bot's own token, which is in no table
# A CUDA runner that is only restarting should keep its jobs.
LEASES_UNTIL_ABSENT = 10


def add_token(session: Session, name: str) -> str | None:
    """The new token, of which only a digest is kept; or None if the name is taken."""
    if name == LOCAL or session.get(TokenRow, name) is not None:
        return None
    token = f"ctr_{secrets.token_urlsafe()}"
    session.add(TokenRow(name=name, digest=_digest(token)))
    return token


def all_tokens(session: Session) -> list[TokenRow]:
    return list(session.scalars(select(TokenRow).order_by(TokenRow.name)))


def revoke_token(session: Session, name: str) -> bool:
    session.execute(delete(RunnerRow).filter_by(token=name))
    return session.scalar(delete(TokenRow).filter_by(name=name).returning(TokenRow.name)) is not None


def name_of_token(session: Session, token: str) -> str | None:
    return session.scalar(select(TokenRow.name).filter_by(digest=_digest(token)))


def note_presence(session: Session, presence: Presence, token: str) -> None:
    values = {"device": presence.device, "beat_at": now()}
    new = insert(session, RunnerRow).values(token=token, name=presence.name, **values)
    session.execute(new.on_conflict_do_update(index_elements=["token", "name"], set_=values))


def live_runners(session: Session, settings: StoreSettings) -> list[RunnerRow]:
    live = select(RunnerRow).where(RunnerRow.beat_at > after(-settings.lease_seconds))
    return list(session.scalars(live.order_by(RunnerRow.name)))


def stand_in_for(session: Session, device: Device, settings: StoreSettings) -> Device:
    """Whose runners take this device's jobs: its own, or the CPU's while it has none."""
    recent = RunnerRow.beat_at > after(-LEASES_UNTIL_ABSENT * settings.lease_seconds)
    return session.scalar(select(RunnerRow.device).filter_by(device=device).where(recent).limit(1)) or "cpu"


def _digest(token: str) -> str:
    return hashlib.sha256(
        token.encode(errors="replace")
    ).hexdigest()  # the token is random: no salt is needed
