"""Tries the changes that maintainers ask for, where the script fails."""

from dataclasses import replace
from hashlib import sha256

from workers.failure import Failure, is_alike
from workers.investigation.devices import move_to_cpu
from workers.investigation.judging import Judge
from workers.investigation.trials import Trials
from workers.messages import Answer, Attempt, Cell, Outcome, Override


def answer(attempts: list[Attempt], cell: Cell, failure: Failure, trials: Trials) -> list[Answer]:
    answers = []
    for attempt in attempts:
        tried, override = _changed(attempt, failure, trials)
        outcome, reason = try_cure(cell, override, failure, tried)
        answers.append(Answer(attempt=attempt, outcome=outcome, reason=reason))
    return answers


def try_cure(cell: Cell, override: Override | None, failure: Failure, trials: Trials) -> tuple[Outcome, str]:
    outcome, reason = trials.judge.outcome(trials.observe(cell, override))
    # One lucky pass of a bug that strikes at run time is no cure.
    if outcome == "good" and failure.may_be_chance:
        return trials.judge.outcome(trials.observe(cell, override, repeat=1))
    return outcome, reason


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
    judge = Judge(failure.kind, lambda other: is_alike(failure, other))
    return replace(trials.edited(script), judge=judge), override.model_copy(update={"edit": name})
