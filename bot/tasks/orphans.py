"""Handling events on erased issues, and updating our comments on issues whose stored data is gone."""

import logging
from collections.abc import Sequence
from functools import cache, partial
from http import HTTPStatus

from sqlalchemy import delete

from bot.commands.command import Command, RunCommand
from bot.commands.parser import parse_comment
from bot.commands.table import starts_job
from bot.github.api import GitHubError
from bot.github.events import EventComment, EventIssue, IssueEvent
from bot.github.repository import RemoteRepository
from bot.github.thread import VERDICT, marked
from bot.policy.text import Quotes, is_reply_stale, mistake_replies
from bot.store.columns import after, now
from bot.store.issues import find_issue, request_publishing
from bot.store.maintenance import block_erased_ids, erase_issues, is_erased
from bot.store.marks import is_paused
from bot.store.orphans import add_orphan, find_orphan
from bot.store.repositories import find_repository
from bot.store.tables import ErasedIssueRow, IssueRow, OrphanRow, OrphanState, RepositoryRow
from bot.store.work import acquire
from bot.tasks.dispatch import TEND, Context, TaskCall
from bot.tasks.github_calls import (
    NotYetError,
    end_attempt,
    open_remote,
    postpone,
    prepare_write,
    refresh_config,
    reserve_write,
    schedule_retry,
)
from bot.tasks.intake.commands import unrecorded_commands
from bot.writing.app_comment import RETRACTED, WITHDRAWN

log = logging.getLogger(__name__)

# Keep a new orphan this long, so that GitHub lists a comment that we were posting during the erasure.
SETTLED_SECONDS = 3600
SHORTEST_QUOTE = 8  # characters of a line; any comment may hold a shorter one by chance


def update_orphan(context: Context, orphan_id: int) -> None:
    """Update our comments on an erased or transferred issue: withdraw removed quotes, and obey `retract`.

    A pause delays only the retraction. The row is deleted once none of our comments quotes anything.
    """
    with context.database.begin() as session:
        row = acquire(session, OrphanRow, orphan_id, context.settings.task_lease_seconds)
    if row is None:
        return
    if row.unfinished > context.settings.max_attempts:
        _end(context, row, "failed", note="each attempt to check our comment broke")
        return
    try:
        with open_remote(context, row.repository) as remote:
            OrphanUpdate(context, row, remote).run()
    except NotYetError as wait:
        postpone(context, row, wait.seconds)
    except GitHubError as error:
        if error.is_gone:
            _drop(context, row)
        elif not schedule_retry(context, row, row.source, error):
            _give_up(context, row, error)


class OrphanUpdate:
    def __init__(self, context: Context, row: OrphanRow, remote: RemoteRepository) -> None:
        self._context = context
        self._row = row
        self._remote = remote
        self._quotes = Quotes.model_validate(row.quotes)
        before_write = partial(prepare_write, context, row, row.repository.installation_id)
        self._thread = remote.thread(row.number, before_write)

    def run(self) -> None:
        context, row = self._context, self._row
        shown = self._thread.look()
        if shown.id != (row.github_id or shown.id):
            self._follow_transfer(shown)
            return
        comments = list(self._thread.comments())
        ours = self._thread.ours_among(comments)
        verdicts = [each for each in ours.get(VERDICT, []) if not _is_withdrawn_or_retracted(each)]
        if verdicts and self._quotes.lost_text(shown, comments):
            self._rewrite(verdicts, WITHDRAWN)
            verdicts = []
        replies = mistake_replies(ours)
        for key, reply in list(replies.items()):
            if is_reply_stale(key, reply, comments):
                self._thread.delete(replies.pop(key).id)
        if retraction := self._owed_retraction(comments):
            with context.database() as session:
                paused = is_paused(session)
            if paused or self._must_keep_quiet():
                _end(context, row, "held" if paused else "idle")
                return
            self._retract(retraction, shown, ours.get(VERDICT, []))
        may_quote = verdicts and (self._quotes.lines or self._quotes.is_removed)
        if may_quote or replies or row.created_at > after(-SETTLED_SECONDS):
            _end(context, row, "idle")
        else:
            _drop(context, row)

    def _follow_transfer(self, shown: EventIssue) -> None:
        """Move the orphan's row to the issue that GitHub returned, if we know that issue's repository."""
        context, row = self._context, self._row
        is_elsewhere = f"{shown.repository_name}#{shown.number}".lower() != row.source.lower()
        with context.database.begin() as session:
            repository = find_repository(session, shown.repository_name or "") if is_elsewhere else None
            moved = None
            if repository:
                moved = add_orphan(session, repository.id, shown.number, shown.id, self._quotes)
        if moved is None:  # an event may yet tell us of that repository, or of this one's new name
            _end(context, row, "idle")
            return
        _drop(context, row)
        context.send(TaskCall(TEND, moved.id))

    def _owed_retraction(self, comments: Sequence[EventComment]) -> EventComment | None:
        """Return the comment with a maintainer's `retract`, or None if a run was asked for since."""
        if self._recorded_id():
            return None
        commands = unrecorded_commands(comments, [], cache(self._remote.is_maintainer))
        for comment, _, command in reversed(commands):
            if command.verb == "retract":
                return comment
            if starts_job(command):
                return None
        return None

    def _must_keep_quiet(self) -> bool:
        repository = self._row.repository
        config = refresh_config(self._context, repository, self._remote)
        return config.shadow or bool(repository.config_mistake)

    def _retract(self, asked_in: EventComment, shown: EventIssue, verdicts: list[EventComment]) -> None:
        added = self._thread.labels_that_we_added() if shown.labels else set()
        labels = [label.name for label in shown.labels if label.name.lower() in added]
        standing = [each for each in verdicts if each.body != marked(RETRACTED, VERDICT)]
        if labels or standing:
            self._thread.react(asked_in.id, "+1")
        for name in labels:
            self._thread.remove_label(name)
        self._rewrite(standing, RETRACTED)

    def _rewrite(self, verdicts: list[EventComment], text: str) -> None:
        for comment in verdicts:
            self._thread.edit(comment.id, marked(text, VERDICT))
        if issue_id := self._recorded_id():  # we may just have overwritten its new verdict
            with self._context.database.begin() as session:
                request_publishing(session, issue_id)

    def _recorded_id(self) -> int | None:
        """Return the id of the issue's row if the issue has been triaged again, or else None."""
        with self._context.database() as session:
            issue = find_issue(session, self._row.repository.name, self._row.number)
        return issue.id if issue and issue.taken_up_at else None


