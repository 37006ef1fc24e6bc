"""Makes an issue's comments and labels on GitHub match its record. Every write is safe to repeat."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from bot.action.case import IssueCase
from bot.action.record import IssueRecord, RecordedVerdict, UnsafeTextError, vet, with_record
from bot.commands.table import ACTION_USAGE
from bot.github.thread import marked
from bot.policy.closing import Closing
from bot.policy.commands import Notice, config_notice
from bot.writing.app_comment import WITHDRAWN, compose_comment
from bot.writing.comment_context import ClosingState, CommentContext, FollowUpState
from bot.writing.labels import label_changes
from workers.schema.follow_up import FollowUpRequest

# The room left in the comment when a verdict is first stored, for later commands and rechecks.
SPARE_CHARACTERS = 3_000


def comment_context(case: IssueCase, verdict: RecordedVerdict | None) -> CommentContext:
    job, source = case.record.job, case.discussion.source
    following = FollowUpState(awaited=case.awaited)
    if verdict:
        given_up = FollowUpRequest() if case.awaited else verdict.given_up
        following = FollowUpState(verdict.followed, case.awaited, given_up)
    return CommentContext(
        source=source,
        verdict=verdict.shown if verdict else None,
        job=job.for_comment(case.tracker.settings.approval_label) if job else None,
        accepted_commands=case.accepted,
        command_state=case.command_state,
        has_commented=case.discussion.stored is not None,
        following=following,
        public_name=source if case.tracker.is_public else None,
    )


def comment_body(case: IssueCase, spare: int = 0) -> tuple[str, IssueRecord]:
    """Return the verdict comment's body and the record in it, both shortened until they fit GitHub's limit.

    Raise UnsafeTextError if the text is unsafe or can't be made to fit.
    """
    for verdict in _shorter_verdicts(case.record.verdict):
        record = case.record.model_copy(update={"verdict": verdict})
        text = compose_comment(comment_context(case, verdict), commands=ACTION_USAGE)
        with suppress(OverflowError):
            body = with_record(text, record, spare)
            vet(text, case.tracker.name)
            return body, record
    raise UnsafeTextError("more than fits in a comment")


def _shorter_verdicts(verdict: RecordedVerdict | None) -> Iterator[RecordedVerdict | None]:
    """Yield shorter and shorter versions of the verdict, for the caller to take the first that fits."""
    if verdict is None:
        yield None
        return
    # Never store traces or the follow-ups' trials. No later step needs them, and the artifacts have them.
    followed = verdict.followed.model_copy(update={"further_trials": []})
    verdict = _without(verdict.model_copy(update={"followed": followed}), "trace")
    yield verdict
    if verdict.findings.test:  # the test's file is in the repository
        findings = verdict.findings.model_copy(update={"script": None})
        verdict = verdict.model_copy(update={"findings": findings})
        yield verdict
    yield _without(verdict, "output")
    yield verdict.bare(is_abridged=True)


def _without(verdict: RecordedVerdict, field: str) -> RecordedVerdict:
    """Return the verdict with `field` removed from its trials' observations, at any depth."""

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


