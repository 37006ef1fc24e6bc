"""Tries cuts until none is left or the time is up, then confirms the result round each boundary.

Whether a draft is still the verdict's bug, in one of the verdict's cells.
"""

import ast
import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from repro_templates.harness.request import OWN_CODE
from workers.follow_ups.minimise import expression_cuts, shortcuts, statement_cuts
from workers.follow_ups.minimise.drafts import (
    Draft,
    by_statement,
    children,
    count_lines,
    statement_at,
    statements,
)
from workers.follow_ups.minimise.shortcuts import Shortcuts, Site, Values, record
from workers.follow_ups.overlays import crossings, failure_in
from workers.schema.follow_up import DRAFT, MINIMAL, EmptyStepError, MinimisedScript
from workers.schema.observation import Observation
from workers.schema.triage import Cell
from workers.search.resume import ResumedInvestigation
from workers.search.trials import VariantTrials
from workers.verdict.failure import Failure
from workers.verdict.same_failure import is_unchanged
from workers.verdict.witness import FRESH_SEED


@dataclass(frozen=True)
class DraftCheck:
    cell: Cell
    failure: Failure | None  # the original's there, by statement; None where it passes
    original: Observation

    def trials(self, draft: Draft, repro: ResumedInvestigation, name: str) -> VariantTrials:
        # Parsed here, as the trials' threads judge: in Python 3.11 two parses at once can raise SystemError.
        printed = draft.printed

        def is_the_bug(seen: Failure) -> bool:
            return self.failure is not None and is_unchanged(self.failure, draft.traced_back(seen, printed))

        return named(draft.script, repro, name, is_the_bug)

    def holds(self, trials: VariantTrials, seed: int | None = None) -> bool:
        seen = trials.observe(self.cell, seed=seed)
        outcome, _ = trials.judge.outcome(seen)
        if not self.failure:
            return outcome == "good"
        is_sound = _ends_well_in_eager(seen) or not _ends_well_in_eager(self.original)
        return outcome == "bad" and is_sound and self._plainness(seen) >= self._plainness(self.original)

    def _plainness(self, seen: Observation) -> int:
        """The harness sees a wrong result without the script's assertion or print. A person doesn't."""
        if seen.compiled and seen.compiled.ended != "finished":
            return 2
        return int(seen.prints_differ and self.failure is not None and self.failure.kind == "wrong-result")


def named(
    script: str, repro: ResumedInvestigation, name: str, is_the_bug: Callable[[Failure], bool]
) -> VariantTrials:
    """The trials of another script. Its name is its key in the pool."""
    digest = hashlib.sha256(script.encode()).hexdigest()[:10]
    form = replace(repro.trials.form, script=script, name=f"{name} {digest}, {count_lines(script)} lines")
    return replace(repro.trials, form=form, judge=replace(repro.trials.judge, is_the_bug=is_the_bug))


def _ends_well_in_eager(seen: Observation) -> bool:
    return seen.eager is not None and seen.eager.ended == "finished"


KEPT_PRINTS = 3
Cuts = Callable[[Draft], Iterator[Draft]]


def minimise(repro: ResumedInvestigation, deadline: float) -> tuple[str, MinimisedScript]:
    """Raises EmptyStepError."""
    try:
        search = _Minimiser(repro, deadline)
        draft = search.run()
    except RecursionError:
        raise EmptyStepError("the script is nested too deeply") from None
    return draft.script, MinimisedScript(
        lines_before=count_lines(repro.trials.form.script),
        lines_after=count_lines(draft.script),
        is_complete=not search.is_late,
        evidence=search.evidence_of(draft),
        fails_on=[check.cell for check in search.checks if check.failure],
        passes_on=[check.cell for check in search.checks if not check.failure],
    )


