"""`setup` and `check-config`: getting the App and a repository ready."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from workers.errors import UnusableInputError
from workers.settings import PREFIX

if TYPE_CHECKING:
    from bot.github.manifest import NewApp


def setup(
    url: Annotated[
        str, typer.Argument(help="Where GitHub will reach the bot, such as https://triage.example.com.")
    ],
    org: Annotated[str | None, typer.Option(help="The organisation that owns the App. Default: you.")] = None,
    name: Annotated[str | None, typer.Option(help="The App's name; GitHub lets you change it.")] = None,
    output: Annotated[Path, typer.Option(help="The file for the settings.")] = Path("compile-triage.env"),
    port: Annotated[int, typer.Option(min=0, max=65535, help="The local port of the guide.")] = 8001,
) -> None:
    """Create the GitHub App in your browser, and save its settings."""
    from bot.settings import GitHubSettings
    from bot.web.setup import Wish, guide

    # Checked first: GitHub hands the key out only once.
    if output.exists():
        raise UnusableInputError(f"{output} exists, and may hold another App's key: choose another --output")
    if not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        raise UnusableInputError(f"can't write to the folder {output.parent}")
    github = GitHubSettings.load()
    wish = Wish(
        github.github_url, github.github_site, _public_address(url), org and org.strip().lstrip("@"), name
    )

    def keep(app: "NewApp") -> None:
        _write_settings(output, app, wish.github_url, wish.public_url)
        print(f"The settings are in {output}. Next:")
        print(f"1. Install the App: {app.html_url}/installations/new")
        print(f"2. Start the bot: set -a; . {output.absolute()}; set +a; compile-triage serve")

    guide(wish, port, lambda address: print(f"Open {address} in a browser.", flush=True), keep)


def _public_address(text: str) -> str:
    from bot.settings import public_address

    try:
        return public_address(text)
    except ValueError:
        raise UnusableInputError(f"{text}: not an http or https address") from None


def _write_settings(path: Path, app: "NewApp", github_url: str, public_url: str) -> None:
    """In the form that both a shell and systemd read."""
    from shlex import quote

    settings = {
        "APP_ID": str(app.id),
        "WEBHOOK_SECRET": app.webhook_secret,
        "PRIVATE_KEY": "\\n".join(app.pem.splitlines()),
        "OWNERS": app.owner.login,
        "GITHUB_URL": github_url,
        "PUBLIC_URL": public_url,
    }
    path.touch(mode=0o600, exist_ok=False)
    path.write_text("".join(f"{PREFIX}{name}={quote(value)}\n" for name, value in settings.items()))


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
