"""`serve` and `worker` as commands, without torch."""

import os
import shutil
import signal
import socket
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.server.processes import child_running, descendants, is_alive, wait_until
from tests.server.samples import ERROR, SECRET


@pytest.fixture
def no_sandbox(configure):
    """Options for a process whose bubblewrap always fails, and which so never installs a release."""
    with TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)  # pytest's own folders are closed to the sandbox's user
        Path(folder, "bwrap").symlink_to(shutil.which("false"))
        configure(LEASE_SECONDS=2, RETRY_SECONDS=0.5)
        yield {"env": {**os.environ, "PATH": folder}}


def test_serve_refuses_to_start_without_a_webhook_secret(configure, processes):
    configure(WEBHOOK_SECRET="")
    assert processes.start_command("serve", "--port", str(processes.port)).wait(120) == 2
    assert processes.log() == "compile-triage: COMPILE_TRIAGE_WEBHOOK_SECRET: it is not set\n"


def test_serve_ends_when_its_port_is_taken(processes, no_sandbox):
    with socket.create_server(("127.0.0.1", processes.port)):
        assert processes.start_command("serve", "--port", str(processes.port), **no_sandbox).wait(120) == 2
    assert "can't listen: Address already in use" in processes.log()
    assert "Traceback" not in processes.log()


def test_a_runner_without_a_sandbox_refuses_work(processes, no_sandbox):
    assert processes.start_command("worker", **no_sandbox).wait(120) == 1
    assert len(processes.log().splitlines()) == 1


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_serve_answers_without_a_sandbox_or_its_first_control_worker_and_no_child_outlives_it(
    processes, github, no_sandbox, ending
):
    serve = processes.start_serve(**no_sandbox)
    os.kill(wait_until(lambda: child_running(serve, "control")), signal.SIGKILL)
    issue = github.open_issue(ERROR)
    assert processes.deliver(github.log[0])
    wait_until(lambda: issue.labels and "the runner ended with status 1" in processes.log())
    assert "control ended with status -9" in processes.log()
    children = descendants(serve.pid)
    assert len(children) >= 4
    serve.send_signal(ending)
    assert serve.wait(120) == (-ending if ending == signal.SIGKILL else 0)
    wait_until(lambda: not any(map(is_alive, children)))
    assert not any(unwanted in processes.log() for unwanted in ("Traceback", SECRET, *github.tokens))
