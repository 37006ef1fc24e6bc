"""The handling of GPUs, against stand-ins for NVIDIA's tools. No CUDA code runs here."""

import os
from pathlib import Path

import pytest

from workers.errors import InfrastructureError
from workers.sandbox import gpus as module
from workers.sandbox.gpus import Gpus, GpuSupport
from workers.sandbox.spec import SandboxSpec
from workers.schema.triage import Cell
from workers.search.executor import Experiment

GPU = "<gpu><product_name>{1}</product_name><uuid>GPU-{0}a</uuid><minor_number>{0}</minor_number></gpu>"
SMI = """\
#!/bin/sh
cd "$(dirname "$0")"
case "$1 $3" in -q*) cat listing ;; *compute_cap) echo 7.0 ;; *) cat "$2" ;; esac
"""


def list_gpus(folder, second="Card"):
    cards = GPU.format(3, "Card") + GPU.format(5, second)
    (folder / "listing").write_text(
        f"<nvidia_smi_log><cuda_version>12.8</cuda_version>{cards}</nvidia_smi_log>"
    )


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """The file of a GPU's name holds what it says of its used memory."""
    for name, text in {
        "nvidia-smi": SMI,
        "nvidia-modprobe": f"#!/bin/sh\n/bin/touch {tmp_path}/uvm\n",
    }.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    list_gpus(tmp_path)
    for uuid in ("GPU-3a", "GPU-5a"):
        (tmp_path / uuid).write_text("400")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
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
    assert (first.uuid, contents.variables) == ("GPU-3a", {"CUDA_VISIBLE_DEVICES": "GPU-5a"})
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
