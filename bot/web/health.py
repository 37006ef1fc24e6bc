"""Serves `/healthz` and `/metrics`. Without the operator's token, they count only public issues."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, get_args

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
from bot.store.database import Database, cause_of, probe_write_error
from bot.store.overview import Overview, overview
from bot.store.tables import DeliveryState, IssueState, JobState
from bot.web.dashboard.access import ViewAccess
from bot.web.dashboard.views.runners import Workload, totals, workload
from bot.web.dashboard.views.viewer import Viewer
from bot.writing.reasons import Why
from workers.broker import broker_answers
from workers.schema.triage import Device, Status

W = TypeVar("W", bound=Workload)
PREFIX = "compile_triage_"
STATES = {"deliveries": DeliveryState, "issues": IssueState, "jobs": JobState}
GITHUB_SECONDS = 0.5  # a slow GitHub must not make a load balancer's probe time out

log = logging.getLogger(__name__)


class Monitor(Collector):
    """The source of the health check and the Prometheus metrics.

    It reads the database on each request, so all web processes agree and a restart loses nothing.
    """

    def __init__(self, settings: ServerSettings, database: Database, access: ViewAccess) -> None:
        self._settings = settings
        self._database = database
        self._access = access

    def health(self) -> ResponseReturnValue:
        state, work = self._read(workload) or (None, None)
        parts = self._working_parts(state)
        answer: dict[str, object] = {name: "ok" if works else "down" for name, works in parts.items()}
        if state and work:
            answer |= work.model_dump(mode="json")
            answer |= {"live_runners": state.runners, "paused": state.paused, "stuck_on": state.stuck_on}
        # Events are still stored without a runner or a control worker, so stay in the load balancer then.
        if not (parts["database"] and parts["broker"]):
            return answer | {"status": "down"}, 503
        return answer | {"status": "ok" if all(parts.values()) else "degraded"}

    def collect(self) -> Iterator[Metric]:
        state, work = self._read(totals) or (None, None)
        parts = self._working_parts(state)
        yield _gauges("up", "Whether a part works.", "part", tuple(parts), parts)
        if not (state and work):
            return
        devices = get_args(Device)
        yield _gauge("paused", "Whether posting is paused.", state.paused)
        yield _gauge("longest_wait_seconds", "The age of the oldest queued job.", work.longest_wait_seconds)
        yield _gauges("runners", "Live runners.", "device", devices, state.runners)
        yield _gauges("queued_jobs", "Jobs that wait for a runner.", "device", devices, work.queued_jobs)
        yield _gauges("waiting", "Work that waits.", "why", get_args(Why), work.waiting)
        yield _gauge("failures", "What `compile-triage status` lists as failed.", work.failures)
        yield _gauges("verdicts", "Finished jobs.", "status", get_args(Status), work.verdicts)
        for name, states in STATES.items():
            yield _gauges(name, f"Stored {name}.", "state", get_args(states), work.states[name])

    def _read(self, query: Callable[[Viewer], W]) -> tuple[Overview, W] | None:
        """Return the bot's overall state, and what `query` finds among the issues that the visitor may see.

        Log the error and return None if the database fails, or refuses a test write.
        """
        if refusal := probe_write_error(self._database):
            log.error("the database takes no writes: %s", refusal)
            return None
        try:
            work = self._access.read(query, GITHUB_SECONDS)
            with self._database() as session:
                return overview(session, self._settings), work
        except DBAPIError as error:
            log.error("the database failed: %s", cause_of(error))
            return None

    def _working_parts(self, state: Overview | None) -> dict[str, bool]:
        """Return whether each part of the bot works. `state` is None if the database is down."""
        return {
            "database": state is not None,
            "broker": broker_answers(self._settings),
            "control": state is not None and state.is_control_alive,
            "runners": state is not None and state.has_its_runners,
        }


def monitoring_routes(settings: ServerSettings, database: Database, access: ViewAccess) -> Blueprint:
    routes, monitor = Blueprint("monitoring", __name__), Monitor(settings, database, access)
    for_anyone, for_the_operator = CollectorRegistry(), CollectorRegistry()
    for_anyone.register(monitor)
    ProcessCollector(registry=for_anyone)
    # Only the operator sees this one, because it counts the events of private repositories too.
    webhooks = Histogram(
        f"{PREFIX}webhook_seconds", "Time to answer a webhook.", ["code"], registry=for_the_operator
    )
    routes.get("/healthz")(monitor.health)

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
        text = generate_latest(for_anyone)
        if g.get("is_operator"):
            text += generate_latest(for_the_operator)
        return Response(text, content_type=CONTENT_TYPE_PLAIN_0_0_4)

    return routes


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(PREFIX + name, meaning, value=value)


def _gauges(
    name: str, meaning: str, label: str, keys: tuple[str, ...], values: Mapping[Any, float]
) -> Metric:
    """Return a gauge with a series for every key, 0 by default, as an alert can't fire on a missing one."""
    family = GaugeMetricFamily(PREFIX + name, meaning, labels=[label])
    for key in keys:
        family.add_metric([key], values.get(key, 0))
    return family
