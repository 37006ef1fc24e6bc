"""All that follows once the failure has been seen: its releases, its place and its fixes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from workers import known
from workers.schema.observation import Run
from workers.schema.triage import Cell, Findings, History, Job, Outcome, Override
from workers.search import boundaries, workarounds
from workers.search.boundaries import VersionSearch
from workers.search.confirm import measure_rate, prove, settled
from workers.search.plan import Plan
from workers.search.reproduce import Reproduction
from workers.search.trials import VariantTrials
from workers.verdict import gate, own_result, witness
from workers.verdict.bisect import Boundary
from workers.verdict.failure import Failure
from workers.verdict.layers import CompilerLocation, locate, locate_in_later_releases
from workers.verdict.witness import FEWEST_REPEATS, FailureRate, Fix, Proposal, Reproduced, Verdict

FIXES = "layer and workarounds"


def examine(search: Reproduction, verdict: Verdict) -> Findings:
    """Search on from a reproduced failure, and return what the gate makes of it all."""
    job, plan, trials = search.job, search.plan, search.trials
    if not isinstance(verdict, Reproduced):
        return gate.findings_of(verdict, trials.evidence(search.scope.cells))
    cell, failure, seed = verdict.candidate.baseline, verdict.candidate.failure, verdict.candidate.seed
    proposal = _propose(cell, failure, plan, trials, job)
    if trials.rate.is_steady and (disagreeing := trials.disagreeing()):
        # It is intermittent after all, so the passes so far may have been luck.
        own = measure_rate(trials, cell, seed, in_doubt=True)
        others = [measure_rate(trials, other, seed) for other, override, seed in disagreeing if not override]
        trials.rate = replace(min([own, *others], key=lambda rate: rate.share), seeds=own.seeds)
        prove(trials, cell, failure)
        verdict = search.verdict()
        proposal = _propose(cell, failure, plan, trials, job)
    tied_to = workarounds.tied_releases(job, cell, trials.pool.executor)
    return gate.findings_of(verdict, trials.evidence(), proposal, tied_to)


def _is_affordable(rate: FailureRate, cell: Cell, trials: VariantTrials) -> bool:
    needed = rate.passes_needed
    return needed is not None and (
        rate.is_steady or needed * trials.start(cell).result().seconds <= witness.SECONDS
    )


def _propose(cell: Cell, failure: Failure, plan: Plan, trials: VariantTrials, job: Job) -> Proposal:
    """Propose nothing where the failure is so rare that no pass would be evidence."""
    if not _is_affordable(trials.rate, cell, trials):
        return Proposal()
    suspects, bystanders = boundaries.suspects(plan, failure, trials)
    line_of = partial(version_search_for, plan, cell, failure, trials)
    diagnosed = trials.form.template or known.behind(failure, trials.form.script, job.known_failures)
    lines = [line_of(package) for package in suspects or [plan.package]]
    searched = _search(
        lines if suspects else [],
        {FIXES: partial(_find_place_and_fixes, cell, failure, diagnosed, trials)},
        trials,
    )
    location, fixes = searched.pop(FIXES)
    if not any(boundary.good for boundary in searched.values()):
        more = list(filter(boundaries.makes_a_difference, map(line_of, bystanders)))
        lines += more
        searched |= _search(more, {}, trials)
    histories = boundaries.by_blame([_history(line, searched) for line in lines], plan)
    boundaries.fill_grid(histories, cell, trials)
    locate_in_later_releases(location, cell, histories, partial(_Experimenter, trials))
    # If a known failure's remedies were all in vain, its cause is not this one's.
    diagnosis = diagnosed.diagnosis if diagnosed and _has_a_remedy_of(diagnosed, fixes) else None
    return Proposal(histories, fixes, diagnosis, is_located=not trials.judge.of_setup)


def _has_a_remedy_of(diagnosed: known.KnownFailure, fixes: list[Fix]) -> bool:
    titles = {remedy.title for remedy in diagnosed.remedies}
    return any(fix.workaround.remedy and fix.workaround.remedy.title in titles for fix in fixes)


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


def _find_place_and_fixes(
    cell: Cell, failure: Failure, diagnosed: known.KnownFailure | None, trials: VariantTrials
) -> tuple[CompilerLocation, list[Fix]]:
    if trials.form.test and (
        fails_uncompiled(trials, cell) or not own_result.takes_overrides(trials.observe(cell))
    ):
        return CompilerLocation(None), []
    remedies = workarounds.of_known_failure(diagnosed, cell, trials) if diagnosed else []
    if trials.judge.of_setup:
        return CompilerLocation(None), remedies
    place = locate(_Experimenter(trials, cell), on_gpu=cell.device == "cuda")
    # No setting of torch's fixes a script's own backend, and a template's functions aren't the reporter's.
    if place.part == "custom backend" or trials.form.template:
        return place, remedies
    # A known failure's remedy may make the same change as an entry of the catalogue.
    code = " ".join(remedy.workaround.code for remedy in remedies).replace(" = ", "=")
    overrides = workarounds.in_place(cell, failure, place.layer, trials)
    return place, remedies + [
        fix for fix in overrides if str(fix.tried_as) not in code and not _repeats(fix, remedies)
    ]


def fails_uncompiled(trials: VariantTrials, cell: Cell) -> bool:
    """Run a project's test with torch.compile switched off, twice if it then fails in the same way."""
    return all(
        own_result.fails_uncompiled(trials.observe(cell), trials.observe(cell, own_result.UNCOMPILED, seed))
        for seed in trials.rate.seeds_to_try(FEWEST_REPEATS)
    )


def _repeats(fix: Fix, remedies: list[Fix]) -> bool:
    names = {each.workaround.remedy.name for each in remedies if each.workaround.remedy and each.tried_as}
    return fix.workaround.remedy is not None and fix.workaround.remedy.name in names


@dataclass(frozen=True)
class _Experimenter:
    """Runs the trials that `locate` asks for."""

    trials: VariantTrials
    cell: Cell

    def settled(self, override: Override | None) -> Outcome:
        return settled(self.trials, self.cell, override)

    def first_outcome(self, override: Override) -> Outcome:
        return self.trials.outcome(self.cell, override)

    def compiled_run(self, override: Override | None) -> Run | None:
        return self.trials.observe(self.cell, override).compiled
