"""A backup is a SQLite file, whichever database it came from or goes to."""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import Connection, delete, func, select

from bot.store.database import Database, connect, engine_of, sqlite_url
from bot.store.tables import DeliveryRow, IssueRow, Row
from bot.store.work import BATCH
from workers.errors import BrokenRunnerError, UnusableInputError

# The first statement of a transaction that sees all tables as of one moment, and holds no writer up.
SNAPSHOTS = {"sqlite": "BEGIN", "postgresql": "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"}
APPLICATION_ID = b"ctri"  # SQLite keeps four bytes of its header for telling files apart
APPLICATION_ID_BYTES = slice(68, 72)


def back_up(database: Database, path: Path) -> None:
    if path.exists():
        raise UnusableInputError(f"{path} exists; a backup overwrites nothing")
    # Made beside its place, so that the name never stands for half a file.
    with TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, "backup")
        draft.touch(mode=0o600)
        engine = engine_of(connect(sqlite_url(draft)))
        with engine.begin() as target:
            target.exec_driver_sql(f"PRAGMA application_id={int.from_bytes(APPLICATION_ID)}")
            _copy(database, target)
        engine.dispose()  # the last connection folds the write-ahead log into the file
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.rename(path)


def restore(database: Database, path: Path) -> None:
    with path.open("rb") as file:
        if file.read(100)[APPLICATION_ID_BYTES] != APPLICATION_ID:
            raise UnusableInputError(f"{path} was not written by `compile-triage backup`")
    with TemporaryDirectory() as folder, engine_of(database).begin() as target:
        if any(target.scalar(select(table.id).limit(1)) for table in (DeliveryRow, IssueRow)):
            raise UnusableInputError("the database is in use: restore into a new HOME or an empty database")
        try:
            # A copy, as an earlier release's backup is migrated on opening.
            backup = connect(sqlite_url(Path(shutil.copyfile(path, Path(folder, "backup")))))
        except BrokenRunnerError as error:
            raise UnusableInputError(f"{path}: {error}") from None
        for table in reversed(Row.metadata.sorted_tables):
            target.execute(delete(table))
        _copy(backup, target)
        engine_of(backup).dispose()


def _copy(database: Database, target: Connection) -> None:
    with engine_of(database).connect() as source:
        source.exec_driver_sql(SNAPSHOTS[source.dialect.name])
        for table in Row.metadata.sorted_tables:
            for rows in source.execute(select(table).execution_options(yield_per=BATCH)).partitions():
                target.execute(table.insert(), [row._asdict() for row in rows])
            if target.dialect.name == "postgresql" and "id" in table.c:  # its counters don't follow given ids
                target.execute(
                    select(func.setval(func.pg_get_serial_sequence(table.name, "id"), func.max(table.c.id)))
                )
