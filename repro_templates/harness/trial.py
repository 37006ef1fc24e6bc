"""The runs of one trial, each in a process of its own, and their comparison."""

from __future__ import annotations

import json
import os
import re
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Callable, NoReturn

from repro_templates.harness.caches import copy_seed
from repro_templates.harness.overrides import what_is_missing
from repro_templates.harness.processes import LimitError, run_forked
from repro_templates.harness.request import Json, Request
from repro_templates.harness.script import RECORDING, Mode, run_script
from repro_templates.harness.warming import import_torch

NO_MORE_PROCESSES = re.compile(r"Resource temporarily unavailable|can't start new thread")
BOUND_TO_DIFFER = re.compile(rb"0x[0-9a-f]+|grad_fn=<\w+>|\s+")


def answer_request() -> NoReturn:
    """Read a request from standard input, and write the observation to standard output."""
    with os.fdopen(0, "rb", closefd=False) as stdin:
        request = Request(**json.load(stdin))
    try:
        observation = _Trial(request).observe()
    except LimitError as limit:
        observation = {"problem": f"the trial met its {limit} limit"}
    except BlockingIOError:
        observation = {"problem": "the trial met its process limit"}
    with os.fdopen(1, "w") as stdout:
        json.dump(observation, stdout)
    os._exit(0)  # torch takes a second to tear down


class _Trial:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.folder = Path(tempfile.mkdtemp())
        self.deadline = time.monotonic() + request.seconds

    def observe(self) -> Json:
        request = self.request
        Path(request.script).parent.mkdir()
        Path(request.script).write_text(request.source, encoding="utf-8")
        copy_seed()
        if request.share_imports:
            import_torch()
        if request.settings or request.subsystem:
            problem = self._fork("override", lambda: {"problem": what_is_missing(request)}).get("problem")
            if problem:
                return {"problem": problem}
        observation: Json = {"eager": self._run("eager")}
        if observation["eager"]["ended"] in ("timed-out", "crashed"):
            return observation
        observation["compiled"] = self._run("compiled")
        if observation["eager"]["ended"] == "raised" or self._printed("compiled"):
            observation["plain"] = self._run("plain")
            observation["prints_differ"] = self._printed("plain") != self._printed("compiled")
        if observation["compiled"].get("calls"):
            comparison = self._comparison()
            if "result" in comparison:
                observation["comparison"] = comparison
        return observation

    def _fork(self, name: str, work: Callable[[], Json]) -> Json:
        return run_forked(work, self.folder / name, self.deadline, self.request.output_bytes)

    def _run(self, mode: Mode) -> Json:
        run = self._fork(mode, partial(run_script, self.request, mode, self.folder / mode))
        if NO_MORE_PROCESSES.search(run.get("error", {}).get("message", "")):
            raise LimitError("process")
        if run["ended"] == "crashed":
            stack = (self.folder / mode / "fault").read_text(errors="replace")
            lines = re.findall(rf'File "{re.escape(self.request.script)}", line (\d+)', stack)
            run["crash_line"] = int(lines[-1]) if lines else None
        return run

    def _printed(self, mode: Mode) -> bytes:
        return BOUND_TO_DIFFER.sub(b"", (self.folder / mode / "stdout").read_bytes())

    def _comparison(self) -> Json:
        first = self._fork("first-comparison", partial(self._compare, "eager", "compiled"))
        if first.get("result") not in ("different", "unclear"):
            return first
        # Only what two eager runs agree on can be held against the compiled one.
        self._run("twin")
        return self._fork("second-comparison", partial(self._compare, "eager", "compiled", "twin"))

    def _compare(self, *modes: Mode) -> Json:
        from repro_templates.harness.comparison import compare_runs
        from repro_templates.harness.snapshots import load_calls

        recordings = (load_calls(self.folder / mode / RECORDING) for mode in modes)
        return compare_runs(self.request.source, *recordings)
