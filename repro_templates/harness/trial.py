"""The runs of one trial, each in a process of its own, and their comparison."""

from __future__ import annotations

import json
import math
import os
import re
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Callable, NoReturn

from repro_templates.harness import prints
from repro_templates.harness.controls import suspect_call, undeclared_effect
from repro_templates.harness.errors import HARNESS, printable
from repro_templates.harness.events import packed_trace
from repro_templates.harness.names import MISSING_NAME, find_name
from repro_templates.harness.patching import lay_over, swap_definitions, what_is_missing
from repro_templates.harness.processes import LimitError, removing_new_files, run_forked, run_reproducer
from repro_templates.harness.project.checkout import lay_out
from repro_templates.harness.project.run import ProjectRun, observation_of
from repro_templates.harness.project.survey import survey
from repro_templates.harness.questions import joined
from repro_templates.harness.recording import MARKER, load_calls
from repro_templates.harness.request import LIMITS_IN_A_TRIAL, OWN_CODE, TEXT_LENGTH, Json, Request
from repro_templates.harness.script import Mode, ScriptRun
from repro_templates.harness.sharing import SharedWork, copy_seed
from repro_templates.harness.warming import can_fork_for_cuda, import_torch

NO_MORE_PROCESSES = re.compile(r"Resource temporarily unavailable|can't start new thread")
WITH_EAGERS_RANDOM_NUMBERS = {"eager", "aot_eager", "export", "make_fx", "aot_function", "onnx"}
JITTERED: tuple[Mode, ...] = ("jitter-1", "jitter-2")
# No override of the compiler changes these. A twin is not among them: it is there to show what varies.
SHARED_RUNS: tuple[Mode, ...] = ("eager", "plain", "float64", *JITTERED)
STACK_FRAMES = 12
MAY_READ_A_CLOCK = re.compile("time|clock|bench", re.IGNORECASE)


def answer_request() -> NoReturn:
    """Read a request from standard input, and write the observation and then the work to pass on."""
    with os.fdopen(0, "rb", closefd=False) as stdin:
        request = Request(**json.load(stdin))
    shared = SharedWork(request.kernels, request.runs)
    try:
        observation = _Trial(request, shared).observe()
    except LimitError as limit:
        observation = {"not_run": f"{limit}-limit"}
    except BlockingIOError:
        observation = {"not_run": "process-limit"}
    with os.fdopen(1, "w") as stdout:
        stdout.write(f"{json.dumps(observation)}\n{json.dumps(shared.new)}")
    os._exit(0)  # torch takes a second to tear down


def _leaves_sound_kernels(run: Json) -> bool:
    """A run that was ended may have left half a library, and AOTInductor links the weights into its own."""
    return run["ended"] != "timed-out" and "aoti" not in run.get("backends", ())


