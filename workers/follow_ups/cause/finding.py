"""Finds the cause between a good and a bad release: tries patches in warm forks, then confirms one afresh."""

import gc
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

from repro_templates.harness.request import OWN_CODE
from workers.follow_ups.cause.changes import Changes, Patch, ReadFile, find_renames
from workers.follow_ups.cause.definitions import SourceFile
from workers.follow_ups.cause.pieces import has_pieces
from workers.follow_ups.cause.ranking import Coverage, LinesRun, Ranking, TracedStack
from workers.follow_ups.cause.search import PatchResult, PatchSearch
from workers.follow_ups.overlays import run_unrecorded, with_sources
from workers.schema.follow_up import MOST_RULED_OUT, Cause, CauseSearch, DefinitionName, EmptyStepError
from workers.schema.triage import Cell, Override
from workers.search.executor import TrialResult
from workers.search.resume import Crossing, ResumedInvestigation, failure_in, torch_frames_in
from workers.verdict import gate
from workers.verdict.failure import Failure
from workers.verdict.layers import FASTEST_BACKENDS
from workers.verdict.own_result import UNCOMPILED
from workers.verdict.patches import CONTROLS, Patched, PatchEvidence, compiles_as_much
from workers.verdict.witness import FRESH_SEED

TRIVIAL = """\
import torch
torch.compile(lambda x: (x * 2).sum(0), backend="{backend}")(torch.ones(4, 4, device="{device}"))
"""
# A patched release may loop for ever, so it gets this multiple of the good release's time.
TIMEOUT_FACTOR, LEAST_SECONDS = 4, 15


