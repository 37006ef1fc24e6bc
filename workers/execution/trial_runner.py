"""Runs one experiment in an environment: in a fork of a warm process where that changes nothing.

Decides what a trial shares with the others of its job: built kernels, and runs that compile nothing.

How far along a warm process may be, and still serve a script as a new process would.
"""

import ast
import hashlib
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
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from repro_templates.harness.request import LIMITS_IN_A_TRIAL, SHARED_BYTES, TLPARSE, TRACE_FOLDER
from workers.environments.cache_dir import GB
from workers.environments.packages import Environment, harness_digest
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
# These parts of a request take effect only in a compiled run.
ONLY_FOR_COMPILING = ("settings", "subsystem", "keep", "uncompiled")
KernelPath = Annotated[str, Field(max_length=300, pattern=r"^torchinductor_[^/]*/\w\w/c[\w.]*\.so$")]
RunName = Annotated[str, Field(max_length=100)]


class NewWork(BaseModel):
    """The second line of a trial's report."""

    kernels: dict[KernelPath, str] = Field(max_length=MOST_KERNELS)
    runs: dict[RunName, str] = Field(max_length=MOST_RUNS)


@dataclass(frozen=True)
class Sharing:
    cache: JobCache
    keys: dict[str, str]  # in the cache, for each field of `NewWork` that the trial shares

    @classmethod
    def of(cls, experiment: Experiment, request: dict[str, Any]) -> Self:
        # A plain run is the independent witness, and patched files may be another stranger's.
        must_stand_alone = experiment.is_reproducer or experiment.sources
        # Work that is skipped would be missing from the time, the trace or the coverage.
        is_watched = experiment.measure or experiment.trace or experiment.covers
        if experiment.cache is None or must_stand_alone or is_watched:
            return cls(JobCache(), {})
        cell = experiment.cell.model_dump_json()
        keys = {"kernels": cell}
        if not (experiment.fresh or experiment.swaps):
            uncompiled = {name: value for name, value in request.items() if name not in ONLY_FOR_COMPILING}
            keys["runs"] = json.dumps([cell, experiment.variables, uncompiled])
        return cls(experiment.cache, keys)

    def earlier_work(self) -> dict[str, dict[str, str]]:
        """Return the fields of the request that hand over what earlier trials have left."""
        return {kind: self.cache.get(key) for kind, key in self.keys.items()}

    def keep(self, line: bytes) -> None:
        if not (self.keys and line):
            return
        try:
            work = NewWork.model_validate_json(line)
        except ValidationError:
            log.warning("A trial's kernels and runs are not passed on, as its report of them is malformed")
            return
        for kind, key in self.keys.items():
            self.cache.add(key, getattr(work, kind))


# These are read when they are needed. torch reads its own when it is imported.
READ_LATE = r"MASTER_\w+|(?:LOCAL_)?RANK|WORLD_SIZE|TOKENIZERS_PARALLELISM"
ONLY_LOG = {"TORCH_LOGS", "TORCHDYNAMO_VERBOSE"}
# A process that has compiled once has acted on the settings and the tables that such a script may change.
REACHES_INSIDE = re.compile(
    r"torch\._(?!check|dynamo\.(?:reset|disable|graph_break|mark_\w+|exc)\b)"
    r"|from torch import .*\b_|\bconfig\.|set_default|set_num|torch\.backends|mock|patch"
    r"|multiprocessing|distributed|set_float32|deterministic|register_"
)
# Of the code as `ast.unparse` spells it.
USES_VARIABLES = re.compile(
    r"putenv|unsetenv|(?<! in os\.)environb?\b"
    rf"(?!\.get\(|\W{{1,3}}(?:(?:update|setdefault)\W{{1,3}})?(?:{READ_LATE})\b)"
)
WITHOUT_INDUCTOR = re.compile(r"""backend\s*=\s*["'](aot_)?eager["']""")
Warmth = Literal["bare", "imported", "compiled", "cuda"]


@dataclass(frozen=True)
class Start:
    """What a script asks of the process that it starts in."""

    variables: dict[str, str]  # set before it imports any package, so a warm process can begin with them
    sets_others: bool
    reaches_inside: bool

    @property
    def sets_variables(self) -> bool:
        return bool(self.variables) or self.sets_others


@lru_cache(maxsize=32)
def start_of(script: str) -> Start:
    try:
        statements = ast.parse(script).body
        variables, rest = _early_variables(statements)
        code = "\n".join(map(ast.unparse, rest))
    except PARSE_ERRORS as error:  # such as the syntax of a newer Python than the runner's
        log.warning("a script's warm process is chosen by its text: %s", error)
        variables, code = {}, script
    reaches_inside = bool(REACHES_INSIDE.search(code) or variables.keys() - ONLY_LOG)
    return Start(variables, bool(USES_VARIABLES.search(code)), reaches_inside)


def uses_inductor(experiment: Experiment) -> bool:
    """A guess, on which only speed depends."""
    compiles = max(1, len(re.findall(r"\.compile\b", experiment.script)))
    return len(WITHOUT_INDUCTOR.findall(experiment.script)) < compiles and not (
        experiment.ends_in_dynamo or experiment.backend
    )


def warmth_for(experiment: Experiment) -> Warmth | None:
    start = start_of(experiment.script)
    # Other files in place of torch's, and TORCH_TRACE, take effect at its import.
    if start.sets_others or experiment.sources or experiment.trace:
        return None
    if experiment.is_reproducer or not experiment.shares_imports:
        return None
    # The first fresh run gets a second warm process, with addresses and a hash seed of its own, which has
    # done no more than a new one would. Further ones look for what differs between processes.
    if experiment.fresh and experiment.seed != FRESH_SEED:
        return None
    if experiment.cell.device == "cuda":
        return "cuda"
    # Coverage would miss what a first compilation computes and keeps.
    return "imported" if experiment.fresh or experiment.covers or start.reaches_inside else "compiled"


def _early_variables(statements: list[ast.stmt]) -> tuple[dict[str, str], list[ast.stmt]]:
    """The assignments to `os.environ` that the script opens with, and its other statements."""
    variables, rest, is_early = {}, [], True
    for statement in statements:
        if is_early and (assigned := _assigned_variable(statement)):
            variables.update(assigned)
        else:
            rest.append(statement)
            is_early = is_early and _loads_no_package(statement)
    return variables, rest


def _assigned_variable(statement: ast.stmt) -> dict[str, str]:
    match statement:
        case ast.Assign(
            targets=[ast.Subscript(value=mapping, slice=ast.Constant(value=str(name)))],
            value=ast.Constant(value=str(value)),
        ) if ast.unparse(mapping) == "os.environ":
            # Python has read its own by the time that a script sets them.
            can_be_given = is_allowed(name, value) and not name.startswith("PYTHON")
            if can_be_given or (name, value) == ("TORCH_COMPILE_DEBUG", "1"):
                return {name: value}
    return {}


def _loads_no_package(statement: ast.stmt) -> bool:
    match statement:
        case ast.Import(names=names):
            return all(each.name.partition(".")[0] in sys.stdlib_module_names for each in names)
        case ast.ImportFrom(module=str(module)):
            return module.partition(".")[0] in sys.stdlib_module_names
        case ast.Expr(value=ast.Constant()) | ast.Assign(value=ast.Constant()):
            return True
    return False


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
