"""`compile-triage scrub`, on a local GitHub and on files."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from bot.cli.main import app
from testkit import samples
from testkit.fake_executor import FakeExecutor, error, failing, passing, releases
from testkit.processes import wait_until
from workers.errors import InfrastructureError, UnusableInputError
from workers.schema.triage import Cell
from workers.search.executor import Experiment
from workers.sweep.backlog import BacklogExecutor

BAD = {"sin": ["2.5.1"], "cos": ["2.5.1", "2.6.0"], "tan": []}
TOKEN = "a-users-token"


def body(function, comment=""):
    script = samples.SCRIPT.replace("x + 1", f"x.{function}()") + comment
    return f"{samples.fenced(script)}\n\nPyTorch version: 2.5.1"


class Machine(FakeExecutor):
    """In the place of a Runner."""

    def __init__(self):
        super().__init__(self._run, torch=releases(["2.4.1", "2.5.1", "2.6.0"]))
        self.trials, self.mirrors, self.breaks_after = SimpleNamespace(limits=None), {}, None

    def _run(self, experiment):
        if self.breaks_after is not None and len(self.experiments) > self.breaks_after:
            raise InfrastructureError("the disk is full")
        [function] = [name for name in BAD if f"x.{name}" in experiment.script]
        is_bad = experiment.cell.packages["torch"] in BAD[function]
        return failing(error(message=f"cannot trace {function}")) if is_bad else passing()

    def signed(self, findings):
        return findings

    def investigate(self, job, on_progress):
        from workers.search.investigate import investigate

        return investigate(job, self, on_progress)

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
