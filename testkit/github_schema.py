"""Holding requests, replies and webhooks against GitHub's published OpenAPI description."""

import json
import re
from functools import cache
from pathlib import Path

from jsonschema import Draft4Validator

FOLDER = Path(__file__).parents[1] / ".venv/share"
AGREED = set()


@cache
def description():
    found = sorted(FOLDER.glob("github-openapi-*.json"))
    assert found, "GitHub's OpenAPI description is missing: run `scripts/setup --tests`"
    return json.loads(found[-1].read_text(), object_hook=_with_null)


def _with_null(schema):
    """OpenAPI 3.0's one word that JSON Schema lacks."""
    return {"anyOf": [{"type": "null"}, schema]} if schema.get("nullable") is True else schema


def resolved(item):
    if "$ref" not in item:
        return item
    section, name = item["$ref"].split("/")[2:]
    return resolved(description()["components"][section][name])


def validate(value, schema):
    Draft4Validator({**schema, "components": description()["components"]}).validate(value)


def json_schema(holder):
    return resolved(holder)["content"]["application/json"]["schema"]


@cache
def patterns():
    """Those with fewer variables first, so that `issues/comments` is not taken for an issue's number."""
    ordered = sorted(description()["paths"], key=lambda template: template.count("{"))
    return [
        (re.compile(re.sub(r"\{[\w-]+\}", "[^/]+", each.replace("{path}", ".+"))), each) for each in ordered
    ]


def operation(method, path):
    candidates = [
        description()["paths"][template] for pattern, template in patterns() if pattern.fullmatch(path)
    ]
    found = [each[method.lower()] for each in candidates if method.lower() in each]
    assert found, f"GitHub has no {method} {path}"
    return found[0]


def check_exchange(exchange):
    # Most exchanges differ from an earlier one in ids, ports and times alone.
    if (likeness := re.sub(r"\d{4,}|\d\d:\d\d:\d\d", "", repr(exchange))) not in AGREED:
        _check_exchange(exchange)
        AGREED.add(likeness)


def _check_exchange(exchange):
    described = operation(exchange.method, exchange.path)
    parameters = [resolved(each) for each in described.get("parameters", [])]
    schemas = {each["name"]: resolved(each["schema"]) for each in parameters if each["in"] == "query"}
    for name, value in exchange.query.items():
        assert name in schemas, f"{exchange.path} takes no {name}"
        validate(int(value) if schemas[name].get("type") == "integer" else value, schemas[name])
    if "requestBody" in described:
        validate(exchange.body, json_schema(described["requestBody"]))
    else:
        assert exchange.body is None
    if exchange.status >= 300:  # the description lists only some of each route's errors
        if exchange.reply is not None:
            validate(exchange.reply, {"$ref": "#/components/schemas/basic-error"})
        return
    response = resolved(described["responses"][str(exchange.status)])
    if "content" in response:
        validate(exchange.reply, json_schema(response))


def check_event(event):
    name = f"{event.name}-{event.payload['action']}".replace("_", "-")
    validate(event.payload, json_schema(description()["x-webhooks"][name]["post"]["requestBody"]))
