"""Finds a source's bytes and hands them to the parser of their format."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from bot.reading.report import Issue
from bot.reading.snippets.syntax import parse
from bot.reading.text import LIMIT_BYTES, TOO_LARGE
from bot.sources.issue_json import issue_from_json
from bot.sources.plain_text import issue_from_text
from workers.errors import UnusableInputError

# JSON spends up to six bytes on one of text, and carries more than the text.
JSON_LIMIT_BYTES = 8 * LIMIT_BYTES
REFERENCE = re.compile(r"(?:https?://|(?:www\.)?github\.com/).*|[\w.-]+/[\w.-]+#\d+", re.IGNORECASE)
JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*["}]')


def load_issue(source: str) -> Issue:
    if REFERENCE.fullmatch(source.strip()) and not _is_file(source):
        from bot.github.public import fetch_issue

        return fetch_issue(source.strip())
    suffix = Path(source).suffix.lower()
    with _opened(source, ", and neither a URL nor owner/repo#123") as file:
        if suffix == ".jsonl":
            raise UnusableInputError("a .jsonl file holds many issues, and one is wanted here")
        text = _decode(file.read(JSON_LIMIT_BYTES + 1))
        if not text.strip():
            raise UnusableInputError("it is empty")
        if suffix == ".py":
            return Issue(title=Path(source).name, body=text, is_script=True)
        if suffix == ".json" or JSON_START.match(text):
            return issue_from_json(text)
        return issue_from_text(text)


def load_script(source: str) -> str:
    """Return the text of a Python file that is to run in place of an issue's script."""
    with _opened(source) as file:
        text = _decode(file.read(JSON_LIMIT_BYTES + 1)).replace("\r\n", "\n")
        if not text.strip():
            raise UnusableInputError("it is empty")
        if isinstance(complaint := parse(text), str):
            raise UnusableInputError(f"it can't be run: {complaint}")
        return text


def load_issue_lines(source: str) -> Iterator[tuple[int, Issue | UnusableInputError]]:
    """Each line of a .jsonl file that isn't blank: its number, and its issue or what is wrong with it."""
    with _opened(source) as file:
        is_empty = True
        for number, line in enumerate(_capped_lines(file), start=1):
            try:
                text = _decode(line)
                if not text.strip():
                    continue
                yield number, issue_from_json(text)
            except UnusableInputError as error:
                yield number, error
            is_empty = False
        if is_empty:
            raise UnusableInputError("it is empty")


def _is_file(source: str) -> bool:
    try:
        return Path(source).is_file()
    except OSError:
        return False


@contextmanager
def _opened(source: str, if_missing: str = "") -> Iterator[BinaryIO]:
    """The source as a stream. Whatever goes wrong with it is told under its name."""
    name = "standard input" if source == "-" else source
    try:
        if source == "-":
            yield sys.stdin.buffer
        else:
            with Path(source).open("rb") as file:
                yield file
    except FileNotFoundError:
        raise UnusableInputError(f"{name}: no such file{if_missing}") from None
    except IsADirectoryError:
        raise UnusableInputError(f"{name}: it is a folder; name a file in it") from None
    except OSError as error:
        raise UnusableInputError(f"{name}: {error.strerror}") from None
    except UnusableInputError as error:
        raise UnusableInputError(f"{name}: {error}") from None


def _capped_lines(file: BinaryIO) -> Iterator[bytes]:
    while line := file.readline(JSON_LIMIT_BYTES + 1):
        yield line
        while line and not line.endswith(b"\n"):
            line = file.readline(JSON_LIMIT_BYTES)


def _decode(data: bytes) -> str:
    if len(data) > JSON_LIMIT_BYTES:
        raise UnusableInputError(TOO_LARGE)
    if b"\0" in data:
        raise UnusableInputError("it is not UTF-8 text: NUL bytes mean UTF-16 or binary; save it as UTF-8")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UnusableInputError(
            f"its encoding is not UTF-8 (byte {data[error.start]:#04x} at {error.start}); save it as UTF-8"
        ) from None
