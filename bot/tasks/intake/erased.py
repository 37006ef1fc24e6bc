"""Events on an issue that the operator has erased. They store nothing, unless someone asks for a run."""

from sqlalchemy import delete

from bot.commands.command import ParseMistake, RunCommand
from bot.commands.parser import parse_comment
from bot.github.events import IssueEvent
from bot.github.thread import VERDICT, marked
from bot.store.marks import count_write, is_paused
from bot.store.operating_tables import ErasedIssueRow
from bot.store.tables import RepositoryRow
from bot.tasks.context import Context
from bot.tasks.github_calls import NotYetError, visit
from bot.writing.app_comment import WITHDRAWN

SHORTEST_QUOTE = 8  # characters of a line; any comment may hold a shorter one by chance


def stays_erased(context: Context, repository: RepositoryRow, event: IssueEvent) -> bool:
    with context.database() as session:
        if not (event.issue.id and session.get(ErasedIssueRow, event.issue.id)):
            return False
    _withdraw_if_quoted(context, repository, event)
    if not _asks_for_the_bot(context, repository, event):
        return True
    with context.database.begin() as session:
        session.execute(delete(ErasedIssueRow).filter_by(github_id=event.issue.id))
    return False


def _asks_for_the_bot(context: Context, repository: RepositoryRow, event: IssueEvent) -> bool:
    comment = event.comment
    if not (comment and comment.author and event.action == "created"):
        return False
    commands = [said for said in parse_comment(comment.body or "") if not isinstance(said, ParseMistake)]
    if not commands:
        return False
    if comment.author == event.issue.author and any(isinstance(said, RunCommand) for said in commands):
        return True
    with visit(context, repository) as remote:
        return remote.is_maintainer(comment.author)


def _withdraw_if_quoted(context: Context, repository: RepositoryRow, event: IssueEvent) -> None:
    """Our comment outlasts the erasure, but not the removal of a line that it quotes."""
    body = (event.comment or event.issue).body or ""
    before, after = (body, "") if event.action == "deleted" else (event.former_body or "", body)
    lines = {line.strip() for line in before.splitlines()}
    removed = [line for line in lines if len(line) >= SHORTEST_QUOTE and line not in after]
    if not removed or event.ends_issue:
        return

    def before_write() -> None:
        with context.database.begin() as session:
            if is_paused(session):
                raise NotYetError(context.settings.retry_seconds)
            if wait := count_write(session, repository.installation_id, context.settings):
                raise NotYetError(wait)

    with visit(context, repository) as remote:
        thread = remote.thread(event.issue.number, before_write)
        for comment in thread.ours_among(thread.comments()).get(VERDICT, []):
            if any(line in (comment.body or "") for line in removed):
                thread.edit(comment.id, marked(WITHDRAWN, VERDICT))
