"""Each view twice: as a page, and under /api as JSON."""

from collections.abc import Callable
from typing import TypeVar

from flask import Blueprint, abort, g, redirect, request, url_for
from flask.typing import ResponseReturnValue
from pydantic import BaseModel, ValidationError
from werkzeug.exceptions import HTTPException

from bot.github.app import GitHubApp
from bot.policy.removal import keep_allowed
from bot.settings import ServerSettings
from bot.store.database import Database
from bot.store.tables import SweepRow
from bot.tasks.context import GitHubContext
from bot.web.dashboard.auth import access_routes, is_operator
from bot.web.dashboard.responses import HEADERS, as_json, error_page, hostile_file, page
from bot.web.dashboard.views.issue import IssueView, issue_view, visible_issue
from bot.web.dashboard.views.issues import heat_map, listing
from bot.web.dashboard.views.public import PUBLIC
from bot.web.dashboard.views.runners import runners
from bot.web.dashboard.views.search import Search
from bot.web.dashboard.views.stats import record, regressions
from bot.web.dashboard.views.sweeps import SweepChanges, sweep_changes, sweeps
from bot.web.dashboard.views.viewer import Viewer
from bot.web.dashboard.visibility import VisibilityChecker
from bot.web.request import NUMBER
from bot.writing.trace import trace_archive, trace_file

View = Callable[..., BaseModel]
M = TypeVar("M", bound=BaseModel)
ISSUE = f"/issues/<owner>/<repository>/<{NUMBER}:number>"


def dashboard_routes(settings: ServerSettings, database: Database) -> list[Blueprint]:
    pages, api = Blueprint("pages", __name__), Blueprint("api", __name__, url_prefix="/api")
    confirmer = VisibilityChecker(GitHubContext(settings, database, GitHubApp(settings)))

    def read(view: Callable[..., M], **place: object) -> M:
        g.is_operator = is_operator(settings, database)
        if not g.is_operator:
            confirmer.confirm_stale()
        with database() as session:
            since = confirmer.listening_since
            shown = view(Viewer(session, settings, is_operator=g.is_operator, listening_since=since), **place)
        return shown if g.is_operator else keep_allowed(shown, PUBLIC)

    def add(name: str, path: str, view: View) -> None:
        def show(**place: object) -> ResponseReturnValue:
            return page(name, view=read(view, **place), search=g.get("search"), name=name)

        pages.get("/" if name == "issues" else path, endpoint=name, strict_slashes=False)(show)
        api.get(path, endpoint=name, strict_slashes=False)(lambda **place: as_json(read(view, **place)))

    add("issues", "/issues", lambda viewer: listing(viewer, _search()))
    add("issue", ISSUE, _issue)
    add("heatmap", "/heatmap", lambda viewer: heat_map(viewer, _search()))
    add("regressions", "/regressions", regressions)
    add("sweeps", "/sweeps", lambda viewer: sweeps(viewer, _search().page))
    add("sweep", f"/sweeps/<{NUMBER}:sweep>", _sweep)
    add("runners", "/runners", runners)
    add("record", "/record", record)

    @pages.get(f"{ISSUE}/trace/<path:name>")
    def trace(name: str, **place: object) -> ResponseReturnValue:
        archive = trace_archive(read(_issue, **place).trials)
        content = archive and trace_file(archive, name)
        return hostile_file(name, content) if content else abort(404, "The issue's trace has no such file.")

    # For whoever shortens an issue's address.
    pages.add_url_rule("/issues", "all_issues", lambda: redirect(url_for(".issues")), strict_slashes=False)

    pages.register_error_handler(HTTPException, error_page)
    return [pages, api, access_routes(settings, database)]


def _search() -> Search:
    try:
        g.search = search = Search.model_validate(request.args.to_dict())
    except ValidationError as error:
        first = error.errors()[0]
        abort(400, f"{first['loc'][0]}: {first['msg']}")
    return search


def _sweep(viewer: Viewer, sweep: int) -> SweepChanges:
    row = viewer.session.get(SweepRow, sweep) or abort(404, "There is no such sweep.")
    return sweep_changes(viewer, row, _search().page)


def _issue(viewer: Viewer, owner: str, repository: str, number: int) -> IssueView:
    name = f"{owner}/{repository}"
    issue = visible_issue(viewer, name, number)
    view = issue and issue_view(viewer, issue)
    if not (issue and view):  # one answer for what is private and what isn't there
        abort(404, "The bot has no such issue, or it is private.")
    if (issue.repository.key, issue.number) != (name.lower(), number):
        new_owner, _, new_name = issue.repository.name.partition("/")
        moved = redirect(url_for(".issue", owner=new_owner, repository=new_name, number=issue.number), 301)
        moved.headers.update(HEADERS)  # not to be cached, as the old name may be used again
        abort(moved)
    return view
