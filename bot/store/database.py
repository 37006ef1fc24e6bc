"""Opening the database, and bringing its schema up to date."""

import sqlite3
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from alembic.util import CommandError
from filelock import FileLock
from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.orm import Session, sessionmaker

from bot.settings import StoreSettings
from bot.store.summaries import summarise_all
from workers.errors import InfrastructureError, UnusableInputError
from workers.settings import PREFIX

Database = sessionmaker[Session]

SQLITE_FILE = "triage.db"

# The first statement of a migration. It locks other machines out, and on SQLite makes DDL atomic.
MIGRATION_LOCKS = {
    "sqlite": "BEGIN IMMEDIATE",
    "postgresql": "SELECT pg_advisory_xact_lock(hashtext('compile-triage'))",
}
ENGINE_OPTIONS: dict[str, dict[str, object]] = {
    "sqlite": {"pool_size": 16},
    # A server that restarts closes our connections, and one that hangs must not block a webhook forever.
    "postgresql": {"pool_size": 16, "pool_pre_ping": True, "connect_args": {"connect_timeout": 5}},
}
LOCK_SECONDS = 8  # GitHub waits ten seconds for the answer to a webhook
PROBE_SECONDS = 3  # no transaction of ours holds a lock for as long
WAIT_LONG = f"PRAGMA busy_timeout={LOCK_SECONDS * 1000}"
WAIT_BRIEFLY = "PRAGMA busy_timeout=3"
# secure_delete: what the operator erases must not linger in free pages.
PRAGMAS = f"{WAIT_LONG}; PRAGMA journal_mode=WAL; PRAGMA foreign_keys=ON; PRAGMA secure_delete=ON"


def open_database(settings: StoreSettings, *, upgrade: bool = True) -> Database:
    folder = settings.private_folder("store")
    # If two processes switch a new SQLite file to its write-ahead log at once, one fails without waiting.
    with FileLock(folder / "lock"):
        return connect(settings.database_url or sqlite_url(folder / SQLITE_FILE), upgrade=upgrade)


def sqlite_url(path: Path) -> URL:
    return URL.create("sqlite", database=str(path))


def connect(address: str | URL, *, upgrade: bool = True) -> Database:
    """Connect to the database and migrate it. With `upgrade=False`, an older schema is left as it is."""
    engine = new_engine(address)
    try:
        # Check first, because a migration waits for the write lock even if it has nothing to do.
        if not is_current(engine) and upgrade:
            migrate(engine, "head")
    except DBAPIError as error:
        raise InfrastructureError(f"can't use the database: {cause_of(error)}") from None
    except CommandError as error:
        raise InfrastructureError(f"the database may be a later release's: {error}") from None
    engine.dispose()  # the caller may fork
    return sessionmaker(engine, expire_on_commit=False)


def engine_of(database: Database) -> Engine:
    engine: Engine = database.kw["bind"]
    return engine


def revision_of(connection: Connection) -> str | None:
    """Return the last migration that was applied, or None for a new database."""
    return MigrationContext.configure(connection).get_current_revision()


def is_current(engine: Engine) -> bool:
    """Return whether all migrations are applied. Raise CommandError if the database has an unknown one."""
    with engine.connect() as connection:
        revision = revision_of(connection)
    return revision is not None and _migrations().get_revision(revision).is_head


def migrate(engine: Engine, revision: str) -> None:
    config = _alembic_config()
    with engine.begin() as connection:
        connection.exec_driver_sql(MIGRATION_LOCKS[engine.name])
        config.attributes["connection"] = connection
        command.upgrade(config, revision)
        if revision == "head":  # summaries are derived data, so they are rebuilt and not migrated
            summarise_all(Session(connection))


def probe_write_error(database: Database) -> str | None:
    """Try an empty write, and return the error if it fails. A read would pass even on a locked database."""
    try:
        with database() as session:
            begin_write(session, PROBE_SECONDS)
            session.connection().exec_driver_sql("UPDATE deliveries SET state = state WHERE 0 = 1")
    except DBAPIError as error:
        return cause_of(error)
    return None


def begin_write(session: Session, seconds: int = LOCK_SECONDS) -> None:
    """Begin a write transaction that waits at most `seconds` for a lock.

    On SQLite we poll for the lock, because SQLite's own backoff sleeps through most moments when it is free.
    """
    connection = session.connection()
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{seconds}s'")
        return
    deadline = time.monotonic() + seconds
    connection.exec_driver_sql(WAIT_BRIEFLY)
    try:
        while True:
            try:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
                return
            except DBAPIError as error:
                if "locked" not in cause_of(error) or time.monotonic() > deadline:
                    raise
    finally:
        connection.exec_driver_sql(WAIT_LONG)


def cause_of(error: DBAPIError) -> str:
    """Return the driver's error message on one line, without the SQL statement."""
    return " ".join(str(error.orig).split())


def new_engine(address: str | URL) -> Engine:
    setting = f"{PREFIX}DATABASE_URL"
    try:
        url = make_url(address)
        if url.drivername == "postgres":  # as hosting services spell it
            url = url.set(drivername="postgresql")
        if url.get_backend_name() not in MIGRATION_LOCKS or url.database in (None, "", ":memory:"):
            raise ArgumentError
        engine = create_engine(url, hide_parameters=True, **ENGINE_OPTIONS[url.get_backend_name()])
    except (ArgumentError, ValueError):
        raise UnusableInputError(f"{setting}: it is not sqlite:///FILE or postgresql://HOST/NAME") from None
    except ImportError as error:
        raise UnusableInputError(f"{setting}: {error}: install compile-triage[postgresql]") from None
    if engine.name == "sqlite":
        event.listen(engine, "connect", _prepare_sqlite)
        # SQLite would let the sandbox's user read a new file. If this fails, SQLite reports the problem.
        with suppress(OSError):
            Path(str(url.database)).touch(mode=0o600, exist_ok=False)
    return engine


def _prepare_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    connection.executescript(PRAGMAS)


@cache
def _migrations() -> ScriptDirectory:
    return ScriptDirectory.from_config(_alembic_config())


def _alembic_config() -> Config:
    config = Config()
    config.set_main_option("script_location", f"{__package__}:migrations")
    return config
