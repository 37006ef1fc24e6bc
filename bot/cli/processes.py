"""What the long-running commands share: their log and command line, a runner's environment and account."""

import logging
import os
import sys

from workers.link import LinkSettings
from workers.settings import PREFIX

KEPT_FROM_RUNNERS = {
    *(PREFIX + name for name in ("WEBHOOK_SECRET", "APP_ID", "PRIVATE_KEY", "DATABASE_URL", "GITHUB_TOKEN")),
    f"{PREFIX}OPERATOR_TOKEN",
    *("DATABASE_URL", "PGPASSWORD", "GITHUB_TOKEN", "GH_TOKEN"),
}
SHARED_ACCOUNT = (
    "scripts run under the bot's own account, so one that broke out of the sandbox could read the App's key: "
    "start it as root, which runs them as another user, or give the runner its own account (docs/security.md)"
)


def start_log(process: str) -> None:
    logging.basicConfig(format=f"%(asctime)s {process} %(levelname)s %(message)s", level=logging.WARNING)
    for package in ("bot", "workers"):
        logging.getLogger(package).setLevel(logging.INFO)


def command_line(*arguments: str) -> list[str]:
    # -P: a folder named `bot` in the working directory must not stand in for ours.
    return [sys.executable, "-P", "-m", "bot.cli", *arguments]


def runner_environment() -> dict[str, str]:
    # Settings are read in any letter case.
    return {name: value for name, value in os.environ.items() if name.upper() not in KEPT_FROM_RUNNERS}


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
