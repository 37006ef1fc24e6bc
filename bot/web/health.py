"""GET /healthz and GET /metrics. Neither names a repository or a person."""

import logging
import time
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from flask import Blueprint, Response, g, request
from flask.typing import ResponseReturnValue
from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from sqlalchemy.exc import DBAPIError

from bot.settings import ServerSettings
from bot.store.database import Database, cause_of, write_refusal
from bot.store.overview import Overview, count_states, count_verdicts, failures, is_control_alive, overview
from bot.store.tables import DeliveryRow, DeliveryState, IssueRow, IssueState, JobRow, JobState
from workers.broker import broker_answers
from workers.schema.triage import Device, Status

log = logging.getLogger(__name__)
PREFIX = "compile_triage_"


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
        "control": is_control_alive(silence, settings),
        "runners": bool(state and state.runners and set(state.queued) <= set(state.runners)),
    }


class DatabaseCollector(Collector):
    """Read from the database at each scrape, so all web processes agree, and a restart loses none."""

    def __init__(self, settings: ServerSettings, database: Database) -> None:
        self._settings = settings
        self._database = database

    def collect(self) -> Iterator[Metric]:
        state = read_overview(self._settings, self._database)
        parts = working_parts(self._settings, state)
        yield _gauges("up", "Whether a part works.", "part", tuple(parts), parts)
        if state is None:
            return
        yield _gauge("paused", "Whether posting is paused.", state.paused)
        yield _gauge("longest_wait_seconds", "The age of the oldest queued job.", state.longest_wait_seconds)
        yield _gauges("runners", "Live runners.", "device", get_args(Device), state.runners)
        yield _gauges("queued_jobs", "Jobs that wait for a runner.", "device", get_args(Device), state.queued)
        with self._database() as session:
            yield _gauge("failures", "What `compile-triage status` lists as failed.", len(failures(session)))
            yield _gauges("verdicts", "Finished jobs.", "status", get_args(Status), count_verdicts(session))
            for table, states in ((DeliveryRow, DeliveryState), (IssueRow, IssueState), (JobRow, JobState)):
                name = table.__tablename__
                yield _gauges(
                    name, f"Stored {name}.", "state", get_args(states), count_states(session, table)
                )


def metrics_routes(settings: ServerSettings, database: Database) -> Blueprint:
    routes = Blueprint("metrics", __name__)
    registry = CollectorRegistry()
    registry.register(DatabaseCollector(settings, database))
    ProcessCollector(registry=registry)
    webhooks = Histogram(f"{PREFIX}webhook_seconds", "Time to answer a webhook.", ["code"], registry=registry)

    @routes.before_app_request
    def start_timer() -> None:
        g.started = time.perf_counter()

    @routes.after_app_request
    def stop_timer(response: Response) -> Response:
        if request.blueprint == "webhook":
            webhooks.labels(response.status_code).observe(time.perf_counter() - g.started)
        return response

    @routes.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(registry), content_type=CONTENT_TYPE_PLAIN_0_0_4)

    return routes


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(PREFIX + name, meaning, value=value)


def _gauges(
    name: str, meaning: str, label: str, keys: tuple[str, ...], values: Mapping[Any, float]
) -> Metric:
    """Every key is given, as an alert can't fire on a series that isn't there."""
    family = GaugeMetricFamily(PREFIX + name, meaning, labels=[label])
    for key in keys:
        family.add_metric([key], values.get(key, 0))
    return family
