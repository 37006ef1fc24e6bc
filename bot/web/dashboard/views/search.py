"""Finds issues by words and filters, one page at a time.

If no issue has every word, as is usual for a pasted error, it finds the nearest ones instead.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import log
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from sqlalchemy import ColumnElement, false, func, select
from sqlalchemy.orm import Session

from bot.github.events import REPOSITORY_NAME
from bot.reading.text import LOG_PREFIX
from bot.store.repositories import find_repository
from bot.store.summaries import has_phrases, issues_with, searchable, words_of
from bot.store.tables import BoundaryRow, IssueRow, SummaryRow
from bot.web.dashboard.views.viewer import Viewer
from workers.schema.kinds import Kind
from workers.schema.triage import Layer, Status

PAGE = 50
COUNTED_AHEAD = 500  # counting all matches would make each page slower as the tracker grows
NEWEST_FIRST = SummaryRow.opened_at.desc(), SummaryRow.issue_id.desc()
MOST_TERMS = 60
QUERY_LENGTH = 2000
REFERENCE = re.compile(rf"(?:(?:\S*/)?({REPOSITORY_NAME})(?:#|/issues/)|#)([0-9]{{1,9}})(?:[/?#]\S*)?")
# A version, perhaps after its package's name: 2.8, torch==2.8.0, PyTorch v2.8.
RELEASE = re.compile(r"(?:(?:py)?([a-z]{2,}?)[ =-]*)??v?(\d[\w.]*).*")
# The bot may know an exception only by its class's own name.
MODULE_OF_EXCEPTION = re.compile(r"^(?:[a-z_]\w*\.)+(?=\w+:$|[A-Z]\w*$)")
# torch prints one operator as aten.cumsum.default, aten::cumsum and torch.ops.aten.cumsum.
OPERATOR = re.compile(r"(?:torch\.ops\.)?\b(?:aten|prims)(?:\.|::)(\w+)(?:\.\w+)?")
ADDRESS = re.compile(r"\b0x[0-9a-fA-F]+\b")
# A quoted phrase, or a word.
TERM = re.compile(r'"([^"]+)"|([^\s"]+)')
MOST_NAMES = 60
LEAST_SHARE = 0.5  # a near match must have more than this share of the query's weighted words
LEAST_SHARE_OF_BEST = 0.8  # without it, the hints that torch adds to every error would match every issue
QUOTED_OR_NAME = re.compile(r'(?<!file )"([^"]+)"|(\w+)')
# The folders in a path differ from machine to machine, but the file's name doesn't.
FOLDERS = re.compile(r"(?<![\w/\\.-])(?:[\w.~:-]*[/\\]){2,}")

ShownStatus = Literal[Status, "pending", "retracted"]
Name = Annotated[str, Field(max_length=200), BeforeValidator(searchable)]


class Search(BaseModel):
    """The parameters of a search's query string. Case, surrounding blanks and empty values are ignored."""

    model_config = ConfigDict(frozen=True)

    q: str = Field(default="", max_length=QUERY_LENGTH)
    repository: Name | None = None
    status: ShownStatus | None = None
    state: Literal["open", "closed"] | None = None
    kind: Kind | None = None
    layer: Layer | None = None
    regression: Literal["any", "unfixed", "fixed"] | None = None
    package: Name | None = None
    first_bad: Name | None = None  # also matches a release in which the bug came back
    fixed_in: Name | None = None
    page: int = Field(default=1, ge=1, le=10**6)

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, values: dict[str, str]) -> dict[str, str]:
        given = {name: value.strip() for name, value in values.items() if value.strip()}
        return {name: value if name == "q" else value.lower() for name, value in given.items()}

    def but(self, **changes: object) -> dict[str, Any]:
        """Return the query parameters of this search with some changed, and on page 1 by default."""
        changed = self.model_copy(update={"page": 1} | changes)
        return changed.model_dump(exclude_defaults=True)


class Paged(BaseModel):
    page: int
    has_next: bool
    total: int | None  # None where too many follow to count them
    is_approximate: bool  # no issue has every word, and these are the nearest


