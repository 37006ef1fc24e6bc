"""What the control tasks work with."""

from dataclasses import dataclass

from bot.github.app import GitHubApp
from bot.settings import ServerSettings
from bot.store.database import Database
from bot.tasks.sending import Send
from workers.messages import Matrix

# How long a task that died keeps its row. Well over the 15 s that PyGithub gives a request.
TASK_LEASE_SECONDS = 120


@dataclass(frozen=True)
class Context:
    settings: ServerSettings
    database: Database
    github: GitHubApp
    matrix: Matrix
    send: Send
