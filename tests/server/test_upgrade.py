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
from bot.store.sweeps import rounds, schedule
from bot.store.tables import CheckRow, IssueRow, JobRow, RegressionRow
from bot.tasks.dispatch import CONFIRM, REREAD
from testkit.fake_executor import error, failing, passing
from testkit.github_world import Issue, Post
from testkit.samples import REPOSITORY, SCRIPT, VERDICT
from tests.server.test_sweep import swept, told
from tests.sweep.releases import Index

HOME = Path(__file__).parent / "homes" / "0.1.0"
HELD = json.loads(Path(f"{HOME}.json").read_text())
STATUSES = ["reproduced", "reproduced", "retracted", "needs-repro", "reproduced"]
# As that release wrote them: a probe that has passed, one that never has, and a regression that waits.
PROBE_ROWS = """
INSERT INTO checks (created_at, state, attempt, failures, probe, device, environment, checked_at, watch,
    trials)
SELECT datetime('now'), 'idle', 1, 0, column1, 'cpu', 'probes', datetime('now'), column2, '{}' FROM (VALUES
    ('family a', '{"good": {"python": "3.11", "device": "cpu", "packages": {"torch": "2.4.1"}}, "start": null,
        "hindrance": null, "seen": {"torch": ["2.5.1"]}, "reported": []}'),
    ('family c', '{"good": null, "start": null, "hindrance": "torch 2.4.1: KeyError"}'));
INSERT INTO regressions (created_at, state, due_at, attempt, failures, unfinished, repository, probes,
    regression)
SELECT datetime('now'), 'pending', datetime('now'), 0, 0, 0, 'Acme/models', '["family a", "family b"]',
    json_object('job', json(job), 'findings', json(findings)) FROM jobs WHERE id = 1;
"""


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


@pytest.fixture
def more_rows():
    return ""


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path, postgres, github, more_rows):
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
        old.executescript(more_rows)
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


@pytest.mark.parametrize("more_rows", [PROBE_ROWS], ids=["probes"])
def test_its_probes_keep_their_state_and_their_regression_is_filed_once(make_bot, github, monkeypatch):
    for module in (schedule, rounds):
        monkeypatch.setattr(module, "probes", lambda device: dict.fromkeys(["family a", "family b"], SCRIPT))
    bot = make_bot(SWEEP_TRACKER=REPOSITORY)
    assert told(bot)["probe: family c, not watched"] == "torch 2.4.1: KeyError"
    bot.tick_later()
    issue = github.issues[REPOSITORY, 6]
    assert "`family a`\n- `family b`" in issue.body and VERDICT in issue.verdict

    index = Index("2.4.1+ 2.5.1x 2.5.2x")
    failure = bot.row(RegressionRow).regression["failures"]["family a"]
    known = failing(error(chain=[failure["type"]], message=failure["message"]))
    index.behave = lambda each: known if index.by_mark(each).compiled.error else passing()
    swept(bot, index)
    assert len(bot.rows(RegressionRow)) == 1
    with bot.database() as session:
        state = session.scalar(select(CheckRow.watch).filter_by(probe="family a"))
    assert state["good"]["packages"] == {"torch": "2.4.1"}


def test_its_private_repository_is_not_taken_for_a_new_one_of_that_name(bot, github):
    github.delete_repository("Acme/secret")
    github.outbox.clear()
    new = bot.triaged(repository="Acme/secret", title="torch.compile breaks anew")
    assert VERDICT in new.verdict
    assert len([row for row in bot.rows(IssueRow) if row.repository.name == "Acme/secret"]) == 1
    assert len(bot.rows(IssueRow)) == len(HELD["issues"]) + 1
    assert bot.http.get("/api/issues/Acme/secret/1").json["title"] == new.title
