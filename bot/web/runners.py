"""The routes by which a runner shows itself, claims a job and reports on it. 409 tells it to drop the job."""

import hmac
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from flask import Blueprint, abort, g, request
from flask.typing import ResponseReturnValue
from pydantic import ValidationError
from sqlalchemy.orm import Session

from bot.settings import ServerSettings
from bot.store import jobs, leases
from bot.store.database import Database
from bot.store.queue import jobs_in_turn
from bot.store.runners import LOCAL, name_of_token, note_presence
from bot.store.tables import JobRow
from bot.tasks.sending import PUBLISH, Call, Send, wake
from bot.web.body import read_body
from workers.messages import Findings, Message, Trial
from workers.protocol import Applicant, Beat, Presence, Setback, Welcome

M = TypeVar("M", bound=Message)

MAX_BYTES = 32 * 2**20  # findings hold every trial, each with tracebacks and output
NUMBER = f"int(max={2**31 - 1})"  # what an INTEGER column holds
ATTEMPT = f"/jobs/<{NUMBER}:job_id>/attempts/<{NUMBER}:attempt>"
NO_CONTENT = ("", 204)

log = logging.getLogger(__name__)


class RunnerRoutes:
    def __init__(self, settings: ServerSettings, local_token: str, database: Database, send: Send) -> None:
        self._settings = settings
        self._local_token = local_token.encode()
        self._database = database
        self._send = send

    def blueprint(self) -> Blueprint:
        routes = Blueprint("runners", __name__, url_prefix="/runner")
        routes.before_request(self.check_token)
        routes.post("/presence")(self.presence)
        routes.post("/claim")(self.claim)
        routes.post(f"{ATTEMPT}/beat")(self.beat)
        routes.post(f"{ATTEMPT}/trials/<{NUMBER}:position>")(self.trial)
        routes.post(f"{ATTEMPT}/findings")(self.findings)
        routes.post(f"{ATTEMPT}/setback")(self.setback)
        routes.post(f"{ATTEMPT}/release")(self.release)
        return routes

    def check_token(self) -> None:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        if hmac.compare_digest(given.encode(errors="replace"), self._local_token):
            g.token = LOCAL
        else:
            with self._database() as session:
                g.token = name_of_token(session, given)
        if scheme != "Bearer" or g.token is None:
            abort(401, "the runner's token is missing, wrong or revoked")

    def presence(self) -> ResponseReturnValue:
        presence = _read(Presence)
        with self._database.begin() as session:
            note_presence(session, presence, g.token)
        with self._database() as session:
            # This makes up for a lost message, and for a wait or a quota that has ended.
            if presence.idle and jobs_in_turn(session, presence.device, self._settings):
                self._send(wake(presence.device))
        return Welcome(beat_seconds=self._settings.lease_seconds / leases.BEATS_PER_LEASE).model_dump()

    def claim(self) -> ResponseReturnValue:
        applicant = _read(Applicant)
        with self._database.begin() as session:
            claim = leases.claim(session, applicant, g.token, self._settings)
        return claim.model_dump(mode="json") if claim else NO_CONTENT

    def beat(self, job_id: int, attempt: int) -> ResponseReturnValue:
        beat = _read(Beat)
        with self._held(job_id, attempt) as (_, row):
            row.step = beat.step
        return NO_CONTENT

    def trial(self, job_id: int, attempt: int, position: int) -> ResponseReturnValue:
        trial = _read(Trial)
        with self._held(job_id, attempt) as (session, row):
            jobs.add_trial(session, row, position, trial)
        return NO_CONTENT

    def findings(self, job_id: int, attempt: int) -> ResponseReturnValue:
        findings = _read(Findings)
        with self._held(job_id, attempt) as (session, row):
            jobs.finish(session, row, findings)
        log.info("%s: %s", row, findings.status)
        self._send(Call(PUBLISH, row.issue_id))
        return NO_CONTENT

    def setback(self, job_id: int, attempt: int) -> ResponseReturnValue:
        setback = _read(Setback)
        with self._held(job_id, attempt) as (session, row):
            leases.set_back(session, row, setback, self._settings)
        if row.state == "failed":
            self._send(Call(PUBLISH, row.issue_id))
        return NO_CONTENT

    def release(self, job_id: int, attempt: int) -> ResponseReturnValue:
        with self._held(job_id, attempt) as (_, row):
            leases.requeue(row)
        self._send(wake(row.ran_on or "cpu"))
        return NO_CONTENT

    @contextmanager
    def _held(self, job_id: int, attempt: int) -> Iterator[tuple[Session, JobRow]]:
        with self._database.begin() as session:
            row = leases.renew(session, job_id, attempt, g.token, self._settings)
            if row is None:
                abort(409, "this attempt no longer holds the job")
            yield session, row


def _read(message: type[M]) -> M:
    try:
        return message.model_validate_json(read_body(MAX_BYTES))
    except ValidationError as error:
        first = error.errors()[0]
        abort(400, f"not a valid {message.__name__}: {first['loc']}: {first['msg']}")
