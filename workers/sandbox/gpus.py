"""Gives each trial a GPU of its own, and mounts NVIDIA's driver and toolkit in its sandbox.

A GPU that an earlier trial has left hung or full is skipped.
"""

import logging
import os
import re
import shutil
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self
from xml.etree import ElementTree

from workers.errors import InfrastructureError
from workers.sandbox.spec import SandboxSpec, is_system_path

log = logging.getLogger(__name__)

LIBRARY = "libcuda.so.1"
GKE_DRIVER = Path("/usr/local/nvidia")  # GKE mounts it into a pod, so the image's ld.so.cache doesn't list it
USUAL_TOOLKIT = Path("/usr/local/cuda")
ANSWER_SECONDS = 20
RECOVERY_SECONDS = 60  # how long a GPU may take to free a finished trial's memory
SLACK_MIB = 512
UVM = Path("/dev/nvidia-uvm")
SHARED_DEVICES = [Path("/dev", name) for name in ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools")]


@dataclass(frozen=True)
class NvidiaFiles:
    """Where NVIDIA's driver libraries and the CUDA toolkit are on this machine."""

    cached: frozenset[Path]  # the folders in which ld.so.cache lists the driver's libraries
    uncached: Path | None  # the driver's folder, if ld.so.cache doesn't list it
    toolkit: Path | None  # CUDA_HOME, which AOTInductor and C++ extensions need

    @classmethod
    def find(cls) -> Self:
        cache = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True).stdout
        cached = {Path(path).parent for path in re.findall(r"lib(?:cuda|nvidia)\S* .* => (.+)", cache)}
        # Search in the dynamic loader's order, and GKE's folder last.
        given = [Path(folder) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
        folders = [*(folder.absolute() for folder in given), *sorted(cached), GKE_DRIVER / "lib64"]
        driver = next((folder for folder in folders if os.access(folder / LIBRARY, os.R_OK)), None)
        return cls(frozenset(cached), None if driver in cached else driver, _find_toolkit())

    def mounts(self) -> dict[str, Path]:
        """Return the extra folders that a sandbox needs, including the kernel modules under /sys."""
        folders = filter(None, [*sorted(self.cached), self.uncached, self.toolkit])
        outside = [folder for folder in folders if not is_system_path(folder.resolve())]
        modules = sorted(Path("/sys/module").glob("nvidia*"))
        return {str(folder): folder for folder in [*outside, *modules] if folder.is_dir()}

    def variables(self) -> dict[str, str]:
        variables = {"CUDA_HOME": str(self.toolkit)} if self.toolkit else {}
        if self.uncached:  # the loader, the linker and Triton each have their own variable
            names = ("LD_LIBRARY_PATH", "LIBRARY_PATH", "TRITON_LIBCUDA_PATH")
            variables |= dict.fromkeys(names, str(self.uncached))
        return variables


def driver_program(name: str) -> str:
    """Return the path of one of the driver's programs, or its bare name if there is none."""
    return shutil.which(name) or shutil.which(name, path=GKE_DRIVER / "bin") or name


def _find_toolkit() -> Path | None:
    """Return the CUDA toolkit's folder, searching in the same places as torch."""
    nvcc = shutil.which("nvcc")
    beside_nvcc = Path(nvcc).parents[1] if nvcc else None
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), beside_nvcc, USUAL_TOOLKIT]
    # Require the header, so that a wrong CUDA_HOME can't expose some other folder to scripts.
    folders = (Path(home).resolve() for home in homes if home)
    return next((home for home in folders if os.access(home / "include/cuda_runtime.h", os.R_OK)), None)


@dataclass(frozen=True)
class Gpu:
    name: str
    uuid: str
    minor: int
    capability: float  # 7.0 for Volta, 9.0 for Hopper
    files: NvidiaFiles

    def added_to(self, contents: SandboxSpec) -> SandboxSpec:
        """Return the sandbox's contents with the driver's files, and the device of this GPU only."""
        variables = {
            "CUDA_VISIBLE_DEVICES": self.uuid,
            # Otherwise `is_available()` starts the driver, and the script's ranks can't be forked after it.
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        }
        return replace(
            contents,
            devices=[*SHARED_DEVICES, Path(f"/dev/nvidia{self.minor}")],
            read_only={**contents.read_only, **self.files.mounts()},
            variables={**contents.variables, **self.files.variables(), **variables},
        )


@dataclass(frozen=True)
class GpuSupport:
    """What this machine's driver and GPUs support, which decides the build of torch to install."""

    cuda: int  # the newest major CUDA version that the driver runs
    capabilities: frozenset[float]


