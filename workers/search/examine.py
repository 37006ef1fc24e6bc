"""Examines a reproduced failure: which releases have it, which layer it is in, and what cures it."""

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
from workers.verdict.design import NEW_DEFAULT, OLD_DEFAULT
from workers.verdict.failure import Failure
from workers.verdict.layers import CompilerLocation, locate, locate_in_later_releases
from workers.verdict.witness import FEWEST_REPEATS, FailureRate, Fix, Proposal, Reproduced, Verdict

FIXES = "layer and workarounds"


def examine(search: Reproduction, verdict: Verdict) -> Findings:
    """Search releases, layers and workarounds for a reproduced failure, and return the gate's findings."""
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
    """Tell whether the failure shows often enough to prove a pass within the time budget."""
    needed = rate.passes_needed
    return needed is not None and (
        rate.is_steady or needed * trials.start(cell).result().seconds <= witness.SECONDS
    )


def _propose(cell: Cell, failure: Failure, plan: Plan, trials: VariantTrials, job: Job) -> Proposal:
    """Search for the boundaries, the layer and the workarounds, and return them for the gate to check."""
    if not _is_affordable(trials.rate, cell, trials):
        return Proposal()
    suspects, bystanders = boundaries.suspects(plan, failure, trials)
    search_of = partial(version_search_for, plan, cell, failure, trials)
    diagnosed = trials.variant.template or known.behind(failure, trials.variant.script, job.known_failures)
    searches = [search_of(package) for package in suspects or [plan.package]]
    searched = _search(
        searches if suspects else [],
        {FIXES: partial(_find_place_and_fixes, searches[0], failure, diagnosed)},
        trials,
    )
    location, fixes = searched.pop(FIXES)
    if not any(boundary.good for boundary in searched.values()):
        more = list(filter(boundaries.makes_a_difference, map(search_of, bystanders)))
        searches += more
        searched |= _search(more, {}, trials)
    histories = boundaries.by_blame([_history(search, searched) for search in searches], plan)
    boundaries.fill_grid(histories, cell, trials)
    blamed, is_cured_by_strict = histories[0], any(fix.tried_as == OLD_DEFAULT for fix in fixes)
    if is_cured_by_strict and blamed.last_good and "strict" not in trials.variant.script:
        trials.observe(blamed.cell_of(blamed.last_good), NEW_DEFAULT)
    locate_in_later_releases(location, cell, histories, partial(_Experimenter, trials))
    # If none of a known failure's remedies works, this failure has another cause.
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


def _steps(search: VersionSearch) -> tuple[str, str]:
    return f"earlier releases of {search.plan.package}", f"later releases of {search.plan.package}"


def _search(
    searches: list[VersionSearch], beside: dict[str, Callable[[], Any]], trials: VariantTrials
) -> dict[str, Any]:
    """Search earlier and later releases of each package, side by side with the steps in `beside`."""
    steps: dict[str, Callable[[], Any]] = {}
    for search in searches:
        steps |= zip(_steps(search), (search.earlier, search.later), strict=True)
    return trials.pool.side_by_side(steps | beside)


def _history(search: VersionSearch, searched: dict[str, Boundary]) -> History:
    earlier, later = _steps(search)
    if earlier in searched:
        return search.history(searched[earlier], searched[later])
    return History(package=search.plan.package, releases=[search.origin], cells=[search.baseline])


def _find_place_and_fixes(
    search: VersionSearch, failure: Failure, diagnosed: known.KnownFailure | None
) -> tuple[CompilerLocation, list[Fix]]:
    """Return the part of the compiler that has the bug, and the workarounds for the baseline's release."""
    cell, trials = search.baseline, search.trials
    if trials.variant.test and (
        fails_uncompiled(trials, cell) or not own_result.takes_overrides(trials.observe(cell))
    ):
        return CompilerLocation(None), []
    remedies = workarounds.of_known_failure(diagnosed, cell, trials) if diagnosed else []
    if trials.judge.of_setup:
        return CompilerLocation(None), remedies
    place = locate(_Experimenter(trials, cell), on_gpu=cell.device == "cuda")
    # No setting of torch's fixes a script's own backend, and a template's functions aren't the reporter's.
    if place.part == "custom backend" or trials.variant.template:
        return place, remedies
    # A known failure's remedy may make the same change as an entry of the catalogue.
    code = " ".join(remedy.workaround.code for remedy in remedies).replace(" = ", "=")
    on_newest = trials.judge.bug_in(trials.observe(search.cell(search.newest)))
    overrides = workarounds.in_place(cell, failure, place.layer, trials, on_newest)
    return place, remedies + [
        fix for fix in overrides if str(fix.tried_as) not in code and not _repeats(fix, remedies)
    ]


def fails_uncompiled(trials: VariantTrials, cell: Cell) -> bool:
    """Tell whether a project's test fails in the same way, twice, with torch.compile switched off."""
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
