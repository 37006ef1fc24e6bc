"""The commands `setup`, which creates the GitHub App, and `check-config`."""

import logging
import os
import secrets
from contextlib import suppress
from functools import partial
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Annotated

import typer

from workers.errors import UnusableInputError
from workers.settings import PREFIX

if TYPE_CHECKING:
    from bot.github.app import NewApp

SETTINGS_BYTES = 4096  # enough for the App's key and the other settings
log = logging.getLogger(__name__)


def setup(
    url: Annotated[
        str, typer.Argument(help="Where GitHub will reach the bot, such as https://triage.example.com.")
    ],
    org: Annotated[
        str | None, typer.Option(help="The name or URL of the organisation that owns the App. Default: you.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The App's name; GitHub lets you change it.")] = None,
    output: Annotated[Path, typer.Option(help="The file to save the settings in.")] = Path(
        "compile-triage.env"
    ),
    port: Annotated[int, typer.Option(min=0, max=65535, help="The local port of the setup page.")] = 8001,
) -> None:
    """Create the GitHub App in your browser, and save its settings."""
    from bot.settings import GitHubSettings
    from bot.web.setup import SavedSettings, SetupOptions, run_wizard

    _check_output(output)  # check first, because GitHub hands the key out only once
    github = GitHubSettings.load()
    options = SetupOptions(
        github.github_url, github.github_site, _public_address(url), _organisation(org) if org else None, name
    )

    def save(app: "NewApp") -> SavedSettings:
        text = _settings_text(app, options.github_url, options.public_url)
        path = save_settings(text, output.absolute())
        with suppress(OSError):  # stdout may be on a full disk too, and the page must still respond
            _print_next_steps(app, path)
        return SavedSettings(text, path)

    run_wizard(options, port, lambda address: print(f"Open {address} in a browser.", flush=True), save)


def _print_next_steps(app: "NewApp", path: Path | None) -> None:
    if path is None:
        print("No file can be written: copy the settings from the browser, or reload it.", flush=True)
        return
    print(f"The settings are in {path}. Next:")
    print(f"1. Install the App: {app.html_url}/installations/new")
    print(f"2. As root, start the bot: set -a; . {quote(str(path))}; set +a; compile-triage serve")
    if not (app.webhook_secret and app.owner and app.owner.login):
        print("GitHub gave no webhook secret or no owner: fill in what is empty in that file.")


def _check_output(path: Path) -> None:
    try:
        write_new(path, " " * SETTINGS_BYTES)
        path.unlink()
    except FileExistsError:
        raise UnusableInputError(
            f"{path} exists, and may hold another App's key: choose another --output"
        ) from None
    except OSError as error:
        raise UnusableInputError(f"can't write to {path}: {error.strerror}") from None


def _organisation(text: str) -> str:
    from bot.settings import account_named

    name = account_named(text)
    if not name:
        raise UnusableInputError(f"{text}: neither an organisation's name nor its URL")
    return name


def _public_address(text: str) -> str:
    from bot.settings import public_address

    try:
        return public_address(text)
    except ValueError:
        raise UnusableInputError(f"{text}: not an http or https address") from None


def _settings_text(app: "NewApp", github_url: str, public_url: str) -> str:
    settings = {
        "APP_ID": str(app.id),
        "WEBHOOK_SECRET": app.webhook_secret or "",
        "PRIVATE_KEY": "\\n".join(app.pem.splitlines()),
        "OWNERS": app.owner.login if app.owner else "",
        "GITHUB_URL": github_url,
        "PUBLIC_URL": public_url,
    }
    return "".join(f"{PREFIX}{name}={quote(value)}\n" for name, value in settings.items())


def check_config(
    file: Annotated[Path, typer.Argument(help="The file to check.")] = Path(".github/compile-triage.yml"),
) -> None:
    """Check a repository's configuration before it is committed."""
    from bot.repository_config import MAX_BYTES, ConfigError, parse_config

    try:
        with file.open("rb") as opened:
            parse_config(opened.read(MAX_BYTES + 1))
    except OSError as error:
        raise UnusableInputError(f"{file}: {error.strerror}") from None
    except ConfigError as error:
        raise UnusableInputError(f"{file}, {error}") from None
    print(f"{file} is good.")


def save_settings(text: str, wanted: Path) -> Path | None:
    """Write the settings to `wanted`, or else to a fallback file. Return its path, or None if all fail."""
    spare_name = f"compile-triage-{secrets.token_hex(4)}.env"
    # Avoid `tempfile.gettempdir()`, which raises when the disk is full.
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
    """Create a file that only this user can read. If writing fails, delete the file and raise."""
    with open(path, "xb", buffering=0, opener=partial(os.open, mode=0o600)) as file:
        try:
            left = text.encode()
            while left:
                left = left[file.write(left) :]
            os.fsync(file.fileno())
        except OSError:
            path.unlink()
            raise
