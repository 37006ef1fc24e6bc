"""Brings an issue's comment, labels and replies on GitHub up to date with the database."""

import logging
from collections.abc import Sequence
from datetime import datetime
from functools import cache

from sqlalchemy import func, update

from bot.github.api import GitHubError
from bot.github.events import EventComment, EventIssue, Label
from bot.github.repository import RemoteRepository
from bot.github.thread import VERDICT, IssueThread, marked
from bot.policy.closing import Closing
from bot.policy.commands import config_notice
from bot.policy.text import digests_of
from bot.repository_config import RepositoryConfig
from bot.store.columns import after, now
from bot.store.commands import commands_of, owed_notices
from bot.store.comment_context import load_comment_context
from bot.store.database import Database
from bot.store.issues import forget_label, label_states, note_labels, request_publishing
from bot.store.jobs import latest_job, note_shadow_verdict
from bot.store.journal import record_shadow_verdicts
from bot.store.marks import is_paused
from bot.store.orphans import forget_quotes, owes_removal
from bot.store.tables import IssueRow, IssueState, NoticeRow
from bot.store.work import acquire, update_if, update_if_held
from bot.tasks.dispatch import PUBLISH, Context, TaskCall
from bot.tasks.follow_ups import follow_up
from bot.tasks.github_calls import NotYetError, put_off, refresh_config, reserve_write, try_again, visit
from bot.tasks.intake.commands import STOPS, unheard_commands
from bot.tasks.intake.issue_event import end_issue, resync_issue
from bot.tasks.repository_sync import IssueGoneError, fetch_current_issue, try_to_confirm
from bot.writing.app_comment import WITHDRAWN, compose_comment
from bot.writing.comment_context import ClosingState, CommentContext
from bot.writing.labels import label_changes

log = logging.getLogger(__name__)
LOCKED = "the issue is locked"


def publish(context: Context, issue_id: int) -> None:
    record_shadow_verdicts(context.database, context.settings)
    with context.database.begin() as session:
        paused = is_paused(session)
        conditions = [owes_removal()] if paused else []
        issue = acquire(session, IssueRow, issue_id, context.settings.task_lease_seconds, *conditions)
        if issue is None:
            return
        job = latest_job(session, issue_id)
    name = f"{job}: {issue.source}" if job else issue.source
    try:
        state, note = _attempt(context, issue, paused=paused)
    except LostLeaseError:
        _ask_again(context, issue)
        return
    except IssueGoneError as gone:
        end_issue(context, issue, gone)
        return
    except NotYetError as wait:
        put_off(context, issue, wait.seconds)
        return
    except GitHubError as error:
        if not error.is_locked and try_again(context, issue, name, error):
            return
        state, note = ("locked", LOCKED) if error.is_locked else ("failed", str(error))
    if state == "publishing":
        put_off(context, issue, context.settings.retry_seconds, failures=0, note=None)
        return
    level = logging.ERROR if state == "failed" else logging.WARNING if note else logging.INFO
    log.log(level, "%s: %s", name, f"not published: {note}" if note else state)
    if state in ("published", "shadow"):
        follow_up(context, issue.id)
    _settle(context, issue, state, note)
    if state == "published" and not (issue.repository.private or issue.repository.confirmed_at):
        try_to_confirm(context, issue.repository_id)  # so that other repositories' comments may name it


def _attempt(context: Context, issue: IssueRow, *, paused: bool) -> tuple[IssueState, str | None]:
    if issue.unfinished > context.settings.max_attempts:
        return "failed", "each attempt to publish broke"
    if not context.settings.serves(issue.repository.name):
        return "failed", "its owner is no longer among those served"
    shown = fetch_current_issue(context, issue)
    with visit(context, issue.repository) as remote:
        publication = Publication(context, issue, remote)
        if paused:
            publication.remove_quotes()
            raise NotYetError(0)  # the rest waits for the end of the pause
        return publication.run(shown)


def _settle(context: Context, issue: IssueRow, state: IssueState, note: str | None) -> None:
    ended = {"note": note, "failures": 0, "unfinished": 0}
    nothing_new = IssueRow.requests == issue.requests
    cleared = {} if state in ("failed", "locked") else {"quotes_removed_text": False}
    with context.database.begin() as session:
        if update_if_held(session, issue, nothing_new, state=state, due_at=None, **ended, **cleared):
            return
        update_if_held(session, issue, due_at=now(), **ended)
    _ask_again(context, issue)


def _ask_again(context: Context, issue: IssueRow) -> None:
    """The record changed while we wrote, or a write of ours may have landed on a later task's."""
    with context.database.begin() as session:
        request_publishing(session, issue.id)
    context.send(TaskCall(PUBLISH, issue.id))


class LostLeaseError(Exception):
    """Another task is publishing this issue."""


