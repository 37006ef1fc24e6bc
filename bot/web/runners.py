"""The routes by which a runner shows itself, claims a job and reports on it. 409 tells it to drop the job."""

import hmac
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from flask import Blueprint, Response, abort, g, request
from flask.typing import ResponseReturnValue
from sqlalchemy.orm import Session

from bot.settings import ServerSettings
from bot.store import jobs, leases
from bot.store.database import Database
from bot.store.queue import jobs_in_turn, keeps_a_verdict_waiting
from bot.store.runners import LOCAL, name_of_token, note_presence, note_refusal, version_mismatch
from bot.store.sweeps.rounds import has_queued_checks
from bot.store.tables import JobRow
from bot.tasks.sending import PUBLISH, Call, Send, wake
from bot.web.messages import NO_CONTENT, NUMBER, read_message
from bot.web.rounds import RoundRoutes
from workers.schema.follow_up import FollowUpResult
from workers.schema.protocol import AttemptFailure, ClaimRequest, Heartbeat, Presence, PresenceReply
from workers.schema.triage import Findings, Trial
from workers.schema.version import HEADER, our_version

ATTEMPT = f"/jobs/<{NUMBER}:job_id>/attempts/<{NUMBER}:attempt>"
# A runner of another version gets no work, but may still report on what it held when the bot was upgraded.
ASKING_FOR_WORK = {"runners.presence", "runners.claim", "runners.claim_round"}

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
        routes.before_request(self.check_version)
        routes.after_request(_name_our_version)
        routes.post("/presence")(self.presence)
        routes.post("/claim")(self.claim)
        routes.post(f"{ATTEMPT}/beat")(self.beat)
        routes.post(f"{ATTEMPT}/trials/<{NUMBER}:position>")(self.trial)
        routes.post(f"{ATTEMPT}/findings")(self.findings)
        routes.post(f"{ATTEMPT}/sequel")(self.sequel)
        routes.post(f"{ATTEMPT}/setback")(self.setback)
        routes.post(f"{ATTEMPT}/release")(self.release)
        RoundRoutes(self._settings, self._database, self._send).add_to(routes)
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

    def check_version(self) -> ResponseReturnValue | None:
        version = request.headers.get(HEADER)
        if request.endpoint not in ASKING_FOR_WORK or version == our_version():
            return None
        presence = read_message(Presence)
        with self._database.begin() as session:
            if note_refusal(session, presence, g.token, version, self._settings):
                log.error("%s gets no work: %s", presence.name, version_mismatch(version))
        return {"error": version_mismatch(version)}, HTTPStatus.UPGRADE_REQUIRED

    def presence(self) -> ResponseReturnValue:
        presence = read_message(Presence)
        with self._database.begin() as session:
            note_presence(session, presence, g.token)
        with self._database() as session:
            # This makes up for a lost message, and for a wait or a quota that has ended.
            if presence.idle and (
                jobs_in_turn(session, presence.device, self._settings)
                or has_queued_checks(session, presence.device)
            ):
                self._send(wake(presence.device))
        return PresenceReply(beat_seconds=self._settings.lease_seconds / leases.BEATS_PER_LEASE).model_dump()

    def claim(self) -> ResponseReturnValue:
        applicant = read_message(ClaimRequest)
        with self._database.begin() as session:
            claim = leases.claim(session, applicant, g.token, self._settings)
        return claim.model_dump(mode="json") if claim else NO_CONTENT

    def beat(self, job_id: int, attempt: int) -> ResponseReturnValue:
        beat = read_message(Heartbeat)
        with self._held(job_id, attempt) as (session, row):
            row.step = beat.step
            beat_seconds = self._settings.lease_seconds / leases.BEATS_PER_LEASE
            if keeps_a_verdict_waiting(session, row, self._settings, beat_seconds):
                leases.requeue(row)  # it goes on later from the trials that it has reported
        if row.state == "queued":
            abort(409, "another issue waits for its verdict")
        return NO_CONTENT

    def trial(self, job_id: int, attempt: int, position: int) -> ResponseReturnValue:
        trial = read_message(Trial)
        with self._held(job_id, attempt) as (session, row):
            jobs.add_trial(session, row, position, trial)
        return NO_CONTENT

    def findings(self, job_id: int, attempt: int) -> ResponseReturnValue:
        return self._finish(job_id, attempt, read_message(Findings))

    def sequel(self, job_id: int, attempt: int) -> ResponseReturnValue:
        return self._finish(job_id, attempt, read_message(FollowUpResult))

    def setback(self, job_id: int, attempt: int) -> ResponseReturnValue:
        setback = read_message(AttemptFailure)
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

    def _finish(self, job_id: int, attempt: int, found: Findings | FollowUpResult) -> ResponseReturnValue:
        with self._held(job_id, attempt) as (session, row):
            if isinstance(found, FollowUpResult) != bool(row.follows):
                abort(400, "a follow-up ends with a sequel, and any other job with findings")
            jobs.finish(session, row, found)
        log.info("%s: %s", row, row.status or "followed up")
        self._send(Call(PUBLISH, row.issue_id))
        return NO_CONTENT

    @contextmanager
    def _held(self, job_id: int, attempt: int) -> Iterator[tuple[Session, JobRow]]:
        with self._database.begin() as session:
            row = leases.renew(session, job_id, attempt, g.token, self._settings)
            if row is None:
                abort(409, "this attempt no longer holds the job")
            yield session, row


def _name_our_version(response: Response) -> Response:
    response.headers[HEADER] = our_version()
    return response
