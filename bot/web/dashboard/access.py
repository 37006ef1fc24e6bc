"""Shows a view to whoever made the request in hand: all of it to the operator, the public part to others."""

from collections.abc import Callable
from typing import TypeVar

from flask import g
from pydantic import BaseModel

from bot.github.app import GitHubApp
from bot.policy.removal import keep_allowed
from bot.settings import ServerSettings
from bot.store.database import Database
from bot.tasks.context import GitHubContext
from bot.web.dashboard.auth import is_operator
from bot.web.dashboard.views.public import PUBLIC
from bot.web.dashboard.views.viewer import Viewer
from bot.web.dashboard.visibility import PATIENCE_SECONDS, VisibilityChecker

M = TypeVar("M", bound=BaseModel)


class ViewAccess:
    def __init__(self, settings: ServerSettings, database: Database) -> None:
        self._settings = settings
        self._database = database
        self._checker = VisibilityChecker(GitHubContext(settings, database, GitHubApp(settings)))

    def read(self, view: Callable[[Viewer], M], patience_seconds: float = PATIENCE_SECONDS) -> M:
        """A repository that GitHub doesn't confirm as public within `patience_seconds` is left out."""
        g.is_operator = is_operator(self._settings, self._database)
        if not g.is_operator:
            self._checker.confirm_stale(patience_seconds)
        with self._database() as session:
            since = self._checker.listening_since
            shown = view(Viewer(session, self._settings, is_operator=g.is_operator, listening_since=since))
        return shown if g.is_operator else keep_allowed(shown, PUBLIC)
