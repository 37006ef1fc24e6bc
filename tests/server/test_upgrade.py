"""A home that release 0.1.0 made: `homes` has its database as SQL, and what GitHub then held."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import MetaData, create_engine, func, select

from bot.store.database import connect, sqlite_url
from bot.store.runners import name_of_token
from bot.store.tables import IssueRow, JobRow
from bot.tasks.dispatch import CONFIRM, REREAD
from testkit.github_world import Issue, Post
from testkit.samples import REPOSITORY, VERDICT
from tests.server.test_sweep import swept
from tests.sweep.releases import Index

HOME = Path(__file__).parent / "homes" / "0.1.0"
HELD = json.loads(Path(f"{HOME}.json").read_text())
STATUSES = ["reproduced", "reproduced", "retracted", "needs-repro", "reproduced"]


def copy_to_postgres(source_url, url):
    config, old, new = Config(), MetaData(), MetaData()
    config.set_main_option("script_location", "bot.store:migrations")
    with create_engine(source_url).connect() as source, create_engine(url).begin() as target:
        config.attributes["connection"] = target
        command.upgrade(config, "0002")
        old.reflect(source)
        new.reflect(target)
        for table in new.sorted_tables:
            rows = [row._asdict() for row in source.execute(select(old.tables[table.name]))]
            for row in rows if table.name != "alembic_version" else []:
                target.execute(
                    table.insert().values({key: each for key, each in row.items() if each is not None})
                )
            if "id" in table.c:
                target.execute(
                    select(func.setval(func.pg_get_serial_sequence(table.name, "id"), func.max(table.c.id)))
                )


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path, postgres, github):
    for fields in HELD["issues"]:
        issue = Issue(**fields | {"comments": [Post(**each) for each in fields["comments"]]})
        issue.labels = list(issue.labels)
        github.issues[issue.repository, issue.number] = issue
        github.id_of(issue.repository)
    github.private.add("Acme/secret")
    github.skip_past(max(issue.updated_at for issue in github.issues.values()))
    with closing(sqlite3.connect(tmp_path / "old.db")) as old:
        # As if a script had printed a NUL, which that release stored.
        old.executescript(Path(f"{HOME}.sql").read_text().replace('"output": "', '"output": "\\u0000'))
        with old:  # or a night has been missed since the home was made, and a sweep begins
            old.execute("UPDATE marks SET at = datetime('now') WHERE name = 'swept'")
    url = sqlite_url(tmp_path / "old.db")
    if request.param == "postgresql":
        copy_to_postgres(url, url := postgres.new_database())
    return connect(url)


def test_it_opens_with_every_verdict_mute_token_and_sweep(bot, github):
    bot.tick(CONFIRM, REREAD)
    assert github.writes == ["edit_comment"]  # the one that showed a token
    assert "hf_" not in bot.stored_text() + github.issues[REPOSITORY, 5].verdict
    pages = [bot.http.get(f"/api/issues/{REPOSITORY}/{number}").json for number in range(1, 6)]
    assert [page["status"] for page in pages] == STATUSES
    assert [page["is_muted"] for page in pages] == [False, True, False, False, False]
    assert {job.text_state for job in bot.rows(JobRow)} == {"current"}
    assert VERDICT in bot.http.get(f"/issues/{REPOSITORY}/1").text
    found = bot.http.get("/api/issues?q=torch._dynamo.exc.Unsupported:&first_bad=2.5.1").json["issues"]
    assert [each["number"] for each in found] == [5, 2, 1]
    assert bot.http.get("/issues/Acme/secret/1").status_code == 404
    assert [each["versions"] for each in bot.http.get("/api/sweeps").json["sweeps"]] == [["torch 2.5.2"]]
    with bot.database() as session:
        assert name_of_token(session, HELD["token"]) == "gpu-1"

    swept(bot, Index("2.4.1+ 2.5.1x 2.5.2x"), "2.6.0+")
    fixed = [issue.source for issue in github.issues.values() if "fixed in 2.6.0" in issue.verdict]
    assert fixed == [f"{REPOSITORY}#1", f"{REPOSITORY}#5", "Acme/secret#1"]


def test_its_private_repository_is_not_taken_for_a_new_one_of_that_name(bot, github):
    github.delete_repository("Acme/secret")
    github.outbox.clear()
    new = bot.triaged(repository="Acme/secret", title="torch.compile breaks anew")
    assert VERDICT in new.verdict
    assert len([row for row in bot.rows(IssueRow) if row.repository.name == "Acme/secret"]) == 1
    assert len(bot.rows(IssueRow)) == len(HELD["issues"]) + 1
    assert bot.http.get("/api/issues/Acme/secret/1").json["title"] == new.title
