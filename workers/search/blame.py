"""Whose regression it is: which packages are worth varying, and which one's history leads the verdict."""

from datetime import UTC, datetime

from packaging.version import Version

from workers.schema.triage import Cell, History
from workers.search.boundaries import VersionSearch
from workers.search.confirm import settle
from workers.search.plan import Plan
from workers.search.trials import VariantTrials
from workers.verdict.failure import Failure


def suspects(plan: Plan, failure: Failure, trials: VariantTrials) -> tuple[list[str], list[str]]:
    """The packages to search, led by the traceback; and those that are merely installed beside them."""
    if plan.asked_for:
        return [plan.asked_for], []
    free = [name for name, releases in plan.allowed.items() if len(releases) > 1]
    if template := trials.form.template:
        return [name for name in template.vary if name in free], []
    on_the_stack = failure.error.libraries if failure.error else []
    likely = [*plan.listed, *(name for name in on_the_stack if name != "torch"), *plan.imported, "torch"]
    chosen = [name for name in dict.fromkeys(likely) if name in free]
    return chosen, [name for name in free if name not in chosen]


def makes_a_difference(line: VersionSearch) -> bool:
    """A cheap look at a bystander: its newest release, and the minor before the baseline's."""
    minor = Version(line.origin).release[:2]
    older = [version for version in line.plan.versions if Version(version).release[:2] < minor]
    return any(line.test(version) == "good" for version in [line.plan.versions[-1], *older[-1:]])


def by_blame(histories: list[History], plan: Plan) -> list[History]:
    """A failure that takes two releases came with the later of them. One that none brought is its fix's."""

    def blame(history: History) -> tuple[bool, bool, bool, datetime]:
        dates = {release.version: release.date for release in plan.allowed[history.package or ""]}
        brought = dates.get(history.first_bad or history.last_good or "") or datetime.min.replace(tzinfo=UTC)
        return bool(history.last_good), bool(history.good_releases), history.package in plan.listed, brought

    return sorted(histories, key=blame, reverse=True)


def fill_grid(histories: list[History], baseline: Cell, trials: VariantTrials) -> None:
    """Where two packages matter, their good releases are tried together too."""
    mattering = [history for history in histories if history.good_releases][:2]
    if len(mattering) < 2:
        return
    one, other = mattering
    corners = [
        baseline.with_release(one.package or "", first).with_release(other.package or "", second)
        for first in one.good_releases
        for second in other.good_releases
    ]
    for corner in corners:
        trials.start(corner)
    for corner in corners:
        settle(trials, corner)
