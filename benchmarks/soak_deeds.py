"""What people do during the soak, and what each issue must then end with. It never reads the bot's record."""

import random
from dataclasses import dataclass, field

from tests.server.fake_runner import KILLS, body_that
from tests.server.github_server import GitHub
from tests.server.github_world import Issue, Post
from tests.server.samples import BODY, ERROR, FIRST_BAD, SCRIPT, fenced

REPOSITORIES = ["Acme/models", "Acme/pipelines", "someone/kernels"]


@dataclass
class Story:
    issue: Issue
    script: str | None = None  # a word that only the right script holds
    first_bad: str = FIRST_BAD
    is_ours: bool = True
    retracted: bool = False
    poisoned: bool = False
    slips: int = 0
    commands: list[Post] = field(default_factory=list)

    @property
    def goes_on(self) -> bool:
        issue = self.issue
        return self.is_ours and not (self.poisoned or issue.deleted or issue.locked or issue.moved_to)

    def expected_words(self) -> list[str]:
        if self.poisoned:
            return ["**Could not run**"]
        if self.retracted:
            return ["**Retracted**"]
        return [f"Regression in torch {self.first_bad}", self.script] if self.script else ["Needs a script"]


class People:
    def __init__(self, github: GitHub, chance: random.Random) -> None:
        self.github = github
        self.chance = chance
        self.stories: list[Story] = []
        self.transferred: list[Issue] = []

    def act(self) -> None:
        """One deed, which is one delivery."""
        story = self.recent_story()
        if story is None or self.chance.random() < 0.4:
            self.open_issue()
        elif story.script is None:
            self._answer(story)
        else:
            self._comment(story)

    def recent_story(self) -> Story | None:
        """A recent one, so that deeds and faults meet work that is under way."""
        recent = [story for story in self.stories[-12:] if story.goes_on]
        return self.chance.choice(recent) if recent else None

    def open_issue(self, *, poisoned: bool = False) -> None:
        kind = self.chance.choices(["script", "no script", "off topic"], [6, 2, 2])[0]
        where = {"author": f"user{self.chance.randrange(50)}", "repository": self.chance.choice(REPOSITORIES)}
        if poisoned:
            story = Story(self.github.open_issue(body_that(KILLS), **where), poisoned=True)
        elif kind == "off topic":
            story = Story(self.github.open_issue("It says recieve.", "A typo", **where), is_ours=False)
        elif kind == "no script":
            story = Story(self.github.open_issue(ERROR, **where))
        else:
            word = self._word()
            story = Story(self.github.open_issue(BODY.replace("x + 1", word), **where), word)
        self.stories.append(story)

    def _answer(self, story: Story) -> None:
        story.script = self._word()
        if self.chance.random() < 0.5:
            self.github.edit(story.issue, BODY.replace("x + 1", story.script))
        else:
            self.github.say(story.issue, fenced(SCRIPT.replace("x + 1", story.script)), story.issue.author)

    def _comment(self, story: Story) -> None:
        kind = self.chance.choice(["talk", "talk", "run", "versions", "try", "retract", "help", "slip"])
        text = {"talk": "Same here.", "try": "/triage try dynamic=False", "slip": "/triage rnu"}.get(kind)
        if kind == "run":
            story.script = self._word()
            text = f"/triage run\n{fenced(SCRIPT.replace('x + 1', story.script))}"
        elif kind == "versions":
            story.first_bad = f"2.{self.chance.randrange(6, 10)}.0"
            text = f"/triage versions torch=2.4.1,{story.first_bad}"
        comment = self.github.say(story.issue, text or f"/triage {kind}")
        story.retracted = kind == "retract" or (story.retracted and kind not in ("run", "versions", "try"))
        story.slips += kind == "slip"
        story.commands += [] if kind == "talk" else [comment]

    def _word(self) -> str:
        return f"x + {self.chance.randrange(10**8, 10**9)}"
