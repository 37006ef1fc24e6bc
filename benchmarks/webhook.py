"""The webhook's latency against a bare Flask route, and the bot's memory: python -m benchmarks.webhook

Both runners spin on a core throughout, and the control worker reads what arrives. The two routes are
measured in turns, so that the machine's other load falls on both.
"""

import argparse
import http.client
import json
import multiprocessing
import re
import signal
import statistics
import sys
import tempfile
import time
import uuid
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import requests
from sqlalchemy import insert

from bot.store.tables import DeliveryRow
from testkit.deployment import RUNNERS, Deployment
from testkit.fake_runner import SPINS, body_that
from testkit.postgres import Postgres
from testkit.processes import descendants, free_port, read_proc, wait_until
from testkit.samples import signed

SENDERS = 20
EACH = 20
TURNS = 8
STORED = 100_000
ROWS_AT_ONCE = 500


def send_all(port: int, payload: bytes) -> list[float]:
    """Milliseconds for each delivery. Like GitHub's, each has a connection of its own."""

    def send(delivery: dict[str, Any]) -> float:
        started = time.perf_counter()
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("POST", "/webhook", delivery["data"], delivery["headers"])
        answer = connection.getresponse()
        answer.read()
        assert answer.status == 202, answer.status
        connection.close()
        return 1000 * (time.perf_counter() - started)

    deliveries = [signed(payload, "issue_comment") for _ in range(SENDERS * EACH)]
    with ThreadPoolExecutor(SENDERS) as senders:
        return list(senders.map(send, deliveries))


def compare(title: str, ports: dict[str, int], payload: bytes) -> None:
    times: dict[str, list[float]] = {name: [] for name in ports}
    # In a process of their own, away from the local GitHub's threads.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as senders:
        for turn in range(TURNS + 1):
            for name, port in ports.items():
                measured = senders.submit(send_all, port, payload).result()
                times[name] += measured if turn else []  # the first turn opens the connections
    bare, bot = (statistics.quantiles(times[name], n=100) for name in ports)
    figures = [f"{each[percent - 1]:.0f}" for percent in (50, 99) for each in (bare, bot)]
    print(f"| {title} | {' | '.join(figures)} | {bot[98] / bare[98]:.2f} |", flush=True)


def store_many(deployment: Deployment, payload: bytes) -> None:
    for _ in range(STORED // ROWS_AT_ONCE):
        rows = [{"guid": str(uuid.uuid4())} for _ in range(ROWS_AT_ONCE)]
        with deployment.database.begin() as session:
            session.execute(
                insert(DeliveryRow).values(event="issue_comment", payload=payload, state="done"), rows
            )


def peak_megabytes(pid: int) -> int:
    return round(int(re.findall(r"VmHWM:\s+(\d+)", read_proc(pid, "status"))[0]) * 1024 / 10**6)


def measure(folder: Path, postgres: Postgres | None) -> None:
    with Deployment(folder, postgres and postgres.new_database()) as deployment:
        github, port = deployment.github, free_port()
        bare_database = postgres.new_database() if postgres else str(folder / "bare.db")
        deployment.processes.start(
            [sys.executable, "-m", "benchmarks.bare_webhook", str(port), bare_database]
        )
        wait_until(lambda: requests.post(f"http://127.0.0.1:{port}/webhook").ok)
        issues = [github.open_issue(body_that(SPINS)) for _ in RUNNERS]
        deployment.deliver()
        wait_until(lambda: deployment.processes.log().count("known trials") == len(RUNNERS))
        github.say(issues[0], "I see this too.", "someone")
        payload = json.dumps(github.outbox.pop().payload).encode()

        ports = {"bare": port, "bot": deployment.processes.port}
        print(f"{SENDERS * EACH * TURNS} deliveries of {len(payload)} bytes to each route, for each row")
        print("| case | p50 bare, ms | p50 bot | p99 bare | p99 bot | ratio of p99 |")
        compare("runners busy", ports, payload)
        store_many(deployment, payload)
        compare(f"and {STORED:,} stored events", ports, payload)
        deployment.running["redis"].send_signal(signal.SIGSTOP)
        compare("and Redis frozen", ports, payload)
        deployment.running["redis"].send_signal(signal.SIGCONT)

        requests.get(f"{deployment.processes.address}/metrics").raise_for_status()
        for name in ("web", "control", "clock"):
            pid = deployment.running[name].pid
            print(
                f"peak resident MB of {name}: {[peak_megabytes(each) for each in (pid, *descendants(pid))]}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgresql", action="store_true")
    postgres = Postgres(fsync=True) if parser.parse_args().postgresql else None
    try:
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), postgres)
    finally:
        if postgres:
            postgres.remove()


if __name__ == "__main__":
    main()
