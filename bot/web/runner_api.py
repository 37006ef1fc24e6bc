"""Serves `/runner`, the API by which runners check in, claim work, fetch code and report results.

An answer of 409 tells a runner that it no longer holds the work and must drop it.
"""

import hmac
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from types import MappingProxyType
from typing import Any, Generic

import requests
from flask import Blueprint, Response, abort, g, request
from flask.typing import ResponseReturnValue
from sqlalchemy.orm import Session

from bot.github.api import GitHubError
from bot.github.app import GitHubApp
from bot.settings import ServerSettings
from bot.store.database import Database
from bot.store.job_leases import JobLeases, fetchable_repository
from bot.store.leases import Leases, R, beat_seconds, claimable_jobs
from bot.store.pull_requests import PullCheckLeases, has_queued_pull_checks
from bot.store.runners import LOCAL, name_of_token, record_presence, record_refusal, version_mismatch
from bot.store.sweeps.rounds import RoundLeases, has_queued_checks
from bot.store.sweeps.schedule import running_sweep
from bot.store.tables import CheckRow, JobRow, PullCheckRow
from bot.tasks.dispatch import ANSWER, PUBLISH, SWEEP, Send, TaskCall, wake
from bot.web.request import NO_CONTENT, NUMBER, read_body, read_message
from workers.schema.follow_up import FollowUpResult
from workers.schema.protocol import (
    HEADER,
    AttemptFailure,
    ClaimRequest,
    Heartbeat,
    Presence,
    PresenceReply,
    our_version,
)
from workers.schema.sweep import CheckResult
from workers.schema.triage import Findings, Message, Trial

log = logging.getLogger(__name__)

GIT_REQUEST_BYTES = 2**20
GIT_CHUNK_BYTES = 2**16
GIT_TIMEOUT_SECONDS = 120
GIT_HEADERS = ("Content-Type", "Content-Encoding", "Git-Protocol")
NOT_HELD = "this runner no longer holds the work"
# A runner of another version gets no work, but may still report on what it held when the bot was upgraded.
ASKING_FOR_WORK = {
    "runners.presence",
    "runners.jobs.claim",
    "runners.checks.claim",
    "runners.pull_checks.claim",
}


