"""A restore undoes no revoke and no erase, and a backup changes nothing of an earlier release's database."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import MetaData, select

from bot.cli.triage_io import EarlierVerdicts
from bot.store.columns import now
from bot.store.database import engine_of, migrate, new_engine, revision_of, sqlite_url
from bot.store.tables import IssueRow, JobRow, Row
from bot.tasks.dispatch import CATCH_UP, REREAD
from testkit.samples import BODY, REPOSITORY, VERDICT
from workers.schema.protocol import HEADER, our_version
from workers.schema.triage import Findings

PRIVATE = "a-private-word"
PRIVATE_BODY = BODY.replace("print(", f"print('{PRIVATE}', ")


def accepts(bot, token):
    headers = {"Authorization": f"Bearer {token.strip()}", HEADER: our_version()}
    answer = bot.http.post("/runner/presence", json={"name": "runner", "device": "cpu"}, headers=headers)
    return {200: True, 401: False}[answer.status_code]


def all_rows(bot):
    with bot.database() as session:
        return str(
            [list(row) for table in Row.metadata.sorted_tables for row in session.execute(select(table))]
        )


@pytest.mark.parametrize("lost", ["home", "backups", "the home of the commands"])
def test_what_was_taken_back_after_a_backup_stays_so(
    bot, github, operate, configure, restore, backup, tmp_path, lost
):
    revoked, kept = operate("tokens", "add", "revoked"), operate("tokens", "add", "kept")
    in_backup, other = bot.triaged(PRIVATE_BODY), bot.triaged()
    operate("backup", backup)
    copy = shutil.copy(backup, tmp_path / "copy.db")
    later = bot.triaged(PRIVATE_BODY)
    if lost == "the home of the commands":
        configure(HOME=tmp_path / lost)
    operate("tokens", "revoke", "revoked")
    operate("erase", in_backup.source)
    operate("erase", later.source)
    shutil.rmtree(tmp_path / lost)
    github.requests.clear()

    restored = restore(copy)
    restored.tick(CATCH_UP)
    restored.work()
    assert (accepts(restored, revoked), accepts(restored, kept)) == (False, True)
    assert [issue.source for issue in restored.rows(IssueRow)] == [other.source]
    assert PRIVATE not in all_rows(restored) and github.writes == []
    assert VERDICT in restored.triaged().verdict


def test_an_issue_erased_under_a_later_name_stays_erased_through_two_restores(
    bot, github, operate, restore, backup
):
    bot.triaged(PRIVATE_BODY)
    operate("backup", backup)
    renamed = restore(backup)
    github.rename(REPOSITORY, "Acme/renamed")
    renamed.listen()
    operate("erase", "Acme/renamed#1")
    assert PRIVATE not in all_rows(restore(backup, home="third"))


def test_an_issue_taken_up_again_after_its_erasure_is_restored(bot, github, operate, restore, backup):
    operate("erase", (issue := bot.triaged()).source)
    github.say(issue, "/triage run")
    bot.work()
    operate("backup", backup)
    assert restore(backup).row(IssueRow).source == issue.source


def test_with_only_a_copy_of_the_journal_nothing_is_trusted_until_the_operator_says_so(
    bot, github, operate, restore, backup, tmp_path
):
    revoked, kept = operate("tokens", "add", "revoked"), operate("tokens", "add", "kept")
    operate("backup", backup)
    elsewhere = shutil.copytree(backup.parent, tmp_path / "elsewhere")
    operate("tokens", "revoke", "revoked")
    for folder in (backup.parent, tmp_path / "home"):
        shutil.rmtree(folder)

    restored = restore(elsewhere / backup.name)
    issue = restored.triaged()
    assert (accepts(restored, revoked), accepts(restored, kept), issue.comments) == (False, False, [])
    assert "token kept, suspended" in operate("status")
    operate("tokens", "confirm", "kept")
    operate("resume")
    restored.tick()
    assert (accepts(restored, revoked), accepts(restored, kept)) == (False, True)
    assert VERDICT in issue.verdict


def test_a_cookie_that_signed_out_opens_nothing_even_after_a_restore(
    make_bot, github, operate, restore, backup
):
    def opens(bot, cookie):
        (browser := bot.http.application.test_client()).set_cookie("compile_triage", cookie)
        return browser.get(f"/api/issues/{REPOSITORY}/1").status_code == 200

    def sign_in(browser):
        browser.post("/sign-in", data={"token": "x" * 16})
        return browser.get_cookie("compile_triage").value

    github.private.add(REPOSITORY)
    bot = make_bot(OPERATOR_TOKEN="x" * 16)
    bot.triaged()
    cookies = [sign_in(bot.http), sign_in(bot.http), sign_in(bot.http.application.test_client())]
    assert [opens(bot, cookie) for cookie in cookies] == [False, True, True]
    operate("backup", backup)
    bot.http.post("/sign-out")
    assert [opens(make_bot(), cookie) for cookie in cookies] == [False, False, True]
    bot.let_pass(days=31)
    assert not opens(bot, cookies[2])
    assert not opens(restore(backup), cookies[1])


def test_backup_and_status_leave_an_earlier_releases_database_as_it_is(
    database, postgres, configure, operate, restore, backup, tmp_path
):
    url = (
        postgres.new_database() if engine_of(database).name == "postgresql" else sqlite_url(tmp_path / "old")
    )
    migrate(old := new_engine(url), "0001")
    (schema := MetaData()).reflect(old)
    moment = now()
    with old.begin() as connection:
        for table, values in {
            "repositories": {"id": 1, "key": "acme/models", "name": REPOSITORY},
            "issues": {"id": 1, "repository_id": 1, "number": 7, "state": "published"},
            "jobs": {"issue_id": 1, "state": "queued", "priority": 2, "report": {"title": "é"}},
            "tokens": {"name": "gpu"},
        }.items():
            required = [
                column for column in schema.tables[table].c if not column.nullable and column.name != "id"
            ]
            blanks = {
                column.name: moment if column.name.endswith(("_at", "_until")) else column.type.python_type()
                for column in required
                if column.name not in values
            }
            connection.execute(schema.tables[table].insert().values(blanks | values))
    configure(DATABASE_URL=url)

    assert json.loads(operate("status", "--json"))["jobs"] == {"queued": 1}
    assert operate("tokens", "list").startswith("gpu")
    assert EarlierVerdicts(None, use_database=True).relatives(Findings(status="reproduced"), None) == []
    operate("backup", backup)
    with old.connect() as connection, closing(sqlite3.connect(backup)) as file:
        assert revision_of(connection) == "0001"
        assert file.execute("SELECT * FROM alembic_version").fetchall() == [("0001",)]
        assert file.execute("SELECT findings FROM jobs").fetchall() == [(None,)]
    job = restore(backup).row(JobRow)
    assert (job.priority, job.report, job.created_at) == (3, {"title": "é"}, moment)
    assert "suspended" not in operate("tokens", "list")


@pytest.mark.parametrize("taken_back", ["edit", "delete", "retract"])
def test_what_people_took_back_after_a_backup_stays_so_without_its_event(
    bot, github, operate, restore, backup, taken_back
):
    issue, other = bot.triaged(PRIVATE_BODY), bot.triaged()
    operate("backup", backup)
    if taken_back == "edit":
        github.edit(issue, BODY)
    elif taken_back == "delete":
        github.change(issue, "deleted", deleted=True)
    else:
        github.say(issue, "/triage retract")
    bot.work()
    github.log.clear()

    restored = restore(backup)
    assert PRIVATE not in restored.public_text()
    restored.tick(REREAD)
    assert PRIVATE not in restored.public_text()
    assert taken_back == "delete" or PRIVATE not in issue.verdict
    assert VERDICT in restored.http.get(f"/issues/{REPOSITORY}/{other.number}").text


@pytest.mark.parametrize("commands", [["pause"], ["pause", "resume"]])
def test_a_pause_since_the_backup_outlasts_the_restore(bot, operate, restore, backup, commands):
    bot.triaged()
    operate("backup", backup)
    for command in commands:
        operate(command)
    assert bool(restore(backup).triaged().comments) == ("resume" in commands)
