"""Storing orphans (erased or transferred issues that still have our comments), and listing stale quotes."""

from sqlalchemy import ColumnElement, Select, exists, func, select, update
from sqlalchemy.orm import Session

from bot.policy.text import ISSUE, Quotes, issue_digest, line_digests, quoted_lines
from bot.reading.report import Report
from bot.store.columns import now
from bot.store.commands import commands_of
from bot.store.tables import IssueRow, JobRow, NoticeRow, OrphanRow, RepositoryRow
from bot.store.work import insert
from workers.schema.triage import Job


def quotes_of(session: Session, issue: IssueRow) -> Quotes | None:
    """Return digests of the text that our comments on the issue may quote, or None if we can't have any."""
    commands = commands_of(session, issue.id)
    if issue.state == "gone" or not (issue.taken_up_at or commands):
        return None
    jobs = select(JobRow.report, JobRow.job).filter_by(issue_id=issue.id, follows=None)
    lines: set[str] = set()
    for report, job in session.execute(jobs.where(JobRow.text_state != "removed")):
        lines |= quoted_lines(Report.model_validate(report), job and Job.model_validate(job))
    texts = {**(issue.comment_digests or {}), ISSUE: issue_digest(issue.title, issue.body)}
    return Quotes(
        is_removed=issue.quotes_removed_text,
        lines=line_digests(lines),
        texts=frozenset(texts.items()),
        command_comments=frozenset(row.comment_id for row in commands if row.command),
    )


def find_orphan(session: Session, repository_id: int, number: int) -> OrphanRow | None:
    query = select(OrphanRow).filter_by(repository_id=repository_id, number=number)
    return session.scalar(query.with_for_update().execution_options(populate_existing=True))


def add_orphan(
    session: Session, repository_id: int, number: int, github_id: int | None, quotes: Quotes
) -> OrphanRow:
    """Create the issue's orphan row or add `quotes` to it, and ask for it to be compared with GitHub."""
    place = {"repository_id": repository_id, "number": number}
    session.execute(insert(session, OrphanRow).values(quotes={}, **place).on_conflict_do_nothing())
    row = find_orphan(session, repository_id, number)
    assert row
    row.github_id = github_id or row.github_id
    row.quotes = Quotes.model_validate(row.quotes).merged(quotes).model_dump(mode="json")
    row.state, row.requests, row.due_at = "owed", row.requests + 1, row.due_at or now()
    return row


def orphan_issue(session: Session, issue: IssueRow) -> None:
    """Save digests of what our comments on the issue quote. Call this before deleting the issue's data."""
    if quotes := quotes_of(session, issue):
        add_orphan(session, issue.repository_id, issue.number, issue.github_id, quotes)


def forget_quotes(session: Session, issue: IssueRow) -> None:
    """Clear the quotes of the issue's orphan row. Call this once a new verdict has replaced the comment."""
    orphan = update(OrphanRow).filter_by(repository_id=issue.repository_id, number=issue.number)
    has_record = exists().where(IssueRow.id == issue.id)  # it may just have been erased again
    session.execute(orphan.where(has_record).values(quotes={}))


def reachable_orphans() -> Select[int]:
    return select(OrphanRow.id).join(RepositoryRow).where(RepositoryRow.missing_since.is_(None))


def schedule_rereads(session: Session, count: int) -> list[int]:
    """Mark as due the `count` orphans that were compared with GitHub longest ago, and return their ids."""
    ids = list(session.scalars(reachable_orphans().order_by(OrphanRow.reread_at).limit(count)))
    values = {"reread_at": now(), "due_at": func.coalesce(OrphanRow.due_at, now())}
    session.execute(update(OrphanRow).where(OrphanRow.id.in_(ids)).values(values))
    return ids


def owes_removal() -> ColumnElement[bool]:
    """Return the SQL condition that one of our comments on an issue may still quote removed text."""
    stale_replies = select(NoticeRow.issue_id).where(NoticeRow.owed, NoticeRow.content == "")
    return IssueRow.quotes_removed_text | IssueRow.id.in_(stale_replies)


def owed_removals(session: Session) -> list[tuple[str, str]]:
    """Return, for the operator, each issue where removed text may still be in our comments, and why."""
    unpublished = IssueRow.state.in_(["publishing", "failed", "locked"])
    issues = session.scalars(select(IssueRow).where(unpublished, owes_removal()))
    owed = OrphanRow.id.in_(reachable_orphans().correlate(None)) & OrphanRow.state.in_(["owed", "failed"])
    orphans = session.scalars(select(OrphanRow).where(owed))
    return [
        *(
            (f"{row.source}, removal owed", row.note or "our comment is yet to be rewritten")
            for row in issues
        ),
        *(
            (f"{row.source}, removal owed", row.note or "our comment is yet to be checked for removed text")
            for row in orphans
        ),
    ]
