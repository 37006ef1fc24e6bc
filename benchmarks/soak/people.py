"""What people do during the soak, and what each issue must then end with. It never reads the bot's record."""

import random
import re
from collections import Counter
from dataclasses import dataclass, field

from benchmarks.soak.owners import Owners
from testkit.fake_runner import KILLS, body_that
from testkit.github_server import GitHub
from testkit.github_world import Issue, Post
from testkit.samples import BODY, ERROR, FIRST_BAD, SCRIPT, fenced

MARKER = re.compile(r"x \+ ([1-9][0-9]{8})\b")


@dataclass
class Story:
    issue: Issue
    script: str | None = None  # a word that only the right script holds
    first_bad: str = FIRST_BAD
    is_ours: bool = True
    retracted: bool = False
    poisoned: bool = False
    is_erased: bool = False
    typos: int = 0
    commands: list[Post] = field(default_factory=list)
    holder: Post | None = None  # the issue or comment that has the script
    markers: list[str] = field(default_factory=list)  # of all its scripts
    removed: list[str] = field(default_factory=list)  # those that were taken back
    sources: set[str] = field(default_factory=set)  # the addresses that it has had

    @property
    def goes_on(self) -> bool:
        issue = self.issue
        return self.is_ours and not (
            self.poisoned or self.is_erased or self.removed or issue.deleted or issue.locked or issue.moved_to
        )

    def expected_words(self) -> list[str]:
        if self.poisoned:
            return ["**Could not run**"]
        if self.retracted:
            return ["**Retracted**"]
        if self.removed:  # the verdict may stand without its script, or be one on what is left
            return []
        return [f"Regression in torch {self.first_bad}", self.script] if self.script else ["Needs a script"]


class People:
    def __init__(self, github: GitHub, chance: random.Random) -> None:
        self.github = github
        self.chance = chance
        self.stories: list[Story] = []
        self.transferred: list[Issue] = []
        self.owners = Owners(github, chance)
        self.deeds: Counter[str] = Counter()  # of those that hide or remove something

    def act(self) -> None:
        """One deed, which is one delivery."""
        story, luck = self.recent_story(), self.chance.random()
        if luck < 0.03:
            self._count(f"repository {self.owners.act()}")
            for each in self.stories:
                each.sources.add(each.issue.source)
        elif luck < 0.06 and (erased := self._erased_story()):
            self._take_back_erased(erased)
        elif story and story.script and luck < 0.1:
            self.take_back(story)
        elif story is None or luck < 0.45:
            self.open_issue()
        elif story.script is None:
            self._answer(story)
        else:
            self._comment(story)

    def recent_story(self) -> Story | None:
        """A recent one, so that deeds and faults meet work that is under way."""
        recent = [story for story in self.stories[-12:] if story.goes_on and self.can_reach(story.issue)]
        return self.chance.choice(recent) if recent else None

    def can_reach(self, issue: Issue) -> bool:
        """Whether its repository is still there, and has the App."""
        is_there = self.github.issues.get((issue.repository, issue.number)) is issue
        return is_there and issue.repository not in self.github.without_app

    def open_issue(self, *, poisoned: bool = False) -> None:
        kind = self.chance.choices(["script", "no script", "off topic"], [6, 2, 2])[0]
        where = {
            "author": f"user{self.chance.randrange(50)}",
            "repository": self.chance.choice(self.owners.in_use),
        }
        if poisoned:
            story = Story(self.github.open_issue(body_that(KILLS), **where), poisoned=True)
        elif kind == "off topic":
            story = Story(self.github.open_issue("It says recieve.", "A typo", **where), is_ours=False)
        elif kind == "no script":
            story = Story(self.github.open_issue(ERROR, **where))
        else:
            word = self._word()
            story = Story(self.github.open_issue(BODY.replace("x + 1", word), **where))
            self._give(story, word, story.issue)
        story.sources.add(story.issue.source)
        self.stories.append(story)

    def _answer(self, story: Story) -> None:
        word = self._word()
        if self.chance.random() < 0.5:
            self.github.edit(story.issue, BODY.replace("x + 1", word))
            self._give(story, word, story.issue)
        else:
            answer = self.github.say(story.issue, fenced(SCRIPT.replace("x + 1", word)), story.issue.author)
            self._give(story, word, answer)

    def take_back(self, story: Story) -> None:
        issue, holder = story.issue, story.holder
        story.removed.append(story.markers[-1])
        if holder is issue:
            self.github.edit(issue, BODY)
            self._count("script edited out of the issue")
        elif self.chance.random() < 0.5:
            self.github.reword(issue, holder, "Never mind.")
            self._count("script edited out of a comment")
        else:
            self.github.unsay(issue, holder, holder.author)
            self._count("comment deleted")
        story.commands = [each for each in story.commands if each is not holder]

    def _erased_story(self) -> Story | None:
        erased = [story for story in self.stories if story.is_erased and self.can_reach(story.issue)]
        return next((story for story in erased if not (story.removed or story.retracted)), None)

    def _take_back_erased(self, story: Story) -> None:
        if self.chance.random() < 0.5:
            self.take_back(story)
        else:
            self.github.say(story.issue, "/triage retract")
            story.retracted = True
            self._count("verdict retracted after an erasure")

    def _count(self, kind: str) -> None:
        """One in four of these is never delivered, and is not in GitHub's log either."""
        self.deeds[kind] += 1
        if self.chance.random() < 0.25:
            self.github.log.remove(self.github.outbox.pop())
            self.deeds["of all those, lost for good"] += 1

    def _give(self, story: Story, word: str, holder: Post) -> None:
        story.script, story.holder = word, holder
        story.markers += MARKER.findall(word)

    def _comment(self, story: Story) -> None:
        kind = self.chance.choice(["talk", "talk", "run", "versions", "try", "retract", "help", "typo"])
        text = {"talk": "Same here.", "try": "/triage try dynamic=False", "typo": "/triage rnu"}.get(kind)
        if kind == "run":
            word = self._word()
            text = f"/triage run\n{fenced(SCRIPT.replace('x + 1', word))}"
        elif kind == "versions":
            story.first_bad = f"2.{self.chance.randrange(6, 10)}.0"
            text = f"/triage versions torch=2.4.1,{story.first_bad}"
        comment = self.github.say(story.issue, text or f"/triage {kind}")
        if kind == "run":
            self._give(story, word, comment)
        story.retracted = kind == "retract" or (story.retracted and kind not in ("run", "versions", "try"))
        story.typos += kind == "typo"
        story.commands += [] if kind == "talk" else [comment]

    def _word(self) -> str:
        return f"x + {self.chance.randrange(10**8, 10**9)}"