class LeaseRoutes(Generic[R]):
    """The routes for one kind of leased work. Each variable in their paths is a column of its table."""

    leases: type[Leases[R]]
    claim_path: str
    lease_path: str
    row_path: str  # follows `lease_path`, if one lease covers several rows
    results: Mapping[str, type[Message]]  # the type of each result, by the last part of its path

    def __init__(self, settings: ServerSettings, database: Database, send: Send) -> None:
        self._settings = settings
        self._database = database
        self._send = send

    def blueprint(self) -> Blueprint:
        routes = Blueprint(self.leases.table.__tablename__, __name__)
        row_path = self.lease_path + self.row_path
        routes.post(self.claim_path)(self.claim)
        routes.post(f"{self.lease_path}/beat")(self.beat)
        routes.post(f"{self.lease_path}/release")(self.release)
        routes.post(f"{row_path}/trials/<{NUMBER}:position>")(self.trial)
        routes.post(f"{row_path}/setback")(self.failure)
        for name, message in self.results.items():
            routes.add_url_rule(f"{row_path}/{name}", name, partial(self.result, message), methods=["POST"])
        return routes

    def on_nothing_to_claim(self, session: Session) -> None:
        """Act after a runner's claim has found no work. By default, do nothing."""

    def check_result(self, row: R, result: Message) -> None:
        """Abort if the result is of the wrong type for this row."""

    def on_reported(self, row: R) -> None:
        """Act after a runner's report on this row is committed. By default, do nothing."""

    def claim(self) -> ResponseReturnValue:
        claim = read_message(ClaimRequest)
        with self._begin() as leases:
            leases.claim(claim, g.token)
        with self._begin() as leases:  # outside the write lock, as findings are large
            rows = leases.held(claim_key=claim.key, token=g.token)
            if rows and (assignment := leases.assignment(claim, rows)):
                return assignment.model_dump(mode="json")
            self.on_nothing_to_claim(leases.session)
        return NO_CONTENT

    def beat(self, **path: Any) -> ResponseReturnValue:
        step = read_message(Heartbeat).step
        with self._begin() as leases:
            is_held = leases.beat(step, **_lease_in(path))
        return NO_CONTENT if is_held else abort(409, NOT_HELD)

    def release(self, **path: Any) -> ResponseReturnValue:
        with self._begin() as leases:
            rows = leases.release(**_lease_in(path))
        if not rows:
            abort(409, NOT_HELD)
        self._send(wake(leases.device_of(rows[0])))
        return NO_CONTENT

    def trial(self, position: int, **path: Any) -> ResponseReturnValue:
        trial = read_message(Trial)
        return self._record(path, lambda leases, row: leases.add_trial(row, position, trial))

    def failure(self, **path: Any) -> ResponseReturnValue:
        failure = read_message(AttemptFailure)
        return self._record(path, lambda leases, row: leases.fail(row, failure))

    def result(self, message: type[Message], **path: Any) -> ResponseReturnValue:
        result = read_message(message)

        def finish(leases: Leases[R], row: R) -> None:
            self.check_result(row, result)
            leases.finish(row, result)

        return self._record(path, finish)

    def _record(self, path: dict[str, Any], record: Callable[[Leases[R], R], None]) -> ResponseReturnValue:
        """Renew the lease that the path names, and call `record` on its row. Answer 409 if it has ended."""
        lease = _lease_in(path)
        with self._begin() as leases:
            rows = leases.renew(**lease)
            if not rows:
                # A repeated report, or one on an erased issue, must not end the work on the other rows.
                whole_lease = {key: value for key, value in lease.items() if f":{key}>" not in self.row_path}
                return NO_CONTENT if leases.held(**whole_lease) else abort(409, NOT_HELD)
            record(leases, rows[0])
        self.on_reported(rows[0])
        return NO_CONTENT

    @contextmanager
    def _begin(self) -> Iterator[Leases[R]]:
        with self._database.begin() as session:
            yield self.leases(session, self._settings)


def _lease_in(path: dict[str, Any]) -> dict[str, Any]:
    """Return the column values that identify a lease: the path's variables and the runner's token."""
    if not all(str(value).isprintable() for value in path.values()):  # PostgreSQL fails on a NUL
        abort(409, NOT_HELD)
    return path | {"token": g.token}


class JobRoutes(LeaseRoutes[JobRow]):
    leases = JobLeases
    claim_path = "/claim"
    lease_path = f"/jobs/<{NUMBER}:id>/attempts/<{NUMBER}:attempt>"
    row_path = ""
    results = MappingProxyType({"findings": Findings, "sequel": FollowUpResult})

    def check_result(self, row: JobRow, result: Message) -> None:
        if isinstance(result, FollowUpResult) != bool(row.follows):
            abort(400, "a follow-up's result goes to /sequel, and any other job's to /findings")

    def on_reported(self, row: JobRow) -> None:
        if not row.is_active:
            self._send(TaskCall(PUBLISH, row.issue_id))


class RoundRoutes(LeaseRoutes[CheckRow]):
    """The routes for a sweep's checks, which a runner claims in batches called rounds."""

    leases = RoundLeases
    claim_path = "/rounds"
    lease_path = "/rounds/<claim_key>"
    row_path = f"/checks/<{NUMBER}:id>"
    results = MappingProxyType({"result": CheckResult})

    def on_nothing_to_claim(self, session: Session) -> None:
        if running_sweep(session):
            self._send(TaskCall(SWEEP))  # the sweep may have just finished


