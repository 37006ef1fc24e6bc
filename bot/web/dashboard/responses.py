"""A page or its JSON as an answer to the request in hand."""

import json

from flask import Response, g, request, url_for
from pydantic import BaseModel
from werkzeug.exceptions import HTTPException

from bot.web.dashboard.rendering import POLICY, render
from bot.writing.json_output import to_json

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
