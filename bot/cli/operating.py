"""`status`, `retry`, `pause` and `resume`."""

import json
from typing import Annotated

import typer

from bot.cli.record import opened_record, record_to_read


def status(as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False) -> None:
    """Show the runners, the queue, and all that has failed."""
    from bot.settings import StoreSettings
    from bot.store.database import write_refusal
    from bot.store.overview import count_states, failures, overview, shadow_verdicts
    from bot.store.runners import live_runners
    from bot.store.tables import DeliveryRow, IssueRow, JobRow

    settings = StoreSettings.load()
    with record_to_read() as database, database() as session:
        refusal = write_refusal(database)
        paused = overview(session, settings).paused
        counts = {
            table.__tablename__: count_states(session, table) for table in (DeliveryRow, JobRow, IssueRow)
        }
        lists = {
            "runners": {
                row.name: f"{row.device}, token {row.token}" for row in live_runners(session, settings)
            },
            "shadow": dict(shadow_verdicts(session)),
            "failures": dict(failures(session))
            | ({"the database takes no writes": refusal} if refusal else {}),
        }
    if as_json:
        print(json.dumps({"paused": paused, **counts, **lists}, indent=2))
        return
    print(f"posting: {'paused' if paused else 'on'}")
    for name, states in counts.items():
        print(f"{name}: {', '.join(f'{count} {state}' for state, count in sorted(states.items())) or 'none'}")
    for name, entries in lists.items():
        print(f"{name}:{'' if entries else ' none'}")
        for what, detail in entries.items():
            # A reason may quote a stranger, whose escape codes must not reach the terminal.
            print(f"  {what}: {''.join(each if each.isprintable() else ' ' for each in detail)}")


def retry() -> None:
    """Try again all that was given up."""
    from bot.store.maintenance import revive

    with opened_record() as database, database.begin() as session:
        revived = revive(session)
    print(f"Owed again: {', '.join(f'{name} {count}' for name, count in revived.items())}.")


def pause() -> None:
    """Stop all writing to GitHub. Events are still stored, and jobs still run."""
    from bot.store.columns import now
    from bot.store.marks import PAUSED, set_mark

    with opened_record() as database, database.begin() as session:
        set_mark(session, PAUSED, now())
    print("Posting is paused.")


def resume() -> None:
    """Write to GitHub again, beginning with what was held back."""
    from bot.store.marks import PAUSED, clear_mark

    with opened_record() as database, database.begin() as session:
        clear_mark(session, PAUSED)
    print("Posting is on.")
