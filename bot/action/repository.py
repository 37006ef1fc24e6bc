"""Hands the repository to `run`, which has no token to fetch it with."""

import logging
import tempfile
from pathlib import Path

from bot.action.folder import ActionWork, WorkFolder
from bot.action.tracker import Tracker, with_retries
from workers.environments.cache_dir import CacheDir
from workers.environments.repositories import MOST_BYTES, GitSource, Repositories
from workers.errors import InfrastructureError, UnusableInputError

log = logging.getLogger(__name__)


def hand_over_repository(tracker: Tracker, work: ActionWork, folder: WorkFolder) -> None:
    """Put the recent commits into the folder, and those of standing verdicts, if a test is to be run."""
    runs = [each for each in work.assignments if (each.watch or each.job.test) and not each.waits]
    if not runs:
        return
    tests = [each.findings.test for each in runs if each.findings and each.findings.test]
    with tempfile.TemporaryDirectory() as scratch:
        try:
            address, authorization = with_retries(tracker.remote.git_access)
            source = GitSource(address, (("http.extraHeader", f"Authorization: {authorization}"),))
            mirror = Repositories(CacheDir(Path(scratch), MOST_BYTES), lambda name: source).mirror(
                tracker.name
            )
            mirror.head()
        except (InfrastructureError, UnusableInputError) as error:
            log.error("No test of the repository will run: %s", error)  # the other work needs none of it
            return
        for commit in filter(None, {test.project.commit for test in tests}):
            try:
                mirror.provide(commit)
            except InfrastructureError as error:  # the branch was rewritten
                log.warning("The verdict at commit %s will not be rechecked: %s", commit, error)
        mirror.save_as(folder.repository)
