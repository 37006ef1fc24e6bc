"""Shows a view to whoever made the request in hand: all of it to the operator, the public part to others.

The operator's token, which shows private repositories: in a header, or once in a form for a cookie.

Asking GitHub, when someone looks, about the repositories whose pages lack its recent word.

A page or its JSON as an answer to the request in hand.

Who is signed in to the dashboard. A cookie holds only a key, so signing out ends its copies too.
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

from flask import Blueprint, Response, abort, g, redirect, request, session, url_for
from flask.blueprints import BlueprintSetupState
from flask.typing import ResponseReturnValue
from pydantic import BaseModel
from sqlalchemy import delete, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session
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
    "Cache-Control": "no-store",  # and a public one may turn private
}


def page(template: str, **values: object) -> Response:
    text = render(template, url_for=url_for, request=request, is_operator=g.get("is_operator"), **values)
    return Response(text, headers=HEADERS, mimetype="text/html")


def error_page(
    error: HTTPException, *, is_live: bool = False, is_brief: bool = False
) -> tuple[Response, int]:
    """A live one goes on asking. While a brief one lasts, a page that is already open keeps what it shows."""
    return page("error", error=error, is_live=is_live, is_brief=is_brief), error.code or 500


def plain_text(content: bytes) -> Response:
    """For what a script could have written. No browser takes it for a page."""
    policy = "sandbox; default-src 'none'; frame-ancestors 'none'"
    return Response(content, headers=HEADERS | {"Content-Security-Policy": policy}, mimetype="text/plain")


def as_json(view: BaseModel) -> Response:
    return Response(
        json.dumps(to_json(view), separators=(",", ":")), headers=HEADERS, mimetype="application/json"
    )


SIGNED_IN_FOR = timedelta(days=30)


def start_sign_in(session: Session) -> str:
    """Gives the new key."""
    session.execute(delete(SignInRow).where(SignInRow.ends_at < now()))
    key = secrets.token_urlsafe()
    session.add(SignInRow(digest=digest_of(key), ends_at=now() + SIGNED_IN_FOR))
    return key


def is_signed_in(session: Session, key: str) -> bool:
    row = session.get(SignInRow, digest_of(key))
    return row is not None and row.ends_at > now()


def end_sign_in(session: Session, key: str) -> None:
    session.execute(delete(SignInRow).filter_by(digest=digest_of(key)))


FORM_BYTES = 8192
OWN_PATH = re.compile(r"/(?![/\\])[!-~]*")  # a browser takes //host and /\host for another site


def is_operator(settings: ServerSettings, database: Database) -> bool:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer":  # another scheme is a proxy's business
        with database() as record:
            return "key" in session and is_signed_in(record, session["key"])
    if not _is_token(settings, given):
        abort(401, "The operator's token is wrong.")
    return True


def access_routes(settings: ServerSettings, database: Database) -> Blueprint:
    routes = Blueprint("access", __name__)

    @routes.record_once
    def sign_cookies(state: BlueprintSetupState) -> None:
        # Signed with the token, so that a new token signs everyone out.
        state.app.config.update(
            SECRET_KEY=settings.operator_token,
            SESSION_COOKIE_NAME="compile_triage",
            SESSION_COOKIE_SAMESITE="Lax",
            SESSION_COOKIE_SECURE=(settings.public_url or "").startswith("https:"),
            PERMANENT_SESSION_LIFETIME=SIGNED_IN_FOR,
            SESSION_REFRESH_EACH_REQUEST=False,
        )

    def forget_cookie() -> None:
        if "key" in session:
            with database.begin() as record:
                end_sign_in(record, session["key"])
        if session:
            session.clear()

    @routes.route("/sign-in", methods=["GET", "POST"])
    def sign_in() -> ResponseReturnValue:
        if request.method != "POST":
            return page("sign_in", has_token=bool(settings.operator_token))
        request.max_content_length = FORM_BYTES
        if not _is_token(settings, request.form.get("token", "")):
            return page("sign_in", has_token=bool(settings.operator_token), is_wrong=True), 401
        forget_cookie()  # or no later sign-out would end the copies of the one that is replaced
        with database.begin() as record:
            key = start_sign_in(record)
        session.permanent, session["key"] = True, key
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


PATIENCE_SECONDS = 3  # after this the page is made without them


class VisibilityChecker:
    """The control tasks do this in advance, but not behind a long queue or just after a start."""

    def __init__(self, context: GitHubContext) -> None:
        self.listening_since = now()
        self._context = context
        self._asker = ThreadPoolExecutor(1)
        self._lock = threading.Lock()
        self._asked: dict[int, tuple[float, Future[None]]] = {}

    def confirm_stale(self, patience_seconds: float) -> None:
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
        """At most once a tick, however many look."""
        with self._lock:
            last = self._asked.get(row_id)
            if last is None or (
                last[1].done() and time.monotonic() - last[0] > self._context.settings.retry_seconds
            ):
                self._asked[row_id] = time.monotonic(), self._asker.submit(self._confirm, row_id)
            return self._asked[row_id]

    def _confirm(self, row_id: int) -> None:
        try:
            try_to_confirm(self._context, row_id)
        except DBAPIError as error:
            log.error("repository %d is not confirmed, as the database failed: %s", row_id, cause_of(error))


M = TypeVar("M", bound=BaseModel)


class ViewAccess:
    def __init__(self, settings: ServerSettings, database: Database) -> None:
        self._settings = settings
        self._database = database
        self._checker = VisibilityChecker(GitHubContext(settings, database, GitHubApp(settings)))

    def read(self, view: Callable[[Viewer], M], patience_seconds: float = PATIENCE_SECONDS) -> M:
        """A repository that GitHub doesn't confirm as public within `patience_seconds` is left out."""
        g.is_operator = is_operator(self._settings, self._database)
        if not g.is_operator:
            self._checker.confirm_stale(patience_seconds)
        with self._database() as session:
            since = self._checker.listening_since
            shown = view(Viewer(session, self._settings, is_operator=g.is_operator, listening_since=since))
        return shown if g.is_operator else keep_allowed(shown, PUBLIC)
