"""The faults of the soak."""

import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from benchmarks.soak.people import People
from bot.store.database import engine_of
from testkit.deployment import RUNNERS, Deployment
from testkit.github_server import BAD_GATEWAY, limit
from testkit.postgres import Postgres

CONTROLS = ("control-1", "control-2")
WRITES = ["create_comment", "edit_comment", "add_labels", "react"]
READS = ["get_file", "get_issue", "list_comments", "get_permission", "get_repository"]


@dataclass
class Faults:
    """Each strikes between a deed and its delivery."""

    deployment: Deployment
    people: People
    postgres: Postgres | None

    def all(self) -> dict[str, Callable[[], object]]:
        github, pick, kill = self.deployment.github, self.people.chance.choice, self.deployment.kill
        return {
            "delivery sent twice": lambda: github.outbox.extend(list(github.outbox)),
            "deliveries out of order": github.outbox.reverse,
            "deliveries never sent": github.outbox.clear,
            "web killed": lambda: kill("web"),
            "clock killed": lambda: kill("clock"),
            "runner killed": lambda: kill(pick(RUNNERS)),
            "control killed": lambda: kill(pick(CONTROLS)),
            "both controls killed in a write": lambda: github.hooks.update(
                {pick(WRITES): lambda: [kill(name) for name in CONTROLS]}
            ),
            "Redis killed and emptied": lambda: kill("redis"),
            "database restarted" if self.postgres else "database locked": self._stop_database,
            "502 after a write": lambda: github.faults_after[pick(WRITES)].append(BAD_GATEWAY),
            "502 for a read": lambda: github.faults_before[pick(READS)].append(BAD_GATEWAY),
            "rate limit": lambda: github.faults_before[pick(WRITES + READS)].append(
                limit(pick([403, 429]), 1)
            ),
            "token expired": github.tokens.clear,
            "job that kills its runner": lambda: self.people.open_issue(poisoned=True),
            "our comment deleted": self._delete_comment,
            "issue deleted": partial(self._change, "deleted"),
            "issue locked": partial(self._change, "locked"),
            "issue transferred": self._transfer,
        }

    def _stop_database(self) -> None:
        if self.postgres:
            self.postgres.crash()
            self.deployment.deliver()
            self.postgres.start()
            return
        with closing(sqlite3.connect(str(engine_of(self.deployment.database).url.database), 60)) as locker:
            locker.execute("BEGIN IMMEDIATE")
            time.sleep(9)  # longer than the bot waits for a lock

    def _delete_comment(self) -> None:
        github = self.deployment.github
        # A retracted comment that is deleted stays so. Older stories get no more commands.
        answered = [
            each
            for each in self.people.stories[:-12]
            if each.goes_on and not each.retracted and self.people.can_reach(each.issue)
        ]
        with github.lock:
            if issue := next((each.issue for each in reversed(answered) if each.issue.verdicts), None):
                github.unsay(issue, issue.verdicts[0])

    def _change(self, action: str) -> None:
        if story := self.people.recent_story():
            with self.deployment.github.lock:
                self.deployment.github.change(story.issue, action, **{action: True})

    def _transfer(self) -> None:
        # Commands don't follow an issue to another repository, so only its one comment is expected there.
        story = self.people.recent_story()
        if story and story.issue.repository not in self.deployment.github.private:  # which GitHub refuses
            with self.deployment.github.lock:
                moved = self.deployment.github.transfer(story.issue, "Acme/archive")
            self.people.transferred.append(moved)
