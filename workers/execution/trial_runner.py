"""Runs one experiment in the sandbox, as quickly as is possible without changing its result.

Two things save time. A trial is forked from a warm process, which has already imported torch, unless the
script could tell the difference. And the trials of one job reuse each other's built kernels and eager runs.
"""

import ast
import json
import logging
import math
import re
import sys
import sysconfig
import threading
import time
from concurrent.futures import CancelledError
from dataclasses import asdict, dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from repro_templates.harness.request import LIMITS_IN_A_TRIAL, SHARED_BYTES, TLPARSE, TRACE_FOLDER
from repro_templates.parsing import parse_python
from workers.environments.disk_cache import GB, digest_parts
from workers.environments.interpreters import Environment, harness_digest
from workers.sandbox.gpus import Gpu
from workers.sandbox.spec import Sandbox, SandboxSpec
from workers.sandbox.supervision import REPORT_BYTES, Limits, ProcessResult
from workers.sandbox.warm import WarmKey, WarmPool, WarmProcess
from workers.schema.observation import Observation
from workers.schema.triage import Override
from workers.script.editing import PARSE_ERRORS
from workers.search.executor import Experiment, JobCache, TrialResult
from workers.settings import RunnerSettings, is_allowed
from workers.verdict.witness import FRESH_SEED, is_fresh

log = logging.getLogger(__name__)

MOST_KERNELS, MOST_RUNS = 2000, 20
# These fields of the harness's request affect only the compiled run.
COMPILE_ONLY_FIELDS = ("settings", "subsystem", "keep", "uncompiled")
KernelPath = Annotated[str, Field(max_length=300, pattern=r"^torchinductor_[^/]*/\w\w/c[\w.]*\.so$")]
RunName = Annotated[str, Field(max_length=100)]
# The harness enforces the time limit itself. This is how long it gets to report before it is killed.
GRACE_SECONDS = 15

# These variables are read when they are used, so a fork can still set them. torch reads its own at import.
READ_LATE = r"MASTER_\w+|(?:LOCAL_)?RANK|WORLD_SIZE|TOKENIZERS_PARALLELISM"
LOGGING_VARIABLES = {"TORCH_LOGS", "TORCHDYNAMO_VERBOSE"}
# Dynamo reads these settings anew for each frame, and these functions work alike after a first compilation.
SETTINGS_READ_LATE = r"capture_\w+|verbose|error_on_recompile|cache_size_limit|recompile_limit"
USUAL_DYNAMO_API = (
    r"reset|disable|graph_break|mark_\w+|exc|optimize|explain|testing|allow_in_graph|config"
    r"|utils(?:\.| import )counters"
)
# A script that matches may change settings or registries which torch's first compilation has already read.
TOUCHES_INTERNALS = re.compile(
    rf"torch\._(?!_|check|logging|dynamo(?:$| as|(?:\.| import )(?:{USUAL_DYNAMO_API})\b))"
    rf"|from torch import .*\b_|\bconfig\.(?!{SETTINGS_READ_LATE})[\w.]+ = |\bmock\b|\bpatch\b"
    r"|set_default|set_num|torch\.backends|multiprocessing|distributed|set_float32|deterministic"
    r"|register_(?!buffer|parameter|\w*hook)",
    re.MULTILINE,
)
# Matches code, as `ast.unparse` prints it, that may change an environment variable other than READ_LATE.
CHANGES_VARIABLES = re.compile(
    r"putenv|unsetenv|(?<! in os\.)environb?\b"
    rf"(?!\.get\(|\W{{1,3}}(?:(?:update|setdefault)\W{{1,3}})?(?:{READ_LATE})\b)"
)
WITHOUT_INDUCTOR = re.compile(r"""backend\s*=\s*["'](aot_)?eager["']""")
# What a warm process has done before it forks: nothing, import torch, compile once, or import only as much as
# leaves CUDA usable in a fork.
Warmth = Literal["bare", "imported", "compiled", "cuda"]


class ReusableWork(BaseModel):
    """The kernels and runs that a trial offers to later ones, on the second line of its report."""

    kernels: dict[KernelPath, str] = Field(max_length=MOST_KERNELS)
    runs: dict[RunName, str] = Field(max_length=MOST_RUNS)


