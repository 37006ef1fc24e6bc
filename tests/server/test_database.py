import sys

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, Table, create_engine, select, text

from bot.settings import ServerSettings
from bot.store.columns import now
from bot.store.database import connect, open_database, sqlite_url
from bot.store.leases import Priority
from bot.store.summaries import INDEX
from bot.store.tables import JobRow, Row
from workers.errors import InfrastructureError

OPEN_TOGETHER = """
import multiprocessing
from bot.settings import ServerSettings
from bot.store.database import open_database

def start():
    barrier.wait()
    open_database(ServerSettings.load())

forking = multiprocessing.get_context("fork")
barrier = forking.Barrier(8)
children = [forking.Process(target=start) for _ in range(8)]
for child in children:
    child.start()
for child in children:
    child.join()
raise SystemExit(any(child.exitcode for child in children))
"""


@pytest.fixture(params=["sqlite", "postgresql"])
def new_database(request, configure, postgres):
    if request.param == "postgresql":
        configure(DATABASE_URL=postgres.new_database().replace("postgresql:", "postgres:"))


def test_the_migrations_make_the_tables_that_the_code_expects(database):
    with database() as session:
        but_the_index = {"include_name": lambda name, *_: not (name or "").startswith(INDEX)}
        context = MigrationContext.configure(session.connection(), opts=but_the_index)
        assert compare_metadata(context, Row.metadata) == []


def test_processes_that_start_together_all_get_the_schema(processes, new_database):
    assert processes.start([sys.executable, "-c", OPEN_TOGETHER]).wait() == 0


def test_a_later_releases_database_is_refused(new_database):
    with open_database(ServerSettings.load()).begin() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(InfrastructureError, match="later release"):
        open_database(ServerSettings.load())


def test_a_file_that_is_no_database_is_refused_and_kept(configure, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("not a database " * 100)
    configure(DATABASE_URL=f"sqlite:///{notes}")
    with pytest.raises(InfrastructureError, match="not a database"):
        open_database(ServerSettings.load())
    assert notes.read_text() == "not a database " * 100


def test_a_database_from_before_follow_ups_keeps_its_jobs(tmp_path):
    url, config = sqlite_url(tmp_path / "old.db"), Config()
    config.set_main_option("script_location", "bot.store:migrations")
    with create_engine(url).begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "0001")
        jobs = Table("jobs", MetaData(), autoload_with=connection)
        blank = {"created_at": now(), "held_until": now(), "state": "queued", "requester": "", "report": {}}
        zeros = dict.fromkeys(["attempt", "failures", "issue_id", "unusable", "retracted", "has_logs"], 0)
        connection.execute(jobs.insert(), [{**blank, **zeros, "priority": each} for each in (0, 1, 2)])
    with connect(url)() as session:
        kept = [(Priority(row.priority).name, row.follows) for row in session.scalars(select(JobRow))]
    assert kept == [("MAINTAINER", None), ("AUTHOR", None), ("BACKFILL", None)]
