"""Reads the body of a request, up to a size limit."""

from typing import TypeVar

from flask import abort, request
from pydantic import ValidationError

from workers.schema.triage import Message

M = TypeVar("M", bound=Message)
MAX_BYTES = 32 * 2**20  # findings hold every trial, each with tracebacks and output
NUMBER = f"int(max={2**31 - 1})"  # a route's converter for numbers that fit an INTEGER column
NO_CONTENT = ("", 204)


def read_body(max_bytes: int) -> bytes:
    """Return the request's body, or answer 413 if it is larger than `max_bytes`."""
    refusal = f"the body is over the limit of {max_bytes // 2**20} MiB"
    if (request.content_length or 0) > max_bytes:
        abort(413, refusal)
    # Allow one more byte to detect an overrun, because Werkzeug silently cuts a chunked body at its limit.
    request.max_content_length = max_bytes + 1
    body = request.get_data()
    if len(body) > max_bytes:
        abort(413, refusal)
    return body


def read_message(message: type[M]) -> M:
    """Parse the request's body as a runner's message of this type, or answer 400."""
    try:
        return message.model_validate_json(read_body(MAX_BYTES))
    except ValidationError as error:
        first = error.errors()[0]
        abort(400, f"not a valid {message.__name__}: {first['loc']}: {first['msg']}")
