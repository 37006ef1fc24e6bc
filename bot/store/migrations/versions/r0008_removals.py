"""Repair payloads and traces, and add what removals, shadow verdicts, closing and replies need."""

import hashlib
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"

MOMENT = sa.DateTime(timezone=True)
MASK = "REDACTED"
# Each table's key, and the columns that hold findings or trials.
WITH_TRACES = {
    "jobs": (["id"], ["findings"]),
    "trials": (["job_id", "attempt", "position"], ["trial"]),
    "checks": (["id"], ["watch", "trials", "result"]),
    "regressions": (["id"], ["regression"]),
}


def upgrade() -> None:
    if op.get_bind().dialect.name == "sqlite":  # revision 0003 put text into this binary column
        op.execute("UPDATE deliveries SET payload = CAST(payload AS BLOB) WHERE typeof(payload) = 'text'")
    _drop_masked_traces()
    _create_tables()
    op.add_column("issues", sa.Column("announcement_id", sa.BigInteger))
    op.add_column("issues", sa.Column("verdict_digests", sa.JSON))
    op.add_column("issues", sa.Column("owes_journal", sa.Boolean, nullable=False, server_default=sa.false()))
    op.create_index("ix_issues_owes_journal", "issues", ["owes_journal"])
    op.execute("UPDATE issues SET owes_journal = shadowed")
    _fill_verdict_digests()
    _rewrite_comments_that_may_name_shadow_verdicts()


def _drop_masked_traces() -> None:
    """Delete each trace in which a credential was masked, because masking damaged it."""
    connection = op.get_bind()
    for name, (key, columns) in WITH_TRACES.items():
        for column in columns:
            table = sa.table(name, *map(sa.column, key), sa.column(column, sa.JSON))
            is_masked = sa.cast(table.c[column], sa.Text).contains(MASK)
            for values in connection.execute(sa.select(*table.c[*key]).where(is_masked)).all():
                is_the_row = sa.tuple_(*table.c[*key]) == tuple(values)
                stored = connection.scalar(sa.select(table.c[column]).where(is_the_row))
                repaired = {column: _without_masked_traces(stored)}
                connection.execute(sa.update(table).where(is_the_row).values(repaired))


def _without_masked_traces(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_masked_traces(item) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {key: _without_masked_traces(item) for key, item in value.items()}
    observation = fields.get("observation")
    if isinstance(observation, dict) and MASK in observation.get("trace", ""):
        observation["trace"] = ""
    return fields


def _create_tables() -> None:
    op.create_table(
        "orphans",
        *_numbered(),
        sa.Column("due_at", MOMENT, index=True),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("note", sa.Text),
        sa.Column("unfinished", sa.Integer, nullable=False),
        sa.Column(
            "repository_id", sa.Integer, sa.ForeignKey("repositories.id", ondelete="CASCADE"), nullable=False
        ),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("github_id", sa.BigInteger),
        sa.Column("quotes", sa.JSON, nullable=False),
        sa.Column("state", sa.String(20), nullable=False),
        sa.Column("requests", sa.Integer, nullable=False),
        sa.Column("reread_at", MOMENT, nullable=False),
        sa.UniqueConstraint("repository_id", "number"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "shadow_holds",
        sa.Column("github_id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("until", MOMENT, nullable=False),
    )
    op.create_table(
        "pull_notices",
        *_numbered(),
        sa.Column(
            "pull_request_id",
            sa.Integer,
            sa.ForeignKey("pull_requests.id", ondelete="CASCADE"),
            nullable=False,
        ),
        sa.Column("key", sa.String(200), nullable=False),
        sa.Column("addressee", sa.String(100), index=True),
        sa.Column("reacts_to", sa.BigInteger),
        sa.Column("content", sa.Text, nullable=False),
        sa.Column("owed", sa.Boolean, nullable=False),
        sa.UniqueConstraint("pull_request_id", "key"),
    )


def _numbered() -> list[sa.Column[Any]]:
    return [sa.Column("id", sa.Integer, primary_key=True), sa.Column("created_at", MOMENT, nullable=False)]


def _fill_verdict_digests() -> None:
    """Fill `verdict_digests` from each issue's current text, because earlier edits left no record."""
    connection = op.get_bind()
    issues = sa.table(
        "issues",
        *map(sa.column, ["id", "title", "body", "taken_up_at"]),
        sa.column("comment_digests", sa.JSON),
        sa.column("verdict_digests", sa.JSON),
    )
    for issue_id in connection.scalars(sa.select(issues.c.id).where(issues.c.taken_up_at.is_not(None))).all():
        row = connection.execute(sa.select(issues).where(issues.c.id == issue_id)).one()
        own = hashlib.sha256(f"{row.title}\n{row.body}".encode()).hexdigest()[:16]
        digests = {**(row.comment_digests or {}), "issue": own}
        connection.execute(sa.update(issues).where(issues.c.id == issue_id).values(verdict_digests=digests))


def _rewrite_comments_that_may_name_shadow_verdicts() -> None:
    beside_one = "repository_id IN (SELECT repository_id FROM issues WHERE shadowed)"
    names_issues = "SELECT issue_id FROM jobs WHERE CAST(findings -> 'duplicates' AS TEXT) != '[]'"
    if op.get_bind().dialect.name == "sqlite":  # `->` needs SQLite 3.38
        names_issues = "SELECT issue_id FROM jobs WHERE json_extract(findings, '$.duplicates') != '[]'"
    op.execute(
        "UPDATE issues SET state = 'publishing', due_at = created_at "
        f"WHERE state = 'published' AND {beside_one} AND id IN ({names_issues})"
    )
    op.execute(f"UPDATE pull_requests SET due_at = created_at WHERE due_at IS NULL AND {beside_one}")
