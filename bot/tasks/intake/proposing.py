"""Whether an event calls for a job, and for which."""

from collections.abc import Sequence
from dataclasses import dataclass

from bot.commands.command import RunCommand, is_follow_up, starts_job
from bot.commands.state import AcceptedCommand, CommandState
from bot.jobs import plan
from bot.reading.report import Report
from bot.store.comment_context import verdict_of
from bot.store.jobs import latest_job
from bot.store.queue import Priority
from bot.tasks.intake.occasion import Occasion
from bot.tasks.intake.reviewing import Review
from workers.schema.triage import Findings, Job

NOBODY = "ghost"  # as GitHub shows a deleted account


class NoJobError(Exception):
    """Says why not."""


class DeferredError(NoJobError):
    """Only the repository's configuration could tell, and it has a mistake."""


@dataclass(frozen=True)
class Proposal:
    report: Report
    plan: Job | Findings
    requester: str
    priority: Priority
    commanded: bool = False
    afresh: bool = False  # no earlier trial counts


def propose(
    occasion: Occasion, orders: Sequence[AcceptedCommand], steering: CommandState, review: Review
) -> Proposal:
    """`orders` are the event's own; `steering` holds them too. Raises NoJobError."""
    if steering.halted:
        raise NoJobError("a maintainer has stopped the bot here")
    starting = [order for order in orders if starts_job(order.command)]
    if starting and all(is_follow_up(order.command) for order in starting) and _has_a_run(occasion):
        raise NoJobError("it follows the verdict")
    if starting:
        priority = Priority.MAINTAINER if starting[0].by_maintainer else Priority.AUTHOR
        afresh = any(isinstance(order.command, RunCommand) for order in starting)
        return Proposal(*_plan(occasion, steering), starting[0].author, priority, True, afresh)
    if job := review.interrupted:
        report, planned = _plan(occasion, steering)
        if report.is_compile:
            return Proposal(report, planned, job.requester, Priority(job.priority))
    _check_unasked(occasion, steering, review)
    priority = Priority.BACKFILL if occasion.is_backfill else Priority.AUTHOR
    return Proposal(*_plan(occasion, steering), occasion.issue.author or NOBODY, priority)


def _has_a_run(occasion: Occasion) -> bool:
    """A verdict stands, or one is on its way."""
    with occasion.context.database() as session:
        job = latest_job(session, occasion.issue.id)
        verdict = verdict_of(session, occasion.issue.id)
    return bool((job and job.is_active) or (verdict and verdict.text_state != "removed"))


def _check_unasked(occasion: Occasion, steering: CommandState, review: Review) -> None:
    issue = occasion.issue
    if occasion.event.issue.is_by_bot:
        raise NoJobError("filed by a bot")
    if not (occasion.is_open or occasion.is_backfill):
        raise NoJobError("the issue is closed")
    if occasion.is_opening and issue.taken_up_at:
        raise NoJobError("the issue was taken up before")
    if not (occasion.is_opening or (issue.watched and (review.text_states or _has_news(occasion)))):
        raise NoJobError("nothing new to triage")
    with occasion.context.database() as session:
        verdict = verdict_of(session, issue.id)
    is_out = issue.commented_at or issue.state == "shadow"
    if verdict and is_out and not verdict.awaits_author:
        raise NoJobError("the verdict stands until someone asks for a run")
    if not steering.report(occasion.report).is_compile:
        raise NoJobError("not about torch.compile")
    unasked = occasion.config.unasked
    if issue.repository.config_mistake:
        raise DeferredError("the repository's configuration has a mistake")
    if not (issue.taken_up_at or occasion.is_backfill or _runs_unasked(occasion, unasked)):
        raise NoJobError("the repository runs this author's issues only when asked")


def _has_news(occasion: Occasion) -> bool:
    issue, comment = occasion.issue, occasion.written
    if comment and comment.author == issue.author:
        return True
    return issue.deferred or occasion.has_new_text or (occasion.is_open and not issue.is_open)


def _runs_unasked(occasion: Occasion, unasked: str) -> bool:
    author = occasion.issue.author
    return unasked == "everyone" or (
        unasked == "maintainers" and author is not None and occasion.is_maintainer(author)
    )


def _plan(occasion: Occasion, steering: CommandState) -> tuple[Report, Job | Findings]:
    report = steering.report(occasion.report)
    planned = plan(report, steering.matrix(occasion.config.matrix(occasion.context.matrix)))
    if isinstance(planned, Job):
        planned = planned.model_copy(update={"attempts": list(steering.attempts)})
    return report, planned
