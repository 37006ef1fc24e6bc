"""Looks for the reported failure, and says what it means when it isn't there."""

import re
from dataclasses import dataclass

from workers.failure import Failure, failures_in
from workers.investigation.judging import NEVER_CALLED, own_mistake
from workers.investigation.plan import Plan
from workers.investigation.trials import Trials
from workers.messages import Cell, Findings, Job
from workers.observation import Error, Observation


@dataclass(frozen=True)
class Baseline:
    cell: Cell
    failure: Failure


def reproduce(job: Job, plan: Plan, trials: Trials, *, lacks_gpu: bool) -> Baseline | Findings:
    cells = [plan.cell(version, plan.pythons_for(version)[0]) for version in plan.starts]
    # The newest release is tried whatever comes of the nearest, so it need not wait.
    for cell in cells:
        if cell is cells[0] or cell == plan.cell(plan.versions[-1], cells[0].python):
            trials.start(cell)
    for place, cell in enumerate(cells):
        # Once the likeliest have passed, the search may be long: keep the other cores busy.
        for coming in cells[place : place + trials.bench.width] if place > 1 else []:
            trials.start(coming)
        # On another device, only a failure that the report names is known to be the reporter's.
        if lacks_gpu and not job.failure:
            trials.observe(cell)
            break
        if found := _answer_from(cell, job, trials):
            return found
    if lacks_gpu:
        reason = "the report is about a GPU, and on this runner's CPU the script showed no reported failure"
        return Findings(status="needs-gpu", reason=reason, baseline=cells[0])
    return _without_failure(plan, trials, cells)


def _answer_from(cell: Cell, job: Job, trials: Trials) -> Baseline | Findings | None:
    observation = trials.observe(cell)
    failure = trials.judge.bug_in(observation)
    if "is_compiling" not in trials.script and (error := own_mistake(observation, job.failure, failure)):
        return Findings(
            status="not-a-compile-bug", kind="error", layer="user", baseline=cell, evidence=error.traceback
        )
    if failure:
        return Baseline(cell, failure)
    if error := _missing_package(observation):
        reason = "the script imports a package that the runner doesn't install"
        return Findings(status="inconclusive", reason=reason, baseline=cell, evidence=error.traceback)
    if trials.judge.outcome(observation)[1] == NEVER_CALLED:
        return Findings(status="needs-repro", reason=NEVER_CALLED, baseline=cell)
    return None


def _missing_package(observation: Observation) -> Error | None:
    """A module of torch's may be in another release, and Triton is on a GPU runner."""
    error = observation.eager.error if observation.eager else None
    missing = error and error.type == "ModuleNotFoundError" and error.call is None
    return (
        error
        if missing and error and re.fullmatch(r"No module named '(?!triton')\w+'", error.message)
        else None
    )


def _without_failure(plan: Plan, trials: Trials, cells: list[Cell]) -> Baseline | Findings:
    own = [cell for cell in cells if cell.packages[plan.package] in plan.reporters]
    for cell in own or cells[:1]:
        # A second pass, so that one lucky run of a flaky bug doesn't clear it.
        for repeat in range(2):
            observation = trials.observe(cell, repeat=repeat)
            if failure := trials.judge.bug_in(observation):
                return Baseline(cell, failure)
            outcome, reason = trials.judge.outcome(observation)
            if outcome == "good" and _prints_tell_more(observation, trials):
                outcome, reason = (
                    "other",
                    "each compiled call gives eager's results, yet the script prints otherwise",
                )
            if outcome == "other":
                return _in_doubt(cell, observation, reason, trials)
    if own:
        return Findings(status="not-reproduced", baseline=own[0])
    reason = "the script passes here, but in no environment that is known to be the reporter's"
    return Findings(status="inconclusive", reason=reason, baseline=cells[0])


def _prints_tell_more(observation: Observation, trials: Trials) -> bool:
    """A report may be about something that no call takes or returns. Rounding would explain the prints."""
    exact = observation.comparison is not None and observation.comparison.result == "identical"
    return exact and observation.prints_differ and trials.judge.looking_for in (None, "wrong-result")


def _in_doubt(cell: Cell, observation: Observation, reason: str, trials: Trials) -> Findings:
    runs = [run for run in (observation.eager, observation.compiled) if run]
    accounts = [failure.evidence for failure in failures_in(observation, trials.judge.looking_for)]
    if accounts:
        reason = "the script fails under torch.compile, but not in the way reported"
    accounts += [run.error.traceback for run in runs if run.error]
    accounts += (
        [observation.comparison.detail] if observation.comparison and observation.comparison.detail else []
    )
    if observation.prints_differ and observation.plain and observation.compiled:
        accounts.append(
            f"Uncompiled:\n{observation.plain.output[:1500]}\nCompiled:\n{observation.compiled.output[:1500]}"
        )
    if observation.problem:
        reason = (
            reason
            if re.fullmatch(r"the trial met its [a-z ]{1,20} limit", reason)
            else "the script could not be run"
        )
    return Findings(status="inconclusive", reason=reason, baseline=cell, evidence=next(iter(accounts), None))
