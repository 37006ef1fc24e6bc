"""How many regressions each release opened and fixed."""

from pydantic import BaseModel
from sqlalchemy import func, select

from bot.store.tables import SummaryRow
from bot.store.views.audience import Audience
from bot.writing.grids import in_order, torch_first


class Release(BaseModel):
    version: str
    opened: int = 0
    fixed: int = 0


class Regressions(BaseModel):
    packages: dict[str, list[Release]]  # the oldest release first


def regressions(audience: Audience) -> Regressions:
    """A boundary that is known only as a range is not counted."""
    keys = (SummaryRow.fixed_in, SummaryRow.first_bad, SummaryRow.package)
    query = select(*keys, func.count()).where(SummaryRow.last_good.is_not(None), audience.summaries)
    found: dict[str, dict[str, Release]] = {}

    def release(package: str | None, version: str) -> Release:
        return found.setdefault(package or "", {}).setdefault(version, Release(version=version))

    for fixed_in, first_bad, package, count in audience.session.execute(query.group_by(*keys)):
        if first_bad:
            release(package, first_bad).opened += count
        if fixed_in:
            release(package, fixed_in).fixed += count
    return Regressions(
        packages={
            name: [found[name][version] for version in sorted(found[name], key=in_order)]
            for name in sorted(found, key=torch_first)
        }
    )