@dataclass(frozen=True)
class SearchResult:
    ids: list[int]
    counted_ids: Sequence[int]  # `ids` and those of the following pages, up to COUNTED_AHEAD
    paging: Paged


@dataclass(frozen=True)
class Query:
    """The text of the search box, parsed."""

    text: str  # without log prefixes and addresses, which differ between runs
    phrases: list[list[str]]  # an issue must contain all of these
    numbers: list[ColumnElement[bool]]  # a condition for each term that may be an issue's number
    repositories: list[ColumnElement[bool]]  # a condition for each term that names a repository


def find(viewer: Viewer, search: Search, *further: ColumnElement[bool]) -> SearchResult:
    """Return a page of the issues that match the search and the `further` conditions, best match first.

    If no issue has every word, return the nearest ones. Among equal matches, the newest comes first.
    """
    session, query, skipped = viewer.session, _parse(viewer, search.q), (search.page - 1) * PAGE
    conditions = [*_conditions(viewer, search), *query.repositories, *further, viewer.summaries]
    filtered = select(SummaryRow.issue_id).where(*conditions).order_by(*NEWEST_FIRST)
    words = [has_phrases(session, query.phrases)] if query.phrases else []
    exact = filtered.where(*query.numbers, *words).limit(COUNTED_AHEAD + 1)
    ids, is_approximate = session.scalars(exact).all(), False
    if len(ids) > COUNTED_AHEAD:  # too many to rank cheaply, so they stay newest first
        ids = session.scalars(exact.offset(skipped)).all() if skipped else ids
    elif not query.phrases:
        ids = ids[skipped:]
    elif ids:
        ids = _best_first(viewer, ids, query)[skipped:]
    else:
        nearest = _nearest_issues(session, query.text, session.scalars(filtered).all())
        ids, is_approximate = nearest[skipped : skipped + COUNTED_AHEAD + 1], bool(nearest)
    is_counted = len(ids) <= COUNTED_AHEAD and (ids or not skipped)
    paging = Paged(
        page=search.page,
        has_next=len(ids) > PAGE,
        total=skipped + len(ids) if is_counted else None,
        is_approximate=is_approximate,
    )
    return SearchResult(list(ids[:PAGE]), ids[:COUNTED_AHEAD], paging)


def _best_first(viewer: Viewer, ids: Sequence[int], query: Query) -> Sequence[int]:
    """Sort the matches: first those with the text in their title, then those with its words in a row."""
    ranks: list[ColumnElement[bool]] = [func.lower(IssueRow.title).contains(query.text, autoescape=True)]
    if len(query.phrases) > 1:
        ranks.append(has_phrases(viewer.session, [[word for phrase in query.phrases for word in phrase]]))
    found = select(SummaryRow.issue_id).join(IssueRow).where(SummaryRow.issue_id.in_(ids))
    return viewer.session.scalars(found.order_by(*(rank.desc() for rank in ranks), *NEWEST_FIRST)).all()


def _nearest_issues(session: Session, text: str, candidates: Sequence[int]) -> list[int]:
    """Return the candidates that share enough words with the text, best first. Ties keep their order.

    A word weighs more the rarer it is among the candidates. Other issues don't count, so the order reveals
    nothing about private ones.
    """
    allowed = set(candidates)
    scores: defaultdict[int, float] = defaultdict(float)
    shares: defaultdict[int, float] = defaultdict(float)
    total_weight = 0.0
    for name in _names_in(text):
        having = issues_with(session, name) & allowed
        weight = log(1 + len(allowed) / max(len(having), 1))
        for issue in having:
            scores[issue] += weight
        # Sizes, line numbers and names like s77 vary between runs, so they rank issues but exclude none.
        if not any(character.isdigit() for word in name for character in word):
            for issue in having:
                shares[issue] += weight
            total_weight += weight
    near = [each for each in candidates if shares[each] > LEAST_SHARE * total_weight]
    best = max((scores[each] for each in near), default=0)
    near = [each for each in near if scores[each] >= LEAST_SHARE_OF_BEST * best]
    return sorted(near, key=lambda each: -scores[each])


