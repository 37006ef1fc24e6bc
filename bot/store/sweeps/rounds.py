"""Leasing a sweep's checks. A runner claims several together as a round, and reports them one by one."""

from collections.abc import Sequence

from sqlalchemy import exists, select, update
from sqlalchemy.orm import Session

from bot.repository_config import RepositoryConfig
from bot.store.columns import now
from bot.store.commands import command_state_of
from bot.store.leases import NEVER, Leases, beat_seconds, has_job_before_checks, reusable
from bot.store.sweeps.results import broken_versions
from bot.store.sweeps.schedule import filed_regressions, running_sweep
from bot.store.tables import CheckRow, IssueRow, JobRow, PullCheckRow, RepositoryRow, SweepRow
from workers.schema.protocol import AttemptFailure, ClaimRequest
from workers.schema.sweep import Check, CheckResult, Round, Watch, WatchState
from workers.schema.triage import Device, Findings, Job, Matrix, Trial
from workers.sweep.suites import probes

# Each round costs a self-test and a look at the index. Smaller ones spread better over runners.
ROUND_SIZE = 50


def has_queued_checks(session: Session, device: Device) -> bool:
    return bool(session.scalar(select(exists().where(CheckRow.state == "queued", CheckRow.device == device))))


class RoundLeases(Leases[CheckRow]):
    table = CheckRow

    def next_ids(self, request: ClaimRequest) -> list[int]:
        """Return the least recently run check and others of its environment, or none while a job waits."""
        sweep = running_sweep(self.session)
        if not sweep or sweep.deadline <= now():
            return []
        if has_job_before_checks(self.session, request.device, self.settings):
            return []
        queued = select(CheckRow).filter_by(state="queued", device=request.device)
        queued = queued.order_by(CheckRow.checked_at, CheckRow.id)
        first = self.session.scalar(queued.limit(1))
        if first is None:
            return []
        if first.failures:  # it may have killed a runner, so it goes alone
            return [first.id]
        alike = queued.filter_by(environment=first.environment, failures=0).limit(ROUND_SIZE)
        return [row.id for row in self.session.scalars(alike)]

    def assignment(self, request: ClaimRequest, rows: Sequence[CheckRow]) -> Round | None:
        sweep = running_sweep(self.session)
        if sweep is None:
            return None
        matrix = Matrix.model_validate(sweep.matrix)
        longest_waiting_first = sorted(rows, key=lambda row: (row.checked_at or NEVER, row.id))
        return Round(
            key=request.key,
            sweep_id=sweep.id,
            checks=[_as_check(self.session, row, matrix) for row in longest_waiting_first],
            broken=broken_versions(self.session),
            beat_seconds=beat_seconds(self.settings),
        )

    def must_yield(self, row: CheckRow) -> bool:
        if has_job_before_checks(self.session, row.device, self.settings):
            return True
        waiting = exists().where(PullCheckRow.state == "queued", PullCheckRow.device == row.device)
        return bool(self.session.scalar(select(waiting)))

    def add_trial(self, row: CheckRow, position: int, trial: Trial) -> None:
        row.trials = row.trials | {f"{row.attempt} {position}": trial.model_dump(mode="json")}
        self.session.execute(update(SweepRow).filter_by(running=True).values(trials=SweepRow.trials + 1))

    def finish(self, row: CheckRow, result: CheckResult) -> None:
        row.state, row.due_at, row.result = "done", None, result.model_dump(mode="json")
        self.session.execute(update(SweepRow).filter_by(running=True).values(checked=SweepRow.checked + 1))

    def on_given_up(self, row: CheckRow, failure: AttemptFailure) -> None:
        row.checked_at = now()


def _as_check(session: Session, row: CheckRow, matrix: Matrix) -> Check:
    known = reusable(map(Trial.model_validate, row.trials.values()))
    matrix = matrix.model_copy(update={"device": row.device})
    if row.job_id:
        check = issue_check(session, row.id, row.job_id, matrix)
    else:
        check = _watch_check(session, row, matrix)
    return check.model_copy(update={"known": known})


def _watch_check(session: Session, row: CheckRow, matrix: Matrix) -> Check:
    if row.probe:
        job, watch = Job(snippet=probes(row.device).get(row.probe), matrix=matrix), Watch(tests=[row.probe])
    else:
        repository = session.get_one(RepositoryRow, row.repository_id)
        config = RepositoryConfig.model_validate(repository.config or {})
        job = Job(snippet=None, matrix=config.matrix(matrix).model_copy(update={"device": row.device}))
        watch = Watch(tests=config.watch, project=config.project(repository.name))
    so_far = {
        "known": [filed.known for _, filed in filed_regressions(session, row.repository_id)],
        "state": WatchState.model_validate(row.watch or {}),
    }
    return Check(id=row.id, job=job, watch=watch.model_copy(update=so_far))


def issue_check(session: Session, check_id: int, job_id: int, matrix: Matrix) -> Check:
    """Build the check that reruns a job's script on the matrix's device.

    The repository's configuration and the issue's commands override the rest of `matrix`.
    """
    verdict = session.get_one(JobRow, job_id)
    issue = session.get_one(IssueRow, verdict.issue_id)
    config = RepositoryConfig.model_validate(issue.repository.config or {})
    own = command_state_of(session, issue.id).matrix(config.matrix(matrix))
    job = Job.model_validate(verdict.job)
    job = job.model_copy(update={"matrix": own.model_copy(update={"device": matrix.device})})
    return Check(id=check_id, job=job, findings=Findings.model_validate(verdict.findings))
