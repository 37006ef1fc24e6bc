"""Whether strangers' scripts would run under an account that can read the App's key."""

import os

from bot.cli.processes import runner_environment
from workers.link import LinkSettings

SHARED_ACCOUNT = (
    "scripts run under the bot's own account, so one that broke out of the sandbox could read the App's key: "
    "start it as root, which runs them as another user, or give the runner its own account (docs/server.md)"
)


def shares_the_bots_account(settings: LinkSettings) -> bool:
    """Root runs scripts as SANDBOX_USER. Any other account can only run them as itself."""
    if os.geteuid() == 0:
        return False
    # Without an address a runner finds the bot through its home, which only the bot's account can read.
    return (
        not settings.bot_url
        or os.access(settings.home.expanduser() / "store", os.R_OK)
        or len(runner_environment()) < len(os.environ)
    )
