"""`triage --html`: an issue's page as a file."""

import os
from pathlib import Path

from bot.writing.issue_page import IssuePage
from workers.errors import UnusableInputError


def check_place(path: Path, source: str) -> None:
    """Before the investigation, which may take an hour."""
    path = path.expanduser()
    if path.is_dir():
        raise UnusableInputError(f"--html {path}: it is a folder")
    if os.path.realpath(path) == os.path.realpath(source):
        raise UnusableInputError(f"--html {path}: it would overwrite the issue")
    if not (path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)):
        raise UnusableInputError(f"--html {path}: can't write there")


def write_page(path: Path, account: IssuePage) -> None:
    from bot.web.dashboard.rendering import render

    try:
        path.expanduser().write_bytes(render("file", view=account))
    except OSError as error:
        raise UnusableInputError(f"--html {path}: {error.strerror}") from None
