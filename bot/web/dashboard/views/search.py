"""Finding issues by words and filters, a page at a time."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from sqlalchemy import ColumnElement, false, select

from bot.github.events import REPOSITORY_NAME
from bot.store.full_text import has_phrases, words_of
from bot.store.repositories import find_repository
from bot.store.summaries import searchable
from bot.store.tables import BoundaryRow, IssueRow, SummaryRow
from bot.web.dashboard.views.viewer import Viewer
from workers.schema.kinds import Kind
from workers.schema.triage import Layer, Status

PAGE = 50
COUNTED_AHEAD = 500  # to count on would make a page slower with each issue
MOST_WORDS = 20
REFERENCE = re.compile(rf"(?:(?:\S*/)?({REPOSITORY_NAME})(?:#|/issues/)|#)([0-9]{{1,9}})(?:[/?#]\S*)?")
# With its package, in the ways that pip and people write it.
RELEASE = re.compile(r"(?:(?:py)?([a-z]{2,}?)[ =-]*)??v?(\d[\w.]*).*")
# The bot may know an exception only by its class's own name.
MODULE_OF_EXCEPTION = re.compile(r"^(?:[a-z_]\w*\.)+(?=\w+:$|[A-Z]\w*$)")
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
    first_bad: Name | None = None  # of any run of bad releases, so also where the bug came back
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
    counted_ids: Sequence[int]  # with those of the following pages, as far as they are counted
    paging: Paged


def find(viewer: Viewer, search: Search, *further: ColumnElement[bool]) -> SearchResult:
    """The newest issues first."""
    skipped = (search.page - 1) * PAGE
    query = select(SummaryRow.issue_id).where(*_conditions(viewer, search), *further, viewer.summaries)
    newest = query.order_by(SummaryRow.opened_at.desc(), SummaryRow.issue_id.desc())
    ids = viewer.session.scalars(newest.offset(skipped).limit(COUNTED_AHEAD + 1)).all()
    is_counted = len(ids) <= COUNTED_AHEAD and (ids or not skipped)
    total = skipped + len(ids) if is_counted else None
    return SearchResult(
        list(ids[:PAGE]), ids[:COUNTED_AHEAD], Paged(page=search.page, has_next=len(ids) > PAGE, total=total)
    )


def _conditions(viewer: Viewer, search: Search) -> list[ColumnElement[bool]]:
    equal = search.model_dump(include={"status", "kind", "layer"})
    conditions = [getattr(SummaryRow, name) == value for name, value in equal.items() if value]
    if search.repository:
        conditions.append(SummaryRow.repository_id.in_(_repositories(viewer, search.repository)))
    for typed, passes in ((search.first_bad, False), (search.fixed_in, True)):
        conditions += [_changed_in(typed, search.package, passes=passes)] if typed else []
    if search.package and not (search.first_bad or search.fixed_in):
        conditions.append(SummaryRow.package == search.package)
    if search.state:
        conditions.append(SummaryRow.is_open == (search.state == "open"))
    if search.regression:
        conditions.append(SummaryRow.is_regression.is_(True))
    if search.regression in ("fixed", "unfixed"):
        conditions.append(SummaryRow.is_fixed == (search.regression == "fixed"))
    return conditions + _having(viewer, search.q)


def _changed_in(typed: str, package: str | None, *, passes: bool) -> ColumnElement[bool]:
    """2.8 stands for all of its patches."""
    named = RELEASE.fullmatch(typed)
    package, version = (named[1] or package, named[2]) if named else (package, typed)
    is_it = (BoundaryRow.version == version) | BoundaryRow.version.startswith(f"{version}.", autoescape=True)
    ids = select(BoundaryRow.issue_id).filter_by(passes=passes, **({"package": package} if package else {}))
    return SummaryRow.issue_id.in_(ids.where(is_it))


def _having(viewer: Viewer, query: str) -> list[ColumnElement[bool]]:
    """Each term is words of the issue, or else its number or repository. A lone #1 is only a number."""
    terms = list(
        dict.fromkeys(phrase or MODULE_OF_EXCEPTION.sub("", word) for phrase, word in TERM.findall(query))
    )
    conditions, phrases = [], []
    for term in map(searchable, terms[:MOST_WORDS]):
        words, reference = words_of(term), REFERENCE.fullmatch(f"#{term}" if term.isdigit() else term)
        if reference:
            named = _numbered(_repositories(viewer, reference[1]), reference[2])
        elif "/" in term and (repositories := _repositories(viewer, term)):
            named = SummaryRow.repository_id.in_(repositories)
        else:
            phrases += [words] if words else []
            continue
        is_alone = len(terms) == 1 and not term.isdigit()
        conditions.append(named if is_alone else named | has_phrases(viewer.session, [words]))
    conditions += [has_phrases(viewer.session, phrases)] if phrases else []
    return [false()] if terms and not conditions else conditions


def _numbered(repositories: list[int], number: str) -> ColumnElement[bool]:
    ids = select(IssueRow.id).where(IssueRow.repository_id.in_(repositories), IssueRow.number == int(number))
    return SummaryRow.issue_id.in_(ids)


def _repositories(viewer: Viewer, name: str | None) -> list[int]:
    if name is None:
        return list(viewer.repositories)
    found = find_repository(viewer.session, name) if "/" in name else None
    return [found.id] if found and found.id in viewer.repositories else []
