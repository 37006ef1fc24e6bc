"""The two pages of the guided set-up: one sends the manifest to GitHub, one takes the new App's secrets."""

import hmac
import json
import logging
import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass

from flask import Flask, abort, render_template_string, request
from flask.typing import ResponseReturnValue
from werkzeug.serving import make_server

from bot.github.errors import GitHubError
from bot.github.manifest import NewApp, build_manifest, exchange_code, form_address
from bot.web.listening import listen

HEAD = '<!doctype html><meta charset="utf-8"><title>Set up compile-triage</title>'
FORM = """
<h1>Create the GitHub App</h1>
<p>Its webhook will be {{ manifest.hook_attributes.url }}. It asks for:</p>
<ul>
{% for name, level in manifest.default_permissions.items() %}<li>{{ name }}: {{ level }}</li>{% endfor %}
</ul>
<form method="post" action="{{ action }}">
  <input type="hidden" name="manifest" value="{{ manifest_json }}">
  <button>Continue on GitHub</button>
</form>
"""
DONE = """
<h1>The App is created</h1>
<p>Its settings are saved.
Now <a href="{{ app.html_url }}/installations/new">install it on your repositories</a>.</p>
"""


@dataclass(frozen=True)
class Wish:
    github_url: str
    github_site: str
    public_url: str
    organisation: str | None
    name: str | None


def guide(wish: Wish, port: int, announce: Callable[[str], None], keep: Callable[[NewApp], None]) -> None:
    """Serves the pages on the loopback until `keep` has been given the new App."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # its log would hold the code
    done, state = threading.Event(), secrets.token_urlsafe()
    with listen("127.0.0.1", port) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        app = _pages(wish, address, state, keep, done)
        server = make_server("127.0.0.1", 0, app, threaded=True, fd=listener.fileno())
        threading.Thread(target=server.serve_forever, daemon=True).start()
        announce(f"{address}/?state={state}")
        done.wait()
        server.shutdown()


def _pages(
    wish: Wish, address: str, state: str, keep: Callable[[NewApp], None], done: threading.Event
) -> Flask:
    app = Flask(__name__, static_folder=None)

    @app.before_request
    def check_state() -> None:
        # Or another page in the browser could hand us an App of its own.
        if not hmac.compare_digest(request.args.get("state", "").encode(errors="replace"), state.encode()):
            abort(403, "Open the address that `compile-triage setup` printed, with all that follows the `?`.")

    @app.get("/")
    def form() -> ResponseReturnValue:
        manifest = build_manifest(wish.public_url, f"{address}/created", wish.name)
        action = form_address(wish.github_site, wish.organisation, state)
        return render_template_string(
            HEAD + FORM, manifest=manifest, manifest_json=json.dumps(manifest), action=action
        )

    @app.get("/created")
    def created() -> ResponseReturnValue:
        try:
            new = exchange_code(wish.github_url, request.args["code"])
        except GitHubError as error:
            abort(502, f"{error}. Reload this page; if the code is over an hour old, begin again.")
        keep(new)
        response = app.make_response(render_template_string(HEAD + DONE, app=new))
        response.call_on_close(done.set)
        return response

    return app
