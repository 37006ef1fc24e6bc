"""`erase` as an entry of the journal, and doing again on a backup what the journal holds."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from bot.store.columns import now
from bot.store.database import Database
from bot.store.journal import IssueErased, Orphan, TokenRevoked
from bot.store.maintenance import ERASED, erase_issue, erase_issues, keep_erased, mark_of_erasure
from bot.store.marks import is_paused, set_mark
from bot.store.operating_tables import ErasedIssueRow
from bot.store.orphans import add_orphan, find_orphan, orphan_issue
from bot.store.repositories import find_repository
from bot.store.runners import digest_of, revoke_token
from bot.store.tables import DeliveryRow, IssueRow, RepositoryRow, TokenRow
from bot.store.work import insert


def erase(database: Database, repository: str, number: int) -> IssueErased | None:
    """Return None if nothing of the issue was stored, and posting is on."""
    source_digest = digest_of(f"{repository}#{number}".lower())
    issues_before, erased_before = _github_ids(database, number), _erased_deliveries(database)
    kept_erased_before = _erased_ids(database)
    if not erase_issue(database, repository, number):
        return _erase_in_advance(database, source_digest)
    return IssueErased(
        github_ids=(issues_before - _github_ids(database, number))
        | (_erased_ids(database) - kept_erased_before),
        source_digest=source_digest,
        deliveries=tuple(_erased_deliveries(database) - erased_before),
        orphans=_orphans_at(database, repository, number),
    )


def _erase_in_advance(database: Database, source_digest: str) -> IssueErased | None:
    """After a restore without its journal, posting is paused, and newer issues are yet to be fetched."""
    with database.begin() as session:
        if not is_paused(session):
            return None
        set_mark(session, mark_of_erasure(source_digest), now())
    return IssueErased(github_ids=frozenset(), source_digest=source_digest, deliveries=())


def erase_again(database: Database, entry: IssueErased) -> None:
    with database.begin() as session:
        # By id where there is one: since the backup, the name may have changed or gone to another repository.
        without_id = session.scalars(select(IssueRow).filter_by(github_id=None))
        by_name = [issue.id for issue in without_id if digest_of(issue.source.lower()) == entry.source_digest]
        erased = IssueRow.github_id.in_(entry.github_ids) | IssueRow.id.in_(by_name)
        if not _add_orphans(session, entry.orphans):
            for issue in session.scalars(select(IssueRow).where(erased)).all():
                orphan_issue(session, issue)
        erase_issues(session, erased)
        keep_erased(session, entry.github_ids)
        if not entry.github_ids:
            set_mark(session, mark_of_erasure(entry.source_digest), entry.at)
        # Those that came after the backup too, or catching up would fetch them from GitHub.
        for guid, event in entry.deliveries:
            blank = insert(session, DeliveryRow).values(
                {**ERASED, "guid": guid, "event": event, "attempt": 0}
            )
            session.execute(blank.on_conflict_do_update(index_elements=["guid"], set_=ERASED))


def revoke_again(database: Database, entry: TokenRevoked) -> None:
    with database.begin() as session:
        if name := session.scalar(select(TokenRow.name).filter_by(digest=entry.digest)):
            revoke_token(session, name)


def _orphans_at(database: Database, name: str, number: int) -> tuple[Orphan, ...]:
    with database() as session:
        repository = find_repository(session, name)
        row = find_orphan(session, repository.id, number) if repository else None
        if row is None:
            return ()
        place = {
            "repository_github_id": row.repository.github_id,
            "number": number,
            "github_id": row.github_id,
        }
        return (Orphan.model_validate({**place, "quotes": row.quotes}),)


def _add_orphans(session: Session, orphans: Sequence[Orphan]) -> bool:
    """Return whether any was added. The backup may not know its repository by GitHub's id."""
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
