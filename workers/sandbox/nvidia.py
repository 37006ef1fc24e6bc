"""Finds NVIDIA's driver and toolkit on this machine, and shows them to a sandbox."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from workers.sandbox.spec import is_system_path

LIBRARY = "libcuda.so.1"
GKE_DRIVER = Path("/usr/local/nvidia")  # mounted into a pod, and so absent from the image's ld.so.cache
USUAL_TOOLKIT = Path("/usr/local/cuda")


@dataclass(frozen=True)
class NvidiaFiles:
    cached: frozenset[Path]  # the folders in which ld.so.cache lists the driver's libraries
    uncached: Path | None  # the driver's folder, if the loader has to be told of it
    toolkit: Path | None  # CUDA_HOME, which AOTInductor and C++ extensions need

    @classmethod
    def find(cls) -> Self:
        cache = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True).stdout
        cached = {Path(path).parent for path in re.findall(r"lib(?:cuda|nvidia)\S* .* => (.+)", cache)}
        # In the loader's order, and GKE's folder last.
        given = [Path(folder) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
        folders = [*(folder.absolute() for folder in given), *sorted(cached), GKE_DRIVER / "lib64"]
        driver = next((folder for folder in folders if os.access(folder / LIBRARY, os.R_OK)), None)
        return cls(frozenset(cached), None if driver in cached else driver, _find_toolkit())

    def mounts(self) -> dict[str, Path]:
        """Return what a sandbox doesn't have anyway. CUDA also looks for its kernel modules under /sys."""
        folders = filter(None, [*sorted(self.cached), self.uncached, self.toolkit])
        outside = [folder for folder in folders if not is_system_path(folder.resolve())]
        modules = sorted(Path("/sys/module").glob("nvidia*"))
        return {str(folder): folder for folder in [*outside, *modules] if folder.is_dir()}

    def variables(self) -> dict[str, str]:
        variables = {"CUDA_HOME": str(self.toolkit)} if self.toolkit else {}
        if self.uncached:  # for the loader, for the linker and for Triton, which each look for themselves
            names = ("LD_LIBRARY_PATH", "LIBRARY_PATH", "TRITON_LIBCUDA_PATH")
            variables |= dict.fromkeys(names, str(self.uncached))
        return variables


def program(name: str) -> str:
    """Return the path of one of the driver's programs, or its bare name if there is none."""
    return shutil.which(name) or shutil.which(name, path=GKE_DRIVER / "bin") or name


def _find_toolkit() -> Path | None:
    """Look where torch does."""
    nvcc = shutil.which("nvcc")
    beside_nvcc = Path(nvcc).parents[1] if nvcc else None
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), beside_nvcc, USUAL_TOOLKIT]
    # The headers show that it is a toolkit, and not some wider folder that scripts must not see.
    folders = (Path(home).resolve() for home in homes if home)
    return next((home for home in folders if os.access(home / "include/cuda_runtime.h", os.R_OK)), None)
