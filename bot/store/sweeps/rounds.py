"""Checks in a runner's hands: claimed together under one lease, and ended one by one."""

import logging

from sqlalchemy import ColumnElement, exists, select, update
from sqlalchemy.orm import Session

from bot.commands.state import apply_commands
from bot.repository_config import RepositoryConfig
from bot.settings import ServerSettings
from bot.store.columns import after, now
from bot.store.commands import accepted_commands_in, commands_of
from bot.store.leases import BEATS_PER_LEASE
from bot.store.queue import Priority, jobs_in_turn
from bot.store.sweeps.problems import broken_versions
from bot.store.sweeps.schedule import running_sweep
from bot.store.tables import CheckRow, IssueRow, JobRow, SweepRow
from bot.store.work import update_if
from workers.schema.protocol import AttemptFailure, ClaimRequest
from workers.schema.sweep import Check, CheckResult, ProbeState, Round
from workers.schema.triage import Device, Findings, Job, Matrix, Trial
from workers.sweep.probes import probes

# Each round costs a self-test and a look at the index. Smaller ones spread better over runners.
ROUND_SIZE = 50

log = logging.getLogger(__name__)


def has_queued_checks(session: Session, device: Device) -> bool:
    return bool(session.scalar(select(exists().where(CheckRow.state == "queued", CheckRow.device == device))))


def take_round(session: Session, applicant: ClaimRequest, token: str, settings: ServerSettings) -> None:
    """The check that has waited longest, with others of its environment. Nothing while an issue waits."""
    sweep = running_sweep(session)
    is_repeated = session.scalar(select(exists().where(*_held(applicant.key, token))))  # our answer was lost
    if (
        is_repeated
        or not sweep
        or sweep.deadline <= now()
        or jobs_in_turn(session, applicant.device, settings, Priority.BACKFILL)
    ):
        return
    queued = select(CheckRow).filter_by(state="queued", device=applicant.device)
    queued = queued.order_by(CheckRow.checked_at, CheckRow.id)
    # Each time that another runner is quicker, the queue is shorter.
    while first := session.scalar(queued.limit(1)):
        # One that may have killed a runner goes alone.
        alike = queued.filter_by(environment=first.environment, failures=0).limit(ROUND_SIZE)
        ids = [first.id] if first.failures else [row.id for row in session.scalars(alike)]
        taking = update(CheckRow).where(CheckRow.id.in_(ids), CheckRow.state == "queued")
        lease = {"due_at": after(settings.lease_seconds), "claim_key": applicant.key, "token": token}
        taking = taking.values(state="running", attempt=CheckRow.attempt + 1, **lease)
        if session.scalars(taking.returning(CheckRow.id)).all():
            return


def held_round(session: Session, key: str, token: str, settings: ServerSettings) -> Round | None:
    sweep = running_sweep(session)
    held = select(CheckRow).where(*_held(key, token)).order_by(CheckRow.checked_at, CheckRow.id)
    rows = session.scalars(held).all()
    if not (sweep and rows):
        return None
    return Round(
        key=key,
        sweep_id=sweep.id,
        checks=[_as_check(session, row, Matrix.model_validate(sweep.matrix)) for row in rows],
        broken=broken_versions(session),
        beat_seconds=settings.lease_seconds / BEATS_PER_LEASE,
    )


def renew_round(session: Session, key: str, token: str, settings: ServerSettings) -> bool:
    """False if the round is no longer this runner's: it has lapsed, or gives way to an issue."""
    renewal = update(CheckRow).where(*_held(key, token)).values(due_at=after(settings.lease_seconds))
    device = session.scalars(renewal.returning(CheckRow.device)).first()
    if device and jobs_in_turn(session, device, settings, Priority.BACKFILL):
        release_round(session, key, token)
        return False
    return device is not None


def release_round(session: Session, key: str, token: str) -> None:
    session.execute(update(CheckRow).where(*_held(key, token)).values(state="queued", due_at=None))


def hold_check(
    session: Session, check_id: int, key: str, token: str, settings: ServerSettings
) -> CheckRow | None:
    """The fence: gives the check, locked, to its current round alone."""
    return update_if(session, CheckRow, check_id, *_held(key, token), due_at=after(settings.lease_seconds))


def has_ended(session: Session, check_id: int, key: str, token: str) -> bool:
    """Whether a report is about a check that this round has ended, or whose issue has been erased."""
    row = session.get(CheckRow, check_id)
    return row is None or (row.state in ("done", "failed") and (row.claim_key, row.token) == (key, token))


def add_trial(session: Session, row: CheckRow, position: int, trial: Trial) -> None:
    if not trial.observation.problem:  # which another attempt may not have
        row.trials = row.trials | {f"{row.attempt} {position}": trial.model_dump(mode="json")}
    session.execute(update(SweepRow).filter_by(running=True).values(trials=SweepRow.trials + 1))


def finish(session: Session, row: CheckRow, checked: CheckResult) -> None:
    row.state, row.due_at, row.result = "done", None, checked.model_dump(mode="json")
    session.execute(update(SweepRow).filter_by(running=True).values(checked=SweepRow.checked + 1))


def set_back(row: CheckRow, setback: AttemptFailure, settings: ServerSettings) -> None:
    """A check that asks for what can't be had fails at once, with no `failures`."""
    row.failures += setback.retry
    row.state = "queued" if setback.retry and row.failures < settings.max_attempts else "failed"
    row.due_at, row.note = None, setback.reason
    if row.state == "failed":
        row.checked_at = now()
    log.warning("check %d: attempt %d failed, and it is %s: %r", row.id, row.attempt, row.state, row.note)


def expire_leases(session: Session, settings: ServerSettings) -> None:
    lapsed = update(CheckRow).where(CheckRow.state == "running", CheckRow.due_at <= now()).values(due_at=None)
    for row in session.scalars(lapsed.returning(CheckRow)).all():
        set_back(row, AttemptFailure(reason="its runner stopped beating", retry=True), settings)


def _held(key: str, token: str) -> tuple[ColumnElement[bool], ...]:
    return CheckRow.state == "running", CheckRow.claim_key == key, CheckRow.token == token


def _as_check(session: Session, row: CheckRow, matrix: Matrix) -> Check:
    known = [Trial.model_validate(each) for each in row.trials.values()]
    if row.probe:
        job = Job(snippet=probes(row.device).get(row.probe), matrix=matrix)
        return Check(id=row.id, job=job, watch=ProbeState.model_validate(row.watch or {}), known=known)
    verdict, issue = session.get_one(JobRow, row.job_id), session.get_one(IssueRow, row.issue_id)
    config = RepositoryConfig.model_validate(issue.repository.config or {})
    matrix = apply_commands(accepted_commands_in(commands_of(session, issue.id))).matrix(
        config.matrix(matrix)
    )
    job = Job.model_validate(verdict.job)
    job = job.model_copy(update={"matrix": matrix.model_copy(update={"device": row.device})})
    return Check(id=row.id, job=job, findings=Findings.model_validate(verdict.findings), known=known)
