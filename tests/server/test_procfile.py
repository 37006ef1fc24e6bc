"""A process that is started by itself never quietly has a queue or a database of its own."""

import pytest
import requests

from testkit.processes import wait_until

BROKER, DATABASE = "COMPILE_TRIAGE_BROKER_URL", "COMPILE_TRIAGE_DATABASE_URL"


@pytest.fixture
def hosted(configure, monkeypatch, tmp_path):
    """As on a hosting service, where nobody names a home."""
    monkeypatch.delenv("COMPILE_TRIAGE_HOME")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


@pytest.mark.parametrize(
    ("command", "settings", "missing"),
    [
        ("web", {}, [BROKER, DATABASE]),
        ("control", {"BROKER_URL": "redis://127.0.0.1:1"}, [DATABASE]),
        ("clock", {}, [BROKER]),
    ],
)
def test_it_refuses_to_start_and_names_what_is_missing(
    hosted, configure, processes, command, settings, missing
):
    configure(**settings)
    assert processes.start_command(command).wait(120) == 2
    [line] = processes.log().splitlines()
    assert [name for name in (BROKER, DATABASE) if name in line] == missing


def test_in_a_home_that_the_operator_named_it_says_so_and_runs(processes):
    processes.start_command("web", "--port", str(processes.port))
    processes.wait_for_web()
    assert f"without {BROKER} and {DATABASE}, this process has its own queue and database" in processes.log()


def test_the_children_of_serve_share_its_home_and_say_nothing(hosted, configure, processes):
    configure(BROKER_URL=processes.start_redis()[1], RETRY_SECONDS=0.5)
    processes.start_serve()
    wait_until(lambda: requests.get(f"{processes.address}/healthz", timeout=60).json()["control"] == "ok")
    assert DATABASE not in processes.log()
