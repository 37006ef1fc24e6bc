"""Serving under a path, such as https://example.com/triage."""

from collections.abc import Iterable
from urllib.parse import urlsplit
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from werkzeug.middleware.proxy_fix import ProxyFix


def under_path_of(public_url: str | None, app: WSGIApplication) -> WSGIApplication:
    """Links begin with that address's path, or else the proxy's. A proxy may strip it or pass it on."""
    prefix = urlsplit(public_url or "").path
    if not prefix:
        return ProxyFix(app, x_for=0, x_proto=0, x_prefix=1)

    def mounted(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path = environ.get("PATH_INFO", "")
        if f"{path}/".startswith(f"{prefix}/"):
            path = path.removeprefix(prefix) or "/"
        return app({**environ, "SCRIPT_NAME": prefix, "PATH_INFO": path}, start_response)

    return mounted
