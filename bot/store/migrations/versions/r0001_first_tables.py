"""Create the first tables."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

MOMENT = sa.DateTime(timezone=True)
WORD, NAME, LONG_NAME = sa.String(20), sa.String(100), sa.String(200)


def required(name: str, *details: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, *details, nullable=False, **options)


def owned_by(table: str, name: str, **options: Any) -> sa.Column[Any]:
    return required(name, sa.Integer, sa.ForeignKey(f"{table}.id", ondelete="CASCADE"), **options)


def create_numbered(name: str, *items: Any, **options: Any) -> None:
    op.create_table(
        name, sa.Column("id", sa.Integer, primary_key=True), required("created_at", MOMENT), *items, **options
    )


def create_work(name: str, *items: Any) -> None:
    create_numbered(
        name,
        required("state", WORD, index=True),
        sa.Column("due_at", MOMENT, index=True),
        required("attempt", sa.Integer),
        required("failures", sa.Integer),
        sa.Column("note", sa.Text),
        *items,
        sqlite_autoincrement=True,
    )


def upgrade() -> None:
    create_issues()
    create_conversations()
    create_jobs()
    create_sweeps()
    create_summaries()
    create_bookkeeping()


def create_issues() -> None:
    create_numbered(
        "repositories",
        required("key", LONG_NAME, unique=True),
        required("name", LONG_NAME),
        required("installation_id", sa.BigInteger),
        required("private", sa.Boolean),
        sa.Column("config", sa.JSON),
        sa.Column("config_mistake", sa.Text),
    )
    create_work(
        "issues",
        required("unfinished", sa.Integer),
        required("repository_id", sa.Integer, sa.ForeignKey("repositories.id")),
        required("number", sa.Integer),
        sa.Column("github_id", sa.BigInteger),
        required("title", sa.Text),
        sa.Column("author", NAME),
        required("is_open", sa.Boolean),
        required("has_comments", sa.Boolean),
        required("opened_at", MOMENT),
        required("updated_at", MOMENT),
        required("revision", sa.Integer),
        required("watched", sa.Boolean),
        sa.Column("taken_up_at", MOMENT, index=True),
        required("muted", sa.Boolean),
        required("retracted", sa.Boolean),
        required("requests", sa.Integer),
        sa.Column("comment_id", sa.BigInteger),
        sa.Column("commented_at", MOMENT, index=True),
        required("body", sa.Text),  # large columns last, as SQLite reads a row from its start
        sa.UniqueConstraint("repository_id", "number"),
    )
    create_work(
        "deliveries",
        required("unfinished", sa.Integer),
        required("guid", NAME, unique=True),
        required("event", NAME),
        sa.Column("issue_id", sa.Integer, sa.ForeignKey("issues.id", ondelete="SET NULL"), index=True),
        required("payload", sa.LargeBinary),
        sa.Index("ix_deliveries_created_at", "created_at"),
    )


def create_conversations() -> None:
    create_numbered(
        "commands",
        owned_by("issues", "issue_id"),
        required("comment_id", sa.BigInteger),
        required("digest", sa.String(64)),
        required("written_at", MOMENT),
        required("author", NAME),
        required("by_maintainer", sa.Boolean),
        sa.Column("command", sa.JSON),
        sa.UniqueConstraint("issue_id", "comment_id", "digest"),
    )
    create_numbered(
        "notices",
        owned_by("issues", "issue_id"),
        required("key", LONG_NAME),
        sa.Column("addressee", NAME, index=True),
        sa.Column("reacts_to", sa.BigInteger),
        required("content", sa.Text),
        required("owed", sa.Boolean),
        sa.UniqueConstraint("issue_id", "key"),
    )
    op.create_table(
        "labels",
        owned_by("issues", "issue_id", primary_key=True),
        required("key", sa.Text, primary_key=True),
        required("state", WORD),
    )


def create_jobs() -> None:
    create_work(
        "jobs",
        owned_by("issues", "issue_id", index=True),
        sa.Column("delivery", NAME),
        required("requester", NAME, index=True),
        required("priority", sa.Integer),
        sa.Column("device", WORD),
        required("held_until", MOMENT),
        sa.Column("started_at", MOMENT, index=True),
        sa.Column("claim_key", NAME),
        sa.Column("token", NAME),
        sa.Column("runner", sa.Text),
        sa.Column("ran_on", WORD),
        sa.Column("step", sa.Text),
        sa.Column("finished_at", MOMENT),
        sa.Column("status", sa.String(30)),
        required("unusable", sa.Boolean),
        required("retracted", sa.Boolean),
        required("has_logs", sa.Boolean),
        sa.Index("ix_jobs_has_logs_finished_at", "has_logs", "finished_at"),
        required("report", sa.JSON),
        sa.Column("job", sa.JSON),
        sa.Column("findings", sa.JSON),
    )
    op.create_table(
        "trials",
        owned_by("jobs", "job_id", primary_key=True),
        required("attempt", sa.Integer, primary_key=True),
        required("position", sa.Integer, primary_key=True),
        required("trial", sa.JSON),
    )


def create_summaries() -> None:
    op.create_table(
        "summaries",
        owned_by("issues", "issue_id", primary_key=True),
        required("repository_id", sa.Integer),
        required("opened_at", MOMENT),
        required("is_open", sa.Boolean),
        required("status", sa.String(30)),
        required("was_retracted", sa.Boolean),
        sa.Column("kind", WORD),
        sa.Column("layer", WORD),
        *(sa.Column(name, sa.Text) for name in ("package", "last_good", "first_bad", "fixed_in")),
        required("is_fixed", sa.Boolean),
        required("has_workaround", sa.Boolean),
        required("words", sa.Text),
        required("results", sa.JSON),
        sa.Index(
            "ix_summaries_search",
            *("opened_at", "issue_id", "repository_id", "status", "is_open", "kind", "layer", "package"),
            *("last_good", "first_bad", "fixed_in", "is_fixed", "words"),
        ),
        sa.Index("ix_summaries_status", "was_retracted", "status", "repository_id", "issue_id"),
        sa.Index(
            "ix_summaries_releases",
            "fixed_in",
            "first_bad",
            "package",
            "last_good",
            "repository_id",
            "issue_id",
        ),
    )


def create_sweeps() -> None:
    create_numbered(
        "sweeps",
        sa.Column("running", sa.Boolean, unique=True),
        required("nightly", sa.Boolean),
        required("deadline", MOMENT),
        sa.Column("finished_at", MOMENT),
        required("repros", sa.Integer),
        required("checked", sa.Integer),
        required("trials", sa.Integer),
        required("versions", sa.JSON),
        required("matrix", sa.JSON),
    )
    create_work(
        "checks",
        sa.Column("issue_id", sa.Integer, sa.ForeignKey("issues.id", ondelete="CASCADE"), unique=True),
        sa.Column("probe", LONG_NAME, unique=True),
        sa.Column("job_id", sa.Integer),
        required("device", WORD),
        required("environment", sa.Text),
        sa.Column("checked_at", MOMENT),
        sa.Column("claim_key", NAME),
        sa.Column("token", NAME),
        sa.Column("watch", sa.JSON),
        required("trials", sa.JSON),
        sa.Column("result", sa.JSON),
    )
    create_numbered(
        "changes",
        owned_by("sweeps", "sweep_id", index=True),
        required("kind", WORD),
        sa.Column("issue_id", sa.Integer, sa.ForeignKey("issues.id", ondelete="CASCADE"), index=True),
        required("package", NAME),
        required("version", NAME),
        required("summary", sa.Text),
    )
    create_work(
        "regressions",
        required("unfinished", sa.Integer),
        sa.Column("change_id", sa.Integer, sa.ForeignKey("changes.id", ondelete="SET NULL")),
        required("repository", LONG_NAME),
        required("probes", sa.JSON),
        required("regression", sa.JSON),
    )


def create_bookkeeping() -> None:
    op.create_table(
        "tokens",
        required("name", NAME, primary_key=True),
        required("digest", sa.String(64), unique=True),
        required("created_at", MOMENT),
    )
    op.create_table(
        "runners",
        required("token", NAME, primary_key=True),
        required("name", LONG_NAME, primary_key=True),
        required("device", WORD),
        required("beat_at", MOMENT),
    )
    op.create_table("marks", required("name", NAME, primary_key=True), required("at", MOMENT))
    create_numbered("writes", required("installation_id", sa.BigInteger, index=True))
