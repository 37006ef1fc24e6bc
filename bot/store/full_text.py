"""Searching the summaries' words with each database's own full-text index, which a migration makes."""

import re
from collections.abc import Sequence

from sqlalchemy import ColumnElement, Connection, Integer, column, func, literal_column, select, table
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
        query = " AND ".join(f'"{" ".join(phrase)}"*' for phrase in phrases)
        matching = (
            select(column("rowid", Integer)).select_from(table(INDEX)).where(column(INDEX).op("MATCH")(query))
        )
        # The addition keeps SQLite from going through the matches, and then sorting them all.
        return (SummaryRow.issue_id + 0).in_(matching)
    query = " & ".join(f"({' <-> '.join(phrase)}:*)" for phrase in phrases)
    return column(INDEX).bool_op("@@")(func.to_tsquery(literal_column("'simple'"), query))


def forget_deleted_words(connection: Connection) -> None:
    """SQLite's index only marks them, until its parts are merged."""
    connection.exec_driver_sql(f"INSERT INTO {INDEX}({INDEX}) VALUES ('optimize')")
