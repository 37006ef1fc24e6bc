"""Parses the arguments of each slash command, and suggests a correction when they are wrong.

The text of a ParseError is part of a stored digest, so rewording one makes the bot answer old comments again.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches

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
from bot.jobs import DEVICES, parse_versions
from bot.reading.report import Report
from bot.writing.markdown import span
from workers.environments.packages import ALLOWED, LIBRARIES
from workers.errors import UnusableInputError
from workers.schema.follow_up import PullRequest
from workers.schema.triage import Override, TryRequest

MAX_WORD_LENGTH = 100  # longer words are cut, because difflib takes quadratic time
SEARCHABLE = ("torch", *LIBRARIES)  # the packages that `bisect` takes
BOOLEANS = {"true": True, "false": False}
# The arguments of torch.compile that `try` takes. The first value is the one suggested by default.
COMPILE_ARGUMENTS = {
    "backend": ("aot_eager", "eager", "aot_eager_decomp_partition", "cudagraphs", "inductor"),
    "mode": ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"),
    "dynamic": ("False", "True"),
    "fullgraph": ("False", "True"),
}
# People shorten the long names: `inductor.pattern_matcher`, `_dynamo.config.specialize_int`.
LAYER_SETTING = re.compile(r"(?:torch\.)?_?(dynamo|inductor|functorch)\.(?:config\.)?(?!config$)(.+)")
OTHER_SETTINGS = ("torch.compiler.config.", "torch.fx.experimental._config.", "torch.backends.")
DOTTED_NAME = re.compile(r"(?!.*__)[a-z_]\w*(\.[a-z_]\w*)+", re.ASCII)
NUMBER = r"(?P<number>[1-9][0-9]{0,8})"
PULL_REQUEST_PATTERNS = (
    re.compile(
        rf"(?:(?:pr|pull request|pull) ?)?(?:(?P<repository>[\w.-]+(?:/[\w.-]+)?)?# ?)?{NUMBER}", re.ASCII
    ),
    re.compile(
        rf"<?(?:https?://)?[\w.:-]+/(?P<repository>[\w.-]+/[\w.-]+)/pull/{NUMBER}(?:[/?#]\S*)?>?", re.ASCII
    ),
)


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the choice that `word` is most likely a typo of, or None if no choice is close."""
    return next(iter(get_close_matches(word[:MAX_WORD_LENGTH], list(choices), 1, cutoff)), None)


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
    """Return the `device`, `versions` or `try` command that accepts `text` as its arguments, or None."""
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
    # Left to difflib, "gpu" would be corrected to "cpu".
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


def parse_pull_request(text: str) -> PullRequest | None:
    """Parse `#123`, `123`, `PR 123`, `diffusers#123`, `owner/repo#123` or a URL, or else return None."""
    for pattern in PULL_REQUEST_PATTERNS:
        if match := pattern.fullmatch(text.strip().lower()):
            return PullRequest(repository=match["repository"], number=int(match["number"]))
    return None


def parse_override(text: str) -> Override:
    """Parse lower-case `name=value` pairs into arguments of torch.compile and config settings."""
    arguments: dict[str, bool | str] = {}
    settings: dict[str, bool | int] = {}
    unquoted = re.sub("[\"'\u201c\u201d\u2018\u2019]", "", text)
    for entry in re.sub(r" ?= ?", "=", re.sub("[,; ]+", " ", unquoted)).split():
        if entry in ("with", "and"):
            continue
        name, _, value = entry.partition("=")
        if "." in name:
            setting = _setting_name(name)
            settings[setting] = _setting_value(setting, value)
        else:
            arguments[name] = _argument(name, value)
    if not arguments and not settings:
        raise ParseError("There is nothing to try")
    return Override(arguments=arguments, settings=settings)


def _argument(name: str, value: str) -> bool | str:
    if name not in COMPILE_ARGUMENTS:
        problem = f"{span(name, 80)} is not one of {', '.join(COMPILE_ARGUMENTS)}, nor a dotted setting"
        for argument in ("backend", "mode"):
            if name in COMPILE_ARGUMENTS[argument]:  # a value without its name, as in `try eager`
                raise ParseError(problem, _suggest_argument(argument, name))
        if meant := nearest(name, COMPILE_ARGUMENTS):
            raise ParseError(problem, _suggest_argument(meant, value))
        raise ParseError(problem, _suggest_setting(name, value))
    if value not in map(str.lower, COMPILE_ARGUMENTS[name]):
        raise ParseError(
            f"`{name}` is one of {', '.join(COMPILE_ARGUMENTS[name])}", _suggest_argument(name, value)
        )
    return BOOLEANS.get(value, value)


def _suggest_setting(name: str, value: str) -> str | None:
    """Suggest a bare name such as `capture_scalar_outputs` as a Dynamo setting, which it most often is."""
    setting = f"torch._dynamo.config.{name}"
    if value in BOOLEANS and DOTTED_NAME.fullmatch(setting):
        return f"try {setting}={BOOLEANS[value]}"
    return None


def _suggest_argument(name: str, value: str) -> str:
    return f"try {name}={nearest(value, COMPILE_ARGUMENTS[name]) or COMPILE_ARGUMENTS[name][0]}"


def _setting_name(name: str) -> str:
    if DOTTED_NAME.fullmatch(name):
        if match := LAYER_SETTING.fullmatch(name):
            return f"torch._{match[1]}.config.{match[2]}"
        if name.startswith(OTHER_SETTINGS):
            return name
    raise ParseError(
        f"{span(name, 80)} is not a setting of torch's compiler or backends",
        "try torch._inductor.config.pattern_matcher=False",
    )


def _setting_value(name: str, value: str) -> bool | int:
    if value in BOOLEANS:
        return BOOLEANS[value]
    if re.fullmatch(r"-?[0-9]{1,18}", value):
        return int(value)
    raise ParseError("A setting takes True, False or a whole number", f"try {name}=False")
