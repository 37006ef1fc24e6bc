"""The two pages of the guided set-up: one sends the manifest to GitHub, one takes the new App's secrets."""

import hmac
import json
import logging
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from flask import Flask, abort, render_template_string, request
from flask.typing import ResponseReturnValue
from werkzeug.serving import make_server

from bot.github.api import GitHubError
from bot.github.app import NewApp, build_manifest, exchange_code, form_address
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
{% if kept.path %}
<p>Its settings are saved in <code>{{ kept.path }}</code>.</p>
{% else %}
<p>Its settings could not be saved, and GitHub won't give the key again.
Copy them into a file that only you can read, or make room on the disk and reload this page.</p>
<pre>{{ kept.text }}</pre>
{% endif %}
<p>Now <a href="{{ app.html_url }}/installations/new">install it on your repositories</a>.</p>
"""
LINGER_SECONDS = 5  # after the last visit, for a reload or a second tab


@dataclass(frozen=True)
class SetupOptions:
    github_url: str
    github_site: str
    public_url: str
    organisation: str | None
    name: str | None


@dataclass(frozen=True)
class SavedSettings:
    """A new App's settings, and the file that holds them if one could be written."""

    text: str = field(repr=False)
    path: Path | None


Keep = Callable[[NewApp], SavedSettings]


class SetupWizard:
    """Remembers each App that GitHub has handed out, as it answers a code only once."""

    def __init__(self, options: SetupOptions, address: str, keep: Keep) -> None:
        self.state = secrets.token_urlsafe()
        self._options = options
        self._address = address
        self._keep = keep
        self._apps: dict[str, NewApp] = {}  # by code
        self._saved: dict[str, SavedSettings] = {}
        self._visited_at = time.monotonic()
        self._lock = threading.Lock()

    def pages(self) -> Flask:
        app = Flask(__name__, static_folder=None)
        app.before_request(self._check_state)
        app.get("/")(self._form)
        app.get("/created")(self._created)
        return app

    def is_over(self) -> bool:
        with self._lock:
            all_saved = bool(self._apps) and self._apps.keys() == self._saved.keys()
            return all_saved and time.monotonic() > self._visited_at + LINGER_SECONDS

    def _check_state(self) -> None:
        # Or another page in the browser could hand us an App of its own.
        given = request.args.get("state", "").encode(errors="replace")
        if not hmac.compare_digest(given, self.state.encode()):
            abort(403, "Open the address that `compile-triage setup` printed, with all that follows the `?`.")

    def _form(self) -> ResponseReturnValue:
        with self._lock:
            if self._apps:
                return self._done_page([*self._apps][-1])
        options = self._options
        manifest = build_manifest(options.public_url, f"{self._address}/created", options.name)
        action = form_address(options.github_site, options.organisation, self.state)
        return render_template_string(
            HEAD + FORM, manifest=manifest, manifest_json=json.dumps(manifest), action=action
        )

    def _created(self) -> ResponseReturnValue:
        code = request.args["code"]
        with self._lock:
            if code not in self._apps:
                try:
                    self._apps[code] = exchange_code(self._options.github_url, code)
                except GitHubError as error:
                    abort(502, f"{error}. Reload this page; if the code is over an hour old, begin again.")
            return self._done_page(code)

    def _done_page(self, code: str) -> ResponseReturnValue:
        kept = self._saved.get(code) or self._keep(self._apps[code])
        if kept.path:
            self._saved[code] = kept
        self._visited_at = time.monotonic()
        page = render_template_string(HEAD + DONE, app=self._apps[code], kept=kept)
        return page, {"Cache-Control": "no-store", "Referrer-Policy": "no-referrer"}


def run_wizard(options: SetupOptions, port: int, announce: Callable[[str], None], keep: Keep) -> None:
    """Serves the pages on the loopback until `keep` has saved the new App's settings."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # its log would hold the code
    with listen("127.0.0.1", port) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        steps = SetupWizard(options, address, keep)
        server = make_server("127.0.0.1", 0, steps.pages(), threaded=True, fd=listener.fileno())
        threading.Thread(target=server.serve_forever, daemon=True).start()
        announce(f"{address}/?state={steps.state}")
        while not steps.is_over():
            time.sleep(0.2)
        server.shutdown()
