"""An issue as Markdown or plain text, perhaps a whole thread copied from its web page."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice

from bot.reading.report import Comment, Issue
from bot.reading.text import MAX_COMMENTS, clean, refuse_oversize

LOGIN = r"@?([A-Za-z0-9][\w-]{0,38}(?:\[bot\])?)"
WHEN = r"(?:on )?(?:[A-Z][a-z]{2,8} \d.{0,30}|.{1,20} ago.{0,15}|yesterday|last \w{1,9})"
SAID = re.compile(rf"^{LOGIN} (?:commented|opened(?: this issue)?)(?: {WHEN})?:?$", re.MULTILINE)
NAMED = re.compile(rf"(?<=\n\n)\[{LOGIN}\](?=\n\n)")
NUMBERED_TITLE = re.compile(r"^(\S.{0,300}) #\d{1,9}$", re.MULTILINE)
OPENED = re.compile(
    r"^(?:[-* ]{0,4}(?:Opened|Created)(?: at| on)?\**:\** |\S{1,40} opened(?: this issue)? (?:on )?)"
    r"(\d{4}-\d\d-\d\d|[A-Z][a-z]{2,8} \d\d?, \d{4})",
    re.MULTILINE,
)
DATE_FORMS = ("%Y-%m-%d", "%b %d, %Y", "%B %d, %Y")
HEAD_CHARACTERS = 2000
PAGE_FOOT = re.compile(r"^Sign up for free to join this conversation on GitHub", re.MULTILINE)


def issue_from_text(text: str) -> Issue:
    refuse_oversize([text])
    text = clean(text).lstrip()
    return _split(text).model_copy(update={"created_at": _date_of_opening(text)})


def _date_of_opening(text: str) -> datetime | None:
    """Return the day that an export or a copied page gives at its top. It tells which releases there were."""
    found = OPENED.search(text[:HEAD_CHARACTERS])
    if not found:
        return None
    for form in DATE_FORMS:
        with suppress(ValueError):
            return datetime.strptime(found[1], form).replace(tzinfo=UTC)
    return None


def _split(text: str) -> Issue:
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
    if numbered:
        return Issue(title=numbered[1], body=posts[0].body, author=posts[0].author, comments=posts[1:])
    first_line, _, body = head.partition("\n")
    if body.strip():  # the opening post has no header of its own
        return Issue(title=_plain_title(first_line), body=body.strip("\n"), comments=posts)
    return Issue(
        title=_plain_title(first_line), body=posts[0].body, author=posts[0].author, comments=posts[1:]
    )


def _post_headers(text: str) -> list[re.Match[str]]:
    if said := list(islice(SAID.finditer(text), MAX_COMMENTS)):
        # Some pages announce the opening post twice: "opened this issue", then "commented".
        comments = [header for header in said if " commented " in header[0]]
        return comments if comments and comments[0][1] == said[0][1] and _is_chrome(text, said) else said
    named = list(islice(NAMED.finditer(text), MAX_COMMENTS))
    # A `[name]` is a post's header only where the first one stands right under the title.
    return named if named and "\n" not in text[: named[0].start()].strip() else []


def _is_chrome(text: str, headers: list[re.Match[str]]) -> bool:
    """Whether the text before the first "commented" is the page's, and not an opening post."""
    first_comment = next(header for header in headers if " commented " in header[0])
    between = text[headers[0].end() : first_comment.start()]
    return not between.strip() or "Copy link" in between


def _plain_title(line: str) -> str:
    return line.lstrip("#").strip()
