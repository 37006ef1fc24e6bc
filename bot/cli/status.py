"""What `compile-triage status` prints."""

import json

from bot.settings import StoreSettings
from bot.store.database import Database, write_refusal
from bot.store.overview import count_states, failures, overview, shadow_verdicts
from bot.store.runners import live_runners
from bot.store.tables import DeliveryRow, IssueRow, JobRow
from bot.writing.reasons import count_by_reason, wait_totals


def print_status(database: Database, settings: StoreSettings, *, as_json: bool) -> None:
    with database() as session:
        refusal, state = write_refusal(database), overview(session, settings)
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
    control = "ok" if state.is_control_alive else "down"
    if as_json:
        waits = {
            "waiting": count_by_reason(state.waits),
            "waits": [wait.model_dump(mode="json") for wait in state.waits],
        }
        print(json.dumps({"paused": state.paused, "control": control, **counts, **waits, **lists}, indent=2))
        return
    print(f"posting: {'paused' if state.paused else 'on'}")
    print(f"control: {control}")
    for name, states in counts.items():
        print(f"{name}: {', '.join(f'{count} {each}' for each, count in sorted(states.items())) or 'none'}")
    _print_list(
        "waiting", [*wait_totals(state.waits), *(f"{wait.source}: {wait.reason}" for wait in state.waits)]
    )
    for name, entries in lists.items():
        _print_list(name, [f"{what}: {detail}" for what, detail in entries.items()])


def _print_list(name: str, lines: list[str]) -> None:
    print(f"{name}:{'' if lines else ' none'}")
    for line in lines:
        # A line may quote a stranger, whose escape codes must not reach the terminal.
        print(f"  {''.join(character if character.isprintable() else ' ' for character in line)}")
