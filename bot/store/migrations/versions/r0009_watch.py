"""Add checks and regressions of a repository's own tests, and convert the probes' to the same format."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

CHECKS = sa.table(
    "checks",
    sa.column("id"),
    sa.column("probe"),
    sa.column("watch", sa.JSON(none_as_null=True)),
    sa.column("result", sa.JSON(none_as_null=True)),
)
REGRESSIONS = sa.table(
    "regressions", sa.column("id"), sa.column("probes", sa.JSON), sa.column("regression", sa.JSON)
)


def upgrade() -> None:
    _convert_checks()
    connection = op.get_bind()
    for row in connection.execute(sa.select(REGRESSIONS)).all():
        converted = _with_failures(row.regression, row.probes)
        connection.execute(sa.update(REGRESSIONS).filter_by(id=row.id).values(regression=converted))
    op.drop_column("regressions", "probes")
    for table in ("checks", "regressions"):
        # Alembic would copy a SQLite table to add a foreign key, and forget the highest id that it gave out.
        op.execute(
            f"ALTER TABLE {table} ADD COLUMN repository_id INTEGER "
            f"CONSTRAINT fk_{table}_repository_id REFERENCES repositories (id)"
        )
    op.create_index("ix_checks_repository_id", "checks", ["repository_id"], unique=True)


def _convert_checks() -> None:
    connection = op.get_bind()
    for row in connection.execute(sa.select(CHECKS).where(CHECKS.c.probe.is_not(None))).all():
        result = row.result and {
            **row.result,
            "watch": _state(row.result.get("watch"), row.probe),
            "regressions": [_with_failures(each, [row.probe]) for each in row.result.get("regressions", [])],
        }
        values = {"watch": _state(row.watch, row.probe), "result": result}
        connection.execute(sa.update(CHECKS).filter_by(id=row.id).values(values))


def _state(watch: dict[str, Any] | None, probe: str) -> dict[str, Any] | None:
    """Convert a probe's watch state. It forgets the versions that were seen, so they are tried once more."""
    if watch is None:
        return None
    return {
        "good": watch.get("good"),
        "tried": [watch["start"]] if watch.get("start") else [],
        "problems": {probe: watch["hindrance"]} if watch.get("hindrance") else {},
    }


def _with_failures(regression: dict[str, Any], probes: list[str]) -> dict[str, Any]:
    return regression | {"failures": dict.fromkeys(probes, regression["job"].get("failure") or {})}