def _is_withdrawn_or_retracted(comment: EventComment) -> bool:
    return comment.body in (marked(WITHDRAWN, VERDICT), marked(RETRACTED, VERDICT))


def _give_up(context: Context, row: OrphanRow, error: GitHubError) -> None:
    """Stop retrying after an error from GitHub. The periodic reread still visits the row."""
    if error.status == HTTPStatus.NOT_FOUND and not Quotes.model_validate(row.quotes).is_removed:
        _end(context, row, "idle")  # it is out of the App's sight, which is no fault
        return
    log.error("%s: can't check our comment for removed text: %s", row.source, error)
    _end(context, row, "failed", note=str(error))


def _end(context: Context, row: OrphanRow, state: OrphanState, note: str | None = None) -> None:
    due_at = now() if state == "held" else None  # `recover` sends it once the pause is over
    if end_attempt(context, row, note, state=state, due_at=due_at) == "requested-again":
        context.send(TaskCall(TEND, row.id))


def _drop(context: Context, row: OrphanRow) -> None:
    with context.database.begin() as session:
        session.execute(delete(OrphanRow).filter_by(id=row.id, attempt=row.attempt, requests=row.requests))
    _end(context, row, "idle")  # the row still exists if a request came meanwhile


def stays_erased(context: Context, repository: RepositoryRow, event: IssueEvent) -> bool:
    """Return whether to ignore the event because the operator has erased its issue.

    A request for a run from the author or a maintainer ends the erasure. After a transfer, this erases the
    issue in its new place too.
    """
    with context.database.begin() as session:
        if not is_erased(session, event):
            return False
    if event.new_issue and event.new_issue.id:  # its `opened` may have come first
        with context.database.begin() as session:
            block_erased_ids(session, [event.new_issue.id])
            erase_issues(session, IssueRow.github_id == event.new_issue.id)
    if not _asks_for_a_run(context, repository, event):
        return True
    with context.database.begin() as session:
        session.execute(delete(ErasedIssueRow).filter_by(github_id=event.issue.id))
    return False


def _asks_for_a_run(context: Context, repository: RepositoryRow, event: IssueEvent) -> bool:
    comment = event.comment
    if not (comment and comment.author and event.action == "created"):
        return False
    commands = [parsed for parsed in parse_comment(comment.body or "") if isinstance(parsed, Command)]
    if not any(map(starts_job, commands)):
        return False
    if comment.author == event.issue.author and any(isinstance(parsed, RunCommand) for parsed in commands):
        return True
    with open_remote(context, repository) as remote:
        return remote.is_maintainer(comment.author)


def update_if_orphaned(context: Context, repository: RepositoryRow, event: IssueEvent) -> None:
    """If the event edits, deletes, moves or retracts an orphan, send the task that updates its comments."""
    parsed = parse_comment(event.comment.body or "") if event.comment and not event.comment.is_by_bot else []
    retracts = any(each.verb == "retract" for each in parsed)
    if not (retracts or event.action in ("edited", "deleted", "transferred")):
        return
    with context.database.begin() as session:
        retracts_erased = retracts and is_erased(session, event)
        if not (retracts_erased or find_orphan(session, repository.id, event.issue.number)):
            return
        row = add_orphan(session, repository.id, event.issue.number, event.issue.id, Quotes())
    context.send(TaskCall(TEND, row.id))


def withdraw_if_quoted(context: Context, repository: RepositoryRow, event: IssueEvent) -> None:
    """Withdraw a verdict comment that the database lacks, if it quotes a line that the event removes.

    A restore can leave such a comment. The `publish` task handles the known ones.
    """
    if not event.issue.comments or event.ends_issue or (event.comment and event.comment.is_by_bot):
        return
    body = (event.comment or event.issue).body or ""
    old_text, new_text = (body, "") if event.action == "deleted" else (event.former_body or "", body)
    lines = {line.lstrip(">.+ \t").strip() for line in old_text.splitlines()}  # without prompts
    removed = [line for line in lines if len(line) >= SHORTEST_QUOTE and line not in new_text]
    if not removed:
        return
    with context.database() as session:
        issue = find_issue(session, repository.name, event.issue.number)
    if issue and issue.commented_at:
        return

    def before_write() -> None:
        with context.database.begin() as session:
            reserve_write(session, repository.installation_id, context.settings)

    with open_remote(context, repository) as remote:
        thread = remote.thread(event.issue.number, before_write)
        for comment in thread.ours_among(thread.comments()).get(VERDICT, []):
            if any(line in (comment.body or "") for line in removed):
                thread.edit(comment.id, marked(WITHDRAWN, VERDICT))
