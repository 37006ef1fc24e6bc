"""Runs the script once in this process, seeded, in one of the modes that a trial compares."""

from __future__ import annotations

import ast
import ctypes
import os
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

from repro_templates.harness import controls, instrumentation, recording
from repro_templates.harness.controls import UNGUARDED_DECORATORS
from repro_templates.harness.cuda import fill_new_tensors
from repro_templates.harness.errors import headline, printable
from repro_templates.harness.exporting import Exporters
from repro_templates.harness.importing import when_imported
from repro_templates.harness.instrumentation import Coverage
from repro_templates.harness.interception import Interceptor
from repro_templates.harness.meter import Meter
from repro_templates.harness.patching import keep_out_of_graph
from repro_templates.harness.paths import Paths
from repro_templates.harness.randomness import RandomnessWatcher, seed_generators
from repro_templates.harness.ranks import Ranks
from repro_templates.harness.recorder import Recorder
from repro_templates.harness.recording import before_calls, checksum_of, load_calls, save_calls
from repro_templates.harness.request import NAME_LENGTH, TEXT_LENGTH, Json, Request, wheel_folders

if TYPE_CHECKING:
    from repro_templates.harness.snapshots import Snapshotter

Mode = Literal[
    "plain",  # torch.compile returns its argument unchanged
    "eager",  # calls are recorded but not compiled
    "compiled",
    "fallback-random",  # compiled, with eager's random numbers
    "twin",  # eager again, with other garbage in new memory, another order of sets, and `is_compiling()` true
    "slow-twin",  # a twin whose calls are delayed, as compiling delays them
    "float64",  # eager, with each operator repeated in float64
    "jitter-1",  # float64, with random errors as large as rounding could cause
    "jitter-2",
    "replay",  # eager, but each call's results are overwritten with those of the compiled run
    "contracts",  # eager, checking the script's custom ops against their schemas
    "retraced",  # eager up to one call, for which the program is traced again
    "resized",  # eager up to one call, which gets other sizes in its dynamic dimensions
    "differentiated",  # eager up to one call, which gets a backward pass
]
COMPILING = ("compiled", "fallback-random")
TWINS = ("twin", "slow-twin")
WITH_RANKS = ("plain", "eager", *TWINS, *COMPILING)
JITTER_SEEDS: dict[Mode, int | None] = {"float64": None, "jitter-1": 1, "jitter-2": 2}
M_PERTURB = -6  # an option of glibc's mallopt


class UnittestWatcher:
    """A record of the failures and skips that unittest only prints before it raises a bare SystemExit."""

    def __init__(self, script: str, asked: set[str]) -> None:
        self.script, self.asked = script, asked
        self.failures: dict[int, BaseException] = {}  # by the line of the test

    def watch(self, unittest: Any) -> None:
        before_calls(unittest.TestResult, "addSkip", lambda *_: self.asked.add("skip"))
        for name in ("addError", "addFailure", "addSubTest"):
            before_calls(unittest.TestResult, name, self._keep_failure)

    def cause_of(self, error: BaseException) -> BaseException:
        """Return the test failure behind unittest's SystemExit, or else the error itself."""
        if self.failures and isinstance(error, SystemExit):
            # Take the topmost test, not the first to run: runs are compared by the lines that they got past.
            return self.failures[min(self.failures)]
        return error

    def _keep_failure(self, *arguments: Any) -> None:
        _, error, frames = arguments[-1] or (None, None, None)  # a subtest may have passed
        lines = [n for frame, n in traceback.walk_tb(frames) if frame.f_code.co_filename == self.script]
        if error is not None and lines:
            self.failures.setdefault(lines[0], error)


