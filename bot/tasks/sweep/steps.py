"""Beginning a sweep, and ending it. Nobody is told anything until broken versions are known, at the end."""

import logging
from collections.abc import Sequence

from sqlalchemy import select, update

from bot.policy.sweeps import faults_among
from bot.store.columns import now
from bot.store.marks import is_paused
from bot.store.sweeps.problems import notify
from bot.store.sweeps.results import take_result
from bot.store.sweeps.rounds import RoundLeases
from bot.store.sweeps.schedule import (
    begin_sweep,
    drop_unfinished_checks,
    enrol,
    is_night_missing,
    is_over,
    running_sweep,
)
from bot.store.tables import ChangeRow, CheckRow, IssueRow, RegressionRow, SweepRow
from bot.store.work import due_ids, update_if
from bot.tasks.context import Context
from bot.tasks.dispatch import FILE, PUBLISH, TaskCall, wake
from bot.tasks.sweep.discovery import read_watch_lists
from workers.schema.sweep import CheckResult

log = logging.getLogger(__name__)


def sweep(context: Context) -> None:
    """The task: whatever step is owed."""
    with context.database() as session:
        is_due = not running_sweep(session) and is_night_missing(session, context.settings.sweep_hour)
    if is_due:
        begin(context, nightly=True)
    advance(context)


def begin(context: Context, *, nightly: bool) -> SweepRow | None:
    """None if another has just begun."""
    read_watch_lists(context)
    enrol(context.database, context.matrix, context.settings)
    with context.database.begin() as session:
        begun = begin_sweep(session, context.matrix, context.settings, nightly=nightly)
    if begun:
        log.info("sweep %d: begun, with %d repros", begun.id, begun.repros)
        context.send(wake(context.matrix.device))
    return begun


def advance(context: Context) -> None:
    database = context.database
    with database.begin() as session:
        running = running_sweep(session)
        if running is None:
            return
        RoundLeases(session, context.settings).expire()
        if not (running.finished_at or is_over(session, running, context.settings)):
            return
        # Under the sweep's lock, or a slow task could drop the next sweep's checks.
        if not update_if(session, SweepRow, running.id, SweepRow.running.is_not(None), running=True):
            return
        drop_unfinished_checks(session)
        # The issues go first, so that a bug that one of them has back is not filed again.
        done = select(CheckRow.id).filter_by(state="done").order_by(CheckRow.issue_id.is_(None), CheckRow.id)
        check_ids = session.scalars(done).all()
    if not running.finished_at:
        _judge_versions(context, running)
    _take_results(context, running, check_ids)


def send_owed_writes(context: Context) -> None:
    with context.database() as session:
        owed = (
            {}
            if is_paused(session)
            else {FILE: due_ids(session, RegressionRow), PUBLISH: due_ids(session, IssueRow)}
        )
    for task, row_ids in owed.items():
        for row_id in row_ids:
            context.send(TaskCall(task, row_id))


def _judge_versions(context: Context, running: SweepRow) -> None:
    parts = select(CheckRow.probe, CheckRow.result["sightings"], CheckRow.result["faults"])
    with context.database() as session:
        done = [
            (probe, CheckResult(sightings=sightings, faults=faults))
            for probe, sightings, faults in session.execute(parts.filter_by(state="done"))
        ]
    results, probes = [result for _, result in done], [result for probe, result in done if probe]
    tried = {(sighting.package, sighting.version) for result in results for sighting in result.sightings} | {
        (fault.package, fault.version) for result in results for fault in result.faults
    }
    values = {"finished_at": now(), "versions": [" ".join(pair) for pair in sorted(tried)]}
    with context.database.begin() as session:
        if update_if(session, SweepRow, running.id, SweepRow.finished_at.is_(None), **values):
            for fault, summary in faults_among(results, probes).items():
                notify(session, ChangeRow(sweep_id=running.id, summary=summary, **dict(fault)))


def _take_results(context: Context, running: SweepRow, check_ids: Sequence[int]) -> None:
    is_ours = SweepRow.running.is_not(None)
    # A transaction for each, so that no webhook waits long for the lock.
    for check_id in check_ids:
        with context.database.begin() as session:
            if update_if(session, SweepRow, running.id, is_ours, running=True):
                take_result(session, check_id, running.id, context.settings)
    with context.database.begin() as session:
        if ended := update_if(session, SweepRow, running.id, is_ours, running=None):
            unsent = update(RegressionRow).filter_by(state="pending", due_at=None)
            session.execute(unsent.values(due_at=now()))
            log.info(
                "sweep %d: %d of %d checked, in %d trials",
                ended.id,
                ended.checked,
                ended.repros,
                ended.trials,
            )
    send_owed_writes(context)
