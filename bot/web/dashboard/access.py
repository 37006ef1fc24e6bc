"""Decides what a visitor may see: the operator sees everything, and others only what is public.

The operator sends their token in a header, or enters it once in a form to get a cookie. The responses made
here carry the headers that keep a page from being cached, framed or injected into.
"""

import hmac
import json
import logging
import re
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import timedelta
from typing import TypeVar

from flask import Blueprint, Response, abort, g, redirect, request, url_for
from flask import session as cookie
from flask.blueprints import BlueprintSetupState
from flask.typing import ResponseReturnValue
from pydantic import BaseModel
from sqlalchemy import delete, select
from sqlalchemy.exc import DBAPIError
from werkzeug.exceptions import HTTPException

from bot.github.app import GitHubApp
from bot.policy.text import keep_allowed
from bot.settings import ServerSettings
from bot.store.columns import after, now
from bot.store.database import Database, cause_of
from bot.store.repositories import is_public, is_quiet, is_served
from bot.store.runners import digest_of
from bot.store.tables import RepositoryRow, SignInRow
from bot.tasks.dispatch import GitHubContext
from bot.tasks.repository_sync import LAG_TICKS, is_in_use, try_to_confirm
from bot.web.dashboard.rendering import POLICY, render
from bot.web.dashboard.views.public import PUBLIC
from bot.web.dashboard.views.viewer import Viewer
from bot.writing.json_output import to_json

log = logging.getLogger(__name__)

HEADERS = {
    "Content-Security-Policy": f"{POLICY}; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",  # an address may name a private repository
    "Cache-Control": "no-store",  # a public repository may turn private
}
SIGNED_IN_FOR = timedelta(days=30)
FORM_BYTES = 8192
OWN_PATH = re.compile(r"/(?![/\\])[!-~]*")  # a browser takes //host and /\host for another site
PATIENCE_SECONDS = 3  # how long a page waits for GitHub to confirm that repositories are public
M = TypeVar("M", bound=BaseModel)


class ViewAccess:
    """Runs every query of the dashboard, so that private data reaches only the operator."""

    def __init__(self, settings: ServerSettings, database: Database) -> None:
        self._settings = settings
        self._database = database
        self._checker = VisibilityChecker(GitHubContext(settings, database, GitHubApp(settings)))

    def read(self, view: Callable[[Viewer], M], patience_seconds: float = PATIENCE_SECONDS) -> M:
        """Call the query `view` for the current visitor. Only the operator gets its private fields.

        Others don't see a repository unless GitHub has recently confirmed that it is public, or does so
        within `patience_seconds`. This also sets `g.is_operator`.
        """
        g.is_operator = is_operator(self._settings, self._database)
        if not g.is_operator:
            self._checker.confirm_stale(patience_seconds)
        with self._database() as session:
            since = self._checker.listening_since
            shown = view(Viewer(session, self._settings, is_operator=g.is_operator, listening_since=since))
        return shown if g.is_operator else keep_allowed(shown, PUBLIC)


def is_operator(settings: ServerSettings, database: Database) -> bool:
    """Return whether the request has the operator's token or a valid cookie. A wrong token gets a 401."""
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer":  # another scheme, such as Basic, is meant for a proxy
        if "key" not in cookie:
            return False
        with database() as session:
            row = session.get(SignInRow, digest_of(cookie["key"]))
            return row is not None and row.ends_at > now()
    if not _is_token(settings, given):
        abort(401, "The operator's token is wrong.")
    return True


def page(template: str, **values: object) -> Response:
    text = render(template, url_for=url_for, request=request, is_operator=g.get("is_operator"), **values)
    return Response(text, headers=HEADERS, mimetype="text/html")


def error_page(
    error: HTTPException, *, is_live: bool = False, is_brief: bool = False
) -> tuple[Response, int]:
    """Return the page for an HTTP error.

    With `is_live`, the page keeps polling. With `is_brief`, a page that is already open keeps its content.
    """
    return page("error", error=error, is_live=is_live, is_brief=is_brief), error.code or 500


def plain_text(content: bytes) -> Response:
    """Serve content that a script could have written, in such a way that no browser renders it as HTML."""
    policy = "sandbox; default-src 'none'; frame-ancestors 'none'"
    return Response(content, headers=HEADERS | {"Content-Security-Policy": policy}, mimetype="text/plain")


def as_json(view: BaseModel) -> Response:
    text = json.dumps(to_json(view), separators=(",", ":"))
    return Response(text, headers=HEADERS, mimetype="application/json")


