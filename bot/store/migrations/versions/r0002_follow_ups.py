"""Add the columns of follow-up jobs."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("follows", sa.Integer))
    op.add_column("jobs", sa.Column("wishes", sa.JSON))
    op.add_column("jobs", sa.Column("heard", sa.Integer))
    # A follow-up that a maintainer asks for goes before a backfill.
    op.execute("UPDATE jobs SET priority = 3 WHERE priority = 2")
