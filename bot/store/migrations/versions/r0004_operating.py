"""Add sign-ins, refused runners, suspended tokens, journals, erased issues and shadow verdicts."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "sign_ins",
        sa.Column("digest", sa.String(64), primary_key=True),
        sa.Column("ends_at", sa.DateTime(timezone=True), nullable=False),
    )
    op.create_table(
        "refused_runners",
        sa.Column("token", sa.String(100), primary_key=True),
        sa.Column("name", sa.String(200), primary_key=True),
        sa.Column("version", sa.Text),
        sa.Column("shown_until", sa.DateTime(timezone=True), nullable=False),
    )
    op.create_table(
        "suspended_tokens",
        sa.Column("name", sa.String(100), sa.ForeignKey("tokens.name", ondelete="CASCADE"), primary_key=True),
    )
    op.create_table("journals", sa.Column("path", sa.Text, primary_key=True))
    op.create_table(
        "erased_issues", sa.Column("github_id", sa.BigInteger, primary_key=True, autoincrement=False)
    )
    op.add_column("deliveries", sa.Column("edits_issue", sa.BigInteger))
    op.add_column("issues", sa.Column("shadowed", sa.Boolean, nullable=False, server_default=sa.false()))
    op.execute("UPDATE issues SET shadowed = true WHERE state = 'shadow'")