class _Trial:
    """The eager and the compiled run come first. Each further one is made only to explain a difference."""

    def __init__(self, request: Request, shared: SharedWork) -> None:
        self.request, self.shared = request, shared
        self.folder = Path(tempfile.mkdtemp())
        self.end = time.monotonic() + LIMITS_IN_A_TRIAL * request.seconds
        self.runs: dict[Mode, Json] = {}
        self.same_random_stream = True
        self.comparisons = 0
        # Slowing costs a second. A library may print a duration, but only the script computes with one.
        self.twin: Mode = "slow-twin" if MAY_READ_A_CLOCK.search(request.source) else "twin"

    def observe(self) -> Json:
        request = self.request
        if request.project:
            lay_out(request)
        if not Path(request.script).exists():  # a test's file is in its project
            Path(request.script).parent.mkdir(parents=True, exist_ok=True)
            Path(request.script).write_text(request.source, encoding="utf-8")
        lay_over(request.sources)
        copy_seed(with_our_headers=request.measure != "compile-time")
        if request.project.get("survey"):
            return {"survey": survey(request, self.folder, self.end)}
        if request.is_reproducer:
            run = self._fork("reproducer", lambda: run_reproducer(request), extra_seconds=math.inf)
            return {"reproducer": {"exit_status": run.get("exit_status"), "output": printable(run["output"])}}
        self.shared.lay_out_kernels()
        observation = self._compare_runs()
        if all(map(_leaves_sound_kernels, self.runs.values())):
            self.shared.keep_new_kernels()
        return observation

    def _compare_runs(self) -> Json:
        request = self.request
        if request.share_imports and (not request.cuda or self._may_import_before_cuda()):
            import_torch()
        swap_definitions(request.swaps)
        if request.settings or request.subsystem:
            missing = self._fork("override", lambda: {"name": what_is_missing(request)}).get("name")
            if missing:
                return {"not_run": "missing-setting", "missing_setting": missing}
        if request.project:
            return {**observation_of(self._run("compiled"), request), **self._trace()}
        return self._against_eager()

    def _trace(self) -> Json:
        if not self.request.trace:
            return {}
        return {"trace": self._fork("trace", lambda: packed_trace(self.folder)).get("trace", "")}

    def _against_eager(self) -> Json:
        request, eager = self.request, self._first_run()
        if eager["ended"] in ("timed-out", "crashed") or request.covers == OWN_CODE:
            return {"coverage": eager.pop("coverage", {}), "eager": eager}
        message = eager.get("error", {}).get("message", "")
        if MISSING_NAME.match(message):
            eager["missing_name"] = self._fork("names", lambda: {"found": find_name(message)}).get("found")
        # The script's own time, such as loading its data, doesn't count against the compiler.
        compiled = self._run("compiled", extra_seconds=eager["seconds"])
        observation: Json = {"eager": eager, "compiled": compiled}
        if request.covers:
            return {
                **observation,
                "coverage": joined(eager.pop("coverage", {}), compiled.pop("coverage", {})),
            }
        observation.update(self._trace())
        if eager["ended"] == "raised" or (request.side_effects and self._printed("eager")):
            observation["plain"] = self._run("plain")
            observation["prints_differ"] = not prints.is_the_same_text(
                self._printed("plain"), self._printed("compiled")
            )
        if compiled.get("calls"):
            observation.update(self._comparison())
            eager["uncovered_call"] = self._stale_call(observation)
        return observation if request.measure else {**observation, **self._explanations(observation)}

    def _may_import_before_cuda(self) -> bool:
        # A warm process that has torch alone has found out already that it may not have more.
        return "torch" not in sys.modules and bool(
            self._fork("cuda", lambda: {"works": can_fork_for_cuda()}).get("works")
        )

    def _first_run(self) -> Json:
        """torch.cond and its like compile unasked. Where nothing else compiles, they are what is on trial."""
        eager = self._run("eager")
        if eager.get("operators") and not eager["backends"]:
            (self.folder / "eager").rename(self.folder / "first")
            self.request = replace(self.request, operators_on_trial=True)
            del self.runs["eager"]
            eager = self._run("eager")
        if self.request.cuda or MAY_READ_A_CLOCK.search(self.request.source):  # a GPU's threads race
            eager["is_deterministic"] = False
        return eager

    def _comparison(self) -> Json:
        eager, compiled = self.runs["eager"], self.runs["compiled"]
        judged: Mode = "compiled"
        if eager["draws_in_calls"] and not set(compiled["backends"]) <= WITH_EAGERS_RANDOM_NUMBERS:
            self.same_random_stream = False
            # Not in the first place: the setting also takes Inductor's own random operators off trial.
            again = {} if compiled["call_errors"] else self._run("fallback-random", eager["seconds"])
            judged = "fallback-random" if again.get("calls") and not again["call_errors"] else "compiled"
        found = self._compare(judged)
        if found.get("inexact"):
            self._run("float64")
            found = self._compare(judged)
        if "comparison" in found and (
            found["comparison"]["result"] in ("different", "unclear") or found["side_effects"]
        ):
            self._run(self.twin)
            for mode in JITTERED if found["inexact"] else ():
                self._run(mode)
            found = self._compare(judged)
        if "comparison" not in found:
            return {}
        found["comparison"]["fallback_random"] = judged == "fallback-random"
        if "float64" in self.runs:
            wide = self.runs["float64"]
            stopped = None if wide["ended"] == eager["ended"] else f"the run {wide['ended']}"
            found["comparison"]["no_float64"] = wide.get("no_float64") or stopped
        return {"comparison": found["comparison"], "side_effects": found["side_effects"]}

    def _stale_call(self, observation: Json) -> int | None:
        """Return the failing call of unguarded code, unless it fails with a new trace too."""
        call = suspect_call(self.runs["compiled"], observation.get("comparison", {}))
        if call not in self.runs["eager"]["unguarded_calls"]:
            return None
        retraced = self._control("retraced", call)
        raised = [
            [error["chain"][-1] for error in run.get("call_errors", ()) if error["call"] == call]
            for run in (self.runs["compiled"], retraced)
        ]
        if raised[0]:
            return None if raised[0] == raised[1] else call
        return None if suspect_call({}, self._compare("retraced").get("comparison", {})) == call else call

    def _control(self, mode: Mode, call: int | None) -> Json:
        self.request = replace(self.request, control_call=call)
        run = self._run(mode, self.runs["compiled"]["seconds"])
        self.request = replace(self.request, control_call=None)
        return run

    def _fails_in_control(self, mode: Mode, call: int) -> bool:
        return bool(self._control(mode, call).get("fails_in_control"))

    def _explanations(self, observation: Json) -> Json:
        """Why the script's own check fails, why its prints differ, and whether its custom ops are sound."""
        eager, compiled = self.runs["eager"], self.runs["compiled"]
        result = observation.get("comparison", {}).get("result")
        found: Json = {}
        if result not in ("different", "unclear") and not compiled.get("call_errors"):
            if self._fails_a_check():
                found["check"] = self._why_the_check_fails()
            if observation.get("prints_differ") and self.request.side_effects:
                found.update(self._why_prints_differ(observation.get("side_effects", [])))
        for error in compiled.get("call_errors", [])[:1]:
            if "ConstraintViolationError" in (*error["chain"], *error.get("causes", ())):
                found["has_a_fixed_dimension"] = self._fails_in_control("resized", error["call"])
            elif error["user_function"] == "backward":
                found["backward_fails"] = self._fails_in_control("differentiated", error["call"])
        has_failed = compiled["ended"] != "finished" or compiled["call_errors"]
        differs = result in ("different", "unclear") or any(
            map(observation.get, ("side_effects", "prints_differ"))
        )
        if eager["custom_ops"] and (has_failed or differs):
            checked = self._run("contracts")
            found["broken_contract"] = checked.get("contract")
            if result in ("identical", "rounding") and not found["broken_contract"]:
                effects = observation["side_effects"]
                found["broken_contract"] = undeclared_effect(checked.get("changed_by_ops", {}), effects)
        return found

    def _fails_a_check(self) -> bool:
        error = self.runs["compiled"].get("error")
        is_its_own = error and error["stage"] == "script" and self.runs["compiled"]["calls"]
        return bool(is_its_own and not self._stops_alike("eager"))

    def _why_the_check_fails(self) -> str:
        if "compiling" in self.runs["eager"]["asked"]:
            return "unknown"
        if self._stops_alike("slow-twin"):
            return "unsteady"
        if self._stops_alike("replay"):
            return "rounding" if self.same_random_stream else "random"
        is_proved = self.same_random_stream and self.runs["replay"].get("is_whole")
        return (
            "compiler"
            if is_proved and self._gets_further("replay") and self._gets_further("slow-twin")
            else "unknown"
        )

    def _stops_alike(self, mode: Mode) -> bool:
        errors = [self._run(run).get("error") or {} for run in (mode, "compiled")]
        places = [(error.get("script_line"), error.get("user_line"), error.get("chain")) for error in errors]
        return places[0] == places[1]

    def _gets_further(self, mode: Mode) -> bool:
        run, line = self._run(mode), self.runs["compiled"]["error"]["script_line"]
        return bool(
            run["ended"] == "finished" or (run.get("error", {}).get("script_line") or 0) > (line or 0)
        )

    def _why_prints_differ(self, side_effects: list[Json]) -> Json:
        eager, compiled = self.runs["eager"], self.runs["compiled"]
        others: list[Mode] = (
            ["eager", "slow-twin", "replay"] if compiled.get("calls") else ["eager", "slow-twin"]
        )
        if any(self._run(mode)["ended"] != "finished" for mode in ("plain", "compiled", *others)):
            return {}
        plain, printed = self._printed("plain"), self._printed("compiled")
        if "replay" in others and prints.is_the_same_text(self._printed("replay"), printed):
            is_the_wrappers = prints.is_the_same_text(self._printed("eager"), printed)
            if not is_the_wrappers:
                return {"prints_show_rounding": True}
        # What a backend of the script's, or the compiler's counters, have to say is no result.
        on_purpose = {"compiling", "counters"} & set(eager["asked"]) or "custom" in compiled["backends"]
        unrecorded = eager["unrecorded"] or self.runs["plain"]["unrecorded"]  # ranks print in any order
        if on_purpose or unrecorded or not self.runs.get("replay", {"is_whole": True})["is_whole"]:
            return {}
        lines = prints.unexplained_lines(plain, printed, [self._printed(mode) for mode in others])
        return {"side_effects": [*side_effects, *lines]}

    def _fork(self, name: str, work: Callable[[], Json], extra_seconds: float = 0) -> Json:
        seconds = min(self.request.seconds + extra_seconds, self.end - time.monotonic())
        return run_forked(work, self.folder / name, seconds, self.request.output_bytes)

    def _run(self, mode: Mode, extra_seconds: float = 0) -> Json:
        """Return the run of this mode. It is made once, in this trial or in an earlier one of the job."""
        if mode not in self.runs:
            name = f"{mode} with operators on trial" if self.request.operators_on_trial else mode
            run = self.shared.earlier_run(name, self.folder / mode)
            if run is None:
                run = self._new_run(mode, extra_seconds)
                if mode in SHARED_RUNS and run["ended"] in ("finished", "raised"):
                    self.shared.keep_run(name, self.folder / mode, run)
            self.runs[mode] = run
        return self.runs[mode]

    def _new_run(self, mode: Mode, extra_seconds: float) -> Json:
        folder, same = self.folder / mode, self.same_random_stream
        kind = ProjectRun if self.request.project else ScriptRun
        with removing_new_files(Path(self.request.script)):
            run = self._fork(
                mode,
                lambda: kind(self.request, mode, folder, same_random_stream=same).run(),
                extra_seconds,
            )
        if NO_MORE_PROCESSES.search(run.get("error", {}).get("message", "")):
            raise LimitError("process")
        run["unrecorded"] = (folder / MARKER).exists()
        stack = (folder / "fault").read_text(errors="replace")
        if run["ended"] == "crashed":
            lines = re.findall(rf'File "{re.escape(self.request.script)}", line (\d+)', stack)
            run["crash_line"] = int(lines[-1]) if lines else None
        elif run["ended"] == "timed-out":
            run.update(limit=self.request.seconds, stack=self._shortened(stack))
        return run

    def _shortened(self, stack: str) -> str:
        """Its innermost frames and the script's, outermost first as in a traceback."""
        frames = [line for line in stack.splitlines() if line.startswith("  File") and HARNESS not in line]
        own = [line for line in frames[STACK_FRAMES:] if self.request.script in line]
        shown = frames[:STACK_FRAMES] + ["  ..."] * (len(frames) > STACK_FRAMES) + own
        return printable("\n".join(line for line in shown[::-1] if "<frozen" not in line))[-TEXT_LENGTH:]

    def _printed(self, mode: Mode) -> list[str]:
        return prints.printed_lines(self.folder / mode)

    def _compare(self, judged: Mode) -> Json:
        """In a fork, as it loads torch."""

        def compare() -> Json:
            from repro_templates.harness.comparison import Runs, compare_runs

            calls = [
                load_calls(self.folder / mode) for mode in ("eager", judged, self.twin, "float64", *JITTERED)
            ]
            same_stream = self.same_random_stream or judged == "fallback-random"
            return compare_runs(
                Runs(
                    calls[0], calls[1], calls[2], calls[3], calls[4:], self.request.side_effects, same_stream
                )
            )

        self.comparisons += 1
        return self._fork(f"comparison-{self.comparisons}", compare)
