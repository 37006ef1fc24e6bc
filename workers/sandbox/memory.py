"""How much memory a process and its descendants hold."""

from contextlib import suppress
from pathlib import Path

import psutil


def memory_of(root: psutil.Process, exact_from: int = 0) -> int:
    """In bytes, each shared page in part, and no file's pages.

    That walks page tables. Where the answer can't reach `exact_from`, the largest process stands for all.
    """
    try:
        folders = [Path("/proc", str(each.pid)) for each in (root, *root.children(recursive=True))]
    except psutil.NoSuchProcess:
        return 0
    resident = {folder: _total(folder / "status", (b"RssAnon", b"RssShmem")) for folder in folders}
    files = _in_memory_files(folders)
    if files + sum(resident.values()) < exact_from:
        return files + max(resident.values())
    # Root without CAP_SYS_PTRACE, as in a container, may not read another user's shares.
    return files + sum(
        _total(folder / "smaps_rollup", (b"Pss_Anon", b"Pss_Shmem")) or resident[folder] for folder in folders
    )


def _total(path: Path, fields: tuple[bytes, ...]) -> int:
    with suppress(OSError):  # the process has just ended
        lines = path.read_bytes().split(b"\n")
        return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(fields))
    return 0


def _in_memory_files(folders: list[Path]) -> int:
    """A memfd that is written and never mapped is in no process's pages and no scratch disk."""
    sizes = {}
    for folder in folders:
        with suppress(OSError):
            for link in (folder / "fd").iterdir():
                if link.readlink().name.startswith("memfd:"):
                    sizes[link.stat().st_ino] = link.stat().st_blocks * 512
    return sum(sizes.values())
