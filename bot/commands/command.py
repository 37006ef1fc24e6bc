"""The commands, as they are parsed and stored."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from bot.reading.report import Report
from workers.schema.follow_up import PullRequest, Step
from workers.schema.triage import Device, Message, TryRequest


class RunCommand(Message):
    verb: Literal["run"] = "run"
    own: Report | None = None  # what was read from the comment, if it holds a script
    script_removed: bool = False  # from the comment since, and so from here


class VersionsCommand(Message):
    verb: Literal["versions"] = "versions"
    versions: dict[str, list[str]]  # empty for `default`


class BisectCommand(Message):
    verb: Literal["bisect"] = "bisect"
    package: str


class DeviceCommand(Message):
    verb: Literal["device"] = "device"
    device: Device


class TryCommand(Message):
    verb: Literal["try"] = "try"
    attempt: TryRequest
    script_removed: bool = False


class FollowUpCommand(Message):
    """For a step that comes after the verdict."""

    verb: Step


class TryPullRequestCommand(Message):
    verb: Literal["try-pull-request"] = "try-pull-request"
    pull_request: PullRequest


class BareCommand(Message):
    """A command that takes no argument and starts nothing."""

    verb: Literal["cancel", "retract", "mute", "help"]


class ParseMistake(Message):
    """A line that was meant as a command. Both fields are Markdown, with the writer's words in code."""

    verb: Literal["slip"] = "slip"
    problem: str
    nearest: str


class ParseError(Exception):
    def __init__(self, problem: str, nearest: str) -> None:
        super().__init__(problem)
        self.slip = ParseMistake(problem=problem, nearest=nearest)


Command = (
    RunCommand
    | VersionsCommand
    | BisectCommand
    | DeviceCommand
    | TryCommand
    | FollowUpCommand
    | TryPullRequestCommand
    | BareCommand
)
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
    return not isinstance(command, BareCommand)


def is_follow_up(command: Command) -> bool:
    return isinstance(command, FollowUpCommand | TryPullRequestCommand)


def script_of(command: Command) -> str | None:
    """The one that came with it in its comment."""
    if isinstance(command, RunCommand):
        return command.own.snippet if command.own else None
    return command.attempt.script if isinstance(command, TryCommand) else None


def without_script(command: Command) -> Command:
    """It still counts as given, and so still lifts a mute."""
    if isinstance(command, TryCommand):
        return TryCommand(attempt=TryRequest(), script_removed=True)
    return RunCommand(script_removed=True) if isinstance(command, RunCommand) else command
