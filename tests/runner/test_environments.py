import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.runner.package_index import PackageIndex
from workers.environments.disk_cache import digest_parts, size_of
from workers.environments.installer import InstallError
from workers.environments.interpreters import Interpreter
from workers.environments.releases import PYTORCH_INDEX, AvailableReleases, PyTorchIndex, configured_index
from workers.errors import InfrastructureError
from workers.sandbox.gpus import GpuSupport
from workers.schema.triage import Cell
from workers.search.executor import Experiment
from workers.settings import RunnerSettings
from workers.sweep.shared_executor import SweepExecutor, Uninstallable

MB = 10**6
SAFETENSORS = "safetensors-1.0-py3-none-any.whl"


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr("workers.errors.PAUSES", (0, 0))
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")


@pytest.fixture
def new_index():
    indexes = []
    yield lambda: indexes.append(PackageIndex()) or indexes[-1]
    for index in indexes:
        index.server.shutdown()


@pytest.fixture
def index(new_index):
    index = new_index()
    for version, day in (("2.4.0", "2024-07-01"), ("2.5.0", "2024-10-01"), ("2.6.0", "2025-02-01")):
        index.add("torch", version, day, ["sympy", "triton"], size=20 * MB)
    index.add("setuptools", "60.0", "2020-01-01")
    for name in ("numpy", "sympy", "safetensors"):
        index.add(name, "1.0", "2020-01-01")
        index.add(name, "2.0", "2025-01-01")
    index.add("diffusers", "0.25.0", "2024-01-01", ["safetensors"])
    return index


@pytest.fixture
def machine(make_runner, index, open_folder):
    def make(**settings):
        runner = make_runner(index_url=index.url, environments=open_folder, **settings)
        runner.check()
        return runner

    return make


@pytest.fixture
def cell(python):
    return lambda torch, **more: Cell(python=python, device="cpu", packages={"torch": torch, **more})


def installed(runner, cell):
    with runner.environment(cell, lambda work: None, inductor=False) as environment:
        found = environment.folder.glob("venv/lib/*/site-packages/*.dist-info")
        return dict(path.name.removesuffix(".dist-info").split("-") for path in found)


def on_disk(runner):
    return [cell.packages["torch"] for cell in runner.store.cells().values()]


def test_dependencies_are_of_the_releases_date_and_a_cpu_gets_no_triton(machine, cell):
    assert installed(machine(), cell("2.5.0")) == {
        "torch": "2.5.0",
        "numpy": "1.0",
        "sympy": "1.0",
        "setuptools": "60.0",
    }
    assert installed(machine(), cell("2.6.0"))["sympy"] == "2.0"


def test_an_old_library_gets_its_own_dependencies_and_torch_keeps_its_own(machine, cell):
    found = installed(machine(), cell("2.6.0", diffusers="0.25.0"))
    assert (found["safetensors"], found["sympy"]) == ("1.0", "2.0")


def test_a_librarys_extra_is_installed_where_the_index_has_it(machine, cell, index):
    assert "ftfy" not in installed(machine(), cell("2.5.0", diffusers="0.25.0"))
    index.add("ftfy", "6.0", "2025-06-01")
    assert "ftfy" in installed(machine(), cell("2.6.0", diffusers="0.25.0"))


def test_a_library_on_top_of_torch_does_not_cost_another_torch(machine, cell):
    runner = machine()
    installed(runner, cell("2.6.0"))
    before = runner.disk.used()
    installed(runner, cell("2.6.0", diffusers="0.25.0"))
    assert runner.disk.used() - before < 5 * MB


def test_the_least_recently_used_goes_and_its_disk_is_freed(machine, cell):
    runner = machine()
    for version in ("2.4.0", "2.5.0", "2.4.0"):
        installed(runner, cell(version))
    runner.disk.budget = runner.disk.used() + 10 * MB
    installed(runner, cell("2.6.0"))
    assert on_disk(runner) == ["2.4.0", "2.6.0"]
    assert runner.disk.used() <= runner.disk.budget
    assert installed(runner, cell("2.5.0"))["torch"] == "2.5.0"


