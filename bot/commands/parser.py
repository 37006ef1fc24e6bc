"""Parses a comment into commands and mistakes. Quotes, code and hidden HTML hold no command."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import get_args

from markdown_it import MarkdownIt
from markdown_it.token import Token
from packaging.utils import canonicalize_name

from bot.commands.command import (
    EXAMPLES,
    BareCommand,
    BisectCommand,
    Command,
    DeviceCommand,
    FollowUpCommand,
    ParseError,
    ParseMistake,
    RunCommand,
    TryCommand,
    TryPullRequestCommand,
    VersionsCommand,
)
from bot.commands.overrides import parse_override
from bot.commands.pull_requests import parse_pull_request
from bot.commands.spelling import nearest
from bot.jobs import DEVICES, parse_versions
from bot.reading.reader import read_issue
from bot.reading.report import Issue, Report
from bot.writing.markdown import span
from workers.environments.packages import ALLOWED, LIBRARIES
from workers.errors import UnusableInputError
from workers.schema.follow_up import Step
from workers.schema.triage import TryRequest

# With emphasis, the underscores of a setting's name could be eaten.
MARKDOWN = MarkdownIt("commonmark").disable("emphasis")
QUOTING_TAG = re.compile(r"<(/?)(?:blockquote|code|pre|q|samp|tt)\b", re.IGNORECASE)
MOST_COMMANDS = 10
LONGEST_LINE = 1000
SEARCHABLE = ("torch", *LIBRARIES)
SLASH_LINE = re.compile(r"/ ?([a-z]+)[:,]?(?: (.*))?")
EMPHASISED = re.compile(r"(\*{1,3})(/[^*]*)\1")
# It may be advice to the one mentioned, so it is answered and not carried out.
AFTER_MENTION = re.compile(r"@[\w\[\]-]+[:,]? /triage (.*)")
MENTION = "@"
JOINED = re.compile(rf"^/triage[-_](?=(?:{'|'.join(EXAMPLES)})\b)")
SYNONYMS = {"rerun": "run", "retry": "run", "unmute": "run", "stop": "cancel", "abort": "cancel"}
SPELLINGS = {"minimize": "minimise", "commits": "commit", "duplicate": "duplicates"}
OwnScript = Callable[[], Report | None]


@dataclass(frozen=True)
class OwnLines:
    lines: list[str]
    has_code: bool  # a code block of the writer's own


def own_lines(body: str) -> OwnLines:
    lines, has_code, depth = [""], False, 0
    for token in _flat(MARKDOWN.parse(body)):
        if token.type in ("blockquote_open", "blockquote_close"):
            depth = max(0, depth + token.nesting)
        elif token.type in ("html_block", "html_inline"):
            for closes in QUOTING_TAG.findall(token.content):
                depth = max(0, depth + (-1 if closes else 1))
        if token.block or token.type in ("softbreak", "hardbreak"):
            has_code |= token.type in ("fence", "code_block") and not depth
            lines.append("")
        elif token.type == "text" and not depth:
            lines[-1] += token.content
        elif token.type == "code_inline" and not depth:
            # An argument may stand in backticks, but a command that opens in them is only talk of one.
            lines[-1] += token.content if "/" in lines[-1] else "`"
    return OwnLines([" ".join(line.split()) for line in lines if line.strip()], has_code)


def _flat(tokens: list[Token]) -> Iterator[Token]:
    for token in tokens:
        yield token
        yield from token.children or []


SYNONYMS |= {"reduce": "minimise", "shrink": "minimise", "minify": "minimise", "dupes": "duplicates"}


def parse_comment(body: str) -> list[Command | ParseMistake]:
    if "/" not in body:
        return []
    speech = own_lines(body)

    @cache
    def own_script() -> Report | None:
        report = read_issue(Issue(title="", body=body)) if speech.has_code else None
        return report if report and report.snippet else None

    lines = [found for line in dict.fromkeys(speech.lines) if (found := _addressed(line.lower()))]
    if len(lines) > MOST_COMMANDS:
        return [
            ParseMistake(problem=f"A comment may hold {MOST_COMMANDS} commands, so none ran", nearest="help")
        ]
    return [_parse_line(name, rest, own_script) for name, rest in lines]


def _addressed(line: str) -> tuple[str, str] | None:
    """The name that the line calls us by, and what follows it."""
    line = line.rstrip(".! ")
    if mentioned := AFTER_MENTION.fullmatch(line):
        return MENTION, mentioned[1]
    if emphasised := EMPHASISED.fullmatch(line):
        line = emphasised[2]
    match = SLASH_LINE.fullmatch(JOINED.sub("/triage ", line))
    if not match:
        return None
    name, rest = match[1], match[2] or ""
    if name == "triage":
        return name, rest
    if name.startswith("triage") and (verb := name.removeprefix("triage")) in EXAMPLES:
        return "triage", f"{verb} {rest}".strip()
    # Other bots have commands too, so a misspelt name counts only before one of our verbs.
    return (name, rest) if rest.partition(" ")[0] in EXAMPLES and nearest(name, ["triage"], 0.8) else None


def _parse_line(name: str, rest: str, own_script: OwnScript) -> Command | ParseMistake:
    if len(rest) > LONGEST_LINE:
        return ParseMistake(problem=f"A command may have {LONGEST_LINE} characters", nearest="help")
    verb, arguments = [*re.split("[ :=]+|(?<=^try)(?=#)", rest or "help", maxsplit=1), ""][:2]
    verb = SPELLINGS.get(verb, verb)
    meant = SYNONYMS.get(verb) or nearest(verb, EXAMPLES) or "help"
    try:
        command = _parse(meant, arguments, own_script)
        right_form = f"{meant} {arguments}".strip()
    except ParseError as error:
        if (name, verb) == ("triage", meant):
            return error.slip
        return ParseMistake(problem=_unknown(name, verb), nearest=error.slip.nearest)
    return (
        command
        if (name, verb) == ("triage", meant)
        else ParseMistake(problem=_unknown(name, verb), nearest=right_form)
    )


def _unknown(name: str, verb: str) -> str:
    if name == MENTION:
        return "A command must begin its line"
    return f"{span(f'/{name} {verb}', 80)} is not a command"


def _parse(verb: str, arguments: str, own_script: OwnScript) -> Command:
    match verb:
        case "versions":
            return _versions(arguments)
        case "bisect":
            return _bisect(arguments)
        case "device":
            return _device(arguments)
        case "try" if pull_request := parse_pull_request(arguments):
            return TryPullRequestCommand(pull_request=pull_request)
        case "try" if re.search(r"#|/pull/", arguments):
            raise ParseError("`try` takes one pull request, and nothing beside it", _first_number(arguments))
        case "try":
            return _try(arguments, own_script())
    if arguments:
        meant = _meant_by_run(arguments) if verb == "run" else verb
        raise ParseError(f"`{verb}` takes nothing after it", meant)
    if verb == "run":
        return RunCommand(own=own_script())
    return (FollowUpCommand if verb in get_args(Step) else BareCommand).model_validate({"verb": verb})


def _first_number(arguments: str) -> str:
    number = re.search(r"(?:#|/pull/)([1-9][0-9]{0,8})\b", arguments)
    return f"try #{number[1] if number else 123}"


def _meant_by_run(arguments: str) -> str:
    """`run on cuda` and `run torch=2.6.0` ask for what another command does."""
    wish = re.sub("^(?:on|with) ", "", arguments)
    for verb, parse in (("device", _device), ("versions", _versions), ("try", parse_override)):
        with suppress(ParseError):
            parse(wish)
            return f"{verb} {wish}"
    return "run"


def _versions(arguments: str) -> VersionsCommand:
    if arguments == "default":
        return VersionsCommand(versions={})
    try:
        # A comma may part two packages as well as two releases.
        versions = parse_versions(re.sub(r"[,;] ?(?=[a-z][\w-]* ?=)", " ", arguments))
    except UnusableInputError:
        versions = {}
    if not versions or re.search("[<>~!]", arguments):
        raise ParseError("Releases are listed by number, as PACKAGE=V,V", _listing(arguments))
    for package, listed in versions.items():
        if package not in ALLOWED:
            form = f"versions {nearest(package, ALLOWED) or 'torch'}={','.join(listed)}"
            raise ParseError(f"{span(package, 80)} is not a package that the bot installs", form)
    return VersionsCommand(versions=versions)


def _listing(arguments: str) -> str:
    package = next((word for word in re.findall("[a-z]+", arguments) if word in ALLOWED), "torch")
    numbers = ",".join(re.findall(r"\d+(?:\.\d+)+", arguments))
    return f"versions {package}={numbers}" if numbers else EXAMPLES["versions"]


def _bisect(arguments: str) -> BisectCommand:
    package = canonicalize_name(arguments)
    if package not in SEARCHABLE:
        if re.search(r"\d\.\d", arguments):
            raise ParseError(
                "`bisect` takes a package alone, and `versions` its releases", _listing(arguments)
            )
        if nearest(package, ["commit"]):
            raise ParseError("`bisect` searches releases", "commit")
        form = f"bisect {nearest(package, SEARCHABLE) or 'torch'}"
        raise ParseError(f"`bisect` takes one of {', '.join(SEARCHABLE)}", form)
    return BisectCommand(package=package)


def _device(arguments: str) -> DeviceCommand:
    if arguments not in DEVICES:
        meant = "cuda" if arguments == "gpu" else nearest(arguments, DEVICES) or "cuda"
        raise ParseError("`device` takes cpu or cuda", f"device {meant}")
    return DeviceCommand(device=DEVICES[arguments])


def _try(arguments: str, own: Report | None) -> TryCommand:
    if own is None and not arguments:
        raise ParseError(
            "`try` needs a setting on the same line, or a whole script in a code block", EXAMPLES["try"]
        )
    if own and (own.syntax_error or own.undefined_names):
        lack = own.syntax_error or f"it doesn't define {', '.join(own.undefined_names)}"
        raise ParseError(f"`try` needs the whole script, and this one can't run: {span(lack)}", "try")
    override = parse_override(arguments) if arguments else None
    return TryCommand(attempt=TryRequest(override=override, script=own.snippet if own else None))
