"""Add repositories' GitHub ids and the columns that track removed text, and mask stored credentials."""

import json
from datetime import UTC, datetime

import sqlalchemy as sa
from alembic import op

from bot.masking import storable, storable_json

revision = "0003"
down_revision = "0002"

MOMENT = sa.DateTime(timezone=True)
JSON_COLUMNS = {
    "jobs": ("report", "job", "findings", "wishes"),
    "trials": ("trial",),
    "commands": ("command",),
    "checks": ("watch", "trials", "result"),
    "regressions": ("regression",),
}
TEXT_COLUMNS = {"issues": ("title", "body"), "summaries": ("words",), "notices": ("content",)}


def upgrade() -> None:
    _add_columns()
    op.create_table(
        "former_names",
        sa.Column("key", sa.String(200), primary_key=True),
        sa.Column(
            "repository_id", sa.Integer, sa.ForeignKey("repositories.id", ondelete="CASCADE"), nullable=False
        ),
    )
    op.create_index("ix_repositories_github_id", "repositories", ["github_id"], unique=True)
    for column in ("github_id", "missing_since", "reread_at"):
        op.create_index(f"ix_issues_{column}", "issues", [column])

    # This date is too old to show a repository as public, but records that comments may mention its issues.
    repositories = sa.table(
        "repositories", sa.column("private", sa.Boolean), sa.column("confirmed_at", MOMENT)
    )
    long_ago = datetime.fromtimestamp(0, UTC)
    op.execute(repositories.update().where(~repositories.c.private).values(confirmed_at=long_ago))
    op.execute("UPDATE issues SET reread_at = updated_at, wanted_while_closed = NOT is_open")
    op.execute("UPDATE deliveries SET payload = '' WHERE state IN ('done', 'ignored')")
    _empty_gone_issues()
    _mask_stored_text()


def _add_columns() -> None:
    op.add_column("repositories", sa.Column("github_id", sa.BigInteger))
    for name in ("confirmed_at", "hidden_at", "missing_since", "config_missing_since"):
        op.add_column("repositories", sa.Column(name, MOMENT))
    for name in ("missing_since", "reread_at"):
        op.add_column("issues", sa.Column(name, MOMENT))
    for name in ("deferred", "wanted_while_closed", "quotes_removed_text"):
        op.add_column("issues", sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("issues", sa.Column("comment_digests", sa.JSON))
    op.add_column("issues", sa.Column("moved_to", sa.Text))
    op.add_column("jobs", sa.Column("text_state", sa.String(20), nullable=False, server_default="current"))


def _empty_gone_issues() -> None:
    gone = "SELECT id FROM issues WHERE state = 'gone'"
    for table in ("jobs", "commands", "notices", "labels", "checks", "changes", "summaries"):
        op.execute(f"DELETE FROM {table} WHERE issue_id IN ({gone})")
    op.execute("UPDATE issues SET title = '', body = '', author = NULL WHERE state = 'gone'")


def _mask_stored_text() -> None:
    connection = op.get_bind()
    for name, columns in (JSON_COLUMNS | TEXT_COLUMNS).items():
        table = sa.Table(name, sa.MetaData(), autoload_with=connection)
        for key in connection.execute(sa.select(*table.primary_key)).all():
            row = sa.and_(*(column == value for column, value in zip(table.primary_key, key, strict=True)))
            # As text, which PostgreSQL gives even for JSON that it can't take apart.
            texts = sa.select(*(sa.cast(table.c[column], sa.Text) for column in columns)).where(row)
            for column, text in zip(columns, connection.execute(texts).one(), strict=True):
                stored = json.loads(text) if text and name in JSON_COLUMNS else text
                fit = storable_json(stored) if name in JSON_COLUMNS else storable(stored)
                if fit != stored:
                    connection.execute(table.update().where(row).values({column: fit}))
                    if column == "report":
                        _owe_comment(connection.scalar(sa.select(table.c.issue_id).where(row)))


def _owe_comment(issue_id: int | None) -> None:
    """Ask for the issue's comment to be written again, because it may show what has just been masked."""
    owed = sa.text(
        "UPDATE issues SET state = 'publishing', due_at = created_at, quotes_removed_text = true "
        "WHERE id = :id AND commented_at IS NOT NULL"
    )
    op.execute(owed.bindparams(id=issue_id))
