"""Queueing and leasing the runs of stored scripts that `/triage check` asks for on a pull request."""

from collections.abc import Sequence

from sqlalchemy import delete, exists, select
from sqlalchemy.orm import Session

from bot.jobs import default_matrix
from bot.policy.commands import Notice
from bot.settings import ServerSettings
from bot.store.follow_ups import mentionable_on
from bot.store.leases import Leases, beat_seconds, has_job_before_checks
from bot.store.runners import live_runners
from bot.store.sweeps.rounds import ROUND_SIZE, issue_check
from bot.store.sweeps.schedule import current_repro_jobs, is_of_a_test, reliable_baselines
from bot.store.tables import (
    ACTIVE,
    IssueRow,
    JobRow,
    PullCheckRow,
    PullNoticeRow,
    PullRequestRow,
    RepositoryRow,
    request_pull_comments,
)
from bot.store.work import insert, update_if
from bot.writing.checks import CheckedIssue
from workers.schema.follow_up import PullRequest, PullRequestAnswer
from workers.schema.protocol import AttemptFailure, ClaimRequest
from workers.schema.sweep import CheckResult, Round
from workers.schema.triage import Device, Trial

IS_UNFINISHED = PullCheckRow.state.in_(ACTIVE)


def get_or_add_pull_request(session: Session, repository: RepositoryRow, number: int) -> int:
    place = {"repository_id": repository.id, "number": number}
    session.execute(insert(session, PullRequestRow).values(asked_in=0, **place).on_conflict_do_nothing())
    return session.scalars(select(PullRequestRow.id).filter_by(**place)).one()


def add_pull_notices(session: Session, row_id: int, notices: Sequence[Notice]) -> None:
    for notice in notices:
        new = insert(session, PullNoticeRow).values(pull_request_id=row_id, **vars(notice))
        session.execute(new.on_conflict_do_nothing())
    request_pull_comments(session, PullRequestRow.id == row_id)


def owed_pull_notices(session: Session, row_id: int) -> Sequence[PullNoticeRow]:
    owed = select(PullNoticeRow).filter_by(pull_request_id=row_id, owed=True)
    return session.scalars(owed.order_by(PullNoticeRow.id)).all()


def record_command(session: Session, row_id: int, comment_id: int) -> PullRequestRow | None:
    """Store `comment_id` in `asked_in` and return the locked row, or None if that id is no higher."""
    is_newer = PullRequestRow.asked_in < comment_id
    return update_if(session, PullRequestRow, row_id, is_newer, asked_in=comment_id)


def queue_checks(session: Session, row: PullRequestRow, settings: ServerSettings) -> set[Device]:
    """Replace the pull request's checks, finished ones too, with new ones. Return the new ones' devices.

    There is one check for each reliably failing script of a public issue or an issue of this repository,
    except muted issues and those about a project's own test. If some runners are live but none has a check's
    device, that check fails at once instead of waiting. This also undoes a `cancel`, and asks for the pull
    request's comment to be updated.
    """
    session.execute(delete(PullCheckRow).filter_by(pull_request_id=row.id))
    live = {runner.device for runner in live_runners(session, settings)}
    repros = current_repro_jobs(settings).where(mentionable_on(row, settings), ~is_of_a_test())
    baselines = reliable_baselines(session, JobRow.id.in_(repros.correlate(None)))
    for job, cell in sorted(baselines, key=lambda each: each[1].model_dump_json()):
        state = "failed" if live and cell.device not in live else "queued"
        session.add(PullCheckRow(pull_request_id=row.id, job_id=job.id, device=cell.device, state=state))
    row.is_cancelled = False
    request_pull_comments(session, PullRequestRow.id == row.id)
    return {cell.device for _, cell in baselines}


