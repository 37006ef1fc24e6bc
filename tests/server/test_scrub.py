"""Tests `compile-triage scrub` on a local GitHub and on files."""

import errno
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from bot.cli.main import app
from bot.cli.processes import command_line
from testkit import samples
from testkit.fake_executor import FakeExecutor, error, failing, passing, releases
from testkit.github_server import BAD_GATEWAY
from testkit.processes import wait_until
from workers.errors import DiskFullError, InfrastructureError, UnusableInputError
from workers.schema.triage import Cell
from workers.search.executor import Experiment
from workers.sweep.shared_executor import BacklogExecutor

BAD = {"sin": ["2.5.1"], "cos": ["2.5.1", "2.6.0"], "tan": []}
TOKEN = "a-users-token"


def body(function, comment=""):
    script = samples.SCRIPT.replace("x + 1", f"x.{function}()") + comment
    return f"{samples.fenced(script)}\n\nPyTorch version: 2.5.1"


class Machine(FakeExecutor):
    """A fake Runner."""

    def __init__(self):
        super().__init__(self._run, torch=releases(["2.4.1", "2.5.1", "2.6.0"]))
        self.trials, self.mirrors, self.breaks_after = SimpleNamespace(limits=None), {}, None
        self.faults = {}  # by function: what each trial of a script with it raises

    def _run(self, experiment):
        if self.breaks_after is not None and len(self.experiments) > self.breaks_after:
            raise DiskFullError("the disk is full")
        [function] = [name for name in BAD if f"x.{name}" in experiment.script]
        if function in self.faults:
            raise self.faults[function]
        is_bad = experiment.cell.packages["torch"] in BAD[function]
        return failing(error(message=f"cannot trace {function}")) if is_bad else passing()

    def signed(self, findings):
        return findings

    def investigate(self, job, on_progress):
        from workers.search.investigate import investigate

        return investigate(job, self, on_progress)

    def follow_up(self, asked, job, on_progress):
        raise InfrastructureError("the mirror can't be fetched")

    def prepare_for(self, matrix, continues):
        pass

    def close(self):
        pass


@pytest.fixture
def machine(monkeypatch, configure, github):
    machine = Machine()
    monkeypatch.setattr("workers.execution.runner.Runner", lambda *arguments, **options: machine)
    monkeypatch.setenv("GITHUB_TOKEN", TOKEN)
    github.tokens[TOKEN] = {"issues": "write"}
    for text in (body("sin"), body("cos"), body("cos", "# again\n"), body("tan"), samples.ERROR):
        github.open_issue(text, labels=["oncall: pt2"])
    github.open_issue(body("sin"))
    github.open_issue(body("sin"), labels=["oncall: pt2"], is_pull_request=True)
    github.open_issue(body("sin"), labels=["oncall: pt2"], state="closed")
    return machine


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def scrub(*flags, source=samples.REPOSITORY):
    return [json.loads(line) for line in run("scrub", source, "--json", *flags).splitlines()]


def test_a_backlog_is_sorted_into_groups_with_the_verdicts_of_triage(machine, github, tmp_path):
    lines = scrub("--label", "oncall: pt2", "--html", tmp_path / "page.html")
    assert [(line["number"], line["group"]) for line in lines] == [
        *((5, "not-runnable"), (4, "no-bug")),
        *((3, "duplicate"), (2, "failing"), (1, "fixed")),
    ]
    assert lines[2]["duplicates"][0]["source"] == f"{samples.REPOSITORY}#2" and github.writes == []
    alone = json.loads(run("triage", f"{samples.REPOSITORY}#1", "--json"))
    assert set(lines[-1]) == {*alone, "number", "group"} and lines[-1]["comment"] == alone["comment"]
    assert "Likely duplicates: 1" in (tmp_path / "page.html").read_text()
    assert "Fixed: 2; Still failing: 1" in run("scrub", f"{github.address}/{samples.REPOSITORY}/issues")


