"""Decides whose issues run without a command, and what job an issue and its commands make."""

from collections.abc import Callable

from bot.commands.state import CommandState
from bot.jobs import job_for_report, plan
from bot.reading.report import Report
from workers.environments.packages import HOMES
from workers.schema.project import Project, ProjectTest
from workers.schema.triage import Findings, Job, Matrix


def runs_unasked(unasked: str, author: str | None, is_maintainer: Callable[[str], bool]) -> bool:
    """`unasked` is the repository's setting of that name."""
    return unasked == "everyone" or (
        unasked == "maintainers" and author is not None and is_maintainer(author)
    )


def plan_with_commands(
    read: Report, command_state: CommandState, matrix: Matrix, project: Project
) -> tuple[Report, Job | Findings]:
    """Return the report as the commands have changed it, and its job, or its verdict if nothing need run."""
    report = command_state.report(read)
    matrix = command_state.matrix(matrix)
    planned: Job | Findings
    if report.test and _is_for_its_test(report, project):
        test = ProjectTest(project=project, id=report.test)
        planned = job_for_report(report, matrix, snippet=None, test=test)
    else:
        planned = plan(report, matrix)
    if isinstance(planned, Job):
        planned = planned.model_copy(update={"attempts": list(command_state.attempts)})
    return report, planned


def _is_for_its_test(report: Report, project: Project) -> bool:
    """A test in torch's own repository goes with a build of its commit, and with no release."""
    has_script = report.snippet and not (report.undefined_names or report.syntax_error)
    is_torchs = (project.repository or "").lower() == HOMES["torch"]
    return report.is_compile and report.is_defect and not has_script and not is_torchs
