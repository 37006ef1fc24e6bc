"""The `publish` task: update an issue's comment, labels and replies on GitHub, then queue its follow-up."""

import logging
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from typing import NamedTuple

from sqlalchemy import exists, func, select, update
from sqlalchemy.orm import Session

from bot.commands.state import apply_commands, requested_follow_ups
from bot.github.api import GitHubError
from bot.github.events import EventComment, EventIssue, Label
from bot.github.repository import RemoteRepository
from bot.github.thread import VERDICT, IssueThread, marked
from bot.policy.closing import Closing
from bot.policy.commands import config_notice
from bot.policy.sweeps import follow_ups_of_a_filed_issue
from bot.policy.text import digests_of
from bot.repository_config import RepositoryConfig
from bot.settings import ServerSettings
from bot.store.columns import now
from bot.store.commands import accepted_commands_in, commands_of, owed_notices
from bot.store.comment_context import load_comment_context
from bot.store.database import Database
from bot.store.follow_ups import (
    candidates,
    follow_up_result_of,
    last_answered_command,
    last_follow_up,
    mentionable_on,
)
from bot.store.issues import forget_label, label_states, request_publishing, set_label_states
from bot.store.jobs import finish, latest_job, mark_shadowed, verdict_job
from bot.store.journal import record_shadow_verdicts
from bot.store.leases import Priority
from bot.store.marks import is_paused
from bot.store.orphans import forget_quotes, owes_removal
from bot.store.tables import ACTIVE, ChangeRow, IssueRow, IssueState, JobRow, NoticeRow
from bot.store.work import acquire, update_if, update_if_held
from bot.tasks.dispatch import PUBLISH, Context, TaskCall, wake
from bot.tasks.github_calls import (
    LostLeaseError,
    NotYetError,
    delete_duplicate_comments,
    end_attempt,
    open_remote,
    postpone,
    prepare_write,
    raise_if_paused,
    refresh_config,
    schedule_retry,
    update_comment,
)
from bot.tasks.intake.commands import STOPS, unrecorded_commands
from bot.tasks.intake.issue_event import erase_gone_issue, resync_issue
from bot.tasks.repository_sync import IssueGoneError, fetch_current_issue, try_to_confirm
from bot.writing.app_comment import WITHDRAWN, compose_comment
from bot.writing.comment_context import ClosingState, CommentContext
from bot.writing.labels import label_changes
from workers.follow_ups.duplicates import duplicates_among
from workers.follow_ups.steps import could_find_something, skip_reason, unanswered
from workers.schema.follow_up import FollowUpRequest
from workers.schema.triage import Findings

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
        _publish_again(context, issue)
        return
    except IssueGoneError as gone:
        erase_gone_issue(context, issue, gone)
        return
    except NotYetError as wait:
        postpone(context, issue, wait.seconds)
        return
    except GitHubError as error:
        if not error.is_locked and schedule_retry(context, issue, name, error):
            return
        state, note = ("locked", LOCKED) if error.is_locked else ("failed", str(error))
    if state == "publishing":
        postpone(context, issue, context.settings.retry_seconds, failures=0, note=None)
        return
    if note:
        log.log(logging.ERROR if state == "failed" else logging.WARNING, "%s: not published: %s", name, note)
    else:
        log.info("%s: %s", name, state)
    _finish(context, issue, state, note)


def _finish(context: Context, issue: IssueRow, state: IssueState, note: str | None) -> None:
    """Store the state in which the attempt left the issue, and start the work that comes next."""
    if state in ("published", "shadow"):
        queue_follow_up(context, issue.id)
    cleared = {} if state in ("failed", "locked") else {"quotes_removed_text": False}
    if end_attempt(context, issue, note, state=state, **cleared) != "done":
        _publish_again(context, issue)
    if state == "published" and not (issue.repository.private or issue.repository.confirmed_at):
        try_to_confirm(context, issue.repository_id)  # so that other repositories' comments may name it


def _attempt(context: Context, issue: IssueRow, *, paused: bool) -> tuple[IssueState, str | None]:
    if issue.unfinished > context.settings.max_attempts:
        return "failed", "each attempt to publish broke"
    if not context.settings.serves(issue.repository.name):
        return "failed", "its owner is no longer among those served"
    shown = fetch_current_issue(context, issue)
    with open_remote(context, issue.repository) as remote:
        publication = Publication(context, issue, remote)
        if paused:
            publication.remove_quotes()
            raise NotYetError(0)  # the rest waits for the end of the pause
        return publication.run(shown)