class CauseFinder:
    def __init__(self, crossing: Crossing, repro: ResumedInvestigation, seconds: float) -> None:
        self.crossing, self.repro, self.trials = crossing, repro, repro.trials
        self.executor = repro.trials.pool.executor
        self.deadline = time.monotonic() + seconds
        self.good, self.bad = (cell.packages[crossing.package] for cell in (crossing.good, crossing.bad))
        self.plain = self.changes = Changes(self._reader(self.bad), self._reader(self.good))
        self.override = self._cheapest_backend()
        self.checksums: set[int | None] = set()  # of the script's eager results on the two releases

    def find(self) -> tuple[Cause | None, CauseSearch]:
        """Return the confirmed cause, if any, and a summary of the search. May raise EmptyStepError."""
        ranking = self._ranking()
        with _gc_paused():
            undo_renames = find_renames(self.plain, {*ranking.bad.script, *ranking.good.script})
        found, trials = None, 0
        # What looks like a rename may be the cause, so the good release's unchanged code is tried too.
        attempts = (
            [self.plain.with_renames_undone(undo_renames), self.plain] if undo_renames else [self.plain]
        )
        for changes in attempts:
            self.changes = changes
            with _gc_paused():
                search = PatchSearch(
                    replace(ranking, changes=self.changes), self._test, self.executor.width, self.deadline
                )
            found = next(filter(None, map(self._confirmed, search.fixes())), None)
            trials += len(search.results)
            if found or not search.is_exhausted:
                break
        ruled_out = [] if found else search.ruled_out()
        return found, CauseSearch(
            package=self.crossing.package,
            change=self.crossing.change,
            good=self.good,
            bad=self.bad,
            candidates=len(search.candidates),
            trials=trials,
            ruled_out=ruled_out[:MOST_RULED_OUT],
            ruled_out_count=len(ruled_out),
            is_complete=bool(found) or search.is_exhausted,
        )

    def _reader(self, version: str) -> ReadFile:
        return cache(
            lambda file: SourceFile(self.executor.source_of(self.crossing.package, version, file) or "")
        )

    def _cheapest_backend(self) -> Override | None:
        """Return an override for a faster backend, if the two releases behave the same with it."""
        backend = FASTEST_BACKENDS.get(self.repro.findings.layer)
        run = self.trials.observe(self.crossing.bad).compiled
        if not backend or (run and run.backends == [backend]):
            return None
        override = Override(arguments={"backend": backend})
        cells = self.crossing.bad, self.crossing.good
        for cell in cells:
            self.trials.start(cell, override)
        outcomes = [self.trials.outcome(cell, override) for cell in cells]
        return override if outcomes == ["bad", "good"] else None

    def _ranking(self) -> Ranking:
        """Record the lines that the script and a trivial script run on both releases, to rank the changes."""
        package, cells = self.crossing.package, (self.crossing.bad, self.crossing.good)
        trivial = TRIVIAL.format(backend=self._backend, device=self.crossing.bad.device)
        with ThreadPoolExecutor(self.executor.width) as threads:
            runs = [
                threads.submit(self._run, cell, covers=package, **changes)
                for changes in ({}, {"script": trivial, "models": None, "ranks": 0, "test": None})
                for cell in cells
            ]
            with_a_cure = threads.submit(self._lines_with_a_cure)
        bad, good, trivial_bad, trivial_good = (run.result().observation.coverage for run in runs)
        if not (good and self.changes.base(f"{package}/__init__.py").text):
            raise EmptyStepError(f"what the script runs of {package} {self.good} could not be recorded")
        self.seconds = max(LEAST_SECONDS, TIMEOUT_FACTOR * runs[1].result().seconds)
        self.checksums = {eager.checksum for run in runs[:2] if (eager := run.result().observation.eager)}
        findings = self.repro.findings
        return Ranking(
            self.changes,
            LinesRun(bad, trivial_bad),
            LinesRun(good, trivial_good),
            torch_frames_in(self.crossing.bad, findings),
            findings.layer,
            _traced_stack(failure_in(self.crossing.bad, findings), package),
            with_a_cure.result(),
        )

    def _lines_with_a_cure(self) -> Coverage | None:
        """Return the lines that the bad release runs with a setting that avoids its bug in Inductor."""
        bad, workarounds = self.crossing.bad, self.repro.findings.workarounds
        cures = [
            each.override
            for each in workarounds
            if each.verified and each.override and each.override.settings
        ]
        for cure in cures[:1] if self.repro.findings.layer == "inductor" else ():
            if self.trials.outcome(bad, cure) == "good":
                return run_unrecorded(
                    self.trials, bad, cure, fresh=False, covers=self.crossing.package
                ).observation.coverage
        return None

    def _run(self, cell: Cell, **changes: Any) -> TrialResult:
        return run_unrecorded(self.trials, cell, self.override, fresh=False, **changes)

    def _test(self, patch: Patch) -> PatchResult:
        names = ", ".join(definition.name for definition in _definitions(patch)[:3])
        self.trials.pool.tell(f"Trying {self.crossing.package} {self.bad} with {names} of {self.good}")
        seen = self._run(self.crossing.bad, **self._applying(patch), seconds=self.seconds).observation
        outcome = self.trials.judge.outcome(seen)[0]
        if outcome == "good" and not compiles_as_much(seen, self.trials.observe(self.crossing.good)):
            return PatchResult("other")  # the patch only makes Dynamo fall back to eager
        # A partial change is code that no release has, so it may pass by skipping part of the computation.
        if has_pieces(patch) and seen.eager and seen.eager.checksum not in self.checksums:
            return PatchResult("other")
        runs = [run for run in (seen.compiled, seen.eager) if run]
        errors = [error for run in runs for error in [*run.call_errors, *run.swallowed, run.error] if error]
        return PatchResult(outcome, errors[0] if errors else None)

    def _applying(self, patch: Patch) -> dict[str, Any]:
        """Return the fields of an experiment that apply the patch: in a warm fork, if that is possible."""
        if any(map(self.changes.acts_at_import, patch)):
            return {"sources": self.changes.sources(patch)}
        return {"swaps": self.changes.swaps(patch)}

    def _confirmed(self, patch: Patch) -> Cause | None:
        """Run the patched files in new processes, and return the cause if the gate accepts the patch."""
        sources, bad = self.changes.sources(patch), self.crossing.bad
        patched = with_sources(self.trials, sources)
        seeds = list(dict.fromkeys([patched.rate.seeds[0], FRESH_SEED, FRESH_SEED + 1]))[:2]
        seen = patched.observe_all(bad, None, seeds)
        controls = CONTROLS.format(backend=self._backend, device=bad.device)
        uncompiled = {"override": UNCOMPILED} if self.repro.job.test else {}

        def without_and_with(**changes: Any) -> Patched:
            return Patched(
                *(self._run(bad, **each, **changes).observation for each in ({}, self._applying(patch)))
            )

        evidence = PatchEvidence(
            outcomes=[patched.judge.outcome(observation)[0] for observation in seen],
            script=Patched(self.trials.observe(bad), seen[0]),
            on_the_good=self.trials.observe(self.crossing.good),
            lines=without_and_with(covers=OWN_CODE, **uncompiled),
            controls=without_and_with(script=controls, models=None, ranks=0, test=None),
        )
        proposed = Cause(
            package=self.crossing.package,
            good=self.good,
            bad=self.bad,
            verified=False,
            definitions=_definitions(patch),
            patch=self.changes.diff(patch),
        )
        cause = gate.cause_of(proposed, evidence)
        return cause and cause.model_copy(update={"both_ways": self._breaks_the_good_release(patch)})

    @property
    def _backend(self) -> str:
        return FASTEST_BACKENDS.get(self.repro.findings.layer, "inductor")

    def _breaks_the_good_release(self, patch: Patch) -> bool:
        other_way = Changes(self.plain.donor, self.plain.base)
        sources = other_way.sources(other_way.with_dependencies(self.changes.inverted(patch, other_way)))
        broken = with_sources(self.trials, sources)
        return bool(sources) and broken.outcome(self.crossing.good) == "bad"


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Pause garbage collection, which greatly slows down parsing and keeping hundreds of files."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _traced_stack(failure: Failure | None, package: str) -> TracedStack:
    """Return the stack that Dynamo was tracing or guarding, if its innermost line is in this package."""
    if not (failure and failure.place and failure.place.package == package):
        return TracedStack()
    callers = failure.error.library_callers if failure.error else []
    return TracedStack(failure.place, callers[::-1])


def _definitions(patch: Patch) -> list[DefinitionName]:
    """Return the names of a patch's definitions: first the changed ones, then the added helpers."""
    hunks = [hunk for hunk in patch if not hunk.is_an_import]
    hunks.sort(key=lambda hunk: (hunk.is_an_addition, hunk))
    return list(dict.fromkeys(DefinitionName(file=hunk.file, name=hunk.key[0]) for hunk in hunks))
