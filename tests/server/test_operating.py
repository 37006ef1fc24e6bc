"""What an operator does and sees."""

import json
import logging
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import select, text

from bot.settings import StoreSettings
from bot.store.database import engine_of, open_database
from bot.store.tables import DeliveryRow, IssueRow, JobRow, Row, TrialRow
from bot.tasks.dispatch import CATCH_UP, TIDY
from testkit.samples import BODY, ERROR, LOG, REPOSITORY, VERDICT, fenced, opened, signed
from workers.errors import UnusableInputError
from workers.schema.protocol import Presence

PRIVATE = "a-private-word"


RESET_BY_RESTORE = ("missing_since", "reread_at")


def everything(bot):
    with bot.database() as session:
        return {
            table.name: session.execute(
                select(*(column for column in table.c if column.name not in RESET_BY_RESTORE)).order_by(
                    *table.primary_key
                )
            ).all()
            for table in Row.metadata.sorted_tables
        }


def metrics(bot, **request):
    families = text_string_to_metric_families(bot.http.get("/metrics", **request).text)
    samples = (sample for family in families for sample in family.samples)
    return {
        (each.name.removeprefix("compile_triage_"), *each.labels.values()): each.value for each in samples
    }


def test_pausing_holds_every_write_back_and_loses_none(bot, github, operate):
    operate("pause")
    issue = bot.triaged()
    comment = github.say(issue, "/triage help")
    bot.tick_later()
    assert (github.writes, bot.row(JobRow).state) == ([], "done")
    assert json.loads(operate("status", "--json"))["paused"]
    operate("resume")
    bot.tick()
    assert VERDICT in issue.verdict
    assert comment.reactions == {"+1"}


def test_a_command_in_a_shell_without_the_bots_settings_says_so(operate):
    with pytest.raises(UnusableInputError, match="no bot has run in"):
        operate("pause")


def test_erasing_leaves_nothing_of_the_issue_and_all_of_the_others(bot, github, operate):
    kept, erased = bot.triaged(), bot.triaged(BODY.replace("print(", f"print('{PRIVATE}', "))
    github.say(erased, f"/triage run\n/triage {PRIVATE}\n{fenced(f'import torch  # {PRIVATE}')}")
    bot.work()
    github.say(erased, "not yet read")
    bot.http.post("/webhook", **signed(github.log[-1].payload, "issue_comment", github.outbox.pop().guid))
    operate("erase", erased.source.upper())
    bot.tick(CATCH_UP)
    assert PRIVATE not in str([list(row) for rows in everything(bot).values() for row in rows])
    url = engine_of(bot.database).url
    files = [] if url.host else Path(url.database).parent.iterdir()
    # In another process: closing a file here would drop this one's SQLite locks on it.
    assert PRIVATE.encode() not in subprocess.check_output(["cat", "/dev/null", *files])
    assert (bot.row(IssueRow).source, len(bot.rows(JobRow))) == (kept.source, 1)
    with pytest.raises(UnusableInputError, match="nothing is stored"):
        operate("erase", erased.source)


def test_old_logs_go_and_the_verdict_stays(make_bot, github):
    bot = make_bot(KEEP_LOGS_DAYS=7)
    issue = bot.triaged()
    bot.triaged("Not ours.", "A typo")
    before = issue.verdict
    bot.let_pass(days=6)
    bot.tick(TIDY)
    assert LOG in str(bot.row(JobRow).findings)
    bot.let_pass(days=2)
    bot.tick(TIDY)
    assert LOG not in str(bot.row(JobRow).findings)
    assert bot.rows(DeliveryRow) == bot.rows(TrialRow) == []
    assert bot.row(IssueRow).source == issue.source
    github.unsay(issue, issue.verdicts[0])
    bot.listen()
    assert issue.verdict == before


@pytest.mark.parametrize("into", ["sqlite", "postgresql"])
def test_a_backup_restores_into_either_database(
    make_bot, github, operate, configure, postgres, tmp_path, into
):
    bot = make_bot()
    github.say(bot.triaged(), "/triage mute")
    waiting = bot.queued()
    operate("backup", file := tmp_path / "backup.db")
    assert file.stat().st_mode & 0o077 == 0
    with pytest.raises(UnusableInputError, match="in use"):
        operate("restore", file)
    url = postgres.new_database() if into == "postgresql" else ""
    configure(HOME=tmp_path / "new", DATABASE_URL=url)
    operate("restore", file)
    restored = make_bot(open_database(StoreSettings.load()))
    assert everything(restored) == everything(bot)
    assert VERDICT in restored.triaged().verdict
    assert VERDICT in waiting.verdict