@dataclass(frozen=True)
class Sharing:
    """The work that one trial may take from its job's cache, and add to it."""

    cache: JobCache
    keys: dict[str, str]  # the cache key for each field of `ReusableWork` that this trial shares

    @classmethod
    def of(cls, experiment: Experiment, request: dict[str, Any]) -> Self:
        # A reproducer must prove the failure by itself, and patched sources may come from someone else.
        must_be_isolated = experiment.is_reproducer or experiment.sources
        # Reused work would be missing from the timing, the trace or the coverage.
        is_measured = experiment.measure or experiment.trace or experiment.covers
        if experiment.cache is None or must_be_isolated or is_measured:
            return cls(JobCache(), {})
        cell = experiment.cell.model_dump_json()
        keys = {"kernels": cell}
        if not (experiment.fresh or experiment.swaps):
            uncompiled = {name: value for name, value in request.items() if name not in COMPILE_ONLY_FIELDS}
            keys["runs"] = json.dumps([cell, experiment.variables, uncompiled])
        return cls(experiment.cache, keys)

    def earlier_work(self) -> dict[str, dict[str, str]]:
        """Return what earlier trials have cached, as fields for the harness's request."""
        return {kind: self.cache.get(key) for kind, key in self.keys.items()}

    def keep(self, line: bytes) -> None:
        """Add the work that a trial reported to the cache, and ignore a malformed report."""
        if not (self.keys and line):
            return
        try:
            work = ReusableWork.model_validate_json(line)
        except ValidationError:
            log.warning("A trial's kernels and runs are not reused, because its report of them is malformed")
            return
        for kind, key in self.keys.items():
            self.cache.add(key, getattr(work, kind))


@dataclass(frozen=True)
class StartupNeeds:
    """What a script does that limits which warm process it can be forked from."""

    variables: dict[str, str]  # set before any package is imported, so a warm process can start with them
    sets_late_variables: bool  # it changes the environment in any other way
    touches_internals: bool

    @property
    def sets_variables(self) -> bool:
        return bool(self.variables) or self.sets_late_variables


@lru_cache(maxsize=32)
def startup_needs(script: str) -> StartupNeeds:
    try:
        statements = parse_python(script).body
        variables, rest = _early_variables(statements)
        code = "\n".join(map(ast.unparse, rest))
    except PARSE_ERRORS as error:  # it may use the syntax of a newer Python than the runner's
        log.warning("A script can't be parsed, so its warm process is chosen from its raw text: %s", error)
        variables, code = {}, script
    touches_internals = bool(TOUCHES_INTERNALS.search(code) or variables.keys() - LOGGING_VARIABLES)
    return StartupNeeds(variables, bool(CHANGES_VARIABLES.search(code)), touches_internals)


def uses_inductor(experiment: Experiment) -> bool:
    """Guess whether the experiment reaches Inductor. A wrong guess only costs time."""
    if experiment.ends_in_dynamo or experiment.backend:
        return False
    compile_calls = max(1, len(re.findall(r"\.compile\b", experiment.script)))
    return len(WITHOUT_INDUCTOR.findall(experiment.script)) < compile_calls


def warmth_for(experiment: Experiment) -> Warmth | None:
    """Return the kind of warm process to fork the experiment from, or None if it needs a new process."""
    start = startup_needs(experiment.script)
    # Patched sources and TORCH_TRACE take effect only when torch is imported.
    if start.sets_late_variables or experiment.sources or experiment.trace:
        return None
    if experiment.is_reproducer or not experiment.shares_imports:
        return None
    # The first fresh repeat may use a second warm process, which has its own addresses and hash seed and has
    # only imported torch. Later repeats look for differences between processes, so each needs a new one.
    if experiment.fresh and experiment.seed != FRESH_SEED:
        return None
    if experiment.cell.device == "cuda":
        return "cuda"
    # Coverage would miss the code that runs only during a process's first compilation.
    return "imported" if experiment.fresh or experiment.covers or start.touches_internals else "compiled"


def _early_variables(statements: list[ast.stmt]) -> tuple[dict[str, str], list[ast.stmt]]:
    """Return the allowed variables that the script sets before it loads a package, and its other code."""
    variables, rest, is_early = {}, [], True
    for statement in statements:
        if is_early and (assigned := _assigned_variable(statement)):
            variables.update(assigned)
        else:
            rest.append(statement)
            is_early = is_early and _loads_no_package(statement)
    return variables, rest


def _assigned_variable(statement: ast.stmt) -> dict[str, str]:
    """Return `{name: value}` for `os.environ[name] = value`, if a warm process may be started with it."""
    match statement:
        case ast.Assign(
            targets=[ast.Subscript(value=mapping, slice=ast.Constant(value=str(name)))],
            value=ast.Constant(value=str(value)),
        ) if ast.unparse(mapping) == "os.environ":
            # Python has already read its PYTHON* variables by the time that a script sets them.
            can_be_given = is_allowed(name, value) and not name.startswith("PYTHON")
            if can_be_given or (name, value) == ("TORCH_COMPILE_DEBUG", "1"):
                return {name: value}
    return {}


