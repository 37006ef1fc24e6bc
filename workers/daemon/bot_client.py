"""A runner's side of the bot's HTTP routes."""

import uuid
from http import HTTPStatus

import requests
from requests.adapters import HTTPAdapter, Retry

from workers.errors import InfrastructureError
from workers.schema.follow_up import FollowUpResult
from workers.schema.protocol import AttemptFailure, Claim, ClaimRequest, Heartbeat, Presence, PresenceReply
from workers.schema.sweep import Round
from workers.schema.triage import Findings, Message, Trial
from workers.schema.version import HEADER, our_version

TIMEOUT_SECONDS = 20
# About a minute in all, which outlasts a restart of the bot. Each request is safe to repeat.
PATIENT = Retry(
    total=18, backoff_factor=0.25, backoff_max=4, status_forcelist=(500, 502, 503, 504), allowed_methods=None
)


class NotOursError(Exception):
    """The job is done, cancelled, or another attempt's; or our token was revoked."""


def failure_for_refusal(error: requests.HTTPError) -> AttemptFailure:
    """For a result that the bot or a proxy won't take. Left unsaid, it would look like a dead runner."""
    answer = error.response
    return AttemptFailure(
        reason=f"its result was refused with {answer.status_code}: {answer.text[:300]}", retry=True
    )


class OtherVersionError(InfrastructureError):
    """The bot's version is not ours, so neither could be trusted to understand the other."""

    def __init__(self, response: requests.Response) -> None:
        super().__init__(
            f"this runner's version is {our_version()}, and the bot's is "
            f"{response.headers.get(HEADER, 'older')}: install the same on both"
        )


class BotClient:
    """Raises NotOursError about a job, or requests' own errors when the bot is away or refuses us."""

    def __init__(self, address: str, token: str) -> None:
        self._address = address
        self._token = token

    def show_presence(self, presence: Presence) -> PresenceReply:
        """Raises OtherVersionError."""
        response = self._post("presence", presence)
        if response.headers.get(HEADER) != our_version():  # a bot too old to compare them itself
            raise OtherVersionError(response)
        return PresenceReply.model_validate_json(response.content)

    def claim(self, presence: Presence) -> Claim | None:
        response = self._post("claim", ClaimRequest(**dict(presence), key=uuid.uuid4().hex), PATIENT)
        return Claim.model_validate_json(response.content) if response.content else None

    def beat(self, claim: Claim, step: str | None) -> None:
        self._report(claim, "beat", Heartbeat(step=step))

    def report_trial(self, claim: Claim, position: int, trial: Trial) -> None:
        self._report(claim, f"trials/{position}", trial, PATIENT)

    def hand_in(self, claim: Claim, found: Findings | FollowUpResult) -> None:
        try:
            self._report(claim, "sequel" if isinstance(found, FollowUpResult) else "findings", found, PATIENT)
        except requests.HTTPError as error:
            self.give_up(claim, failure_for_refusal(error))

    def give_up(self, claim: Claim, setback: AttemptFailure) -> None:
        self._report(claim, "setback", setback, PATIENT)

    def release(self, claim: Claim) -> None:
        self._report(claim, "release", Message())

    def claim_round(self, presence: Presence) -> Round | None:
        response = self._post("rounds", ClaimRequest(**dict(presence), key=uuid.uuid4().hex), PATIENT)
        return Round.model_validate_json(response.content) if response.content else None

    def report_on_round(self, held: Round, path: str, message: Message, retry: Retry | int = 0) -> None:
        self._post_if_ours(f"rounds/{held.key}/{path}", message, retry)

    def _report(self, claim: Claim, path: str, message: Message, retry: Retry | int = 0) -> None:
        self._post_if_ours(f"jobs/{claim.job_id}/attempts/{claim.attempt}/{path}", message, retry)

    def _post_if_ours(self, path: str, message: Message, retry: Retry | int) -> None:
        try:
            self._post(path, message, retry)
        except requests.HTTPError as error:
            if error.response.status_code in (HTTPStatus.CONFLICT, HTTPStatus.UNAUTHORIZED):
                raise NotOursError from None
            raise

    def _post(self, path: str, message: Message, retry: Retry | int = 0) -> requests.Response:
        # A session for each request, as the heartbeats have threads of their own.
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
