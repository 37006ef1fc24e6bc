"""The parsers of the commands' arguments. Each returns a command or raises ParseError."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from packaging.utils import canonicalize_name

from bot.commands.command import (
    BisectCommand,
    DeviceCommand,
    ParseError,
    RunCommand,
    TryCommand,
    TryPullRequestCommand,
    VersionsCommand,
)
from bot.commands.overrides import parse_override
from bot.commands.pull_requests import parse_pull_request
from bot.commands.spelling import nearest
from bot.jobs import DEVICES, parse_versions
from bot.reading.report import Report
from bot.writing.markdown import span
from workers.environments.packages import ALLOWED, LIBRARIES
from workers.errors import UnusableInputError
from workers.schema.triage import TryRequest

SEARCHABLE = ("torch", *LIBRARIES)


@dataclass(frozen=True)
class Arguments:
    text: str  # what follows the verb on its line, in lower case
    read_script: Callable[[], Report | None]  # reads the comment's own code block, which is slow


def parse_run(arguments: Arguments) -> RunCommand:
    if not arguments.text:
        return RunCommand(own=arguments.read_script())
    # `run on cuda` and `run torch=2.6.0` ask for what another command does.
    text = re.sub("^(?:on|with) ", "", arguments.text)
    raise ParseError("`run` takes nothing after it", _command_that_takes(text))


def _command_that_takes(text: str) -> str | None:
    if text in DEVICES:
        return f"device {text}"
    with suppress(ParseError):
        parse_releases(Arguments(text, lambda: None))
        return f"versions {text}"
    with suppress(ParseError):
        parse_override(text)
        return f"try {text}"
    return None


def parse_releases(arguments: Arguments) -> VersionsCommand:
    text = arguments.text
    if text == "default":
        return VersionsCommand(versions={})
    try:
        # A comma may separate two packages as well as two releases.
        versions = parse_versions(re.sub(r"[,;] ?(?=[a-z][\w-]* ?=)", " ", text))
    except UnusableInputError:
        versions = {}
    if not versions or re.search("[<>~!]", text):
        raise ParseError("Releases are listed by number, as PACKAGE=V,V", _suggest_versions(text))
    for package, releases in versions.items():
        if package not in ALLOWED:
            suggestion = f"versions {nearest(package, ALLOWED) or 'torch'}={','.join(releases)}"
            raise ParseError(f"{span(package, 80)} is not a package that the bot installs", suggestion)
    return VersionsCommand(versions=versions)


def _suggest_versions(text: str) -> str | None:
    package = next((word for word in re.findall("[a-z]+", text) if word in ALLOWED), "torch")
    numbers = ",".join(re.findall(r"\d+(?:\.\d+)+", text))
    return f"versions {package}={numbers}" if numbers else None


def parse_bisect(arguments: Arguments) -> BisectCommand:
    package = canonicalize_name(arguments.text)
    if package in SEARCHABLE:
        return BisectCommand(package=package)
    if re.search(r"\d\.\d", arguments.text):
        suggestion = _suggest_versions(arguments.text)
        raise ParseError("`bisect` takes a package alone, and `versions` its releases", suggestion)
    if nearest(package, ["commit"]):
        raise ParseError("`bisect` searches releases", "commit")
    suggestion = f"bisect {nearest(package, SEARCHABLE) or 'torch'}"
    raise ParseError(f"`bisect` takes one of {', '.join(SEARCHABLE)}", suggestion)


def parse_device(arguments: Arguments) -> DeviceCommand:
    if arguments.text in DEVICES:
        return DeviceCommand(device=DEVICES[arguments.text])
    # By its letters, "gpu" is nearer to "cpu".
    meant = "cuda" if arguments.text == "gpu" else nearest(arguments.text, DEVICES)
    raise ParseError("`device` takes cpu or cuda", f"device {meant or 'cuda'}")


def parse_try(arguments: Arguments) -> TryCommand | TryPullRequestCommand:
    text = arguments.text
    if pull_request := parse_pull_request(text):
        return TryPullRequestCommand(pull_request=pull_request)
    if re.search(r"#|/pull/", text):
        number = re.search(r"(?:#|/pull/)([1-9][0-9]{0,8})\b", text)
        suggestion = f"try #{number[1] if number else 123}"
        raise ParseError("`try` takes one pull request, and nothing beside it", suggestion)
    own = arguments.read_script()
    if own is None and not text:
        raise ParseError("`try` needs a setting on the same line, or a whole script in a code block")
    if own and (own.syntax_error or own.undefined_names):
        problem = own.syntax_error or f"it doesn't define {', '.join(own.undefined_names)}"
        raise ParseError(f"`try` needs the whole script, and this one can't run: {span(problem)}", "try")
    override = parse_override(text) if text else None
    return TryCommand(attempt=TryRequest(override=override, script=own.snippet if own else None))
