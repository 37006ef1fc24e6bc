"""Parses the ways in which people refer to a pull request."""

import re

from workers.schema.follow_up import PullRequest

NUMBER = r"(?P<number>[1-9][0-9]{0,8})"
PATTERNS = (
    re.compile(
        rf"(?:(?:pr|pull request|pull) ?)?(?:(?P<repository>[\w.-]+(?:/[\w.-]+)?)?# ?)?{NUMBER}", re.ASCII
    ),
    re.compile(
        rf"<?(?:https?://)?[\w.:-]+/(?P<repository>[\w.-]+/[\w.-]+)/pull/{NUMBER}(?:[/?#]\S*)?>?", re.ASCII
    ),
)


def parse_pull_request(text: str) -> PullRequest | None:
    """Parse `#123`, `123`, `PR 123`, `diffusers#123`, `owner/repo#123` or a URL."""
    match = next(filter(None, (pattern.fullmatch(text.strip().lower()) for pattern in PATTERNS)), None)
    return PullRequest(repository=match["repository"], number=int(match["number"])) if match else None
