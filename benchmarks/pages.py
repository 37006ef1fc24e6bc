"""The pages' time at 10,000 issues against 1,000: python -m benchmarks.pages [--postgresql]

Each is asked of the application itself, with no socket to hide the queries' time, by a visitor without the
token. The two trackers take turns, so that the machine's other load falls on both.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from flask.testing import FlaskClient

from bot.settings import ServerSettings
from bot.store.database import Database, connect, engine_of, sqlite_url
from bot.web.app import create_app
from testkit import samples
from testkit.population import populate
from testkit.postgres import Postgres

SIZES = (1_000, 10_000)
TURNS = 40
PAGES = {
    "issues": "/",
    "issues, page 10": "/?page=10",
    "issues, three filters": "/?status=reproduced&state=open&regression=unfixed",
    "issues, a filter with no hit": "/?layer=user",
    "search, a common word": "/?q=compile",
    "search, one issue's number": "/?q=%231",
    "search, no hit": "/?q=flex_attention",
    "search, a pasted error": "/?q=[rank0]:+Unsupported:+cannot+trace+this+from+user+code+at+0x7f00",
    "search, the nearest": "/?q=Unsupported:+cannot+trace+this+cumsum+under+autocast+in+my_function",
    "one issue": "/issues/Acme/models/1",
    "heat map": "/heatmap",
    "regressions": "/regressions",
    "sweeps": "/sweeps",
    "runners and queue": "/runners",
    "record": "/record",
}


def visitor(database: Database) -> FlaskClient:
    key = samples.pem(samples.new_key())
    settings = ServerSettings(webhook_secret="-", app_id="1", private_key=key, owners="acme")
    return create_app(settings, "-", database, lambda call: None).test_client()


def milliseconds(client: FlaskClient, path: str) -> float:
    started = time.perf_counter()
    answer = client.get(path)
    elapsed = time.perf_counter() - started
    assert answer.status_code == 200, path
    return 1000 * elapsed


def compare(databases: list[Database]) -> None:
    clients = list(map(visitor, databases))
    print(f"| page | ms at {SIZES[0]:,} | ms at {SIZES[1]:,} | ratio |")
    for title, path in PAGES.items():
        turns = [[milliseconds(client, path) for client in clients] for _ in range(TURNS)]
        few, many = map(statistics.median, zip(*turns, strict=True))
        print(f"| {title} | {few:.1f} | {many:.1f} | {many / few:.2f} |", flush=True)


def filled(database: Database, size: int) -> Database:
    populate(database, size)
    if (engine := engine_of(database)).name == "postgresql":
        # What its autovacuum would have done by the time that a tracker had grown so.
        with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.exec_driver_sql("VACUUM ANALYZE")
    return database


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgresql", action="store_true")
    postgres = Postgres() if parser.parse_args().postgresql else None
    try:
        with tempfile.TemporaryDirectory() as folder:
            addresses = {
                size: postgres.new_database() if postgres else sqlite_url(Path(folder, f"{size}.db"))
                for size in SIZES
            }
            compare([filled(connect(address), size) for size, address in addresses.items()])
    finally:
        if postgres:
            postgres.remove()


if __name__ == "__main__":
    main()
