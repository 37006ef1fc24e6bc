"""Decides whose issues run without a command, and what job an issue and its commands make."""

from collections.abc import Callable

from bot.commands.state import CommandState
from bot.jobs import plan
from bot.reading.report import Report
from workers.schema.triage import Findings, Job, Matrix


def runs_unasked(unasked: str, author: str | None, is_maintainer: Callable[[str], bool]) -> bool:
    """`unasked` is the repository's setting of that name."""
    return unasked == "everyone" or (
        unasked == "maintainers" and author is not None and is_maintainer(author)
    )


def plan_with_commands(
    read: Report, command_state: CommandState, matrix: Matrix
) -> tuple[Report, Job | Findings]:
    """Return the report as the commands have changed it, and its job, or its verdict if nothing need run."""
    report = command_state.report(read)
    planned = plan(report, command_state.matrix(matrix))
    if isinstance(planned, Job):
        planned = planned.model_copy(update={"attempts": list(command_state.attempts)})
    return report, planned
