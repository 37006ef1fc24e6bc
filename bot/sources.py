"""Loads an Issue from a command's SOURCE: a file, standard input, a URL or owner/repo#123.

A file may hold Markdown or plain text (even a thread copied from its web page), a Python script, issue JSON
(from the REST API, `gh issue view --json` or a webhook), or a saved report.
"""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, BinaryIO

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
)

from bot.reading.report import Comment, Issue, Report
from bot.reading.snippets.syntax import parse, parses
from bot.reading.text import LIMIT_BYTES, MAX_COMMENTS, TOO_LARGE, clean, refuse_oversize
from workers.errors import UnusableInputError
from workers.settings import is_allowed

# A GitHub login: `@ann`, `dependabot[bot]`.
LOGIN = r"@?([A-Za-z0-9][\w-]{0,38}(?:\[bot\])?)"
# A post's date on GitHub's page: "on Mar 3, 2024", "2 days ago".
WHEN = r"(?:on )?(?:[A-Z][a-z]{2,8} \d.{0,30}|.{1,20} ago.{0,15}|yesterday|last \w{1,9})"
# The line above a post on a copied page: "ann commented on Mar 3, 2024".
POST_HEADER = re.compile(rf"^{LOGIN} (?:commented|opened(?: this issue)?)(?: {WHEN})?:?$", re.MULTILINE)
# The line above a post in some exports: "[ann]", between blank lines.
BRACKETED_LOGIN = re.compile(rf"(?<=\n\n)\[{LOGIN}\](?=\n\n)")
# The title on a copied page: "Compile fails #123".
NUMBERED_TITLE = re.compile(r"^(\S.{0,300}) #\d{1,9}$", re.MULTILINE)
# The date on which the issue was opened: "Created: 2024-03-03", "ann opened on Mar 3, 2024".
OPENED = re.compile(
    r"^(?:[-* ]{0,4}(?:Opened|Created)(?: at| on)?\**:\** |\S{1,40} opened(?: this issue)? (?:on )?)"
    r"(\d{4}-\d\d-\d\d|[A-Z][a-z]{2,8} \d\d?, \d{4})",
    re.MULTILINE,
)
DATE_FORMATS = ("%Y-%m-%d", "%b %d, %Y", "%B %d, %Y")
HEAD_CHARACTERS = 2000
# The line that follows the last post on a copied page.
PAGE_FOOT = re.compile(r"^Sign up for free to join this conversation on GitHub", re.MULTILINE)

# Half of a surrogate pair, such as U+D800.
SURROGATE = re.compile("[\ud800-\udfff]")
# The end of a pull request's URL: `/pull/123`.
PULL_REQUEST_URL = re.compile(r"/pulls?/\d+/?$")

