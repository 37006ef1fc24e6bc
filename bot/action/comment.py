"""Writes the App's comment from a record, and fits both within GitHub's limit."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from bot.action.case import IssueCase
from bot.action.record import IssueRecord, RecordedVerdict, with_record
from bot.action.vetting import UnsafeTextError, vet
from bot.writing.app_comment import compose_comment
from bot.writing.comment_context import CommentContext, FollowUpState
from workers.schema.follow_up import FollowUpRequest

# Kept free when a verdict is first stored, for later commands and news.
SPARE = 3_000


def comment_context(case: IssueCase, verdict: RecordedVerdict | None) -> CommentContext:
    job, source = case.record.job, case.discussion.source
    following = FollowUpState(awaited=case.awaited)
    if verdict:
        given_up = FollowUpRequest() if case.awaited else verdict.given_up
        following = FollowUpState(verdict.followed, case.awaited, given_up)
    return CommentContext(
        source=source,
        verdict=verdict.shown if verdict else None,
        job=job.as_told(case.tracker.settings.approval_label) if job else None,
        accepted_commands=case.accepted,
        command_state=case.command_state,
        has_commented=case.discussion.stored is not None,
        following=following,
        public_name=source if case.tracker.is_public else None,
    )


def comment_body(case: IssueCase, spare: int = 0) -> tuple[str, IssueRecord]:
    """Return the comment, and as much of the record as fits in it. Raises UnsafeTextError."""
    for verdict in _ever_shorter(case.record.verdict):
        record = case.record.model_copy(update={"verdict": verdict})
        text = compose_comment(comment_context(case, verdict))
        with suppress(OverflowError):
            body = with_record(text, record, spare)
            vet(text, case.tracker.name)
            return body, record
    raise UnsafeTextError("more than fits in a comment")


def _ever_shorter(verdict: RecordedVerdict | None) -> Iterator[RecordedVerdict | None]:
    if verdict is None:
        yield None
        return
    # Nothing that comes later needs these two. They are in the artifacts.
    followed = verdict.followed.model_copy(update={"further_trials": []})
    verdict = _without(verdict.model_copy(update={"followed": followed}), "trace")
    yield verdict
    if verdict.findings.test:  # the test's file is in the repository
        verdict = verdict.model_copy(
            update={"findings": verdict.findings.model_copy(update={"script": None})}
        )
        yield verdict
    yield _without(verdict, "output")
    yield verdict.bare(is_abridged=True)


def _without(verdict: RecordedVerdict, field: str) -> RecordedVerdict:
    """Return the verdict with a field of its trials' observations left out, at any depth."""

    def cut(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cut(item) for key, item in value.items() if key != field}
        return value

    trials = [
        trial.model_copy(
            update={"observation": trial.observation.model_validate(cut(trial.observation.model_dump()))}
        )
        for trial in verdict.findings.trials
    ]
    return verdict.model_copy(update={"findings": verdict.findings.model_copy(update={"trials": trials})})
