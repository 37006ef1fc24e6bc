"""Deliveries, issues, jobs and trials."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def create_work_table(name: str, *items: Any) -> None:
    op.create_table(
        name,
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("due_at", sa.DateTime(timezone=True), index=True),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("note", sa.Text),
        sa.Column("state", sa.String(20), nullable=False),
        *items,
    )


def upgrade() -> None:
    create_work_table(
        "deliveries",
        sa.Column("guid", sa.String(100), nullable=False, unique=True),
        sa.Column("event", sa.String(100), nullable=False),
        sa.Column("payload", sa.LargeBinary, nullable=False),
    )
    create_work_table(
        "issues",
        sa.Column("repository", sa.String(200), nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("installation_id", sa.BigInteger, nullable=False),
        sa.Column("comment_id", sa.BigInteger),
        sa.UniqueConstraint("repository", "number"),
    )
    create_work_table(
        "jobs",
        sa.Column("issue_id", sa.Integer, sa.ForeignKey("issues.id"), nullable=False, index=True),
        sa.Column("delivery_id", sa.Integer, sa.ForeignKey("deliveries.id")),
        sa.Column("report", sa.JSON, nullable=False),
        sa.Column("job", sa.JSON),
        sa.Column("findings", sa.JSON),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("held_until", sa.DateTime(timezone=True), nullable=False),
        sa.Column("runner", sa.Text),
        sa.Column("step", sa.Text),
        sa.Column("finished_at", sa.DateTime(timezone=True)),
    )
    op.create_table(
        "trials",
        sa.Column("job_id", sa.Integer, sa.ForeignKey("jobs.id"), primary_key=True),
        sa.Column("attempt", sa.Integer, primary_key=True),
        sa.Column("position", sa.Integer, primary_key=True),
        sa.Column("trial", sa.JSON, nullable=False),
    )
