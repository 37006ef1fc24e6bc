"""The search for a smallest patch that turns the bad release good.

Whole definitions are tried first, the likeliest first. One that makes the script fail in another way is
either split into its hunks, or joined by the definitions that the new error points at. Where a library's new
statement is what Dynamo fails at, that statement alone is removed. A cure is then cut down to its statements.
"""

import heapq
import itertools
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from workers.follow_ups.cause.changes import Patch
from workers.follow_ups.cause.ranking import Candidate, Ranking, by_statement, is_sound
from workers.schema.observation import Error
from workers.schema.triage import Outcome

MOST_DEFINITIONS = 10
# A further step on one candidate waits behind those that score less by so much.
SPLIT_COST, GROWTH_COST = 0.7, 1.2
INNERMOST_FRAMES = 3
MOST_NAMESAKES = 3
# A cure that is found late is still cut down, with so many trials after the deadline.
LATE_TRIALS = 16


@dataclass(frozen=True)
class PatchResult:
    outcome: Outcome
    error: Error | None = None  # for `other`


@dataclass(order=True)
class _Step:
    rank: tuple[float, int]
    patch: Patch = field(compare=False)
    is_whole: bool = field(compare=False)  # a candidate's first step
    previous: Error | None = field(compare=False)


class PatchSearch:
    def __init__(
        self, ranking: Ranking, test: Callable[[Patch], PatchResult], width: int, deadline: float
    ) -> None:
        self.ranking, self.changes = ranking, ranking.changes
        self.candidates: list[Candidate] = ranking.candidates()
        self.verdicts: dict[Patch, PatchResult] = {}
        self.deadline = deadline
        self.is_exhausted = False
        self._test, self._width = test, width
        self._queue: list[_Step] = []
        self._queued: set[Patch] = set()
        self._order = itertools.count()
        self._late_trials = 0

    def cures(self) -> Iterator[Patch]:
        """Each is as small as single cuts can make it, and has the helpers that it needs."""
        for candidate in self.candidates:
            self._add(self.changes.hunks(candidate.file, candidate.key), candidate.score, is_whole=True)
            for patch in self.ranking.removals_at_the_traced_line(candidate):
                self._add(patch, candidate.score - SPLIT_COST / 4)
        with ThreadPoolExecutor(self._width) as threads:
            for patch in itertools.chain(self._passing(threads), self._passing_together()):
                hunks = self._smallest(patch, threads)
                # The gate may refuse the pieces and still accept the hunks that they came from.
                for cure in dict.fromkeys([self._fewest_statements(hunks, threads), hunks]):
                    yield self.changes.completed(cure)
        self.is_exhausted = time.monotonic() < self.deadline

    def ruled_out(self) -> list[Candidate]:
        """Those with which the script fails as before."""
        return [
            candidate
            for candidate in self.candidates
            if self.verdicts.get(self.changes.hunks(candidate.file, candidate.key)) == PatchResult("bad")
        ]

    def _passing(self, threads: ThreadPoolExecutor) -> Iterator[Patch]:
        running: dict[Future[PatchResult], _Step] = {}
        while (running or self._queue) and time.monotonic() < self.deadline:
            while self._queue and len(running) < self._width:
                step = heapq.heappop(self._queue)
                running[threads.submit(self._verdict, step.patch)] = step
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                step, verdict = running.pop(future), future.result()
                if verdict.outcome == "good":
                    yield step.patch
                elif verdict.outcome == "other" and not any(hunk.is_a_piece for hunk in step.patch):
                    self._follow(step, verdict.error)

    def _passing_together(self) -> Iterator[Patch]:
        """Two changes may each be useless alone. All such are tried at once, then file by file."""
        # A piece overlaps the hunk that it was cut from.
        harmless = [
            patch
            for patch, verdict in self.verdicts.items()
            if verdict.outcome == "bad" and not any(hunk.is_a_piece for hunk in patch)
        ]
        hunks = frozenset().union(*harmless)
        files = dict.fromkeys(hunk.file for patch in harmless for hunk in patch)
        for patch in [hunks, *(frozenset(hunk for hunk in hunks if hunk.file == file) for file in files)]:
            if patch and time.monotonic() < self.deadline and self._verdict(patch).outcome == "good":
                yield patch

    def _follow(self, step: _Step, error: Error | None) -> None:
        score = -step.rank[0]
        if step.is_whole and len(step.patch) > 1:
            self._add(self.ranking.that_ran(step.patch), score - SPLIT_COST / 2)
            own = frozenset(hunk for hunk in step.patch if self.ranking.has_run(hunk, beyond_trivial=True))
            self._add(own, score - SPLIT_COST / 2)
            # One whose new lines the good release never ran is not how that release passes.
            for hunk in sorted(filter(self.ranking.is_taken, step.patch)):
                self._add(frozenset([hunk]), score - SPLIT_COST * (1 if hunk in own else 4))
        # An addition that left the error as it was has not helped.
        if error and not (step.previous and step.previous.message == error.message):
            for place, more in enumerate(self._pointed_at(error, step.patch)):
                self._add(step.patch | more, score - GROWTH_COST * (1 + place / 2), previous=error)

    def _pointed_at(self, error: Error, patch: Patch) -> Iterator[Patch]:
        """The changed definitions that the error's message names, or that lie innermost in its traceback."""
        known, headline = self.ranking.by_short_name, error.message.partition("\n")[0]
        places = [
            place
            for name in re.findall(r"([\w.]+)\(\)", headline)
            for place in known.get(name.rpartition(".")[2], [])
            if place[1][0].endswith(name)
        ][:MOST_NAMESAKES]
        for owner, attribute in re.findall(r"'(\w+)' object has no attribute '(\w+)'", headline):
            places += known.get(attribute, [])[:MOST_NAMESAKES]
            for file, key in known.get("__init__", []):
                setting = [
                    hunk for hunk in self.changes.hunks(file, key) if f".{attribute}" in "".join(hunk.lines)
                ]
                yield from (
                    [frozenset(setting)]
                    if setting and (len(setting) == 1 or key[0].startswith(owner))
                    else []
                )
        for name in re.findall(r"(?:name|local variable) '(\w+)'", headline):
            beside = {other for hunk in patch for other in self.changes.hunks(hunk.file, hunk.key)} - patch
            binding = re.compile(
                rf"\b{name}\b(?:,.*)? = |(?:import|def|for|as) .*\b{name}\b|^ *{name},$", re.MULTILINE
            )
            yield frozenset(hunk for hunk in beside if binding.search("".join(hunk.lines)))
        for frame in error.frames[:INNERMOST_FRAMES]:
            places += [place for place in known.get(frame.function, []) if place[0] == frame.file][
                :MOST_NAMESAKES
            ]
        for file, key in dict.fromkeys(places):
            if not (hunks := self.changes.hunks(file, key)) <= patch:
                yield hunks

    def _add(
        self, patch: Patch, score: float, *, is_whole: bool = False, previous: Error | None = None
    ) -> None:
        if patch and patch not in self._queued and len({(h.file, h.key) for h in patch}) <= MOST_DEFINITIONS:
            self._queued.add(patch)
            heapq.heappush(self._queue, _Step((-score, next(self._order)), patch, is_whole, previous))

    def _verdict(self, patch: Patch) -> PatchResult:
        if patch not in self.verdicts:
            if time.monotonic() >= self.deadline:
                self._late_trials += 1
            if is_sound(patch, self.changes):
                self.verdicts[patch] = self._test(self.changes.completed(patch))
            else:
                self.verdicts[patch] = PatchResult("other")
        return self.verdicts[patch]

    def _fewest_statements(self, patch: Patch, threads: ThreadPoolExecutor) -> Patch:
        """Return the patch without the statements that it doesn't need."""
        pieces = frozenset(
            piece
            for hunk in patch
            for piece in ([hunk] if hunk.is_a_piece else by_statement(hunk, self.changes))
        )
        if pieces == patch:
            return patch
        needed = self._smallest(pieces, threads)
        return patch if needed == pieces else needed

    def _smallest(self, patch: Patch, threads: ThreadPoolExecutor) -> Patch:
        """Delta debugging. The hunks are in the order of their files, so whole files go first."""
        hunks, parts = sorted(patch), 2
        while len(hunks) > 1 and self._late_trials < LATE_TRIALS:
            size = -(-len(hunks) // parts)
            pieces = [frozenset(hunks[start : start + size]) for start in range(0, len(hunks), size)]
            tries = list(dict.fromkeys([*pieces, *(frozenset(hunks) - piece for piece in pieces)]))
            if smaller := self._first_good(tries, threads):
                hunks, parts = sorted(smaller), 2 if smaller in pieces else max(2, parts - 1)
            elif size == 1:
                break
            else:
                parts = min(len(hunks), 2 * parts)
        return frozenset(hunks)

    def _first_good(self, patches: list[Patch], threads: ThreadPoolExecutor) -> Patch | None:
        for start in range(0, len(patches), self._width):
            if self._late_trials >= LATE_TRIALS:
                break
            batch = patches[start : start + self._width]
            for patch, verdict in zip(batch, list(threads.map(self._verdict, batch)), strict=True):
                if verdict.outcome == "good":
                    return patch
        return None
