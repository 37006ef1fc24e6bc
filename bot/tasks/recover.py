"""The periodic tasks that resend lost or postponed work, delete old logs and find fixed issues to close."""

from sqlalchemy import select

from bot.store.columns import now
from bot.store.database import Database
from bot.store.issues import request_publishing
from bot.store.job_leases import JobLeases
from bot.store.journal import record_shadow_verdicts
from bot.store.maintenance import drop_old_logs, purge_deleted_text
from bot.store.marks import RECOVERED, claim_period, is_paused, set_mark
from bot.store.orphans import owes_removal
from bot.store.pull_requests import PullCheckLeases
from bot.store.repositories import CONFIRM_TICKS
from bot.store.sweeps.schedule import is_sweep_running_or_due
from bot.store.tables import (
    DeliveryRow,
    IssueRow,
    OrphanRow,
    PullRequestRow,
    RegressionRow,
    RepositoryRow,
    SummaryRow,
)
from bot.store.work import BATCH, due_ids
from bot.tasks.dispatch import (
    ANSWER,
    CATCH_UP,
    CLOSE,
    CONFIRM,
    FILE,
    INGEST,
    PUBLISH,
    REREAD,
    SWEEP,
    TEND,
    TIDY,
    Context,
    TaskCall,
)

# How often each periodic task runs. By default 30 ticks are five minutes, and 360 an hour.
CHORE_TICKS = {CATCH_UP: 30, CONFIRM: CONFIRM_TICKS, REREAD: 30, TIDY: 360, CLOSE: 360}


def recover(context: Context) -> None:
    """Expire runners' leases, send a task for each due row, and start the periodic tasks. Runs every tick."""
    database, tick = context.database, context.settings.retry_seconds
    # Ticks pile up while no control worker runs, and each would send the whole backlog again.
    if not claim_period(database, RECOVERED, tick / 2):
        return
    with database() as session:
        expired = [
            (leases, row_id)
            for leases in (JobLeases, PullCheckLeases)
            for row_id in due_ids(session, leases.table)
        ]
    for leases, row_id in expired:
        with database.begin() as session:
            leases(session, context.settings).expire(row_id)
    record_shadow_verdicts(database, context.settings)
    calls = _due_calls(database)
    # If the queue is long, most due rows already have a message in it, and copies would only lengthen it.
    if calls and context.queue_length() >= BATCH:
        calls = []
    calls += [
        TaskCall(chore) for chore, ticks in CHORE_TICKS.items() if claim_period(database, chore, ticks * tick)
    ]
    with database.begin() as session:
        if is_sweep_running_or_due(session, context.settings.sweep_hour):
            calls.append(TaskCall(SWEEP))
    for call in calls:
        context.send(call)
    with database.begin() as session:  # or a pass that outlasts a tick would be followed by the next at once
        set_mark(session, RECOVERED, now())


def tidy(context: Context) -> None:
    with context.database.begin() as session:
        more = drop_old_logs(session, context.settings.keep_logs_days)
    if more:
        context.send(TaskCall(TIDY))
    else:
        purge_deleted_text(context.database)


def _due_calls(database: Database) -> list[TaskCall]:
    with database() as session:
        calls = [TaskCall(INGEST, row_id) for row_id in due_ids(session, DeliveryRow)]
        if is_paused(session):  # removed text is withdrawn even during a pause
            calls += [TaskCall(PUBLISH, row_id) for row_id in due_ids(session, IssueRow, owes_removal())]
            not_held = OrphanRow.state != "held"
            calls += [TaskCall(TEND, row_id) for row_id in due_ids(session, OrphanRow, not_held)]
        else:
            calls += [TaskCall(TEND, row_id) for row_id in due_ids(session, OrphanRow)]
            calls += [TaskCall(PUBLISH, row_id) for row_id in due_ids(session, IssueRow)]
            calls += [TaskCall(FILE, row_id) for row_id in due_ids(session, RegressionRow)]
            calls += [TaskCall(ANSWER, row_id) for row_id in due_ids(session, PullRequestRow)]
    return calls


def find_closable(context: Context) -> None:
    """Send `publish` for each fixed issue whose closing may be due to be announced or carried out."""
    is_enabled = RepositoryRow.config["close_fixed_after_days"].as_integer().is_not(None)
    is_undecided = IssueRow.closing.is_(None) | IssueRow.closing.in_(["closing", "closed"])
    is_new = is_undecided & SummaryRow.passes_on_newest & is_enabled
    is_due = (IssueRow.closing == "announced") & (IssueRow.closes_at <= now())
    query = select(IssueRow.id).join(RepositoryRow).join(SummaryRow, SummaryRow.issue_id == IssueRow.id)
    query = query.where(IssueRow.is_open, IssueRow.state == "published", ~IssueRow.muted, is_new | is_due)
    with context.database.begin() as session:
        issue_ids = session.scalars(query.order_by(IssueRow.requests).limit(BATCH)).all()
        for issue_id in issue_ids:
            request_publishing(session, issue_id)
    for issue_id in issue_ids:
        context.send(TaskCall(PUBLISH, issue_id))
