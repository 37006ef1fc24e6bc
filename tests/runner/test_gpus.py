"""The handling of GPUs, against stand-ins for NVIDIA's tools. No CUDA code runs here."""

import ctypes.util
import subprocess
from contextlib import nullcontext
from pathlib import Path

import pytest

from testkit.processes import ROOT
from workers.errors import InfrastructureError
from workers.execution.doctor import run_checks
from workers.sandbox import gpus as module
from workers.sandbox.gpus import Gpus, GpuSupport
from workers.sandbox.spec import SandboxSpec
from workers.schema.observation import Observation
from workers.schema.triage import Cell, Job, Matrix, Trial
from workers.search.executor import Experiment

GPU = "<gpu><product_name>{1}</product_name><uuid>GPU-{0}a</uuid><minor_number>{0}</minor_number></gpu>"
SMI = """\
#!/bin/sh
cd "$(dirname "$0")"
case "$1 $3" in -q*) cat listing ;; *compute_cap) cat "$2.capability" ;; *) cat "$2" ;; esac
"""


def list_gpus(folder, second="Card"):
    cards = GPU.format(3, "Card") + GPU.format(5, second)
    (folder / "listing").write_text(
        f"<nvidia_smi_log><cuda_version>12.8</cuda_version>{cards}</nvidia_smi_log>"
    )


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Install a fake nvidia-smi. It reads each GPU's used memory from the file named after the GPU's UUID."""
    for name, text in {
        "nvidia-smi": SMI,
        "nvidia-modprobe": f"#!/bin/sh\n/bin/touch {tmp_path}/uvm\n",
    }.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    list_gpus(tmp_path)
    for uuid in ("GPU-3a", "GPU-5a"):
        (tmp_path / uuid).write_text("400")
        (tmp_path / f"{uuid}.capability").write_text("7.0")
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_HOME", "CUDA_PATH", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(module, "UVM", tmp_path / "uvm")
    monkeypatch.setattr(module, "RECOVERY_SECONDS", 0)
    return tmp_path


def next_gpus(gpus, count):
    used = []
    for _ in range(count):
        with gpus.borrow() as gpu:
            used.append(gpu.minor)
    return used


def test_each_trial_gets_one_gpu_of_its_own(driver):
    gpus = Gpus()
    with gpus.borrow() as first, gpus.borrow() as second:
        contents = second.added_to(SandboxSpec())
    assert gpus.support == GpuSupport(12, frozenset([7.0]))
    assert (first.uuid, contents.variables["CUDA_VISIBLE_DEVICES"]) == ("GPU-3a", "GPU-5a")
    assert [path for path in contents.devices if path.name[-1].isdigit()] == [Path("/dev/nvidia5")]


@pytest.mark.parametrize(
    ("visible", "minors"),
    [
        ("1", [5]),
        ("1, 0", [5, 3]),
        ("GPU-5", [5]),
        ("0,-1,1", [3]),
        ("0,7,1", [3]),
        ("", []),
        ("GPU-", []),
        ("MIG-5a", []),
        ("\N{SUPERSCRIPT TWO}", []),
    ],
)
def test_only_the_visible_gpus_are_used(driver, monkeypatch, visible, minors):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    if minors:
        assert [gpu.minor for gpu in Gpus().in_service] == minors
    else:
        with pytest.raises(InfrastructureError, match="names no whole GPU"):
            Gpus()


def test_a_broken_driver_is_told_in_its_own_words(driver):
    (driver / "nvidia-smi").write_text("#!/bin/sh\necho Driver/library version mismatch\nexit 18\n")
    with pytest.raises(InfrastructureError, match="nvidia-smi fails: Driver/library version mismatch"):
        Gpus()


def test_an_index_among_unlike_gpus_needs_the_order_of_the_bus(driver, monkeypatch):
    list_gpus(driver, "A faster card")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(InfrastructureError, match="PCI_BUS_ID"):
        Gpus()
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert [gpu.minor for gpu in Gpus().in_service] == [3]


@pytest.mark.parametrize("answer", ["30000", "[GPU requires reset]", ""])
def test_a_gpu_that_is_left_full_or_wedged_gets_no_trial_until_it_recovers(driver, answer):
    gpus = Gpus()
    (driver / "GPU-3a").write_text(answer)
    assert next_gpus(gpus, 2) == [5, 5]
    (driver / "GPU-5a").write_text(answer)
    with pytest.raises(InfrastructureError, match="reset them"):
        next_gpus(gpus, 1)
    (driver / "GPU-3a").write_text("450")
    assert next_gpus(gpus, 2) == [3, 3]


def test_the_device_of_unified_memory_is_made_outside_the_sandbox(driver):
    Gpus()
    (driver / "uvm").unlink()
    (driver / "nvidia-modprobe").write_text("#!/bin/sh\nexit 1\n")
    with pytest.raises(InfrastructureError, match="nvidia-modprobe -u -c=0"):
        Gpus()


def test_the_runners_unit_makes_the_devices_before_it_gives_up_privileges():
    unit = (ROOT / "deploy/compile-triage-runner@.service").read_text().splitlines()
    assert "NoNewPrivileges=yes" in unit
    assert "ExecStartPre=-+/usr/bin/nvidia-modprobe -u -c=0" in unit  # + lifts that for this line


def test_trials_keep_to_one_model(driver):
    list_gpus(driver, "A newer card")
    (driver / "GPU-5a.capability").write_text("9.0")
    gpus = Gpus()
    assert next_gpus(gpus, 3) == [5, 5, 5]
    assert (gpus.select_model("Card"), next_gpus(gpus, 3)) == ("Card", [3, 3, 3])
    assert gpus.select_model("A card elsewhere") == "A newer card"


def test_a_trial_records_its_gpu_and_a_job_keeps_to_that_of_its_earlier_trials(
    driver, make_runner, bare, monkeypatch
):
    list_gpus(driver, "A newer card")
    (driver / "GPU-5a.capability").write_text("9.0")
    runner, cell = make_runner(), Cell(python="", device="cuda", packages={})
    monkeypatch.setattr(runner, "environment", lambda *_, **__: nullcontext(bare))

    def investigate(job, executor, on_progress, known):
        seen = executor.observe(Experiment("", {}, cell), lambda work: None).observation
        return [trial.observation.gpu for trial in known], seen.gpu

    def after(*models):
        known = [
            Trial(**dict(cell), outcome="bad", seconds=1, observation=Observation(gpu=m)) for m in models
        ]
        return runner.investigate(Job(snippet="", matrix=Matrix(device="cuda")), print, known)

    monkeypatch.setattr("workers.execution.runner.investigate", investigate)
    assert after("Card") == (["Card"], "Card")
    assert after() == ([], "A newer card")
    assert after("A card elsewhere") == ([], "A newer card")


# Like the real one, it counts devices only once it has been started.
LIBCUDA = """
static int started;
extern "C" int cuInit(unsigned) { started = 1; return %d; }
extern "C" int cuDeviceGetCount(int *count) { *count = 1; return started ? 0 : 3; }
"""


def build_libcuda(folder, error=0):
    command = ["g++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc++", "-", "-o", "libcuda.so.1"]
    subprocess.run(command, input=LIBCUDA % error, text=True, cwd=folder, check=True)


@pytest.fixture
def gke(driver, open_folder, monkeypatch):
    """Install a fake driver outside ld.so.cache and the PATH, as GKE does, and return its library folder."""
    if ctypes.util.find_library("cuda"):
        pytest.skip("this machine has a real driver")
    for name in ("bin", "lib64"):
        (open_folder / "nvidia" / name).mkdir(parents=True)
    (driver / "nvidia-smi").rename(driver / "smi")
    smi = open_folder / "nvidia/bin/nvidia-smi"
    smi.write_text(f'#!/bin/sh\n[ -e "$LD_LIBRARY_PATH/libcuda.so.1" ] && exec {driver}/smi "$@"\n')
    smi.chmod(0o755)
    build_libcuda(open_folder / "nvidia/lib64")
    monkeypatch.setattr(module, "GKE_DRIVER", open_folder / "nvidia")
    monkeypatch.setattr(module, "USUAL_TOOLKIT", open_folder / "cuda")
    return open_folder / "nvidia/lib64"


def doctor_says(runner, name):
    check = next(check for check in run_checks(runner, Matrix(device="cuda")) if check.name == name)
    return f"{check.state} {check.detail}"


def test_doctor_starts_gkes_driver_in_the_sandbox_and_names_what_building_lacks(
    gke, make_runner, open_folder
):
    said = doctor_says(make_runner(), "cuda")
    assert said.startswith("warn the driver starts") and "set CUDA_HOME" in said and "libcuda.so:" in said

    (gke / "libcuda.so").symlink_to("libcuda.so.1")
    (open_folder / "cuda/include").mkdir(parents=True)
    (open_folder / "cuda/include/cuda_runtime.h").touch()
    assert doctor_says(make_runner(), "cuda").startswith("ok ")

    build_libcuda(gke, error=304)
    assert doctor_says(make_runner(), "cuda").startswith("FAIL CUDA doesn't start inside the sandbox: cuInit")


def test_of_the_library_path_a_script_gets_only_the_drivers_folder(gke, open_folder, monkeypatch):
    moved = gke.rename(open_folder / "elsewhere")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{open_folder}::{moved}")
    monkeypatch.setenv("CUDA_HOME", str(open_folder))  # no toolkit
    with Gpus().borrow() as gpu:
        contents = gpu.added_to(SandboxSpec())
    assert [path for path in contents.read_only.values() if path.is_relative_to(open_folder)] == [moved]
    assert contents.variables["LD_LIBRARY_PATH"] == contents.variables["TRITON_LIBCUDA_PATH"] == str(moved)


def test_doctor_says_when_a_gpu_is_too_old_for_triton(driver, make_runner):
    for uuid in ("GPU-3a", "GPU-5a"):
        (driver / f"{uuid}.capability").write_text("6.1")
    assert doctor_says(make_runner(), "gpu").startswith(
        "warn Card, Card; the driver runs builds up to CUDA 12; it is"
    )


RANK = """\
import ctypes, multiprocessing, os
driver = ctypes.CDLL("libcuda.so.1")
def rank():
    print("started:", driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0, "in", __name__)
