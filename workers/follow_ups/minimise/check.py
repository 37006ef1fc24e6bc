"""Whether a draft is still the verdict's bug, in one of the verdict's cells."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace

from workers.follow_ups.minimise.drafts import Draft, count_lines
from workers.schema.observation import Observation
from workers.schema.triage import Cell
from workers.search.resume import ResumedInvestigation
from workers.search.trials import VariantTrials
from workers.verdict.failure import Failure
from workers.verdict.same_failure import is_unchanged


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
