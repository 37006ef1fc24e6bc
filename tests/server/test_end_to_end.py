"""From a signed webhook to the comment, through real processes, the sandbox and real torch releases."""

import os
import shlex

import psutil
import pytest

from bot.cli.processes import command_line
from testkit.git_repository import GitRepository
from testkit.processes import ROOT, child_running, read_proc, wait_until
from testkit.samples import REPOSITORY, SECRET
from tests.server.browser import texts

pytestmark = pytest.mark.torch

PATIENCE_SECONDS = 3600  # the first run installs three releases
# The bug is in Dynamo, so the cheapest backend shows it too.
EXAMPLE = (ROOT / "examples/regression.md").read_text().replace("aot_eager", "eager")


@pytest.fixture(autouse=True)
def _verdicts_only(configure, github):
    github.configs[REPOSITORY] = "follow_ups: []"
    configure(MAX_ATTEMPTS=1)


def triage_the_example(processes, github):
    title, _, body = EXAMPLE.partition("\n")
    issue = github.open_issue(body, title.removeprefix("# "))
    for _ in range(2):
        assert processes.deliver(github.log[0])
    wait_until(lambda: ": published" in processes.log() or has_failed(processes), PATIENCE_SECONDS)
    return issue


def has_failed(processes):
    return " ERROR " in processes.log() or "compile-triage: " in processes.log()


def assert_holds_no_secret(pid):
    environment = read_proc(pid, "environ")
    assert "COMPILE_TRIAGE_HOME" in environment
    assert not any(secret in environment for secret in (SECRET, "PRIVATE KEY", "DATABASE_URL"))


def test_the_procfile_with_redis(configure, processes, github, tmp_path):
    configure(BROKER_URL=processes.start_redis()[1], DATABASE_URL=f"sqlite:///{tmp_path}/bot.db")
    configure(VERSIONS="torch=2.5.1")  # the next test has the search over releases
    # The installed command may belong to another checkout.
    (command := tmp_path / "compile-triage").write_text(f'#!/bin/sh\nexec {shlex.join(command_line())} "$@"')
    command.chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "PORT": str(processes.port)}
    lines = dict(line.split(": ", 1) for line in (ROOT / "Procfile").read_text().splitlines())
    started = {
        name: processes.start(f"exec {line}", shell=True, env=environment) for name, line in lines.items()
    }
    assert set(started) == {"web", "control", "runner", "clock"}
    processes.wait_for_web()
    sockets = psutil.Process(started["web"].pid).net_connections()
    assert [each.laddr.ip for each in sockets if each.status == "LISTEN"] == ["0.0.0.0"]
    issue = triage_the_example(processes, github)
    assert "Reproduced on torch 2.5.1" in issue.verdict
    assert {"compile", "reproduced"} <= set(issue.labels)
    assert all(process.poll() is None for process in started.values())
    assert_holds_no_secret(started["runner"].pid)


def test_serve_alone_and_a_sweep_with_it_and_without(configure, processes, github, browser):
    configure(VERSIONS="torch=2.4.1,2.5.1", SWEEP_HOUR="off")
    serve = processes.start_serve()
    issue = triage_the_example(processes, github)
    assert "Regression in torch 2.5.1" in issue.verdict
    assert {"compile", "regression"} <= set(issue.labels)
    assert_holds_no_secret(child_running(serve, "worker"))
    assert "fixed in" not in issue.verdict

    configure(VERSIONS="torch=2.4.1,2.5.1,2.6.0")
    assert processes.start_command("sweep").wait(PATIENCE_SECONDS) == 0
    wait_until(lambda: issue.replies and "fixed in newer release" in issue.labels)
    assert "fixed in 2.6.0" in issue.verdict and "fixed in 2.6.0" in issue.replies[0]
    browser.get(f"{processes.address}/?fixed_in=2.6.0")
    assert texts(browser, "td.version") == ["torch 2.5.1", "2.6.0"]
    browser.get(f"{processes.address}/sweeps")
    assert texts(browser, "#sweep-1 .change .badge") == ["Fixed"]

    serve.terminate()
    serve.wait()
    github.requests.clear()
    configure(LEASE_SECONDS=10)  # or the runner that has just gone would be waited for
    assert processes.start_command("sweep").wait(PATIENCE_SECONDS) == 0
    assert "Sweep 2: 1 of 1 repros checked, in 0 trials." in processes.log()
    assert github.writes == []


def test_a_night_on_which_a_private_repositorys_tests_pass(configure, processes, github, tmp_path):
    origin = GitRepository(tmp_path / "origin")
    check = "assert torch.compile(torch.sum, backend='eager')(torch.ones(2))"
    test = f"import torch\n\ndef test_sum():\n    {check}\n"
    origin.commit({"tests/test_sum.py": f"{test}\ndef test_old():\n    raise KeyError\n"})
    github.id_of(REPOSITORY)
    github.private.add(REPOSITORY)
    github.clones[REPOSITORY], github.configs[REPOSITORY] = origin.folder, "watch: tests"
    configure(VERSIONS="torch=2.6.0")
    assert processes.start_command("sweep").wait(PATIENCE_SECONDS) == 0
    assert "1 of 1 repros checked, in 1 trials" in processes.log() and github.writes == []
    assert "test_old, not watched" in processes.log() and "test_sum, not" not in processes.log()