class IssuePublisher:
    def __init__(self, case: IssueCase, added_labels: set[str]) -> None:
        """Each label that we add is put into `added_labels`, so that a retry knows that it is ours."""
        self._case, self._discussion, self._record = case, case.discussion, case.record
        self._thread = case.discussion.thread
        self._added_labels = added_labels
        self._has_posted = False

    def publish(self, news: Sequence[Notice]) -> None:
        case, discussion = self._case, self._discussion
        self._delete_stale_replies()
        mistake, is_shadowed = case.tracker.config_mistake, case.tracker.config.shadow
        if mistake or is_shadowed or discussion.issue.locked:
            self._withdraw_quotes()
            if mistake and not discussion.issue.locked:
                people = dict.fromkeys(str(notice.addressee) for notice in case.collected.notices)
                self._send([config_notice(person, mistake) for person in people])
            return
        self._send(case.collected.notices)
        context = comment_context(case, self._record.verdict)
        is_unwanted = discussion.issue.state != "open" and not (discussion.stored or case.accepted)
        if context.has_anything_to_say and not is_unwanted:
            self._update_comment_and_labels(context, news)
        self._delete_duplicate_comments()

    def _update_comment_and_labels(self, context: CommentContext, news: Sequence[Notice]) -> None:
        case, existing, state = self._case, self._discussion.verdict_comment, self._case.command_state
        # Commands and approvals are stored in the comment, so post it without waiting for the verdict.
        is_asked = context.is_running and bool(case.accepted or self._discussion.stored) and not state.muted
        if not (existing or context.deserves_new_comment or is_asked):
            return
        if state.retracted or not state.muted:
            self._update_labels(context.labels(case.tracker.label_names))
        if existing:  # post the news before saving the record, or a crash between the two would lose it
            self._send(news)
            self._advance_closing(context)
        body, _ = comment_body(case)
        if not (existing and (existing.body == body or self._thread.edit(existing.id, body))):
            self._post(body)

    def _update_labels(self, wanted: list[str]) -> None:
        present = {label.name.lower(): label.name for label in self._discussion.issue.labels}
        states = self._record.labels
        states |= dict.fromkeys(self._added_labels & present.keys(), "ours")
        for key, state in states.items():
            if state == "ours" and key not in present:  # someone took it off
                states[key] = "refused"
        stale, missing = label_changes(present, wanted, states)
        if missing:
            states |= {name.lower(): "refused" for name in self._thread.labels_that_people_removed()}
            stale, missing = label_changes(present, wanted, states)
        for key in stale:
            self._thread.remove_label(present[key])
            del states[key]
        if missing:
            self._added_labels.update(name.lower() for name in missing)
            self._thread.add_labels(missing)
            states |= {name.lower(): "ours" for name in missing}

    def _advance_closing(self, context: CommentContext) -> None:
        record, discussion = self._record, self._discussion
        days = self._case.tracker.config.close_fixed_after_days
        # Other workflows close issues under our account too, and those must stay closed.
        if record.closing is None and not (days and discussion.issue.state == "open"):
            return

        def save(state: ClosingState | None, closes_at: datetime | None) -> None:
            record.closing, record.closes_at = state, closes_at
            record.announcement_id = closing.announcement_id

        def post(body: str) -> int:
            vet(body.rpartition("\n")[0], self._case.tracker.name)  # without our marker
            return self._post(body)

        closing = Closing(
            state=record.closing,
            closes_at=record.closes_at,
            now=datetime.now(UTC),
            thread=self._thread,
            comments=discussion.all_comments,
            post=post,
            save=save,
            announcement_id=record.announcement_id,
            verdict_digests=record.verdict.author_digests if record.verdict else None,
        )
        closing.advance(context, discussion.issue, days)

    def _withdraw_quotes(self) -> None:
        """Replace the verdict comment with WITHDRAWN if it quotes removed text, even in shadow mode."""
        existing, stored = self._discussion.verdict_comment, self._discussion.stored
        if existing and stored and stored.verdict and self._case.has_lost_text:
            record = stored.model_copy(update={"verdict": stored.verdict.bare(text_state="removed")})
            self._thread.edit(existing.id, with_record(WITHDRAWN, record))

    def _send(self, notices: Sequence[Notice]) -> None:
        for notice in notices:
            if notice.reacts_to:
                self._thread.react(notice.reacts_to, notice.content)
            elif notice.key not in self._discussion.ours:
                self._post(marked(notice.content, notice.key))

    def _post(self, body: str) -> int:
        self._has_posted = True
        return self._thread.post(body)

    def _delete_stale_replies(self) -> None:
        for key in self._discussion.stale_replies:
            for reply in self._discussion.ours.pop(key):
                self._thread.delete(reply.id)

    def _delete_duplicate_comments(self) -> None:
        """Delete all but the oldest of our comments with the same key, as two runs may post at once."""
        ours = self._thread.ours_among(self._thread.comments()) if self._has_posted else self._discussion.ours
        for comments in ours.values():
            for extra in comments[1:]:
                self._thread.delete(extra.id)
