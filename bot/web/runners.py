"""The routes by which a runner claims a job and reports on it. 409 tells it to drop the job."""

import hmac
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from flask import Blueprint, abort, request
from flask.typing import ResponseReturnValue
from pydantic import ValidationError
from sqlalchemy.orm import Session

from bot.settings import ServerSettings
from bot.store import jobs
from bot.store.database import Database
from bot.store.tables import JobRow
from bot.tasks.sending import DISPATCH, PUBLISH, Call, Send
from bot.web.body import read_body
from workers.messages import Findings, Message, Trial
from workers.protocol import Applicant, Beat, Setback

M = TypeVar("M", bound=Message)

MAX_BYTES = 32 * 2**20  # findings hold every trial, each with tracebacks and output
NUMBER = f"int(max={2**31 - 1})"  # what an INTEGER column holds
ATTEMPT = f"/attempts/<{NUMBER}:attempt>"
ACCEPTED = ("", 204)

log = logging.getLogger(__name__)


class RunnerRoutes:
    def __init__(self, settings: ServerSettings, token: str, database: Database, send: Send) -> None:
        self._settings = settings
        self._authorization = f"Bearer {token}".encode()
        self._database = database
        self._send = send

    def blueprint(self) -> Blueprint:
        routes = Blueprint("runners", __name__, url_prefix=f"/runner/jobs/<{NUMBER}:job_id>")
        routes.before_request(self.check_token)
        routes.post("/claim")(self.claim)
        routes.post(f"{ATTEMPT}/beat")(self.beat)
        routes.post(f"{ATTEMPT}/trials/<{NUMBER}:position>")(self.trial)
        routes.post(f"{ATTEMPT}/findings")(self.findings)
        routes.post(f"{ATTEMPT}/setback")(self.setback)
        routes.post(f"{ATTEMPT}/release")(self.release)
        return routes

    def check_token(self) -> None:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(given, self._authorization):
            abort(401, "the runner's token is missing or wrong")

    def claim(self, job_id: int) -> ResponseReturnValue:
        runner = _read(Applicant).name
        with self._database.begin() as session:
            claim = jobs.claim(session, job_id, runner, self._settings)
        if claim is None:
            abort(409, "the job is not waiting for a runner")
        log.info("job %d: attempt %d goes to %r", job_id, claim.attempt, runner)
        return claim.model_dump(mode="json")

    def beat(self, job_id: int, attempt: int) -> ResponseReturnValue:
        beat = _read(Beat)
        with self._held(job_id, attempt) as (_, row):
            row.step = beat.step
        return ACCEPTED

    def trial(self, job_id: int, attempt: int, position: int) -> ResponseReturnValue:
        trial = _read(Trial)
        with self._held(job_id, attempt) as (session, row):
            jobs.add_trial(session, row, position, trial)
        return ACCEPTED

    def findings(self, job_id: int, attempt: int) -> ResponseReturnValue:
        findings = _read(Findings)
        with self._held(job_id, attempt) as (session, row):
            jobs.finish(session, row, findings)
        self._send(Call(PUBLISH, row.issue_id))
        return ACCEPTED

    def setback(self, job_id: int, attempt: int) -> ResponseReturnValue:
        setback = _read(Setback)
        with self._held(job_id, attempt) as (session, row):
            jobs.set_back(session, row, setback, self._settings)
        return ACCEPTED

    def release(self, job_id: int, attempt: int) -> ResponseReturnValue:
        with self._held(job_id, attempt) as (_, row):
            jobs.requeue(row)
        self._send(Call(DISPATCH, job_id))
        return ACCEPTED

    @contextmanager
    def _held(self, job_id: int, attempt: int) -> Iterator[tuple[Session, JobRow]]:
        with self._database.begin() as session:
            row = jobs.renew(session, job_id, attempt, self._settings)
            if row is None:
                abort(409, "this attempt no longer holds the job")
            yield session, row


def _read(message: type[M]) -> M:
    try:
        return message.model_validate_json(read_body(MAX_BYTES))
    except ValidationError as error:
        first = error.errors()[0]
        abort(400, f"not a valid {message.__name__}: {first['loc']}: {first['msg']}")
