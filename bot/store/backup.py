"""A backup is a SQLite file, whichever database it came from or goes to."""

import logging
import os
import shutil
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import delete, inspect, select, text, update
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from bot.settings import StoreSettings
from bot.store import journal
from bot.store.columns import now
from bot.store.copying import copy_rows, copy_to_file, snapshot
from bot.store.database import Database, cause_of, connect, engine_of, lock_promptly, revision_of, sqlite_url
from bot.store.journal import IssueErased, PauseChanged, TokenRevoked, VerdictShadowed
from bot.store.journal_replay import erase_again, revoke_again
from bot.store.marks import PAUSED, set_mark
from bot.store.operating_tables import JournalRow, ShadowHoldRow
from bot.store.runners import suspend_all_tokens
from bot.store.shadow import hide_held_jobs, hold_issue, hold_repositories_in_shadow
from bot.store.tables import DeliveryRow, IssueRow, Row
from workers.errors import InfrastructureError, UnusableInputError

APPLICATION_ID = b"ctri"  # SQLite keeps four bytes of its header for telling files apart
APPLICATION_ID_BYTES = slice(68, 72)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    """When a backup was made, and the journal of the home that made it. An earlier release's has none."""

    made_at: datetime
    journal: Path


@dataclass(frozen=True)
class Restored:
    has_journal: bool  # if not, what was taken back is unknown: posting is paused, and tokens are suspended
    suspended_tokens: list[str]


def back_up(database: Database, settings: StoreSettings, path: Path) -> None:
    if path.name == journal.FILE_NAME:
        raise UnusableInputError(f"{path} is the name of the backups' journal")
    if path.exists():
        raise UnusableInputError(f"{path} exists; a backup overwrites nothing")
    with engine_of(database).connect() as connection:
        if revision_of(connection) is None:
            raise UnusableInputError("no bot has used this database, so there is nothing to back up")
    # Both before the copy, so that what is taken back meanwhile is in the backup or in the journal.
    origin = Origin(now(), journal.home_journal(settings))
    journals = [origin.journal, journal.journal_beside(path)]
    if not _register(database, *journals):
        journals = [origin.journal]
    # Made beside its place, so that the name never stands for half a file.
    with TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, "backup")
        copy_to_file(database, draft)
        _stamp(draft, origin)
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.rename(path)
    for kept in journals:
        journal.note_backup(kept, origin.made_at)


def restore(database: Database, settings: StoreSettings, path: Path) -> Restored:
    with path.open("rb") as file:
        if file.read(100)[APPLICATION_ID_BYTES] != APPLICATION_ID:
            raise UnusableInputError(f"{path} was not written by `compile-triage backup`")
    with TemporaryDirectory() as folder, engine_of(database).begin() as target:
        if any(target.scalar(select(table.id).limit(1)) for table in (DeliveryRow, IssueRow)):
            raise UnusableInputError("the database is in use: restore into a new HOME or an empty database")
        try:
            # A copy, as it is migrated, and loses what was taken back, before any of it is restored.
            backup = connect(sqlite_url(Path(shutil.copyfile(path, Path(folder, "backup")))))
        except InfrastructureError as error:
            raise UnusableInputError(f"{path}: {error}") from None
        restored = _take_back(backup, settings, journal.journal_beside(path), _journals_shadow_verdicts(path))
        for table in reversed(Row.metadata.sorted_tables):
            target.execute(delete(table))
        with snapshot(engine_of(backup)) as source:
            copy_rows(source, target, Row.metadata.sorted_tables)
        engine_of(backup).dispose()
    return restored


def _journals_shadow_verdicts(path: Path) -> bool:
    """Return whether the release that ran on the backup's database wrote them to the journal."""
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?immutable=1", uri=True)) as file:
        holds = file.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [ShadowHoldRow.__tablename__])
        return holds.fetchone() is not None


def _take_back(
    backup: Database, settings: StoreSettings, beside: Path, hears_shadow_verdicts: bool
) -> Restored:
    """Apply to the backup all that any journal has from after it was made."""
    origin, ours = _origin_of(backup), journal.home_journal(settings)
    journals = {ours, beside, *journal.registered_journals(backup), *([origin.journal] if origin else [])}
    entries = {entry for path in journals for entry in journal.read(path) if entry.kind != "backup"}
    for entry in entries:
        if isinstance(entry, TokenRevoked):
            revoke_again(backup, entry)
        # An issue that was erased before the backup, and is in it, has been taken up anew.
        elif isinstance(entry, IssueErased) and (origin is None or entry.at >= origin.made_at):
            erase_again(backup, entry)
    journal.append(ours, entries - journal.read(ours))
    followed = [path for path in journals if origin and journal.has_followed(path, origin.made_at)]
    with backup.begin() as session:
        journal.register_journals(session, beside, *followed)  # the same backup may be restored once more
        _withhold_until_reread(session)
        for entry in entries:
            if isinstance(entry, VerdictShadowed) and (origin is None or entry.at >= origin.made_at):
                hold_issue(session, entry.github_id, entry.issue_updated_at)
        if not (followed and hears_shadow_verdicts):
            hold_repositories_in_shadow(session)
        hide_held_jobs(session)
        pauses = [entry for entry in entries if isinstance(entry, PauseChanged)]
        if pauses and max(pauses, key=lambda entry: entry.at).paused:
            set_mark(session, PAUSED, now())
        if followed:
            return Restored(has_journal=True, suspended_tokens=[])
        set_mark(session, PAUSED, now())
        return Restored(has_journal=False, suspended_tokens=suspend_all_tokens(session))


def _withhold_until_reread(session: Session) -> None:
    """Since the backup, anything may have been edited out, deleted or retracted."""
    taken_up = update(IssueRow).where(IssueRow.taken_up_at.is_not(None))
    session.execute(taken_up.values(missing_since=now(), reread_at=None))


def _register(database: Database, *journals: Path) -> bool:
    """Tells the commands to come, whatever their HOME, where to write. False if that can't be done."""
    if not inspect(engine_of(database)).has_table(JournalRow.__tablename__):
        return False  # an earlier release's schema, which a backup leaves as it is
    try:
        if not {*journals} <= journal.registered_journals(database):
            with database.begin() as session:
                lock_promptly(session)
                journal.register_journals(session, *journals)
    except DBAPIError as error:
        log.warning("the backup's folder gets no journal, as the database failed: %s", cause_of(error))
        return False
    return True


def _stamp(path: Path, origin: Origin) -> None:
    with closing(sqlite3.connect(path, isolation_level=None)) as file:
        file.execute(f"PRAGMA application_id={int.from_bytes(APPLICATION_ID)}")
        file.execute(
            "CREATE TABLE origin AS SELECT ? AS made_at, ? AS journal",
            [origin.made_at.isoformat(), str(origin.journal)],
        )


def _origin_of(backup: Database) -> Origin | None:
    if not inspect(engine_of(backup)).has_table("origin"):
        return None
    with backup() as session:
        made_at, path = session.execute(text("SELECT made_at, journal FROM origin")).one()
    return Origin(datetime.fromisoformat(made_at), Path(path))
