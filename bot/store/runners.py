"""Tracking which runners are alive, and the tokens that they sign in with."""

import hashlib
import secrets

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from bot.settings import StoreSettings
from bot.store.columns import after, now
from bot.store.tables import RefusedRunnerRow, RunnerRow, SuspendedTokenRow, TokenRow
from bot.store.work import insert
from workers.schema.protocol import Presence, our_version
from workers.schema.triage import Device

LOCAL = "local"  # the name of the bot's own token, which is in no table
# A CUDA runner that is only restarting should keep its jobs.
LEASES_UNTIL_ABSENT = 10


def add_token(session: Session, name: str) -> str | None:
    """Create a token and return it, or None if the name is taken. Only its digest is stored."""
    if name == LOCAL or session.get(TokenRow, name) is not None:
        return None
    token = f"ctr_{secrets.token_urlsafe()}"
    session.add(TokenRow(name=name, digest=digest_of(token)))
    return token


def all_tokens(session: Session) -> list[TokenRow]:
    return list(session.scalars(select(TokenRow).order_by(TokenRow.name)))


def revoke_token(session: Session, name: str) -> str | None:
    """Delete the token and return its digest, or None if no token has that name."""
    for table in (RunnerRow, RefusedRunnerRow):
        session.execute(delete(table).filter_by(token=name))
    return session.scalar(delete(TokenRow).filter_by(name=name).returning(TokenRow.digest))


def suspend_all_tokens(session: Session) -> list[str]:
    """Suspend every token, and return their names."""
    names = [token.name for token in all_tokens(session)]
    for name in names:
        session.merge(SuspendedTokenRow(name=name))
    return names


def suspended_tokens(session: Session) -> list[str]:
    return list(session.scalars(select(SuspendedTokenRow.name).order_by(SuspendedTokenRow.name)))


def confirm_token(session: Session, name: str) -> bool:
    """End a token's suspension. Return False if no suspended token has that name."""
    confirmed = delete(SuspendedTokenRow).filter_by(name=name).returning(SuspendedTokenRow.name)
    return session.scalar(confirmed) is not None


def name_of_token(session: Session, token: str) -> str | None:
    in_force = TokenRow.name.not_in(select(SuspendedTokenRow.name))
    return session.scalar(select(TokenRow.name).filter_by(digest=digest_of(token)).where(in_force))


def record_presence(session: Session, presence: Presence, token: str) -> None:
    values = {"device": presence.device, "beat_at": now()}
    new = insert(session, RunnerRow).values(token=token, name=presence.name, **values)
    session.execute(new.on_conflict_do_update(index_elements=["token", "name"], set_=values))


def record_refusal(
    session: Session, presence: Presence, token: str, version: str | None, settings: StoreSettings
) -> bool:
    """List a runner as refused for its version, and not as live. Return False if it was listed already."""
    session.execute(delete(RefusedRunnerRow).where(RefusedRunnerRow.shown_until < now()))
    session.execute(delete(RunnerRow).filter_by(token=token, name=presence.name))
    is_new = session.get(RefusedRunnerRow, (token, presence.name)) is None
    values = {"version": version, "device": presence.device, "shown_until": after(settings.lease_seconds)}
    new = insert(session, RefusedRunnerRow).values(token=token, name=presence.name, **values)
    session.execute(new.on_conflict_do_update(index_elements=["token", "name"], set_=values))
    return is_new


def runner_failures(session: Session) -> list[tuple[str, str]]:
    """Return a (subject, reason) pair for each refused runner and each suspended token."""
    suspended = "it may have been revoked since the backup: `tokens confirm` or `tokens revoke` it"
    return [
        *((f"runner {row.name}, refused", version_mismatch(row.version)) for row in refused_runners(session)),
        *((f"token {name}, suspended", suspended) for name in suspended_tokens(session)),
    ]


def refused_runners(session: Session) -> list[RefusedRunnerRow]:
    return list(session.scalars(select(RefusedRunnerRow).where(RefusedRunnerRow.shown_until > now())))


def version_mismatch(version: str | None) -> str:
    return (
        f"the runner's version is {version or 'older'}, and the bot's is {our_version()}: "
        "install the same on both"
    )


def live_runners(session: Session, settings: StoreSettings) -> list[RunnerRow]:
    live = select(RunnerRow).where(RunnerRow.beat_at > after(-settings.lease_seconds))
    return list(session.scalars(live.order_by(RunnerRow.name)))


def device_serving(session: Session, device: Device, settings: StoreSettings) -> Device:
    """Return `device` if a runner of it was seen recently, or else "cpu", which then takes its jobs."""
    recent = RunnerRow.beat_at > after(-LEASES_UNTIL_ABSENT * settings.lease_seconds)
    return session.scalar(select(RunnerRow.device).filter_by(device=device).where(recent).limit(1)) or "cpu"


def digest_of(token: str) -> str:
    """Return the SHA-256 digest in hex. It has no salt, because a token is random."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
