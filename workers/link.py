"""How the bot and its runners find each other: the broker, the bot's address and the runners' token."""

import fcntl
import os
import secrets
import threading
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, HttpUrl, RedisDsn, StringConstraints

from workers.errors import InfrastructureError, UnusableInputError
from workers.schema.triage import Device
from workers.settings import PREFIX, Settings

# The token is sent in an HTTP header. Anyone who guesses it can forge a verdict.
Token = Annotated[str, StringConstraints(min_length=16, pattern=r"^[!-~]+$")]


def default_home() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "compile-triage"


class LinkSettings(Settings):
    home: Path = Field(default_factory=default_home)
    broker_url: RedisDsn | None = Field(default=None, repr=False)
    bot_url: HttpUrl | None = None
    runner_token: Token | None = Field(default=None, repr=False)
    device: Annotated[Device, BeforeValidator(str.lower)] = "cpu"
    trust_scripts: bool = False  # whether scripts may run under an account that can read the App's key

    def private_folder(self, name: str) -> Path:
        """Create and return a subfolder of the home that other users can't enter.

        The home itself stays open, because the sandbox's user may need to reach environments in it.
        """
        folder = self.home.expanduser().absolute() / name
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if folder.stat().st_mode & 0o007:  # a copy of a home may have lost its modes
                folder.chmod(0o700)
        except OSError as error:
            raise UnusableInputError(f"{PREFIX}HOME: can't make {folder}: {error.strerror}") from None
        return folder


def offer_link(settings: LinkSettings, address: str) -> str:
    """Write the bot's address into the home for local runners, and return the token they must send."""
    folder = settings.private_folder("link")
    # With several web processes, the first one writes its address, and the next takes over when it exits.
    lock = os.open(folder / "address.lock", os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        _offer_address(folder, address, lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        threading.Thread(
            target=_offer_address, args=[folder, address, lock, fcntl.LOCK_EX], daemon=True
        ).start()
    if settings.runner_token:
        return settings.runner_token
    token_file = folder / "token"
    token_file.touch(mode=0o600)
    with token_file.open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # two web processes must agree on it
        token = file.read().strip()
        if not token:
            token = secrets.token_urlsafe()
            file.write(token)
    return token


def _offer_address(folder: Path, address: str, lock: int, mode: int) -> None:
    fcntl.lockf(lock, mode)  # Held until this process exits. Forks don't inherit it.
    draft = folder / "address.draft"
    draft.write_text(address)
    draft.replace(folder / "address")


def find_link(settings: LinkSettings) -> tuple[str, str]:
    """Return the bot's address and the runners' token, from the settings or else from the bot's home."""
    address = str(settings.bot_url or _read_from_home(settings, "address", "BOT_URL"))
    return address.rstrip("/"), settings.runner_token or _read_from_home(settings, "token", "RUNNER_TOKEN")


def _read_from_home(settings: LinkSettings, name: str, setting: str) -> str:
    path = settings.home.expanduser() / "link" / name
    try:
        return path.read_text().strip()
    except OSError as error:
        raise InfrastructureError(
            f"can't read {path} ({error.strerror}): share the bot's {PREFIX}HOME, or set {PREFIX}{setting}"
        ) from None
