"""The Action's step `run`: runs the scripts in the sandbox. It needs no token, and posts nothing."""

import logging
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from bot.action.workflow import ActionWork, Assignment, RunResult, WorkFolder, is_on_self_hosted_runner
from bot.masking import storable
from bot.writing.terminal import trial_line
from workers.daemon.attempt import Sweeper, run_check
from workers.errors import InfrastructureError, UnusableInputError
from workers.execution.runner import Runner
from workers.follow_ups.steps import could_find_something, unanswered
from workers.schema.follow_up import FollowUp, FollowUpRequest, FollowUpResult
from workers.schema.sweep import Check, CheckResult, Round
from workers.schema.triage import Findings, Job, Progress

log = logging.getLogger(__name__)

NO_DUPLICATES = "the Action keeps no index of other issues to search"


class AssignmentRunner:
    def __init__(self, runner: Runner, folder: WorkFolder) -> None:
        self._runner, self._folder = runner, folder
        self._sweepers = {"cpu": Sweeper(runner), "cuda": Sweeper(runner)}

    def run_all(self, work: ActionWork) -> None:
        """Run every assignment. If any of them fails, finish the rest, then raise InfrastructureError."""
        broken = []
        for assignment in work.assignments:
            try:
                self._run(assignment)
            except Exception as error:  # one failing issue must not stop the others
                expected = isinstance(error, InfrastructureError)
                log.error("%s: %s", assignment, storable(str(error)), exc_info=not expected)
                broken.append(str(assignment))
        if broken:
            raise InfrastructureError(f"the work on {', '.join(broken)} failed: the log above says why")

    def _run(self, assignment: Assignment) -> None:
        if assignment.waits or (is_on_self_hosted_runner() and not assignment.is_cleared):
            self._save(assignment, RunResult(waits=True))
            return
        try:
            if assignment.watch:
                self._watch(assignment)
            elif assignment.findings is None:
                self._triage(assignment)
            elif assignment.kind == "recheck":
                self._save(assignment, RunResult(checked=self._check(assignment)))
            else:
                followed = self._follow_up(assignment, assignment.job, assignment.findings)
                self._save(assignment, RunResult(followed=followed))
        except UnusableInputError as error:
            log.error("%s: %s", assignment, storable(str(error)))
            if self._folder.result(assignment.number) is None:
                self._save(assignment, RunResult(objection=str(error)[:1000]))

    def _triage(self, assignment: Assignment) -> None:
        job = assignment.job
        if is_on_self_hosted_runner():  # a maintainer's approval covers only the scripts in the issue
            job = job.without_unseen_scripts()
        moved_to_cpu = job.matrix.device == "cuda" and not self._has_gpu()
        if moved_to_cpu:
            job = job.model_copy(update={"matrix": job.matrix.model_copy(update={"device": "cpu"})})
        findings = self._runner.investigate(job, _log_progress)
        result = RunResult(findings=findings, moved_to_cpu=moved_to_cpu)
        self._save(assignment, result)  # save the verdict now, in case a follow-up fails or times out
        result.followed = self._follow_up(assignment, job, findings)
        self._save(assignment, result)

    def _follow_up(self, assignment: Assignment, job: Job, findings: Findings) -> FollowUpResult:
        requested, so_far = assignment.follow_ups, assignment.so_far
        if "duplicates" in requested.asked:
            so_far = unanswered(FollowUpRequest(asked=["duplicates"]), so_far, NO_DUPLICATES)
        request = FollowUpRequest(
            asked=[step for step in requested.asked if step != "duplicates"],
            unasked=[step for step in requested.unasked if could_find_something(step, findings)],
            pull_requests=requested.pull_requests,
        )
        if not request:
            return so_far
        asked = FollowUp(request=request, verdict=findings, so_far=so_far)
        return self._runner.follow_up(asked, job, _log_progress)

    def _watch(self, assignment: Assignment) -> None:
        checked = self._check(assignment)
        result = RunResult(checked=checked)
        self._save(assignment, result)
        for index, found in enumerate(checked.regressions):
            result.followed_regressions[index] = self._follow_up(assignment, found.job, found.findings)
            self._save(assignment, result)

    def _check(self, assignment: Assignment) -> CheckResult:
        check = Check(
            id=assignment.number, job=assignment.job, findings=assignment.findings, watch=assignment.watch
        )
        single_round = Round(key="", checks=[check], broken=[], beat_seconds=0)
        executor = self._sweepers[check.job.matrix.device].executor_for(single_round)
        return run_check(check, executor, _log_progress)

    def _has_gpu(self) -> bool:
        try:
            return bool(self._runner.gpus)
        except InfrastructureError as error:
            log.warning("The script is tried on the CPU: %s", error)
            return False

    def _save(self, assignment: Assignment, result: RunResult) -> None:
        """Save the result with credentials masked, as it becomes an artifact that others can download."""
        self._folder.save_result(assignment.number, result.masked())


def _log_progress(progress: Progress) -> None:
    if trial := progress.trial:
        print(storable(trial_line(trial).plain), file=sys.stderr)
    elif progress.is_building:
        print(progress.step, file=sys.stderr)


@contextmanager
def without_workflow_commands() -> Iterator[None]:
    """Make GitHub Actions ignore commands such as `::add-mask::` in the log, which quotes untrusted text."""
    token = secrets.token_hex()
    print(f"::stop-commands::{token}", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        print(f"::{token}::", file=sys.stderr, flush=True)
