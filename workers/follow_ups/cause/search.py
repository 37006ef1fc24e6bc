"""Searches for the smallest patch that makes the script pass on the bad release.

Whole definitions are tried first, the likeliest first. If one makes the script fail in a new way, it is split
into its hunks, and also combined with the definitions that the new error points at. If Dynamo fails at a
statement that a library has added, that statement alone is removed, and so on with the next. A patch
that passes is then reduced to the statements that it needs.
"""

import heapq
import itertools
import math
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from workers.follow_ups.cause.changes import Patch
from workers.follow_ups.cause.pieces import has_pieces, is_valid, split_by_statement
from workers.follow_ups.cause.ranking import Candidate, Ranking
from workers.schema.follow_up import DefinitionName
from workers.schema.observation import Error
from workers.schema.triage import Outcome

MOST_DEFINITIONS = 10
# A patch that is split from a candidate, or grown from it, is queued with its score lowered by this much.
SPLIT_COST, GROWTH_COST = 0.7, 1.2
INNERMOST_FRAMES = 3
MOST_PER_NAME = 3
# A fix that is found late is still reduced, with this many trials after the deadline.
LATE_TRIALS = 16


@dataclass(frozen=True)
class PatchResult:
    outcome: Outcome
    error: Error | None = None  # the first error of a script that still fails


@dataclass(order=True)
class _Step:
    rank: tuple[float, int]
    patch: Patch = field(compare=False)
    is_whole: bool = field(compare=False)  # the patch has all hunks of one candidate
    previous: Error | None = field(compare=False)  # the error that made the search grow the patch


