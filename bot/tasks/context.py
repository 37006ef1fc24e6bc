"""What the control tasks work with."""

from collections.abc import Callable
from dataclasses import dataclass

from bot.github.app import GitHubApp
from bot.settings import ServerSettings
from bot.store.database import Database
from bot.tasks.dispatch import Send
from workers.schema.triage import Matrix


@dataclass(frozen=True)
class GitHubContext:
    """Enough to ask GitHub and to record its answer."""

    settings: ServerSettings
    database: Database
    github: GitHubApp


@dataclass(frozen=True)
class Context(GitHubContext):
    matrix: Matrix
    send: Send
    queue_length: Callable[[], int]  # of the control tasks' own queue
