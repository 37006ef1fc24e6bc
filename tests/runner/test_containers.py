"""The sandbox inside restrictive containers, which the tests imitate with namespaces or a seccomp filter."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest

from tests.runner import test_sandbox as canaries
from tests.runner.test_sandbox import ATTEMPT, eventually, mark, printed, sleepers  # noqa: F401
from workers.errors import InfrastructureError
from workers.sandbox import landlock
from workers.sandbox.bubblewrap import Bubblewrap, Proc
from workers.sandbox.choice import LIMITS, check_confinement, choose_sandbox
from workers.sandbox.spec import SandboxSpec
from workers.schema.triage import Cell
from workers.search.executor import Experiment
from workers.settings import RunnerSettings
from workers.verdict.judge import error_in_eager

pytestmark = pytest.mark.slow
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root has other accounts")
with_landlock = pytest.mark.skipif(bool(landlock.why_unavailable()), reason=str(landlock.why_unavailable()))

# Each of these is the start of a command line.
UNSHARE = ["unshare", "--mount"] if os.geteuid() == 0 else ["unshare", "--mount", "--map-root-user"]
COVERED_PROC = [*UNSHARE, "sh", "-c", 'mount -n -t tmpfs tmpfs /proc/driver && exec "$@"', "sh"]
ORDINARY_USER = ["unshare", "--map-user=1000", "--map-group=1000"]
DOCKERS_CAPABILITIES = [
    "setpriv",
    "--bounding-set=-all,+chown,+dac_override,+fowner,+kill,+setuid,+setgid,+setfcap",
]
DENY = """
import errno, os, sys, pyseccomp as s
rules = s.SyscallFilter(s.ALLOW)
rules.add_rule(s.ERRNO(errno.ENOSYS), "clone3")
for call in ("clone", "unshare"):
    rules.add_rule(s.ERRNO(errno.EPERM), call, s.Arg(0, s.MASKED_EQ, 0x10000000, 0x10000000))
for call in sys.argv[1].split():
    rules.add_rule(s.ERRNO(errno.ENOSYS), call)
rules.load()
os.execvp(sys.argv[2], sys.argv[2:])
"""
NO_USER_NAMESPACES = [sys.executable, "-c", DENY, ""]
NOR_LANDLOCK = [sys.executable, "-c", DENY, "landlock_create_ruleset"]
NAMESPACES_SWITCHED_OFF = [  # the limit is that of the new user namespace, not the machine's
    *("unshare", "--map-root-user", "sh", "-c"),
    'echo 1 >/proc/sys/user/max_user_namespaces && exec "$@"',
    *("sh", *ORDINARY_USER),
]
REPORT = """
import json
from workers.errors import InfrastructureError
from workers.execution.doctor import check_fork
from workers.execution.runner import Runner
from workers.settings import RunnerSettings
runner = Runner(RunnerSettings.load())
try:
    runner.check()
    forks = check_fork(runner, runner.store.bare(runner.interpreters.find(runner.pythons()[-1])))
    print(json.dumps([runner.sandbox.name, forks, *runner.sandbox.shortcomings()]))
except InfrastructureError as error:
    print(json.dumps(str(error)))
"""


def started_in(*container):
    """Run the self-test in a container. Return its error, or the sandbox's name and whether it can fork."""
    variables = {**os.environ, "COMPILE_TRIAGE_ENVIRONMENTS": str(RunnerSettings.load().environments)}
    command = [*container, sys.executable, "-c", REPORT]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@as_root
def test_under_a_covered_proc_a_privileged_runner_has_the_whole_sandbox():
    assert started_in(*COVERED_PROC)[:2] == ["bubblewrap", True]


def test_under_a_covered_proc_an_ordinary_user_has_a_sandbox_without_one():
    name, forks, *shortcomings = started_in(*COVERED_PROC, *ORDINARY_USER)
    assert (name, forks) == ("bubblewrap", False)
    assert "part of /proc is covered" in shortcomings[-1]


