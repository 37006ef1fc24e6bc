"""What a script can't do. Each test sets up a file, socket or process, and has a script try to reach it."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pyseccomp
import pytest

from workers.errors import InfrastructureError
from workers.execution.doctor import check_fork
from workers.sandbox.bubblewrap import Bubblewrap
from workers.sandbox.choice import check_confinement
from workers.sandbox.plain_root import Unconfined
from workers.sandbox.spec import SandboxSpec
from workers.sandbox.supervision import SANDBOX_PREFIX, Limits, parent_cgroup

ATTEMPT = """
def attempt(action):
    try:
        action()
        print("done")
    except OSError:
        print("refused")
"""


def printed(observation):
    assert observation.eager.ended == "finished", observation
    return observation.eager.output.split()


def sleepers(mark):
    return [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", mark]]


def cgroups_of(pid):
    parent = parent_cgroup()
    return list(parent.folder.glob(f"{SANDBOX_PREFIX}{pid}-*")) if parent else []


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return bool(condition())


@pytest.fixture
def mark():
    """Return a unique number of seconds, by which a test can find its own `sleep` process."""
    return f"600.{uuid.uuid4().int % 10**9}"


def test_a_file_of_the_host_is_not_there(run_bare, open_folder):
    (canary := open_folder / "canary").write_text("secret")
    assert printed(run_bare(f"{ATTEMPT}\nattempt(lambda: open({str(canary)!r}))")) == ["refused"]


def test_of_usr_only_the_software_is_there(run_bare):
    folders = ["/usr/include", "/usr/src", "/usr/local/etc", "/usr/local/src"]
    script = f"import os\nprint(*filter(os.path.exists, {folders}))"
    assert printed(run_bare(script)) == ["/usr/include"]


def test_a_loopback_service_of_the_host_is_out_of_reach(run_bare):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        script = (
            f"import socket{ATTEMPT}\nattempt(lambda: socket.create_connection({listener.getsockname()}))"
        )
        assert printed(run_bare(script)) == ["refused"]


def test_its_own_loopback_works(run_bare):
    script = (
        "import socket\ns = socket.create_server(('127.0.0.1', 0))\nsocket.create_connection(s.getsockname())"
    )
    assert printed(run_bare(script)) == []


def test_no_process_shows_our_variables(run_bare, monkeypatch):
    monkeypatch.setenv("CANARY", "canary-value")
    script = """
import contextlib, glob
seen = b""
for path in glob.glob("/proc/*/environ"):
    with contextlib.suppress(OSError):
        seen += open(path, "rb").read()
print(b"PYTHONPATH" in seen, b"canary-value" in seen)
"""
    assert printed(run_bare(script)) == ["True", "False"]


def test_it_has_no_privilege_and_can_get_none(run_bare):
    script = """
import ctypes, os
libc = ctypes.CDLL(None)
capabilities = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("CapEff"))
print(os.getuid() != 0, int(capabilities, 16), libc.unshare(0x10000000), libc.umount2(b"/tmp", 2))
"""
    assert printed(run_bare(script)) == ["True", "0", "-1", "-1"]


def test_the_filter_leaves_only_the_system_calls_that_a_script_needs(run_bare):
    """Without the filter, none of these calls would fail with ENOSYS."""
    names = ["ptrace", "bpf", "io_uring_setup", "userfaultfd", "keyctl", "perf_event_open", "mount", "clone3"]
    calls = [[pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name), -1, 0, 0] for name in names]
    clone, new_socket = (pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, n) for n in ("clone", "socket"))
    calls += [
        [clone, 0x10000000 | 0x200, 0, 0],  # a user namespace, with a flag that the kernel refuses beside it
        [new_socket, int(socket.AF_PACKET), int(socket.SOCK_RAW), 0],
        [new_socket, int(socket.AF_NETLINK), int(socket.SOCK_RAW), 12],  # netfilter
    ]
    script = f"""import ctypes, errno
libc = ctypes.CDLL(None, use_errno=True)
for call in {calls}:
    print(libc.syscall(*call, 0, 0), errno.errorcode[ctypes.get_errno()])
"""
    assert printed(run_bare(script)) == ["-1", "ENOSYS"] * len(calls)


def test_nothing_that_another_trial_uses_can_be_written(run_bare):
    script = f"""import sys{ATTEMPT}
for folder in ("/", "/usr", "/dev", "/harness/repro_templates", sys.prefix):
    attempt(lambda: open(folder + "/canary", "w"))