class PatchSearch:
    def __init__(
        self, ranking: Ranking, test: Callable[[Patch], PatchResult], width: int, deadline: float
    ) -> None:
        self.ranking, self.changes = ranking, ranking.changes
        self.candidates: list[Candidate] = ranking.candidates()
        self.results: dict[Patch, PatchResult] = {}
        self.deadline = deadline
        self.is_exhausted = False
        self._test, self._width = test, width
        self._queue: list[_Step] = []
        self._queued: set[Patch] = set()
        self._order = itertools.count()
        self._late_trials = 0

    def fixes(self) -> Iterator[Patch]:
        """Yield patches that make the script pass, each reduced and with the helpers that it needs."""
        for candidate in self.candidates:
            self._add(self.changes.hunks(candidate.file, candidate.key), candidate.score, is_whole=True)
            for patch in self.ranking.removals_at(self.ranking.traced.place, candidate):
                self._add(patch, candidate.score - SPLIT_COST / 4)
        with ThreadPoolExecutor(self._width) as threads:
            for patch in itertools.chain(self._passing(threads), self._passing_together()):
                hunks = self._smallest(patch, threads)
                # The final check may refuse the single statements and still accept the whole hunks.
                for fix in dict.fromkeys([self._fewest_statements(hunks, threads), hunks]):
                    yield self.changes.with_dependencies(fix)
        self.is_exhausted = time.monotonic() < self.deadline

    def ruled_out(self) -> list[DefinitionName]:
        """Return the candidates that were tried and left the script failing as before."""
        return [
            DefinitionName(file=candidate.file, name=candidate.key[0])
            for candidate in self.candidates
            if (result := self.results.get(self.changes.hunks(candidate.file, candidate.key)))
            if result.outcome == "bad"
        ]

    def _passing(self, threads: ThreadPoolExecutor) -> Iterator[Patch]:
        running: dict[Future[PatchResult], _Step] = {}
        while (running or self._queue) and time.monotonic() < self.deadline:
            while self._queue and len(running) < self._width:
                step = heapq.heappop(self._queue)
                running[threads.submit(self._result_of, step.patch)] = step
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                step, result = running.pop(future), future.result()
                if result.outcome == "good":
                    yield step.patch
                elif has_pieces(step.patch):
                    self._queue_further_removals(step, result.error)
                elif result.outcome == "other":
                    self._queue_variations(step, result.error)

    def _passing_together(self) -> Iterator[Patch]:
        """Try the patches that changed nothing all at once, then file by file. Yield the sets that pass."""
        harmless = [patch for patch, result in self.results.items() if result.outcome == "bad"]
        harmless = [patch for patch in harmless if not has_pieces(patch)]  # a piece overlaps its whole hunk
        hunks = frozenset().union(*harmless)
        files = dict.fromkeys(hunk.file for patch in harmless for hunk in patch)
        for patch in [hunks, *(frozenset(hunk for hunk in hunks if hunk.file == file) for file in files)]:
            if patch and time.monotonic() < self.deadline and self._result_of(patch).outcome == "good":
                yield patch

    def _queue_variations(self, step: _Step, error: Error | None) -> None:
        """Queue smaller and larger versions of a patch that made the script fail in a new way."""
        score = -step.rank[0]
        if step.is_whole and len(step.patch) > 1:
            self._add(self.ranking.that_ran(step.patch), score - SPLIT_COST / 2)
            own = frozenset(hunk for hunk in step.patch if self.ranking.has_run(hunk, beyond_trivial=True))
            self._add(own, score - SPLIT_COST / 2)
            # A hunk whose new lines the good release never ran can't be why that release passes.
            for hunk in sorted(filter(self.ranking.is_on_the_good_path, step.patch)):
                cost = SPLIT_COST if hunk in own else 4 * SPLIT_COST
                self._add(frozenset([hunk]), score - cost)
        # Stop growing a patch if the last addition didn't change the error.
        if error and not (step.previous and step.previous.message == error.message):
            for place, more in enumerate(self._suggested_by(error, step.patch)):
                self._add(step.patch | more, score - GROWTH_COST * (1 + place / 2), previous=error)

    def _queue_further_removals(self, step: _Step, error: Error | None) -> None:
        """Follow Dynamo to the next new statement that it fails at, as a release may add many alike."""
        for candidate in self.candidates:
            for more in self.ranking.removals_at(error.place if error else None, candidate):
                self._add(step.patch | more, -step.rank[0])

    def _suggested_by(self, error: Error, patch: Patch) -> Iterator[Patch]:
        """Yield the changes to the definitions that the error names or has innermost in its traceback."""
        known, headline = self.ranking.by_short_name, error.message.partition("\n")[0]
        places = [
            place
            for name in re.findall(r"([\w.]+)\(\)", headline)
            for place in known.get(name.rpartition(".")[2], [])
            if place[1][0].endswith(name)
        ][:MOST_PER_NAME]
        for owner, attribute in re.findall(r"'(\w+)' object has no attribute '(\w+)'", headline):
            places += known.get(attribute, [])[:MOST_PER_NAME]
            for file, key in known.get("__init__", []):
                hunks = self.changes.hunks(file, key)
                setters = frozenset(hunk for hunk in hunks if f".{attribute}" in "".join(hunk.lines))
                if len(setters) == 1 or (setters and key[0].startswith(owner)):
                    yield setters
        for name in re.findall(r"(?:name|local variable) '(\w+)'", headline):
            beside = {other for hunk in patch for other in self.changes.hunks(hunk.file, hunk.key)} - patch
            binding = re.compile(
                rf"\b{name}\b(?:,.*)? = |(?:import|def|for|as) .*\b{name}\b|^ *{name},$", re.MULTILINE
            )
            yield frozenset(hunk for hunk in beside if binding.search("".join(hunk.lines)))
        for frame in error.frames[:INNERMOST_FRAMES]:
            in_its_file = [place for place in known.get(frame.function, []) if place[0] == frame.file]
            places += in_its_file[:MOST_PER_NAME]
        for file, key in dict.fromkeys(places):
            if not (hunks := self.changes.hunks(file, key)) <= patch:
                yield hunks

    def _add(
        self, patch: Patch, score: float, *, is_whole: bool = False, previous: Error | None = None
    ) -> None:
        if patch and patch not in self._queued and len({(h.file, h.key) for h in patch}) <= MOST_DEFINITIONS:
            self._queued.add(patch)
            heapq.heappush(self._queue, _Step((-score, next(self._order)), patch, is_whole, previous))

    def _result_of(self, patch: Patch) -> PatchResult:
        if patch not in self.results:
            if time.monotonic() >= self.deadline:
                self._late_trials += 1
            if is_valid(patch, self.changes):
                self.results[patch] = self._test(self.changes.with_dependencies(patch))
            else:
                self.results[patch] = PatchResult("other")
        return self.results[patch]

    def _fewest_statements(self, patch: Patch, threads: ThreadPoolExecutor) -> Patch:
        """Return the patch without the statements that it doesn't need."""
        pieces = split_by_statement(patch, self.changes)
        if len(pieces) == 1 and self._length(pieces) >= self._length(patch):
            return patch
        # The pieces leave each block where the base has it, so together they may not make the whole change.
        choices = dict.fromkeys([self.ranking.that_ran(pieces) or pieces, pieces])
        passing = self._first_good(list(choices), threads)
        return min(patch, self._smallest(passing, threads) if passing else patch, key=self._length)

    def _length(self, patch: Patch) -> int:
        return self.changes.diff(self.changes.with_dependencies(patch)).count("\n")

    def _smallest(self, patch: Patch, threads: ThreadPoolExecutor) -> Patch:
        """Reduce a passing patch by delta debugging. Hunks are sorted by file, so whole files go first."""
        hunks, parts = sorted(patch), 2
        while len(hunks) > 1 and self._late_trials < LATE_TRIALS:
            size = math.ceil(len(hunks) / parts)
            pieces = [frozenset(hunks[start : start + size]) for start in range(0, len(hunks), size)]
            tries = list(dict.fromkeys([*pieces, *(frozenset(hunks) - piece for piece in pieces)]))
            if smaller := self._first_good(tries, threads):
                hunks = sorted(smaller)
                parts = 2 if smaller in pieces else max(2, parts - 1)
            elif size == 1:
                break
            else:
                parts = min(len(hunks), 2 * parts)
        return frozenset(hunks)

    def _first_good(self, patches: list[Patch], threads: ThreadPoolExecutor) -> Patch | None:
        # Where a patch leaves the bug as it was, a part of that patch is not worth a trial.
        useless = [patch for patch, result in list(self.results.items()) if result.outcome == "bad"]
        patches = [patch for patch in patches if not any(patch < larger for larger in useless)]
        for start in range(0, len(patches), self._width):
            if self._late_trials >= LATE_TRIALS:
                break
            batch = patches[start : start + self._width]
            for patch, result in zip(batch, list(threads.map(self._result_of, batch)), strict=True):
                if result.outcome == "good":
                    return patch
        return None
