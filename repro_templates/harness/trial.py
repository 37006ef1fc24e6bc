"""Runs one trial: the script in eager and compiled, then whatever other runs explain a difference."""

from __future__ import annotations

import json
import math
import os
import re
import sys
import tempfile
import time
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Callable, NoReturn

from repro_templates.harness import prints
from repro_templates.harness.controls import first_failing_call, undeclared_effect
from repro_templates.harness.errors import HARNESS, printable
from repro_templates.harness.events import zip_torch_log
from repro_templates.harness.instrumentation import merge_coverage
from repro_templates.harness.names import MISSING_NAME, find_name
from repro_templates.harness.patching import missing_setting, overlay_sources, swap_definitions
from repro_templates.harness.paths import first_line_apart
from repro_templates.harness.processes import LimitError, removing_new_files, run_forked, run_reproducer
from repro_templates.harness.project.checkout import copy_checkout
from repro_templates.harness.project.run import ProjectRun, observation_of
from repro_templates.harness.project.survey import survey
from repro_templates.harness.recording import MARKER, load_calls
from repro_templates.harness.request import LIMITS_IN_A_TRIAL, OWN_CODE, TEXT_LENGTH, Json, Request
from repro_templates.harness.script import Mode, ScriptRun
from repro_templates.harness.sharing import SharedWork, copy_seed
from repro_templates.harness.warming import can_fork_for_cuda, import_torch

NO_MORE_PROCESSES = re.compile(r"Resource temporarily unavailable|can't start new thread")
# These backends draw the same random numbers as eager. Inductor has a generator of its own.
BACKENDS_WITH_EAGER_RNG = {"eager", "aot_eager", "export", "make_fx", "aot_function", "onnx"}
JITTERED: tuple[Mode, ...] = ("jitter-1", "jitter-2")
# Trials share these runs, as no override changes them. A twin isn't shared: its job is to show what varies.
SHARED_RUNS: tuple[Mode, ...] = ("eager", "plain", "float64", *JITTERED)
STACK_FRAMES = 12
# These settings tell Dynamo to put off or drop a print.
MOVES_PRINTS = re.compile(r"^[^#\n]*\b(?:reorderable|ignore)_logg", re.MULTILINE)
MAY_READ_A_CLOCK = re.compile("time|clock|bench", re.IGNORECASE)


class HarnessError(Exception):
    """The harness failed around the script, so the trial says nothing about the script."""


def answer_request() -> NoReturn:
    """Run the trial requested on stdin. Print two lines of JSON: the observation, and the work to share."""
    with os.fdopen(0, "rb", closefd=False) as stdin:
        request = Request(**json.load(stdin))
    shared = SharedWork(request.kernels, request.runs)
    try:
        observation = _Trial(request, shared).observe()
    except LimitError as limit:
        observation = {"not_run": f"{limit}-limit"}
    except BlockingIOError:
        observation = {"not_run": "process-limit"}
    except HarnessError as error:
        observation = {"not_run": "no-report", "problem": printable(str(error))[-TEXT_LENGTH:]}
    with os.fdopen(1, "w") as stdout:
        stdout.write(f"{json.dumps(observation)}\n{json.dumps(shared.new)}")
    os._exit(0)  # torch takes a second to tear down


def _kernels_can_be_shared(run: Json) -> bool:
    # A killed run may leave a half-written library, and AOTInductor links the weights into its kernels.
    return run["ended"] != "timed-out" and "aoti" not in run.get("backends", ())


