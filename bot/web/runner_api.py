"""The routes by which a runner shows itself, claims work and reports on it. 409 tells it to drop the work."""

import hmac
import logging
from collections.abc import Callable, Iterator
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
from bot.store.sweeps import rounds
from bot.store.sweeps.rounds import has_queued_checks
from bot.store.sweeps.schedule import running_sweep
from bot.store.tables import CheckRow, JobRow
from bot.tasks.dispatch import PUBLISH, SWEEP, Send, TaskCall, wake
from bot.web.request import NO_CONTENT, NUMBER, read_message
from workers.schema.follow_up import FollowUpResult
from workers.schema.protocol import AttemptFailure, ClaimRequest, Heartbeat, Presence, PresenceReply
from workers.schema.sweep import CheckResult
from workers.schema.triage import Findings, Trial
from workers.schema.version import HEADER, our_version

CHECK = f"/rounds/<key>/checks/<{NUMBER}:check_id>"
NOT_HELD = "this runner no longer holds the round"
ATTEMPT = f"/jobs/<{NUMBER}:job_id>/attempts/<{NUMBER}:attempt>"
# A runner of another version gets no work, but may still report on what it held when the bot was upgraded.
ASKING_FOR_WORK = {"runners.presence", "runners.claim", "runners.claim_round"}
log = logging.getLogger(__name__)


class RoundRoutes:
    def __init__(self, settings: ServerSettings, database: Database, send: Send) -> None:
        self._settings = settings
        self._database = database
        self._send = send

    def add_to(self, routes: Blueprint) -> None:
        """Which checks the runner's token."""
        routes.post("/rounds")(self.claim_round)
        routes.post("/rounds/<key>/beat")(self.beat_round)
        routes.post("/rounds/<key>/release")(self.release_round)
        routes.post(f"{CHECK}/trials/<{NUMBER}:position>")(self.check_trial)
        routes.post(f"{CHECK}/result")(self.check_result)
        routes.post(f"{CHECK}/setback")(self.check_setback)

    def claim_round(self) -> ResponseReturnValue:
        applicant = read_message(ClaimRequest)
        with self._database.begin() as session:
            rounds.take_round(session, applicant, g.token, self._settings)
        with self._database() as session:  # outside the lock, as findings are large
            held = rounds.held_round(session, applicant.key, g.token, self._settings)
            if not held and running_sweep(session):
                self._send(TaskCall(SWEEP))  # it may be over
        return held.model_dump(mode="json") if held else NO_CONTENT

    def beat_round(self, key: str) -> ResponseReturnValue:
        with self._database.begin() as session:
            is_held = rounds.renew_round(session, _word(key), g.token, self._settings)
        return NO_CONTENT if is_held else abort(409, NOT_HELD)

    def release_round(self, key: str) -> ResponseReturnValue:
        with self._database.begin() as session:
            rounds.release_round(session, _word(key), g.token)
        return NO_CONTENT

    def check_trial(self, key: str, check_id: int, position: int) -> ResponseReturnValue:
        trial = read_message(Trial)
        return self._note(key, check_id, lambda session, row: rounds.add_trial(session, row, position, trial))

    def check_result(self, key: str, check_id: int) -> ResponseReturnValue:
        checked = read_message(CheckResult)
        return self._note(key, check_id, lambda session, row: rounds.finish(session, row, checked))

    def check_setback(self, key: str, check_id: int) -> ResponseReturnValue:
        setback = read_message(AttemptFailure)
        return self._note(key, check_id, lambda _, row: rounds.set_back(row, setback, self._settings))

    def _note(
        self, key: str, check_id: int, note: Callable[[Session, CheckRow], None]
    ) -> ResponseReturnValue:
        with self._database.begin() as session:
            if row := rounds.hold_check(session, check_id, _word(key), g.token, self._settings):
                note(session, row)
            elif not rounds.has_ended(session, check_id, key, g.token):
                abort(409, NOT_HELD)
        return NO_CONTENT


def _word(key: str) -> str:
    return key if key.isascii() and key.isprintable() else abort(409, NOT_HELD)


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
            self._send(TaskCall(PUBLISH, row.issue_id))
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
        self._send(TaskCall(PUBLISH, row.issue_id))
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
