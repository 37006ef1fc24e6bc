"""The steps of an investigation, in order."""

from collections.abc import Callable, Sequence
from functools import partial

from workers.failure import is_the_reported, same_bug
from workers.investigation import workarounds
from workers.investigation.bench import Bench
from workers.investigation.devices import move_to_cpu, wants_gpu
from workers.investigation.judging import Judge
from workers.investigation.layers import locate
from workers.investigation.plan import Plan, make_plan
from workers.investigation.reproduce import Baseline, reproduce
from workers.investigation.search import find_edge
from workers.investigation.trials import Trials
from workers.messages import Cell, Findings, Job, Outcome, Progress, Trial

STEPS = ["earlier releases", "later releases", "confirmation", "layer", "workarounds"]
FLAKY_REPEATS = 6


def investigate(
    job: Job, bench: Bench, on_progress: Callable[[Progress], None], known: Sequence[Trial] = ()
) -> Findings:
    plan = make_plan(job, bench)
    lacks_gpu = plan.device == "cpu" and wants_gpu(job.snippet)
    script, changes = move_to_cpu(job.snippet) if lacks_gpu else (job.snippet, [])
    judge = Judge(job.failure.kind if job.failure else None, partial(is_the_reported, reported=job.failure))
    trials = Trials(bench, script, job.variables, judge, on_progress, known)
    trials.remaining = STEPS
    found = reproduce(job, plan, trials, lacks_gpu=lacks_gpu)
    if isinstance(found, Baseline):
        trials.judge = Judge(found.failure.kind, partial(same_bug, found.failure))
        found = _examine(found, plan, trials)
    common = {"package": plan.package, "releases": plan.versions, "script": script, "changes": changes}
    return found.model_copy(update={**common, "trials": trials.judged()})


def _examine(baseline: Baseline, plan: Plan, trials: Trials) -> Findings:
    cell, kind = _with_widest_python(baseline.cell, plan, trials), baseline.failure.kind
    start, versions = cell.packages[plan.package], plan.versions
    findings = Findings(status="reproduced", kind=kind, baseline=cell, evidence=baseline.failure.evidence)

    def test(version: str, repeat: int = 0) -> Outcome:
        return trials.outcome(plan.cell(version, cell.python), repeat=repeat)

    trials.remaining = STEPS[1:]
    before = find_edge(start, versions[: versions.index(start)][::-1], test)
    trials.remaining = STEPS[2:]
    after = find_edge(start, versions[versions.index(start) + 1 :], test)
    test(versions[-1])

    trials.remaining = STEPS[3:]
    sides = [side for edge in (before, after) if edge.good for side in (edge.bad, edge.good)]
    for version in dict.fromkeys([start, *sides]):
        if test(version) != test(version, repeat=1):
            # Where repeats disagree, no single pass is evidence: not of a boundary, a layer or a cure.
            outcomes = [test(start, repeat) for repeat in range(FLAKY_REPEATS)]
            return findings.model_copy(update={"failure_rate": (outcomes.count("bad"), len(outcomes))})

    trials.remaining = STEPS[4:]
    layer = locate(cell, trials)
    trials.remaining = []
    moves = [("upgrade", after.good), ("downgrade", before.good)]
    cures = [workarounds.other_release(plan.package, verb, version) for verb, version in moves if version]
    cures += workarounds.in_place(cell, plan.package, kind, layer, trials)
    cures.sort(key=lambda cure: (cure.disables_compile, cure.title.startswith("downgrade")))
    return findings.model_copy(
        update={
            "last_good": before.good,
            "first_bad": before.bad if before.sharp else None,
            "fixed_in": after.good if after.sharp else None,
            "next_good": after.good,
            "fails_again": bool(after.good) and test(versions[-1]) == "bad",
            "layer": layer,
            "workarounds": cures,
        }
    )


def _with_widest_python(cell: Cell, plan: Plan, trials: Trials) -> Cell:
    """One Python serves the whole search. The reporter's gives way to one that runs more of the matrix."""
    version = cell.packages[plan.package]
    wider = plan.cell(version, max(plan.pythons_for(version), key=plan.reach))
    return wider if trials.outcome(wider) == "bad" else cell