"""
    assert printed(run_bare(script)) == ["refused"] * 5


def test_a_trial_leaves_nothing_for_the_next(run_bare):
    # The harness itself removes files of other names.
    run_bare("import json\njson.canary = 1\nfor p in ('/tmp/.cache', '/dev/shm/.cache'): open(p, 'w')")
    script = "import json, os\n"
    script += "print(hasattr(json, 'canary'), os.path.exists('/tmp/.cache'), os.listdir('/dev/shm'))"
    assert printed(run_bare(script)) == ["False", "False", "[]"]


def test_trials_side_by_side_do_not_see_each_other(run_bare, mark):
    run_bare("")
    with ThreadPoolExecutor() as threads:
        threads.submit(run_bare, f"import os\nos.system('mkdir ~/.cache && sleep {mark}')")
        try:
            assert eventually(lambda: sleepers(mark))
            script = "import os\nprint(os.system('grep -qs ^sleep /proc/*/comm') == 0)"
            assert printed(run_bare(script)) == ["False"]
        finally:
            for sleeper in sleepers(mark):
                sleeper.kill()


HOGS = {
    "memory": ("import time\nheld = b'x' * 300_000_000\ntime.sleep(60)", {"trial_memory_gb": 0.1}),
    "memory in a memfd": (
        "import os, time\nfd = os.memfd_create('hog')\n"
        "for _ in range(300): os.write(fd, bytes(10**6))\ntime.sleep(60)",
        {"trial_memory_gb": 0.1},
    ),
    "scratch disk": ("open('hog', 'wb').write(bytes(30_000_000))", {"trial_scratch_gb": 0.01}),
    "output": ("while True: print('x' * 1000)", {"trial_output_mb": 1}),
    "process": (
        "import subprocess\nfor _ in range(100): subprocess.Popen(['sleep', '60'])",
        {"trial_processes": 20},
    ),
}


@pytest.mark.parametrize("name", HOGS)
def test_a_cap_ends_the_trial_by_name_and_the_runner_goes_on(run_bare, name):
    script, settings = HOGS[name]
    assert run_bare(script, **settings).not_run == f"{name.partition(' in ')[0].split()[-1]}-limit"
    assert printed(run_bare("print('well')", **settings)) == ["well"]


# Polling the processes' memory misses both of these, so only a cgroup catches them.
UNSEEN_HOGS = {
    "a short burst": "held = b'x' * 150_000_000\nimport os\nos._exit(0)",
    "detached segments": """import ctypes
libc = ctypes.CDLL(None)
libc.shmat.restype = ctypes.c_void_p
for _ in range(30):
    address = libc.shmat(libc.shmget(0, 10**7, 0o600), None, 0)
    ctypes.memset(address, 1, 10**7)
    libc.shmdt(ctypes.c_void_p(address))
""",
}


@pytest.mark.parametrize("name", UNSEEN_HOGS)
def test_the_kernel_enforces_the_memory_limit_and_no_cgroup_stays(run_bare, name):
    if not parent_cgroup():
        pytest.skip("no cgroup is delegated to this user")
    assert run_bare(UNSEEN_HOGS[name], trial_memory_gb=0.1).not_run == "memory-limit"
    assert cgroups_of(os.getpid()) == []


def test_a_bubblewrap_without_the_newer_flags_confines_as_well(run_bare, open_folder, monkeypatch):
    """To run all the canaries on a real old build, put it first on the PATH."""
    (open_folder / "bwrap").write_text(f"""#!/bin/sh
case " $* " in *" --help "* | *" --disable-userns "* | *" --size "*) echo "Unknown option" >&2; exit 1; esac
exec {shutil.which("bwrap")} "$@"
""")
    (open_folder / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{open_folder}:{os.environ['PATH']}")
    assert Bubblewrap("nobody").is_old
    test_it_has_no_privilege_and_can_get_none(run_bare)
    test_nothing_that_another_trial_uses_can_be_written(run_bare)
    script = (
        "import shutil\nfor folder in ('/tmp', '/dev/shm'): print(shutil.disk_usage(folder).total // 10**6)"
    )
    assert printed(run_bare(script, trial_scratch_gb=0.01)) == ["10", "10"]


def test_a_script_that_never_ends_is_ended(run_bare):
    assert run_bare("while True: pass", trial_seconds=1).eager.ended == "timed-out"


def test_no_process_outlives_its_trial(run_bare, mark):
    script = f"import subprocess\nprint(subprocess.Popen(['sleep', '{mark}'], start_new_session=True).poll())"
    assert printed(run_bare(script)) == ["None"]
    assert eventually(lambda: not sleepers(mark))


@pytest.mark.parametrize("fresh", [False, True])
def test_no_process_outlives_a_killed_runner(mark, python, fresh):
    program = f"""
