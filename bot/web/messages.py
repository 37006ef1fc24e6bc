"""Reading what a runner sends."""

from typing import TypeVar

from flask import abort
from pydantic import ValidationError

from bot.web.body import read_body
from workers.schema.triage import Message

M = TypeVar("M", bound=Message)

MAX_BYTES = 32 * 2**20  # findings hold every trial, each with tracebacks and output
NUMBER = f"int(max={2**31 - 1})"  # what an INTEGER column holds
NO_CONTENT = ("", 204)


def read_message(message: type[M]) -> M:
    try:
        return message.model_validate_json(read_body(MAX_BYTES))
    except ValidationError as error:
        first = error.errors()[0]
        abort(400, f"not a valid {message.__name__}: {first['loc']}: {first['msg']}")
