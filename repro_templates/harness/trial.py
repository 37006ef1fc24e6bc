"""The runs of one trial, each in a process of its own, and their comparison."""

from __future__ import annotations

import importlib
import re
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Callable

from repro_templates.harness.overrides import missing_setting
from repro_templates.harness.processes import run_forked
from repro_templates.harness.request import Json, Request
from repro_templates.harness.script import RECORDING, Mode, run_script


def observe(request: Request) -> Json:
    trial = _Trial(request)
    if _can_share_imports(request, trial.source):
        importlib.import_module("torch._dynamo")
    if request.settings:
        problem = trial.fork("settings", lambda: {"problem": missing_setting(request.settings)}).get(
            "problem"
        )
        if problem:
            return {"problem": problem}
    observation = {"eager": trial.run("eager")}
    if observation["eager"]["ended"] in ("timed-out", "crashed"):
        return observation
    observation["compiled"] = trial.run("compiled")
    if observation["eager"]["ended"] == "raised":
        observation["plain"] = trial.run("plain")
    if observation["compiled"].get("calls"):
        comparison = trial.compare()
        if "result" in comparison:
            observation["comparison"] = comparison
    return observation


def _can_share_imports(request: Request, source: str) -> bool:
    # torch reads its variables on import, and a fork can't follow CUDA's start.
    return request.device == "cpu" and not re.search(r"environ|putenv", source)


class _Trial:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.source = Path(request.script).read_text(encoding="utf-8")
        self.folder = Path(tempfile.mkdtemp())
        self.deadline = time.monotonic() + request.seconds

    def fork(self, name: str, work: Callable[[], Json]) -> Json:
        return run_forked(work, self.folder / name, self.deadline)

    def run(self, mode: Mode) -> Json:
        run = self.fork(mode, partial(run_script, self.request, mode, self.folder / mode))
        if run["ended"] == "crashed":
            stack = (self.folder / mode / "fault").read_text(errors="replace")
            lines = re.findall(rf'File "{re.escape(self.request.script)}", line (\d+)', stack)
            run["crash_line"] = int(lines[-1]) if lines else None
        return run

    def compare(self) -> Json:
        first = self.fork("first-comparison", partial(self._compare, "eager", "compiled"))
        if first.get("result") not in ("different", "unclear"):
            return first
        # Only what two eager runs agree on can be held against the compiled one.
        self.run("twin")
        return self.fork("second-comparison", partial(self._compare, "eager", "compiled", "twin"))

    def _compare(self, *modes: Mode) -> Json:
        from repro_templates.harness.comparison import compare_runs
        from repro_templates.harness.snapshots import load_calls

        return compare_runs(self.source, *(load_calls(self.folder / mode / RECORDING) for mode in modes))