def _publish_again(context: Context, issue: IssueRow) -> None:
    """Publish once more, because the issue changed meanwhile or we may have overwritten a newer comment."""
    with context.database.begin() as session:
        request_publishing(session, issue.id)
    context.send(TaskCall(PUBLISH, issue.id))


class Publication:
    """One attempt to make an issue's comments and labels on GitHub match the database."""

    def __init__(self, context: Context, issue: IssueRow, remote: RemoteRepository) -> None:
        self._context = context
        self._database = context.database
        self._issue = issue
        self._remote = remote
        self._has_posted = False
        self._thread: IssueThread = remote.thread(issue.number, self._before_write)
        self._removal_thread: IssueThread = remote.thread(issue.number, self._before_removal)

    def remove_quotes(self) -> None:
        """Take removed text out of our comments. These are the only writes allowed during a pause."""
        issue, ours = self._issue, self._thread.ours_among(self._thread.comments())
        with self._database() as session:
            notices = owed_notices(session, issue.id)
        self._delete_replies([notice for notice in notices if not notice.content], ours)
        if issue.quotes_removed_text:
            self._withdraw_quotes(ours)
            with self._database.begin() as session:  # once withdrawn, the comment has nothing more to lose
                update_if_held(session, issue, quotes_removed_text=False)

    def run(self, shown: EventIssue) -> tuple[IssueState, str | None]:
        """Make all the writes that are due. Return the issue's new state, and a note if one is needed."""
        issue = self._issue
        config = refresh_config(self._context, issue.repository, self._remote)
        comments = list(self._thread.comments())
        if self._has_missed_an_event(shown, comments):
            resync_issue(self._context, issue, shown)
        with self._database.begin() as session:
            if config.shadow and not (issue.commented_at or issue.shadowed):
                mark_shadowed(session, issue.id)
            current = session.get_one(IssueRow, issue.id)
            comment_context = load_comment_context(session, issue, self._context.settings)
            notices = owed_notices(session, issue.id)
        record_shadow_verdicts(self._database, self._context.settings)
        ours = self._thread.ours_among(comments)
        self._delete_replies([notice for notice in notices if not notice.content], ours)
        notices = [notice for notice in notices if notice.content]
        answers = [notice for notice in notices if notice.addressee]
        news = [notice for notice in notices if not notice.addressee]
        mistake = issue.repository.config_mistake
        must_retract = comment_context.command_state.retracted and issue.commented_at
        is_shadowed = current.shadowed and not must_retract
        if current.quotes_removed_text and (mistake or config.shadow or shown.locked or is_shadowed):
            self._withdraw_quotes(ours)
        if mistake:
            self._report_config_mistake(mistake, answers, ours, shown)
            return "held", "the repository's configuration has a mistake"
        if config.shadow:
            self._mark_handled(*notices)
            return "shadow", None
        if shown.locked:
            return "locked", LOCKED
        self._send(answers, ours)
        delete_duplicate_comments(self._thread, ours)
        if is_shadowed:
            self._mark_handled(*notices)
            return "shadow", None
        if shown.state != "open" and not (issue.commented_at or VERDICT in ours or issue.wanted_while_closed):
            self._mark_handled(*notices)
            return "quiet", "the issue was closed before its verdict"
        self._put_verdict_and_labels(comment_context, config, shown, ours)
        # A sweep's news points to the verdict, so it is posted after it.
        if comment_context.command_state.muted or comment_context.command_state.retracted:
            self._mark_handled(*news)
        else:
            self._send(news, ours)
        self._closing(current, comments).advance(comment_context, shown, config.close_fixed_after_days)
        # An earlier attempt may have posted too, and GitHub been slow to list it. So look once more.
        may_have_posted_twice = self._has_posted and (issue.failures > 0 or issue.unfinished > 1)
        return "publishing" if may_have_posted_twice else "published", None

    def _put_verdict_and_labels(
        self,
        comment_context: CommentContext,
        config: RepositoryConfig,
        shown: EventIssue,
        ours: dict[str, list[EventComment]],
    ) -> None:
        if comment_context.has_anything_to_say:
            self._put_verdict(comment_context, ours[VERDICT][0] if VERDICT in ours else None)
        if comment_context.command_state.retracted or not comment_context.command_state.muted:
            names = config.label_names(self._context.settings.labels)
            wanted = comment_context.labels(names)
            self._adopt_labels(shown.labels, {*names.values()} - {*wanted})
            put_labels(self._database, self._thread, self._issue.id, shown.labels, wanted)

    def _adopt_labels(self, shown: Sequence[Label], unwanted: set[str]) -> None:
        """Record as ours the untracked `unwanted` labels that GitHub says we added, so that they get removed.

        An erasure, a transfer or a restore loses our own record of them.
        """
        with self._database() as session:
            recorded = label_states(session, self._issue.id)
        unknown = {label.name.lower() for label in shown} - recorded.keys()
        if maybe_ours := unknown & {name.lower() for name in unwanted}:
            ours = maybe_ours & self._thread.labels_that_we_added()
            with self._database.begin() as session:
                set_label_states(session, self._issue.id, ours, "ours")

    def _has_missed_an_event(self, shown: EventIssue, comments: list[EventComment]) -> bool:
        """Return whether GitHub shows an edit, a `mute` or a `retract` that the database lacks."""
        issue = self._issue
        with self._database() as session:
            earlier = commands_of(session, issue.id)
        unheard = unrecorded_commands(comments, earlier, cache(self._remote.is_maintainer))
        if any(command.verb in STOPS for _, _, command in unheard):
            return True
        if (shown.title, shown.body or "") != (issue.title, issue.body):
            return True
        stored = issue.comment_digests
        return stored is None or not stored.items() <= digests_of(comments).items()

    def _delete_replies(self, notices: list[NoticeRow], ours: dict[str, list[EventComment]]) -> None:
        for notice in notices:
            for reply in ours.pop(notice.key, []):
                self._removal_thread.delete(reply.id)
            self._mark_handled(notice)

    def _withdraw_quotes(self, ours: dict[str, list[EventComment]]) -> None:
        """Replace our verdict comment with the WITHDRAWN text, even during a pause or in shadow mode."""
        body = marked(WITHDRAWN, VERDICT)
        for comment in ours.get(VERDICT, []):
            if comment.body != body:
                self._removal_thread.edit(comment.id, body)
        if VERDICT not in ours and self._issue.comment_id:  # GitHub may not list it yet
            self._removal_thread.edit(self._issue.comment_id, body)

    def _report_config_mistake(
        self, mistake: str, notices: list[NoticeRow], ours: dict[str, list[EventComment]], shown: EventIssue
    ) -> None:
        """Answer commands with the configuration's mistake, once for each person and mistake."""
        for person in dict.fromkeys(str(notice.addressee) for notice in notices):
            reply = config_notice(person, mistake)
            if reply.key not in ours and not shown.locked:
                self._post(marked(reply.content, reply.key))
        self._mark_handled(*notices)

    def _send(self, notices: list[NoticeRow], ours: dict[str, list[EventComment]]) -> None:
        for notice in notices:
            if notice.reacts_to:
                self._thread.react(notice.reacts_to, notice.content)
            elif notice.key not in ours:
                self._post(marked(notice.content, notice.key))
            self._mark_handled(notice)

    def _put_verdict(self, comment_context: CommentContext, listed: EventComment | None) -> None:
        page = self._context.settings.page_of(comment_context.source)
        body = marked(compose_comment(comment_context, page), VERDICT)
        comment_id = update_comment(self._thread, body, listed, self._issue.comment_id)
        if comment_id is None and comment_context.deserves_new_comment:
            comment_id = self._post(body)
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

    def _mark_handled(self, *notices: NoticeRow) -> None:
        with self._database.begin() as session:
            for notice in notices:  # skip one that was emptied meanwhile, as it must still be deleted
                same = update(NoticeRow).filter_by(id=notice.id, content=notice.content)
                session.execute(same.values(owed=False))

    def _before_write(self) -> None:
        raise_if_paused(self._context)
        self._before_removal()

    def _before_removal(self) -> None:
        prepare_write(self._context, self._issue, self._issue.repository.installation_id)


