"""What a runner needs of its machine, checked one by one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from workers import rehearsal
from workers.environments.disk import GB
from workers.environments.store import INSTALL_ROOM
from workers.errors import BrokenRunnerError
from workers.hub.settings import OFF
from workers.messages import Matrix
from workers.runner import Runner
from workers.sandbox import self_test
from workers.sandbox.cgroups import parent_cgroup

State = Literal["ok", "warn", "FAIL"]

OLD_BUBBLEWRAP = (
    "this bubblewrap is older than 0.8, so mount and unshare cap the scratch disk and forbid user namespaces"
)
NO_CGROUP = (
    "no cgroup is delegated, so a trial's memory is only measured, twice a second: start the runner with "
    "its systemd unit, or under `systemd-run --scope -p Delegate=yes`"
)


@dataclass(frozen=True)
class Check:
    name: str
    state: State
    detail: str


def examine(runner: Runner, matrix: Matrix) -> Iterator[Check]:
    yield (sandbox := _check("sandbox", lambda: _sandbox(runner)))
    confined = sandbox.state != "FAIL"
    yield _check("memory", _memory)
    yield _check("compiler", lambda: _compiler(runner, confined))
    if matrix.device == "cuda":
        yield _check("gpu", lambda: _gpu(runner))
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
    if runner.sandbox.is_old:
        yield OLD_BUBBLEWRAP
    if not parent_cgroup():
        yield NO_CGROUP
    if not runner.trials.forks:
        yield "warm processes are switched off, so each trial imports torch anew"
    if runner.hub.settings.hub_url == OFF:
        yield "the hub is switched off, so stand-ins are built without their models' configs"


def _check(name: str, probe: Callable[[], tuple[State, str]]) -> Check:
    try:
        return Check(name, *probe())
    except BrokenRunnerError as error:
        return Check(name, "FAIL", str(error))


def _sandbox(runner: Runner) -> tuple[State, str]:
    self_test.check_confinement(runner.sandbox)
    detail = "bubblewrap confines a script: not root, and no file, socket, process or variable of the host"
    return "ok", f"{detail}; {OLD_BUBBLEWRAP}" if runner.sandbox.is_old else detail


def _memory() -> tuple[State, str]:
    if parent_cgroup():
        return "ok", "each trial gets a cgroup, by which the kernel enforces its limit"
    return "warn", NO_CGROUP


def _compiler(runner: Runner, confined: bool) -> tuple[State, str]:
    if not confined:
        return "warn", "not checked: it is tried inside the sandbox"
    self_test.check_compiler(runner.sandbox)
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
    if rehearsal.check_fork(runner, runner.store.bare(interpreter)):
        return "ok", "a fork of a warm process gets a sandbox of its own, which passes the same test"
    return "warn", "not in use, so each trial imports torch anew: they need nested user namespaces"


def _triage(runner: Runner, matrix: Matrix) -> tuple[State, str]:
    torch = rehearsal.check_verdicts(runner, matrix)
    return (
        "ok",
        f"torch {torch} on {matrix.device}: Inductor passes a sound script, and a faulty backend is caught",
    )


def _stand_ins(runner: Runner, matrix: Matrix) -> tuple[State, str]:
    if rehearsal.check_stand_ins(runner, matrix):
        return "ok", "a pipeline's stand-in compiles, and gives eager's results"
    return "warn", "not checked: this interpreter lacks diffusers or transformers"


def _templates(runner: Runner, matrix: Matrix) -> tuple[State, str]:
    outcomes = rehearsal.check_gpu_templates(runner, matrix)
    words = {"bad": "shows its failure", "good": "passes on this torch"}
    return "ok", "; ".join(f"{name} {words[outcome]}" for name, outcome in outcomes.items())


def _index(runner: Runner) -> tuple[State, str]:
    releases = runner.releases("torch")
    if not releases:
        return "FAIL", "it has no release of torch for this machine: set COMPILE_TRIAGE_INDEX_URL"
    return "ok", f"{len(releases)} releases of torch, {releases[0].version} to {releases[-1].version}"


def _gpu(runner: Runner) -> tuple[State, str]:
    names = ", ".join(gpu.name for gpu in runner.gpus.in_service)
    return "ok", f"{names}; the driver runs builds up to CUDA {runner.gpus.cuda}"
