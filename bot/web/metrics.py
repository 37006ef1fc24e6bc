"""GET /metrics. It names no repository and no person."""

import time
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from flask import Blueprint, Response, g, request
from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from bot.settings import ServerSettings
from bot.store.database import Database
from bot.store.overview import count_states, count_verdicts, failures
from bot.store.tables import DeliveryRow, DeliveryState, IssueRow, IssueState, JobRow, JobState
from bot.web.health import read_overview, working_parts
from workers.schema.triage import Device, Status

PREFIX = "compile_triage_"


class Record(Collector):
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
    registry.register(Record(settings, database))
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
