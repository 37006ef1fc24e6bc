"""Runs many tests in one plain pytest process. After a crash or a hang, a new process runs the rest."""

from __future__ import annotations

import faulthandler
import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable

from repro_templates.harness import recording
from repro_templates.harness.errors import headline, unwrap
from repro_templates.harness.importing import when_imported
from repro_templates.harness.processes import run_forked
from repro_templates.harness.project.checkout import enter
from repro_templates.harness.request import Json, Request

if TYPE_CHECKING:
    from repro_templates.harness.project.plugin import Result

# The runner accepts a report of up to 4 MB.
MOST_BYTES = 3 << 20
ID_LENGTH = 2000
# pytest's exit statuses for a wrong option or an unknown id, and for an error in a plugin.
USAGE_ERROR, INTERNAL_ERROR = 4, 3


def survey(request: Request, folder: Path, end: float) -> Json:
    """Run the tests until the monotonic time `end`, each with one run's time limit. Return their results."""
    results: dict[str, Json] = {}
    done = set(request.project["survey"]["done"])
    for attempt in range(sys.maxsize):
        place = folder / f"survey-{attempt}"
        work = _Survey(request, place, done).run
        run = run_forked(work, place, end - time.monotonic(), request.output_bytes)
        events = _events_in(place)
        results.update({event["id"]: event for event in events if "outcome" in event})
        if run.get("ended") == "timed-out":
            return _report(results, is_complete=False)
        if run.get("status") in (USAGE_ERROR, INTERNAL_ERROR) and not results:
            results["."] = {"id": ".", "outcome": "failed", "type": "UsageError", "message": error_line(run)}
        if "status" in run and not run["is_cut_short"]:
            break
        last: Json = events[-1] if events else {"id": ".", "started": time.monotonic()}
        if "started" in last:
            results[last["id"]] = _died(last, run, place, request.seconds)
        if results.keys() <= done or "." in results or not request.project["pytest"]:
            break
        done |= results.keys()
    return _report(results, is_complete=True)


def _events_in(folder: Path) -> list[Json]:
    path = folder / "events"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []  # the last may be half written
    return [json.loads(line) for line in lines]


def _died(started: Json, run: Json, folder: Path, limit: float) -> Json:
    seconds = time.monotonic() - started["started"]
    return {
        "id": started["id"],
        "outcome": "timed-out" if seconds >= limit else "failed",
        "compiles": (folder / recording.MARKER).exists(),
        "type": None if seconds >= limit else run.get("signal") or "exit",
        "message": "" if run.get("signal") else error_line(run),
        "seconds": round(seconds, 2),
    }


def error_line(run: Json) -> str:
    """Return the last line of a run's output that mentions an error, or else its last line."""
    lines = [line for line in run["output"].splitlines() if line.strip()]
    return headline(next((line for line in lines[::-1] if "error:" in line.lower()), "".join(lines[-1:])))


def _report(results: dict[str, Json], *, is_complete: bool) -> Json:
    fitting: list[Json] = []
    size = 0
    for result in results.values():
        size += len(json.dumps(result))
        if size > MOST_BYTES:
            return {"results": fitting, "is_complete": False}
        fitting.append({**result, "id": result["id"][:ID_LENGTH]})
    return {"results": fitting, "is_complete": is_complete}


class _Survey:
    """One pytest process. It sets no seed and leaves torch.compile alone, so a test notices nothing."""

    def __init__(self, request: Request, folder: Path, done: set[str]) -> None:
        self.request, self.folder, self.done = request, folder, done
        only = request.project["survey"]["only"]
        self.only = None if only is None else set(only)
        self.marker = folder / recording.MARKER
        self.ran_a_graph = False
        self.started = time.monotonic()

    def run(self) -> Json:
        project = self.request.project
        enter(project)
        recording.watch_run(self.folder, is_recorded=lambda: False)
        when_imported("torch._dynamo.output_graph", self._watch_graphs)
        self.nowhere = os.open(os.devnull, os.O_WRONLY)
        if not project["pytest"]:
            return self._run_command(project["command"] or [sys.executable, *project["script"]])
        from repro_templates.harness.project.plugin import Watcher

        # A file whose import killed the last process would kill this one too.
        ignored = [f"--ignore={name}" for name in self.done if name.endswith(".py") and "::" not in name]
        self._start(".")
        status = Watcher(self._finish, self._start, self._is_wanted).run(
            [*project["pytest"], *project["options"], *ignored]
        )
        return {"status": status, "is_cut_short": status == 2}

    def _run_command(self, command: list[str]) -> Json:
        self._start(".")
        status = subprocess.call(command)
        outcome = "failed" if status else "passed"
        self._write(id=".", outcome=outcome, message=f"exit status {status}", **self._measured())
        return {"status": 0, "is_cut_short": False}

    def _is_wanted(self, test: str) -> bool:
        file = Path(test.partition("::")[0])
        is_chosen = self.only is None or bool({test, str(file), *map(str, file.parents)} & self.only)
        return is_chosen and test not in self.done

    def _start(self, test: str) -> None:
        self.marker.unlink(missing_ok=True)
        self.ran_a_graph, self.started = False, time.monotonic()
        self._write(id=test, started=self.started)
        faulthandler.dump_traceback_later(self.request.seconds, exit=True, file=self.nowhere)

    def _finish(self, result: Result) -> None:
        error = unwrap(result.error)[-1] if result.error else None
        self._write(
            id=result.id,
            outcome=result.outcome,
            type=headline(type(error).__name__) if error else None,
            message=headline(str(error) if error else result.reason),
            **self._measured(),
        )

    def _measured(self) -> Json:
        seconds = round(time.monotonic() - self.started, 3)
        return {"compiles": self.ran_a_graph or self.marker.exists(), "seconds": seconds}

    def _write(self, **event: object) -> None:
        with (self.folder / "events").open("a") as events:
            events.write(json.dumps(event) + "\n")

    def _watch_graphs(self, output_graph: Any) -> None:
        """Note whenever a compiled graph runs, as a test may reuse an earlier test's graph and not trace."""
        original = output_graph.OutputGraph.call_user_compiler

        @functools.wraps(original)
        def call_user_compiler(*args: Any, **kwargs: Any) -> Callable[..., Any]:
            compiled = original(*args, **kwargs)

            def run(*inputs: Any) -> Any:
                self.ran_a_graph = True
                return compiled(*inputs)

            return functools.update_wrapper(run, compiled)

        output_graph.OutputGraph.call_user_compiler = call_user_compiler
