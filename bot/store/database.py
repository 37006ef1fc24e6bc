"""Opening the database, with its schema brought up to date."""

import sqlite3

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from filelock import FileLock
from sqlalchemy import URL, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.orm import Session, sessionmaker

from bot.settings import ServerSettings
from workers.errors import BrokenRunnerError, UnusableInputError
from workers.settings import PREFIX

Database = sessionmaker[Session]

# The first statement of a migration. It holds other machines off, and on SQLite makes DDL atomic.
MIGRATION_LOCKS = {
    "sqlite": "BEGIN IMMEDIATE",
    "postgresql": "SELECT pg_advisory_xact_lock(hashtext('compile-triage'))",
}


def open_database(settings: ServerSettings) -> Database:
    folder = settings.private_folder("store")
    engine = _create_engine(settings.database_url or URL.create("sqlite", database=f"{folder}/triage.db"))
    try:
        # SQLite's first switch to its write-ahead log fails, not waits, beside another process's.
        with FileLock(folder / "lock"):
            _migrate(engine)
    except DBAPIError as error:
        raise BrokenRunnerError(f"can't use the database: {' '.join(str(error.orig).split())}") from None
    except CommandError as error:
        raise BrokenRunnerError(f"the database may be a later release's: {error}") from None
    engine.dispose()  # the caller may fork
    return sessionmaker(engine, expire_on_commit=False)


def _create_engine(address: str | URL) -> Engine:
    setting = f"{PREFIX}DATABASE_URL"
    try:
        url = make_url(address)
        if url.get_backend_name() not in MIGRATION_LOCKS or url.database in (None, "", ":memory:"):
            raise ArgumentError
        engine = create_engine(url, pool_pre_ping=True, hide_parameters=True)
    except (ArgumentError, ValueError):
        raise UnusableInputError(f"{setting}: it is not sqlite:///FILE or postgresql://HOST/NAME") from None
    except ImportError as error:
        raise UnusableInputError(f"{setting}: {error}: install compile-triage[postgresql]") from None
    if engine.name == "sqlite":
        event.listen(engine, "connect", _prepare_sqlite)
    return engine


def _prepare_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    connection.executescript("PRAGMA busy_timeout=8000; PRAGMA journal_mode=WAL; PRAGMA foreign_keys=ON")


def _migrate(engine: Engine) -> None:
    config = Config()
    config.set_main_option("script_location", f"{__package__}:migrations")
    with engine.begin() as connection:
        connection.exec_driver_sql(MIGRATION_LOCKS[engine.name])
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