if __name__ == "__main__":
    print(os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"])
    {before}
    child = multiprocessing.get_context("spawn").Process(target=rank)
    child.start()
    child.join()
"""


@pytest.mark.parametrize(("before", "module"), [("pass", "__main__"), ("driver.cuInit(0)", "__mp_main__")])
def test_a_rank_is_a_fork_only_until_the_driver_has_started(gke, make_runner, bare, before, module):
    cell = Cell(python="", device="cuda", packages={})
    experiment = Experiment(
        RANK.format(before=before), {}, cell, fresh=True
    )  # a fork's /tmp hides the driver
    with Gpus().borrow() as gpu:
        seen = make_runner().trials.run(experiment, bare, gpu).observation
    assert seen.eager.output.split() == ["1", "started:", "False", "in", module]


def test_a_machine_without_a_driver_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InfrastructureError, match="finds no GPU"):
        Gpus()


def test_triton_finds_ldconfig(run_bare):
    assert "libc.so" in run_bare("import os\nos.system('ldconfig -p | grep libc.so')").eager.output


@pytest.mark.torch
def test_where_a_fork_cannot_use_cuda_the_trial_gets_a_new_process(make_runner, python, caplog):
    runner, cell = make_runner(), Cell(python=python, device="cpu", packages={"torch": "2.6.0"})
    experiment = Experiment(
        "import torch\nprint(torch.ones(1).item())", {}, cell.model_copy(update={"device": "cuda"})
    )
    with runner.environment(cell, print, inductor=False) as environment:
        result = runner.trials.run(experiment, environment)  # with no GPU in its sandbox
    assert (result.fresh, result.observation.eager.output.split()[0]) == (True, "1.0")
    assert "A warm process is given up" in caplog.text
