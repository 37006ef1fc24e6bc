"""One pass over an issue on GitHub, which writes whatever differs from our record."""

from sqlalchemy import func, update

from bot.github.events import EventComment, EventIssue
from bot.github.repository import RemoteRepository
from bot.github.thread import VERDICT, IssueThread, marked
from bot.posting.comment import compose_comment
from bot.posting.standing import Standing
from bot.store.columns import after, now
from bot.store.commands import owed_notices
from bot.store.issues import rename_repository
from bot.store.marks import is_paused
from bot.store.pace import count_write
from bot.store.standing import standing_of
from bot.store.tables import IssueRow, IssueState, NoticeRow
from bot.store.work import change, change_if_held
from bot.tasks.configs import refresh_config
from bot.tasks.context import Context
from bot.tasks.labelling import put_labels
from bot.tasks.visits import NotYetError

LOCKED = "the issue is locked"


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

    def run(self) -> tuple[IssueState, str | None]:
        """The state that the issue is left in, and why."""
        issue = self._issue
        config = refresh_config(self._context, issue.repository, self._remote)
        with self._database() as session:
            standing, notices = (
                standing_of(session, issue, self._context.settings),
                owed_notices(session, issue.id),
            )
        if config.shadow:
            self._settle(*notices)
            return "shadow", None
        shown = self._thread.look()
        if new_place := self._new_place(shown):
            return "gone", f"the issue was transferred to {new_place}"
        if shown.locked:
            return "locked", LOCKED
        ours = self._thread.our_comments()
        self._send([each for each in notices if each.addressee], ours)
        for comments in ours.values():  # a second one is possible only if GitHub was slow to list the first
            for extra in comments[1:]:
                self._thread.delete(extra.id)
        if standing.has_anything_to_say:
            self._put_verdict(standing, ours[VERDICT][0] if VERDICT in ours else None)
        if standing.steering.retracted or not standing.steering.muted:
            wanted = standing.labels(config.label_names(self._context.settings.labels))
            put_labels(self._database, self._thread, issue.id, shown.labels, wanted)
        # A sweep's news is addressed to nobody. It points to the verdict, so it comes after it.
        news = [each for each in notices if not each.addressee]
        if standing.steering.muted or standing.steering.retracted:
            self._settle(*news)
        else:
            self._send(news, ours)
        # An earlier attempt may have posted too, and GitHub been slow to list it. So look once more.
        unsure = self._has_posted and (issue.failures > 0 or issue.unfinished > 1)
        return "publishing" if unsure else "published", None

    def _new_place(self, shown: EventIssue) -> str | None:
        issue = self._issue
        repository = "/".join((shown.repository_url or issue.repository.name).split("/")[-2:])
        place = f"{repository}#{shown.number}"
        if place.lower() == issue.source.lower():
            return None
        if shown.id is not None and shown.id == issue.github_id:
            with self._database.begin() as session:
                renamed = rename_repository(session, issue.repository.name, repository)
            if renamed:
                raise NotYetError(0)
        return place

    def _send(self, notices: list[NoticeRow], ours: dict[str, list[EventComment]]) -> None:
        for notice in notices:
            if notice.reacts_to:
                self._thread.react(notice.reacts_to, notice.content)
            elif notice.key not in ours:
                self._post(marked(notice.content, notice.key))
            self._settle(notice)

    def _put_verdict(self, standing: Standing, listed: EventComment | None) -> None:
        body = marked(compose_comment(standing, self._context.settings.page_of(standing.source)), VERDICT)
        # One that we know of and GitHub doesn't list is deleted, or else too new.
        comment_id = listed.id if listed else self._issue.comment_id
        is_current = listed is not None and listed.body == body
        if not is_current and not (comment_id and self._thread.edit(comment_id, body)):
            comment_id = self._post(body) if standing.deserves_new_comment else None
        if comment_id != self._issue.comment_id:
            with self._database.begin() as session:
                first = func.coalesce(IssueRow.commented_at, now())
                change(session, IssueRow, self._issue.id, comment_id=comment_id, commented_at=first)

    def _post(self, body: str) -> int:
        self._has_posted = True
        return self._thread.post(body)

    def _settle(self, *notices: NoticeRow) -> None:
        with self._database.begin() as session:
            session.execute(
                update(NoticeRow).where(NoticeRow.id.in_([each.id for each in notices])).values(owed=False)
            )

    def _before_write(self) -> None:
        settings = self._context.settings
        with self._database.begin() as session:
            # Long reading may have outlasted the lease, and then another task is about to write.
            if not change_if_held(session, self._issue, due_at=after(settings.task_lease_seconds)):
                raise LostLeaseError
            if is_paused(session):
                raise NotYetError(0)
            if wait := count_write(session, self._issue.repository.installation_id, settings):
                raise NotYetError(wait)
