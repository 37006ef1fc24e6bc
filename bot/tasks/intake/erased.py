"""Events on an issue that was erased, and on others where our comment has outlasted its record."""

from sqlalchemy import delete

from bot.commands.command import Command, RunCommand
from bot.commands.parser import parse_comment
from bot.commands.table import starts_job
from bot.github.events import IssueEvent
from bot.github.thread import VERDICT, marked
from bot.policy.quotes import Quotes
from bot.store.issues import find_issue
from bot.store.maintenance import erase_issues, is_erased, keep_erased
from bot.store.operating_tables import ErasedIssueRow
from bot.store.orphans import add_orphan, find_orphan
from bot.store.tables import IssueRow, RepositoryRow
from bot.tasks.context import Context
from bot.tasks.dispatch import TEND, TaskCall
from bot.tasks.github_calls import reserve_write, visit
from bot.writing.app_comment import WITHDRAWN

SHORTEST_QUOTE = 8  # characters of a line; any comment may hold a shorter one by chance


def stays_erased(context: Context, repository: RepositoryRow, event: IssueEvent) -> bool:
    """Nothing is stored of an erased issue, until someone asks for a run."""
    with context.database.begin() as session:
        if not is_erased(session, event):
            return False
    if event.new_issue and event.new_issue.id:  # its `opened` may have come first
        with context.database.begin() as session:
            keep_erased(session, [event.new_issue.id])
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
    commands = [said for said in parse_comment(comment.body or "") if isinstance(said, Command)]
    if not any(map(starts_job, commands)):
        return False
    if comment.author == event.issue.author and any(isinstance(said, RunCommand) for said in commands):
        return True
    with visit(context, repository) as remote:
        return remote.is_maintainer(comment.author)


def tend_if_orphaned(context: Context, repository: RepositoryRow, event: IssueEvent) -> None:
    """Have our comments looked after, if the event may take something back and their record is gone."""
    said = parse_comment(event.comment.body or "") if event.comment and not event.comment.is_by_bot else []
    retracts = any(each.verb == "retract" for each in said)
    if not (retracts or event.action in ("edited", "deleted", "transferred")):
        return
    with context.database.begin() as session:
        retracts_erased = retracts and is_erased(session, event)
        if not (retracts_erased or find_orphan(session, repository.id, event.issue.number)):
            return
        row = add_orphan(session, repository.id, event.issue.number, event.issue.id, Quotes())
    context.send(TaskCall(TEND, row.id))


def withdraw_if_quoted(context: Context, repository: RepositoryRow, event: IssueEvent) -> None:
    """Compare our comment with the edit itself, where no job tells what it quotes, as after a restore."""
    if not event.issue.comments or event.ends_issue or (event.comment and event.comment.is_by_bot):
        return
    body = (event.comment or event.issue).body or ""
    before, after = (body, "") if event.action == "deleted" else (event.former_body or "", body)
    lines = {line.lstrip(">.+ \t").strip() for line in before.splitlines()}  # without prompts
    removed = [line for line in lines if len(line) >= SHORTEST_QUOTE and line not in after]
    if not removed:
        return
    with context.database() as session:
        issue = find_issue(session, repository.name, event.issue.number)
    if issue and issue.commented_at:
        return

    def before_write() -> None:
        with context.database.begin() as session:
            reserve_write(session, repository.installation_id, context.settings)

    with visit(context, repository) as remote:
        thread = remote.thread(event.issue.number, before_write)
        for comment in thread.ours_among(thread.comments()).get(VERDICT, []):
            if any(line in (comment.body or "") for line in removed):
                thread.edit(comment.id, marked(WITHDRAWN, VERDICT))
