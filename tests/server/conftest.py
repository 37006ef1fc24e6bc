import os
from functools import cache

import pytest
from sqlalchemy import delete, text
from typer.testing import CliRunner

from bot.cli.main import app
from bot.settings import ServerSettings, StoreSettings
from bot.store.database import connect, engine_of, open_database, sqlite_url
from bot.store.tables import Row
from testkit import samples
from testkit.deployment import least_settings
from testkit.github_schema import check_exchange
from testkit.github_server import GitHub
from testkit.postgres import Postgres
from testkit.processes import Processes, serve_in_thread
from tests.server.browser import set_screen, start_browser
from tests.server.local_bot import Bot
from workers.settings import PREFIX

RESTART_IDS = {
    "sqlite": "DELETE FROM sqlite_sequence",
    "postgresql": "SELECT setval(oid, 1, false) FROM pg_class WHERE relkind = 'S'",
}


@pytest.fixture(scope="session")
def app_key():
    return samples.new_key()


@pytest.fixture(scope="session")
def postgres():
    server = Postgres()
    yield server
    server.remove()


@pytest.fixture(scope="session")
def databases(postgres, tmp_path_factory):
    """One of each kind for all tests, as a new one takes longer than most tests do."""

    @cache
    def get(kind):
        if kind == "postgresql":
            return connect(postgres.new_database())
        return connect(sqlite_url(tmp_path_factory.mktemp("sqlite") / "triage.db"))

    return get


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, databases):
    """Empty, and with ids that begin at 1."""
    database = databases(request.param)
    with database.begin() as session:
        for table in reversed(Row.metadata.sorted_tables):
            session.execute(delete(table))
        session.execute(text(RESTART_IDS[request.param]))
    return database


@pytest.fixture
def listen():
    """Serves a WSGI application on a free loopback port, and gives its address."""
    servers = []

    def start(app):
        server, address = serve_in_thread(app)
        servers.append(server)
        return address

    yield start
    for server in servers:
        server.shutdown()


@pytest.fixture
def github(app_key, listen):
    """Every request that a test makes of it, and every reply, must agree with GitHub's own schema."""
    server = GitHub(app_key)
    server.address = listen(server.app)
    yield server
    for exchange in server.exchanges:
        check_exchange(exchange)


@pytest.fixture
def configure(monkeypatch, tmp_path, app_key, github):
    """Sets the least that a bot needs, and gives a function that sets more. An empty value unsets."""

    def set_all(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(PREFIX + name, str(value))

    # A developer's own bot may be set up in this shell.
    for name in {PREFIX + field.upper() for field in [*ServerSettings.model_fields, "host"]} & {*os.environ}:
        monkeypatch.delenv(name)
    set_all(**least_settings(tmp_path, app_key, github))
    return set_all


@pytest.fixture
def make_bot(configure, database, listen, github):
    def make(database=database, **settings):
        configure(DATABASE_URL=engine_of(database).url.render_as_string(hide_password=False), **settings)
        return Bot(ServerSettings.load(), database, listen, github)

    return make


@pytest.fixture
def bot(make_bot):
    return make_bot()


@pytest.fixture
def operate(configure):
    """Runs a command of the operator's, and gives what it printed."""

    def run(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


@pytest.fixture
def backup(tmp_path):
    (tmp_path / "backups").mkdir()
    return tmp_path / "backups/backup.db"


@pytest.fixture
def restore(make_bot, operate, configure, database, postgres, tmp_path):
    """Restores into a new database of the same kind, and gives the bot that runs on it."""

    def run(file, home="new"):
        url = postgres.new_database() if engine_of(database).name == "postgresql" else ""
        configure(HOME=tmp_path / home, DATABASE_URL=url)
        operate("restore", file)
        return make_bot(open_database(StoreSettings.load()))

    return run


@pytest.fixture
def processes(configure, tmp_path):
    started = Processes(tmp_path)
    yield started
    started.end_all()
    print(started.log())  # pytest shows it when the test failed


@pytest.fixture(scope="module")
def chromium():
    with start_browser() as browser:
        yield browser


@pytest.fixture
def browser(chromium):
    """No page may break its own policy, or have an error in its script."""
    set_screen(chromium)
    yield chromium
    chromium.execute_cdp_cmd("Network.clearBrowserCookies", {})
    chromium.get("about:blank")
    assert [
        each for each in chromium.get_log("browser") if each["source"] in ("security", "javascript")
    ] == []
