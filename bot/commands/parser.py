"""Finds the slash commands in a comment. It ignores quotes, code and hidden HTML."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache

from markdown_it import MarkdownIt
from markdown_it.token import Token

from bot.commands.arguments import Arguments, nearest
from bot.commands.command import Command, ParseError, ParseMistake
from bot.commands.table import ALIASES, EXAMPLES, SYNONYMS, VERBS
from bot.reading.reader import read_issue
from bot.reading.report import Issue, Report
from bot.writing.markdown import span

# Emphasis is off, or the parser could swallow the underscores in a setting's name.
MARKDOWN = MarkdownIt("commonmark").disable("emphasis")
QUOTING_TAG = re.compile(r"<(/?)(?:blockquote|code|pre|q|samp|tt)\b", re.IGNORECASE)
MAX_COMMANDS = 10
MAX_LINE_LENGTH = 1000
SLASH_LINE = re.compile(r"/ ?([a-z]+)[:,]?(?: (.*))?")
EMPHASISED = re.compile(r"(\*{1,3})(/[^*]*)\1")
# `@someone /triage run` may be advice to that person, so it gets a reply and is not run.
AFTER_MENTION = re.compile(r"@[\w\[\]-]+[:,]? /triage (.*)")
MENTION = "@"
# Matches the prefix of `/triage-run` and `/triage_run`.
JOINED = re.compile(rf"^/triage[-_](?=(?:{'|'.join(EXAMPLES)})\b)")


def parse_comment(body: str) -> list[Command | ParseMistake]:
    """Return the comment's commands in order, with a ParseMistake for each mistyped one.

    A repeated line counts once. With more than MAX_COMMANDS commands, the result is a single ParseMistake.
    """
    return list(_parse_comment(body)) if "/" in body else []


@lru_cache(maxsize=8)  # one event parses the same comment several times, and a long one is slow
def _parse_comment(body: str) -> list[Command | ParseMistake]:
    unquoted = _unquoted_text(body)

    @cache
    def read_script() -> Report | None:
        report = read_issue(Issue(title="", body=body)) if unquoted.has_code else None
        return report if report and report.snippet else None

    lines = [found for line in dict.fromkeys(unquoted.lines) if (found := _split_prefix(line.lower()))]
    if len(lines) > MAX_COMMANDS:
        problem = f"A comment may hold {MAX_COMMANDS} commands, so none ran"
        return [ParseMistake(problem=problem, nearest="help")]
    return [_parse_line(prefix, rest, read_script) for prefix, rest in lines]


@dataclass(frozen=True)
class UnquotedText:
    """The lines of a comment that are outside quotes and code, and whether it has an unquoted code block."""

    lines: list[str]
    has_code: bool


def _unquoted_text(body: str) -> UnquotedText:
    lines, has_code, depth = [""], False, 0
    for token in _flatten(MARKDOWN.parse(body)):
        if token.type in ("blockquote_open", "blockquote_close"):
            depth = max(0, depth + token.nesting)
        elif token.type in ("html_block", "html_inline"):
            for is_closing_tag in QUOTING_TAG.findall(token.content):
                depth = max(0, depth - 1) if is_closing_tag else depth + 1
        if token.block or token.type in ("softbreak", "hardbreak"):
            has_code |= token.type in ("fence", "code_block") and not depth
            lines.append("")
        elif token.type == "text" and not depth:
            lines[-1] += token.content
        elif token.type == "code_inline" and not depth:
            # An argument may be in backticks, but a command that begins in them is only being quoted.
            lines[-1] += token.content if "/" in lines[-1] else "`"
    return UnquotedText([" ".join(line.split()) for line in lines if line.strip()], has_code)


def _flatten(tokens: list[Token]) -> Iterator[Token]:
    for token in tokens:
        yield token
        yield from token.children or []


def _split_prefix(line: str) -> tuple[str, str] | None:
    """Split `/triage run` into `triage` and `run`. Return None if the line is not meant for this bot.

    The first part may also be a misspelling of `triage`, or MENTION if the line begins with `@someone`.
    """
    line = line.rstrip(".! ")
    if mentioned := AFTER_MENTION.fullmatch(line):
        return MENTION, mentioned[1]
    if emphasised := EMPHASISED.fullmatch(line):
        line = emphasised[2]
    match = SLASH_LINE.fullmatch(JOINED.sub("/triage ", line))
    if not match:
        return None
    prefix, rest = match[1], match[2] or ""
    if prefix == "triage":
        return prefix, rest
    if prefix.startswith("triage") and (verb := prefix.removeprefix("triage")) in EXAMPLES:
        return "triage", f"{verb} {rest}".strip()
    # Other bots have commands too, so a misspelt prefix counts only before one of our verbs.
    if rest.partition(" ")[0] in EXAMPLES and nearest(prefix, ["triage"], cutoff=0.8):
        return prefix, rest
    return None


def _parse_line(prefix: str, rest: str, read_script: Callable[[], Report | None]) -> Command | ParseMistake:
    """Parse one command line. Anything but an exact match becomes a mistake that suggests a command."""
    if len(rest) > MAX_LINE_LENGTH:
        return ParseMistake(problem=f"A command may have {MAX_LINE_LENGTH} characters", nearest="help")
    typed, arguments = [*re.split("[ :=]+|(?<=^try)(?=#)", rest or "help", maxsplit=1), ""][:2]
    typed = ALIASES.get(typed, typed)
    meant = SYNONYMS.get(typed) or nearest(typed, EXAMPLES) or "help"
    is_exact = prefix == "triage" and typed == meant
    try:
        command = VERBS[meant].parse_arguments(Arguments(arguments, read_script))
    except ParseError as error:
        suggestion = error.suggestion or EXAMPLES[meant]
        if is_exact:
            return ParseMistake(problem=error.problem, nearest=suggestion)
    else:
        if is_exact:
            return command
        suggestion = f"{meant} {arguments}".strip()
    if prefix == MENTION:
        return ParseMistake(problem="A command must begin its line", nearest=suggestion)
    return ParseMistake(problem=f"{span(f'/{prefix} {typed}', 80)} is not a command", nearest=suggestion)