@with_landlock
@pytest.mark.parametrize(
    ("container", "cause"),
    [(COVERED_PROC, "part of /proc is covered"), (NO_USER_NAMESPACES, "seccomp filter")],
)
def test_root_in_an_ordinary_container_gets_landlock(container, cause):
    name, forks, shortcoming = started_in(*container, *DOCKERS_CAPABILITIES)
    assert (name, forks) == ("Landlock", False)
    assert cause in shortcoming


@pytest.mark.parametrize(
    ("container", "causes"),
    [
        ([*ORDINARY_USER, *NO_USER_NAMESPACES], ["user namespaces are refused (a seccomp", "Landlock"]),
        (NOR_LANDLOCK, ["user namespaces are refused", "doesn't offer Landlock"]),
        (NAMESPACES_SWITCHED_OFF, ["user namespaces are refused", "No space left"]),
        (["unshare", "--map-root-user"], ["root can't become nobody"]),
    ],
)
def test_a_refusal_names_its_cause(container, causes):
    refusal = started_in(*container)
    assert [cause for cause in causes if cause not in refusal] == [], refusal


def test_a_broken_bubblewrap_is_not_blamed_on_the_machine(open_folder, monkeypatch):
    (open_folder / "bwrap").write_text("#!/bin/sh\necho 'Out of bubbles' >&2\nexit 1\n")
    (open_folder / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(open_folder))
    with pytest.raises(InfrastructureError, match=r"Out of bubbles \(user namespaces work here"):
        check_confinement(choose_sandbox("nobody"))


def test_without_a_proc_a_gpu_is_refused():
    with pytest.raises(InfrastructureError, match="start the runner as root"):
        Bubblewrap("nobody", Proc.NONE).run(["true"], SandboxSpec(devices=[Path("/dev/null")]), LIMITS)


@pytest.fixture
def under_landlock(make_runner, monkeypatch):
    if lack := landlock.why_unavailable():
        pytest.skip(lack)
    monkeypatch.setattr("workers.execution.runner.choose_sandbox", lambda user: landlock.Landlock("a test"))
    return make_runner


@pytest.fixture
def run_bare(under_landlock, monkeypatch):
    def run(script, **settings):
        runner = under_landlock(**settings)
        bare = runner.store.bare(runner.interpreters.find(runner.pythons()[-1]))
        experiment = Experiment(script, {}, Cell(python="", device="cpu", packages={}))
        monkeypatch.setattr(runner, "environment", lambda *_, **__: nullcontext(bare))
        return runner.observe(experiment, lambda work: None).observation

    return run


def test_the_canaries_of_bubblewrap_hold_under_landlock(run_bare, open_folder, mark):  # noqa: F811
    canaries.test_a_file_of_the_host_is_not_there(run_bare, open_folder)
    canaries.test_a_loopback_service_of_the_host_is_out_of_reach(run_bare)
    canaries.test_the_filter_leaves_only_the_system_calls_that_a_script_needs(run_bare)
    canaries.test_no_process_outlives_its_trial(run_bare, mark)
    canaries.test_a_forged_report_is_refused(run_bare)


def test_what_landlock_refuses_is_not_the_reporters_mistake(run_bare):
    # Like torch.save, the script reports the refusal with its own exception.
    seen = run_bare("import os\nif os.system('touch /tmp/model.pt'): raise RuntimeError('cannot be opened')")
    assert error_in_eager(seen) is None
    assert error_in_eager(seen.model_copy(update={"is_restricted": False})).type == "RuntimeError"


def test_under_landlock_the_hosts_sockets_and_processes_are_out_of_reach(run_bare, open_folder):
    path, abstract = str(open_folder / "socket"), f"\0{open_folder}"
    with socket.socket(socket.AF_UNIX) as named, socket.socket(socket.AF_UNIX) as unnamed:
        for listener, address in ((named, path), (unnamed, abstract)):
            listener.bind(address)
            listener.listen()
        Path(path).chmod(0o777)
        script = f"""import os, socket{ATTEMPT}
attempt(lambda: socket.socket(socket.AF_UNIX).connect({path!r}))
attempt(lambda: socket.socket(socket.AF_UNIX).connect({abstract!r}))
attempt(lambda: socket.socketpair(type=socket.SOCK_DGRAM))
attempt(lambda: socket.socket(type=socket.SOCK_DGRAM))
attempt(lambda: os.kill({os.getpid()}, 0))
attempt(lambda: open("/proc/{os.getpid()}/cmdline"))
attempt(lambda: open(os.environ["PYTHONPATH"] + "/canary", "w"))
attempt(lambda: os.listdir("/tmp"))
attempt(lambda: os.listdir("/dev/shm"))
"""
        assert printed(run_bare(script)) == ["refused"] * 9


