"""Combines an issue's slash commands into one state that says how its triage should run."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from bot.commands.command import Command, FollowUpCommand, TryPullRequestCommand
from bot.commands.table import VERBS
from bot.reading.report import Report
from workers.schema.follow_up import MOST_PULL_REQUESTS, FollowUpRequest
from workers.schema.triage import Device, Matrix, TryRequest

# The fields of a report that describe its script. A script in a `/triage run` comment replaces them all.
SCRIPT_FIELDS = (
    "snippet",
    "test",
    "repairs",
    "undefined_names",
    "tensors",
    "syntax_error",
    "script_link",
    "links",
    "other_code",
    "uncomment",
    "variables",
    "ranks",
)


@dataclass(frozen=True)
class AcceptedCommand:
    """A command that its author was allowed to give."""

    command: Command
    author: str
    by_maintainer: bool
    id: int | None = None  # increases in the order that the bot received the commands


@dataclass(frozen=True)
class CommandState:
    """The combined effect of all of an issue's commands on its triage."""

    cancelled: bool = False
    muted: bool = False
    retracted: bool = False
    forced: bool = False  # a maintainer asked for a run, whatever the issue seems to be about
    own: Report | None = None  # the report parsed from the last `/triage run`, if that had its own script
    versions: dict[str, list[str]] = field(default_factory=dict)
    vary: str | None = None  # the package to bisect
    device: Device | None = None
    attempts: tuple[TryRequest, ...] = ()

    @property
    def halted(self) -> bool:
        return self.cancelled or self.muted or self.retracted

    def matrix(self, base: Matrix) -> Matrix:
        """Return `base` with the versions, device and package to bisect that the commands chose."""
        versions = base.versions | self.versions
        if self.vary and len(versions.get(self.vary, [])) == 1:
            del versions[self.vary]  # a pin would leave nothing to search
        changes = {"versions": versions, "vary": self.vary, "device": self.device or base.device}
        return base.model_copy(update=changes)

    def report(self, read: Report) -> Report:
        """Return the issue's report, changed by any `/triage run` that forced it or gave another script."""
        changes: dict[str, object] = {}
        if own := self.own:
            changes = {name: getattr(own, name) for name in SCRIPT_FIELDS}
            changes |= {"is_compile": read.is_compile or own.is_compile, "is_defect": True}
            if own.failure and own.failure.type:
                changes |= {"failure": own.failure, "known_failures": own.known_failures}
            if own.environment.torch:
                changes["environment"] = own.environment
        if self.forced:
            changes |= {"is_compile": True, "is_defect": True}
        return read.model_copy(update=changes)


def apply_commands(commands: Iterable[AcceptedCommand]) -> CommandState:
    """Return the state after the commands. Pass them in the order written, not the order received."""
    state = CommandState()
    for accepted in commands:
        verb = VERBS[accepted.command.verb]
        if verb.starts_job:
            state = replace(state, cancelled=False)
            if accepted.by_maintainer:
                state = replace(state, muted=False, retracted=False, forced=True)
        state = verb.handle(state, accepted.command)
    return state


def requested_follow_ups(commands: Iterable[AcceptedCommand], after_id: int = 0) -> FollowUpRequest:
    """Return the follow-ups that commands with an id above `after_id` ask for.

    `cancel`, `mute` and `retract` drop the requests that came before them.
    """
    pending: list[Command] = []
    for accepted in commands:
        if apply_commands([accepted]).halted:
            pending.clear()
        elif (accepted.id or 0) > after_id and accepted.command not in pending:
            pending.append(accepted.command)
    pull_requests = [
        command.pull_request for command in pending if isinstance(command, TryPullRequestCommand)
    ]
    return FollowUpRequest(
        asked=[command.verb for command in pending if isinstance(command, FollowUpCommand)],
        pull_requests=pull_requests[-MOST_PULL_REQUESTS:],
    )
