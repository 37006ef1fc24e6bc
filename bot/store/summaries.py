"""Maintaining and searching issues' summaries, which let a page list issues without loading findings.

The search uses each database's own full-text index, which a migration creates.
"""

import re
from collections.abc import Callable, Sequence

from sqlalchemy import (
    ColumnElement,
    Connection,
    Integer,
    Select,
    Text,
    cast,
    column,
    delete,
    exists,
    func,
    literal_column,
    select,
    table,
)
from sqlalchemy.orm import Session

from bot.reading.report import Report
from bot.reading.text import clean, without_prefix
from bot.store.tables import BoundaryRow, IssueRow, JobRow, SummaryRow
from bot.store.work import insert
from bot.writing.history import results_of
from bot.writing.transitions import (
    boundaries_of,
    is_back,
    is_fixed_ahead,
    is_fixed_in_a_release,
    is_regression,
    newest_passing,
    transitions_of,
)
from workers.schema.triage import Findings

INDEX = "summary_words"  # SQLite's tables, and PostgreSQL's column and index, have names that begin so
WORD_LENGTH = 60
LINE_CHARACTERS, WORDS_CHARACTERS, NAME_BYTES = 2000, 20_000, 100
ERROR_LINES = 8  # a message, and torch's explanation and hints
# A line that names an exception as Python prints it, perhaps after a log's prefix.
ERROR_LINE = re.compile(r"(?:\w\.[A-Z]\w{1,80}|[a-z](?:Error|Exception|Warning)|Unsupported|Failed)(?::|$)")
# What `torch.utils.collect_env` prints. Its words, such as cuda and triton, are in nearly every issue.
ENVIRONMENT = re.compile(r"Is debug build:.*?(?=```|</details>|\n#|Traceback \(most|\Z)", re.DOTALL)
FACTS: dict[str, Callable[[Findings], bool]] = {
    "is_fixed": is_fixed_in_a_release,
    "is_fixed_ahead": lambda findings: is_fixed_ahead(findings) and not is_back(findings),
    "is_regression": is_regression,
    "passes_on_newest": lambda findings: bool(newest_passing(findings)),
    "has_workaround": lambda findings: any(
        w.verified and not w.disables_compile for w in findings.workarounds
    ),
}
VERDICT_COLUMNS = {"status", "kind", "layer", "package", "last_good", "first_bad", "fixed_in"}


def summarise(session: Session, issue_id: int) -> None:
    """Rebuild the issue's summary, if it has a job. Call it with the issue locked, after any change to it."""
    # Select columns and not the row, because the session may hold a stale copy of the row.
    shown = (IssueRow.repository_id, IssueRow.opened_at, IssueRow.is_open)
    texts = (IssueRow.title, IssueRow.author, IssueRow.body)
    issue = session.execute(select(*shown, *texts).filter_by(id=issue_id)).one_or_none()
    jobs = (
        select(JobRow.report, JobRow.findings)
        .filter_by(issue_id=issue_id, follows=None)
        .order_by(JobRow.id.desc())
    )
    verdict = session.execute(jobs.filter_by(state="done", retracted=False).limit(1)).first()
    job = verdict or session.execute(jobs.limit(1)).first()
    if issue is None or job is None:
        return
    findings = Findings.model_validate(verdict.findings) if verdict else None
    retracted = session.scalar(select(exists().where(JobRow.issue_id == issue_id, JobRow.retracted)))
    report = Report.model_validate(job.report)
    values = {
        "repository_id": issue.repository_id,
        "opened_at": issue.opened_at,
        "is_open": issue.is_open,
        "was_retracted": retracted,
        "words": _words([issue.title, issue.author], issue.body, report, findings),
        **(_verdict(findings) if findings else _no_verdict("retracted" if retracted else "pending")),
    }
    new = insert(session, SummaryRow).values(issue_id=issue_id, **values)
    session.execute(new.on_conflict_do_update(index_elements=["issue_id"], set_=values))
    session.execute(delete(BoundaryRow).filter_by(issue_id=issue_id))
    about = {
        "issue_id": issue_id,
        "repository_id": issue.repository_id,
        "is_regression": values["is_regression"],
    }
    for each in boundaries_of(findings) if findings else ():
        names = {"package": _cut(each.package, NAME_BYTES), "version": _cut(each.version, NAME_BYTES)}
        boundary = insert(session, BoundaryRow).values(passes=each.passes, sharp=each.sharp, **names, **about)
        session.execute(boundary.on_conflict_do_nothing())