def access_routes(settings: ServerSettings, database: Database) -> Blueprint:
    """Return the routes for signing in and out.

    The cookie holds only a key to a row in the database, so signing out also ends all copies of the cookie.
    """
    routes = Blueprint("access", __name__)

    @routes.record_once
    def sign_cookies(state: BlueprintSetupState) -> None:
        # Sign cookies with the token, so that changing the token signs everyone out.
        state.app.config.update(
            SECRET_KEY=settings.operator_token,
            SESSION_COOKIE_NAME="compile_triage",
            SESSION_COOKIE_SAMESITE="Lax",
            SESSION_COOKIE_SECURE=(settings.public_url or "").startswith("https:"),
            PERMANENT_SESSION_LIFETIME=SIGNED_IN_FOR,
            SESSION_REFRESH_EACH_REQUEST=False,
        )

    def forget_cookie() -> None:
        if "key" in cookie:
            with database.begin() as session:
                session.execute(delete(SignInRow).filter_by(digest=digest_of(cookie["key"])))
        if cookie:
            cookie.clear()

    @routes.route("/sign-in", methods=["GET", "POST"])
    def sign_in() -> ResponseReturnValue:
        if request.method != "POST":
            return page("sign_in", has_token=bool(settings.operator_token))
        request.max_content_length = FORM_BYTES
        if not _is_token(settings, request.form.get("token", "")):
            return page("sign_in", has_token=bool(settings.operator_token), is_wrong=True), 401
        forget_cookie()  # end any earlier sign-in, or copies of its cookie would outlive a sign-out
        key = secrets.token_urlsafe()
        with database.begin() as session:
            session.execute(delete(SignInRow).where(SignInRow.ends_at < now()))
            session.add(SignInRow(digest=digest_of(key), ends_at=now() + SIGNED_IN_FOR))
        cookie.permanent = True
        cookie["key"] = key
        wanted = request.args.get("next", "")
        return redirect(wanted if OWN_PATH.fullmatch(wanted) else url_for("pages.issues"), 303)

    @routes.post("/sign-out")
    def sign_out() -> ResponseReturnValue:
        forget_cookie()
        return redirect(url_for("pages.issues"), 303)

    return routes


def _is_token(settings: ServerSettings, given: str) -> bool:
    token = settings.operator_token
    return token is not None and hmac.compare_digest(given.strip().encode(errors="replace"), token.encode())


class VisibilityChecker:
    """Asks GitHub, when a page is requested, whether the repositories are still public.

    The control tasks usually do this in advance, but they lag behind a long queue or just after a start.
    """

    def __init__(self, context: GitHubContext) -> None:
        self.listening_since = now()
        self._context = context
        self._asker = ThreadPoolExecutor(1)
        self._lock = threading.Lock()
        self._asked: dict[int, tuple[float, Future[None]]] = {}

    def confirm_stale(self, patience_seconds: float) -> None:
        """Ask GitHub whether each unconfirmed repository is public, and wait up to `patience_seconds`."""
        asked = [self._ask(row_id) for row_id in self._stale_ids()]
        if asked:
            deadline = max(started for started, _ in asked) + patience_seconds
            wait([answer for _, answer in asked], timeout=max(0, deadline - time.monotonic()))

    def _stale_ids(self) -> list[int]:
        settings = self._context.settings
        is_fresh = is_public(settings) & (RepositoryRow.confirmed_at >= self.listening_since)
        just_hidden = RepositoryRow.hidden_at > after(-LAG_TICKS * settings.retry_seconds)
        query = select(RepositoryRow.id).filter_by(private=False, missing_since=None)
        query = query.where(
            is_served(settings), ~is_quiet(), ~is_fresh, just_hidden.is_not(True), is_in_use()
        )
        with self._context.database() as session:
            return list(session.scalars(query))

    def _ask(self, row_id: int) -> tuple[float, Future[None]]:
        """Return the start time and future of a request about a repository, reusing a recent request."""
        with self._lock:
            if row_id in self._asked:
                started, answer = self._asked[row_id]
                if not answer.done() or time.monotonic() - started <= self._context.settings.retry_seconds:
                    return started, answer
            self._asked[row_id] = time.monotonic(), self._asker.submit(self._confirm, row_id)
            return self._asked[row_id]

    def _confirm(self, row_id: int) -> None:
        try:
            try_to_confirm(self._context, row_id)
        except DBAPIError as error:
            log.error("repository %d is not confirmed, as the database failed: %s", row_id, cause_of(error))
