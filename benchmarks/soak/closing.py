"""Fixed issues during the soak: what people do about the bot's closing them, and how each must end."""

from collections import Counter
from dataclasses import dataclass

from sqlalchemy import update

from benchmarks.soak.owners import LASTING
from benchmarks.soak.people import People
from bot.store.columns import now
from bot.store.marks import clear_mark
from bot.store.tables import IssueRow
from bot.tasks.dispatch import CLOSE
from testkit.deployment import Deployment
from testkit.fake_runner import FIXED, body_that
from testkit.github_shapes import APP_LOGIN
from testkit.github_world import Issue

CONFIG = "close_fixed_after_days: 7"


@dataclass
class FixedIssue:
    issue: Issue
    is_due: bool = False  # its notice has been cut short, so an objection might come too late
    objected_at: int | None = None  # the length of its timeline when a person first objected


class FixedIssues:
    def __init__(self, deployment: Deployment, people: People) -> None:
        self.deployment = deployment
        self.github, self.chance, self.owners = people.github, people.chance, people.owners
        self.issues: list[FixedIssue] = []
        self.deeds: Counter[str] = Counter()
        for name in self.owners.in_use[:LASTING]:
            self.github.configs[name] = CONFIG

    def act(self) -> None:
        undisputed = [each for each in self.issues if each.objected_at is None]
        ready = [each for each in undisputed if each.issue.state == "closed" or _can_be_answered(each)]
        if not ready or self.chance.random() < 0.3:
            repository = self.chance.choice(self.owners.in_use[:LASTING])
            with self.github.lock:
                self.issues.append(
                    FixedIssue(self.github.open_issue(body_that(FIXED), repository=repository))
                )
            return
        fixed = self.chance.choice(ready)
        if fixed.issue.state == "open" and self.chance.random() < 0.5:
            self.end_notices([fixed])
        else:
            with self.github.lock:
                self._object(fixed)

    def end_notices(self, issues: list[FixedIssue]) -> None:
        """Let the announced days pass, and bring on the hourly look for issues to close."""
        ids = [each.issue.id for each in issues]
        with self.deployment.database.begin() as session:
            announced = update(IssueRow).where(IssueRow.github_id.in_(ids), IssueRow.closes_at.is_not(None))
            session.execute(announced.values(closes_at=now()))
            clear_mark(session, CLOSE)
        for each in issues:
            each.is_due = True

    def are_all_closed(self) -> bool:
        return all(each.issue.state == "closed" for each in self.issues if each.objected_at is None)

    def endings(self) -> dict[str, str]:
        return {f"{each.issue.source} ({each.issue.id})": _ending_of(each) for each in self.issues}

    def _object(self, fixed: FixedIssue) -> None:
        github, issue = self.github, fixed.issue
        kind = self.chance.choice(["comment", "edit", "closing and reopening"])
        if issue.state == "closed":
            kind = "reopening"
        fixed.objected_at = len(issue.history)
        if kind == "comment":
            github.say(issue, "It still fails for me.", "someone")
        elif kind == "edit":
            github.edit(issue, f"{issue.body}\nEdit: it still fails.")
        else:
            if issue.state == "open":
                github.change(issue, "closed", state="closed")
            github.change(issue, "reopened", by="reporter", state="open")
        self.deeds[f"objection by {kind}"] += 1
        if self.chance.random() < 0.25:  # its event is lost for good
            github.log.remove(github.outbox.pop())


def _can_be_answered(fixed: FixedIssue) -> bool:
    return not fixed.is_due and any("will close this issue" in reply for reply in fixed.issue.replies)


def _ending_of(fixed: FixedIssue) -> str:
    issue = fixed.issue
    if len(issue.verdicts) != 1 or len(issue.replies) > 2:  # the announcement, and the closing comment
        return "DOUBLED" if issue.verdicts else "LOST"
    if fixed.objected_at is None:
        return "closed as fixed" if issue.state == "closed" else "NEVER CLOSED"
    if ("closed", APP_LOGIN, None) in issue.history[fixed.objected_at :]:
        return "CLOSED AGAINST A PERSON"
    return "kept open, as a person objected"