class _Trial:
    """One trial. It makes each run of the script in a forked process, and only when it needs the result."""

    def __init__(self, request: Request, shared: SharedWork) -> None:
        self.request, self.shared = request, shared
        self.folder = Path(tempfile.mkdtemp())
        self.end = time.monotonic() + LIMITS_IN_A_TRIAL * request.seconds
        self.runs: dict[Mode, Json] = {}
        self.same_random_stream = True
        self.comparisons = 0
        # The slow twin costs a second, so use it only if the script itself may read a clock.
        self.twin: Mode = "slow-twin" if MAY_READ_A_CLOCK.search(request.source) else "twin"

    def observe(self) -> Json:
        request = self.request
        if request.project:
            copy_checkout(request)
        if not Path(request.script).exists():  # a project's test is already in the checkout
            Path(request.script).parent.mkdir(parents=True, exist_ok=True)
            Path(request.script).write_text(request.source, encoding="utf-8")
        overlay_sources(request.sources)
        copy_seed(with_our_headers=request.measure != "compile-time")
        if request.project.get("survey"):
            return {"survey": survey(request, self.folder, self.end)}
        if request.is_reproducer:
            run = self._fork("reproducer", lambda: run_reproducer(request), extra_seconds=math.inf)
            return {"reproducer": {"exit_status": run.get("exit_status"), "output": printable(run["output"])}}
        self.shared.restore_kernels()
        observation = self._compare_runs()
        if all(map(_kernels_can_be_shared, self.runs.values())):
            self.shared.keep_new_kernels()
        return observation

    def _compare_runs(self) -> Json:
        request = self.request
        if request.share_imports and (not request.cuda or self._may_import_before_cuda()):
            import_torch()
        swap_definitions(request.swaps)
        if request.settings or request.subsystem:
            missing = self._fork("override", lambda: {"name": missing_setting(request)}).get("name")
            if missing:
                return {"not_run": "missing-setting", "missing_setting": missing}
        if request.project:
            return {**observation_of(self._run("compiled"), request), **self._torch_log()}
        if request.compares_paths:
            return {"line_apart": first_line_apart(self._run_eager(), self._run("compiled"))}
        return self._compare_with_eager()

    def _torch_log(self) -> Json:
        if not self.request.trace:
            return {}
        return {"trace": self._fork("torch-log", lambda: zip_torch_log(self.folder)).get("trace", "")}

    def _compare_with_eager(self) -> Json:
        request, eager = self.request, self._run_eager()
        if eager["ended"] in ("timed-out", "crashed") or request.covers == OWN_CODE:
            return {"coverage": eager.pop("coverage", {}), "eager": eager}
        message = eager.get("error", {}).get("message", "")
        if MISSING_NAME.match(message):
            eager["missing_name"] = self._fork("names", lambda: {"found": find_name(message)}).get("found")
        # The script's own time, such as loading its data, doesn't count against the compiler.
        compiled = self._run("compiled", extra_seconds=eager["seconds"])
        observation: Json = {"eager": eager, "compiled": compiled}
        if request.covers:
            coverage = eager.pop("coverage", {})
            merge_coverage(coverage, compiled.pop("coverage", {}))
            return {**observation, "coverage": coverage}
        observation.update(self._torch_log())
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
        # If a warm process imported only torch, it has already found that importing Dynamo starts CUDA.
        return "torch" not in sys.modules and bool(
            self._fork("cuda", lambda: {"works": can_fork_for_cuda()}).get("works")
        )

    def _run_eager(self) -> Json:
        """Make the eager run. If only operators such as torch.cond compile, redo it and record those."""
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
        """Compare the calls' values and side effects, adding float64, twin and jitter runs where needed."""
        eager, compiled = self.runs["eager"], self.runs["compiled"]
        judged: Mode = "compiled"
        if eager["draws_in_calls"] and not set(compiled["backends"]) <= BACKENDS_WITH_EAGER_RNG:
            self.same_random_stream = False
            # Set `fallback_random` only in a second run, as it would hide bugs in Inductor's RNG lowerings.
            if not compiled["call_errors"]:
                again = self._run("fallback-random", eager["seconds"])
                if again.get("calls") and not again["call_errors"]:
                    judged = "fallback-random"
        found = self._compare(judged)
        if found.get("inexact"):
            self._run("float64")
            found = self._compare(judged)
        if "comparison" in found and (
            found["comparison"]["result"] in ("different", "unclear") or found["side_effects"]
        ):
            self._run(self.twin)
            if found["inexact"]:
                for mode in JITTERED:
                    self._run(mode)
            found = self._compare(judged)
        if "comparison" not in found:
            return {}
        found["comparison"]["fallback_random"] = judged == "fallback-random"
        if "float64" in self.runs:
            float64 = self.runs["float64"]
            stopped = None if float64["ended"] == eager["ended"] else f"the run {float64['ended']}"
            found["comparison"]["no_float64"] = float64.get("no_float64") or stopped
        return {"comparison": found["comparison"], "side_effects": found["side_effects"]}

    def _stale_call(self, observation: Json) -> int | None:
        """Return the first failing call's number if it runs code without guards, and a new trace cures it."""
        call = first_failing_call(self.runs["compiled"], observation.get("comparison", {}))
        if call not in self.runs["eager"]["unguarded_calls"]:
            return None
        retraced = self._run_control("retraced", call)
        raised, raised_again = (
            [error["chain"][-1] for error in run.get("call_errors", ()) if error["call"] == call]
            for run in (self.runs["compiled"], retraced)
        )
        if raised:
            fails_again = raised == raised_again
        else:
            fails_again = first_failing_call({}, self._compare("retraced").get("comparison", {})) == call
        return None if fails_again else call

    def _run_control(self, mode: Mode, call: int | None) -> Json:
        self.request = replace(self.request, control_call=call)
        run = self._run(mode, self.runs["compiled"]["seconds"])
        self.request = replace(self.request, control_call=None)
        return run

    def _fails_in_control(self, mode: Mode, call: int) -> bool:
        return bool(self._run_control(mode, call).get("fails_in_control"))

    def _explanations(self, observation: Json) -> Json:
        """Make further runs to explain a failed check or other prints, and to find faults of the script."""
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
        """Return whether the compiled run raises in the script's own code, at a place where eager doesn't."""
        error = self.runs["compiled"].get("error")
        is_in_script = error and error["stage"] == "script" and self.runs["compiled"]["calls"]
        return bool(is_in_script and not self._fails_like_compiled("eager"))

    def _why_the_check_fails(self) -> str:
        if "tracing" in self.runs["eager"]["asked"]:
            return "unknown"
        if self._fails_like_compiled("slow-twin"):
            return "unsteady"
        if self._fails_like_compiled("replay"):
            return "rounding" if self.same_random_stream else "random"
        is_proved = self.same_random_stream and self.runs["replay"].get("is_whole")
        if is_proved and self._gets_further("replay") and self._gets_further("slow-twin"):
            return "compiler"
        return "unknown"

    def _fails_like_compiled(self, mode: Mode) -> bool:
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
        others: list[Mode] = ["eager", "slow-twin"]
        if compiled.get("calls"):
            others.append("replay")
        if any(self._run(mode)["ended"] != "finished" for mode in ("plain", "compiled", *others)):
            return {}
        plain, printed = self._printed("plain"), self._printed("compiled")
        if "replay" in others and prints.is_the_same_text(self._printed("replay"), printed):
            is_caused_by_wrapper = prints.is_the_same_text(self._printed("eager"), printed)
            if not is_caused_by_wrapper:
                return {"prints_show_rounding": True}
        # Prints differ on purpose if the script reads the compiler's state, moves them, or has a backend.
        asks = {"tracing", "counters"} & set(eager["asked"]) or MOVES_PRINTS.search(self.request.source)
        on_purpose = asks or "custom" in compiled["backends"]
        unrecorded = eager["unrecorded"] or self.runs["plain"]["unrecorded"]  # ranks print in any order
        if on_purpose or unrecorded or not self.runs.get("replay", {"is_whole": True})["is_whole"]:
            return {}
        lines = prints.unexplained_lines(plain, printed, [self._printed(mode) for mode in others])
        return {"side_effects": [*side_effects, *lines]}

    def _fork(self, name: str, work: Callable[[], Json], extra_seconds: float = 0) -> Json:
        seconds = min(self.request.seconds + extra_seconds, self.end - time.monotonic())
        return run_forked(work, self.folder / name, seconds, self.request.output_bytes)

    def _run(self, mode: Mode, extra_seconds: float = 0) -> Json:
        """Return the result of the run in this mode, reusing one from this trial or an earlier trial."""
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
        folder = self.folder / mode
        run_class = ProjectRun if self.request.project else ScriptRun

        def work() -> Json:
            try:
                return run_class(self.request, mode, folder, same_random_stream=self.same_random_stream).run()
            except Exception:  # `run` reports the script's errors, so this one is ours
                return {"ended": "crashed", "harness_error": traceback.format_exc()}

        with removing_new_files(Path(self.request.script)):
            run = self._fork(mode, work, extra_seconds)
        # The other runs only refine a verdict, and their callers cope with a crash.
        if (error := run.pop("harness_error", None)) and mode in ("eager", "compiled"):
            raise HarnessError(error)
        if NO_MORE_PROCESSES.search(run.get("error", {}).get("message", "")):
            raise LimitError("process")
        run["unrecorded"] = (folder / MARKER).exists()
        stack = (folder / "fault").read_text(errors="replace")
        if run["ended"] == "crashed":
            lines = re.findall(rf'File "{re.escape(self.request.script)}", line (\d+)', stack)
            run["crash_line"] = int(lines[-1]) if lines else None
        elif run["ended"] == "timed-out":
            run.update(limit=self.request.seconds, stack=self._shorten_stack(stack))
        return run

    def _shorten_stack(self, stack: str) -> str:
        """Cut faulthandler's stack down to the innermost frames and the script's, in a traceback's order."""
        frames = [line for line in stack.splitlines() if line.startswith("  File") and HARNESS not in line]
        own = [line for line in frames[STACK_FRAMES:] if self.request.script in line]
        shown = frames[:STACK_FRAMES]
        if len(frames) > STACK_FRAMES:
            shown += ["  ...", *own]
        return printable("\n".join(line for line in shown[::-1] if "<frozen" not in line))[-TEXT_LENGTH:]

    def _printed(self, mode: Mode) -> list[str]:
        return prints.printed_lines(self.folder / mode)

    def _compare(self, judged: Mode) -> Json:
        """Compare the run `judged` with eager. This happens in a fork, because comparing imports torch."""

        def compare() -> Json:
            from repro_templates.harness.comparison import Runs, compare_runs

            eager, compiled, twin, float64, *jittered = (
                load_calls(self.folder / mode) for mode in ("eager", judged, self.twin, "float64", *JITTERED)
            )
            same_stream = self.same_random_stream or judged == "fallback-random"
            runs = Runs(eager, compiled, twin, float64, jittered, self.request.side_effects, same_stream)
            return compare_runs(runs)

        self.comparisons += 1
        return self._fork(f"comparison-{self.comparisons}", compare)
