"""Which repository an event is about, and what events about repositories and installations lead to."""

from sqlalchemy import ColumnElement, select

from bot.github.events import InstallationEvent, RepositoryEvent
from bot.store.duplicates import withdraw_mentions
from bot.store.maintenance import erase_issues, flush_log
from bot.store.repositories import add_repository, holder_of, known_repository, release_name
from bot.store.sweeps.watching import forget_watched_tests
from bot.store.tables import NAMELESS, IssueRow, RepositoryRow
from bot.store.work import update_if
from bot.tasks.context import Context
from bot.tasks.github_calls import NotYetError
from bot.tasks.repository_sync import confirm, is_in_use


def repository_of(context: Context, event: RepositoryEvent) -> RepositoryRow:
    """An event may be late, so GitHub is asked where it differs from the record, and only then."""
    shown = event.repository
    row = _known(context, event) or _first_met(context, event)
    has_moved = (row.name, row.installation_id) != (shown.full_name, event.installation.id)
    if has_moved or row.missing_since or (row.private and not shown.private):
        row = confirm(context, row, event)
    if shown.private and not row.private:  # only GitHub's answer undoes this
        with context.database.begin() as session:
            row = update_if(session, RepositoryRow, row.id, private=True) or row
            withdraw_mentions(session, row)
    return row


def follow_repository(context: Context, event: RepositoryEvent) -> None:
    _identify_earlier_rows(context, event)
    with context.database() as session:
        row, holder = (
            known_repository(session, event.repository),
            holder_of(session, event.repository.full_name),
        )
    if row is None and holder:
        holder = confirm(context, holder)
        row = holder if holder.github_id is None and holder.missing_since else None
    if row and event.action == "deleted":
        _erase(context, row)
    elif row:
        # The event that hid it has been heard; GitHub's answer decides, unless it may lag behind that event.
        confirm(context, row, event, reopened=event.action in ("publicized", "transferred"))
        if event.repository.private:
            repository_of(context, event)


def follow_installation(context: Context, event: InstallationEvent) -> None:
    # After a new installation, the missing ones still have the old one's id.
    concerned = (RepositoryRow.installation_id == event.installation.id) | RepositoryRow.missing_since.is_not(
        None
    )
    reopened = event.action in ("created", "unsuspend", "added")
    for row in _rows(context, concerned & is_in_use()):
        confirm(context, row, reopened=reopened and not row.private)


def _known(context: Context, event: RepositoryEvent) -> RepositoryRow | None:
    with context.database() as session:
        return known_repository(session, event.repository)


def _first_met(context: Context, event: RepositoryEvent) -> RepositoryRow:
    shown, installation_id = event.repository, event.installation.id
    _identify_earlier_rows(context, event)
    for holder in _rows(context, RepositoryRow.key == shown.full_name.lower()):
        if holder.github_id != shown.id:
            confirm(context, holder)
    with context.database.begin() as session:
        if row := add_repository(session, shown, installation_id):
            return row
        holder_now = holder_of(session, shown.full_name)
        if holder_now and holder_now.github_id is None:
            return holder_now  # GitHub shows nothing there, so the two can't be told apart yet
        # The name is another's by now, or was before. `confirm` looks for this one by its id.
        nameless = shown.model_copy(update={"full_name": f"{shown.full_name}{NAMELESS}{shown.id}"})
        if row := add_repository(session, nameless, installation_id):
            release_name(session, row)
            return row
    raise NotYetError(0)


def _identify_earlier_rows(context: Context, event: RepositoryEvent) -> None:
    """Any of those that have no id yet may be this repository, under a former name."""
    if event.repository.id or event.action == "renamed":
        unidentified = RepositoryRow.github_id.is_(None) & RepositoryRow.missing_since.is_(None)
        for row in _rows(context, unidentified & is_in_use()):
            confirm(context, row)


def _erase(context: Context, row: RepositoryRow) -> None:
    with context.database.begin() as session:
        if current := update_if(session, RepositoryRow, row.id, config_mistake=None):
            withdraw_mentions(session, current)
            release_name(session, current)
            erase_issues(session, IssueRow.repository_id == row.id)
            forget_watched_tests(session, RepositoryRow.id == row.id)
    flush_log(context.database)


def _rows(context: Context, which: ColumnElement[bool]) -> list[RepositoryRow]:
    with context.database() as session:
        return list(session.scalars(select(RepositoryRow).where(which)))
