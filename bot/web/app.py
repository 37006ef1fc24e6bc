"""Builds the Flask application, with GitHub's webhook, and serves it under gunicorn."""

import json
import logging
import re
import socket
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import urlsplit
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from flask import Blueprint, Flask, abort, request
from flask.typing import ResponseReturnValue
from gunicorn.app.base import BaseApplication
from sqlalchemy.exc import DBAPIError
from werkzeug.exceptions import HTTPException
from werkzeug.middleware.proxy_fix import ProxyFix

from bot.github.events import is_signed
from bot.settings import ServerSettings
from bot.store.database import Database, cause_of, open_database
from bot.store.deliveries import prepare_delivery, store_delivery
from bot.tasks.dispatch import INGEST, Send, TaskCall, in_background, send_now
from bot.web.dashboard.access import ViewAccess, error_page
from bot.web.dashboard.routes import dashboard_routes
from bot.web.health import monitoring_routes
from bot.web.listening import listen
from bot.web.request import read_body
from bot.web.runner_api import RunnerRoutes
from workers.broker import create_celery
from workers.link import offer_link

log = logging.getLogger(__name__)

# An issue's body has at most 65,536 characters. It fits even if all are escaped and an edit sends it twice.
MAX_BYTES = 2 * 2**20
API_PATHS = ("/api/", "/runner/", "/webhook")  # errors under these are always JSON
GUNICORN_OPTIONS = {
    # A stalled connection would block a whole sync worker. Here it blocks only one thread.
    "worker_class": "gthread",
    "threads": 16,
    "graceful_timeout": 5,
    "limit_request_line": 8190,  # gunicorn's maximum, because people paste long errors into the search
    "control_socket_disable": True,
}
LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def create_app(settings: ServerSettings, runner_token: str, database: Database, send: Send) -> Flask:
    """Return the application with all routes. `runner_token` is the token of the runners on this machine."""
    app = Flask(__name__, static_folder=None)
    app.register_blueprint(webhook_routes(settings.webhook_secret, database, send))
    app.register_blueprint(RunnerRoutes(settings, runner_token, database, send).blueprint())
    access = ViewAccess(settings, database)
    app.register_blueprint(monitoring_routes(settings, database, access))
    for routes in dashboard_routes(settings, database, access):
        app.register_blueprint(routes)

    @app.errorhandler(HTTPException)
    def handle_http_error(error: HTTPException) -> ResponseReturnValue:
        if request.url_rule is None and request.method == "GET" and not request.path.startswith(API_PATHS):
            return error_page(error)
        return {"error": error.description}, error.code or 500

    @app.errorhandler(DBAPIError)
    def handle_database_error(error: DBAPIError) -> ResponseReturnValue:
        log.error("the database failed: %s", cause_of(error))
        return {"error": "the database is unavailable"}, 503

    app.wsgi_app = _with_path_prefix(settings.public_url, app.wsgi_app)  # type: ignore[method-assign, assignment]
    return app


def _with_path_prefix(public_url: str | None, app: WSGIApplication) -> WSGIApplication:
    """Serve the app under the path of `public_url`, such as /triage, whether or not a proxy strips it.

    If the address has no path, use the proxy's X-Forwarded-Prefix header.
    """
    prefix = urlsplit(public_url or "").path
    if not prefix:
        return ProxyFix(app, x_for=0, x_proto=0, x_prefix=1)

    def mounted(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path = environ.get("PATH_INFO", "")
        if f"{path}/".startswith(f"{prefix}/"):
            path = path.removeprefix(prefix) or "/"
        return app({**environ, "SCRIPT_NAME": prefix, "PATH_INFO": path}, start_response)

    return mounted


def webhook_routes(secret: str, database: Database, send: Send) -> Blueprint:
    """Return `POST /webhook`, which verifies an event, stores it, and leaves the work to a task.

    It must be quick, because GitHub waits only 10 seconds and never retries.
    """
    routes = Blueprint("webhook", __name__)

    @routes.post("/webhook")
    def receive() -> ResponseReturnValue:
        body = read_body(MAX_BYTES)
        if not is_signed(secret, body, request.headers.get("X-Hub-Signature-256", "")):
            abort(401, "X-Hub-Signature-256 is missing, or was not made with the webhook secret")
        payload = _json_object(body)
        if payload is None:
            abort(400, "the body is not a JSON object")
        guid, event = _header("X-GitHub-Delivery"), _header("X-GitHub-Event")
        delivery_id = store_delivery(database, prepare_delivery(guid, event, payload))
        if delivery_id is None:
            return {"status": "repeated"}, 202
        send(TaskCall(INGEST, delivery_id))
        return {"status": "stored"}, 202

    return routes


def _header(name: str) -> str:
    value = request.headers.get(name, "")
    if not re.fullmatch(r"[!-~]{1,100}", value):
        abort(400, f"{name} is missing or malformed")
    return value


def _json_object(body: bytes) -> dict[str, Any] | None:
    try:
        payload = json.loads(body)
    except (ValueError, RecursionError):
        return None
    return payload if isinstance(payload, dict) else None


class Gunicorn(BaseApplication):  # type: ignore[misc]
    """A gunicorn server on an already bound socket. It calls `create` for the app after the fork."""

    def __init__(self, listener: socket.socket, create: Callable[[], Flask]) -> None:
        self._options = {**GUNICORN_OPTIONS, "bind": f"fd://{listener.detach()}"}
        self._create = create
        super().__init__()

    def load_config(self) -> None:
        for name, value in self._options.items():
            self.cfg.set(name, value)

    def load(self) -> Flask:
        return self._create()


def run_web(settings: ServerSettings, host: str, port: int) -> None:
    """Serve the bot's HTTP routes until the process is stopped."""
    database = open_database(settings)
    # Bind before telling local runners our address, so that a second bot on a taken port can't mislead them.
    listener = listen(host, port)
    token = offer_link(settings, _local_address(listener))
    send = send_now(create_celery(settings))
    # The sender's thread must start in gunicorn's worker, after the fork.
    Gunicorn(listener, lambda: create_app(settings, token, database, in_background(send))).run()


def _local_address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = LOOPBACK_OF.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