def put_labels(
    database: Database, thread: IssueThread, issue_id: int, shown: Sequence[Label], wanted: Sequence[str]
) -> None:
    present = {label.name.lower(): label.name for label in shown}
    with database.begin() as session:
        for key, state in label_states(session, issue_id).items():
            if key in present:
                set_label_states(session, issue_id, [key], "ours")
            elif state == "ours":  # a person removed it, so never add it again
                set_label_states(session, issue_id, [key], "refused")
            else:
                forget_label(session, issue_id, key)
        stale, missing = label_changes(present, wanted, label_states(session, issue_id))
        set_label_states(session, issue_id, stale, "removing")
        set_label_states(session, issue_id, missing, "adding")
    for key in stale:
        thread.remove_label(present[key])
        with database.begin() as session:
            forget_label(session, issue_id, key)
    if missing:
        thread.add_labels(missing)
        with database.begin() as session:
            set_label_states(session, issue_id, missing, "ours")


class PendingFollowUp(NamedTuple):
    row: JobRow
    request: FollowUpRequest
    findings: Findings
    revision: int  # the issue's revision when this was decided


def queue_follow_up(context: Context, issue_id: int) -> None:
    """Queue the verdict's follow-up job, if one is due. It comes after the comment so as not to delay it."""
    # The search for duplicates reads many verdicts, so it holds no lock.
    with context.database() as session:
        pending = _pending_follow_up(session, issue_id, context.settings)
    if pending is None:
        return
    row = pending.row
    with context.database.begin() as session:
        unchanged = IssueRow.revision == pending.revision
        locked = update_if(session, IssueRow, issue_id, unchanged, revision=pending.revision)
        if not locked or _has_active_job(session, issue_id):
            request_publishing(session, issue_id)  # an event got in between, so decide again after that
            return
        session.add(row)
        session.flush()
        if reason := skip_reason(pending.findings):
            so_far = follow_up_result_of(session, session.get_one(JobRow, row.follows))
            finish(session, row, unanswered(pending.request, so_far, reason))
    if row.device and row.state == "queued":
        context.send(wake(row.device))