def cancel_checks(session: Session, row: PullRequestRow) -> None:
    owed = delete(PullCheckRow).filter_by(pull_request_id=row.id).where(IS_UNFINISHED)
    if session.scalars(owed.returning(PullCheckRow.id)).all():
        row.is_cancelled = True
        request_pull_comments(session, PullRequestRow.id == row.id)


def has_queued_pull_checks(session: Session, device: Device) -> bool:
    queued = exists().where(PullCheckRow.state == "queued", PullCheckRow.device == device)
    return bool(session.scalar(select(queued)))


def checked_issues(
    session: Session, row: PullRequestRow, settings: ServerSettings
) -> tuple[list[CheckedIssue], int]:
    """Return the pull request's finished checks, and the number of unfinished ones.

    Both leave out the issues that its comment may no longer name, such as those that have become private.
    """
    columns = RepositoryRow.name, IssueRow.number, IssueRow.is_open, PullCheckRow.state, PullCheckRow.answer
    query = select(*columns).select_from(PullCheckRow).join(JobRow).join(IssueRow).join(RepositoryRow)
    query = query.where(PullCheckRow.pull_request_id == row.id, mentionable_on(row, settings))
    rows = session.execute(query.order_by(RepositoryRow.key, IssueRow.number)).all()
    ended = [
        CheckedIssue.of(f"{name}#{number}", is_open, answer and PullRequestAnswer.model_validate(answer))
        for name, number, is_open, state, answer in rows
        if state in ("done", "failed")
    ]
    return ended, len(rows) - len(ended)


class PullCheckLeases(Leases[PullCheckRow]):
    """The leases on pull requests' checks, which run after issues' jobs and before a sweep's checks."""

    table = PullCheckRow

    def next_ids(self, request: ClaimRequest) -> list[int]:
        queued = select(PullCheckRow).filter_by(state="queued", device=request.device)
        queued = queued.order_by(PullCheckRow.id)
        first = self.session.scalar(queued.limit(1))
        if first is None or self.must_yield(first):
            return []
        if first.failures:  # it may have killed a runner, so it goes alone
            return [first.id]
        alike = queued.filter_by(pull_request_id=first.pull_request_id, failures=0).limit(ROUND_SIZE)
        return [row.id for row in self.session.scalars(alike)]

    def assignment(self, request: ClaimRequest, rows: Sequence[PullCheckRow]) -> Round:
        asked = self.session.get_one(PullRequestRow, rows[0].pull_request_id)
        matrix = default_matrix(request.device)
        return Round(
            key=request.key,
            pull_request=PullRequest(repository=asked.repository.name, number=asked.number),
            checks=[issue_check(self.session, row.id, row.job_id, matrix) for row in rows],
            beat_seconds=beat_seconds(self.settings),
        )

    def must_yield(self, row: PullCheckRow) -> bool:
        return has_job_before_checks(self.session, row.device, self.settings)

    def add_trial(self, row: PullCheckRow, position: int, trial: Trial) -> None:
        """Discard the trial, because the pull request may have a new head by the next attempt."""

    def finish(self, row: PullCheckRow, result: CheckResult) -> None:
        row.state, row.due_at = "done", None
        row.answer = result.answer and result.answer.model_dump(mode="json")
        self._request_comment_if_last(row)

    def on_given_up(self, row: PullCheckRow, failure: AttemptFailure) -> None:
        self._request_comment_if_last(row)

    def lock_parent(self, row_id: int) -> None:
        """Lock the pull request, so that if two checks end together, one sees that it is the last."""
        parent = select(PullCheckRow.pull_request_id).filter_by(id=row_id).scalar_subquery()
        self.session.execute(select(PullRequestRow.id).filter_by(id=parent).with_for_update(key_share=True))

    def _request_comment_if_last(self, row: PullCheckRow) -> None:
        self.session.flush()
        is_the_last = ~exists().where(PullCheckRow.pull_request_id == row.pull_request_id, IS_UNFINISHED)
        request_pull_comments(self.session, (PullRequestRow.id == row.pull_request_id) & is_the_last)
