"""Copying a database's rows as of one moment, whatever its kind and however old its schema."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
    event,
    func,
    select,
)
from sqlalchemy.engine.interfaces import ReflectedColumn
from sqlalchemy.types import TypeDecorator

from bot.store.columns import UtcDateTime
from bot.store.database import (
    Database,
    connect,
    engine_of,
    is_current,
    migrate,
    new_engine,
    revision_of,
    sqlite_url,
)
from bot.store.full_text import INDEX
from bot.store.operating_tables import SignInRow
from bot.store.work import BATCH

# The first statement of a transaction that sees all tables as of one moment, and holds no writer up.
SNAPSHOTS = {"sqlite": "BEGIN", "postgresql": "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"}
# A restored sign-in would bring back a cookie that has signed out.
NOT_COPIED = {SignInRow.__tablename__, "alembic_version"}


class JsonText(TypeDecorator[str]):
    """JSON that is copied unparsed, which keeps its null apart from SQL's."""

    impl = Text
    cache_ok = True

    def column_expression(self, column: ColumnElement[str]) -> ColumnElement[str]:
        return cast(column, Text)


class Bytes(TypeDecorator[bytes]):
    """SQLite lets a binary column hold text, and an earlier release's database has some."""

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
    """Makes a SQLite file with the schema that the database has, which may be an earlier release's."""
    engine = new_engine(sqlite_url(path))
    with snapshot(engine_of(database)) as source:
        migrate(engine, revision_of(source) or "base")
        tables = MetaData()
        event.listen(tables, "column_reflect", _use_portable_type)
        tables.reflect(engine, only=lambda name, _: not name.startswith(INDEX))  # which triggers fill
        with engine.begin() as target:
            copy_rows(source, target, tables.sorted_tables)
    engine.dispose()  # the last connection folds the write-ahead log into the file


def copy_rows(source: Connection, target: Connection, tables: Sequence[Table]) -> None:
    for table in tables:
        if table.name in NOT_COPIED:
            continue
        for rows in source.execute(select(table).execution_options(yield_per=BATCH)).partitions():
            target.execute(table.insert(), [row._asdict() for row in rows])
        if target.dialect.name == "postgresql" and "id" in table.c:  # its counters don't follow given ids
            target.execute(
                select(func.setval(func.pg_get_serial_sequence(table.name, "id"), func.max(table.c.id)))
            )


@contextmanager
def readable(database: Database) -> Iterator[Database]:
    """The database itself or, if its schema is an earlier release's, a copy that is brought up to date."""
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