def _pending_follow_up(session: Session, issue_id: int, settings: ServerSettings) -> PendingFollowUp | None:
    issue, verdict = session.get(IssueRow, issue_id), verdict_job(session, issue_id)
    commands = commands_of(session, issue_id)
    accepted_commands = accepted_commands_in(commands)
    if issue is None or verdict is None or verdict.text_state == "removed":
        return None
    if apply_commands(accepted_commands).halted or _has_active_job(session, issue_id):
        return None
    asked = requested_follow_ups(accepted_commands, last_answered_command(session, verdict))
    defaults = RepositoryConfig.model_validate(issue.repository.config or {}).follow_ups
    if session.scalar(select(exists().where(ChangeRow.issue_id == issue_id, ChangeRow.kind == "regression"))):
        defaults = follow_ups_of_a_filed_issue(defaults)
    unasked = [] if last_follow_up(session, verdict) else defaults
    findings = Findings.model_validate(verdict.findings)
    relatives = []
    if "duplicates" in (*asked.asked, *unasked) and not skip_reason(findings):
        others = mentionable_on(issue, settings) & (IssueRow.id != issue_id)
        relatives = duplicates_among(findings, candidates(session, findings, others))
    requested = FollowUpRequest(
        asked=asked.asked,
        unasked=[
            step
            for step in unasked
            if could_find_something(step, findings) and (relatives or step != "duplicates")
        ],
        pull_requests=[request.of(issue.repository.name) for request in asked.pull_requests],
        relatives=relatives,
    )
    if not requested:
        return None
    row = JobRow(
        issue_id=issue_id,
        delivery=verdict.delivery,
        requester=accepted_commands[-1].author if asked else verdict.requester,
        priority=int(Priority.ASKED_FOLLOW_UP if asked else Priority.FOLLOW_UP),
        report=verdict.report,
        job=verdict.job,
        device=findings.baseline.device if findings.baseline else None,
        follows=verdict.id,
        wishes=requested.model_dump(mode="json"),
        heard=max((command.id for command in commands), default=0),
    )
    return PendingFollowUp(row, requested, findings, issue.revision)


def _has_active_job(session: Session, issue_id: int) -> bool:
    active = exists().where(JobRow.issue_id == issue_id, JobRow.state.in_(ACTIVE))
    return bool(session.scalar(select(active)))
