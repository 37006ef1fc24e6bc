"""What the long-running commands share: their log, their command line and a runner's environment."""

import logging
import os
import sys

from workers.settings import PREFIX

KEPT_FROM_RUNNERS = {
    *(PREFIX + name for name in ("WEBHOOK_SECRET", "APP_ID", "PRIVATE_KEY", "DATABASE_URL", "GITHUB_TOKEN")),
    f"{PREFIX}OPERATOR_TOKEN",
    *("DATABASE_URL", "PGPASSWORD", "GITHUB_TOKEN", "GH_TOKEN"),
}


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
