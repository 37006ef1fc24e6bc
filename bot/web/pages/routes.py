"""Each view twice: as a page, and under /api as JSON."""

from collections.abc import Callable

from flask import Blueprint, abort, g, redirect, request, url_for
from flask.typing import ResponseReturnValue
from pydantic import BaseModel, ValidationError
from werkzeug.exceptions import HTTPException

from bot.settings import ServerSettings
from bot.store.database import Database
from bot.store.views.audience import Audience
from bot.store.views.heat import heat_map
from bot.store.views.issue import issue_view
from bot.store.views.listing import listing
from bot.store.views.record import record
from bot.store.views.regressions import regressions
from bot.store.views.runners import runners
from bot.store.views.search import Search
from bot.store.views.sweeps import sweeps
from bot.web.messages import NUMBER
from bot.web.pages.access import access_routes, is_operator
from bot.web.pages.responses import as_json, page

View = Callable[..., BaseModel]


def dashboard_routes(settings: ServerSettings, database: Database) -> list[Blueprint]:
    pages, api = Blueprint("pages", __name__), Blueprint("api", __name__, url_prefix="/api")

    def add(name: str, path: str, view: View) -> None:
        def read(**place: object) -> BaseModel:
            g.is_operator = is_operator(settings)
            with database() as session:
                return view(Audience(session, settings, is_operator=g.is_operator), **place)

        def show(**place: object) -> ResponseReturnValue:
            return page(name, view=read(**place), search=g.get("search"), name=name)

        pages.get("/" if name == "issues" else path, endpoint=name, strict_slashes=False)(show)
        api.get(path, endpoint=name, strict_slashes=False)(lambda **place: as_json(read(**place)))

    add("issues", "/issues", lambda audience: listing(audience, _search()))
    add("issue", f"/issues/<owner>/<repository>/<{NUMBER}:number>", _issue)
    add("heatmap", "/heatmap", lambda audience: heat_map(audience, _search()))
    add("regressions", "/regressions", regressions)
    add("sweeps", "/sweeps", lambda audience: sweeps(audience, _search().page))
    add("runners", "/runners", runners)
    add("record", "/record", record)

    # For whoever shortens an issue's address.
    pages.add_url_rule("/issues", "all_issues", lambda: redirect(url_for(".issues")), strict_slashes=False)

    @pages.errorhandler(HTTPException)
    def explain(error: HTTPException) -> ResponseReturnValue:
        return page("error", error=error), error.code or 500

    return [pages, api, access_routes(settings)]


def _search() -> Search:
    try:
        g.search = search = Search.model_validate(request.args.to_dict())
    except ValidationError as error:
        first = error.errors()[0]
        abort(400, f"{first['loc'][0]}: {first['msg']}")
    return search


def _issue(audience: Audience, owner: str, repository: str, number: int) -> BaseModel:
    name = f"{owner}/{repository}"
    # One answer for what is private and what isn't there.
    return issue_view(audience, name, number) or abort(404, "The bot has no such issue, or it is private.")
