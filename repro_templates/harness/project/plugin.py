"""A pytest plugin that keeps each test's result and exception. pytest comes with the project's wheels."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any, Callable, Generator

import pytest

from repro_templates.harness.request import project_root

Hook = Generator[None, Any, None]
RUNNERS = ("_pytest", "pluggy", "unittest", "importlib", "_frozen_importlib", "_frozen_importlib_external")


@dataclass
class Result:
    id: str
    outcome: str = "passed"
    error: BaseException | None = None
    reason: str = ""  # for a skip, or a failure with no exception


class Watcher:
    def __init__(
        self,
        on_result: Callable[[Result], None],
        on_start: Callable[[str], None] = lambda test: None,
        is_wanted: Callable[[str], bool] = lambda test: True,
    ) -> None:
        self.on_result, self.on_start, self.is_wanted = on_result, on_start, is_wanted
        self.config: Any = None
        self.current = Result("")
        self.raised: BaseException | None = None

    def run(self, arguments: list[str]) -> int:
        """Run pytest and return its exit status. Our options come last, to overrule the project's."""
        options = ["--maxfail=0", "--continue-on-collection-errors", "--tb=no", "--color=no"]
        return int(pytest.main([*arguments, *options], plugins=[self]))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_load_initial_conftests(self, early_config: Any) -> Hook:
        self.config = early_config
        # pytest-cov starts in this hook, and its tracer would slow Dynamo down.
        early_config.known_args_namespace.no_cov = True
        outcome = yield
        if outcome.excinfo:
            self.on_result(Result(".", "failed", _trimmed(outcome.excinfo[1])))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: Any) -> Hook:
        """Switch off xdist and coverage, so that the tests run in this process."""
        config.option.numprocesses, config.option.dist, config.option.no_cov = 0, "no", True
        yield

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [item for item in items if self.is_wanted(self._id(item.nodeid))]

    def pytest_collectstart(self, collector: Any) -> None:
        if isinstance(collector, pytest.Module):
            self.on_start(self._id(collector.nodeid))

    def pytest_exception_interact(self, call: Any) -> None:
        if call.when == "collect":
            self.raised = call.excinfo.value

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            error = _trimmed(self.raised) if self.raised else None
            self.on_result(Result(self._id(report.nodeid), "failed", error, report.longreprtext))
        elif report.skipped:
            self.on_result(Result(self._id(report.nodeid), "skipped", reason=_why_skipped(report)))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: Any) -> Hook:
        self.current = Result(self._id(item.nodeid))
        self.on_start(self.current.id)
        outcome = yield
        if outcome.excinfo:  # the test called pytest.exit
            self.current = Result(self.current.id, "failed", _trimmed(outcome.excinfo[1]))
        self.on_result(self.current)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, call: Any) -> Hook:
        yield
        self.raised = call.excinfo.value if call.excinfo else None

    def pytest_runtest_logreport(self, report: Any) -> None:
        """Keep a test's first failure or its skip. A skipped subtest doesn't count as a skipped test."""
        test = self.current.id
        if self.current.outcome == "failed":
            return
        if report.failed:
            error = _trimmed(self.raised) if self.raised else None
            self.current = Result(test, "failed", error, report.longreprtext)
        elif report.skipped and not hasattr(report, "context"):
            self.current = Result(test, "skipped", reason=_why_skipped(report))

    def _id(self, node: str) -> str:
        """Return a test's id relative to the checkout. pytest's own ids are relative to its `rootdir`."""
        path, separator, name = node.partition("::")
        return os.path.relpath(self.config.rootpath / path, project_root()) + separator + name


def _why_skipped(report: Any) -> str:
    if hasattr(report, "wasxfail"):
        return f"xfail {report.wasxfail}".strip()
    return str(report.longrepr[-1] if isinstance(report.longrepr, tuple) else report.longrepr)


def _trimmed(error: BaseException) -> BaseException:
    """Return the project's own exception, without pytest's wrapper exception and outer frames."""
    if type(error).__name__ in ("CollectError", "ConftestImportFailure") and error.__cause__:
        error = error.__cause__
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__name__", "").startswith(RUNNERS):
        frames = frames.tb_next
    return error.with_traceback(frames)
