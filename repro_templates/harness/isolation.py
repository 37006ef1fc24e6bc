"""Gives a fork a sandbox of its own, inside that of the warm process."""

from __future__ import annotations

import ctypes
import fcntl
import os
import resource
import socket
import struct
from pathlib import Path

from repro_templates.harness.request import SECCOMP_FILTER

NEW_NAMESPACES = 0x10000000 | 0x20000000 | 0x00020000 | 0x08000000 | 0x40000000 | 0x04000000  # see `isolate`
NO_SUID_OR_DEVICES = 2 | 4
NO_EXECUTION = 8
PR_CAPBSET_DROP = 24
PR_SET_SECCOMP, SECCOMP_MODE_FILTER = 22, 2
BPF_INSTRUCTION_BYTES = 8
CAPABILITY_VERSION = 0x20080522
SET_INTERFACE_FLAGS = 0x8914

libc = ctypes.CDLL(None, use_errno=True)


def isolate(scratch_bytes: int, processes: int) -> None:
    """Enter new user, pid, mount, ipc, net and uts namespaces, drop all capabilities, and load seccomp.

    The calling process exits, and a fork of it returns, with an empty /tmp as its working folder.
    """
    user, group = os.getuid(), os.getgid()
    _check(libc.unshare(NEW_NAMESPACES), "unshare")
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    # Mount before forking: in a fork, LLVM's OpenMP registers its pid in /dev/shm, and aborts if it's taken.
    for target, size in (("/tmp", scratch_bytes), ("/dev/shm", scratch_bytes), ("/dev/pts", 4096)):
        options = f"size={size}".encode()
        _check(libc.mount(b"tmpfs", target.encode(), b"tmpfs", NO_SUID_OR_DEVICES, options), "mount")
    if os.fork():
        os._exit(0)
    os.setsid()
    _check(libc.mount(b"proc", b"/proc", b"proc", NO_SUID_OR_DEVICES | NO_EXECUTION, None), "mount")
    os.chdir("/tmp")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", 1))
    Path("/proc/sys/user/max_user_namespaces").write_text("0")
    resource.setrlimit(resource.RLIMIT_NPROC, (processes, processes))
    _drop_capabilities()
    load_seccomp_filter(Path(SECCOMP_FILTER).read_bytes())


def load_seccomp_filter(program: bytes) -> None:
    """Apply a compiled seccomp filter, irrevocably, to this process and all that it starts."""
    instructions = ctypes.create_string_buffer(program, len(program))
    header = struct.pack("HP", len(program) // BPF_INSTRUCTION_BYTES, ctypes.addressof(instructions))
    _check(libc.prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, header, 0, 0), "prctl")


def _drop_capabilities() -> None:
    for capability in range(int(Path("/proc/sys/kernel/cap_last_cap").read_text()) + 1):
        _check(libc.prctl(PR_CAPBSET_DROP, capability, 0, 0, 0), "prctl")
    _check(libc.capset(struct.pack("Ii", CAPABILITY_VERSION, 0), bytes(24)), "capset")


def _check(result: int, call: str) -> None:
    if result:
        raise OSError(ctypes.get_errno(), f"{call}: {os.strerror(ctypes.get_errno())}")
