"""What an issue's commands add up to, applied in the order written, whatever order they came in."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from bot.commands.command import (
    BareCommand,
    BisectCommand,
    Command,
    DeviceCommand,
    FollowUpCommand,
    RunCommand,
    TryCommand,
    TryPullRequestCommand,
    VersionsCommand,
    starts_job,
)
from bot.reading.report import Report
from workers.schema.follow_up import MOST_PULL_REQUESTS, FollowUpRequest
from workers.schema.triage import Device, Matrix, TryRequest

MOST_ATTEMPTS = 5
# All that a report says of its script.
SCRIPT_FIELDS = (
    "snippet",
    "repairs",
    "undefined_names",
    "syntax_error",
    "script_link",
    "other_code",
    "variables",
)


@dataclass(frozen=True)
class AcceptedCommand:
    """A command that was allowed."""

    command: Command
    author: str
    by_maintainer: bool
    id: int | None = None  # rises as the bot hears them


@dataclass(frozen=True)
class CommandState:
    cancelled: bool = False
    muted: bool = False
    retracted: bool = False
    insisted: bool = False  # a maintainer asked for a run, whatever the issue seems to be about
    own: Report | None = None
    versions: dict[str, list[str]] = field(default_factory=dict)
    vary: str | None = None
    device: Device | None = None
    attempts: tuple[TryRequest, ...] = ()

    @property
    def halted(self) -> bool:
        return self.cancelled or self.muted or self.retracted

    def matrix(self, base: Matrix) -> Matrix:
        versions = base.versions | self.versions
        if self.vary and len(versions.get(self.vary, [])) == 1:
            del versions[self.vary]  # a pin would leave nothing to search
        changes = {"versions": versions, "vary": self.vary, "device": self.device or base.device}
        return base.model_copy(update=changes)

    def report(self, read: Report) -> Report:
        changes: dict[str, object] = {}
        if own := self.own:
            changes = {name: getattr(own, name) for name in SCRIPT_FIELDS}
            changes |= {"is_compile": read.is_compile or own.is_compile, "is_defect": True}
            if own.failure and own.failure.type:
                changes |= {"failure": own.failure, "known_failures": own.known_failures}
            if own.environment.torch:
                changes["environment"] = own.environment
        if self.insisted:
            changes |= {"is_compile": True, "is_defect": True}
        return read.model_copy(update=changes)


def apply_commands(orders: Iterable[AcceptedCommand]) -> CommandState:
    steering = CommandState()
    for order in orders:
        if starts_job(order.command):
            if order.by_maintainer:
                steering = replace(steering, muted=False, retracted=False, insisted=True)
            steering = replace(steering, cancelled=False)
        steering = _handle(steering, order.command)
    return steering


def _handle(steering: CommandState, command: Command) -> CommandState:
    match command:
        case RunCommand():
            return replace(steering, own=command.own, attempts=())
        case VersionsCommand() if command.versions:
            pins_varied = len(command.versions.get(steering.vary or "", [])) == 1
            vary = None if pins_varied else steering.vary
            return replace(steering, versions=steering.versions | command.versions, vary=vary)
        case VersionsCommand():
            return replace(steering, versions={}, vary=None)
        case BisectCommand():
            return replace(steering, vary=command.package)
        case DeviceCommand():
            return replace(steering, device=command.device)
        case TryCommand(script_removed=False):
            earlier = [attempt for attempt in steering.attempts if attempt != command.attempt]
            return replace(steering, attempts=(*earlier, command.attempt)[-MOST_ATTEMPTS:])
        case BareCommand(verb="cancel"):
            return replace(steering, cancelled=True)
        case BareCommand(verb="retract"):
            return replace(steering, retracted=True)
        case BareCommand(verb="mute"):
            return replace(steering, muted=True)
    return steering


def requested_follow_ups(orders: Iterable[AcceptedCommand], heard: int = 0) -> FollowUpRequest:
    """Of the commands with an id above `heard`. A wish holds until the bot is stopped."""
    standing: list[AcceptedCommand] = []
    for order in orders:
        is_stop = isinstance(order.command, BareCommand) and order.command.verb != "help"
        standing = [] if is_stop else [*standing, order]
    commands = dict.fromkeys(
        order.command
        for order in standing
        if (order.id or 0) > heard and isinstance(order.command, FollowUpCommand | TryPullRequestCommand)
    )
    pull_requests = [each.pull_request for each in commands if isinstance(each, TryPullRequestCommand)]
    return FollowUpRequest(
        asked=[each.verb for each in commands if isinstance(each, FollowUpCommand)],
        pull_requests=pull_requests[-MOST_PULL_REQUESTS:],
    )