def test_under_landlock_trials_have_accounts_of_their_own_and_leave_nothing(run_bare, mark):  # noqa: F811
    with ThreadPoolExecutor() as threads:
        threads.submit(
            run_bare, f"import os\nos.system('mkdir ~/.cache && touch /dev/shm/{mark} && sleep {mark}')"
        )
        try:
            assert eventually(lambda: sleepers(mark))
            [other] = sleepers(mark)
            folder = other.cwd()
            script = f"""import os{ATTEMPT}
attempt(lambda: os.kill({other.pid}, 0))
attempt(lambda: os.listdir({folder!r}))
attempt(lambda: open("/dev/shm/{mark}"))
print(os.getuid() in (0, {other.uids().real}))
"""
            assert printed(run_bare(script)) == ["refused", "refused", "refused", "False"]
        finally:
            for sleeper in sleepers(mark):
                sleeper.kill()
    assert not Path(folder).exists() and not Path("/dev/shm", mark).exists()


@pytest.mark.parametrize("name", ["memory", "scratch disk", "process"])
def test_under_landlock_a_cap_ends_the_trial_by_name(run_bare, name):
    script, settings = canaries.HOGS[name]
    assert (
        run_bare(f"{script}\nimport time\ntime.sleep(60)", **settings).not_run == f"{name.split()[-1]}-limit"
    )


@with_landlock
def test_under_landlock_no_process_outlives_a_killed_runner(mark):  # noqa: F811
    program = f"""
from workers.sandbox.landlock import *
Landlock("a test").run(["sh", "-c", "setsid sleep {mark} & wait"], SandboxSpec(), Limits(seconds=600))
"""
    with subprocess.Popen([sys.executable, "-c", program], start_new_session=True) as runner:
        started = eventually(lambda: sleepers(mark))
        os.killpg(runner.pid, signal.SIGKILL)
    assert started
    assert eventually(lambda: not sleepers(mark))


@with_landlock
def test_under_landlock_a_gpus_trial_can_name_its_threads_and_read_no_ones_variables():
    script = f"printf name >/proc/self/task/$$/comm && cat /proc/$$/comm; cat /proc/{os.getpid()}/environ"
    with_a_device = SandboxSpec(devices=[Path("/dev/null")])
    assert landlock.Landlock("a test").run(["sh", "-c", script], with_a_device, LIMITS).stdout == b"name\n"


@with_landlock
def test_landlock_is_refused_where_a_canary_does_not_hold(monkeypatch):
    monkeypatch.setattr(landlock, "SYSTEM_FILES", ["/"])
    with pytest.raises(InfrastructureError, match="sees the host's files; it sees other processes"):
        check_confinement(landlock.Landlock("a test"))


@pytest.mark.torch
def test_torch_compiles_under_landlock(runner, python, request):
    """Reuse the usual environment's packages, to avoid installing torch for another interpreter."""
    confined = request.getfixturevalue("under_landlock")()
    interpreter = confined.interpreters.find(python)
    if not interpreter:
        pytest.skip(f"no Python {python} is open to all users")
    script = "import torch\ntorch.compile(torch.sin, backend='aot_eager')(torch.ones(4))"
    cell = Cell(python=python, device="cpu", packages={"torch": "2.6.0"})
    with runner.environment(cell, print, inductor=False) as usual:
        bare = confined.store.bare(interpreter)
        mounts = {**bare.mounts, "/packages": next(usual.folder.glob("venv/lib/*/site-packages"))}
        environment = replace(bare, mounts=mounts, sources=("/packages",), has_torch=True)
        seen = confined.trials.run(Experiment(script, {}, cell), environment).observation
    assert (seen.compiled.graphs, seen.comparison.result) == (1, "identical")
