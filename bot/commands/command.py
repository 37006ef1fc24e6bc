"""The commands, as they are parsed and stored."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from bot.reading.report import Report
from workers.schema.follow_up import PullRequest, Step
from workers.schema.triage import Device, Message, TryRequest


class Run(Message):
    verb: Literal["run"] = "run"
    own: Report | None = None  # what was read from the comment, if it holds a script
    script_removed: bool = False  # from the comment since, and so from here


class Versions(Message):
    verb: Literal["versions"] = "versions"
    versions: dict[str, list[str]]  # empty for `default`


class Bisect(Message):
    verb: Literal["bisect"] = "bisect"
    package: str


class UseDevice(Message):
    verb: Literal["device"] = "device"
    device: Device


class Try(Message):
    verb: Literal["try"] = "try"
    attempt: TryRequest
    script_removed: bool = False


class Wish(Message):
    """For a step that comes after the verdict."""

    verb: Step


class TryPullRequest(Message):
    verb: Literal["try-pull-request"] = "try-pull-request"
    pull_request: PullRequest


class Bare(Message):
    """A command that takes no argument and starts nothing."""

    verb: Literal["cancel", "retract", "mute", "help"]


class Slip(Message):
    """A line that was meant as a command. Both fields are Markdown, with the writer's words in code."""

    verb: Literal["slip"] = "slip"
    problem: str
    nearest: str


class SlipError(Exception):
    def __init__(self, problem: str, nearest: str) -> None:
        super().__init__(problem)
        self.slip = Slip(problem=problem, nearest=nearest)


Command = Run | Versions | Bisect | UseDevice | Try | Wish | TryPullRequest | Bare
STORED: TypeAdapter[Command] = TypeAdapter(Annotated[Command, Field(discriminator="verb")])

# The first form of each verb is the one that a slip is shown.
USAGE = {
    "run": "triage again, with the comment's own code block if it has one",
    "versions torch=2.5.1,2.6.0": "try these releases only",
    "versions default": "undo `versions` and `bisect`",
    "bisect diffusers": "search the releases of this package",
    "device cuda": "run on `cuda` or `cpu`",
    "try dynamic=False": "try an argument of torch.compile, a setting, or the comment's changed script",
    "try #123": "run the script on a pull request's head and base",
    "commit": "find the library's commit that broke it, and the one that fixed it",
    "suspects": "list the commits of torch that touch the traceback",
    "minimise": "shrink the script, and offer it as a test",
    "duplicates": "look for issues with the same failure and boundary",
    "upstream": "draft a report for PyTorch's tracker",
    "cancel": "stop the job that waits or runs",
    "retract": "withdraw the verdict and the bot's labels",
    "mute": "leave this issue alone until a maintainer runs it again",
    "help": "open this list",
}
EXAMPLES = {form.split()[0]: form for form in reversed(USAGE)}


def starts_job(command: Command) -> bool:
    return not isinstance(command, Bare)


def is_follow_up(command: Command) -> bool:
    return isinstance(command, Wish | TryPullRequest)


def script_of(command: Command) -> str | None:
    """The one that came with it in its comment."""
    if isinstance(command, Run):
        return command.own.snippet if command.own else None
    return command.attempt.script if isinstance(command, Try) else None


def without_script(command: Command) -> Command:
    """It still counts as given, and so still lifts a mute."""
    if isinstance(command, Try):
        return Try(attempt=TryRequest(), script_removed=True)
    return Run(script_removed=True) if isinstance(command, Run) else command
