"""The real processes and brokers, without torch."""

import os
import shutil
import signal
import socket
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import redis

from tests.server.processes import child_running, descendants, is_alive, wait_until
from tests.server.samples import ERROR, NUMBER, SECRET, VERDICT, opened, signed


@pytest.fixture(autouse=True)
def _shared_bytecode(monkeypatch, tmp_path_factory):
    # Where bytecode is off, each of these many processes would compile every library again.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))


@pytest.fixture
def no_sandbox(configure):
    """Options for a process whose bubblewrap always fails, and which so never installs a release."""
    with TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)  # pytest's own folders are closed to the sandbox's user
        Path(folder, "bwrap").symlink_to(shutil.which("false"))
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


@pytest.mark.parametrize(
    "ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name
)
def test_serve_answers_without_a_sandbox_and_no_child_outlives_it(processes, github, no_sandbox, ending):
    serve = processes.start_serve(**no_sandbox)
    processes.deliver(signed(opened(body=ERROR)))
    wait_until(lambda: github.labels[NUMBER] and "the runner ended with status 1" in processes.log())
    children = descendants(serve.pid)
    assert len(children) >= 4
    serve.send_signal(ending)
    assert serve.wait(120) == (-ending if ending == signal.SIGKILL else 0)
    wait_until(lambda: not any(map(is_alive, children)))
    assert not any(unwanted in processes.log() for unwanted in ("Traceback", SECRET, *github.tokens))


def test_serve_starts_a_dead_control_worker_again(processes, github, no_sandbox):
    serve = processes.start_serve(**no_sandbox)
    os.kill(wait_until(lambda: child_running(serve, "control")), signal.SIGKILL)
    processes.deliver(signed(opened(body=ERROR)))
    wait_until(lambda: github.labels[NUMBER])
    assert "control ended with status -9" in processes.log()


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_a_second_runner_takes_up_where_the_first_ended(configure, processes, github, ending):
    # A runner that is told to stop must hand the job back: its lease would outlast the test.
    lease = 3 if ending == signal.SIGKILL else 3600
    configure(BROKER_URL=processes.start_redis()[1], LEASE_SECONDS=lease, RETRY_SECONDS=0.5)
    first = processes.start_fake_runner("stall")
    processes.start_serve()
    processes.deliver(signed(opened()))
    wait_until(lambda: "stalled" in processes.log())
    first.send_signal(ending)
    first.wait(60)
    processes.start_fake_runner()
    wait_until(lambda: github.labels[NUMBER])
    [body] = github.bodies(NUMBER)
    assert VERDICT in body
    assert "known trials: 1" in processes.log()


def test_an_event_outlives_a_frozen_and_then_emptied_broker(configure, processes, github):
    server, url = processes.start_redis()
    configure(BROKER_URL=url, LEASE_SECONDS=3, RETRY_SECONDS=0.5)
    processes.start_serve()
    server.send_signal(signal.SIGSTOP)
    try:
        processes.deliver(signed(opened()))
    finally:
        server.send_signal(signal.SIGCONT)
    broker = redis.Redis.from_url(url)
    wait_until(lambda: broker.llen("runner-cpu"))
    broker.flushall()
    processes.start_fake_runner()
    wait_until(lambda: github.labels[NUMBER])
    assert len(github.bodies(NUMBER)) == 1
