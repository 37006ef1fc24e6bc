"""The steps of an investigation."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from typing import Any

from workers.failure import Failure, is_the_reported, same_bug
from workers.investigation import workarounds
from workers.investigation.bench import Bench
from workers.investigation.boundaries import Boundary, Line
from workers.investigation.devices import is_a_gpus, move_to_cpu, wants_gpu
from workers.investigation.judging import Judge
from workers.investigation.locate import OWN_BACKEND, Place, locate
from workers.investigation.plan import Plan, make_plan
from workers.investigation.reproduce import Baseline, reproduce
from workers.investigation.trials import Trials
from workers.messages import Cell, Findings, Job, Progress, Trial, Workaround

STEPS = ["earlier releases", "later releases", "layer and workarounds"]
FLAKY_RUNS = 6


def investigate(
    job: Job, bench: Bench, on_progress: Callable[[Progress], None], known: Sequence[Trial] = ()
) -> Findings:
    plan = make_plan(job, bench)
    lacks_gpu = plan.device == "cpu" and (wants_gpu(job.snippet) or is_a_gpus(job.failure))
    script, changes = move_to_cpu(job.snippet) if lacks_gpu else (job.snippet, [])
    judge = Judge(job.failure.kind if job.failure else None, partial(is_the_reported, reported=job.failure))
    with Trials(bench, script, job.variables, judge, on_progress, known) as trials:
        trials.remaining = STEPS
        found = reproduce(job, plan, trials, lacks_gpu=lacks_gpu)
        if isinstance(found, Baseline):
            trials.judge = Judge(found.failure.kind, partial(same_bug, found.failure))
            found = _examine(_with_widest_python(found.cell, plan, trials), found.failure, plan, trials)
    common = {"package": plan.package, "releases": plan.versions, "script": script, "changes": changes}
    return found.model_copy(update={**common, "trials": trials.judged()})


def _examine(cell: Cell, failure: Failure, plan: Plan, trials: Trials) -> Findings:
    trials.failed_in_dynamo = cell if failure.error and failure.error.stage == "dynamo" else None
    line = Line(plan, cell.python, trials, confirmations=3 if failure.may_be_chance else 1)
    start, versions = cell.packages[plan.package], plan.versions
    earlier, later = versions[: versions.index(start)][::-1], versions[versions.index(start) + 1 :]
    line.start(versions[-1])
    before, after, (place, cures) = _side_by_side(
        trials,
        lambda: line.boundary(start, earlier),
        lambda: line.boundary(start, later),
        lambda: _place_and_cures(cell, failure, plan, trials),
    )
    findings = Findings(status="reproduced", kind=failure.kind, baseline=cell, evidence=failure.evidence)
    # A bad side that has been repeated already shows that the bug is steady.
    if not (before.steady and after.steady and (before.edge.good or after.edge.good or line.repeats(start))):
        # Where repeats disagree, no single pass is evidence: not of a boundary, a layer or a cure.
        outcomes = [line.test(start, repeat) for repeat in range(FLAKY_RUNS)]
        return findings.model_copy(update={"failure_rate": (outcomes.count("bad"), FLAKY_RUNS)})
    return findings.model_copy(
        update={
            "last_good": before.edge.good,
            "first_bad": before.edge.bad if before.edge.sharp else None,
            "fixed_in": after.edge.good if after.edge.sharp else None,
            "next_good": after.edge.good,
            "nightlies": _nights(before, "first_bad", "last_good") | _nights(after, "last_bad", "fixed_in"),
            "fails_again": line.test(versions[-1]) == "bad" and bool(after.edge.good),
            "layer": place.layer,
            "place": place.part,
            "culprit": place.culprit,
            "workarounds": workarounds.ranked(plan.package, after.edge.good, before.edge.good, cures),
        }
    )


def _side_by_side(trials: Trials, *steps: Callable[[], Any]) -> list[Any]:
    with ThreadPoolExecutor(len(steps)) as threads:
        names = {threads.submit(step): name for step, name in zip(steps, STEPS, strict=True)}
        try:
            for done in as_completed(names):
                done.result()
                trials.remaining = [name for name in trials.remaining if name != names[done]]
        except BaseException:
            trials.abandon()  # or the other steps would go on to their ends
            raise
    return [future.result() for future in names]


def _place_and_cures(
    cell: Cell, failure: Failure, plan: Plan, trials: Trials
) -> tuple[Place, list[Workaround]]:
    place = locate(cell, trials)
    if place.part == OWN_BACKEND:  # no setting of torch's mends that
        return place, []
    return place, workarounds.in_place(cell, cell.packages[plan.package], failure, place.layer, trials)


def _nights(boundary: Boundary, bad: str, good: str) -> dict[str, str | None]:
    return {bad: boundary.nights.bad, good: boundary.nights.good} if boundary.nights else {}


def _with_widest_python(cell: Cell, plan: Plan, trials: Trials) -> Cell:
    """One Python serves the whole search. The reporter's gives way to one that runs more of the matrix."""
    version = cell.packages[plan.package]
    wider = plan.cell(version, max(plan.pythons_for(version), key=plan.reach))
    return wider if trials.outcome(wider) == "bad" else cell