def test_backups_refuse_the_wrong_file(bot, operate, configure, tmp_path):
    operate("backup", file := tmp_path / "backup.db")
    with pytest.raises(UnusableInputError, match="overwrites nothing"):
        operate("backup", file)
    (cut := tmp_path / "cut.db").write_bytes(file.read_bytes()[:20_000])
    for wrong, cause in [
        (__file__, "not written by"),
        (tmp_path / "none", "No such file"),
        (cut, "malformed"),
    ]:
        with pytest.raises(UnusableInputError, match=cause):
            operate("restore", wrong)


def test_backfill_takes_up_old_issues_at_its_pace_and_once(bot, github, operate):
    taken = bot.triaged()
    old = [github.open_issue(labels=["regression"]) for _ in range(3)]
    github.unlabel(old[0], "regression")
    github.open_issue(state="closed")
    github.open_issue(is_pull_request=True)
    for _ in range(100):
        github.open_issue("Not ours.", "A typo")
    github.outbox.clear()
    assert operate("backfill", REPOSITORY, "--dry-run", "--label", "regression").endswith(
        "2 would be scheduled.\n"
    )
    assert "2 scheduled" in operate(
        "backfill", f"https://github.com/{REPOSITORY}/", "--per-hour", 6, "--limit", 2
    )
    assert "1 scheduled" in operate("backfill", REPOSITORY.lower(), "--per-hour", 6)
    due = [row.due_at for row in bot.rows(DeliveryRow) if row.event == "backfill"]
    assert [round((later - sooner).total_seconds() / 60) for sooner, later in pairwise(due)] == [10, 10]
    bot.tick()
    bot.work()
    assert [bool(issue.verdicts) for issue in old] == [False, False, True]
    bot.tick_later()
    new = bot.queued()
    assert bot.claim().job_id == bot.rows(JobRow)[-1].id
    bot.work()
    assert [issue for issue in github.issues.values() if issue.verdicts] == [taken, *old]
    assert "regression" not in old[0].labels
    assert new.comments == []


@pytest.mark.parametrize(
    ("name", "cause"), [("other/models", "OWNERS"), ("acme/none", "not installed"), ("acme", "owner/repo")]
)
def test_backfill_names_what_is_wrong_with_a_repository(operate, name, cause):
    with pytest.raises(UnusableInputError, match=cause):
        operate("backfill", name)


def test_health_tells_of_each_part(bot):
    def health():
        answer = bot.http.get("/healthz")
        return (
            answer.status_code,
            answer.json["status"],
            [name for name, part in answer.json.items() if part == "down"],
        )

    assert health() == (200, "degraded", ["control", "runners"])
    bot.tick()
    bot.client.show_presence(Presence(name="gpu", device="cuda"))
    assert health() == (200, "ok", [])
    bot.queued()
    assert health() == (200, "degraded", ["runners"])
    bot.client.show_presence(Presence(name="cpu", device="cpu"))
    assert health() == (200, "ok", [])
    bot.let_pass(minutes=5)
    assert health() == (200, "degraded", ["control", "runners"])
    with bot.database.begin() as session:
        session.execute(text("ALTER TABLE deliveries RENAME TO elsewhere"))
    try:
        assert health()[:2] == (503, "down")
        assert metrics(bot)["up", "database"] == 0
        assert bot.http.post("/webhook", **signed(opened())).status_code == 503
    finally:
        with bot.database.begin() as session:
            session.execute(text("ALTER TABLE elsewhere RENAME TO deliveries"))


def test_metrics_count_the_record_and_name_nobody(make_bot):
    bot = make_bot(OPERATOR_TOKEN=(token := "the-operators-token"))
    bot.triaged(ERROR)
    bot.queued()
    bot.deliver({"action": "opened"})
    bot.http.post("/webhook", data="unsigned")
    found = metrics(bot, headers={"Authorization": f"Bearer {token}"})
    keys = [("verdicts", "needs-repro"), ("queued_jobs", "cpu"), ("issues", "published"), ("failures",)]
    assert [found[key] for key in [*keys, ("webhook_seconds_count", "401"), ("up", "broker")]] == [1] * 6
    assert found["webhook_seconds_count", "202"] == len(bot.rows(DeliveryRow))
    assert "acme" not in str(found).lower()


def test_each_line_about_a_job_carries_its_delivery_and_its_id(bot, github, caplog):
    caplog.set_level(logging.INFO)
    bot.triaged()
    about = [record for record in caplog.records if "job 1" in record.message]
    assert {"bot.store.job_leases", "workers.daemon.attempt", "bot.tasks.publish"} <= {
        record.name for record in about
    }
    assert all(f"delivery {github.log[0].guid}" in record.message for record in about)
