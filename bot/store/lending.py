"""A runner may fetch a repository only while it holds work that runs one of its tests."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from bot.settings import ServerSettings
from bot.store.repositories import find_repository
from bot.store.tables import CheckRow, IssueRow, JobRow, RepositoryRow
from workers.schema.triage import Job


def lent_repository(
    session: Session, name: str, token: str, settings: ServerSettings
) -> RepositoryRow | None:
    repository = find_repository(session, name)
    if repository is None or repository.is_nameless or not settings.serves(repository.name):
        return None
    held = {"state": "running", "token": token}
    if session.scalar(select(CheckRow.id).filter_by(**held, repository_id=repository.id)):
        return repository
    is_held = JobRow.id.in_(select(CheckRow.job_id).filter_by(**held)) | (
        (JobRow.state == "running") & (JobRow.token == token)
    )
    jobs = select(JobRow.job).join(IssueRow).where(IssueRow.repository_id == repository.id, is_held)
    return repository if any(job and Job.model_validate(job).test for job in session.scalars(jobs)) else None
