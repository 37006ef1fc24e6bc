"""GET /healthz."""

import logging

from flask import Blueprint
from flask.typing import ResponseReturnValue
from sqlalchemy.exc import DBAPIError

from bot.settings import ServerSettings
from bot.store.database import Database, cause_of, write_refusal
from bot.store.overview import Overview, overview
from workers.broker import broker_answers

MISSED_TICKS = 3

log = logging.getLogger(__name__)


def health_routes(settings: ServerSettings, database: Database) -> Blueprint:
    routes = Blueprint("health", __name__)

    @routes.get("/healthz")
    def health() -> ResponseReturnValue:
        state = read_overview(settings, database)
        parts = working_parts(settings, state)
        # Without a runner or a control worker, events are still stored; a balancer must not take us out.
        is_down = not (parts["database"] and parts["broker"])
        answer: dict[str, object] = {name: "ok" if works else "down" for name, works in parts.items()}
        answer["status"] = "down" if is_down else "ok" if all(parts.values()) else "degraded"
        if state:
            answer |= {"live_runners": state.runners, "queued_jobs": state.queued, "paused": state.paused}
        return answer, 503 if is_down else 200

    return routes


def read_overview(settings: ServerSettings, database: Database) -> Overview | None:
    """None if the database can't be read, or could not store a delivery."""
    if refusal := write_refusal(database):
        log.error("the database takes no writes: %s", refusal)
        return None
    try:
        with database() as session:
            return overview(session, settings)
    except DBAPIError as error:
        log.error("the database failed: %s", cause_of(error))
        return None


def working_parts(settings: ServerSettings, state: Overview | None) -> dict[str, bool]:
    """Without the database, neither control nor a runner can work."""
    silence = state.seconds_since_recovery if state else None
    return {
        "database": state is not None,
        "broker": broker_answers(settings),
        "control": silence is not None
        and silence < MISSED_TICKS * settings.retry_seconds + settings.lease_seconds,
        "runners": bool(state and state.runners and set(state.queued) <= set(state.runners)),
    }
