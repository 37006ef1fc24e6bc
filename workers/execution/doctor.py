"""The checks of `doctor`: what a runner needs of its machine, and trials with known answers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from repro_templates.harness import recording
from workers.environments.cache_dir import GB
from workers.environments.packages import Environment, requirements_of
from workers.environments.store import INSTALL_ROOM
from workers.errors import InfrastructureError
from workers.execution.runner import Runner
from workers.hub import extra_libraries, loads_models
from workers.hub.store import OFF
from workers.known import known_failures
from workers.sandbox import choice
from workers.sandbox.choice import probe_command
from workers.sandbox.spec import FIXED_VARIABLES
from workers.sandbox.supervision import parent_cgroup
from workers.schema.triage import Cell, Matrix, Outcome
from workers.search.executor import Experiment
from workers.verdict.judge import Judge

State = Literal["ok", "warn", "FAIL"]

OLDEST_FOR_TRITON = 7.0  # a compute capability
NO_CGROUP = (
    "no cgroup is delegated, so a trial's memory is only measured, twice a second: start the runner with "
    "its systemd unit, or under `systemd-run --scope -p Delegate=yes`"
)
SOUND = """\
import torch

step = torch.compile(lambda x: (x @ x).relu(), mode="reduce-overhead")
for _ in range(3):
    step(torch.randn(16, 16, device="{device}"))
"""
FAULTY = """\
import torch

def off_by_one(graph, inputs):
    return lambda *arguments: [result + 1 for result in graph(*arguments)]

layer = torch.nn.Linear(4, 4).to("{device}")
print(torch.compile(layer, backend=off_by_one)(torch.ones(4, device="{device}")))
"""
PIPELINE = """\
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
    yield (sandbox := _check("sandbox", lambda: _sandbox(runner)))
    confined = sandbox.state != "FAIL"
    yield _check("memory", _memory)
    yield _check("compiler", lambda: _compiler(runner, confined))
    if matrix.device == "cuda":
        yield (gpu := _check("gpu", lambda: _gpu(runner)))
        if confined and gpu.state != "FAIL":
            yield _check("cuda", lambda: _cuda(runner))
    if runner.own:  # which needs no index and no disk
        yield (triage := _check("triage", lambda: _triage(runner, matrix)))
        if triage.state != "FAIL":
            yield _check("stand-ins", lambda: _stand_ins(runner, matrix))
        if triage.state != "FAIL" and matrix.device == "cuda":
            yield _check("templates", lambda: _templates(runner, matrix))
        return
    yield _check("pythons", lambda: _pythons(runner, matrix.python))
    yield (disk := _check("disk", lambda: _disk(runner, confined)))
    if confined and disk.state != "FAIL" and runner.pythons():
        yield _check("forks", lambda: _forks(runner))
    yield _check("index", lambda: _index(runner))


def fallbacks(runner: Runner) -> Iterator[str]:
    """What this runner does without from its start, for its log."""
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
    if disk.free() + disk.used() < INSTALL_ROOM:
        return (
            "FAIL",
            f"{disk.account()}: an install needs {INSTALL_ROOM // GB}; set COMPILE_TRIAGE_ENVIRONMENTS",
        )
    return "ok", disk.account()


def _forks(runner: Runner) -> tuple[State, str]:
    interpreter = runner.interpreters.find(runner.pythons()[-1])
    assert interpreter
    if check_fork(runner, runner.store.bare(interpreter)):
        return "ok", "a fork of a warm process gets a sandbox of its own, which passes the same test"
    return (
        "warn",
        "not in use, so each trial imports torch anew: they need nested user namespaces and /proc",
    )


def _triage(runner: Runner, matrix: Matrix) -> tuple[State, str]:
    torch = check_verdicts(runner, matrix)
    return (
        "ok",
        f"torch {torch} on {matrix.device}: Inductor passes a sound script, and a faulty backend is caught",
    )


def _stand_ins(runner: Runner, matrix: Matrix) -> tuple[State, str]:
    if check_stand_ins(runner, matrix):
        return "ok", "a pipeline's stand-in compiles, and gives eager's results"
    return "warn", "not checked: this interpreter lacks diffusers or transformers"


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
    if 0 < capability < OLDEST_FOR_TRITON:
        return "warn", f"{detail}; it is too old for Triton, so Inductor's trials get no answer"
    return "ok", detail


def _cuda(runner: Runner) -> tuple[State, str]:
    with runner.gpus.borrow() as gpu:
        choice.check_driver(runner.sandbox, gpu)
        lacks = choice.lacks_for_building(runner.sandbox, gpu)
    if lacks:
        return "warn", "; ".join(["the driver starts inside the sandbox", *lacks])
    return (
        "ok",
        f"the driver starts inside the sandbox, and AOTInductor has the toolkit in {gpu.files.toolkit}",
    )


def check_fork(runner: Runner, bare: Environment) -> bool:
    """Run the sandbox's self-test as a trial. False if that couldn't be a fork."""
    ours = [
        *FIXED_VARIABLES,
        *bare.contents().variables,
        "PYTHONHASHSEED",
        "OMP_WAIT_POLICY",
        recording.VARIABLE,
    ]
    with probe_command(ours) as command:
        script = f"import subprocess\nsubprocess.run({command!r}, check=True)"
        result = runner.trials.run(Experiment(script, {}, Cell(python="", device="cpu", packages={})), bare)
    run = result.observation.eager
    if not run or run.ended != "finished" or run.output:
        found = (
            "; ".join(run.output.splitlines())
            if run
            else result.observation.problem or result.observation.not_run
        )
        raise InfrastructureError(f"a trial failed the sandbox's self-test: {found}")
    return not result.fresh


def check_verdicts(runner: Runner, matrix: Matrix) -> str:
    """Try a sound script and a faulty backend on the runner's own build, and return its version."""
    assert runner.own
    runner.prepare_for(Matrix(device=matrix.device))
    judge = Judge("wrong-result", lambda failure: True)
    for what, script, expected in (("a sound script", SOUND, "good"), ("a faulty backend", FAULTY, "bad")):
        outcome = _clear_outcome(what, script.format(device=matrix.device), judge, runner, matrix)
        if outcome != expected:
            raise InfrastructureError(f"the trial of {what} should be {expected}, but was {outcome}")
    return runner.own.releases["torch"].version


def check_stand_ins(runner: Runner, matrix: Matrix) -> bool:
    """Compile a pipeline's stand-in on the runner's own build. False if that lacks the libraries."""
    script = PIPELINE.format(device=matrix.device)
    if not _has_libraries_for(script, runner):
        return False
    _clear_outcome("the stand-in for a pipeline", script, Judge(None, lambda failure: False), runner, matrix)
    return True


def check_gpu_templates(runner: Runner, matrix: Matrix) -> dict[str, Outcome]:
    """Each known failure that needs a GPU must either show on the runner's own build, or pass."""
    return {
        name: _clear_outcome(
            f"the template {name}",
            known.script,
            Judge(known.signature.kind, known.signature.describes, known.of_setup),
            runner,
            matrix,
        )
        for name, known in known_failures().items()
        if known.needs_gpu and known.script and _has_libraries_for(known.script, runner)
    }


def _has_libraries_for(script: str, runner: Runner) -> bool:
    assert runner.own
    return {*requirements_of(script).libraries, *extra_libraries(script)} <= runner.own.releases.keys()


def _clear_outcome(what: str, script: str, judge: Judge, runner: Runner, matrix: Matrix) -> Outcome:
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
