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


def error_page(error: HTTPException) -> tuple[Response, int]:
    return page("error", error=error), error.code or 500


def hostile_file(name: str, content: bytes) -> Response:
    """It may be styled and link to its neighbours, but runs nothing, loads nothing and sends no form."""
    # The origin is kept so that links carry the operator's cookie. With no script, nothing can read it.
    policy = "sandbox allow-same-origin; default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'"
    headers = HEADERS | {"Content-Security-Policy": f"{policy}; form-action 'none'; frame-ancestors 'none'"}
    return Response(
        content, headers=headers, mimetype="text/html" if name.endswith(".html") else "text/plain"
    )


def as_json(view: BaseModel) -> Response:
    return Response(
        json.dumps(to_json(view), separators=(",", ":")), headers=HEADERS, mimetype="application/json"
    )