class Publication:
    def __init__(self, context: Context, issue: IssueRow, remote: RemoteRepository) -> None:
        self._context = context
        self._database = context.database
        self._issue = issue
        self._remote = remote
        self._has_posted = False
        self._thread: IssueThread = remote.thread(issue.number, self._before_write)
        self._remover: IssueThread = remote.thread(issue.number, self._before_removal)

    def remove_quotes(self) -> None:
        """Make the only writes that pass a pause: those that take removed text out of our comments."""
        issue, ours = self._issue, self._thread.ours_among(self._thread.comments())
        with self._database() as session:
            notices = owed_notices(session, issue.id)
        self._delete_replies([notice for notice in notices if not notice.content], ours)
        if issue.quotes_removed_text:
            self._withdraw_quotes(ours)
            with self._database.begin() as session:  # once withdrawn, the comment has nothing more to lose
                update_if_held(session, issue, quotes_removed_text=False)

    def run(self, shown: EventIssue) -> tuple[IssueState, str | None]:
        """The state that the issue is left in, and why."""
        issue = self._issue
        config = refresh_config(self._context, issue.repository, self._remote)
        comments = list(self._thread.comments())
        if self._has_missed_an_event(shown, comments):
            resync_issue(self._context, issue, shown)
        with self._database.begin() as session:
            if config.shadow and not (issue.commented_at or issue.shadowed):
                note_shadow_verdict(session, issue.id)
            current = session.get_one(IssueRow, issue.id)
            comment_context = load_comment_context(session, issue, self._context.settings)
            notices = owed_notices(session, issue.id)
        record_shadow_verdicts(self._database, self._context.settings)
        ours = self._thread.ours_among(comments)
        self._delete_replies([notice for notice in notices if not notice.content], ours)
        notices = [notice for notice in notices if notice.content]
        mistake = issue.repository.config_mistake
        is_shadowed = current.shadowed and not (
            comment_context.command_state.retracted and issue.commented_at
        )
        if current.quotes_removed_text and (mistake or config.shadow or shown.locked or is_shadowed):
            self._withdraw_quotes(ours)
        if mistake:
            self._tell_of_mistake(mistake, [notice for notice in notices if notice.addressee], ours, shown)
            return "held", "the repository's configuration has a mistake"
        if config.shadow:
            self._settle(*notices)
            return "shadow", None
        if shown.locked:
            return "locked", LOCKED
        self._send([notice for notice in notices if notice.addressee], ours)
        self._delete_doubles(ours)
        if is_shadowed:
            self._settle(*notices)
            return "shadow", None
        if shown.state != "open" and not (issue.commented_at or VERDICT in ours or issue.wanted_while_closed):
            self._settle(*notices)
            return "quiet", "the issue was closed before its verdict"
        self._speak(
            comment_context, config, shown, ours, [notice for notice in notices if not notice.addressee]
        )
        self._closing(current, comments).advance(comment_context, shown, config.close_fixed_after_days)
        # An earlier attempt may have posted too, and GitHub been slow to list it. So look once more.
        unsure = self._has_posted and (issue.failures > 0 or issue.unfinished > 1)
        return "publishing" if unsure else "published", None

    def _speak(
        self,
        comment_context: CommentContext,
        config: RepositoryConfig,
        shown: EventIssue,
        ours: dict[str, list[EventComment]],
        news: list[NoticeRow],
    ) -> None:
        issue = self._issue
        if comment_context.has_anything_to_say:
            self._put_verdict(comment_context, ours[VERDICT][0] if VERDICT in ours else None)
        if comment_context.command_state.retracted or not comment_context.command_state.muted:
            names = config.label_names(self._context.settings.labels)
            wanted = comment_context.labels(names)
            self._adopt_labels(shown.labels, {*names.values()} - {*wanted})
            put_labels(self._database, self._thread, issue.id, shown.labels, wanted)
        # A sweep's news is addressed to nobody. It points to the verdict, so it comes after it.
        if comment_context.command_state.muted or comment_context.command_state.retracted:
            self._settle(*news)
        else:
            self._send(news, ours)

    def _adopt_labels(self, shown: Sequence[Label], unwanted: set[str]) -> None:
        """An erasure, a transfer or a restore loses the record of which labels we added. GitHub has it."""
        with self._database() as session:
            recorded = label_states(session, self._issue.id)
        unknown = {label.name.lower() for label in shown} - recorded.keys()
        if doubtful := unknown & {name.lower() for name in unwanted}:
            ours = doubtful & self._thread.labels_that_we_added()
            with self._database.begin() as session:
                note_labels(session, self._issue.id, ours, "ours")

    def _has_missed_an_event(self, shown: EventIssue, comments: list[EventComment]) -> bool:
        """It may be lost or still on its way, and what it took back must not be posted meanwhile."""
        issue = self._issue
        with self._database() as session:
            earlier = commands_of(session, issue.id)
        unheard = unheard_commands(comments, earlier, cache(self._remote.is_maintainer))
        if any(command.verb in STOPS for _, _, command in unheard):
            return True
        if (shown.title, shown.body or "") != (issue.title, issue.body):
            return True
        return (
            issue.comment_digests is None or not issue.comment_digests.items() <= digests_of(comments).items()
        )

    def _delete_doubles(self, ours: dict[str, list[EventComment]]) -> None:
        """A second one is possible only if GitHub was slow to list the first."""
        for comments in ours.values():
            for extra in comments[1:]:
                self._thread.delete(extra.id)

    def _delete_replies(self, notices: list[NoticeRow], ours: dict[str, list[EventComment]]) -> None:
        for notice in notices:
            for reply in ours.pop(notice.key, []):
                self._remover.delete(reply.id)
            self._settle(notice)

    def _withdraw_quotes(self, ours: dict[str, list[EventComment]]) -> None:
        """The one write that is owed even where the bot keeps quiet."""
        body = marked(WITHDRAWN, VERDICT)
        for comment in ours.get(VERDICT, []):
            if comment.body != body:
                self._remover.edit(comment.id, body)
        if VERDICT not in ours and self._issue.comment_id:  # GitHub may not list it yet
            self._remover.edit(self._issue.comment_id, body)

    def _tell_of_mistake(
        self, mistake: str, notices: list[NoticeRow], ours: dict[str, list[EventComment]], shown: EventIssue
    ) -> None:
        """In place of the answers to commands, once for each person and mistake."""
        for person in dict.fromkeys(str(notice.addressee) for notice in notices):
            reply = config_notice(person, mistake)
            if reply.key not in ours and not shown.locked:
                self._post(marked(reply.content, reply.key))
        self._settle(*notices)

    def _send(self, notices: list[NoticeRow], ours: dict[str, list[EventComment]]) -> None:
        for notice in notices:
            if notice.reacts_to:
                self._thread.react(notice.reacts_to, notice.content)
            elif notice.key not in ours:
                self._post(marked(notice.content, notice.key))
            self._settle(notice)

    def _put_verdict(self, comment_context: CommentContext, listed: EventComment | None) -> None:
        body = marked(
            compose_comment(comment_context, self._context.settings.page_of(comment_context.source)), VERDICT
        )
        # One that we know of and GitHub doesn't list is deleted, or else too new.
        comment_id = listed.id if listed else self._issue.comment_id
        is_current = listed is not None and listed.body == body
        if not is_current and not (comment_id and self._thread.edit(comment_id, body)):
            comment_id = self._post(body) if comment_context.deserves_new_comment else None
        with self._database.begin() as session:
            forget_quotes(session, self._issue)
            if comment_id != self._issue.comment_id:
                first = func.coalesce(IssueRow.commented_at, now())
                update_if(session, IssueRow, self._issue.id, comment_id=comment_id, commented_at=first)

    def _closing(self, issue: IssueRow, comments: list[EventComment]) -> Closing:
        def save(state: ClosingState | None, closes_at: datetime | None) -> None:
            values = {"closing": state, "closes_at": closes_at, "announcement_id": closing.announcement_id}
            with self._database.begin() as session:  # an event may have brought an objection meanwhile
                update_if(session, IssueRow, issue.id, IssueRow.closing.is_distinct_from("kept"), **values)

        closing = Closing(
            state=issue.closing,
            closes_at=issue.closes_at,
            now=now(),
            thread=self._thread,
            comments=comments,
            post=self._post,
            save=save,
            announcement_id=issue.announcement_id,
            verdict_digests=issue.verdict_digests,
        )
        return closing

    def _post(self, body: str) -> int:
        self._has_posted = True
        return self._thread.post(body)

    def _settle(self, *notices: NoticeRow) -> None:
        with self._database.begin() as session:
            for notice in notices:  # unless it was withdrawn meanwhile, and so is owed its deletion
                same = update(NoticeRow).filter_by(id=notice.id, content=notice.content)
                session.execute(same.values(owed=False))

    def _before_write(self) -> None:
        with self._database() as session:
            if is_paused(session):
                raise NotYetError(0)
        self._before_removal()

    def _before_removal(self) -> None:
        settings = self._context.settings
        with self._database.begin() as session:
            # Long reading may have outlasted the lease, and then another task is about to write.
            if not update_if_held(session, self._issue, due_at=after(settings.task_lease_seconds)):
                raise LostLeaseError
            reserve_write(session, self._issue.repository.installation_id, settings)


def put_labels(
    database: Database, thread: IssueThread, issue_id: int, shown: Sequence[Label], wanted: Sequence[str]
) -> None:
    present = {label.name.lower(): label.name for label in shown}
    with database.begin() as session:
        for key, state in label_states(session, issue_id).items():
            if key in present:
                note_labels(session, issue_id, [key], "ours")
            elif state == "ours":  # someone took it off, whether or not we heard of it
                note_labels(session, issue_id, [key], "refused")
            else:
                forget_label(session, issue_id, key)
        stale, missing = label_changes(present, wanted, label_states(session, issue_id))
        note_labels(session, issue_id, stale, "removing")
        note_labels(session, issue_id, missing, "adding")
    for key in stale:
        thread.remove_label(present[key])
        with database.begin() as session:
            forget_label(session, issue_id, key)
    if missing:
        thread.add_labels(missing)
        with database.begin() as session:
            note_labels(session, issue_id, missing, "ours")
