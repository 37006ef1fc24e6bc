"""Minimises a script: tries cuts until none is left or time is up, then confirms the result."""

import hashlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from repro_templates.harness.request import OWN_CODE
from repro_templates.parsing import parse_python
from workers.follow_ups.minimise import expression_cuts, inlining, statement_cuts
from workers.follow_ups.minimise.drafts import (
    Draft,
    children,
    count_lines,
    statement_line,
    statements,
    with_statement_lines,
)
from workers.follow_ups.minimise.shortcuts import RecordedValues, Shortcuts, Site, record
from workers.follow_ups.overlays import run_unrecorded
from workers.schema.follow_up import DRAFT, MINIMAL, EmptyStepError, MinimisedScript
from workers.schema.observation import Observation, Run
from workers.schema.triage import Cell
from workers.script.editing import with_arguments
from workers.search.resume import ResumedInvestigation, crossings, failure_in
from workers.search.trials import VariantTrials
from workers.verdict.failure import Failure
from workers.verdict.layers import FASTEST_BACKENDS, LADDER
from workers.verdict.same_failure import is_unchanged
from workers.verdict.witness import FRESH_SEED

KEPT_PRINTS = 3
MOST_COLUMNS = 110  # one long line is no easier to read than two short ones
Cuts = Callable[[Draft], Iterator[Draft]]


@dataclass(frozen=True)
class DraftCheck:
    """Checks that a draft behaves as the original script does in one environment."""

    cell: Cell
    failure: Failure | None  # how the original script fails in this environment, or None if it passes
    original: Observation

    def trials(self, draft: Draft, repro: ResumedInvestigation, name: str) -> VariantTrials:
        def is_the_bug(seen: Failure) -> bool:
            expected = self.failure and draft.with_merged_lines(self.failure)
            return expected is not None and is_unchanged(expected, draft.with_original_lines(seen))

        return trials_of_script(draft.script, repro, name, is_the_bug)

    def holds(self, trials: VariantTrials, seed: int | None = None) -> bool:
        """Return whether the draft passes as the original did, or fails with the same bug just as visibly."""
        seen = trials.observe(self.cell, seed=seed)
        outcome, _ = trials.judge.outcome(seen)
        if not self.failure:
            return outcome == "good"
        breaks_eager = has_finished(self.original.eager) and not has_finished(seen.eager)
        return (
            outcome == "bad"
            and not breaks_eager
            and self._visibility(seen) >= self._visibility(self.original)
        )

    def _visibility(self, seen: Observation) -> int:
        """Rate how well a person sees the failure without the harness: 2 if it raises, 1 if it is printed."""
        if seen.compiled and seen.compiled.ended != "finished":
            return 2
        is_wrong_result = self.failure is not None and self.failure.kind == "wrong-result"
        # Without its seed, a script's eager and compiled lines may differ on a good release too.
        lost_its_seed = _is_deterministic(self.original) and not _is_deterministic(seen)
        return 1 if is_wrong_result and seen.prints_differ and not lost_its_seed else 0


def _is_deterministic(seen: Observation) -> bool:
    return seen.eager is not None and seen.eager.is_deterministic


def has_finished(run: Run | None) -> bool:
    return run is not None and run.ended == "finished"


def trials_of_script(
    script: str, repro: ResumedInvestigation, name: str, is_the_bug: Callable[[Failure], bool]
) -> VariantTrials:
    """Return trials of another script in the same pool, under a name that includes the script's hash."""
    digest = hashlib.sha256(script.encode()).hexdigest()[:10]
    variant = replace(
        repro.trials.variant, script=script, name=f"{name} {digest}, {count_lines(script)} lines"
    )
    return replace(repro.trials, variant=variant, judge=replace(repro.trials.judge, is_the_bug=is_the_bug))


def minimise(repro: ResumedInvestigation, deadline: float) -> tuple[str, MinimisedScript]:
    """Return the smallest script found by the deadline, and a summary. May raise EmptyStepError."""
    try:
        search = _Minimiser(repro, deadline)
        draft = search.run()
    except RecursionError:
        raise EmptyStepError("the script is nested too deeply") from None
    return draft.script, MinimisedScript(
        lines_before=count_lines(repro.trials.variant.script),
        lines_after=count_lines(draft.script),
        is_complete=not search.is_out_of_time,
        evidence=search.evidence_of(draft),
        fails_on=[check.cell for check in search.checks if check.failure],
        passes_on=[check.cell for check in search.checks if not check.failure],
    )


