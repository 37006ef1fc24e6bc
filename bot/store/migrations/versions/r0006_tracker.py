"""Add full-text search, each release's regressions, closing of fixed issues, and pull request checks."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

FORGET = "INSERT INTO summary_words(summary_words, rowid, words) VALUES ('delete', old.issue_id, old.words);"
LEARN = "INSERT INTO summary_words(rowid, words) VALUES (new.issue_id, new.words);"
FULL_TEXT = {
    "sqlite": [
        "CREATE VIRTUAL TABLE summary_words USING fts5"
        "(words, content=summaries, content_rowid=issue_id, tokenize=ascii)",
        "INSERT INTO summary_words(summary_words) VALUES ('rebuild')",
        f"CREATE TRIGGER summary_added AFTER INSERT ON summaries BEGIN {LEARN} END",
        f"CREATE TRIGGER summary_deleted AFTER DELETE ON summaries BEGIN {FORGET} END",
        "CREATE TRIGGER summary_changed AFTER UPDATE OF words ON summaries WHEN old.words != new.words "
        f"BEGIN {FORGET} {LEARN} END",
    ],
    "postgresql": [
        "ALTER TABLE summaries ADD summary_words tsvector "
        "GENERATED ALWAYS AS (to_tsvector('simple', words)) STORED",
        "CREATE INDEX summary_words_index ON summaries USING gin (summary_words)",
    ],
}


def upgrade() -> None:
    _summaries()
    _pull_requests()
    op.add_column("issues", sa.Column("closing", sa.String(20)))
    op.add_column("issues", sa.Column("closes_at", sa.DateTime(timezone=True)))
    op.create_index("ix_issues_withheld", "issues", ["shadowed", "state", "missing_since", "github_id"])


def _summaries() -> None:
    op.drop_index("ix_summaries_search", "summaries")
    op.drop_index("ix_summaries_releases", "summaries")
    for name in ("is_regression", "is_fixed_ahead", "passes_on_newest"):
        op.add_column("summaries", sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("summaries", sa.Column("turns", sa.JSON))
    searched = ["status", "is_open", "kind", "layer", "package", "is_regression", "is_fixed"]
    op.create_index("ix_summaries_search", "summaries", ["opened_at", "issue_id", "repository_id", *searched])
    op.create_table(
        "boundaries",
        sa.Column("package", sa.String(100), primary_key=True),
        sa.Column("version", sa.String(100), primary_key=True),
        sa.Column("passes", sa.Boolean, primary_key=True),
        sa.Column("is_regression", sa.Boolean, primary_key=True),
        sa.Column("repository_id", sa.Integer, primary_key=True),
        sa.Column(
            "issue_id",
            sa.Integer,
            sa.ForeignKey("summaries.issue_id", ondelete="CASCADE"),
            primary_key=True,
            index=True,
        ),
    )
    for statement in FULL_TEXT[op.get_bind().dialect.name]:
        op.execute(statement)


def _pull_requests() -> None:
    op.create_table(
        "pull_requests",
        *_work(),
        sa.Column("unfinished", sa.Integer, nullable=False),
        sa.Column(
            "repository_id", sa.Integer, sa.ForeignKey("repositories.id", ondelete="CASCADE"), nullable=False
        ),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("asked_in", sa.BigInteger, nullable=False),
        sa.Column("is_cancelled", sa.Boolean, nullable=False),
        sa.Column("requests", sa.Integer, nullable=False),
        sa.Column("comment_id", sa.BigInteger),
        sa.UniqueConstraint("repository_id", "number"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "pull_checks",
        *_work(),
        *(
            sa.Column(
                f"{name}_id",
                sa.Integer,
                sa.ForeignKey(f"{name}s.id", ondelete="CASCADE"),
                nullable=False,
                index=True,
            )
            for name in ("pull_request", "job")
        ),
        sa.Column("device", sa.String(20), nullable=False),
        sa.Column("state", sa.String(20), nullable=False, index=True),
        sa.Column("claim_key", sa.String(100)),
        sa.Column("token", sa.String(100)),
        sa.Column("answer", sa.JSON),
        sqlite_autoincrement=True,
    )


def _work() -> list[sa.Column[Any]]:
    return [
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("due_at", sa.DateTime(timezone=True), index=True),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("note", sa.Text),
    ]
