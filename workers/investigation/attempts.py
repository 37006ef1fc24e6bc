"""Tries the changes that maintainers ask for, where the script fails."""

from dataclasses import replace
from functools import partial
from hashlib import sha256

from workers.failure import Failure, is_alike
from workers.investigation.confirming import settle
from workers.investigation.devices import move_to_cpu
from workers.investigation.trials import Trials
from workers.messages import Answer, Attempt, Cell, Override


def answer(attempts: list[Attempt], cell: Cell, failure: Failure, trials: Trials) -> list[Answer]:
    answers = []
    for attempt in attempts:
        tried, override = _changed(attempt, failure, trials)
        outcome, reason = settle(tried, cell, override)
        answers.append(Answer(attempt=attempt, outcome=outcome, reason=reason))
    return answers


def unanswered(attempts: list[Attempt]) -> list[Answer]:
    reason = "the failure was not seen here, so there is nothing to compare with"
    return [Answer(attempt=attempt, outcome="other", reason=reason) for attempt in attempts]


def _changed(attempt: Attempt, failure: Failure, trials: Trials) -> tuple[Trials, Override | None]:
    if attempt.script is None:
        return trials, attempt.override
    script = move_to_cpu(attempt.script)[0] if trials.form.lacks_gpu else attempt.script
    override = attempt.override or Override()
    name = ", ".join(
        filter(None, [f"the changed script {sha256(script.encode()).hexdigest()[:7]}", str(override)])
    )
    judge = replace(trials.judge, is_the_bug=partial(is_alike, failure))
    return replace(trials.edited(script), judge=judge), override.model_copy(update={"edit": name})