class ScriptRun:
    def __init__(self, request: Request, mode: Mode, folder: Path, *, same_random_stream: bool) -> None:
        self.request, self.mode, self.folder = request, mode, folder
        self.same_random_stream = same_random_stream
        self.asked: set[str] = set()  # what the script asked about, such as "gpu" or "compiling"
        self.tests = UnittestWatcher(request.script, self.asked)
        self.meter = Meter(request.measure) if request.measure and mode in ("eager", "compiled") else None
        self.recorder = Recorder(
            request.script,
            self._snapshotter,
            self.asked,
            compiling=mode in COMPILING,
            slowly=mode == "slow-twin",
            meter=self.meter,
        )
        self.interceptor = Interceptor(
            request, None if mode == "plain" else self.recorder, fallback_random=mode == "fallback-random"
        )
        self.interceptor.mode = mode
        # Dynamo traces a library's functions without running them, so only eager covers their lines.
        is_covered = mode == "compiled" or (mode == "eager" and request.covers != "torch")
        self.coverage = Coverage(request.covers, request.script) if request.covers and is_covered else None
        self.paths = Paths(only_in_the_compiler=mode in COMPILING) if request.compares_paths else None
        self.ranks = Ranks(
            self.interceptor, self.recorder, folder, self.coverage, supported=mode in WITH_RANKS
        )
        self.custom_ops: set[str] = set()
        self.samples: list[Any] = []
        self.changed_by_ops: dict[str, str] = {}
        self.dispatch_mode: Any = None
        self.used_gpu = False
        self.randomness = RandomnessWatcher() if mode == "eager" else None

    def run(self) -> Json:
        """Run the script, and return how it ended and what it compiled."""
        self._prepare()
        stand_ins: list[str] = []
        blamed = None
        if self.request.models:
            from repro_templates.models import stand_in

            blamed = stand_in(self.request.models, stand_ins)
        ending: Json = {"ended": "finished"}
        if self.coverage:
            self.coverage.start()
        try:
            if self.request.ranks:
                self.ranks.launch(self.request.ranks, self._run_as_main)
            else:
                self._run_as_main()
        except BaseException as error:
            if not (isinstance(error, SystemExit) and not error.code):
                cause = self.tests.cause_of(error)
                if blamed and self.mode not in COMPILING:
                    cause = blamed(cause)
                described = self.recorder.describe(cause)
                ending = {"ended": "raised", "error": described, "refused": error is self.interceptor.refusal}
        rank_error = self.ranks.join()
        if rank_error and "error" in ending:
            ending["error"] = rank_error
        if self.coverage:
            ending["coverage"] = self.coverage.stop()
        if self.paths:
            ending.update(self.paths.stop())
        ending["stand_ins"] = [headline(note) for note in dict.fromkeys(stand_ins)][:20]
        return {**ending, **self.recorder.summary(), **self.interceptor.summary(), **self._finish()}

    def _prepare(self) -> None:
        recorder = self.recorder
        # Add the wheels only now, so no warm process loads them, and last, so they hide no installed package.
        sys.path += wheel_folders()
        when_imported("torch", self.interceptor.intercept_compile)
        when_imported("torch._dynamo", self.interceptor.intercept_optimize)
        seed_generators(self.request.seed)
        if self.randomness:
            self.randomness.install()
        # A backward pass is compiled when it first runs, outside any call.
        recording.watch_run(
            self.folder, lambda: recorder.process == os.getpid() and (recorder.in_call or recorder.compiling)
        )
        if self.mode != "plain":
            Exporters(self.interceptor, recorder).install()
        self.ranks.install()
        if self.mode in ("eager", "retraced"):
            when_imported("torch._dynamo", self._watch_unguarded_functions)
        when_imported("unittest", self.tests.watch)
        if self.mode not in COMPILING:
            when_imported("torch", self._watch_uncompiled)
            sys.meta_path.append(instrumentation.MissingPackageWatcher(self.request.script, self.asked))
        if self.mode in TWINS:
            # Fill new memory with a pattern, so that a result read from torch.empty differs between runs.
            ctypes.CDLL(None).mallopt(M_PERTURB, 0xB5)
            if self.request.cuda:
                when_imported("torch", fill_new_tensors)

    def _watch_unguarded_functions(self, dynamo: Any) -> None:
        """Note the script's promises to Dynamo, and drop them, so that a new trace shows what they cause."""

        def without_the_promise(function: Any) -> Any:
            self.recorder.has_unguarded_functions = True
            return function

        for name in UNGUARDED_DECORATORS:
            if name in self.request.source and hasattr(dynamo, name):
                setattr(dynamo, name, without_the_promise)

    def _watch_uncompiled(self, torch: Any) -> None:
        recorder = self.recorder
        controls.watch_definitions(torch.library, self.request.script, self.custom_ops)
        for device in filter(None, [torch.cuda, getattr(torch, "xpu", None)]):
            recording.before_calls(device, "_lazy_init", lambda *_: setattr(self, "used_gpu", True))
        if self.mode == "contracts":
            self.dispatch_mode = controls.collect_samples(
                self.custom_ops, lambda: recorder.in_call, self.samples, self.changed_by_ops
            )
        elif self.mode in JITTER_SEEDS:
            from repro_templates.harness.float64_run import Float64Mode

            self.dispatch_mode = Float64Mode(lambda: recorder.in_call, JITTER_SEEDS[self.mode])
        if self.dispatch_mode is not None:
            self.dispatch_mode.__enter__()

    def _snapshotter(self) -> Snapshotter:
        from repro_templates.harness.snapshots import Replayer, Snapshotter

        if self.mode == "replay":
            eager, compiled = (load_calls(self.folder.with_name(mode)) for mode in ("eager", "compiled"))
            return Replayer(eager, compiled, same_random_stream=self.same_random_stream)
        float64 = self.dispatch_mode if self.mode in JITTER_SEEDS else None
        return Snapshotter(float64)

    def _run_as_main(self) -> None:
        request = self.request
        tree = ast.parse(request.source, request.script)
        if self.mode not in COMPILING and not self.paths:  # paths compare only in the same bytecode
            instrumentation.instrument(tree, self.asked, is_twin=self.mode in TWINS)
        elif request.uncompiled:
            keep_out_of_graph(tree, request.uncompiled)
        main = sys.modules["__main__"] = ModuleType("__main__")
        main.__file__ = request.script
        sys.argv = [request.script]
        code = compile(tree, request.script, "exec", dont_inherit=True)
        if paths := self.paths:
            when_imported("torch", lambda torch: paths.start(code))
        exec(code, vars(main))

    def _finish(self) -> Json:
        """Save the recorded calls, check the sampled custom ops, and return the run's remaining facts."""
        snapshotter = self.recorder.snapshotter
        if self.dispatch_mode is not None:
            self.dispatch_mode.__exit__(None, None, None)
        cost = self.meter.summary() if self.meter else None
        calls = snapshotter.finish() if snapshotter else []
        save_calls(calls, self.folder)
        contract = None
        if broken := next(controls.broken_contracts(self.samples), None):
            operator, message = broken
            contract = {"operator": operator[:NAME_LENGTH], "detail": printable(message)[:TEXT_LENGTH]}
        # If the script registers an op's side effect, dropping the op is the compiler's fault.
        declares_effects = re.search(r"register_effect|has_side_effect", self.request.source)
        return {
            "cost": cost,
            "used_gpu": self.used_gpu,
            "checksum": checksum_of(calls) if self.mode == "eager" else None,
            "is_deterministic": self.randomness is not None and self.randomness.is_deterministic(),
            "asked": sorted(self.asked),
            "custom_ops": bool(self.custom_ops),
            "draws_in_calls": any("torch" in call.drew_from for call in calls),
            "is_whole": getattr(snapshotter, "is_whole", False),
            "no_float64": headline(getattr(self.dispatch_mode, "lost", None) or ""),
            "changed_by_ops": {} if declares_effects else self.changed_by_ops,
            "contract": contract,
        }
