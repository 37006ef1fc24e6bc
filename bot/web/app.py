"""The Flask application."""

import logging

from flask import Flask, request
from flask.typing import ResponseReturnValue
from sqlalchemy.exc import DBAPIError
from werkzeug.exceptions import HTTPException

from bot.settings import ServerSettings
from bot.store.database import Database, cause_of
from bot.tasks.dispatch import Send
from bot.web.dashboard.access import ViewAccess
from bot.web.dashboard.responses import error_page
from bot.web.dashboard.routes import dashboard_routes
from bot.web.health import monitoring_routes
from bot.web.prefix import under_path_of
from bot.web.runner_api import RunnerRoutes
from bot.web.webhook import webhook_routes

FOR_PROGRAMS = ("/api/", "/runner/", "/webhook")

log = logging.getLogger(__name__)


def create_app(settings: ServerSettings, runner_token: str, database: Database, send: Send) -> Flask:
    app = Flask(__name__, static_folder=None)
    app.register_blueprint(webhook_routes(settings.webhook_secret, database, send))
    app.register_blueprint(RunnerRoutes(settings, runner_token, database, send).blueprint())
    access = ViewAccess(settings, database)
    app.register_blueprint(monitoring_routes(settings, database, access))
    for routes in dashboard_routes(settings, database, access):
        app.register_blueprint(routes)

    @app.errorhandler(HTTPException)
    def refuse(error: HTTPException) -> ResponseReturnValue:
        if request.url_rule is None and request.method == "GET" and not request.path.startswith(FOR_PROGRAMS):
            return error_page(error)
        return {"error": error.description}, error.code or 500

    @app.errorhandler(DBAPIError)
    def apologise(error: DBAPIError) -> ResponseReturnValue:
        log.error("the database failed: %s", cause_of(error))
        return {"error": "the database is unavailable"}, 503

    app.wsgi_app = under_path_of(settings.public_url, app.wsgi_app)  # type: ignore[method-assign, assignment]
    return app
