"""`erase` as an entry of the journal, and doing again on a backup what the journal holds."""

from sqlalchemy import select

from bot.store.database import Database
from bot.store.erasing import ERASED, erase_issue
from bot.store.issues import find_issue
from bot.store.journal import IssueErased, TokenRevoked
from bot.store.runners import digest_of, revoke_token
from bot.store.tables import DeliveryRow, IssueRow, TokenRow
from bot.store.work import insert


def erase(database: Database, repository: str, number: int) -> IssueErased | None:
    """None if nothing of the issue was stored."""
    with database() as session:
        issue = find_issue(session, repository, number)
    erased_before = _erased_deliveries(database)
    if not erase_issue(database, repository, number):
        return None
    return IssueErased(
        github_id=issue.github_id if issue else None,
        source_digest=digest_of(f"{repository}#{number}".lower()),
        deliveries=tuple(_erased_deliveries(database) - erased_before),
    )


def erase_again(database: Database, entry: IssueErased) -> None:
    with database() as session:
        # By id where there is one: since the backup, the name may have changed or gone to another repository.
        candidates = select(IssueRow).where(
            (IssueRow.github_id == entry.github_id) | IssueRow.github_id.is_(None)
        )
        places = [
            (issue.repository.name, issue.number)
            for issue in session.scalars(candidates)
            if issue.github_id is not None or digest_of(issue.source.lower()) == entry.source_digest
        ]
    for repository, number in places:
        erase_issue(database, repository, number)
    with database.begin() as session:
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


def _erased_deliveries(database: Database) -> set[tuple[str, str]]:
    erased = select(DeliveryRow.guid, DeliveryRow.event).filter_by(note=ERASED["note"])
    with database() as session:
        return {(guid, event) for guid, event in session.execute(erased)}
