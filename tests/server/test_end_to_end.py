"""From a signed webhook to the comment, through real processes, the sandbox and real torch releases."""

import os
import sys
from pathlib import Path

import pytest

from tests.server.processes import ROOT, child_running, read_proc, wait_until
from tests.server.samples import SECRET

pytestmark = pytest.mark.torch

PATIENCE_SECONDS = 3600  # the first run installs three releases


@pytest.fixture(autouse=True)
def _three_releases(configure):
    configure(VERSIONS="torch=2.4.1,2.5.1,2.6.0", MAX_ATTEMPTS=1)


def assert_the_example_is_triaged(processes, github):
    title, _, body = (ROOT / "examples/regression.md").read_text().partition("\n")
    issue = github.open_issue(body, title.removeprefix("# "))
    for _ in range(2):
        assert processes.deliver(github.log[0])
    wait_until(lambda: issue.labels or has_failed(processes), PATIENCE_SECONDS)
    assert "Regression in torch 2.5.1" in issue.verdict
    assert "fixed in 2.6.0" in issue.verdict
    assert {"compile", "regression"} <= set(issue.labels)


def has_failed(processes):
    return " ERROR " in processes.log() or "compile-triage: " in processes.log()


def assert_holds_no_secret(pid):
    environment = read_proc(pid, "environ")
    assert "COMPILE_TRIAGE_HOME" in environment
    assert not any(secret in environment for secret in (SECRET, "PRIVATE KEY", "DATABASE_URL"))


def test_the_procfile_with_redis(configure, processes, github, tmp_path):
    configure(BROKER_URL=processes.start_redis()[1], DATABASE_URL=f"sqlite:///{tmp_path}/bot.db")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "PORT": str(processes.port)}
    lines = dict(line.split(": ", 1) for line in (ROOT / "Procfile").read_text().splitlines())
    started = {
        name: processes.start(f"exec {line}", shell=True, env=environment) for name, line in lines.items()
    }
    assert set(started) == {"web", "control", "runner", "clock"}
    processes.wait_for_web()
    assert_the_example_is_triaged(processes, github)
    assert all(process.poll() is None for process in started.values())
    assert_holds_no_secret(started["runner"].pid)


def test_serve_alone(processes, github):
    serve = processes.start_serve()
    assert_the_example_is_triaged(processes, github)
    assert_holds_no_secret(child_running(serve, "worker"))
