"""A server on loopback that gives fixed answers, and a language model behind an OpenAI-compatible one."""

import json
import threading
from contextlib import contextmanager

from flask import Flask, request
from werkzeug.serving import make_server


@contextmanager
def serving(answer):
    """Yield the address of a server that hands each request to `answer`."""
    app = Flask(__name__)
    app.route("/<path:path>", methods=["GET", "POST"])(lambda path: answer(request))
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()


def chat_endpoint(reply):
    """Return an `answer` for `serving`. `reply` takes a request's messages, and returns the model's text."""

    def answer(asked):
        message = {"role": "assistant", "content": reply(asked.json["messages"])}
        choices = [{"index": 0, "finish_reason": "stop", "message": message}]
        completion = {"id": "1", "object": "chat.completion", "created": 0, "model": asked.json["model"]}
        return json.dumps(completion | {"choices": choices}), 200, {"Content-Type": "application/json"}

    return answer
