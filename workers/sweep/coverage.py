"""Tells whether a watched test's failure has an issue. A runner asks before a search, the bot after it."""

from collections.abc import Sequence

from packaging.version import Version

from workers.schema.sweep import KnownFailures
from workers.schema.triage import Cell, ReportedFailure, Transition
from workers.verdict.same_failure import are_reported_alike


def is_covered(test: str, failure: ReportedFailure, cell: Cell, known: Sequence[KnownFailures]) -> bool:
    return any(
        are_reported_alike(each.failures.get(test), failure) and not is_fixed_in(cell, each.turns)
        for each in known
    )


def is_fixed_in(cell: Cell, turns: Sequence[Transition]) -> bool:
    """Return whether an issue with these turns says that its failure is gone in this cell."""
    reached = [
        turn
        for turn in turns
        if turn.package not in cell.packages or Version(turn.version) <= Version(cell.packages[turn.package])
    ]
    latest = {turn.package: turn for turn in sorted(reached, key=lambda turn: Version(turn.version))}
    return any(turn.passes for turn in latest.values())