def _loads_no_package(statement: ast.stmt) -> bool:
    """Return whether the statement is a standard-library import, a constant, or an assignment of one."""
    match statement:
        case ast.Import(names=names):
            return all(each.name.partition(".")[0] in sys.stdlib_module_names for each in names)
        case ast.ImportFrom(module=str(module)):
            return module.partition(".")[0] in sys.stdlib_module_names
        case ast.Expr(value=ast.Constant()) | ast.Assign(value=ast.Constant()):
            return True
    return False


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
        """Run the harness in a fork of a warm process if possible, and otherwise in a new process."""
        started = time.monotonic()
        warmth = warmth_for(experiment) if environment.has_torch else "bare"
        contents = _sandbox_contents(experiment, environment, gpu)
        start = startup_needs(experiment.script)
        may_share = environment.has_torch and experiment.shares_imports and not start.sets_variables
        fields = self._request(experiment, share_imports=may_share)
        sharing = Sharing.of(experiment, fields)
        request = json.dumps(fields | sharing.earlier_work()).encode()
        try:
            self._watch(0)
            observation = None
            if self.forks and warmth and (environment.has_torch or not experiment.fresh):
                early = replace(contents, variables={**contents.variables, **start.variables})
                observation = self._fork(
                    warmth, environment, early, request, sharing, inductor=uses_inductor(experiment)
                )
            is_fresh_process = experiment.fresh or observation is None
            if observation is None:
                command = [environment.python, "-m", "repro_templates.harness"]
                finished = self.sandbox.run(command, contents, self.limits, request, self._watch)
                observation = _parse_report(finished, sharing)
        finally:
            self.pool.note_memory(0)
        return TrialResult(observation, time.monotonic() - started, fresh=is_fresh_process)

    def close(self) -> None:
        self.pool.drop(lambda key: True)

    def _watch(self, memory: int) -> None:
        """Record the trial's memory use, or raise CancelledError if the runner has been interrupted."""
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
        """Run the request in a fork of a warm process. Return None if no fork could be made."""
        # An evicted environment's disk space is freed only when its warm process exits.
        self.pool.drop(lambda key: not Path(key.folder).exists())
        caps = [str(self.limits.scratch_bytes), str(self.limits.processes)]
        command = [environment.python, "-m", "repro_templates.harness.warm", warmth, *caps]
        # The inode is part of the key, because an old process can't see a folder that has been rebuilt.
        mounts = [(inside, path.stat().st_ino) for inside, path in contents.read_only.items()]
        memory, user = self.limits.memory_bytes, self.sandbox.user
        digest = digest_parts(command, mounts, contents.variables, memory, user, harness_digest(), length=32)
        key = WarmKey(str(environment.folder or environment.python), digest)
        start = partial(WarmProcess.start, self.sandbox, command, contents, self.limits)
        with self.pool.using(key, start) as warm:
            can_preload = warmth == "compiled" and "/seed" in environment.mounts
            warm.wants_inductor |= can_preload and inductor
            if not (finished := warm.run(request, self.limits, self._watch)):
                return None
            observation = _parse_report(finished, sharing)
            # A trial that reached Inductor is likely to be repeated, even if we guessed that it wouldn't.
            run = observation.compiled
            warm.wants_inductor |= can_preload and bool(run and run.graphs and "inductor" in run.backends)
            return observation

    def _request(self, experiment: Experiment, *, share_imports: bool) -> dict[str, Any]:
        request = {
            "source": experiment.script,
            "seconds": min(self.settings.trial_seconds, experiment.seconds or math.inf),
            "sources": experiment.sources,
            "swaps": [asdict(swap) for swap in experiment.swaps],
            "covers": experiment.covers,
            "compares_paths": experiment.compares_paths,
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


def _sandbox_contents(experiment: Experiment, environment: Environment, gpu: Gpu | None) -> SandboxSpec:
    contents = environment.contents()
    # The hash seed orders sets of strings. A fork inherits it, so it must be the same for every release.
    hash_seed = experiment.seed if is_fresh(experiment.seed) else 0
    variables = {**contents.variables, "PYTHONHASHSEED": str(hash_seed)}
    if not experiment.measure:
        # Threads that spin between the many small kernels of a tiny model would starve other trials.
        variables["OMP_WAIT_POLICY"] = "PASSIVE"
    variables |= experiment.variables
    programs = {}
    if experiment.trace:
        variables["TORCH_TRACE"] = TRACE_FOLDER
        # tlparse reads files that the script could have written, so it runs in the same sandbox.
        tlparse = Path(sysconfig.get_path("scripts"), "tlparse")
        if tlparse.exists():
            programs[TLPARSE] = tlparse.read_bytes()
    contents = replace(contents, variables=variables, programs=programs)
    return gpu.added_to(contents) if gpu else contents


def _parse_report(finished: ProcessResult, sharing: Sharing) -> Observation:
    """Parse the harness's output into an observation, and cache the work that it offers to later trials."""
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
