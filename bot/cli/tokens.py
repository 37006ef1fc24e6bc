"""`tokens`: what runners sign in with."""

import re
from typing import Annotated

import typer

from bot.cli.admin import open_for_reading, open_for_writing
from workers.errors import UnusableInputError

tokens = typer.Typer(help="Add, list and revoke the runners' tokens.", no_args_is_help=True)
Name = Annotated[str, typer.Argument(help="Whose it is, such as the runner's host name.")]


@tokens.command()
def add(name: Name) -> None:
    """Print a new token, for a runner's COMPILE_TRIAGE_RUNNER_TOKEN. It can't be shown again."""
    from bot.store.runners import add_token

    with open_for_writing(may_be_new=True) as database, database.begin() as session:
        token = add_token(session, _checked(name))
    if token is None:
        raise UnusableInputError(f"the name {name} is taken")
    print(token)


@tokens.command("list")
def list_all() -> None:
    """List the tokens' names."""
    from bot.store.runners import all_tokens, suspended_tokens

    with open_for_reading() as database, database() as session:
        suspended = suspended_tokens(session)
        for token in all_tokens(session):
            state = "\tsuspended" if token.name in suspended else ""
            print(f"{token.name}\tadded {token.created_at:%Y-%m-%d}{state}")


@tokens.command()
def confirm(name: Name) -> None:
    """Accept again a token that `restore` has suspended."""
    from bot.store.runners import confirm_token

    with open_for_writing() as database, database.begin() as session:
        if not confirm_token(session, _checked(name)):
            raise UnusableInputError(f"no suspended token is named {name}")
    print(f"Confirmed {name}.")


@tokens.command()
def revoke(name: Name) -> None:
    """Refuse a token from now on. Its job goes to another runner when the lease ends."""
    from bot.settings import StoreSettings
    from bot.store import journal
    from bot.store.runners import LOCAL, revoke_token

    if _checked(name) == LOCAL:
        raise UnusableInputError(
            "that is the bot's own: delete HOME/link/token or change RUNNER_TOKEN, and restart"
        )
    with open_for_writing() as database:
        with database.begin() as session:
            digest = revoke_token(session, _checked(name))
        if digest is None:
            raise UnusableInputError(f"no token is named {name}; `compile-triage tokens list` names them")
        journal.record(database, StoreSettings.load(), journal.TokenRevoked(digest=digest))
    print(f"Revoked {name}.")


def _checked(name: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,100}", name.strip(), re.ASCII):
        raise UnusableInputError("a token's name is up to 100 letters, digits, dots, dashes and underscores")
    return name.strip().lower()
