"""A runner's side of the bot's HTTP routes."""

from http import HTTPStatus

import requests
from requests.adapters import HTTPAdapter, Retry

from workers.messages import Findings, Message, Trial
from workers.protocol import Applicant, Beat, Claim, Setback

TIMEOUT_SECONDS = 20
# About a minute in all, which outlasts a restart of the bot. Each request is safe to repeat.
PATIENT = Retry(total=6, backoff_factor=1, status_forcelist=(500, 502, 503, 504), allowed_methods=None)


class NotOursError(Exception):
    """The job is done, gone, or another attempt's."""


class BotClient:
    """Raises NotOursError, or requests' own errors when the bot is away or refuses the token."""

    def __init__(self, address: str, token: str, job_id: int) -> None:
        self.job_id = job_id
        self._job_url = f"{address}/runner/jobs/{job_id:d}"
        self._token = token

    def claim(self, runner_name: str) -> Claim:
        response = self._post("claim", Applicant(name=runner_name), PATIENT)
        return Claim.model_validate_json(response.content)

    def beat(self, attempt: int, step: str | None) -> None:
        self._post(f"attempts/{attempt}/beat", Beat(step=step))

    def report_trial(self, attempt: int, position: int, trial: Trial) -> None:
        self._post(f"attempts/{attempt}/trials/{position}", trial, PATIENT)

    def hand_in(self, attempt: int, findings: Findings) -> None:
        self._post(f"attempts/{attempt}/findings", findings, PATIENT)

    def give_up(self, attempt: int, setback: Setback) -> None:
        self._post(f"attempts/{attempt}/setback", setback, PATIENT)

    def release(self, attempt: int) -> None:
        self._post(f"attempts/{attempt}/release", Message())

    def _post(self, path: str, message: Message, retry: Retry | int = 0) -> requests.Response:
        # A session for each request, as the heartbeat has a thread of its own.
        with requests.Session() as session:
            session.trust_env = False  # a proxy meant for the package index must not see the token
            session.mount(self._job_url, HTTPAdapter(max_retries=retry))
            response = session.post(
                f"{self._job_url}/{path}",
                json=message.model_dump(mode="json"),
                headers={"Authorization": f"Bearer {self._token}"},
                timeout=TIMEOUT_SECONDS,
            )
        if response.status_code == HTTPStatus.CONFLICT:
            raise NotOursError
        response.raise_for_status()
        return response
