"""Finding issues by words and filters, a page at a time.

The issues that are nearest to a pasted error, where none has every word of it.
"""

import re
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

MOST_NAMES = 60
LEAST_SHARE = 0.5  # of the weight of the query's words, which an issue must exceed
LEAST_SHARE_OF_BEST = 0.8  # or the hints that torch adds to every error would list every issue
QUOTED_OR_NAME = re.compile(r'(?<!file )"([^"]+)"|(\w+)')
# They differ from machine to machine, where the name of the file doesn't.
FOLDERS = re.compile(r"(?<![\w/\\.-])(?:[\w.~:-]*[/\\]){2,}")


def nearest_issues(session: Session, text: str, candidates: Sequence[int]) -> list[int]:
    """Rank the candidates by the words that they share with the text. Equals keep their order.

    The rarer a word is among the candidates, the more it weighs. No other issue has a say, so the order
    tells nothing of those that are private.
    """
    allowed = set(candidates)
    scores = dict.fromkeys(candidates, 0.0)
    shares = dict.fromkeys(candidates, 0.0)
    whole = 0.0
    for name in _names_in(text):
        having = issues_with(session, name) & allowed
        weight = log(1 + len(allowed) / max(len(having), 1))
        _add(scores, having, weight)
        # A size, a line or a name such as s77 changes from run to run. It ranks, but excludes no issue.
        if not any(character.isdigit() for word in name for character in word):
            _add(shares, having, weight)
            whole += weight
    near = [each for each in candidates if shares[each] > LEAST_SHARE * whole]
    best = max((scores[each] for each in near), default=0)
    near = [each for each in near if scores[each] >= LEAST_SHARE_OF_BEST * best]
    return sorted(near, key=lambda each: -scores[each])


def _names_in(text: str) -> list[tuple[str, ...]]:
    found = QUOTED_OR_NAME.findall(FOLDERS.sub("", text))
    names = dict.fromkeys(tuple(words_of(quoted or name)) for quoted, name in found)
    return [name for name in names if name][:MOST_NAMES]


def _add(totals: dict[int, float], issues: set[int], weight: float) -> None:
    for issue in issues:
        totals[issue] += weight


PAGE = 50
COUNTED_AHEAD = 500  # to count on would make a page slower with each issue
NEWEST_FIRST = SummaryRow.opened_at.desc(), SummaryRow.issue_id.desc()
MOST_TERMS = 60
QUERY_LENGTH = 2000
REFERENCE = re.compile(rf"(?:(?:\S*/)?({REPOSITORY_NAME})(?:#|/issues/)|#)([0-9]{{1,9}})(?:[/?#]\S*)?")
# With its package, in the ways that pip and people write it.
RELEASE = re.compile(r"(?:(?:py)?([a-z]{2,}?)[ =-]*)??v?(\d[\w.]*).*")
# The bot may know an exception only by its class's own name.
MODULE_OF_EXCEPTION = re.compile(r"^(?:[a-z_]\w*\.)+(?=\w+:$|[A-Z]\w*$)")
# torch prints one operator as aten.cumsum.default, aten::cumsum and torch.ops.aten.cumsum.
OPERATOR = re.compile(r"(?:torch\.ops\.)?\b(?:aten|prims)(?:\.|::)(\w+)(?:\.\w+)?")
ADDRESS = re.compile(r"\b0x[0-9a-fA-F]+\b")
# A quoted phrase, or a word.
TERM = re.compile(r'"([^"]+)"|([^\s"]+)')

ShownStatus = Literal[Status, "pending", "retracted"]
Name = Annotated[str, Field(max_length=200), BeforeValidator(searchable)]


class Search(BaseModel):
    """A query string. Letter case and blanks round a value don't matter, and an empty value is none."""

    model_config = ConfigDict(frozen=True)

    q: str = Field(default="", max_length=QUERY_LENGTH)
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
    is_approximate: bool  # no issue has every word, and these are the nearest


@dataclass(frozen=True)
class SearchResult:
    ids: list[int]
    counted_ids: Sequence[int]  # with those of the following pages, as far as they are counted
    paging: Paged


@dataclass(frozen=True)
class Query:
    """What was typed into the search box."""

    text: str  # without what differs between two logs of one error
    phrases: list[list[str]]  # an issue must have each
    numbers: list[ColumnElement[bool]]  # and meet each of these, for the terms that may name an issue
    repositories: list[ColumnElement[bool]]  # or a repository


def find(viewer: Viewer, search: Search, *further: ColumnElement[bool]) -> SearchResult:
    """Find the issues with every word, or else the nearest. The best match is first, and then the newest."""
    session, query, skipped = viewer.session, _parse(viewer, search.q), (search.page - 1) * PAGE
    conditions = [*_conditions(viewer, search), *query.repositories, *further, viewer.summaries]
    filtered = select(SummaryRow.issue_id).where(*conditions).order_by(*NEWEST_FIRST)
    words = [has_phrases(session, query.phrases)] if query.phrases else []
    exact = filtered.where(*query.numbers, *words).limit(COUNTED_AHEAD + 1)
    ids, is_approximate = session.scalars(exact).all(), False
    if len(ids) > COUNTED_AHEAD:  # too many to rank at a cost that doesn't grow with the tracker
        ids = session.scalars(exact.offset(skipped)).all() if skipped else ids
    elif not query.phrases:
        ids = ids[skipped:]
    elif ids:
        ids = _best_first(viewer, ids, query)[skipped:]
    else:
        nearest = nearest_issues(session, query.text, session.scalars(filtered).all())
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
    """Put those first that have the text in their titles, and then those that have its words in a row."""
    ranks: list[ColumnElement[bool]] = [func.lower(IssueRow.title).contains(query.text, autoescape=True)]
    if query.phrases[1:]:
        ranks.append(has_phrases(viewer.session, [[word for phrase in query.phrases for word in phrase]]))
    found = select(SummaryRow.issue_id).join(IssueRow).where(SummaryRow.issue_id.in_(ids))
    return viewer.session.scalars(found.order_by(*(rank.desc() for rank in ranks), *NEWEST_FIRST)).all()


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
    return conditions


def _changed_in(typed: str, package: str | None, *, passes: bool) -> ColumnElement[bool]:
    """2.8 stands for all of its patches."""
    named = RELEASE.fullmatch(typed)
    package, version = (named[1] or package, named[2]) if named else (package, typed)
    is_it = (BoundaryRow.version == version) | BoundaryRow.version.startswith(f"{version}.", autoescape=True)
    ids = select(BoundaryRow.issue_id).filter_by(passes=passes, **({"package": package} if package else {}))
    return SummaryRow.issue_id.in_(ids.where(is_it))


def _parse(viewer: Viewer, typed: str) -> Query:
    """Each term is words of the issue, or else its number or repository. A lone #1 is only a number."""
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
    if name is None:
        return list(viewer.repositories)
    found = find_repository(viewer.session, name) if "/" in name else None
    return [found.id] if found and found.id in viewer.repositories else []
