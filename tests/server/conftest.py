import os
import threading

import pytest
from werkzeug.serving import make_server

from bot.settings import ServerSettings
from tests.server import samples
from tests.server.github_server import APP_ID, GitHub
from tests.server.local_bot import Bot
from tests.server.processes import Processes
from workers.settings import PREFIX


@pytest.fixture(scope="session")
def app_key():
    return samples.new_key()


@pytest.fixture
def listen():
    """Serves a WSGI application on a free loopback port, and gives its address."""
    servers = []

    def start(app):
        servers.append(server := make_server("127.0.0.1", 0, app, threaded=True))
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        return f"http://127.0.0.1:{server.port}"

    yield start
    for server in servers:
        server.shutdown()


@pytest.fixture
def github(app_key):
    return GitHub(app_key.public_key())


@pytest.fixture
def configure(monkeypatch, tmp_path, app_key, github, listen):
    """Sets the least that a bot needs, and gives a function that sets more. An empty value unsets."""

    def set_all(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(PREFIX + name, str(value))

    # A developer's own bot may be set up in this shell.
    for name in {PREFIX + field.upper() for field in [*ServerSettings.model_fields, "host"]} & set(
        os.environ
    ):
        monkeypatch.delenv(name)
    set_all(
        HOME=tmp_path / "home",
        WEBHOOK_SECRET=samples.SECRET,
        APP_ID=APP_ID,
        PRIVATE_KEY=samples.pem(app_key),
        GITHUB_URL=listen(github.app),
        OWNERS="someone, acme",
    )
    return set_all


@pytest.fixture
def make_bot(configure, listen):
    def make(device="cpu", **settings):
        configure(**settings)
        return Bot(ServerSettings.load(), listen, device)

    return make


@pytest.fixture
def bot(make_bot):
    return make_bot()


@pytest.fixture
def processes(configure, tmp_path):
    started = Processes(tmp_path)
    yield started
    started.end_all()
