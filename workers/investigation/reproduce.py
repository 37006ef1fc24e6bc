"""Looks for the reported failure, and says what it means when it isn't there."""

import re
from dataclasses import dataclass

from workers.failure import Failure, failures_in, is_in_the_reported_place, is_the_reported
from workers.investigation.forms import Form
from workers.investigation.imports import missing_package
from workers.investigation.judging import NEVER_CALLED, NO_STAND_IN, REFUSED, Judge, own_mistake
from workers.investigation.plan import Plan
from workers.investigation.trials import Trials
from workers.messages import Cell, Findings, Job
from workers.observation import Error, Observation

# Shrinking a model can bring these about.
ABOUT_SIZES = re.compile(r"shape|size|dimension|channels|out of (range|bounds)|meta", re.IGNORECASE)


@dataclass(frozen=True)
class Baseline:
    cell: Cell
    failure: Failure


def judge_for(job: Job, form: Form) -> Judge:
    reported, template = job.failure, form.template

    def is_the_bug(failure: Failure) -> bool:
        if template:
            # Releases word a complaint about the set-up as they like, and the signature knows their ways.
            return template.signature.describes(failure) and (
                template.of_setup or is_the_reported(failure, reported)
            )
        if form.is_the_original:
            return is_the_reported(failure, reported)
        if reported is None:
            # Nothing says that it is the reporter's. Only a refusal to compile speaks for itself.
            return not form.lacks_gpu and failure.error is not None and failure.error.stage == "dynamo"
        return is_the_reported(failure, reported) and is_in_the_reported_place(failure, reported)

    return Judge(reported.kind if reported else None, is_the_bug, bool(template and template.of_setup))


def reproduce(job: Job, plan: Plan, trials: Trials) -> Baseline | Findings:
    form = trials.form
    cells = [plan.start(version) for version in plan.starts]
    # The newest release is tried whatever comes of the nearest, so it need not wait.
    for cell in cells:
        if cell is cells[0] or cell == plan.cell(plan.versions[-1], cells[0].python):
            trials.start(cell)
    for place, cell in enumerate(cells):
        # Once the likeliest have passed, the search may be long: keep the other cores busy.
        for coming in cells[place : place + trials.ledger.bench.width] if place > 1 else []:
            trials.start(coming)
        # On another device, only a failure that the report names is known to be the reporter's.
        if form.lacks_gpu and not job.failure:
            trials.observe(cell)
            break
        if found := _answer_from(cell, job, trials):
            return found
    return _without_failure(plan, trials, cells) if form.is_the_original else _unproved(cells[0], trials)


def _unproved(cell: Cell, trials: Trials) -> Findings:
    """A changed script that doesn't show the failure says nothing of the original."""
    observation = trials.observe(cell)
    outcome, reason = trials.judge.outcome(observation)
    if trials.form.lacks_gpu and reason not in (NO_STAND_IN, REFUSED):
        there = "passes, which proves nothing" if outcome == "good" else "doesn't fail as reported"
        reason = f"the report is from a GPU, and on this runner's CPU the script {there}"
        evidence = _evidence(observation, trials)
        return Findings(status="needs-gpu", reason=reason, baseline=cell, evidence=evidence)
    if outcome == "good" and trials.form.left_out:
        reason = "the script passes with an import left out, which proves nothing of the original"
    elif outcome == "good":
        reason = "the script passes with stand-ins for its models, which proves nothing of the real ones"
    return _in_doubt(cell, observation, reason, trials)


def _answer_from(cell: Cell, job: Job, trials: Trials) -> Baseline | Findings | None:
    observation = trials.observe(cell)
    failure = trials.judge.bug_in(observation)
    error = own_mistake(observation, job.failure, failure)
    if error and _may_be_blamed(error, job, trials.form):
        return Findings(
            status="not-a-compile-bug", kind="error", layer="user", baseline=cell, evidence=error.traceback
        )
    if failure:
        return Baseline(cell, failure)
    if (package := missing_package(observation.eager)) and package != "triton":  # a GPU runner has that
        reason = f"the script imports `{package}`, which the runner doesn't install"
        return _in_doubt(cell, observation, reason, trials)
    if trials.judge.outcome(observation)[1] != NEVER_CALLED:
        return None
    if observation.prints_differ and trials.judge.looking_for == "wrong-result":
        reason = "the script prints otherwise with torch.compile, but has no compiled call to compare"
        return _in_doubt(cell, observation, reason, trials)
    return Findings(status="needs-repro", reason=NEVER_CALLED, baseline=cell)


def _may_be_blamed(error: Error, job: Job, form: Form) -> bool:
    """Whether an error without torch.compile is the script's own, and not of our making."""
    if form.template or "is_compiling" in form.script:
        return False
    return not form.has_stand_ins or (job.failure is not None and not ABOUT_SIZES.search(error.message))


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
        return Findings(status="not-reproduced", baseline=own[0], passes_as_written=True)
    reason = "the script passes here, but in no environment that is known to be the reporter's"
    return Findings(status="inconclusive", reason=reason, baseline=cells[0], passes_as_written=True)


def _prints_tell_more(observation: Observation, trials: Trials) -> bool:
    """A report may be about something that no call takes or returns. Rounding would explain the prints."""
    exact = observation.comparison is not None and observation.comparison.result == "identical"
    return exact and observation.prints_differ and trials.judge.looking_for in (None, "wrong-result")


def _evidence(observation: Observation, trials: Trials) -> str | None:
    runs = [run for run in (observation.eager, observation.compiled) if run]
    accounts = [failure.evidence for failure in failures_in(observation, trials.judge.looking_for)]
    accounts += [run.error.traceback for run in runs if run.error]
    accounts += (
        [observation.comparison.detail] if observation.comparison and observation.comparison.detail else []
    )
    if observation.prints_differ and observation.plain and observation.compiled:
        accounts.append(
            f"Uncompiled:\n{observation.plain.output[:1500]}\nCompiled:\n{observation.compiled.output[:1500]}"
        )
    return next(iter(accounts), None)


def _in_doubt(cell: Cell, observation: Observation, reason: str, trials: Trials) -> Findings:
    if failures_in(observation, trials.judge.looking_for):
        reason = "the script fails under torch.compile, but not in the way reported"
    if observation.problem:
        reason = (
            reason
            if re.fullmatch(r"the trial met its [a-z ]{1,20} limit", reason)
            else "the script could not be run"
        )
    return Findings(
        status="inconclusive", reason=reason, baseline=cell, evidence=_evidence(observation, trials)
    )