class Gpus:
    def __init__(self) -> None:
        listing, self.files = _list_gpus(), NvidiaFiles.find()
        found = []
        for entry in ElementTree.fromstring(listing or "<none/>").findall("gpu"):
            minor, uuid = entry.findtext("minor_number", ""), entry.findtext("uuid")
            if minor.isdigit() and uuid:
                capability = _query(uuid, "compute_cap") or 0
                found.append(
                    Gpu(entry.findtext("product_name", ""), uuid, int(minor), capability, self.files)
                )
        cuda = re.search(r"<cuda\w*_version>(\d+)", listing)
        if not found or not cuda:
            raise InfrastructureError(
                "nvidia-smi finds no GPU: install NVIDIA's driver, or use the device cpu"
            )
        self.in_service = _visible(found)
        _provide_uvm()
        # A driver before 510 doesn't report the capability.
        capabilities = frozenset(gpu.capability for gpu in self.in_service if gpu.capability)
        self.support = GpuSupport(int(cuda[1]), capabilities)
        self.initial_memory = {gpu: _query(gpu.uuid, "memory.used") for gpu in self.in_service}
        self.idle = list(self.in_service)
        self.changed = threading.Condition()
        self.model = self.select_model(None)

    def select_model(self, model: str | None) -> str:
        """Lend only GPUs of this model from now on, or of the most capable if it isn't here. Return which.

        Kernels and rounding differ between models, so trials that are compared must run on the same one.
        """
        fitting = [gpu for gpu in self.in_service if gpu.name == model] or self.in_service
        self.model = max(fitting, key=lambda gpu: gpu.capability).name
        return self.model

    @contextmanager
    def borrow(self) -> Iterator[Gpu]:
        gpu = self._take()
        try:
            yield gpu
        finally:
            with self.changed:
                self.idle.append(gpu)
                self.changed.notify_all()

    def _take(self) -> Gpu:
        """Wait for a healthy idle GPU. Raises InfrastructureError if all are idle and none recovers."""
        with self.changed:
            deadline = time.monotonic() + RECOVERY_SECONDS
            while not (gpu := next(filter(self._is_usable, self.idle), None)):
                if len(self.idle) < len(self.in_service):
                    deadline = time.monotonic() + RECOVERY_SECONDS
                elif time.monotonic() > deadline:
                    raise InfrastructureError(
                        "each GPU has stopped answering, or holds more memory than it did at the start: "
                        "reset them, or give the runner its own with CUDA_VISIBLE_DEVICES"
                    )
                self.changed.wait(1)
            self.idle.remove(gpu)
            return gpu

    def _is_usable(self, gpu: Gpu) -> bool:
        return gpu.name == self.model and self._is_healthy(gpu)

    def _is_healthy(self, gpu: Gpu) -> bool:
        """Return whether the GPU answers and has freed its memory, which a hung kernel would not do."""
        used, initial = _query(gpu.uuid, "memory.used"), self.initial_memory[gpu]
        if initial is None:  # a GPU with unified memory reports no usage
            return _ask_driver("-i", gpu.uuid, "--query-gpu=uuid", "--format=csv") is not None
        if used is None or used > initial + SLACK_MIB:
            reason = f"{used:.0f} MiB are still in use" if used else "it doesn't answer"
            log.warning("%s (%s) is skipped: %s", gpu.name, gpu.uuid, reason)
            return False
        return True


def _visible(gpus: list[Gpu]) -> list[Gpu]:
    """Apply CUDA_VISIBLE_DEVICES as CUDA does: indexes or UUID prefixes, up to the first invalid one."""
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
    if wanted is None:
        return gpus
    # nvidia-smi numbers GPUs in bus order, but by default CUDA puts the fastest first.
    is_ambiguous = len({gpu.name for gpu in gpus}) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
    visible: list[Gpu] = []
    for entry in map(str.strip, wanted.split(",")):
        if entry.isdecimal() and is_ambiguous:
            raise InfrastructureError(
                "with unlike GPUs, CUDA_VISIBLE_DEVICES needs UUIDs, or CUDA_DEVICE_ORDER=PCI_BUS_ID"
            )
        by_uuid = [gpu for gpu in gpus if entry.startswith("GPU-") and gpu.uuid.startswith(entry)]
        named = gpus[int(entry) :][:1] if entry.isdecimal() else by_uuid
        if len(named) != 1:
            break
        visible += named
    if not visible:
        raise InfrastructureError(
            f"CUDA_VISIBLE_DEVICES={wanted} names no whole GPU of this machine, and MIG isn't supported"
        )
    return list(dict.fromkeys(visible))


def _provide_uvm() -> None:
    """Create /dev/nvidia-uvm if it is missing, as after a boot. CUDA can't do that inside a sandbox."""
    if UVM.exists():
        return
    with suppress(FileNotFoundError):
        subprocess.run([driver_program("nvidia-modprobe"), "-u", "-c=0"], capture_output=True)
    if not UVM.exists():
        raise InfrastructureError(
            f"{UVM} is missing: run `nvidia-modprobe -u -c=0` as root, as the runner's systemd unit does. "
            "The runner can't do that itself without the program, or under NoNewPrivileges"
        )


def _query(uuid: str, field: str) -> float | None:
    """Return a numeric field from nvidia-smi, or None for no answer or for text such as [N/A]."""
    answer = (_ask_driver("-i", uuid, f"--query-gpu={field}", "--format=csv,noheader,nounits") or "").strip()
    return float(answer) if re.fullmatch(r"\d+(\.\d+)?", answer) else None


def _list_gpus() -> str:
    try:
        return _nvidia_smi("-q", "-x")
    except OSError:
        return ""
    except subprocess.CalledProcessError as error:
        output = " ".join(f"{error.stdout} {error.stderr}".split())
        raise InfrastructureError(f"nvidia-smi fails: {output[:300]}") from None
    except subprocess.TimeoutExpired:
        raise InfrastructureError(f"nvidia-smi doesn't answer within {ANSWER_SECONDS} s") from None


def _nvidia_smi(*arguments: str) -> str:
    command = [driver_program("nvidia-smi"), *arguments]
    variables = {**os.environ, **NvidiaFiles.find().variables()}
    return subprocess.run(
        command, env=variables, capture_output=True, text=True, timeout=ANSWER_SECONDS, check=True
    ).stdout


def _ask_driver(*arguments: str) -> str | None:
    try:
        return _nvidia_smi(*arguments)
    except (OSError, subprocess.SubprocessError):
        return None
