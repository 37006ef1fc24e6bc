"""Homes that the released commits make, with their own code, are backed up, upgraded and restored whole."""

import json
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
from sqlalchemy import MetaData, delete, select

from bot.store.database import connect, engine_of, new_engine, revision_of, sqlite_url
from bot.store.jobs import trials_of
from bot.store.summaries import INDEX
from bot.store.tables import JobRow, Row
from testkit.deployment import environment
from testkit.processes import ROOT

MAKE_HOME = Path(__file__).parent / "homes" / "make_home.py"
FIRST, SECOND = "bdcb9aa", "f1fa2d4"
BOTH = f"{FIRST}, upgraded by {SECOND}"
KINDS = ("sqlite", "postgresql")
# What a restore sets on purpose: it reads each issue again, and may pause posting and suspend tokens.
SET_BY_RESTORE = {"issues.missing_since", "issues.reread_at", "journals", "marks", "suspended_tokens"}
# What an upgrade converts, empties or makes anew.
SET_BY_UPGRADE = {"deliveries.payload", "jobs.findings", "trials.trial", "summaries", "boundaries"}
SET_BY_UPGRADE |= {"regressions.probes"}  # test_upgrade.py follows these names into their new place


@dataclass
class Home:
    folder: Path
    url: str

    def step(self, *command):
        return {"folder": str(self.folder), "url": self.url, "command": list(map(str, command))}


def run_release(commit, steps, folder):
    folder.mkdir()
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"this test needs the history of the repository: {archive.stderr}"
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    variables = environment({}) | {"PYTHONPATH": str(folder)}
    subprocess.run([sys.executable, MAKE_HOME, json.dumps(steps)], cwd=folder, env=variables, check=True)


@pytest.fixture(scope="module")
def homes(postgres, tmp_path_factory):
    """By release and kind of database. The home of BOTH is one that the first release restored itself."""
    made = {}
    for name in (FIRST, SECOND, BOTH):
        for kind in KINDS:
            folder = tmp_path_factory.mktemp("home")
            url = postgres.new_database() if kind == "postgresql" else str(sqlite_url(folder / "triage.db"))
            made[name, kind] = Home(folder, url)
    steps = {FIRST: [], SECOND: []}
    for kind in KINDS:
        for commit in steps:
            home = made[commit, kind]
            steps[commit] += [home.step("fill"), home.step("backup", home.folder / "by-the-release.db")]
        steps[FIRST].append(made[BOTH, kind].step("restore", made[FIRST, kind].folder / "by-the-release.db"))
        steps[SECOND].append(made[BOTH, kind].step("retry"))  # which migrates
    checkouts = tmp_path_factory.mktemp("releases")
    for commit, its_steps in steps.items():
        run_release(commit, its_steps, checkouts / commit)
    return made


@cache
def schema_of(url, revision):
    """Reading a schema takes longer than reading its rows, and only a migration changes it."""
    engine, schema = new_engine(url), MetaData()
    schema.reflect(engine, only=lambda name, _: not name.startswith((INDEX, "alembic")))
    engine.dispose()
    return schema


def columns_of(url, without=frozenset()):
    """Every stored value, by table and column, in the order of the rows' keys."""
    engine, columns = new_engine(url), {}
    with engine.connect() as connection:
        for table in schema_of(url, revision_of(connection)).tables.values():
            rows = connection.execute(select(table).order_by(*table.primary_key)).mappings().all()
            for column in table.columns:
                name = f"{table.name}.{column.name}"
                if not (column.name == INDEX or {table.name, name} & without):
                    columns[name] = [row[column] for row in rows]
    engine.dispose()
    return columns


@pytest.mark.parametrize("release", [FIRST, SECOND, BOTH])
def test_every_row_outlasts_backup_restore_and_upgrade(release, homes, database, configure, operate):
    home = homes[release, engine_of(database).name]
    spare = engine_of(database).url.render_as_string(hide_password=False)

    def restored(backup):
        with database.begin() as session:
            for table in reversed(Row.metadata.sorted_tables):
                session.execute(delete(table))
        configure(HOME=home.folder / "spare", DATABASE_URL=spare)
        operate("restore", backup)
        return columns_of(spare, SET_BY_RESTORE)

    configure(HOME=home.folder / "home", DATABASE_URL=home.url)
    as_released = columns_of(home.url, {"journals"})
    assert len(as_released["issues.id"]) == 7 and as_released["checks.id"] and as_released["notices.id"]
    assert json.loads(operate("status", "--json"))["deliveries"]["pending"] == 1
    operate("backup", home.folder / "before.db")
    assert columns_of(home.url, {"journals"}) == as_released

    upgraded_database = connect(home.url)
    upgraded = columns_of(home.url)
    for name, values in as_released.items():
        if {name, name.partition(".")[0]}.isdisjoint(SET_BY_UPGRADE):
            assert upgraded[name] == values, name
    assert upgraded["deliveries.payload"][-1] == as_released["deliveries.payload"][-1] != b""
    assert {type(payload) for payload in upgraded["deliveries.payload"]} == {bytes}
    assert upgraded["summaries.status"] == as_released["summaries.status"]
    with upgraded_database() as session:  # among them is one whose trace the release damaged
        trials = [
            trial for job_id in session.scalars(select(JobRow.id)) for trial in trials_of(session, job_id)
        ]
    assert len(trials) == len(as_released["trials.trial"])
    operate("backup", home.folder / "after.db")

    expected = columns_of(home.url, SET_BY_RESTORE)
    for backup in sorted({*home.folder.glob("*.db")} - {home.folder / "triage.db"}):
        assert restored(backup) == expected, backup.name
    engine_of(upgraded_database).dispose()
