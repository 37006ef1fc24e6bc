"""The web process: the Flask application under gunicorn."""

import socket
from collections.abc import Callable

from flask import Flask
from gunicorn.app.base import BaseApplication

from bot.settings import ServerSettings
from bot.store.database import open_database
from bot.tasks.dispatch import in_background, send_now
from bot.web.app import create_app
from bot.web.listening import listen
from workers.broker import create_celery
from workers.link import offer_link

OPTIONS = {
    # A stalled connection holds a whole sync worker, but only one thread of these.
    "worker_class": "gthread",
    "threads": 16,
    "graceful_timeout": 5,
    "limit_request_line": 8190,  # the most that it allows, for a search for a pasted error
    "control_socket_disable": True,
}
LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Gunicorn(BaseApplication):  # type: ignore[misc]
    def __init__(self, listener: socket.socket, create: Callable[[], Flask]) -> None:
        self._options = {**OPTIONS, "bind": f"fd://{listener.detach()}"}
        self._create = create
        super().__init__()

    def load_config(self) -> None:
        for name, value in self._options.items():
            self.cfg.set(name, value)

    def load(self) -> Flask:
        return self._create()


def run_web(settings: ServerSettings, host: str, port: int) -> None:
    database = open_database(settings)
    # Bound before the link is offered, so that a second bot on a taken port misleads no runner.
    listener = listen(host, port)
    token = offer_link(settings, _local_address(listener))
    send = send_now(create_celery(settings))
    # The sender's thread must start in gunicorn's worker, after the fork.
    Gunicorn(listener, lambda: create_app(settings, token, database, in_background(send))).run()


def _local_address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = LOOPBACK_OF.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