def test_an_environment_in_use_is_never_evicted(machine, cell):
    runner = machine(disk_budget_gb=0.001)
    with runner.environment(cell("2.4.0"), lambda work: None, inductor=False):
        installed(runner, cell("2.5.0"))
        installed(runner, cell("2.6.0"))
        assert on_disk(runner) == ["2.4.0", "2.6.0"]


def test_two_jobs_that_want_one_environment_build_it_once(machine, cell):
    runners, builds = [machine(), machine()], []
    for runner in runners:
        install = runner.store.installer.install
        runner.store.installer.install = lambda *arguments, install=install: builds.append(
            install(*arguments)
        )
    with ThreadPoolExecutor() as threads:
        found = list(threads.map(installed, runners, [cell("2.6.0")] * 2))
    assert (len(builds), found[0]) == (1, found[1])


def test_a_kill_in_mid_install_leaves_nothing_half_made(machine, cell, index, open_folder, python):
    downloading, killed = threading.Event(), threading.Event()
    index.before_download = lambda: (downloading.set(), killed.wait(60))
    variables = {"COMPILE_TRIAGE_INDEX_URL": index.url, "COMPILE_TRIAGE_ENVIRONMENTS": str(open_folder)}
    command = [sys.executable, "-m", "bot.cli", "environments", "prepare", "--versions", "torch=2.6.0"]
    with subprocess.Popen(
        [*command, "--python", python], env=os.environ | variables, start_new_session=True
    ) as job:
        assert downloading.wait(60)
        os.killpg(job.pid, signal.SIGKILL)
    killed.set()
    runner = machine()
    assert list(runner.disk.ready.iterdir()) == []
    assert installed(runner, cell("2.6.0"))["torch"] == "2.6.0"


def test_a_release_that_cannot_be_installed_is_a_reason_and_leaves_nothing(machine, cell, index):
    index.add("torch", "2.7.0", "2025-04-01", ["nowhere"])
    runner = machine()
    problem = runner.observe(Experiment("", {}, cell("2.7.0")), lambda work: None).observation.problem
    assert problem.startswith("could not be installed:") and "nowhere" in problem
    assert on_disk(runner) == []


def test_a_python_that_dynamo_did_not_know_yet_is_not_installed(machine, cell, index):
    index.add("torch", "2.0.1", "2023-05-01")
    with pytest.raises(InstallError, match=r"torch 2.0.1 doesn't support Python 3.11"):
        installed(machine(), cell("2.0.1").model_copy(update={"python": "3.11"}))


def test_only_usable_releases_are_listed(machine, index):
    index.add("torch", "1.13.1", "2022-12-01")
    index.add("torch", "2.7.0rc1", "2025-03-01")
    index.add("torch", "2.8.0", "2025-08-01", tag="cp311-cp311-win_amd64")
    assert [release.version for release in machine().releases("torch")] == ["2.4.0", "2.5.0", "2.6.0"]


def test_pytorchs_own_builds_and_nightlies_come_from_their_indexes(machine, cell, new_index):
    builds, nightly = new_index(), new_index()
    builds.add("torch", "2.5.0+cpu", requires=["sympy"])
    builds.add("sympy", "9.0")
    nightly.add("torch", "2.7.0.dev20250105+cpu", requires=["sympy"])
    runner = machine(torch_index_urls=builds.url, nightly_index_url=nightly.url)
    found = installed(runner, cell("2.5.0"))
    assert (found["torch"], found["sympy"]) == ("2.5.0+cpu", "1.0")
    found = installed(runner, cell("2.7.0.dev20250105"))
    assert (found["torch"], found["sympy"]) == ("2.7.0.dev20250105+cpu", "2.0")


