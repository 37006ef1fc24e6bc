"""The issues that we took up, and their verdicts."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from bot.reading.report import Report
from bot.store.tables import IssueRow, JobRow
from workers.messages import Findings


def find_issue(session: Session, repository: str, number: int) -> IssueRow | None:
    return session.scalar(select(IssueRow).filter_by(repository=repository, number=number))


def latest_verdict(session: Session, issue_id: int) -> tuple[Report, Findings]:
    query = select(JobRow).filter_by(issue_id=issue_id, state="done").order_by(JobRow.id.desc()).limit(1)
    row = session.scalars(query).one()
    return Report.model_validate(row.report), Findings.model_validate(row.findings)