def test_it_goes_on_where_it_stopped_and_runs_again_what_a_new_release_outdates(machine):
    whole = scrub()
    needed = len(machine.experiments)
    machine.experiments, machine.breaks_after = [], 20
    with pytest.raises(InfrastructureError):
        scrub("--again")
    machine.experiments, machine.breaks_after = [], None
    assert [line["comment"] for line in scrub()] == [line["comment"] for line in whole]
    assert 0 < len(machine.experiments) <= needed - 20
    machine.experiments.clear()
    scrub()
    assert machine.experiments == []
    machine.offered["torch"] = releases(["2.4.1", "2.5.1", "2.6.0", "2.7.0"])
    assert {line["fixed_in"] for line in scrub("--limit", 5) if line["status"] == "reproduced"} == {
        "2.6.0",
        "2.7.0",
    }


def test_a_files_bad_line_costs_no_other_its_verdict_and_its_text_stays_text(machine, tmp_path):
    hostile = "<script>alert(1)</script> [red]\x1b[2J torch.compile"
    issues = [
        {"title": hostile, "body": body("sin"), "number": 9, "labels": [{"name": "Bug"}]},
        {"title": "b", "body": body("cos"), "number": "x"},
    ]
    (source := tmp_path / "issues.jsonl").write_text("\n".join([*map(json.dumps, issues), "{broken"]))
    lines = scrub("--html", tmp_path / "page.html", source=source)
    assert [(line["number"], line.get("status"), line.get("line")) for line in lines] == [
        *((9, "reproduced", None), (None, "reproduced", None)),
        (None, None, 3),
    ]
    assert "<script>alert" not in (tmp_path / "page.html").read_text()
    table = run("scrub", source, "--label", "bug")
    assert "[red]" in table and "\x1b" not in table and "failing" not in table


def test_a_repeated_line_counts_once_and_a_file_with_no_issue_is_refused(machine, tmp_path):
    line = json.dumps({"title": "torch.compile", "body": body("sin"), "number": 9})
    (source := tmp_path / "issues.jsonl").write_text(f"{line}\n{line}\n")
    assert [each["number"] for each in scrub(source=source)] == [9]
    assert scrub("--state", "closed", source=source) == []
    source.write_text(line, encoding="utf-16")
    with pytest.raises(UnusableInputError, match=r"no line is an issue.*UTF-16"):
        scrub(source=source)


def outcomes(lines):
    return {line["number"]: line.get("status") or line["error"] for line in lines}


def test_a_wheel_that_cannot_be_downloaded_costs_one_issue_its_verdict_until_it_can(machine):
    whole = outcomes(scrub())
    machine.faults["tan"] = InfrastructureError("the download of helper==1.0 keeps failing")
    assert outcomes(scrub("--again")) == whole | {4: "the download of helper==1.0 keeps failing"}
    assert "helper==1.0" in run("scrub", samples.REPOSITORY)
    machine.faults.clear()
    machine.experiments.clear()
    assert outcomes(scrub()) == whole
    assert all("x.tan" in experiment.script for experiment in machine.experiments)


def test_a_machine_that_can_run_nothing_ends_with_status_1(machine):
    machine.faults = dict.fromkeys(BAD, InfrastructureError("the package index is down"))
    result = CliRunner().invoke(app, ["scrub", samples.REPOSITORY, "--json"], catch_exceptions=False)
    assert (result.exit_code, result.stdout.count("index is down")) == (1, 5)


def test_a_failed_follow_up_or_list_of_comments_costs_no_other_verdict(machine, github):
    github.say(github.issues[samples.REPOSITORY, 4], "Same here.")
    github.faults_before["list_comments"].append(BAD_GATEWAY)
    lines = {line["number"]: line for line in scrub("--cause")}
    assert "#4: GitHub answered 502" in lines[None]["error"]
    assert (lines[1]["status"], lines[1]["error"]) == ("reproduced", "the mirror can't be fetched")


