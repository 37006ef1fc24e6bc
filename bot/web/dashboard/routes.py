"""Routes each of the dashboard's views twice: as a page, and under `/api` as JSON."""

from collections.abc import Callable
from typing import TypeVar

from flask import Blueprint, abort, g, redirect, request, url_for
from flask.typing import ResponseReturnValue
from pydantic import BaseModel, ValidationError
from werkzeug.exceptions import HTTPException, NotFound

from bot.settings import ServerSettings
from bot.store.database import Database
from bot.store.tables import SweepRow
from bot.web.dashboard.access import HEADERS, ViewAccess, access_routes, as_json, error_page, page, plain_text
from bot.web.dashboard.views.issue import IssueView, issue_at, issue_view
from bot.web.dashboard.views.issues import heat_map, listing
from bot.web.dashboard.views.runners import runners
from bot.web.dashboard.views.search import Search
from bot.web.dashboard.views.stats import record, regressions
from bot.web.dashboard.views.sweeps import SweepChanges, sweep_changes, sweeps
from bot.web.dashboard.views.viewer import Viewer
from bot.web.request import NUMBER
from bot.writing.trace import artifact_in, compilations_in, trace_log
from repro_templates.harness.request import TRACE_LOG

View = Callable[..., BaseModel]
M = TypeVar("M", bound=BaseModel)
ISSUE = f"/issues/<owner>/<repository>/<{NUMBER}:number>"


class NoIssueYet(NotFound):
    """The 404 for an issue that isn't shown. It may appear later, so the error page keeps polling."""

    description = "The bot has no such issue, or it is private."  # don't reveal which


class EditUnread(NoIssueYet):
    """The 404 for an issue that is hidden until the bot has read an edit, which may have removed text."""

    name = "Just edited"
    description = "The issue or a comment has been edited. This page is back once the bot has read the edit."


def dashboard_routes(settings: ServerSettings, database: Database, access: ViewAccess) -> list[Blueprint]:
    pages, api = Blueprint("pages", __name__), Blueprint("api", __name__, url_prefix="/api")

    def read(view: Callable[..., M], **arguments: object) -> M:
        return access.read(lambda viewer: view(viewer, **arguments))

    def add(name: str, path: str, view: View) -> None:
        def show(**arguments: object) -> ResponseReturnValue:
            return page(name, view=read(view, **arguments), search=g.get("search"), name=name)

        pages.get("/" if name == "issues" else path, endpoint=name, strict_slashes=False)(show)
        api.get(path, endpoint=name, strict_slashes=False)(
            lambda **arguments: as_json(read(view, **arguments))
        )

    add("issues", "/issues", lambda viewer: listing(viewer, _search()))
    add("issue", ISSUE, _issue)
    add("heatmap", "/heatmap", lambda viewer: heat_map(viewer, _search()))
    add("regressions", "/regressions", regressions)
    add("sweeps", "/sweeps", lambda viewer: sweeps(viewer, _search().page))
    add("sweep", f"/sweeps/<{NUMBER}:sweep>", _sweep)
    add("runners", "/runners", runners)
    add("record", "/record", record)

    @pages.get(f"{ISSUE}/trace/<name>")
    def trace(name: str, **arguments: object) -> ResponseReturnValue:
        issue = read(_issue, **arguments)
        log = trace_log(issue.trials) or abort(404, "The issue has no trace.")
        if name == "index.html":
            return page("trace", issue=issue, compilations=compilations_in(log))
        text = log if name == TRACE_LOG else artifact_in(log, name)
        return plain_text(text) if text else abort(404, "The issue's trace has no such file.")

    # People reach this by cutting off the end of an issue's address.
    pages.add_url_rule("/issues", "all_issues", lambda: redirect(url_for(".issues")), strict_slashes=False)

    @pages.errorhandler(NoIssueYet)
    def await_issue(error: NoIssueYet) -> ResponseReturnValue:
        return error_page(error, is_live=True, is_brief=isinstance(error, EditUnread))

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
    """Return an issue's view. Redirect if the issue has moved, and answer 404 if the viewer can't see it."""
    name = f"{owner}/{repository}"
    issue = issue_at(viewer, name, number)
    visibility = viewer.visibility_of(issue) if issue else "hidden"
    if visibility == "edit-unread":
        raise EditUnread
    view = issue_view(viewer, issue) if issue and visibility == "shown" else None
    if not (issue and view):
        raise NoIssueYet
    if (issue.repository.key, issue.number) != (name.lower(), number):
        new_owner, _, new_name = issue.repository.name.partition("/")
        moved = redirect(url_for(".issue", owner=new_owner, repository=new_name, number=issue.number), 301)
        moved.headers.update(HEADERS)  # not to be cached, as the old name may be used again
        abort(moved)
    return view
