"""The jobs that follow a verdict. Each hands in all that has been found so far, so the last one tells all."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from bot.commands.steering import Order
from bot.commands.wishes import wishes_in
from bot.posting.standing import Following
from bot.settings import ServerSettings
from bot.store.duplicates import may_be_named
from bot.store.jobs import verdict_job
from bot.store.tables import IssueRow, JobRow, JobState
from workers.follow_ups.messages import FollowUp, Sequel, Wishes
from workers.messages import Findings


def last_follow_up(session: Session, verdict_id: int, *states: JobState) -> JobRow | None:
    query = (
        select(JobRow).filter_by(follows=verdict_id).where(*([JobRow.state.in_(states)] if states else []))
    )
    return session.scalar(query.order_by(JobRow.id.desc()).limit(1))


def last_heard(session: Session, verdict_id: int) -> int:
    """The id of the last command that has its answer."""
    row = last_follow_up(session, verdict_id, "done", "failed")
    return (row and row.heard) or 0


def sequel_of(session: Session, verdict_id: int) -> Sequel:
    row = last_follow_up(session, verdict_id, "done")
    return Sequel.model_validate(row.findings) if row else Sequel()


def follow_up_of(session: Session, row: JobRow) -> FollowUp | None:
    """What a runner needs beside the job."""
    if row.follows is None:
        return None
    return FollowUp(
        wishes=Wishes.model_validate(row.wishes),
        verdict=Findings.model_validate(session.get_one(JobRow, row.follows).findings),
        so_far=sequel_of(session, row.follows),
    )


def following_of(
    session: Session, issue: IssueRow, orders: Sequence[Order], settings: ServerSettings
) -> Following:
    verdict = verdict_job(session, issue.id)
    if verdict is None:
        return Following(awaited=wishes_in(orders))
    ended, sequel = last_follow_up(session, verdict.id, "done", "failed"), sequel_of(session, verdict.id)
    awaited = wishes_in(orders, last_heard(session, verdict.id))
    failed = (
        Wishes.model_validate(ended.wishes) if ended and ended.state == "failed" and not awaited else Wishes()
    )
    # An issue may have been deleted since, or its repository made private.
    named = [each for each in sequel.duplicates if may_be_named(session, each.source, issue, settings)]
    return Following(
        sequel=sequel.model_copy(update={"duplicates": named}),
        awaited=awaited,
        given_up=failed.model_copy(update={"unasked": []}),
    )