@pytest.mark.parametrize("damage", [b"", b'{"status": "repro', bytes(64)], ids=["emptied", "cut", "zeros"])
def test_work_whose_file_is_damaged_is_done_again(machine, tmp_path, damage):
    whole = outcomes(scrub())
    files = list((tmp_path / "home/scrub").iterdir())
    assert {file.suffix for file in files} == {".Issue", ".Findings"}
    for file in files:
        file.write_bytes(damage)
    assert outcomes(scrub()) == whole
    machine.experiments.clear()
    assert (outcomes(scrub()), machine.experiments) == (whole, [])


def test_a_files_pull_requests_are_left_out_and_half_a_surrogate_pair_is_only_a_character(machine, tmp_path):
    issue = {"title": "torch.compile", "body": body("sin")}
    lines = [
        issue | {"number": 1, "title": "torch.compile \ud83d", "body": body("sin", "# \udc00\n")},
        issue | {"number": 2, "pull_request": {"url": "https://api.github.com/repos/a/b/pulls/2"}},
        issue | {"number": 3, "url": "https://github.com/a/b/pull/3"},
        issue | {"number": 4, "isPullRequest": True},
        {"issue": issue | {"number": 5, "pull_request": {}}},
        issue | {"number": 6, "pull_request": None, "url": "https://github.com/a/pull/issues/6"},
        issue | {"number": 7, "created_at": "0001-01-01T00:00:00", "labels": ["\ud83d"]},
    ]
    (source := tmp_path / "issues.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert outcomes(scrub(source=source)) == dict.fromkeys([1, 6, 7], "reproduced")
    assert "torch.compile \ufffd" in run("scrub", source, "--html", tmp_path / "page.html")


def test_a_disk_that_fills_up_during_the_trials_stops_it_without_a_traceback(machine, caplog):
    machine.faults = dict.fromkeys(BAD, OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "/cache"))
    with pytest.raises(DiskFullError, match=r"^the disk under /cache is full: make room"):
        scrub()
    assert not any(record.exc_info for record in caplog.records)


def test_a_full_disk_is_told_once_as_that(machine, processes, tmp_path):
    (home := tmp_path / "home").mkdir(exist_ok=True)
    in_a_small_home = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=4k none "$0" && exec "$@"', home]
    assert processes.start([*in_a_small_home, *command_line("scrub", samples.REPOSITORY)]).wait(120) == 1
    [line] = processes.log().splitlines()
    assert line.startswith(f"compile-triage: the disk under {home}/scrub is full")


def test_a_private_issue_takes_a_token_and_is_not_named_in_a_draft(machine, github, monkeypatch):
    from bot.sources import load_issue

    assert load_issue(f"{samples.REPOSITORY}#1").public_name
    github.private.add(samples.REPOSITORY)
    assert load_issue(f"{samples.REPOSITORY}#1").public_name is None
    monkeypatch.setenv("GH_TOKEN", "stale")
    with pytest.raises(UnusableInputError, match="refuses the token in GH_TOKEN"):
        scrub()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("issue.md", "neither owner/repo nor"),
        ("Acme/none", "no such repository"),
        ("gitlab.com/a/b", "not on"),
        ("a.jsonl", "no such file"),
    ],
)
def test_a_source_that_is_none(machine, source, cause):
    with pytest.raises(UnusableInputError, match=cause):
        scrub(source=source)


def test_a_release_keeps_the_runner_while_any_issue_has_a_trial_there():
    held = threading.Event()
    runner = FakeExecutor(lambda experiment: held.wait() and passing())
    runner.width = 1
    executor = BacklogExecutor(runner)
    cells = [Cell(python="3.11", device="cpu", packages={"torch": f"2.{each % 3}.0"}) for each in range(12)]
    with ThreadPoolExecutor(len(cells)) as threads:
        for cell in cells:
            threads.submit(executor.observe, Experiment("", {}, cell), print)
        wait_until(lambda: executor._waiting.total() == len(cells) - 1)
        held.set()
    order = [each.cell.packages["torch"] for each in runner.experiments]
    assert sum(one != other for one, other in pairwise(order)) == 2