@pytest.mark.parametrize(("cuda", "build"), [(None, "cpu"), (11, "cu118"), (12, "cu124"), (13, "cu124")])
def test_the_build_is_the_stable_one_if_the_driver_can_run_it(machine, new_index, cuda, build):
    builds = new_index()
    for label in ("cpu", "cu118", "cu124", "cu126", "cu130"):
        builds.add("torch", f"2.6.0+{label}")
    runner = machine(torch_index_urls=builds.url)
    runner.offers.refresh(cuda and GpuSupport(cuda, frozenset([8.0])))
    assert runner.releases("torch")[-1].build == build
    assert ("2.5.0" in [release.version for release in runner.releases("torch")]) == (cuda != 11)


@pytest.mark.parametrize(
    ("capability", "builds"),
    [(7.0, ["cu126", "cu128", "cu126"]), (9.0, ["cu126", "cu128", "cu130"]), (12.0, ["cu128", "cu130"])],
)
def test_the_build_has_kernels_for_the_gpu(machine, new_index, capability, builds):
    index = new_index()
    for version, labels in {
        "2.6.0": ["cu126"],
        "2.9.0": ["cu126", "cu128", "cu130"],
        "2.11.0": ["cu126", "cu128", "cu130", "cu132"],
    }.items():
        for label in labels:
            index.add("torch", f"{version}+{label}")
    runner = machine(torch_index_urls=index.url)
    runner.offers.refresh(GpuSupport(13, frozenset([capability])))
    assert [release.build for release in runner.releases("torch") if release.build] == builds


def test_torchvision_from_pytorchs_indexes_is_of_torchs_date(machine, cell, index, new_index):
    builds, nightly = new_index(), new_index()
    builds.add("torch", "2.5.0+cpu")
    nightly.add("torch", "2.7.0.dev20250105+cpu")
    for version, day in (("0.20.0", "2024-10-01"), ("0.21.0", "2025-02-01")):
        index.add("torchvision", version, day, ["torch"])
        builds.add("torchvision", f"{version}+cpu", requires=["torch"])
    for sweep in ("05", "06"):
        nightly.add("torchvision", f"0.22.0.dev202501{sweep}+cpu", requires=["torch"])
    runner = machine(torch_index_urls=builds.url, nightly_index_url=nightly.url)
    cells = [
        cell(torch).model_copy(update={"companions": ["torchvision"]})
        for torch in ("2.5.0", "2.7.0.dev20250105")
    ]
    assert [installed(runner, each)["torchvision"] for each in cells] == [
        "0.20.0+cpu",
        "0.22.0.dev20250105+cpu",
    ]


def test_a_release_candidate_is_never_taken_for_the_release_or_for_its_next_spin(
    machine, cell, index, new_index
):
    def source_after(text, spin=None):
        (spin or index).add("torch", "2.7.0", "2025-04-01", more={"torch/spin.py": text})
        runner = machine()
        if spin:
            assert runner.offers.add_candidate("torch", "2.7.0", spin.url).version == "2.6.0"
        with runner.environment(cell("2.7.0"), print, inductor=False) as built:
            return next(built.folder.glob("venv/lib/*/site-packages/torch/spin.py")).read_text()

    assert [source_after("1", new_index()), source_after("2", new_index()), source_after("3")] == [
        "1",
        "2",
        "3",
    ]


def test_pytorchs_indexes_are_the_default_only_beside_pypi():
    def indexes(general):
        offers = AvailableReleases.of(
            RunnerSettings(index_url=general, torch_index_urls=None, nightly_index_url=None)
        )
        return [index.url for index in [*offers.torch_indexes, offers.nightly_index] if index]

    assert indexes("https://pypi.org/simple") == [PYTORCH_INDEX, f"{PYTORCH_INDEX}/nightly"]
    assert indexes("https://mirror.example/simple") == []


def test_each_of_pytorchs_builds_is_installed_from_its_own_folder(new_index):
    top = new_index()
    for label in ("cpu", "cu126", "rocm6.2"):
        top.add("torch", f"2.6.0+{label}")
    assert [each.index_url for each in PyTorchIndex(top.url).releases("torch")] == [
        f"{top.url}/cpu",
        f"{top.url}/cu126",
    ]


