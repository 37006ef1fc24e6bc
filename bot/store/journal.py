"""Journal files, which record revokes, erasures, pauses and shadow verdicts so that no restore undoes them.

There is one journal in the home, and one in each folder that a backup went to. They hold only ids and
digests.
"""

import logging
import os
from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from sqlalchemy import select, update
from sqlalchemy.orm import Session

from bot.policy.text import Quotes
from bot.settings import StoreSettings
from bot.store.columns import now
from bot.store.database import Database
from bot.store.maintenance import ERASED, block_erased_ids, erase_issue, erase_issues, erasure_mark
from bot.store.marks import is_paused, set_mark
from bot.store.orphans import add_orphan, find_orphan, orphan_issue
from bot.store.repositories import find_repository
from bot.store.runners import digest_of, revoke_token
from bot.store.tables import DeliveryRow, ErasedIssueRow, IssueRow, JournalRow, RepositoryRow, TokenRow
from bot.store.work import insert

log = logging.getLogger(__name__)

FILE_NAME = "compile-triage.journal"


class Dated(BaseModel, frozen=True):
    at: datetime = Field(default_factory=now)


class BackupMade(Dated, frozen=True):
    """A journal entry that says that a backup was made. The later entries are what that backup lacks."""

    kind: Literal["backup"] = "backup"
    inode: int  # tells the live journal from a copy, which may lack later entries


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
    issue_updated_at: datetime  # by GitHub's clock, because it is compared with the times of commands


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
    """Append the entry to every journal, and log a warning for each one that can't be written."""
    for journal in {home_journal(settings), *registered_journals(database)}:
        try:
            append(journal, [entry])
        except OSError as error:
            log.warning("can't note this in %s (%s), which a restore would read", journal, error.strerror)


def record_shadow_verdicts(database: Database, settings: StoreSettings) -> None:
    """Append to the journals each shadow verdict that they don't have yet."""
    with database() as session:
        query = select(IssueRow.id, IssueRow.github_id, IssueRow.updated_at).where(IssueRow.owes_journal)
        owed = session.execute(query).all()
    for issue_id, github_id, updated_at in owed:
        if github_id:
            record(database, settings, VerdictShadowed(github_id=github_id, issue_updated_at=updated_at))
        with database.begin() as session:
            same = update(IssueRow).filter_by(id=issue_id, updated_at=updated_at)
            session.execute(same.values(owes_journal=False))


def record_backup(journal: Path, made_at: datetime) -> None:
    try:
        journal.touch(mode=0o600)
        append(journal, [BackupMade(at=made_at, inode=journal.stat().st_ino)])
    except OSError as error:
        log.warning("can't note the backup in %s: %s", journal, error.strerror)


def is_complete_since(journal: Path, made_at: datetime) -> bool:
    """Return whether the journal recorded the backup made at `made_at`, and is not a later copy."""
    backups = [entry for entry in read(journal) if isinstance(entry, BackupMade) and entry.at == made_at]
    return any(backup.inode == journal.stat().st_ino for backup in backups)


def append(journal: Path, entries: Iterable[Entry]) -> None:
    with open(journal, "a", opener=partial(os.open, mode=0o600)) as file:
        # The line break comes first, so that a line torn by a crash spoils no other.
        file.write("".join(f"\n{entry.model_dump_json()}" for entry in entries))
        file.flush()
        os.fsync(file.fileno())


def read(journal: Path) -> set[Entry]:
    """Return the journal's entries. Skip damaged lines, and treat a missing or unreadable file as empty."""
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


def erase(database: Database, repository: str, number: int) -> IssueErased | None:
    """Erase an issue and return the entry for the journal, or None if there was nothing to erase."""
    source_digest = digest_of(f"{repository}#{number}".lower())
    issues_before, erased_before = _github_ids(database, number), _erased_deliveries(database)
    blocked_before = _erased_ids(database)
    if not erase_issue(database, repository, number):
        return _erase_in_advance(database, source_digest)
    deleted = issues_before - _github_ids(database, number)
    blocked = _erased_ids(database) - blocked_before
    return IssueErased(
        github_ids=deleted | blocked,
        source_digest=source_digest,
        deliveries=tuple(_erased_deliveries(database) - erased_before),
        orphans=_orphans_at(database, repository, number),
    )


def _erase_in_advance(database: Database, source_digest: str) -> IssueErased | None:
    """If posting is paused, record the erasure of an issue that is not stored yet. Otherwise return None.

    A restore without a journal pauses posting, and the issues newer than its backup are still to be fetched.
    """
    with database.begin() as session:
        if not is_paused(session):
            return None
        set_mark(session, erasure_mark(source_digest), now())
    return IssueErased(github_ids=frozenset(), source_digest=source_digest, deliveries=())


def replay_erasure(database: Database, entry: IssueErased) -> None:
    """Repeat a journal's erasure on a backup that is being restored."""
    with database.begin() as session:
        # Match by id where there is one, because the repository's name may have changed since the backup.
        without_id = session.scalars(select(IssueRow).filter_by(github_id=None))
        by_name = [issue.id for issue in without_id if digest_of(issue.source.lower()) == entry.source_digest]
        erased = IssueRow.github_id.in_(entry.github_ids) | IssueRow.id.in_(by_name)
        if not _add_orphans(session, entry.orphans):
            for issue in session.scalars(select(IssueRow).where(erased)).all():
                orphan_issue(session, issue)
        erase_issues(session, erased)
        block_erased_ids(session, entry.github_ids)
        if not entry.github_ids:
            set_mark(session, erasure_mark(entry.source_digest), entry.at)
        # Store blanks even for deliveries that the backup lacks, or `catch_up` would fetch them again.
        for guid, event in entry.deliveries:
            values = {**ERASED, "guid": guid, "event": event, "attempt": 0}
            blank = insert(session, DeliveryRow).values(values)
            session.execute(blank.on_conflict_do_update(index_elements=["guid"], set_=ERASED))


def replay_revocation(database: Database, entry: TokenRevoked) -> None:
    with database.begin() as session:
        if name := session.scalar(select(TokenRow.name).filter_by(digest=entry.digest)):
            revoke_token(session, name)


def _orphans_at(database: Database, name: str, number: int) -> tuple[Orphan, ...]:
    with database() as session:
        repository = find_repository(session, name)
        row = find_orphan(session, repository.id, number) if repository else None
        if row is None:
            return ()
        ids = {"repository_github_id": row.repository.github_id, "github_id": row.github_id}
        return (Orphan(number=number, quotes=row.quotes, **ids),)


def _add_orphans(session: Session, orphans: Sequence[Orphan]) -> bool:
    """Add the orphans whose repositories the backup knows by GitHub's id. Return whether there were any."""
    is_added = False
    for orphan in orphans:
        known = select(RepositoryRow.id).filter_by(github_id=orphan.repository_github_id)
        if orphan.repository_github_id and (repository_id := session.scalar(known)):
            add_orphan(session, repository_id, orphan.number, orphan.github_id, orphan.quotes)
            is_added = True
    return is_added


def _github_ids(database: Database, number: int) -> frozenset[int]:
    with database() as session:
        return frozenset(filter(None, session.scalars(select(IssueRow.github_id).filter_by(number=number))))


def _erased_ids(database: Database) -> frozenset[int]:
    with database() as session:
        return frozenset(session.scalars(select(ErasedIssueRow.github_id)))


def _erased_deliveries(database: Database) -> set[tuple[str, str]]:
    erased = select(DeliveryRow.guid, DeliveryRow.event).filter_by(note=ERASED["note"])
    with database() as session:
        return {(guid, event) for guid, event in session.execute(erased)}
