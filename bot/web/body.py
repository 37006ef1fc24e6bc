"""Reading a request's body under a cap."""

from flask import abort, request


def read_body(max_bytes: int) -> bytes:
    refusal = f"the body is over the limit of {max_bytes // 2**20} MiB"
    if (request.content_length or 0) > max_bytes:
        abort(413, refusal)
    # One byte over: Werkzeug cuts a chunked body at its limit without a word.
    request.max_content_length = max_bytes + 1
    body = request.get_data()
    if len(body) > max_bytes:
        abort(413, refusal)
    return body