def test_pytorchs_index_is_done_without_only_where_the_machine_never_reached_it(index):
    reached = PyTorchIndex(index.url)
    index.add("torch", "2.6.0+cpu")
    index.faults["torch"] = [503] * 5
    with pytest.raises(InfrastructureError, match="HTTP 503"):
        reached.releases("torch")
    assert [release.build for release in reached.releases("torch")] == ["cpu"]
    index.server.shutdown()
    index.server.server_close()
    assert PyTorchIndex(index.url).releases("torch") == []
    with pytest.raises(InfrastructureError, match="ConnectionError"):
        reached.releases("torch")


def test_a_list_of_releases_is_asked_for_again(machine, index):
    index.faults["torch"] = [503, 429]
    assert len(machine().releases("torch")) == 3


def test_an_index_that_is_down_is_named_without_its_password(make_runner, index):
    index.server.shutdown()
    index.server.server_close()
    with pytest.raises(InfrastructureError, match="the package index") as raised:
        make_runner(index_url=index.url.replace("//", "//me:hunter2@")).releases("torch")
    assert "hunter2" not in str(raised.value)


def test_pips_index_is_the_machines(monkeypatch, tmp_path):
    for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL", "PIP_CONFIG_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "pip").mkdir()
    (tmp_path / "pip/pip.conf").write_text("[global]\nindex-url = https://mirror.example/a%20b\n")
    assert configured_index() == "https://mirror.example/a%20b"


def test_the_command_prepares_lists_and_prunes(index, open_folder):
    def command(*arguments):
        variables = {"COMPILE_TRIAGE_INDEX_URL": index.url, "COMPILE_TRIAGE_ENVIRONMENTS": str(open_folder)}
        line = [sys.executable, "-m", "bot.cli", "environments", *arguments]
        return subprocess.run(
            line, env=os.environ | variables, capture_output=True, text=True, check=True
        ).stdout

    assert "Ready: torch 2.6.0" in command("prepare", "--versions", "torch=2.5.0,2.6.0")
    assert "torch 2.5.0" in command("list")
    command("prune", "--keep-gb", "0")
    assert "torch" not in command("list")


def test_an_install_into_a_full_cache_walks_no_environment_that_stays(machine, cell, monkeypatch):
    runner = machine()
    for version in ("2.4.0", "2.5.0"):
        installed(runner, cell(version))
    runner.disk.budget = runner.disk.used() + 10 * MB
    staying, seen, lstat = runner.disk.by_last_use()[-1], [], os.lstat
    monkeypatch.setattr(os, "lstat", lambda path, **options: seen.append(str(path)) or lstat(path, **options))
    installed(runner, cell("2.6.0"))
    assert on_disk(runner) == ["2.5.0", "2.6.0"]
    assert any("torch-2.6.0" in path and "site-packages" in path for path in seen)
    assert not any(path.startswith(f"{staying}/") for path in seen)


def test_the_recorded_sizes_add_up_to_what_a_walk_finds(machine, cell):
    runner = machine()
    for each in (cell("2.4.0"), cell("2.5.0"), cell("2.5.0", diffusers="0.25.0")):
        installed(runner, each)
    with runner.disk.building():
        runner.disk.evict(runner.disk.by_last_use()[0])
    (runner.disk.root / "anything else").write_bytes(os.urandom(5 * MB))
    # Bytecode that two environments share may count twice.
    bytecode = size_of(runner.disk.by_last_use()[0] / "bytecode")
    assert -MB / 10 < runner.disk.used() - size_of(runner.disk.root) < bytecode + MB / 10
    runner.disk.sizes.write_text("half a rec")
    assert runner.disk.used() == pytest.approx(size_of(runner.disk.root), rel=0.02)


def test_a_library_older_than_any_wheel_of_what_it_needs_gets_those_of_torchs_date(
    machine, index, cell, caplog
):
    index.add("diffusers", "0.1.0", "2019-01-01", ["safetensors"])
    assert installed(machine(), cell("2.5.0", diffusers="0.1.0"))["safetensors"] == "1.0"
    assert "trying torch's date" in caplog.text


