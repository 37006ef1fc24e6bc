"""Templates to HTML. Style and script are inline, so that a page is one file, and nothing else may run."""

from base64 import b64encode
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from bot.web.pages import filters
from bot.web.pages.chart import chart_of
from bot.writing.verdict import LAYERS

STYLE, SCRIPT = (files(__package__).joinpath(name).read_text("utf-8") for name in ("style.css", "live.js"))


def _only(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"


POLICY = (
    f"default-src 'none'; style-src {_only(STYLE)}; script-src {_only(SCRIPT)}; img-src data:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'"
)

TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATES.filters |= filters.BY_NAME
TEMPLATES.globals |= {
    "STYLE": Markup(STYLE),
    "SCRIPT": Markup(SCRIPT),
    "POLICY": POLICY,
    "LAYERS": LAYERS | {"user": "the script"},
    "chart_of": chart_of,
}


def render(template: str, **values: object) -> bytes:
    return TEMPLATES.get_template(f"{template}.html").render(values).encode(errors="replace")
