"""Backing up and restoring the database. A backup is a SQLite file, even of a PostgreSQL database."""

import logging
import os
import shutil
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sqlalchemy import (
    JSON,
    ColumnElement,
    Connection,
    DateTime,
    Engine,
    LargeBinary,
    MetaData,
    Table,
    Text,
    cast,
    delete,
    event,
    func,
    inspect,
    select,
    text,
    update,
)
from sqlalchemy.engine.interfaces import ReflectedColumn
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session
from sqlalchemy.types import TypeDecorator

from bot.settings import StoreSettings
from bot.store import journal
from bot.store.columns import UtcDateTime, now
from bot.store.database import (
    Database,
    begin_write,
    cause_of,
    connect,
    engine_of,
    is_current,
    migrate,
    new_engine,
    revision_of,
    sqlite_url,
)
from bot.store.jobs import hide_held_jobs, hold_issue, hold_repositories_in_shadow
from bot.store.journal import (
    IssueErased,
    PauseChanged,
    TokenRevoked,
    VerdictShadowed,
    replay_erasure,
    replay_revocation,
)
from bot.store.marks import PAUSED, set_mark
from bot.store.runners import suspend_all_tokens
from bot.store.summaries import INDEX
from bot.store.tables import DeliveryRow, IssueRow, JournalRow, Row, ShadowHoldRow, SignInRow
from bot.store.work import BATCH
from workers.errors import InfrastructureError, UnusableInputError

log = logging.getLogger(__name__)

# The first statement of a transaction that sees all tables as of one moment, and holds no writer up.
SNAPSHOTS = {"sqlite": "BEGIN", "postgresql": "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"}
# Sign-ins are left out, or a restore would sign in a browser that has signed out since.
NOT_COPIED = {SignInRow.__tablename__, "alembic_version"}
APPLICATION_ID = b"ctri"  # SQLite keeps four bytes of its header for telling files apart
APPLICATION_ID_BYTES = slice(68, 72)


@dataclass(frozen=True)
class Origin:
    """When a backup was made, and the path of its home's journal. An earlier release's backup lacks this."""

    made_at: datetime
    journal: Path


@dataclass(frozen=True)
class Restored:
    has_journal: bool  # without a complete journal, posting is paused and all tokens are suspended
    suspended_tokens: list[str]


def back_up(database: Database, settings: StoreSettings, path: Path) -> None:
    if path.name == journal.FILE_NAME:
        raise UnusableInputError(f"{path} is the name of the backups' journal")
    if path.exists():
        raise UnusableInputError(f"{path} exists; a backup overwrites nothing")
    with engine_of(database).connect() as connection:
        if revision_of(connection) is None:
            raise UnusableInputError("no bot has used this database, so there is nothing to back up")
    # Do this before copying, so that a revoke or an erase meanwhile is in the backup or in the journal.
    origin = Origin(now(), journal.home_journal(settings))
    journals = [origin.journal, journal.journal_beside(path)]
    if not _register(database, *journals):
        journals = [origin.journal]
    # Write it aside and rename it, so that `path` is never a partial file.
    with TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, "backup")
        copy_to_file(database, draft)
        _write_origin(draft, origin)
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.rename(path)
    for kept in journals:
        journal.record_backup(kept, origin.made_at)


def restore(database: Database, settings: StoreSettings, path: Path) -> Restored:
    with path.open("rb") as file:
        if file.read(100)[APPLICATION_ID_BYTES] != APPLICATION_ID:
            raise UnusableInputError(f"{path} was not written by `compile-triage backup`")
    with TemporaryDirectory() as folder, engine_of(database).begin() as target:
        if any(target.scalar(select(table.id).limit(1)) for table in (DeliveryRow, IssueRow)):
            raise UnusableInputError("the database is in use: restore into a new HOME or an empty database")
        try:
            # Work on a copy, because migrating it and replaying the journals change the file.
            backup = connect(sqlite_url(Path(shutil.copyfile(path, Path(folder, "backup")))))
        except InfrastructureError as error:
            raise UnusableInputError(f"{path}: {error}") from None
        restored = _replay_journals(
            backup, settings, journal.journal_beside(path), _journals_shadow_verdicts(path)
        )
        for table in reversed(Row.metadata.sorted_tables):
            target.execute(delete(table))
        with snapshot(engine_of(backup)) as source:
            copy_rows(source, target, Row.metadata.sorted_tables)
        engine_of(backup).dispose()
    return restored


def _journals_shadow_verdicts(path: Path) -> bool:
    """Return whether the backup's schema is new enough that shadow verdicts were written to the journal."""
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?immutable=1", uri=True)) as file:
        holds = file.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [ShadowHoldRow.__tablename__])
        return holds.fetchone() is not None