@pytest.mark.parametrize(
    ("name", "fault"),
    [*((SAFETENSORS, fault) for fault in ("dropped", "cut short", 503, 429)), ("safetensors", 502)],
)
def test_a_failed_download_is_retried_and_builds_the_same_environment(
    machine, index, cell, caplog, name, fault
):
    # Both an earlier and a later release would do in its place.
    index.add("safetensors", "0.9", "2019-01-01")
    index.faults[name] = [fault] * 2
    assert installed(machine(), cell("2.6.0", diffusers="0.25.0"))["safetensors"] == "1.0"
    assert not index.faults[name]
    assert "is tried again" in caplog.text


def test_a_download_that_keeps_failing_is_the_runners_trouble_and_is_not_remembered(machine, index, cell):
    runner, wanted = machine(), cell("2.6.0", diffusers="0.25.0")
    sweep, experiment = SweepExecutor(runner), Experiment("", {}, wanted)
    index.faults[SAFETENSORS] = ["dropped"] * 100
    with pytest.raises(InfrastructureError, match="keeps failing"):
        sweep.observe(experiment, lambda work: None)
    assert on_disk(runner) == []
    index.faults.clear()
    assert not isinstance(sweep.observe(experiment, lambda work: None), Uninstallable)
    assert installed(runner, wanted)["safetensors"] == "1.0"


@pytest.mark.parametrize("name", [SAFETENSORS, "safetensors"])
def test_a_refusal_brings_no_other_date_and_a_sweep_meets_it_once(machine, index, cell, name):
    index.faults[name] = [403]
    sweep, experiment = SweepExecutor(machine()), Experiment("", {}, cell("2.6.0", diffusers="0.25.0"))
    for _ in range(2):
        assert isinstance(sweep.observe(experiment, lambda work: None), Uninstallable)


@pytest.fixture
def family(index):
    index.add("torchvision", "0.2.0", "2018-01-01", ["torch"])
    index.add("torchvision", "0.20.0", "2024-10-01", ["torch==2.5.0"])
    index.add("torchvision", "0.21.0", "2025-02-01", ["torch==2.6.0"])
    index.add("torchaudio", "2.6.0", "2025-02-01", ["torch==2.6.0"])
    index.add("torchaudio", "2.11.0", "2026-03-01")
    return ["torchvision", "torchaudio"]


@pytest.mark.parametrize(
    ("torch", "matching"),
    [
        ("2.6.0", {"torchvision": "0.21.0", "torchaudio": "2.6.0"}),
        ("2.5.0", {"torchvision": "0.20.0"}),
        ("2.4.0", {}),
        ("2.6.0+git.g0123456789ab", {}),
    ],
)
def test_the_releases_that_go_with_a_torch_are_found_without_an_install(
    machine, cell, family, caplog, torch, matching
):
    runner = machine()
    assert SweepExecutor(runner).matching_releases(cell(torch, torchvision="0.21.0"), family) == matching
    assert on_disk(runner) == []
    assert all(f"{name} goes with" in caplog.text for name in family if name not in matching)


def test_a_matching_release_of_pytorchs_index_has_no_label(machine, cell, new_index):
    builds = new_index()
    builds.add("torch", "2.6.0+cpu")
    builds.add("torchvision", "0.21.0+cpu", requires=["torch==2.6.0"])
    runner = machine(torch_index_urls=builds.url)
    assert runner.matching_releases(cell("2.6.0"), ["torchvision"]) == {"torchvision": "0.21.0"}


def test_a_matching_release_is_remembered_and_an_outage_is_not(machine, cell, index, family):
    runner, found = machine(), []
    for faults in ([503] * 100, [], [503] * 100):
        index.faults["torchvision"] = faults
        found.append(runner.matching_releases(cell("2.6.0"), ["torchvision"]))
    assert found == [{}, {"torchvision": "0.21.0"}, {"torchvision": "0.21.0"}]


def test_an_interpreter_keeps_the_digest_by_which_cached_environments_are_named():
    assert digest_parts(Interpreter((3, 11, 7), Path("/usr/bin/python3.11"), Path("/usr"))) == "3660f7c5f0"