class PullRoundRoutes(LeaseRoutes[PullCheckRow]):
    leases = PullCheckLeases
    claim_path = "/pull-rounds"
    lease_path = "/pull-rounds/<claim_key>"
    row_path = RoundRoutes.row_path
    results = RoundRoutes.results

    def on_reported(self, row: PullCheckRow) -> None:
        if row.state in ("done", "failed"):
            self._send(TaskCall(ANSWER, row.pull_request_id))


class RunnerRoutes:
    """All routes under `/runner`, behind the checks of the runner's token and version."""

    def __init__(self, settings: ServerSettings, local_token: str, database: Database, send: Send) -> None:
        self._settings = settings
        self._local_token = local_token.encode()
        self._database = database
        self._send = send

    def blueprint(self) -> Blueprint:
        routes = Blueprint("runners", __name__, url_prefix="/runner")
        routes.before_request(self.check_token)
        routes.before_request(self.check_version)
        routes.after_request(_add_version_header)
        routes.post("/presence")(self.presence)
        for kind in (JobRoutes, RoundRoutes, PullRoundRoutes):
            routes.register_blueprint(kind(self._settings, self._database, self._send).blueprint())
        routes.register_blueprint(_git_routes(self._settings, self._database))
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
            if record_refusal(session, presence, g.token, version, self._settings):
                log.error("%s gets no work: %s", presence.name, version_mismatch(version))
        return {"error": version_mismatch(version)}, HTTPStatus.UPGRADE_REQUIRED

    def presence(self) -> ResponseReturnValue:
        presence = read_message(Presence)
        with self._database.begin() as session:
            record_presence(session, presence, g.token)
        with self._database() as session:
            # Wake an idle runner if work waits: a message may have been lost, or a delay or quota ended.
            if presence.idle and (
                claimable_jobs(session, presence.device, self._settings)
                or has_queued_checks(session, presence.device)
                or has_queued_pull_checks(session, presence.device)
            ):
                self._send(wake(presence.device))
        return PresenceReply(beat_seconds=beat_seconds(self._settings)).model_dump()


def _git_routes(settings: ServerSettings, database: Database) -> Blueprint:
    """Return routes that relay `git fetch` to GitHub, so that a runner never needs a GitHub token.

    They rely on the parent blueprint to check the runner's token. There is no route for a push.
    """
    routes = Blueprint("git", __name__, url_prefix="/git/<owner>/<name>")
    github = GitHubApp(settings)

    @routes.get("/info/refs")
    def list_refs(owner: str, name: str) -> ResponseReturnValue:
        return relay(f"{owner}/{name}", "info/refs?service=git-upload-pack")

    @routes.post("/git-upload-pack")
    def upload_pack(owner: str, name: str) -> ResponseReturnValue:
        return relay(f"{owner}/{name}", "git-upload-pack")

    def relay(name: str, path: str) -> ResponseReturnValue:
        with database() as session:
            repository = (
                fetchable_repository(session, name, g.token, settings) if name.isprintable() else None
            )
        if repository is None:
            abort(403, "this runner holds no work that needs this repository")
        headers = {key: request.headers[key] for key in GIT_HEADERS if key in request.headers}
        try:
            with github.repository(repository.installation_id, repository.name) as remote:
                address, authorization = remote.git_access()
            answer = requests.request(
                request.method,
                f"{address}/{path}",
                data=read_body(GIT_REQUEST_BYTES),
                headers=headers | {"Authorization": authorization},
                stream=True,
                timeout=GIT_TIMEOUT_SECONDS,
            )
            answer.raise_for_status()
        except (GitHubError, requests.RequestException) as error:
            log.warning("%s: GitHub did not give it to a runner: %s", repository.name, error)
            abort(502, "GitHub did not give the repository")
        chunks = answer.iter_content(GIT_CHUNK_BYTES)
        relayed = Response(chunks, content_type=answer.headers.get("Content-Type"))
        relayed.call_on_close(answer.close)
        return relayed

    return routes


def _add_version_header(response: Response) -> Response:
    response.headers[HEADER] = our_version()
    return response