def _replay_journals(
    backup: Database, settings: StoreSettings, beside: Path, journals_shadow_verdicts: bool
) -> Restored:
    """Apply to the backup the revokes, erasures, shadow verdicts and pauses that came after it was made.

    Also hide triaged issues until they are read again. Without a complete journal, pause posting and suspend
    all tokens.
    """
    origin, ours = _origin_of(backup), journal.home_journal(settings)
    journals = {ours, beside, *journal.registered_journals(backup)}
    if origin:
        journals.add(origin.journal)
    entries = {entry for path in journals for entry in journal.read(path) if entry.kind != "backup"}
    newer = {entry for entry in entries if origin is None or entry.at >= origin.made_at}
    for entry in entries:
        if isinstance(entry, TokenRevoked):
            replay_revocation(backup, entry)
        # An issue that was erased before the backup, and is in it, has been taken up anew.
        elif isinstance(entry, IssueErased) and entry in newer:
            replay_erasure(backup, entry)
    journal.append(ours, entries - journal.read(ours))
    complete = [path for path in journals if origin and journal.is_complete_since(path, origin.made_at)]
    with backup.begin() as session:
        journal.register_journals(session, beside, *complete)  # the same backup may be restored once more
        _withhold_until_reread(session)
        for entry in newer:
            if isinstance(entry, VerdictShadowed):
                hold_issue(session, entry.github_id, entry.issue_updated_at)
        if not (complete and journals_shadow_verdicts):
            hold_repositories_in_shadow(session)
        hide_held_jobs(session)
        pauses = [entry for entry in entries if isinstance(entry, PauseChanged)]
        if pauses and max(pauses, key=lambda entry: entry.at).paused:
            set_mark(session, PAUSED, now())
        if complete:
            return Restored(has_journal=True, suspended_tokens=[])
        set_mark(session, PAUSED, now())
        return Restored(has_journal=False, suspended_tokens=suspend_all_tokens(session))


def _withhold_until_reread(session: Session) -> None:
    """Hide each triaged issue until it is read from GitHub again, as text may have been removed since."""
    taken_up = update(IssueRow).where(IssueRow.taken_up_at.is_not(None))
    session.execute(taken_up.values(missing_since=now(), reread_at=None))


def _register(database: Database, *journals: Path) -> bool:
    """Store the journals' paths, so that later commands write to them. Return False if that fails."""
    if not inspect(engine_of(database)).has_table(JournalRow.__tablename__):
        return False  # an earlier release's schema, which a backup leaves as it is
    try:
        if not {*journals} <= journal.registered_journals(database):
            with database.begin() as session:
                begin_write(session)
                journal.register_journals(session, *journals)
    except DBAPIError as error:
        log.warning("the backup's folder gets no journal, as the database failed: %s", cause_of(error))
        return False
    return True


def _write_origin(path: Path, origin: Origin) -> None:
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


class JsonText(TypeDecorator[str]):
    """A JSON column that is copied as unparsed text, so that JSON's null doesn't turn into SQL's NULL."""

    impl = Text
    cache_ok = True

    def column_expression(self, column: ColumnElement[str]) -> ColumnElement[str]:
        return cast(column, Text)


class Bytes(TypeDecorator[bytes]):
    """A binary column that is cast on reading, because an earlier release's SQLite file has text in it."""

    impl = LargeBinary
    cache_ok = True

    def column_expression(self, column: ColumnElement[bytes]) -> ColumnElement[bytes]:
        return cast(column, LargeBinary)


@contextmanager
def snapshot(engine: Engine) -> Iterator[Connection]:
    with engine.connect() as connection:
        connection.exec_driver_sql(SNAPSHOTS[engine.name])
        yield connection


def copy_to_file(database: Database, path: Path) -> None:
    """Copy the database into a new SQLite file with the same schema, which may be an earlier release's."""
    engine = new_engine(sqlite_url(path))
    with snapshot(engine_of(database)) as source:
        migrate(engine, revision_of(source) or "base")
        tables = MetaData()
        event.listen(tables, "column_reflect", _use_portable_type)
        tables.reflect(engine, only=lambda name, _: not name.startswith(INDEX))  # triggers fill the index
        with engine.begin() as target:
            copy_rows(source, target, tables.sorted_tables)
    engine.dispose()  # the last connection folds the write-ahead log into the file


def copy_rows(source: Connection, target: Connection, tables: Sequence[Table]) -> None:
    for table in tables:
        if table.name in NOT_COPIED:
            continue
        for rows in source.execute(select(table).execution_options(yield_per=BATCH)).partitions():
            target.execute(table.insert(), [row._asdict() for row in rows])
        if target.dialect.name == "postgresql" and "id" in table.c:  # explicit ids don't move its sequence
            sequence = func.pg_get_serial_sequence(table.name, "id")
            target.execute(select(func.setval(sequence, func.max(table.c.id))))


@contextmanager
def readable(database: Database) -> Iterator[Database]:
    """Yield the database, or a migrated temporary copy of it if its schema is an earlier release's."""
    if is_current(engine_of(database)):
        yield database
        return
    with TemporaryDirectory() as folder:
        copy_to_file(database, path := Path(folder, "copy"))
        yield connect(sqlite_url(path))


def _use_portable_type(_inspector: Any, _table: Table, column: ReflectedColumn) -> None:
    if isinstance(column["type"], JSON):
        column["type"] = JsonText()
    elif isinstance(column["type"], DateTime):
        column["type"] = UtcDateTime()
    elif isinstance(column["type"], LargeBinary):
        column["type"] = Bytes()
