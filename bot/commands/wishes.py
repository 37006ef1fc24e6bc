"""The follow-ups that an issue's commands ask for."""

from collections.abc import Iterable

from bot.commands.command import Bare, TryPullRequest, Wish
from bot.commands.steering import Order
from workers.schema.follow_up import MOST_PULL_REQUESTS, FollowUpRequest


def wishes_in(orders: Iterable[Order], heard: int = 0) -> FollowUpRequest:
    """Of the commands with an id above `heard`. A wish holds until the bot is stopped."""
    standing: list[Order] = []
    for order in orders:
        is_stop = isinstance(order.command, Bare) and order.command.verb != "help"
        standing = [] if is_stop else [*standing, order]
    commands = dict.fromkeys(
        order.command
        for order in standing
        if (order.id or 0) > heard and isinstance(order.command, Wish | TryPullRequest)
    )
    pull_requests = [each.pull_request for each in commands if isinstance(each, TryPullRequest)]
    return FollowUpRequest(
        asked=[each.verb for each in commands if isinstance(each, Wish)],
        pull_requests=pull_requests[-MOST_PULL_REQUESTS:],
    )
