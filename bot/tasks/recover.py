"""Finding stranded work: a lost message, a dead process, a wait that is over."""

from bot.store.jobs import expire_leases
from bot.store.tables import DeliveryRow, IssueRow, JobRow
from bot.store.work import due_ids
from bot.tasks.context import Context
from bot.tasks.sending import DISPATCH, INGEST, PUBLISH, Call

OWED = ((INGEST, DeliveryRow), (DISPATCH, JobRow), (PUBLISH, IssueRow))


def recover(context: Context) -> None:
    with context.database.begin() as session:
        expire_leases(session, context.settings)
    with context.database() as session:
        calls = [Call(task, row_id) for task, table in OWED for row_id in due_ids(session, table)]
    for call in calls:
        context.send(call)
