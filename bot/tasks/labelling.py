"""Bringing an issue's labels in line with its verdict, without undoing what a person did."""

from collections.abc import Sequence

from bot.github.events import Label
from bot.github.thread import IssueThread
from bot.store.database import Database
from bot.store.issues import forget_label, label_states, note_labels


def put_labels(
    database: Database, thread: IssueThread, issue_id: int, shown: Sequence[Label], wanted: Sequence[str]
) -> None:
    present = {label.name.lower(): label.name for label in shown}
    wanted_by_key = {name.lower(): name for name in wanted}
    with database.begin() as session:
        for key, state in label_states(session, issue_id).items():
            if key in present:
                note_labels(session, issue_id, [key], "ours")
            elif state == "ours":  # someone took it off, whether or not we heard of it
                note_labels(session, issue_id, [key], "refused")
            else:
                forget_label(session, issue_id, key)
        states = label_states(session, issue_id)
        stale = [key for key, state in states.items() if state == "ours" and key not in wanted_by_key]
        missing = [name for key, name in wanted_by_key.items() if key not in present and key not in states]
        note_labels(session, issue_id, stale, "removing")
        note_labels(session, issue_id, missing, "adding")
    for key in stale:
        thread.remove_label(present[key])
        with database.begin() as session:
            forget_label(session, issue_id, key)
    if missing:
        thread.add_labels(missing)
        with database.begin() as session:
            note_labels(session, issue_id, missing, "ours")
