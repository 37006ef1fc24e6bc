"""Serves the two pages of `compile-triage setup`, which create a GitHub App and receive its secrets."""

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
{% if saved.path %}
<p>Its settings are saved in <code>{{ saved.path }}</code>.</p>
{% else %}
<p>Its settings could not be saved, and GitHub won't give the key again.
Copy them into a file that only you can read, or make room on the disk and reload this page.</p>
<pre>{{ saved.text }}</pre>
{% endif %}
<p>Now <a href="{{ app.html_url }}/installations/new">install it on your repositories</a>.</p>
"""
LINGER_SECONDS = 5  # how long to keep serving after the last visit, for a reload or a second tab


@dataclass(frozen=True)
class SetupOptions:
    github_url: str
    github_site: str
    public_url: str
    organisation: str | None
    name: str | None


@dataclass(frozen=True)
class SavedSettings:
    """The text of a new App's settings, and the file that holds it, or None if it could not be written."""

    text: str = field(repr=False)
    path: Path | None


Save = Callable[[NewApp], SavedSettings]


class SetupWizard:
    """The set-up pages. They remember each App created, because GitHub exchanges a code only once."""

    def __init__(self, options: SetupOptions, address: str, save: Save) -> None:
        self.state = secrets.token_urlsafe()
        self._options = options
        self._address = address
        self._save = save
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
        """Return whether every new App's settings are saved, and the pages have been idle for a while."""
        with self._lock:
            all_saved = bool(self._apps) and self._apps.keys() == self._saved.keys()
            return all_saved and time.monotonic() > self._visited_at + LINGER_SECONDS

    def _check_state(self) -> None:
        # Without this check, another site open in the browser could hand us an App of its own.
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
        saved = self._saved.get(code) or self._save(self._apps[code])
        if saved.path:
            self._saved[code] = saved
        self._visited_at = time.monotonic()
        page = render_template_string(HEAD + DONE, app=self._apps[code], saved=saved)
        return page, {"Cache-Control": "no-store", "Referrer-Policy": "no-referrer"}


def run_wizard(options: SetupOptions, port: int, announce: Callable[[str], None], save: Save) -> None:
    """Serve the set-up pages on localhost until `save` has written the new App's settings to a file."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # its access log would show GitHub's code
    with listen("127.0.0.1", port) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        wizard = SetupWizard(options, address, save)
        server = make_server("127.0.0.1", 0, wizard.pages(), threaded=True, fd=listener.fileno())
        threading.Thread(target=server.serve_forever, daemon=True).start()
        announce(f"{address}/?state={wizard.state}")
        while not wizard.is_over():
            time.sleep(0.2)
        server.shutdown()
