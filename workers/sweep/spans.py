"""Plans for a stretch of versions, in which nightlies and commits count as releases do."""

from collections.abc import Iterable
from dataclasses import replace

from packaging.version import Version

from workers.environments.releases import Release
from workers.schema.triage import Cell
from workers.search.executor import TrialExecutor
from workers.search.plan import Plan


def release_in(cell: Cell, package: str, executor: TrialExecutor) -> Release:
    """The cell's own, even if the index has dropped it since: its trials still stand."""
    version = cell.packages[package]
    offered = (release for release in executor.releases(package) if release.version == version)
    return next(offered, Release(version, None, frozenset([cell.python])))


def plan_over(span: Iterable[Release], package: str, held: Cell, plan: Plan, executor: TrialExecutor) -> Plan:
    """The package takes the versions of the span alone, and all else is as in `held`."""
    allowed = {
        name: in_order([*plan.allowed.get(name, []), release_in(held, name, executor)])
        for name in held.packages
    }
    allowed[package] = in_order(span)
    narrowed = replace(
        plan, allowed=allowed, companions=held.companions, torch_nightlies=[], asked_for=package
    )
    return narrowed.varying(package, held)


def between(releases: Iterable[Release], first: str, last: str) -> list[Release]:
    return [release for release in releases if Version(first) < Version(release.version) < Version(last)]


def python_for(releases: list[Release], usual: str, plan: Plan) -> str | None:
    """The usual one if it runs them all, or else another that does."""
    return next(
        (p for p in [usual, *plan.pythons] if all(p in release.pythons for release in releases)), None
    )


def in_order(releases: Iterable[Release]) -> list[Release]:
    return sorted(
        {release.version: release for release in releases}.values(),
        key=lambda release: Version(release.version),
    )
