"""The repository that the workflow runs in, with its configuration and its people's roles."""

import logging
import re
import time
from collections.abc import Callable
from functools import cache, cached_property
from typing import TypeVar

from bot.action.workflow import (
    ActionSettings,
    WorkflowEvent,
    api_url,
    is_on_self_hosted_runner,
    job_token,
    required_variable,
    variable,
)
from bot.github.api import GitHubError, as_github_error
from bot.github.events import REPOSITORY_NAME
from bot.github.workflow_token import workflow_repository
from bot.jobs import default_matrix
from bot.repository_config import PATH, ConfigError, RepositoryConfig, parse_config
from workers.errors import InfrastructureError, UnusableInputError
from workers.schema.triage import Matrix

log = logging.getLogger(__name__)
T = TypeVar("T")

# Never at once: a comment that GitHub took, then denied with a 502, needs time to be listed.
RETRY_SECONDS = (2, 10, 60)
LONGEST_WAIT_SECONDS = 120


class Tracker:
    def __init__(self, event: WorkflowEvent) -> None:
        self.settings = ActionSettings.load()
        in_event = event.repository.full_name if event.repository else None
        self.name = variable("GITHUB_REPOSITORY") or in_event or required_variable("GITHUB_REPOSITORY")
        if not re.fullmatch(REPOSITORY_NAME, self.name):
            raise UnusableInputError("GITHUB_REPOSITORY: it is not owner/repo")
        self._in_event = event.repository
        self.remote = workflow_repository(api_url(self.settings.github_url), job_token(), self.name)
        self.is_maintainer = cache(self.remote.is_maintainer)

    @cached_property
    def is_public(self) -> bool:
        """GitHub is asked if the event doesn't describe the repository, as the clock's need not."""
        return not (self._in_event or self.remote.describe()).private

    @cached_property
    def _configuration(self) -> tuple[RepositoryConfig, str | None]:
        try:
            return parse_config(self.remote.read_file(PATH) or b""), None
        except ConfigError as error:
            return RepositoryConfig(), str(error)

    @property
    def config(self) -> RepositoryConfig:
        return self._configuration[0]

    @property
    def config_mistake(self) -> str | None:
        return self._configuration[1]

    @property
    def matrix(self) -> Matrix:
        return self.config.matrix(default_matrix())

    @property
    def label_names(self) -> dict[str, str]:
        return self.config.label_names(self.settings.labels)

    @property
    def is_self_hosted(self) -> bool:
        return self.settings.self_hosted or is_on_self_hosted_runner()

    @property
    def trusts_everyone(self) -> bool:
        """Whether the configuration says in so many words that anyone's script may run."""
        return "unasked" in self.config.model_fields_set and self.config.unasked == "everyone"


def with_retries(call: Callable[[], T]) -> T:
    """Make a call that is safe to repeat. Raises InfrastructureError if GitHub keeps failing."""
    waits = list(RETRY_SECONDS)
    while True:
        try:
            with as_github_error():
                return call()
        except GitHubError as error:
            is_refusal = error.is_permanent or error.status == 401
            if is_refusal or not waits or (error.asked_wait or 0) > LONGEST_WAIT_SECONDS:
                hint = ". Check the job's token and `permissions`" if is_refusal else ""
                raise InfrastructureError(f"{error}{hint}") from None
            wait = max(waits.pop(0), error.asked_wait or 0)
            log.warning("Trying again in %.0f s: %s", wait, error)
            time.sleep(wait)
