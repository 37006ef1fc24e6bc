"""What was taken back or kept private, in files that outlast the database, so that no restore undoes it.

There is one journal in the home, and one in each folder that a backup went to. They hold ids and digests.
"""

import logging
import os
from collections.abc import Iterable
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from sqlalchemy import select, update
from sqlalchemy.orm import Session

from bot.policy.quotes import Quotes
from bot.settings import StoreSettings
from bot.store.columns import now
from bot.store.database import Database
from bot.store.operating_tables import JournalRow
from bot.store.tables import IssueRow
from bot.store.work import insert

FILE_NAME = "compile-triage.journal"

log = logging.getLogger(__name__)


class Dated(BaseModel, frozen=True):
    at: datetime = Field(default_factory=now)


class BackupMade(Dated, frozen=True):
    """From here on, this journal hears all that the backup lacks."""

    kind: Literal["backup"] = "backup"
    inode: int  # a copy of the journal has another, and has heard nothing since it was made


class TokenRevoked(Dated, frozen=True):
    kind: Literal["revoke"] = "revoke"
    digest: str


class Orphan(BaseModel, frozen=True):
    """An erased issue on which our comments remain."""

    repository_github_id: int | None
    number: int
    github_id: int | None
    quotes: Quotes


class IssueErased(Dated, frozen=True):
    kind: Literal["erase"] = "erase"
    github_ids: frozenset[int]  # a deleted repository's issue and its successor's can share a name
    source_digest: str  # finds an issue that is stored without GitHub's id
    deliveries: tuple[tuple[str, str], ...]  # each one's guid and event
    orphans: tuple[Orphan, ...] = ()


class VerdictShadowed(Dated, frozen=True):
    kind: Literal["shadow"] = "shadow"
    github_id: int
    issue_updated_at: datetime  # by GitHub's clock, like the times of the commands that it is held against


class PauseChanged(Dated, frozen=True):
    kind: Literal["pause"] = "pause"
    paused: bool


Entry = BackupMade | TokenRevoked | IssueErased | VerdictShadowed | PauseChanged
ENTRY: TypeAdapter[Entry] = TypeAdapter(Entry)


def home_journal(settings: StoreSettings) -> Path:
    # Not in store/, which is emptied to restore in place.
    return settings.private_folder("journal") / FILE_NAME


def journal_beside(backup: Path) -> Path:
    return backup.resolve().with_name(FILE_NAME)


def register_journals(session: Session, *journals: Path) -> None:
    rows = [{"path": str(journal)} for journal in journals]
    session.execute(insert(session, JournalRow).values(rows).on_conflict_do_nothing())


def registered_journals(database: Database) -> set[Path]:
    with database() as session:
        return set(map(Path, session.scalars(select(JournalRow.path))))


def record(database: Database, settings: StoreSettings, entry: Entry) -> None:
    """Writes the entry to every journal that can be reached."""
    for journal in {home_journal(settings), *registered_journals(database)}:
        try:
            append(journal, [entry])
        except OSError as error:
            log.warning("can't note this in %s (%s), which a restore would read", journal, error.strerror)


def record_shadow_verdicts(database: Database, settings: StoreSettings) -> None:
    """Write those that the journals have not been told of."""
    with database() as session:
        query = select(IssueRow.id, IssueRow.github_id, IssueRow.updated_at).where(IssueRow.owes_journal)
        owed = session.execute(query).all()
    for issue_id, github_id, updated_at in owed:
        if github_id:
            record(database, settings, VerdictShadowed(github_id=github_id, issue_updated_at=updated_at))
        with database.begin() as session:
            same = update(IssueRow).filter_by(id=issue_id, updated_at=updated_at)
            session.execute(same.values(owes_journal=False))


def note_backup(journal: Path, made_at: datetime) -> None:
    try:
        journal.touch(mode=0o600)
        append(journal, [BackupMade(at=made_at, inode=journal.stat().st_ino)])
    except OSError as error:
        log.warning("can't note the backup in %s: %s", journal, error.strerror)


def has_followed(journal: Path, made_at: datetime) -> bool:
    """Whether this very file has been kept since that backup."""
    backups = [entry for entry in read(journal) if isinstance(entry, BackupMade) and entry.at == made_at]
    return any(backup.inode == journal.stat().st_ino for backup in backups)


def append(journal: Path, entries: Iterable[Entry]) -> None:
    with open(journal, "a", opener=partial(os.open, mode=0o600)) as file:
        # The line break comes first, so that a line torn by a crash spoils no other.
        file.write("".join(f"\n{entry.model_dump_json()}" for entry in entries))
        file.flush()
        os.fsync(file.fileno())


def read(journal: Path) -> set[Entry]:
    """A journal that isn't there is empty."""
    try:
        lines = journal.read_bytes().splitlines()
    except FileNotFoundError:
        return set()
    except OSError as error:
        log.warning("going on without %s: %s", journal, error.strerror)
        return set()
    entries = set()
    for line in filter(None, lines):
        try:
            entries.add(ENTRY.validate_json(line))
        except ValidationError:
            log.warning("going on without a damaged line of %s", journal)
    return entries
