"""All that follows once the failure has been seen: its releases, its place and its fixes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from workers import known
from workers.schema.reasons import Reason
from workers.schema.triage import Cell, Findings, History, Job, Workaround
from workers.search import blame, workarounds
from workers.search.bisect import Boundary
from workers.search.boundaries import VersionSearch
from workers.search.confirm import measure_rate
from workers.search.locate import CompilerLocation, locate
from workers.search.plan import Plan
from workers.search.reproduce import Baseline
from workers.search.trials import VariantTrials
from workers.verdict import failure_rate
from workers.verdict.failure import Failure
from workers.verdict.failure_rate import FailureRate
from workers.verdict.judge import Judge

FIXES = "layer and workarounds"


def examine(baseline: Baseline, plan: Plan, trials: VariantTrials, job: Job) -> Findings:
    failure, template = baseline.failure, trials.form.template
    if not trials.judge.of_setup:
        trials.judge = Judge.of(failure)
    trials.rate = replace(trials.rate, seeds=(baseline.seed,))
    cell = _with_widest_python(baseline.cell, blame.suspects(plan, failure, trials)[0], plan, trials)
    trials.failed_in_dynamo = cell if failure.error and failure.error.stage == "dynamo" else None
    findings = Findings(
        status="known-failure" if template else "reproduced",
        kind=failure.kind,
        baseline=cell,
        evidence=failure.evidence,
        known=template.diagnosis if template else None,
    )
    own = trials.rate = measure_rate(trials, cell, baseline.seed)
    if _fails_by_itself(failure, cell, trials):
        return Findings(
            status="inconclusive", why=Reason("fails-by-itself"), baseline=cell, evidence=failure.evidence
        )
    claims = _claims(cell, failure, plan, trials, job)
    if own.is_steady and (disagreeing := trials.disagreeing()):
        # It is intermittent after all, so the passes so far may have been luck.
        own = measure_rate(trials, cell, baseline.seed, in_doubt=True)
        unchanged = [(other_cell, seed) for other_cell, override, seed in disagreeing if not override]
        others = [measure_rate(trials, other_cell, seed) for other_cell, seed in unchanged]
        rarest = min([own, *others], key=lambda rate: rate.share)
        trials.rate = replace(rarest, seeds=own.seeds)
        claims = _claims(cell, failure, plan, trials, job)
    return findings.model_copy(
        update=claims | {"failure_rate": None if trials.rate.is_steady else (own.bad, own.runs)}
    )


def _fails_by_itself(failure: Failure, cell: Cell, trials: VariantTrials) -> bool:
    """Chance that no seed reaches can make a script fail compiled and pass in eager."""
    runs = [seen.plain or seen.eager for seen in trials.observed(cell)]
    errors = [(run.error.type, run.error.user_line) for run in runs if run and run.error]
    is_steady_error = len(errors) == len(runs)  # a typo further on, which hides nothing
    return bool(
        failure.error and (failure.error.type, failure.error.user_line) in errors and not is_steady_error
    )


def _is_affordable(rate: FailureRate, cell: Cell, trials: VariantTrials) -> bool:
    needed = rate.passes_needed
    return needed is not None and (
        rate.is_steady or needed * trials.start(cell).result().seconds <= failure_rate.SECONDS
    )


def _claims(cell: Cell, failure: Failure, plan: Plan, trials: VariantTrials, job: Job) -> dict[str, Any]:
    """Fields of the findings. None where the failure is so rare that no pass would be evidence."""
    if not _is_affordable(trials.rate, cell, trials):
        return {}
    suspects, bystanders = blame.suspects(plan, failure, trials)
    line_of = partial(version_search_for, plan, cell, failure, trials)
    diagnosed = trials.form.template or known.behind(failure, trials.form.script, job.known_failures)
    lines = [line_of(package) for package in suspects or [plan.package]]
    searched = _search(
        lines if suspects else [],
        {FIXES: partial(_find_workarounds, cell, failure, diagnosed, trials)},
        trials,
    )
    place, fixes = searched.pop(FIXES)
    if not any(boundary.good for boundary in searched.values()):
        more = list(filter(blame.makes_a_difference, map(line_of, bystanders)))
        lines += more
        searched |= _search(more, {}, trials)
    histories = blame.by_blame([_history(line, searched) for line in lines], plan)
    blame.fill_grid(histories, cell, trials)
    claims = {
        **dict(histories[0]),
        "others": histories[1:],
        "layer": place.layer,
        "place": place.part,
        "culprit": place.culprit,
        "workarounds": workarounds.ranked(histories, cell, fixes, job, trials.pool.executor),
    }
    # If a known failure's remedies were all in vain, its cause is not this one's.
    if diagnosed and any(fix.remedy for fix in fixes):
        claims["known"] = diagnosed.diagnosis
    return claims


def version_search_for(
    plan: Plan, cell: Cell, failure: Failure, trials: VariantTrials, package: str
) -> VersionSearch:
    libraries = [name for name in failure.error.libraries if name != "torch"] if failure.error else []
    return VersionSearch(plan.varying(package, cell), cell, trials, libraries[:1] == [package])


def _steps(line: VersionSearch) -> tuple[str, str]:
    return f"earlier releases of {line.plan.package}", f"later releases of {line.plan.package}"


def _search(
    lines: list[VersionSearch], beside: dict[str, Callable[[], Any]], trials: VariantTrials
) -> dict[str, Any]:
    steps: dict[str, Callable[[], Any]] = {}
    for line in lines:
        steps |= zip(_steps(line), (line.earlier, line.later), strict=True)
    return trials.pool.side_by_side(steps | beside)


def _history(line: VersionSearch, searched: dict[str, Boundary]) -> History:
    earlier, later = _steps(line)
    if earlier in searched:
        return line.history(searched[earlier], searched[later])
    return History(package=line.plan.package, releases=[line.origin], cells=[line.baseline])


def _find_workarounds(
    cell: Cell, failure: Failure, diagnosed: known.KnownFailure | None, trials: VariantTrials
) -> tuple[CompilerLocation, list[Workaround]]:
    remedies = workarounds.of_known_failure(diagnosed, cell, trials) if diagnosed else []
    if trials.judge.of_setup:
        return CompilerLocation(None), remedies
    place = locate(cell, trials)
    # No setting of torch's fixes a script's own backend, and a template's functions aren't the reporter's.
    if place.part == "custom backend" or trials.form.template:
        return place, remedies
    # A known failure's remedy may make the same change as an entry of the catalogue.
    code = " ".join(remedy.code for remedy in remedies).replace(" = ", "=")
    overrides = workarounds.in_place(cell, failure, place.layer, trials)
    return place, remedies + [workaround for workaround in overrides if str(workaround.override) not in code]


def _with_widest_python(cell: Cell, packages: list[str], plan: Plan, trials: VariantTrials) -> Cell:
    """One Python serves the whole search. The reporter's gives way to one that runs more of the matrix."""
    plans = [plan.varying(package, cell) for package in packages]
    python = max(
        plan.pythons_for(cell.packages[plan.package]),
        key=lambda python: sorted(p.reach(python) for p in plans),
    )
    wider = cell.model_copy(update={"python": python})
    return wider if trials.outcome(wider) == "bad" else cell
