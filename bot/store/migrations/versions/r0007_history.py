"""Add an issue's whole history to its summary, boundaries that are ranges, and a refused runner's device."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.alter_column("summaries", "turns", new_column_name="history")
    op.add_column("boundaries", sa.Column("sharp", sa.Boolean, nullable=False, server_default=sa.true()))
    op.add_column("refused_runners", sa.Column("device", sa.String(20), nullable=False, server_default="cpu"))
