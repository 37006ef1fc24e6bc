"""Convert stored reasons and workarounds from sentences into codes."""

import sqlalchemy as sa
from alembic import op

from bot.store.migrations.codes import with_codes

revision = "0005"
down_revision = "0004"

# Each table's key, and the columns that hold findings or trials.
TABLES = {
    "jobs": (["id"], ["findings"]),
    "trials": (["job_id", "attempt", "position"], ["trial"]),
    "checks": (["id"], ["watch", "trials", "result"]),
    "regressions": (["id"], ["regression"]),
}


def upgrade() -> None:
    connection = op.get_bind()
    for name, (key, columns) in TABLES.items():
        table = sa.table(name, *map(sa.column, key), *(sa.column(column, sa.JSON) for column in columns))
        # A row at a time, as a job's findings may take megabytes.
        for values in connection.execute(sa.select(*table.c[*key])).all():
            is_the_row = sa.tuple_(*table.c[*key]) == tuple(values)
            stored = connection.execute(sa.select(*table.c[*columns]).where(is_the_row)).mappings().one()
            converted = {column: with_codes(value) for column, value in stored.items() if value}
            if converted:
                connection.execute(sa.update(table).where(is_the_row).values(converted))
