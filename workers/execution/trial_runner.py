"""Runs one experiment in an environment: in a fork of a warm process where that changes nothing."""

import hashlib
import json
import math
import sysconfig
import threading
import time
from concurrent.futures import CancelledError
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from repro_templates.harness.request import LIMITS_IN_A_TRIAL, SHARED_BYTES, TLPARSE, TRACE_FOLDER
from workers.environments.cache_dir import GB
from workers.environments.environment import Environment, harness_digest
from workers.execution.sharing import Sharing
from workers.execution.warmth import Warmth, start_of, uses_inductor, warmth_for
from workers.sandbox.gpus import Gpu
from workers.sandbox.spec import Sandbox, SandboxSpec
from workers.sandbox.supervision import REPORT_BYTES, Limits, ProcessResult
from workers.sandbox.warm import WarmKey, WarmPool, WarmProcess
from workers.schema.observation import Observation
from workers.schema.triage import Override
from workers.search.executor import Experiment, TrialResult
from workers.settings import RunnerSettings
from workers.verdict.failure_rate import is_fresh

# The harness keeps the time limit itself, and needs a moment to report. Then the sandbox is ended.
GRACE_SECONDS = 15


class TrialRunner:
    def __init__(self, settings: RunnerSettings, sandbox: Sandbox, *, forks: bool) -> None:
        self.settings = settings
        self.sandbox = sandbox
        self.forks = forks
        self.interrupted = threading.Event()
        self.pool = WarmPool(settings.memory_budget_gb * GB)
        self.limits = Limits(
            seconds=LIMITS_IN_A_TRIAL * settings.trial_seconds + GRACE_SECONDS,
            memory_bytes=int(settings.trial_memory_gb * GB),
            scratch_bytes=int(settings.trial_scratch_gb * GB),
            processes=settings.trial_processes,
            output_bytes=REPORT_BYTES + SHARED_BYTES,
        )

    def run(self, experiment: Experiment, environment: Environment, gpu: Gpu | None = None) -> TrialResult:
        started, warmth = time.monotonic(), warmth_for(experiment) if environment.has_torch else "bare"
        contents = environment.contents()
        # It orders sets of strings. A fork has its warm process's, which must be the same in every release.
        hashes = {"PYTHONHASHSEED": str(experiment.seed if is_fresh(experiment.seed) else 0)}
        # A tiny model has many small kernels, and threads that spin between them starve other trials.
        waiting = {} if experiment.measure else {"OMP_WAIT_POLICY": "PASSIVE"}
        contents = replace(
            contents, variables={**contents.variables, **hashes, **waiting, **experiment.variables}
        )
        contents = _with_tracing(contents) if experiment.trace else contents
        contents = gpu.added_to(contents) if gpu else contents
        start = start_of(experiment.script)
        may_share = environment.has_torch and experiment.shares_imports and not start.sets_variables
        fields = self._request(experiment, share_imports=may_share)
        sharing = Sharing.of(experiment, fields)
        request = json.dumps(fields | sharing.earlier_work()).encode()
        try:
            self._watch(0)
            forked = None
            if self.forks and warmth and (environment.has_torch or not experiment.fresh):
                early = replace(contents, variables={**contents.variables, **start.variables})
                forked = self._fork(
                    warmth, environment, early, request, sharing, inductor=uses_inductor(experiment)
                )
            command = [environment.python, "-m", "repro_templates.harness"]
            seen = forked or _observation(
                self.sandbox.run(command, contents, self.limits, request, self._watch), sharing
            )
        finally:
            self.pool.note_memory(0)
        return TrialResult(seen, time.monotonic() - started, fresh=experiment.fresh or not forked)

    def close(self) -> None:
        self.pool.drop(lambda key: True)

    def _watch(self, memory: int) -> None:
        if self.interrupted.is_set():
            raise CancelledError
        self.pool.note_memory(memory)

    def _fork(
        self,
        warmth: Warmth,
        environment: Environment,
        contents: SandboxSpec,
        request: bytes,
        sharing: Sharing,
        *,
        inductor: bool,
    ) -> Observation | None:
        # An evicted environment's disk is free only once its warm process has gone.
        self.pool.drop(lambda key: not Path(key.folder).exists())
        caps = [str(self.limits.scratch_bytes), str(self.limits.processes)]
        command = [environment.python, "-m", "repro_templates.harness.warm", warmth, *caps]
        # By inode: a process that has outlived a folder would not see the one made in its place.
        mounts = [(inside, path.stat().st_ino) for inside, path in contents.read_only.items()]
        facts = (
            command,
            mounts,
            contents.variables,
            self.limits.memory_bytes,
            self.sandbox.user,
            harness_digest(),
        )
        key = WarmKey(
            str(environment.folder or environment.python),
            hashlib.sha256(repr(facts).encode()).hexdigest()[:32],
        )
        with self.pool.using(
            key, lambda: WarmProcess.start(self.sandbox, command, contents, self.limits)
        ) as warm:
            can_load_it = warmth == "compiled" and "/seed" in environment.mounts
            warm.wants_inductor |= can_load_it and inductor
            if not (finished := warm.run(request, self.limits, self._watch)):
                return None
            # Whatever was guessed, a trial that got to Inductor is likely to be repeated.
            run = (seen := _observation(finished, sharing)).compiled
            warm.wants_inductor |= can_load_it and bool(run and run.graphs and "inductor" in run.backends)
            return seen

    def _request(self, experiment: Experiment, *, share_imports: bool) -> dict[str, Any]:
        request = {
            "source": experiment.script,
            "seconds": min(self.settings.trial_seconds, experiment.seconds or math.inf),
            "sources": experiment.sources,
            "swaps": [asdict(swap) for swap in experiment.swaps],
            "covers": experiment.covers,
            "output_bytes": int(self.settings.trial_output_mb * 10**6),
            "seed": experiment.seed,
            "side_effects": experiment.side_effects,
            "share_imports": share_imports,
            "cuda": experiment.cell.device == "cuda",
            "models": experiment.models,
            "trace": experiment.trace,
            "ranks": experiment.ranks,
            "measure": experiment.measure,
            "is_reproducer": experiment.is_reproducer,
            "project": experiment.setup,
        }
        override = (experiment.override or Override()).model_dump(exclude={"edit"})
        if experiment.backend:
            override["arguments"].setdefault("backend", experiment.backend)
        return request | override


def _with_tracing(contents: SandboxSpec) -> SandboxSpec:
    """tlparse reads what a script may have written, so it runs in the same sandbox."""
    program = Path(sysconfig.get_path("scripts"), "tlparse")
    tools = {TLPARSE: program.read_bytes()} if program.exists() else {}
    return replace(contents, variables={**contents.variables, "TORCH_TRACE": TRACE_FOLDER}, programs=tools)


def _observation(finished: ProcessResult, sharing: Sharing) -> Observation:
    """Read the trial's report, and keep the work that it passes on."""
    if finished.limit:
        return Observation(not_run=finished.limit)
    report, _, work = finished.stdout.partition(b"\n")
    if len(report) > REPORT_BYTES:
        return Observation(not_run="output-limit")
    sharing.keep(work)
    try:
        return Observation.model_validate_json(report)
    except ValidationError:
        return Observation(not_run="no-report", problem=finished.complaint)
