"""The HTTP client with which a runner claims work from the bot and reports on it."""

import uuid
from http import HTTPStatus

import requests
from requests.adapters import HTTPAdapter, Retry

from workers.environments.repositories import GitSource
from workers.errors import InfrastructureError
from workers.schema.follow_up import FollowUpResult
from workers.schema.protocol import (
    HEADER,
    AttemptFailure,
    Claim,
    ClaimRequest,
    Heartbeat,
    Presence,
    PresenceReply,
    our_version,
)
from workers.schema.sweep import CheckResult, Round
from workers.schema.triage import Findings, Message, Trial

Lease = Claim | Round  # the work that one lease covers
Result = Findings | FollowUpResult | CheckResult
RESULT_ROUTES = {Findings: "findings", FollowUpResult: "sequel", CheckResult: "result"}
TIMEOUT_SECONDS = 20
# This retries for about a minute, which outlasts a restart of the bot. Every request is safe to repeat.
LONG_RETRY = Retry(
    total=18, backoff_factor=0.25, backoff_max=4, status_forcelist=(500, 502, 503, 504), allowed_methods=None
)


class LeaseLostError(Exception):
    """The lease has ended: the work is done, cancelled or reassigned, or our token was revoked."""


class OtherVersionError(InfrastructureError):
    """The bot and this runner have different versions, so they might misread each other's messages."""

    def __init__(self, response: requests.Response) -> None:
        super().__init__(
            f"this runner's version is {our_version()}, and the bot's is "
            f"{response.headers.get(HEADER, 'unknown')}: install the same on both"
        )


class BotClient:
    """Calls the bot. Raises LeaseLostError when a lease has ended, and requests' errors when a call fails."""

    def __init__(self, address: str, token: str) -> None:
        self._address = address
        self._token = token

    def show_presence(self, presence: Presence) -> PresenceReply:
        """Tell the bot that this runner is alive. Raises OtherVersionError."""
        return PresenceReply.model_validate_json(self._post("presence", presence).content)

    def claim(self, presence: Presence) -> Claim | None:
        content = self._claim("claim", presence)
        return Claim.model_validate_json(content) if content else None

    def claim_round(self, presence: Presence) -> Round | None:
        """Claim a round of a pull request's checks, or else of a sweep's. Return None if none waits."""
        content = self._claim("pull-rounds", presence) or self._claim("rounds", presence)
        return Round.model_validate_json(content) if content else None

    def git_source(self, name: str) -> GitSource:
        """Return where to fetch a repository. The bot relays it only while we lease work that needs it."""
        # Use no proxy, because one that is meant for the package index must not see the token.
        settings = ("http.extraHeader", f"Authorization: Bearer {self._token}"), ("http.proxy", "")
        return GitSource(f"{self._address}/runner/git/{name}", settings)

    def beat(self, lease: Lease, step: str | None) -> None:
        self._report(lease, "beat", Heartbeat(step=step))

    def release(self, lease: Lease) -> None:
        self._report(lease, "release", Message())

    def report_trial(self, lease: Lease, position: int, trial: Trial, item: str = "") -> None:
        """Send a finished trial. In a round, `item` is the path of its check, such as "checks/7/"."""
        self._report(lease, f"{item}trials/{position}", trial, LONG_RETRY)

    def report_result(self, lease: Lease, result: Result, item: str = "") -> None:
        try:
            self._report(lease, item + RESULT_ROUTES[type(result)], result, LONG_RETRY)
        except requests.HTTPError as error:
            # The bot or a proxy rejected the result. Report that, or the runner would seem to have died.
            reason = f"its result was refused with {error.response.status_code}: {error.response.text[:300]}"
            self.give_up(lease, AttemptFailure(reason=reason, retry=True), item)

    def give_up(self, lease: Lease, failure: AttemptFailure, item: str = "") -> None:
        self._report(lease, f"{item}setback", failure, LONG_RETRY)

    def _claim(self, path: str, presence: Presence) -> bytes:
        return self._post(path, ClaimRequest(**dict(presence), key=uuid.uuid4().hex), LONG_RETRY).content

    def _report(self, lease: Lease, path: str, message: Message, retry: Retry | int = 0) -> None:
        try:
            self._post(f"{_path_of(lease)}/{path}", message, retry)
        except requests.HTTPError as error:
            if error.response.status_code in (HTTPStatus.CONFLICT, HTTPStatus.UNAUTHORIZED):
                raise LeaseLostError from None
            raise

    def _post(self, path: str, message: Message, retry: Retry | int = 0) -> requests.Response:
        # Use a new session for each request, because heartbeats come from other threads.
        with requests.Session() as session:
            session.trust_env = False  # a proxy meant for the package index must not see the token
            session.mount(self._address, HTTPAdapter(max_retries=retry))
            response = session.post(
                f"{self._address}/runner/{path}",
                json=message.model_dump(mode="json"),
                headers={"Authorization": f"Bearer {self._token}", HEADER: our_version()},
                timeout=TIMEOUT_SECONDS,
            )
        if response.status_code == HTTPStatus.UPGRADE_REQUIRED:
            raise OtherVersionError(response)
        response.raise_for_status()
        return response


def _path_of(lease: Lease) -> str:
    if isinstance(lease, Round):
        return f"{'pull-rounds' if lease.pull_request else 'rounds'}/{lease.key}"
    return f"jobs/{lease.job_id}/attempts/{lease.attempt}"
