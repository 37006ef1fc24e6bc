"""The bot's own record: what it answered, what was taken back, and how long people waited."""

from collections import Counter
from math import ceil
from statistics import median

from pydantic import BaseModel
from sqlalchemy import func, select

from bot.store.tables import IssueRow, SummaryRow
from bot.store.views.audience import Audience

TIMED = 200
RAN_A_SCRIPT = ("reproduced", "not-reproduced", "not-a-compile-bug", "inconclusive")


class Waits(BaseModel):
    """From taking an issue up to its first comment, for the latest comments."""

    comments: int
    median_seconds: float
    ninth_decile_seconds: float


class Record(BaseModel):
    issues: int
    statuses: dict[str, int]  # the commonest first
    scripts_run: int
    reproduced: int
    answered: int  # those that have a verdict, or had one
    retracted: int
    time_to_comment: Waits | None


def record(audience: Audience) -> Record:
    keys = (SummaryRow.was_retracted, SummaryRow.status)
    statuses: Counter[str] = Counter()
    retracted = 0
    for was_retracted, status, count in audience.session.execute(
        select(*keys, func.count()).where(audience.summaries).group_by(*keys).order_by(*keys)
    ):
        statuses[status] += count
        retracted += count * was_retracted
    return Record(
        issues=statuses.total(),
        statuses=dict(statuses.most_common()),
        scripts_run=sum(statuses[status] for status in RAN_A_SCRIPT),
        reproduced=statuses["reproduced"],
        answered=statuses.total() - statuses["pending"],
        retracted=retracted,
        time_to_comment=_waits(audience),
    )


def _waits(audience: Audience) -> Waits | None:
    # A comment can come before any job, as the answer to `/triage help`.
    timed = select(IssueRow.taken_up_at, IssueRow.commented_at).where(
        IssueRow.commented_at.is_not(None), IssueRow.commented_at >= IssueRow.taken_up_at, audience.issues
    )
    latest = audience.session.execute(timed.order_by(IssueRow.commented_at.desc()).limit(TIMED))
    seconds = sorted((end - start).total_seconds() for start, end in latest if start and end)
    if not seconds:
        return None
    return Waits(
        comments=len(seconds),
        median_seconds=median(seconds),
        ninth_decile_seconds=seconds[ceil(0.9 * len(seconds)) - 1],
    )
