"""The checks of `compile-triage doctor`: whether this machine can run trials, and judges them correctly."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from repro_templates.harness import recording
from workers.environments.disk_cache import GB
from workers.environments.interpreters import Environment
from workers.environments.packages import requirements_of
from workers.environments.provisioning import INSTALL_ROOM
from workers.errors import InfrastructureError
from workers.execution.runner import Runner
from workers.hub import extra_libraries, loads_models
from workers.hub.store import OFF
from workers.known import known_failures
from workers.sandbox import choice
from workers.sandbox.spec import FIXED_VARIABLES
from workers.sandbox.supervision import parent_cgroup
from workers.schema.triage import Cell, Matrix, Outcome
from workers.search.executor import Experiment
from workers.verdict.judge import Judge

State = Literal["ok", "warn", "FAIL"]

MIN_TRITON_CAPABILITY = 7.0
NO_CGROUP = (
    "no cgroup is delegated, so a trial's memory is only measured, twice a second: start the runner with "
    "its systemd unit, or under `systemd-run --scope -p Delegate=yes`"
)
CORRECT_SCRIPT = """\
import torch

step = torch.compile(lambda x: (x @ x).relu(), mode="reduce-overhead")
for _ in range(3):
    step(torch.randn(16, 16, device="{device}"))
"""
FAULTY_BACKEND_SCRIPT = """\
import torch

def off_by_one(graph, inputs):
    return lambda *arguments: [result + 1 for result in graph(*arguments)]

layer = torch.nn.Linear(4, 4).to("{device}")
print(torch.compile(layer, backend=off_by_one)(torch.ones(4, device="{device}")))
"""
PIPELINE_SCRIPT = """\
import torch
from diffusers import StableDiffusionPipeline