def summarise_all(session: Session) -> None:
    for issue_id in session.scalars(select(SummaryRow.issue_id)).all():
        summarise(session, issue_id)


def searchable(text: str) -> str:
    """Return the text in lower case, without the characters that a database would reject."""
    return text.casefold().replace("\0", " ").encode(errors="replace").decode()


def _verdict(findings: Findings) -> dict[str, object]:
    named = findings.model_dump(include=VERDICT_COLUMNS)
    return {
        **{column: text and _cut(text, NAME_BYTES) for column, text in named.items()},
        **{column: holds(findings) for column, holds in FACTS.items()},
        "history": [transition.model_dump() for transition in transitions_of(findings)],
        "results": results_of(findings),
    }


def _no_verdict(status: str) -> dict[str, object]:
    return (
        dict.fromkeys(VERDICT_COLUMNS)
        | dict.fromkeys(FACTS, False)
        | {"status": status, "results": {}, "history": []}
    )


def _words(known: list[str | None], body: str, report: Report, findings: Findings | None) -> str:
    """Return the words to search, with the most telling first, as a long issue's last ones are cut."""
    for failure in filter(None, [report.failure, *report.further_errors]):
        known += [*failure.chain, f"{failure.type or ''}: {failure.message or ''}"]
    if findings:
        known += [findings.culprit, findings.known.title if findings.known else None]
    evidence = ((findings and findings.evidence) or "").splitlines()
    for lines in (body.splitlines(), evidence):
        known += _errors_in(lines)
    known += [*(report.snippet or "").splitlines(), *ENVIRONMENT.sub("", body).splitlines(), *evidence]
    texts = dict.fromkeys(without_prefix(text[:LINE_CHARACTERS]).strip() for text in known if text)
    return " ".join(words_of(clean(" ".join(texts))[: 4 * WORDS_CHARACTERS]))[:WORDS_CHARACTERS]


def _errors_in(lines: list[str]) -> list[str]:
    """Return each line that names an exception, with those after it that may explain it."""
    named = [place for place, line in enumerate(lines) if ERROR_LINE.search(line[:LINE_CHARACTERS].rstrip())]
    return [line for place in named for line in lines[place : place + ERROR_LINES]]


def _cut(text: str, limit: int) -> str:
    return text.encode()[:limit].decode(errors="ignore")


def words_of(text: str) -> list[str]:
    """Split text into lower-case words. The two databases would disagree about dots, underscores and case."""
    return [word[:WORD_LENGTH] for word in re.findall(r"[^\W_]+", text.casefold())]


def has_phrases(session: Session, phrases: Sequence[Sequence[str]]) -> ColumnElement[bool]:
    """Return the SQL condition that a summary has all the phrases. A phrase's last word may be a prefix."""
    if session.get_bind().dialect.name == "sqlite":
        # The `+ 0` keeps SQLite from looking up every match by id and then sorting them all.
        return (SummaryRow.issue_id + 0).in_(_matches_in_sqlite(phrases))
    query = " & ".join(f"({' <-> '.join(phrase)}:*)" for phrase in phrases)
    return column(INDEX).bool_op("@@")(func.to_tsquery(literal_column("'simple'"), query))


def issues_with(session: Session, phrase: Sequence[str]) -> set[int]:
    """Return the ids of all issues that have the phrase, whoever may see them."""
    if session.get_bind().dialect.name == "sqlite":
        ids = _matches_in_sqlite([phrase]).subquery()
    else:
        ids = select(SummaryRow.issue_id).where(has_phrases(session, [phrase])).subquery()
    # Fetch the ids as one string, because a common word has thousands of rows.
    listed = session.scalar(select(func.aggregate_strings(cast(ids.c[0], Text), ",")))
    return set(map(int, listed.split(","))) if listed else set()


def _matches_in_sqlite(phrases: Sequence[Sequence[str]]) -> Select[int]:
    query = " AND ".join(f'"{" ".join(phrase)}"*' for phrase in phrases)
    return select(column("rowid", Integer)).select_from(table(INDEX)).where(column(INDEX).op("MATCH")(query))


def purge_search_index(connection: Connection) -> None:
    """Merge SQLite's full-text index. Until then, deleted words are only marked and stay in the file."""
    connection.exec_driver_sql(f"INSERT INTO {INDEX}({INDEX}) VALUES ('optimize')")
