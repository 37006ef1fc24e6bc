"""The commands, as they are parsed and stored.

A command is recognised again by a digest of its JSON. So to change a field's name or default, or the text of
a mistake, makes the bot run or answer old comments a second time.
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
    own: Report | None = None  # what was read from the comment, if it holds a script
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
    """Asks for a step that runs after the verdict."""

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
    """A verb's arguments are wrong. Without a suggestion, the verb's first help line is suggested."""

    def __init__(self, problem: str, suggestion: str | None = None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.suggestion = suggestion


def is_follow_up(command: Command) -> bool:
    return isinstance(command, FollowUpCommand | TryPullRequestCommand)


def own_text(command: Command) -> str | None:
    """Return what the command holds of its writer's text: a script, or the names of settings."""
    if isinstance(command, RunCommand):
        return command.own.snippet if command.own else None
    return text_of_try(command.attempt) if isinstance(command, TryCommand) else None


def text_of_try(attempt: TryRequest) -> str | None:
    settings = attempt.override.settings if attempt.override else {}
    return "\n".join(filter(None, [attempt.script, *settings])) or None


def without_script(command: Command) -> Command:
    """Return the command with its script removed. It still counts as given, so it still lifts a mute."""
    if isinstance(command, TryCommand):
        return TryCommand(attempt=TryRequest(), script_removed=True)
    return RunCommand(script_removed=True) if isinstance(command, RunCommand) else command
