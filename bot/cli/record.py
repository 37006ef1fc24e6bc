"""What the operator's commands share: the bot's database, and names as people type them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from workers.errors import InfrastructureError, UnusableInputError
from workers.settings import PREFIX

if TYPE_CHECKING:
    from bot.store.database import Database


@contextmanager
def opened_record(*, may_be_new: bool = False, upgrade: bool = True) -> Iterator["Database"]:
    from sqlalchemy.exc import DBAPIError

    from bot.settings import StoreSettings
    from bot.store.database import SQLITE_FILE, cause_of, open_database

    settings = StoreSettings.load()
    # In a shell without the bot's settings, `pause` would pause a database that nobody uses.
    if not (
        may_be_new or settings.database_url or (settings.home.expanduser() / "store" / SQLITE_FILE).exists()
    ):
        raise UnusableInputError(
            f"no bot has run in {settings.home}: set {PREFIX}HOME or {PREFIX}DATABASE_URL as the bot has them"
        )
    try:
        yield open_database(settings, upgrade=upgrade)
    except DBAPIError as error:
        raise InfrastructureError(f"the database failed: {cause_of(error)}") from None
    except OSError as error:
        raise UnusableInputError(f"{error.filename}: {error.strerror}") from None


@contextmanager
def record_to_read() -> Iterator["Database"]:
    """For a command that only looks. It never migrates, as an earlier release may still be at work."""
    from bot.store.copying import readable

    with opened_record(upgrade=False) as database, readable(database) as current:
        yield current


def repository_in(text: str) -> str:
    from bot.settings import repository_named

    name = repository_named(text)
    if not name:
        raise UnusableInputError(f"{text}: neither a repository's URL nor owner/repo")
    return name
