"""Which of an issue's labels are ours, and which a person took off."""

from collections.abc import Iterable

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from bot.store.tables import LabelRow, LabelState
from bot.store.work import insert


def label_states(session: Session, issue_id: int) -> dict[str, LabelState]:
    """By name in lower case, as GitHub tells no case apart."""
    return {row.key: row.state for row in session.scalars(select(LabelRow).filter_by(issue_id=issue_id))}


def note_labels(session: Session, issue_id: int, names: Iterable[str], state: LabelState) -> None:
    """Nothing undoes a refusal."""
    for name in names:
        new = insert(session, LabelRow).values(issue_id=issue_id, key=name.lower(), state=state)
        session.execute(
            new.on_conflict_do_update(
                index_elements=["issue_id", "key"], set_={"state": state}, where=LabelRow.state != "refused"
            )
        )


def forget_label(session: Session, issue_id: int, key: str) -> None:
    session.execute(delete(LabelRow).filter_by(issue_id=issue_id, key=key).where(LabelRow.state != "refused"))
