"""Runs the Action's steps in this process, with a fake runner in place of the sandbox."""

import itertools
import json
from dataclasses import dataclass, field
from pathlib import Path

from typer.testing import CliRunner

from bot.action.record import record_in
from bot.cli.main import app
from testkit import samples
from testkit.github_schema import check_event
from workers.errors import InfrastructureError
from workers.execution import runner

READ_TOKEN, WRITE_TOKEN = "reads", "writes"
CLOCK = "schedule", {"schedule": "17 3 * * *"}


def last_event(github):
    """Return the name and payload of GitHub's last event, as a workflow gets it: without an installation."""
    event = github.log[-1]
    check_event(event)
    return event.name, {key: value for key, value in event.payload.items() if key != "installation"}


def record_of(issue):
    return record_in(issue.verdict)


class QuickRunner:
    def __init__(self):
        self.jobs, self.follow_ups = [], []
        self.findings_for = lambda job: samples.investigate(job, lambda progress: None, [])

    @property
    def gpus(self):
        raise InfrastructureError("no GPU")

    def investigate(self, job, on_progress):
        self.jobs.append(job)
        return self.findings_for(job)

    def follow_up(self, asked, job, on_progress):
        self.follow_ups.append(asked.request)
        return samples.follow_up(asked, job, on_progress, [])

    def close(self):
        pass


@dataclass
class WorkflowRun:
    steps: "Steps"
    place: Path
    name: str
    outputs: dict = field(default_factory=dict)

    @property
    def folder(self):
        return self.place / "folder"

    @property
    def summary(self):
        return (self.place / "summary").read_text()

    def read(self):
        self.command("read", GITHUB_TOKEN=READ_TOKEN)
        lines = (self.place / "output").read_text().splitlines()
        self.outputs = {name: json.loads(value) for name, value in (line.split("=") for line in lines)}
        return self

    def answer(self):
        if self.outputs["answer"]:
            self.command("post", *["--under-way"] * self.outputs["run"], GITHUB_TOKEN=WRITE_TOKEN)
        return self

    def run(self, **variables):
        self.command("run", **variables)
        return self

    def post(self):
        self.command("post", GITHUB_TOKEN=WRITE_TOKEN)
        return self

    def finish(self):
        return self.run().post() if self.outputs["run"] else self

    def command(self, step, *flags, **variables):
        variables = {
            "GITHUB_EVENT_NAME": self.name,
            "GITHUB_EVENT_PATH": str(self.place / "event.json"),
            "GITHUB_API_URL": self.steps.github.address,
            "GITHUB_REPOSITORY": samples.REPOSITORY,
            "GITHUB_OUTPUT": str(self.place / "output"),
            "GITHUB_STEP_SUMMARY": str(self.place / "summary"),
            **variables,
        }
        arguments = ["action", step, str(self.folder), *flags]
        done = CliRunner().invoke(app, arguments, env=variables, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done


class Steps:
    def __init__(self, github, place, monkeypatch):
        self.github, self.runner = github, QuickRunner()
        self._places = (place / str(number) for number in itertools.count())
        self._monkeypatch = monkeypatch
        monkeypatch.setattr(runner, "Runner", lambda *arguments, **keywords: self.runner)

    def set(self, **settings):
        for name, value in settings.items():
            self._monkeypatch.setenv(f"COMPILE_TRIAGE_{name}", value)

    def configure(self, text):
        self.github.configs[samples.REPOSITORY] = text

    def start(self, event=None):
        name, payload = event or last_event(self.github)
        place = next(self._places)
        place.mkdir()
        (place / "event.json").write_text(json.dumps(payload))
        return WorkflowRun(self, place, name)

    def handle(self, event=None):
        """Run the whole workflow for `event`, or else for GitHub's last event."""
        return self.start(event).read().answer().finish()

    def triaged(self, *arguments, **keywords):
        issue = self.github.open_issue(*arguments, **keywords)
        self.handle()
        return issue

    def say(self, issue, body, author="maintainer"):
        comment = self.github.say(issue, body, author)
        self.handle()
        return comment
