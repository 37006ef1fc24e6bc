"""The handlers. An issue is steered by all its commands in the order written, whatever order they came in."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from bot.commands.command import Bare, Bisect, Command, Run, Try, UseDevice, Versions, starts_job
from bot.reading.report import Report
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
class Order:
    """A command that was allowed."""

    command: Command
    author: str
    by_maintainer: bool
    id: int | None = None  # rises as the bot hears them


@dataclass(frozen=True)
class Steering:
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


def steer(orders: Iterable[Order]) -> Steering:
    steering = Steering()
    for order in orders:
        if starts_job(order.command):
            if order.by_maintainer:
                steering = replace(steering, muted=False, retracted=False, insisted=True)
            steering = replace(steering, cancelled=False)
        steering = _handle(steering, order.command)
    return steering


def _handle(steering: Steering, command: Command) -> Steering:
    match command:
        case Run():
            return replace(steering, own=command.own, attempts=())
        case Versions() if command.versions:
            pins_varied = len(command.versions.get(steering.vary or "", [])) == 1
            vary = None if pins_varied else steering.vary
            return replace(steering, versions=steering.versions | command.versions, vary=vary)
        case Versions():
            return replace(steering, versions={}, vary=None)
        case Bisect():
            return replace(steering, vary=command.package)
        case UseDevice():
            return replace(steering, device=command.device)
        case Try(script_removed=False):
            earlier = [attempt for attempt in steering.attempts if attempt != command.attempt]
            return replace(steering, attempts=(*earlier, command.attempt)[-MOST_ATTEMPTS:])
        case Bare(verb="cancel"):
            return replace(steering, cancelled=True)
        case Bare(verb="retract"):
            return replace(steering, retracted=True)
        case Bare(verb="mute"):
            return replace(steering, muted=True)
    return steering
