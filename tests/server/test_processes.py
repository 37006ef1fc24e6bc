"""Tests `serve` and `worker` as real processes, without torch."""

import os
import shutil
import signal
import socket
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import requests

from bot.cli.processes import SHARED_ACCOUNT, command_line
from bot.store.database import engine_of
from testkit.processes import child_running, descendants, free_port, is_alive, wait_until
from testkit.samples import ERROR, SECRET
from workers.daemon.bot_client import BotClient
from workers.link import LinkSettings, find_link
from workers.schema.protocol import Presence


@pytest.fixture
def no_sandbox(configure):
    """Return options for a process whose bubblewrap always fails, so that it never installs a release."""
    with TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)  # pytest's own folders are closed to the sandbox's user
        Path(folder, "bwrap").symlink_to(shutil.which("false"))
        configure(LEASE_SECONDS=5, RETRY_SECONDS=0.5)
        yield {"env": {**os.environ, "PATH": folder}}


def test_serve_refuses_to_start_and_names_each_missing_setting(configure, processes):
    configure(WEBHOOK_SECRET="", APP_ID="")
    assert processes.start_command("serve", "--port", str(processes.port)).wait(120) == 2
    assert processes.log() == (
        "compile-triage: COMPILE_TRIAGE_WEBHOOK_SECRET: it is not set; COMPILE_TRIAGE_APP_ID: it is not set\n"
    )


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


def test_a_second_serve_is_refused_and_a_second_web_takes_no_runner_from_the_first(
    processes, configure, database, no_sandbox
):
    url = engine_of(database).url.render_as_string(hide_password=False)
    no_sandbox["env"]["COMPILE_TRIAGE_DATABASE_URL"] = url
    first, settings = processes.start_serve(**no_sandbox), LinkSettings.load()
    assert processes.start_command("serve", "--port", "0", **no_sandbox).wait(120) == 2
    assert "another `serve` is running" in processes.log()

    second_address = f"http://127.0.0.1:{(port := free_port())}"
    processes.start_command("web", "--port", str(port), **no_sandbox)
    wait_until(lambda: requests.get(f"{second_address}/healthz", timeout=60).ok)
    assert find_link(settings)[0] == processes.address
    first.kill()
    wait_until(lambda: find_link(settings)[0] == second_address)
    assert BotClient(*find_link(settings)).show_presence(Presence(name="runner", device="cpu")).beat_seconds


def test_a_runner_logs_what_it_does_without(configure, processes):
    configure(HUB_URL="off", WARM_PROCESSES="false")
    processes.start_command("worker")
    wait_until(lambda: "taking cpu jobs" in processes.log())
    assert "WARNING the hub is switched off" in processes.log()
    assert "WARNING warm processes are switched off" in processes.log()


def as_ordinary_user(*arguments):
    """In a user namespace root is an ordinary user, who can still read this checkout."""
    as_user = [shutil.which("unshare"), "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else []
    return [*as_user, *command_line(*arguments)]


@pytest.mark.parametrize(
    ("command", "settings"),
    [
        (["serve", "--port", "0"], {}),
        (["worker"], {"PRIVATE_KEY": ""}),  # it would find the bot through the bot's home
        (["worker"], {"BOT_URL": "http://127.0.0.1:1"}),  # as under a Procfile, it was given the key
    ],
)
def test_scripts_are_not_run_under_the_account_that_can_read_the_key(configure, processes, command, settings):
    configure(TRUST_SCRIPTS="", **settings)
    assert processes.start(as_ordinary_user(*command)).wait(120) == 2
    assert processes.log() == f"compile-triage: {SHARED_ACCOUNT}\n"
    assert not (LinkSettings.load().home / "store").exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root runs scripts as another user")
def test_root_does_not_run_scripts_as_the_owner_of_the_bots_home(configure, processes):
    shutil.chown(LinkSettings.load().private_folder("store"), "nobody")
    assert processes.start_command("worker").wait(120) == 2
    assert SHARED_ACCOUNT in processes.log()


@pytest.mark.parametrize("way_out", ["broker", "trust"])
def test_an_ordinary_user_can_serve_by_a_way_out(configure, processes, way_out):
    if way_out == "broker":
        configure(TRUST_SCRIPTS="", BROKER_URL=processes.start_redis()[1])
    else:
        configure(TRUST_SCRIPTS="true")
    serve = processes.start(as_ordinary_user("serve", "--port", str(processes.port)))
    processes.wait_for_web()
    wait_until(lambda: child_running(serve, "clock"))
    if way_out == "trust":
        assert wait_until(lambda: child_running(serve, "worker"))
    else:
        assert not child_running(serve, "worker")


def test_doctor_says_that_serve_would_refuse_an_ordinary_user(processes, no_sandbox):
    no_sandbox["env"].pop("COMPILE_TRIAGE_TRUST_SCRIPTS", None)
    processes.start(as_ordinary_user("doctor"), **no_sandbox)
    wait_until(lambda: "FAIL  sandbox" in processes.log())
    assert f"warn  account   `serve` and `worker` won't start: {SHARED_ACCOUNT}\nFAIL" in processes.log()