def _names_in(text: str) -> list[tuple[str, ...]]:
    found = QUOTED_OR_NAME.findall(FOLDERS.sub("", text))
    names = dict.fromkeys(tuple(words_of(quoted or name)) for quoted, name in found)
    return [name for name in names if name][:MOST_NAMES]


def _conditions(viewer: Viewer, search: Search) -> list[ColumnElement[bool]]:
    equal = search.model_dump(include={"status", "kind", "layer"})
    conditions = [getattr(SummaryRow, name) == value for name, value in equal.items() if value]
    if search.repository:
        conditions.append(SummaryRow.repository_id.in_(_repositories(viewer, search.repository)))
    for typed, passes in ((search.first_bad, False), (search.fixed_in, True)):
        if typed:
            conditions.append(_changed_in(typed, search.package, passes=passes))
    if search.package and not (search.first_bad or search.fixed_in):
        conditions.append(SummaryRow.package == search.package)
    if search.state:
        conditions.append(SummaryRow.is_open == (search.state == "open"))
    if search.regression:
        conditions.append(SummaryRow.is_regression.is_(True))
    if search.regression in ("fixed", "unfixed"):
        conditions.append(SummaryRow.is_fixed == (search.regression == "fixed"))
    return conditions


def _changed_in(typed: str, package: str | None, *, passes: bool) -> ColumnElement[bool]:
    """Return the condition that a bug was fixed (`passes`) or broke in a release. 2.8 matches all 2.8.x."""
    named = RELEASE.fullmatch(typed)
    package, version = (named[1] or package, named[2]) if named else (package, typed)
    is_patch = BoundaryRow.version.startswith(f"{version}.", autoescape=True)
    is_version = (BoundaryRow.version == version) | is_patch
    ids = select(BoundaryRow.issue_id).filter_by(passes=passes).where(is_version)
    return SummaryRow.issue_id.in_(ids.filter_by(package=package) if package else ids)


def _parse(viewer: Viewer, typed: str) -> Query:
    """Split the search box's text into terms: words to find, issue numbers, and repository names.

    A term like `#1` also matches as text, unless it is the only term.
    """
    # A browser joins pasted lines with spaces, so a log's prefix may be anywhere.
    text = OPERATOR.sub(r" \1 ", ADDRESS.sub(" ", LOG_PREFIX.sub(" ", typed))).strip() or typed
    terms = [phrase or MODULE_OF_EXCEPTION.sub("", word) for phrase, word in TERM.findall(text)]
    terms = list(dict.fromkeys(map(searchable, terms)))[:MOST_TERMS]
    query = Query(searchable(text), [], [], [])
    for term in terms:
        words, reference = words_of(term), REFERENCE.fullmatch(f"#{term}" if term.isdigit() else term)
        if reference:
            conditions, named = query.numbers, _numbered(_repositories(viewer, reference[1]), reference[2])
        elif "/" in term and (repositories := _repositories(viewer, term)):
            conditions, named = query.repositories, SummaryRow.repository_id.in_(repositories)
        else:
            query.phrases.extend([words] if words else [])
            continue
        is_alone = len(terms) == 1 and not term.isdigit()
        conditions.append(named if is_alone else named | has_phrases(viewer.session, [words]))
    if terms and not (query.phrases or query.numbers or query.repositories):  # only punctuation
        query.numbers.append(false())
    return query


def _numbered(repositories: list[int], number: str) -> ColumnElement[bool]:
    ids = select(IssueRow.id).where(IssueRow.repository_id.in_(repositories), IssueRow.number == int(number))
    return SummaryRow.issue_id.in_(ids)


def _repositories(viewer: Viewer, name: str | None) -> list[int]:
    """Return the id of the named repository if the viewer may see it, or of all of theirs for None."""
    if name is None:
        return list(viewer.repositories)
    found = find_repository(viewer.session, name) if "/" in name else None
    return [found.id] if found and found.id in viewer.repositories else []
