"""Tries the changes that maintainers ask for, where the script fails."""

from dataclasses import replace
from functools import partial
from hashlib import sha256

from workers.failure import Failure, is_alike
from workers.investigation.confirm import settle
from workers.investigation.devices import move_to_cpu
from workers.investigation.trials import VariantTrials
from workers.schema.triage import Cell, Override, TryRequest, TryResult


def answer(
    attempts: list[TryRequest], cell: Cell, failure: Failure, trials: VariantTrials
) -> list[TryResult]:
    answers = []
    for attempt in attempts:
        tried, override = _changed(attempt, failure, trials)
        outcome, reason = settle(tried, cell, override)
        answers.append(TryResult(attempt=attempt, outcome=outcome, reason=reason))
    return answers


def unanswered(attempts: list[TryRequest]) -> list[TryResult]:
    reason = "the failure was not seen here, so there is nothing to compare with"
    return [TryResult(attempt=attempt, outcome="other", reason=reason) for attempt in attempts]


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
