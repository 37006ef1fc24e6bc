"""The links behind which an issue may keep its script."""

import re

from workers.schema.triage import ATTACHMENT

MOST_LINKS = 3
ANY_SCRIPT_LINK = re.compile(
    r"https?://(?:gist\.github(?:usercontent)?\.com|colab\.research\.google\.com|(?:www\.)?kaggle\.com/code"
    r"|pastebin\.com|[^\s)]{1,300}\.ipynb|github\.com/[^\s)]{0,200}files/[^\s)]{1,200}\.(?:py|zip)\b)"
    r"|(?i:repro|script|example)[^\n]{0,60}https?://[^\s)]{1,300}\.py\b"
)
ON_GITHUB = re.compile(
    r"https?://(?:gist\.github(?:usercontent)?\.com/(?:[\w-]{1,40}/)?(?P<gist>[0-9a-f]{8,32})"
    rf"(?:/(?:raw/)?(?P<revision>[0-9a-f]{{40}})(?!/))?|(?:www\.)?(?P<attachment>{ATTACHMENT}))(?![\w-]|\.\w)",
    re.ASCII,
)


def links_to_fetch(text: str) -> list[str]:
    """Return the gists and the attachments that may hold a script, each as a `ScriptLink`."""
    links = (
        found["attachment"] or "/".join(filter(None, ["gist.github.com", found["gist"], found["revision"]]))
        for found in ON_GITHUB.finditer(text)
    )
    return list(dict.fromkeys(links))[:MOST_LINKS]
