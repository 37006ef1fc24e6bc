"""Finding issues by words and filters, a page at a time."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from sqlalchemy import ColumnElement, false, or_, select

from bot.github.events import REPOSITORY_NAME
from bot.store.repositories import find_repository
from bot.store.summaries import searchable
from bot.store.tables import IssueRow, SummaryRow
from bot.web.dashboard.views.viewer import Viewer
from workers.schema.kinds import Kind
from workers.schema.triage import Layer, Status

PAGE = 50
COUNTED_AHEAD = 500  # to count on would make a page slower with each issue
MOST_WORDS = 20
REFERENCE = re.compile(rf"(?:(?:\S*/)?({REPOSITORY_NAME})(?:#|/issues/)|#)([0-9]{{1,9}})(?:[/?#]\S*)?")
# A quoted phrase, or a word.
TERM = re.compile(r'"([^"]+)"|([^\s"]+)')

ShownStatus = Literal[Status, "pending", "retracted"]
Name = Annotated[str, Field(max_length=200), BeforeValidator(searchable)]


class Search(BaseModel):
    """A query string. Letter case and blanks round a value don't matter, and an empty value is none."""

    model_config = ConfigDict(frozen=True)

    q: str = Field(default="", max_length=500)
    repository: Name | None = None
    status: ShownStatus | None = None
    state: Literal["open", "closed"] | None = None
    kind: Kind | None = None
    layer: Layer | None = None
    regression: Literal["any", "unfixed", "fixed"] | None = None
    package: Name | None = None
    first_bad: Name | None = None
    fixed_in: Name | None = None
    page: int = Field(default=1, ge=1, le=10**6)

    @model_validator(mode="before")
    @classmethod
    def _as_typed(cls, values: dict[str, str]) -> dict[str, str]:
        given = {name: value.strip() for name, value in values.items() if value.strip()}
        return {name: value if name == "q" else value.lower() for name, value in given.items()}

    def but(self, **changes: object) -> dict[str, Any]:
        """The query string of a neighbouring page."""
        changed = self.model_copy(update={"page": 1} | changes)
        return changed.model_dump(exclude_defaults=True)


class Paged(BaseModel):
    page: int
    has_next: bool
    total: int | None  # None where too many follow to count them


@dataclass(frozen=True)
class SearchResult:
    ids: list[int]
    paging: Paged


def find(viewer: Viewer, search: Search, *further: ColumnElement[bool]) -> SearchResult:
    """The newest issues first."""
    skipped = (search.page - 1) * PAGE
    query = select(SummaryRow.issue_id).where(*_conditions(viewer, search), *further, viewer.summaries)
    newest = query.order_by(SummaryRow.opened_at.desc(), SummaryRow.issue_id.desc())
    ids = viewer.session.scalars(newest.offset(skipped).limit(COUNTED_AHEAD + 1)).all()
    is_counted = len(ids) <= COUNTED_AHEAD and (ids or not skipped)
    total = skipped + len(ids) if is_counted else None
    return SearchResult(list(ids[:PAGE]), Paged(page=search.page, has_next=len(ids) > PAGE, total=total))


def _conditions(viewer: Viewer, search: Search) -> list[ColumnElement[bool]]:
    equal = search.model_dump(include={"status", "kind", "layer", "package", "first_bad", "fixed_in"})
    conditions = [getattr(SummaryRow, name) == value for name, value in equal.items() if value]
    if search.repository:
        conditions.append(SummaryRow.repository_id.in_(_repositories(viewer, search.repository)))
    if search.state:
        conditions.append(SummaryRow.is_open == (search.state == "open"))
    if search.regression:
        conditions.append(SummaryRow.last_good.is_not(None))
    if search.regression in ("fixed", "unfixed"):
        conditions.append(SummaryRow.is_fixed == (search.regression == "fixed"))
    terms = dict.fromkeys(phrase or word for phrase, word in TERM.findall(searchable(search.q)))
    return conditions + [_having(viewer, term) for term in list(terms)[:MOST_WORDS]]


def _having(viewer: Viewer, term: str) -> ColumnElement[bool]:
    if reference := REFERENCE.fullmatch(term):
        return _numbered(_repositories(viewer, reference[1]), reference[2])
    named = _repositories(viewer, term)
    return or_(
        SummaryRow.words.contains(term.strip("`") or term, autoescape=True),
        _numbered(_repositories(viewer, None), term) if re.fullmatch("[0-9]{1,9}", term) else false(),
        SummaryRow.repository_id.in_(named) if named else false(),
    )


def _numbered(repositories: list[int], number: str) -> ColumnElement[bool]:
    ids = select(IssueRow.id).where(IssueRow.repository_id.in_(repositories), IssueRow.number == int(number))
    return SummaryRow.issue_id.in_(ids)


def _repositories(viewer: Viewer, name: str | None) -> list[int]:
    if name is None:
        return list(viewer.repositories)
    found = find_repository(viewer.session, name) if "/" in name else None
    return [found.id] if found and found.id in viewer.repositories else []
