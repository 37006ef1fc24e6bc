"""What the operator does during the soak, with the real commands."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from sqlalchemy import text

from benchmarks.soak.people import People, Story
from bot.store.database import engine_of
from bot.store.deliveries import stored_guids
from bot.store.issues import find_issue
from testkit.deployment import Deployment

PAUSED_DEEDS = 15


@dataclass
class Operator:
    deployment: Deployment
    people: People
    folder: Path
    backups: list[Path] = field(default_factory=list)
    deeds_until_resume: int = 0

    def all(self) -> dict[str, Callable[[], object]]:
        return {
            "issue erased": self.erase,
            "script removed, and the issue erased at once": self._erase_after_removal,
            "posting paused": self.pause,
            "backup made": self.back_up,
            "database lost, and the last backup restored": self.restore,
        }

    def step(self) -> None:
        self.deeds_until_resume -= 1
        if self.deeds_until_resume == 0:
            self.resume()

    def pause(self) -> None:
        self.deployment.operate("pause")
        self.deeds_until_resume = PAUSED_DEEDS

    def resume(self) -> None:
        self.deployment.operate("resume")

    def back_up(self) -> None:
        self.backups.append(self.folder / f"backup-{len(self.backups)}.db")
        self.deployment.operate("backup", self.backups[-1])

    def restore(self) -> None:
        self.deployment.kill_bot()
        engine = engine_of(self.deployment.database)
        if engine.name == "postgresql":
            with engine.begin() as connection:
                connection.execute(text("DROP SCHEMA public CASCADE; CREATE SCHEMA public"))
        engine.dispose()
        for file in self.folder.glob("triage.db*"):
            file.unlink()
        self.deployment.operate("restore", self.backups[-1])

    def erase(self) -> None:
        if story := self._erasable():
            self._erase(story)

    def _erase_after_removal(self) -> None:
        if story := self._erasable():
            with self.deployment.github.lock:
                self.people.take_back(story)
            self.deployment.deliver()
            self._erase(story)

    def _erase(self, story: Story) -> None:
        self.deployment.operate("erase", story.issue.source)
        story.is_erased = True

    def _erasable(self) -> Story | None:
        """Return one whose every event is stored, as a `/triage run` that comes later ends an erasure."""
        for story in reversed(self.people.stories):
            issue = story.issue
            if story.goes_on and story.script and issue.verdicts and self.people.can_reach(issue):
                events = list(self.deployment.github.log)
                guids = [each.guid for each in events if each.payload.get("issue", {}).get("id") == issue.id]
                with self.deployment.database() as session:
                    row = find_issue(session, issue.repository, issue.number)  # a new name may be unknown yet
                    if row and row.github_id == issue.id and len(stored_guids(session, guids)) == len(guids):
                        return story
        return None
