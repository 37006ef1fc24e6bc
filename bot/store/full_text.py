"""Searching the summaries' words with each database's own full-text index, which a migration makes."""

import re
from collections.abc import Sequence

from sqlalchemy import (
    ColumnElement,
    Connection,
    Integer,
    Select,
    Text,
    cast,
    column,
    func,
    literal_column,
    select,
    table,
)
from sqlalchemy.orm import Session

from bot.store.tables import SummaryRow

INDEX = "summary_words"  # SQLite's tables, and PostgreSQL's column and index, have names that begin so
WORD_LENGTH = 60


def words_of(text: str) -> list[str]:
    """Split here, as the two databases would disagree about dots, underscores and case."""
    return [word[:WORD_LENGTH] for word in re.findall(r"[^\W_]+", text.casefold())]


def has_phrases(session: Session, phrases: Sequence[Sequence[str]]) -> ColumnElement[bool]:
    """All of them. Each is from `words_of`, and its last word may be only a beginning."""
    if session.get_bind().dialect.name == "sqlite":
        # The addition keeps SQLite from going through the matches, and then sorting them all.
        return (SummaryRow.issue_id + 0).in_(_matches_in_sqlite(phrases))
    query = " & ".join(f"({' <-> '.join(phrase)}:*)" for phrase in phrases)
    return column(INDEX).bool_op("@@")(func.to_tsquery(literal_column("'simple'"), query))


def issues_with(session: Session, phrase: Sequence[str]) -> set[int]:
    """Return the ids of all issues that have the phrase, whoever may see them."""
    if session.get_bind().dialect.name == "sqlite":
        ids = _matches_in_sqlite([phrase]).subquery()
    else:
        ids = select(SummaryRow.issue_id).where(has_phrases(session, [phrase])).subquery()
    # As one value, since a common word has thousands of rows.
    listed = session.scalar(select(func.aggregate_strings(cast(ids.c[0], Text), ",")))
    return set(map(int, listed.split(","))) if listed else set()


def _matches_in_sqlite(phrases: Sequence[Sequence[str]]) -> Select[int]:
    query = " AND ".join(f'"{" ".join(phrase)}"*' for phrase in phrases)
    return select(column("rowid", Integer)).select_from(table(INDEX)).where(column(INDEX).op("MATCH")(query))


def forget_deleted_words(connection: Connection) -> None:
    """SQLite's index only marks them, until its parts are merged."""
    connection.exec_driver_sql(f"INSERT INTO {INDEX}({INDEX}) VALUES ('optimize')")
