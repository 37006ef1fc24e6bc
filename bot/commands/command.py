"""The slash commands, as they are parsed and stored.

The bot recognises a command that it has handled by a digest of its JSON. If you change a field's name or
default, or the text of a mistake, the bot will run or answer old comments a second time.
"""

from typing import Literal

from bot.reading.report import Report
from workers.schema.follow_up import PullRequest, Step
from workers.schema.triage import Device, Message, TryRequest


class Command(Message):
    """A parsed command. One that takes no arguments needs no subclass."""

    verb: str


class RunCommand(Command):
    verb: Literal["run"] = "run"
    own: Report | None = None  # the report parsed from the comment, if the comment has its own script
    script_removed: bool = False  # the script was later edited out of the comment


class VersionsCommand(Command):
    verb: Literal["versions"] = "versions"
    versions: dict[str, list[str]]  # empty for `default`


class BisectCommand(Command):
    verb: Literal["bisect"] = "bisect"
    package: str


class DeviceCommand(Command):
    verb: Literal["device"] = "device"
    device: Device


class TryCommand(Command):
    verb: Literal["try"] = "try"
    attempt: TryRequest
    script_removed: bool = False


class FollowUpCommand(Command):
    """A command that asks for a step after the verdict, such as `cause` or `minimise`."""

    verb: Step


class TryPullRequestCommand(Command):
    verb: Literal["try-pull-request"] = "try-pull-request"
    pull_request: PullRequest


class ParseMistake(Message):
    """A line that was meant as a command but isn't one."""

    verb: Literal["slip"] = "slip"
    problem: str  # Markdown, with the writer's own words in code spans
    nearest: str  # the valid command to suggest, without `/triage`


class ParseError(Exception):
    """A command's arguments are wrong. If `suggestion` is None, the command's first example is suggested."""

    def __init__(self, problem: str, suggestion: str | None = None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.suggestion = suggestion


def is_follow_up(command: Command) -> bool:
    return isinstance(command, FollowUpCommand | TryPullRequestCommand)


def own_text(command: Command) -> str | None:
    """Return the free text that the command's writer supplied (a script, or names of settings), or None."""
    if isinstance(command, RunCommand):
        return command.own.snippet if command.own else None
    return text_of_try(command.attempt) if isinstance(command, TryCommand) else None


def text_of_try(attempt: TryRequest) -> str | None:
    """Return the script and the names of the settings of a `/triage try`, or None if it has neither."""
    settings = attempt.override.settings if attempt.override else {}
    return "\n".join(filter(None, [attempt.script, *settings])) or None


def without_script(command: Command) -> Command:
    """Return a `run` or `try` without its script and settings, and any other command as it is.

    The stripped command keeps its other effects, such as lifting a mute.
    """
    if isinstance(command, TryCommand):
        return TryCommand(attempt=TryRequest(), script_removed=True)
    return RunCommand(script_removed=True) if isinstance(command, RunCommand) else command
