"""A pull request, as people name one."""

import re

from workers.schema.follow_up import PullRequest

NUMBER = r"(?P<number>[1-9][0-9]{0,8})"
FORMS = (
    re.compile(
        rf"(?:(?:pr|pull request|pull) ?)?(?:(?P<repository>[\w.-]+(?:/[\w.-]+)?)?# ?)?{NUMBER}", re.ASCII
    ),
    re.compile(
        rf"<?(?:https?://)?[\w.:-]+/(?P<repository>[\w.-]+/[\w.-]+)/pull/{NUMBER}(?:[/?#]\S*)?>?", re.ASCII
    ),
)


def parse_pull_request(text: str) -> PullRequest | None:
    """`#123`, `123`, `PR 123`, `diffusers#123`, `owner/repo#123` or its address."""
    match = next(filter(None, (form.fullmatch(text.strip().lower()) for form in FORMS)), None)
    return PullRequest(repository=match["repository"], number=int(match["number"])) if match else None