pipe = StableDiffusionPipeline.from_pretrained("stable-diffusion-v1-5/stable-diffusion-v1-5").to("{device}")
pipe.unet = torch.compile(pipe.unet, mode="reduce-overhead")
pipe("a red kite", num_inference_steps=4)
"""


@dataclass(frozen=True)
class DoctorCheck:
    name: str
    state: State
    detail: str


def run_checks(runner: Runner, matrix: Matrix) -> Iterator[DoctorCheck]:
    """Yield each check as it finishes. A check is skipped if one that it depends on has failed."""
    sandbox = _check("sandbox", lambda: _sandbox(runner))
    yield sandbox
    confined = sandbox.state != "FAIL"
    yield _check("memory", _memory)
    yield _check("compiler", lambda: _compiler(runner, confined))
    yield _check("git", _git)
    if matrix.device == "cuda":
        gpu = _check("gpu", lambda: _gpu(runner))
        yield gpu
        if confined and gpu.state != "FAIL":
            yield _check("cuda", lambda: _cuda(runner))
    if runner.own:  # a local torch needs no package index and no cache
        triage = _check("triage", lambda: _triage(runner, matrix))
        yield triage
        if triage.state != "FAIL":
            yield _check("stand-ins", lambda: _stand_ins(runner, matrix))
            if matrix.device == "cuda":
                yield _check("templates", lambda: _templates(runner, matrix))
        return
    yield _check("pythons", lambda: _pythons(runner, matrix.python))
    disk = _check("disk", lambda: _disk(runner, confined))
    yield disk
    if confined and disk.state != "FAIL" and runner.pythons():
        yield _check("forks", lambda: _forks(runner))
    yield _check("index", lambda: _index(runner))


def fallbacks(runner: Runner) -> Iterator[str]:
    """Yield a log message for each feature that is unavailable or switched off on this runner."""
    yield from runner.sandbox.shortcomings()
    if not parent_cgroup():
        yield NO_CGROUP
    if runner.sandbox.can_fork and not runner.trials.forks:
        yield "warm processes are switched off, so each trial imports torch anew"
    if runner.hub.settings.hub_url == OFF:
        yield "the hub is switched off, so stand-ins are built without their models' configs"


def _check(name: str, probe: Callable[[], tuple[State, str]]) -> DoctorCheck:
    try:
        return DoctorCheck(name, *probe())
    except InfrastructureError as error:
        return DoctorCheck(name, "FAIL", str(error))


def _sandbox(runner: Runner) -> tuple[State, str]:
    choice.check_confinement(runner.sandbox)
    confines = "and seccomp confine a script: not root, and no file, socket, process or variable of the host"
    return "ok", "; ".join([f"{runner.sandbox.name} {confines}", *runner.sandbox.shortcomings()])


def _memory() -> tuple[State, str]:
    if parent_cgroup():
        return "ok", "each trial gets a cgroup, by which the kernel enforces its limit"
    return "warn", NO_CGROUP


def _compiler(runner: Runner, confined: bool) -> tuple[State, str]:
    if not confined:
        return "warn", "not checked: it is tried inside the sandbox"
    choice.check_compiler(runner.sandbox)
    return "ok", "g++ builds a program inside the sandbox"


def _git() -> tuple[State, str]:
    if path := shutil.which("git"):
        return "ok", path
    return "warn", "not found, so no commit, pull request or repository's test can be run: install git"


def _pythons(runner: Runner, wanted: str | None) -> tuple[State, str]:
    found = runner.pythons()
    if not found or (wanted and wanted not in found):
        return "warn", f"no Python {wanted or '3'} with headers: install python3-dev, or let uv download one"
    if not {"3.8", "3.9", "3.10"} & set(found):
        return "warn", f"{', '.join(found)}; torch 2.0 needs 3.10 or older: run `uv python install 3.10`"
    return "ok", ", ".join(found)


def _disk(runner: Runner, confined: bool) -> tuple[State, str]:
    disk = runner.disk
    disk.create()
    if confined:
        runner.check_disk()
    usage = disk.account()
    if disk.free() + disk.used() < INSTALL_ROOM:
        return "FAIL", f"{usage}: an install needs {INSTALL_ROOM // GB}; set COMPILE_TRIAGE_ENVIRONMENTS"
    return "ok", usage


def _forks(runner: Runner) -> tuple[State, str]:
    interpreter = runner.interpreters.find(runner.pythons()[-1])
    assert interpreter
    if check_fork(runner, runner.store.bare(interpreter)):
        return "ok", "a fork of a warm process gets a sandbox of its own, which passes the same test"
    return "warn", "not in use, so each trial imports torch anew: they need nested user namespaces and /proc"


def _triage(runner: Runner, matrix: Matrix) -> tuple[State, str]:
    """Check that the local torch passes a correct script, and that a faulty backend is detected."""
    assert runner.own
    runner.prepare_for(Matrix(device=matrix.device))
    judge = Judge("wrong-result", lambda failure: True)
    cases = [("a sound script", CORRECT_SCRIPT, "good"), ("a faulty backend", FAULTY_BACKEND_SCRIPT, "bad")]
    for what, script, expected in cases:
        outcome = _good_or_bad(what, script.format(device=matrix.device), judge, runner, matrix)
        if outcome != expected:
            return "FAIL", f"the trial of {what} should be {expected}, but was {outcome}"
    build = f"torch {runner.own.releases['torch'].version} on {matrix.device}"
    return "ok", f"{build}: Inductor passes a sound script, and a faulty backend is caught"


def _stand_ins(runner: Runner, matrix: Matrix) -> tuple[State, str]:
    """Check that the local torch compiles the tiny model that stands in for a diffusers pipeline."""
    script = PIPELINE_SCRIPT.format(device=matrix.device)
    if not _has_libraries_for(script, runner):
        return "warn", "not checked: this interpreter lacks diffusers or transformers"
    _good_or_bad("the stand-in for a pipeline", script, Judge(None, lambda failure: False), runner, matrix)
    return "ok", "a pipeline's stand-in compiles, and gives eager's results"


def _templates(runner: Runner, matrix: Matrix) -> tuple[State, str]:
    outcomes = check_gpu_templates(runner, matrix)
    words = {"bad": "shows its failure", "good": "passes on this torch"}
    return "ok", "; ".join(f"{name} {words[outcome]}" for name, outcome in outcomes.items())


def _index(runner: Runner) -> tuple[State, str]:
    releases = runner.releases("torch")
    if not releases:
        return "FAIL", "it has no release of torch for this machine: set COMPILE_TRIAGE_INDEX_URL"
    return "ok", f"{len(releases)} releases of torch, {releases[0].version} to {releases[-1].version}"


def _gpu(runner: Runner) -> tuple[State, str]:
    names = ", ".join(gpu.name for gpu in runner.gpus.in_service)
    detail = f"{names}; the driver runs builds up to CUDA {runner.gpus.support.cuda}"
    if len({gpu.name for gpu in runner.gpus.in_service}) > 1:
        detail += f"; new jobs keep to the {runner.gpus.model}"
    capability = next(gpu.capability for gpu in runner.gpus.in_service if gpu.name == runner.gpus.model)
    if 0 < capability < MIN_TRITON_CAPABILITY:
        return "warn", f"{detail}; it is too old for Triton, so Inductor's trials get no answer"
    return "ok", detail


def _cuda(runner: Runner) -> tuple[State, str]:
    with runner.gpus.borrow() as gpu:
        choice.check_driver(runner.sandbox, gpu)
        missing = choice.missing_build_tools(runner.sandbox, gpu)
    detail = "the driver starts inside the sandbox"
    if missing:
        return "warn", "; ".join([detail, *missing])
    return "ok", f"{detail}, and AOTInductor has the toolkit in {gpu.files.toolkit}"


def check_fork(runner: Runner, bare: Environment) -> bool:
    """Run the sandbox's self-test as a trial, and return whether it ran in a fork of a warm process.

    Raises InfrastructureError if the self-test fails.
    """
    trial_variables = ["PYTHONHASHSEED", "OMP_WAIT_POLICY", recording.VARIABLE]
    with choice.probe_command([*FIXED_VARIABLES, *bare.contents().variables, *trial_variables]) as command:
        script = f"import subprocess\nsubprocess.run({command!r}, check=True)"
        result = runner.trials.run(Experiment(script, {}, Cell(python="", device="cpu", packages={})), bare)
    observation, run = result.observation, result.observation.eager
    if run and run.ended == "finished" and not run.output:
        return not result.fresh
    found = "; ".join(run.output.splitlines()) if run else observation.problem or observation.not_run
    raise InfrastructureError(f"a trial failed the sandbox's self-test: {found}")


def check_gpu_templates(runner: Runner, matrix: Matrix) -> dict[str, Outcome]:
    """Run the script of each known failure that needs a GPU on the local torch, and return the outcomes."""
    outcomes = {}
    for name, known in known_failures().items():
        if known.needs_gpu and known.script and _has_libraries_for(known.script, runner):
            judge = Judge(known.signature.kind, known.signature.describes, known.of_setup)
            outcomes[name] = _good_or_bad(f"the template {name}", known.script, judge, runner, matrix)
    return outcomes


def _has_libraries_for(script: str, runner: Runner) -> bool:
    assert runner.own
    return {*requirements_of(script).libraries, *extra_libraries(script)} <= runner.own.releases.keys()


def _good_or_bad(what: str, script: str, judge: Judge, runner: Runner, matrix: Matrix) -> Outcome:
    """Run the script on the local torch, and return `good` or `bad`. `other` raises InfrastructureError."""
    assert runner.own
    packages = {"torch": runner.own.releases["torch"].version}
    cell = Cell(python=runner.own.python, device=matrix.device, packages=packages)
    experiment = Experiment(script, {}, cell, models="tiny" if loads_models(script) else None)
    observation = runner.observe(experiment, lambda work: None).observation
    outcome, reason = judge.outcome(observation)
    if outcome == "other":
        errors = [run.error.message for run in (observation.eager, observation.compiled) if run and run.error]
        raise InfrastructureError(f"{what} gave no answer: {reason} {next(iter(errors), '')[:300]!r}")
    return outcome