class _Minimiser:
    def __init__(self, repro: ResumedInvestigation, deadline: float) -> None:
        self._repro, self._deadline = repro, deadline
        self.is_out_of_time = False
        original = Draft(parse_python(repro.trials.variant.script))
        if not original.compiles:
            raise EmptyStepError("the script can't be written out again from its syntax tree")
        self._accepted = [original]
        self._tried: set[str] = set()
        boundaries = crossings(repro.findings)
        cells = [repro.baseline, *(each.good for each in boundaries), *(each.bad for each in boundaries)]
        self.checks = [self._check(cell) for index, cell in enumerate(cells) if cell not in cells[:index]]
        # Each cut is checked on the baseline and one good release. Others are added if the result fails them.
        self._active_checks = self.checks[:2]
        seen = self.checks[0].original.compiled
        errors = [error for error in (repro.failure.error, seen and seen.error) if error]
        lines = [line for error in errors for line in (error.user_line, error.script_line)]
        lines.append(repro.failure.line)
        self._lines = {first for line in lines if (first := statement_line(original.tree, line))}
        failure = self.checks[0].failure
        self._failing_line = failure.error.user_line if failure and failure.error else None
        # If the script only prints its wrong result, keep the prints that let a person compare it with eager.
        only_prints = failure and failure.kind == "wrong-result" and has_finished(seen)
        prints = statement_cuts.related_prints(original, failure.line or 0) if failure and only_prints else []
        shown = statement_cuts.shown_by(original, prints[:KEPT_PRINTS])
        self._shown = {node.lineno: original.count_calls(node.lineno) or 0 for node in shown}
        self._lines |= self._shown.keys()
        self._shortcuts = self._shortcuts_in(original)

    def run(self) -> Draft:
        self._take_the_fastest_backend()
        while True:
            self._shrink()
            broken = self._unconfirmed(self._accepted[-1])
            if not broken:
                return self._accepted[-1]
            more = [check for check in broken if check not in self._active_checks]
            self._go_back()
            if not more or self.is_out_of_time:
                return self._accepted[-1]
            self._active_checks += more
            self._tried.clear()

    def evidence_of(self, draft: Draft) -> str:
        trials = self.checks[0].trials(draft, self._repro, MINIMAL)
        failure = trials.judge.bug_in(trials.observe(self._repro.baseline))
        return failure.evidence if failure else ""

    def _check(self, cell: Cell) -> DraftCheck:
        failure = failure_in(cell, self._repro.findings)
        seen = self._repro.trials.observe(cell)
        return DraftCheck(cell, failure and with_statement_lines(failure, self._accepted[0].tree), seen)

    def _shortcuts_in(self, original: Draft) -> Shortcuts:
        failure, error = self._repro.failure, self._repro.failure.error
        calling = (error.calling_line or error.script_line) if error else failure.line
        failing = statement_line(original.tree, error.user_line) if error else None
        return Shortcuts(statement_line(original.tree, calling), failing, self._lines, self._record)

    def _record(self, draft: Draft, sites: Sequence[Site]) -> RecordedValues:
        repro, comparison = self._repro, self.checks[0].original.comparison
        # A loop usually makes one compiled call in each iteration.
        iteration = repro.failure.error.call if repro.failure.error else comparison and comparison.call

        def run_in_eager(script: str) -> str:
            # A trial that covers the script's own lines ends after its eager run.
            eager = run_unrecorded(
                repro.trials, repro.baseline, script=script, covers=OWN_CODE
            ).observation.eager
            return eager.output if eager else ""

        return record(draft, sites, iteration or 0, run_in_eager)

    def _take_the_fastest_backend(self) -> None:
        """Leave out the layers below the bug, as a trial with Inductor takes many times longer."""
        backend = FASTEST_BACKENDS.get(self._repro.findings.layer)
        compiled, script = self.checks[0].original.compiled, self._repro.trials.variant.script
        used = set(compiled.backends if compiled else ())
        if backend and used != {backend} and used <= LADDER.keys() and time.monotonic() < self._deadline:
            edited = with_arguments(script, {"backend": backend})
            draft = Draft(parse_python(edited))
            if edited.count("\n") == script.count("\n") and self._holds(draft):  # the lines must not move
                self._accepted.append(draft)

    def _holds(self, draft: Draft) -> bool:
        return all(check.holds(check.trials(draft, self._repro, DRAFT)) for check in self._active_checks)

    def _shrink(self) -> None:
        before = 0
        while before != len(self._accepted) and not self.is_out_of_time:
            before = len(self._accepted)
            for cuts in self._passes():
                self._try_cuts(cuts)

    def _passes(self) -> Iterator[Cuts]:
        slices = partial(statement_cuts.slices, lines=self._lines)
        yield from (slices, statement_cuts.unwrappings, partial(inlining.calls, top_level_only=True))
        yield from (expression_cuts.constants, slices, self._shortcuts.cuts)
        tree = self._accepted[-1].tree
        size = max(len(children(node)) for node in [tree, *statements(tree)])
        while size > 1:
            size //= 2
            yield from (partial(statement_cuts.deletions, size=size), statement_cuts.unused_assignments)
        yield from (expression_cuts.shorter_lists, expression_cuts.bypasses, expression_cuts.smaller_sizes)
        yield from (statement_cuts.modules_as_functions, inlining.constructors, inlining.stock_classes)
        yield from (inlining.calls, inlining.fewer_parameters, inlining.full_names)
        yield from (inlining.variables, inlining.lambdas)

    def _try_cuts(self, cuts: Cuts) -> None:
        """Try each cut of one kind. After accepting one, continue from the same position in the new draft."""
        candidates = self._worth_trying(cuts, 0)
        while batch := list(islice(candidates, self._repro.trials.pool.executor.width)):
            for _, draft in batch:
                self._active_checks[0].trials(draft, self._repro, DRAFT).start(self._active_checks[0].cell)
            for index, draft in batch:
                self._tried.add(draft.script)
                if self._holds(draft):
                    self._accepted.append(draft)
                    candidates = self._worth_trying(cuts, index)
                    break

    def _worth_trying(self, cuts: Cuts, start: int) -> Iterator[tuple[int, Draft]]:
        best, seen = self._accepted[-1], set(self._tried)
        for index, draft in islice(enumerate(cuts(best)), start, None):
            self.is_out_of_time = time.monotonic() > self._deadline
            if self.is_out_of_time:
                return
            is_a_cut = draft.size < best.size and self._keeps_what_it_must(draft) and draft.compiles
            is_a_cut = is_a_cut and draft.width <= max(best.width, MOST_COLUMNS)
            if is_a_cut and draft.script not in seen and draft.undefined <= best.undefined:
                seen.add(draft.script)
                yield index, draft

    def _keeps_what_it_must(self, draft: Draft) -> bool:
        can_fail = self._failing_line is None or draft.count_calls(self._failing_line) is not None
        calls: Counter[int] = Counter()
        for line, count in self._shown.items():
            calls[draft.line_of(line)] += count
        return can_fail and all(draft.count_calls(line) == count for line, count in calls.items())

    def _unconfirmed(self, draft: Draft) -> list[DraftCheck]:
        """Return the checks that the draft fails when each is run twice, the second time in a new process."""
        runs = [(check, check.trials(draft, self._repro, MINIMAL)) for check in self.checks]
        for check, trials in runs:
            trials.start(check.cell, seed=FRESH_SEED)
        return [
            check for check, trials in runs if not (check.holds(trials) and check.holds(trials, FRESH_SEED))
        ]

    def _go_back(self) -> None:
        """Undo accepted cuts, twice as many each time, until the draft passes every check."""
        stride = 1
        while len(self._accepted) > 1:
            del self._accepted[max(1, len(self._accepted) - stride) :]
            if not self._unconfirmed(self._accepted[-1]):
                return
            stride *= 2
        raise EmptyStepError("no shorter script gave the same outcomes twice")
