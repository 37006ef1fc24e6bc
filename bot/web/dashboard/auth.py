"""The operator's token, which shows private repositories: in a header, or once in a form for a cookie."""

import hmac
import re

from flask import Blueprint, abort, redirect, request, session, url_for
from flask.blueprints import BlueprintSetupState
from flask.typing import ResponseReturnValue

from bot.settings import ServerSettings
from bot.store.database import Database
from bot.store.sign_ins import SIGNED_IN_FOR, end_sign_in, is_signed_in, start_sign_in
from bot.web.dashboard.responses import page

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
