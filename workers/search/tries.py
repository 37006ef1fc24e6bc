"""Tries the changes that maintainers ask for, where the script fails."""

from dataclasses import replace
from functools import partial
from hashlib import sha256

from workers.schema.reasons import Reason
from workers.schema.triage import Cell, Override, TryRequest, TryResult
from workers.script.devices import move_to_cpu
from workers.search.confirm import settle
from workers.search.trials import VariantTrials
from workers.verdict.failure import Failure
from workers.verdict.same_failure import is_alike


def answer(
    attempts: list[TryRequest], cell: Cell, failure: Failure, trials: VariantTrials
) -> list[TryResult]:
    answers = []
    for attempt in attempts:
        tried, override = _changed(attempt, failure, trials)
        outcome, why = settle(tried, cell, override)
        answers.append(TryResult(attempt=attempt, outcome=outcome, why=why))
    return answers


def unanswered(attempts: list[TryRequest]) -> list[TryResult]:
    return [
        TryResult(attempt=attempt, outcome="other", why=Reason("nothing-to-compare")) for attempt in attempts
    ]


def _changed(
    attempt: TryRequest, failure: Failure, trials: VariantTrials
) -> tuple[VariantTrials, Override | None]:
    if attempt.script is None:
        return trials, attempt.override
    script = move_to_cpu(attempt.script)[0] if trials.form.lacks_gpu else attempt.script
    override = attempt.override or Override()
    name = ", ".join(
        filter(None, [f"the changed script {sha256(script.encode()).hexdigest()[:7]}", str(override)])
    )
    judge = replace(trials.judge, is_the_bug=partial(is_alike, failure))
    return replace(trials.edited(script), judge=judge), override.model_copy(update={"edit": name})
