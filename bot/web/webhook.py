"""POST /webhook: verify, store, commit, answer. GitHub waits 10 s and never tries again."""

import json
import re
from typing import Any

from flask import Blueprint, abort, request
from flask.typing import ResponseReturnValue

from bot.github.events import is_signed
from bot.store.database import Database
from bot.store.deliveries import prepare_delivery, store_delivery
from bot.tasks.dispatch import INGEST, Send, TaskCall
from bot.web.request import read_body

# An issue's body has at most 65,536 characters; even all escaped, and twice in an edit, it fits.
MAX_BYTES = 2 * 2**20


def webhook_routes(secret: str, database: Database, send: Send) -> Blueprint:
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