class _Minimiser:
    def __init__(self, repro: ResumedInvestigation, deadline: float) -> None:
        self._repro, self._deadline = repro, deadline
        self.is_late = False
        original = Draft(ast.parse(repro.trials.form.script))
        if not original.is_python:
            raise EmptyStepError("the script can't be written out again from its syntax tree")
        self._accepted = [original]
        self._tried: set[str] = set()
        spans = crossings(repro.findings)
        cells = [repro.baseline, *(span.good for span in spans), *(span.bad for span in spans)]
        self.checks = [self._check(cell) for place, cell in enumerate(cells) if cell not in cells[:place]]
        # Each cut is held against the baseline and one good release. Others join if the result fails them.
        self._guards = self.checks[:2]
        seen = self.checks[0].original.compiled
        errors = [error for error in (repro.failure.error, seen and seen.error) if error]
        lines = [
            repro.failure.line,
            *(line for error in errors for line in (error.user_line, error.script_line)),
        ]
        self._lines = {found.lineno for line in lines if (found := statement_at(original.tree, line))}
        failure = self.checks[0].failure
        self._failing_line = failure.error.user_line if failure and failure.error else None
        # Where a script only prints its wrong result, a person needs eager's beside it.
        only_prints = failure and failure.kind == "wrong-result" and seen and seen.ended == "finished"
        prints = statement_cuts.related_prints(original, failure.line or 0) if failure and only_prints else []
        self._prints = {node.lineno: original.calls_in(node.lineno) for node in prints[:KEPT_PRINTS]}
        self._lines |= self._prints.keys()
        self._shortcuts = self._shortcuts_in(original)

    def run(self) -> Draft:
        while True:
            self._shrink()
            broken = self._unconfirmed(self._accepted[-1])
            if not broken:
                return self._accepted[-1]
            more = [guard for guard in broken if guard not in self._guards]
            self._go_back()
            if not more or self.is_late:
                return self._accepted[-1]
            self._guards += more
            self._tried.clear()

    def evidence_of(self, draft: Draft) -> str:
        trials = self.checks[0].trials(draft, self._repro, MINIMAL)
        failure = trials.judge.bug_in(trials.observe(self._repro.baseline))
        return failure.evidence if failure else ""

    def _check(self, cell: Cell) -> DraftCheck:
        failure = failure_in(cell, self._repro.findings)
        seen = self._repro.trials.observe(cell)
        return DraftCheck(cell, failure and by_statement(failure, self._accepted[0].tree), seen)

    def _shortcuts_in(self, original: Draft) -> Shortcuts:
        failure = self._repro.failure
        calling, failing = failure.line, None
        if failure.error:
            calling, failing = (
                failure.error.calling_line or failure.error.script_line,
                failure.error.user_line,
            )

        def first_line(line: int | None) -> int | None:
            statement = statement_at(original.tree, line)
            return statement.lineno if statement else None

        return Shortcuts(first_line(calling), first_line(failing), self._lines, self._record)

    def _record(self, draft: Draft, sites: Sequence[Site]) -> dict[Site, list[Values]]:
        trials, failure, comparison = (
            self._repro.trials,
            self._repro.failure,
            self.checks[0].original.comparison,
        )
        # A loop most often makes one compiled call in each turn.
        turn = failure.error.call if failure.error else comparison and comparison.call

        def run_in_eager(script: str) -> str:
            experiment = trials.experiment(self._repro.baseline, None, trials.rate.seeds[0])
            # A trial that covers the script's own lines ends after its eager run.
            probe = replace(experiment, script=script, covers=OWN_CODE)
            eager = trials.pool.executor.observe(probe, lambda activity: None).observation.eager
            return eager.output if eager else ""

        return record(draft, sites, turn or 0, run_in_eager)

    def _shrink(self) -> None:
        before = 0
        while before != len(self._accepted) and not self.is_late:
            before = len(self._accepted)
            for cuts in self._passes():
                self._go_through(cuts)

    def _passes(self) -> Iterator[Cuts]:
        slices = partial(statement_cuts.slices, lines=self._lines)
        yield from (slices, statement_cuts.unwrappings, expression_cuts.inlinings, slices)
        yield self._shortcuts.cuts
        tree = self._accepted[-1].tree
        size = max(len(children(node)) for node in [tree, *statements(tree)])
        while size > 1:
            size //= 2
            yield from (partial(statement_cuts.deletions, size=size), statement_cuts.leftovers)
        yield from (expression_cuts.shorter_lists, expression_cuts.bypasses, expression_cuts.smaller_sizes)
        yield shortcuts.forwards

    def _go_through(self, cuts: Cuts) -> None:
        """After a cut that holds, it goes on from the same place in the new draft."""
        candidates = self._worth_trying(cuts, 0)
        while batch := list(islice(candidates, self._repro.trials.pool.executor.width)):
            for _, draft in batch:
                self._guards[0].trials(draft, self._repro, DRAFT).start(self._guards[0].cell)
            for place, draft in batch:
                self._tried.add(draft.script)
                if all(guard.holds(guard.trials(draft, self._repro, DRAFT)) for guard in self._guards):
                    self._accepted.append(draft)
                    candidates = self._worth_trying(cuts, place)
                    break

    def _worth_trying(self, cuts: Cuts, start: int) -> Iterator[tuple[int, Draft]]:
        best, seen = self._accepted[-1], set(self._tried)
        for place, draft in islice(enumerate(cuts(best)), start, None):
            self.is_late = time.monotonic() > self._deadline
            if self.is_late:
                return
            is_a_cut = draft.size < best.size and self._keeps_what_it_must(draft) and draft.is_python
            if is_a_cut and draft.script not in seen and draft.undefined <= best.undefined:
                seen.add(draft.script)
                yield place, draft

    def _keeps_what_it_must(self, draft: Draft) -> bool:
        can_fail = self._failing_line is None or draft.calls_in(self._failing_line) is not None
        return can_fail and all(draft.calls_in(line) == calls for line, calls in self._prints.items())

    def _unconfirmed(self, draft: Draft) -> list[DraftCheck]:
        """Each runs twice, the second time in a fresh process."""
        runs = [(check, check.trials(draft, self._repro, MINIMAL)) for check in self.checks]
        for check, trials in runs:
            trials.start(check.cell, seed=FRESH_SEED)
        return [
            check for check, trials in runs if not (check.holds(trials) and check.holds(trials, FRESH_SEED))
        ]

    def _go_back(self) -> None:
        """To a draft that passes every check, in growing strides."""
        stride = 1
        while len(self._accepted) > 1:
            del self._accepted[max(1, len(self._accepted) - stride) :]
            if not self._unconfirmed(self._accepted[-1]):
                return
            stride *= 2
        raise EmptyStepError("no shorter script gave the same outcomes twice")
