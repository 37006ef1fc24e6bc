"""Offering a queued job to the runners of its device."""

from bot.store.jobs import take_for_dispatch
from bot.tasks.context import Context
from bot.tasks.sending import Call
from workers.broker import INVESTIGATE, runner_queue


def dispatch(context: Context, job_id: int) -> None:
    with context.database.begin() as session:
        job = take_for_dispatch(session, job_id, context.settings)
    if job:
        context.send(Call(INVESTIGATE, job_id, runner_queue(job.matrix.device)))