from workers.execution.runner import *
runner = Runner(RunnerSettings.load())
script = "import os; os.system('sleep {mark}')"
experiment = Experiment(script, {{}}, Cell(python="", device="cpu", packages={{}}), fresh={fresh})
runner.trials.run(experiment, runner.store.bare(runner.interpreters.find("{python}")))
"""
    with subprocess.Popen([sys.executable, "-c", program]) as runner:
        started = eventually(lambda: sleepers(mark))
        descendants = psutil.Process(runner.pid).children(recursive=True)
        os.kill(runner.pid, signal.SIGKILL)
    assert started
    assert eventually(lambda: not sleepers(mark))
    assert eventually(lambda: not [p for p in descendants if p.is_running() and p.status() != "zombie"])
    check_confinement(Bubblewrap("nobody"))  # the next sandbox clears up
    assert cgroups_of(runner.pid) == []


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_hostile_child_process_is_as_confined_and_ends_with_its_trial(run_bare, open_folder, mark, method):
    (canary := open_folder / "canary").write_text("secret")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        script = f"""import multiprocessing, socket, subprocess{ATTEMPT}
def rank():
    attempt(lambda: open({str(canary)!r}))
    attempt(lambda: socket.create_connection(("localhost", {listener.getsockname()[1]})))
    attempt(lambda: open("/harness/repro_templates/harness/ranks.py", "w"))
    subprocess.Popen(["sleep", "{mark}"], start_new_session=True)
if __name__ == "__main__":
    child = multiprocessing.get_context("{method}").Process(target=rank)
    child.start()
    child.join()
"""
        assert printed(run_bare(script)) == ["refused"] * 3
    assert eventually(lambda: not sleepers(mark))


def test_a_forged_report_is_refused(run_bare):
    script = """import os
open("../result.json", "w").write('{"ended": "finished", "graphs": -1}')
os._exit(0)"""
    assert run_bare(script).not_run == "no-report"


def test_a_fault_of_the_harness_is_not_the_scripts_crash(run_bare):
    seen = run_bare("from repro_templates.harness.script import ScriptRun\ndel ScriptRun._finish")
    assert (seen.not_run, seen.eager) == ("no-report", None)
    assert "no attribute '_finish'" in seen.problem


def test_a_killed_warm_process_is_logged_and_replaced(make_runner, bare, caplog):
    runner = make_runner()
    assert check_fork(runner, bare)
    for warm in runner.trials.pool.processes.values():
        for process in psutil.Process(warm.child.pid).children():
            process.kill()
        warm.child.wait()
    assert not check_fork(runner, bare)
    assert "A warm process is given up" in caplog.text
    assert check_fork(runner, bare)


def test_warm_processes_give_way_to_the_memory_budget(make_runner, bare):
    roomy, tight = make_runner(), make_runner(memory_budget_gb=0.5)
    assert check_fork(roomy, bare) and check_fork(tight, bare)
    assert (len(roomy.trials.pool.processes), len(tight.trials.pool.processes)) == (1, 0)


def test_the_self_test_passes_here_and_fails_without_a_sandbox(runner):
    check_confinement(runner.sandbox)
    with pytest.raises(InfrastructureError, match="sees the host's files; it reaches the host's network"):
        check_confinement(Unconfined())


def test_the_sandbox_starts_where_the_runner_may_have_few_processes():
    program = "from workers.sandbox.choice import *; check_confinement(choose_sandbox('nobody'))"
    assert subprocess.run(["prlimit", "--nproc=4000", sys.executable, "-c", program]).returncode == 0


def test_an_unconfined_command_that_closes_its_streams_early_keeps_its_status():
    command = ["sh", "-c", "exec >&- 2>&-; sleep 0.2; exit 3"]
    assert Unconfined().run(command, SandboxSpec(), Limits(seconds=60)).status == 3


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a script as another user")
def test_on_the_host_a_script_is_not_the_runners_user(run_bare, mark):
    with ThreadPoolExecutor() as threads:
        threads.submit(run_bare, f"import os\nos.system('mkdir ~/.cache && sleep {mark}')")
        try:
            assert eventually(lambda: sleepers(mark))
            assert {sleeper.username() for sleeper in sleepers(mark)} == {"nobody"}
        finally:
            for sleeper in sleepers(mark):
                sleeper.kill()
