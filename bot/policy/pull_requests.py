"""Decides which commands count on a pull request, and which reactions and replies a comment there gets."""

import hashlib
from collections.abc import Sequence

from bot.commands.command import Command, ParseMistake
from bot.commands.parser import parse_comment
from bot.github.events import IssueEvent
from bot.policy.commands import Notice, mistake_key, reaction_to
from bot.writing.checks import pull_request_refusal, pull_request_usage

VERBS = ("check", "cancel")


def added_on_pull_request(event: IssueEvent) -> list[Command | ParseMistake]:
    """Return the commands and typos that a person has just written, or has added by an edit."""
    if not event.comment or event.comment.is_by_bot or event.is_from_bot or event.action == "deleted":
        return []
    before = parse_comment(event.former_body or "")
    return [each for each in parse_comment(event.comment.body or "") if each not in before]


def last_verb(said: Sequence[Command | ParseMistake]) -> str | None:
    return next((each.verb for each in reversed(said) if each.verb in VERBS), None)


def pull_request_notices(
    comment_id: int, writer: str, said: Sequence[Command | ParseMistake], *, by_maintainer: bool
) -> list[Notice]:
    """Return the reaction and the replies. They quote nothing, so no edit of the comment concerns them."""
    notices = []
    if last_verb(said) and not by_maintainer:
        key = f"role {hashlib.sha256(writer.encode()).hexdigest()[:16]}"  # once for each person
        notices += [reaction_to(comment_id, "-1", writer), Notice(key, pull_request_refusal(writer), writer)]
    elif last_verb(said) or any(each.verb == "help" for each in said):
        notices.append(reaction_to(comment_id, "+1", writer))
    else:
        notices.append(reaction_to(comment_id, "confused", writer))
    if other := next((each for each in said if each.verb not in VERBS), None):
        reply = pull_request_usage(writer, other, VERBS)
        notices.append(Notice(mistake_key(comment_id, "usage"), reply, writer))
    return notices