# JSON may spend six bytes on one byte of text, and holds other fields too.
JSON_LIMIT_BYTES = 8 * LIMIT_BYTES
# A reference to an issue on GitHub: a URL, or `owner/repo#123`.
REFERENCE = re.compile(r"(?:https?://|(?:www\.)?github\.com/).*|[\w.-]+/[\w.-]+#\d+", re.IGNORECASE)
# The start of a JSON object, or of a list of objects: `{"title"`, `[{"title"`.
JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*["}]')


def load_issue(source: str) -> Issue:
    """Load one issue from a path, "-", a URL or owner/repo#123."""
    if REFERENCE.fullmatch(source.strip()) and not _is_file(source):
        from bot.github.public import fetch_issue

        return fetch_issue(source.strip())
    suffix = Path(source).suffix.lower()
    with _opened(source, ", and neither a URL nor owner/repo#123") as file:
        if suffix == ".jsonl":
            raise UnusableInputError("a .jsonl file holds many issues, and one is wanted here")
        text = _read_text(file)
        if suffix == ".py":
            return Issue(title=Path(source).name, body=text, is_script=True)
        if suffix == ".json" or JSON_START.match(text):
            return issue_from_json(text)
        return issue_from_text(text)


def load_script(source: str) -> str:
    """Return the text of a Python file that is to run in place of an issue's script."""
    with _opened(source) as file:
        text = _read_text(file).replace("\r\n", "\n")
        if isinstance(problem := parse(text), str):
            raise UnusableInputError(f"it can't be run: {problem}")
        return text


def load_issue_lines(source: str) -> Iterator[tuple[int, Issue | UnusableInputError]]:
    """Yield the number of each non-blank line of a .jsonl file, with its issue or its error."""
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
    """Open a file or standard input, and prefix any error with its name.

    `if_missing` is appended to the message for a file that doesn't exist.
    """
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


def _read_text(file: BinaryIO) -> str:
    text = _decode(file.read(JSON_LIMIT_BYTES + 1))
    if not text.strip():
        raise UnusableInputError("it is empty")
    return text


def _capped_lines(file: BinaryIO) -> Iterator[bytes]:
    """Yield each line, cut just past the size limit so that `_decode` refuses a longer one."""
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


def issue_from_text(text: str) -> Issue:
    """Parse Markdown or plain text whose first line is the title, or a thread copied from GitHub."""
    refuse_oversize([text])
    text = clean(text).lstrip()
    return _split_into_posts(text).model_copy(update={"created_at": _date_of_opening(text)})


def _date_of_opening(text: str) -> datetime | None:
    """Return the date at the top of an export or a copied page. It tells which releases existed then."""
    found = OPENED.search(text[:HEAD_CHARACTERS])
    if not found:
        return None
    for date_format in DATE_FORMATS:
        with suppress(ValueError):
            return datetime.strptime(found[1], date_format).replace(tzinfo=UTC)
    return None


def _split_into_posts(text: str) -> Issue:
    """Split the text into a title, an opening post and comments."""
    headers = _post_headers(text)
    if not headers:
        first_line, _, body = text.partition("\n")
        if first_line.startswith(("```", "~~~", "import ", "from ")):
            return Issue(title="", body=text)
        return Issue(title=_plain_title(first_line), body=body.strip("\n"))

    head = text[: headers[0].start()]
    numbered = NUMBERED_TITLE.search(head)
    foot = PAGE_FOOT.search(text, headers[-1].end())
    ends = [header.start() for header in headers[1:]] + [foot.start() if foot else len(text)]
    posts = [
        Comment(author=header[1], body=text[header.end() : end].strip("\n"))
        for header, end in zip(headers, ends, strict=True)
    ]
    first_line, _, body = head.partition("\n")
    title = numbered[1] if numbered else _plain_title(first_line)
    if body.strip() and not numbered:  # the opening post has no header of its own
        return Issue(title=title, body=body.strip("\n"), comments=posts)
    return Issue(title=title, body=posts[0].body, author=posts[0].author, comments=posts[1:])


def _post_headers(text: str) -> list[re.Match[str]]:
    """Return the line above each post of a copied thread, or [] if the text is a single post."""
    if headers := list(islice(POST_HEADER.finditer(text), MAX_COMMENTS)):
        # Some pages announce the opening post twice: "opened this issue", then "commented".
        comments = [header for header in headers if " commented " in header[0]]
        return comments if comments and _repeats_header(text, headers[0], comments[0]) else headers
    named = list(islice(BRACKETED_LOGIN.finditer(text), MAX_COMMENTS))
    # A `[name]` is a post's header only where the first one stands right under the title.
    return named if named and "\n" not in text[: named[0].start()].strip() else []


def _repeats_header(text: str, first: re.Match[str], later: re.Match[str]) -> bool:
    """Return whether two headers announce one post: they name the same login, and no post is between."""
    between = text[first.end() : later.start()]
    return first[1] == later[1] and (not between.strip() or "Copy link" in between)


def _plain_title(line: str) -> str:
    return line.lstrip("#").strip()


def _or_none(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        return None


OR_NONE = WrapValidator(_or_none)


class _Post(BaseModel):
    body: str | None = None
    login: str | None = Field(
        None, validation_alias=AliasChoices(AliasPath("user", "login"), AliasPath("author", "login"))
    )


class _Label(BaseModel):
    name: str


class _Issue(_Post):
    title: str | None = None
    created_at: datetime | None = Field(None, validation_alias=AliasChoices("created_at", "createdAt"))
    comments: list[_Post] = []
    # These fields only name and select issues, so an unexpected value becomes None instead of an error.
    number: Annotated[int | None, OR_NONE] = None
    state: Annotated[str | None, OR_NONE] = None
    labels: Annotated[list[str | _Label] | None, OR_NONE] = None

    @field_validator("comments", mode="before")
    @classmethod
    def _without_count(cls, comments: Any) -> Any:
        # The REST API gives a count here, and `gh` gives the comments themselves.
        return comments[:MAX_COMMENTS] if isinstance(comments, list) else []


def issue_from_json(text: str) -> Issue:
    """Parse an issue from the REST API, `gh issue view --json`, a webhook payload or a saved report."""
    try:
        # JSON can spell half of a surrogate pair, which can't be printed or stored.
        document = json.loads(SURROGATE.sub("\ufffd", json.dumps(json.loads(text), ensure_ascii=False)))
    except (ValueError, RecursionError) as error:
        raise UnusableInputError(f"broken JSON: {error}") from None
    if isinstance(document, list) and len(document) == 1:
        document = document[0]
    if not isinstance(document, dict):
        raise UnusableInputError("this JSON is not one issue: an object with a title and a body is wanted")
    if document.keys() == {"report"}:
        return _issue_from_report(document["report"])
    is_payload = isinstance(document.get("issue"), dict)
    fields = document["issue"] if is_payload else document
    try:
        issue = _Issue.model_validate(fields)
        if is_payload and document.get("comment"):
            issue.comments.append(_Post.model_validate(document["comment"]))
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"])) or "comment"
        raise UnusableInputError(f"this JSON is not an issue: {field}: {first['msg']}") from None
    if not issue.title and not issue.body:
        raise UnusableInputError("this JSON is not an issue: it has neither a title nor a body")
    return Issue(
        title=issue.title or "",
        body=issue.body or "",
        author=issue.login,
        created_at=issue.created_at,
        number=issue.number,
        state=issue.state and issue.state.lower(),
        labels=[label if isinstance(label, str) else label.name for label in issue.labels or []],
        is_pull_request=_is_pull_request(fields),
        comments=[Comment(body=post.body or "", author=post.login) for post in issue.comments],
    )


def _is_pull_request(fields: dict[str, Any]) -> bool:
    """Return whether the JSON is a pull request, which the REST API and `gh` list among issues."""
    is_marked = fields.get("pull_request") is not None or fields.get("isPullRequest") is True
    return is_marked or any(PULL_REQUEST_URL.search(str(fields.get(key))) for key in ("html_url", "url"))


def _issue_from_report(document: Any) -> Issue:
    """Load the saved report that a comment's repeat command carries.

    Anyone may have written it, so it gets the same limits as an issue's text.
    """
    try:
        report = Report.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(["report", *map(str, first["loc"])])
        raise UnusableInputError(f"this JSON is not a saved report: {field}: {first['msg']}") from None
    refuse_oversize([report.snippet or "", report.given_script or "", report.issue_text or ""])
    if not parses(report.given_script or ""):
        raise UnusableInputError("this report's given_script is not valid Python")
    if refused := [name for name, value in report.variables.items() if not is_allowed(name, value)]:
        raise UnusableInputError(f"a report may not set the variable {refused[0]!r} to that value")
    if isinstance(parsed := parse(report.snippet or ""), str):
        report = report.model_copy(update={"syntax_error": parsed})
    return Issue(title="A saved report", report=report)
