"""What the long-running commands share: their log and command line, a runner's environment and account."""

import logging
import os
import pwd
import sys

from workers.errors import UnusableInputError
from workers.link import LinkSettings
from workers.settings import PREFIX, RunnerSettings

KEPT_FROM_RUNNERS = {
    *(PREFIX + name for name in ("WEBHOOK_SECRET", "APP_ID", "PRIVATE_KEY", "DATABASE_URL", "GITHUB_TOKEN")),
    f"{PREFIX}OPERATOR_TOKEN",
    *("DATABASE_URL", "PGPASSWORD", "GITHUB_TOKEN", "GH_TOKEN"),
}
SHARED_ACCOUNT = (
    "strangers' scripts would run under an account that can read the App's key. The ways out: start the bot "
    f"as root, which runs them as {PREFIX}SANDBOX_USER; or set {PREFIX}BROKER_URL, and start `worker` under "
    "another account, without the bot's settings; or, if you trust everyone who can open an issue, set "
    f"{PREFIX}TRUST_SCRIPTS=true (docs/security.md)"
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
    """Return whether scripts would run as the bot. Only root can run them as another user than itself."""
    store = settings.home.expanduser() / "store"
    if os.geteuid() == 0:
        user = RunnerSettings.load().sandbox_user
        accounts = [entry.pw_uid for entry in pwd.getpwall() if entry.pw_name == user]
        return store.exists() and store.stat().st_uid in accounts
    # Without an address a runner finds the bot through its home, which only the bot's account can read.
    has_the_home = not settings.bot_url or os.access(store, os.R_OK)
    return has_the_home or any(name.upper() == f"{PREFIX}PRIVATE_KEY" for name in os.environ)


def require_a_separate_account(settings: LinkSettings) -> None:
    """Raise UnusableInputError if a script that broke out of the sandbox could read the App's key."""
    if shares_the_bots_account(settings) and not settings.trust_scripts:
        raise UnusableInputError(SHARED_ACCOUNT)
