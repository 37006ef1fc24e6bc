"""The handling of GPUs, against a stand-in for nvidia-smi. No CUDA code runs here."""

import os
from pathlib import Path

import pytest

from workers.errors import InfrastructureError
from workers.execution.trial_runner import warmth_for
from workers.investigation.executor import Experiment
from workers.sandbox.bubblewrap import SandboxSpec
from workers.sandbox.gpus import Gpus
from workers.schema.triage import Cell

GPU = "<gpu><product_name>Card</product_name><uuid>GPU-{0}</uuid><minor_number>{0}</minor_number></gpu>"
LISTING = f"<nvidia_smi_log><cuda_version>12.8</cuda_version>{GPU.format(3)}{GPU.format(5)}</nvidia_smi_log>"


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """A GPU stops answering once this folder holds a file of its name."""
    program = tmp_path / "nvidia-smi"
    program.write_text(
        f'#!/bin/sh\n[ "$1" = -q ] && echo "{LISTING}" && exit\n[ ! -e {tmp_path}/$2 ] && echo $2\n'
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return tmp_path


def test_each_trial_gets_one_gpu_of_its_own(driver):
    gpus = Gpus()
    with gpus.borrow() as first, gpus.borrow() as second:
        contents = second.added_to(SandboxSpec())
    assert (gpus.cuda, first.uuid, contents.variables) == (12, "GPU-3", {"CUDA_VISIBLE_DEVICES": "GPU-5"})
    assert [path for path in contents.devices if path.name[-1].isdigit()] == [Path("/dev/nvidia5")]


def test_a_gpu_that_stops_answering_is_taken_out_of_service(driver):
    gpus, used = Gpus(), []
    (driver / "GPU-3").touch()
    for _ in range(3):
        with gpus.borrow() as gpu:
            used.append(gpu.minor)
    assert used == [3, 5, 5]
    with gpus.borrow():
        (driver / "GPU-5").touch()
    with pytest.raises(InfrastructureError, match="no GPU answers"), gpus.borrow():
        pass


def test_a_machine_without_a_driver_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InfrastructureError, match="finds no GPU"):
        Gpus()


@pytest.mark.parametrize(
    ("script", "device", "warmth"),
    [
        ("torch.compile(f)", "cpu", "compiled"),
        ("torch.compile(f)", "cuda", None),
        ("os.environ['A'] = '1'; torch.compile(f)", "cpu", None),
        ("torch._inductor.config.freezing = True; torch.compile(f)", "cpu", "imported"),
        ("torch.compile(f, backend='eager')", "cpu", "imported"),
    ],
)
def test_a_fork_serves_only_what_it_can_serve_faithfully(script, device, warmth):
    assert warmth_for(Experiment(script, {}, Cell(python="3.11", device=device, packages={}))) == warmth
