"""This machine's GPUs: one for each trial, and none that has stopped answering."""

import logging
import re
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree import ElementTree

from workers.errors import InfrastructureError
from workers.sandbox.bubblewrap import SandboxSpec

ANSWER_SECONDS = 20
SHARED_DEVICES = [Path("/dev", name) for name in ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools")]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Gpu:
    name: str
    uuid: str
    minor: int

    def added_to(self, contents: SandboxSpec) -> SandboxSpec:
        """With this GPU's device and no other's."""
        return replace(
            contents,
            devices=[*SHARED_DEVICES, Path(f"/dev/nvidia{self.minor}")],
            read_only={**contents.read_only, **{str(path): path for path in _driver_files()}},
            variables={**contents.variables, "CUDA_VISIBLE_DEVICES": self.uuid},
        )


class Gpus:
    def __init__(self) -> None:
        listing = _ask_driver("-q", "-x")
        machine = ElementTree.fromstring(listing or "<none/>")
        self.in_service = [
            Gpu(
                gpu.findtext("product_name", ""),
                gpu.findtext("uuid", ""),
                int(gpu.findtext("minor_number", "")),
            )
            for gpu in machine.findall("gpu")
            if gpu.findtext("minor_number", "").isdigit()
        ]
        cuda = re.search(r"<cuda\w*_version>(\d+)", listing or "")
        if not self.in_service or not cuda:
            raise InfrastructureError(
                "nvidia-smi finds no GPU: install NVIDIA's driver, or use the device cpu"
            )
        self.cuda = int(cuda[1])  # a driver runs every build up to its own major version of CUDA
        self.idle = list(self.in_service)
        self.changed = threading.Condition()

    @contextmanager
    def borrow(self) -> Iterator[Gpu]:
        with self.changed:
            self.changed.wait_for(lambda: self.idle or not self.in_service)
            if not self.in_service:
                raise InfrastructureError("no GPU answers any more: reset them, and start the runner again")
            gpu = self.idle.pop(0)
        try:
            yield gpu
        finally:
            if not _ask_driver("-i", gpu.uuid, "--query-gpu=uuid", "--format=csv,noheader"):
                log.error("%s (%s) no longer answers, and is out of service", gpu.name, gpu.uuid)
                with self.changed:
                    self.in_service.remove(gpu)
            with self.changed:
                self.idle += [gpu] if gpu in self.in_service else []
                self.changed.notify_all()


def _ask_driver(*arguments: str) -> str | None:
    try:
        command = ["nvidia-smi", *arguments]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=ANSWER_SECONDS, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def _driver_files() -> set[Path]:
    """The driver's libraries may lie outside /usr, and CUDA looks for its modules under /sys."""
    cache = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True).stdout
    folders = {Path(path).parent for path in re.findall(r"lib(?:cuda|nvidia)\S* .* => (.+)", cache)}
    outside = {folder for folder in folders if not folder.resolve().is_relative_to("/usr")}
    return outside | set(Path("/sys/module").glob("nvidia*"))
