"""The table of slash commands. Parsing, storage, the help and the suggestions for typos all come from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from bot.commands.arguments import Arguments, parse_bisect, parse_device, parse_releases, parse_run, parse_try
from bot.commands.command import (
    BisectCommand,
    Command,
    DeviceCommand,
    FollowUpCommand,
    ParseError,
    RunCommand,
    TryCommand,
    TryPullRequestCommand,
    VersionsCommand,
)

if TYPE_CHECKING:
    from bot.commands.state import CommandState

MAX_TRIES = 5


@dataclass(frozen=True)
class Verb:
    """One slash command. `parse` builds it and `handle` applies it, and neither may have side effects."""

    name: str  # stored with the command, so it must never change
    help: Mapping[str, str]  # maps each example to a description of what it does
    aliases: tuple[str, ...] = ()  # accepted in place of the name
    synonyms: tuple[str, ...] = ()  # not accepted, but answered with "Did you mean ...?"
    model: type[Command] = Command
    parse: Callable[[Arguments], Command] | None = None  # None if it takes no arguments
    handle: Callable[["CommandState", Any], "CommandState"] = lambda state, command: state
    starts_job: bool = True
    needs_app: bool = False  # it needs the App's database, so the Action's help leaves it out

    def parse_arguments(self, arguments: Arguments) -> Command:
        if self.parse:
            return self.parse(arguments)
        if arguments.text:
            raise ParseError(f"`{self.name}` takes nothing after it")
        return self.model(verb=self.name)


def _limit_versions(state: "CommandState", command: VersionsCommand) -> "CommandState":
    if not command.versions:
        return replace(state, versions={}, vary=None)
    if state.vary and len(command.versions.get(state.vary, [])) == 1:
        state = replace(state, vary=None)  # a pinned package has nothing to search
    return replace(state, versions=state.versions | command.versions)


def _add_try(state: "CommandState", command: TryCommand) -> "CommandState":
    if command.script_removed:
        return state
    earlier = [attempt for attempt in state.attempts if attempt != command.attempt]
    return replace(state, attempts=(*earlier, command.attempt)[-MAX_TRIES:])


TABLE = (
    Verb(
        "run",
        help={"run": "triage again, with the comment's own code block if it has one"},
        synonyms=("rerun", "retry", "unmute"),
        model=RunCommand,
        parse=parse_run,
        handle=lambda state, command: replace(state, own=command.own, attempts=()),
    ),
    Verb(
        "versions",
        help={
            "versions torch=2.5.1,2.6.0": "try these releases only",
            "versions default": "undo `versions` and `bisect`",
        },
        model=VersionsCommand,
        parse=parse_releases,
        handle=_limit_versions,
    ),
    Verb(
        "bisect",
        help={"bisect diffusers": "search the releases of this package"},
        model=BisectCommand,
        parse=parse_bisect,
        handle=lambda state, command: replace(state, vary=command.package),
    ),
    Verb(
        "device",
        help={"device cuda": "run on `cuda` or `cpu`"},
        model=DeviceCommand,
        parse=parse_device,
        handle=lambda state, command: replace(state, device=command.device),
    ),
    Verb(
        "try",
        help={"try dynamic=False": "try a torch.compile argument, a setting, or the script in the comment"},
        model=TryCommand,
        parse=parse_try,
        handle=_add_try,
    ),
    Verb(
        "try-pull-request",  # people type `try`, whose parser returns this command too
        help={"try #123": "run the script on a pull request's head and base"},
        model=TryPullRequestCommand,
    ),
    Verb(
        "cause",
        help={"cause": "find the functions whose change broke it or fixed it, and give a patch"},
        synonyms=("blame", "why", "patch"),
        model=FollowUpCommand,
    ),
    Verb(
        "commit",
        help={"commit": "find the commit that broke it, and the one that fixed it"},
        aliases=("commits",),
        model=FollowUpCommand,
    ),
    Verb(
        "suspects",
        help={"suspects": "test the commits of torch that change the cause, and list the rest"},
        model=FollowUpCommand,
    ),
    Verb(
        "minimise",
        help={"minimise": "shrink the script, and offer it as a test"},
        aliases=("minimize",),
        synonyms=("reduce", "shrink", "minify"),
        model=FollowUpCommand,
    ),
    Verb(
        "duplicates",
        help={"duplicates": "look for issues with the same failure and boundary"},
        aliases=("duplicate",),
        synonyms=("dupes",),
        needs_app=True,
        model=FollowUpCommand,
    ),
    Verb("upstream", help={"upstream": "draft a report for PyTorch's tracker"}, model=FollowUpCommand),
    Verb(
        "check",
        help={"check": "on a pull request: say which issues it fixes or brings back"},
        needs_app=True,
        starts_job=False,
    ),
    Verb(
        "cancel",
        help={"cancel": "stop the queued or running job"},
        synonyms=("stop", "abort"),
        handle=lambda state, command: replace(state, cancelled=True),
        starts_job=False,
    ),
    Verb(
        "retract",
        help={"retract": "withdraw the verdict and the bot's labels"},
        handle=lambda state, command: replace(state, retracted=True),
        starts_job=False,
    ),
    Verb(
        "mute",
        help={"mute": "leave this issue alone until a maintainer runs it again"},
        handle=lambda state, command: replace(state, muted=True),
        starts_job=False,
    ),
    Verb("help", help={"help": "show this list"}, starts_job=False),
)
VERBS = {verb.name: verb for verb in TABLE}
ALIASES = {alias: verb.name for verb in TABLE for alias in verb.aliases}
SYNONYMS = {synonym: verb.name for verb in TABLE for synonym in verb.synonyms}
USAGE = {example: meaning for verb in TABLE for example, meaning in verb.help.items()}
ACTION_USAGE = {example: USAGE[example] for verb in TABLE if not verb.needs_app for example in verb.help}
# Each word that may follow `/triage`, with its first example.
EXAMPLES = {example.split()[0]: example for example in reversed(USAGE)}


def load_command(stored: Any) -> Command:
    """Rebuild a command from its stored JSON."""
    return VERBS[stored["verb"]].model.model_validate(stored)


def starts_job(command: Command) -> bool:
    return VERBS[command.verb].starts_job


def help_line(command: Command) -> str:
    """Return the command's description from the help."""
    return next(iter(VERBS[command.verb].help.values()))
