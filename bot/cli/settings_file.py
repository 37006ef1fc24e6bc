"""The file in which `setup` keeps a new App's settings, in the form that both a shell and systemd read."""

import logging
import os
import secrets
from functools import partial
from pathlib import Path

log = logging.getLogger(__name__)


def save_settings(text: str, wanted: Path) -> Path | None:
    """Writes to `wanted`, or else to the first spare place that takes it. None if none does."""
    spare_name = f"compile-triage-{secrets.token_hex(4)}.env"
    # Not tempfile's folder: looking for that raises when the disk is full.
    spare_folders = [wanted.parent, Path.home(), Path(os.environ.get("TMPDIR") or "/tmp")]
    for path in (wanted, *(folder / spare_name for folder in spare_folders)):
        try:
            write_new(path, text)
        except OSError as error:
            log.warning("can't write the settings to %s: %s", path, error.strerror)
        else:
            return path
    return None


def write_new(path: Path, text: str) -> None:
    """Makes a file that only we can read: whole, or not at all."""
    with open(path, "xb", buffering=0, opener=partial(os.open, mode=0o600)) as file:
        try:
            left = text.encode()
            while left:
                left = left[file.write(left) :]
            os.fsync(file.fileno())
        except OSError:
            path.unlink()
            raise
