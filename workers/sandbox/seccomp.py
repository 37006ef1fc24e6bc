"""The seccomp filter: an allow-list of system calls. All other calls fail with ENOSYS.

This blocks the usual routes to kernel exploits: namespaces, mounts, ptrace, bpf, io_uring, userfaultfd,
keyrings, perf events, modules and rare socket families. ENOSYS makes libc fall back from calls newer than
this list.
"""

import errno
import os
import socket
from collections.abc import Iterator
from enum import Enum, auto
from functools import cache

from workers.errors import InfrastructureError

FILES = """
    access chdir chmod chown close close_range copy_file_range creat dup dup2 dup3 faccessat faccessat2
    fadvise64 fallocate fchdir fchmod fchmodat fchown fchownat fcntl fdatasync fgetxattr flistxattr flock
    fremovexattr fsetxattr fstat fstatfs fsync ftruncate futimesat getcwd getdents getdents64 getxattr ioctl
    lchown lgetxattr link linkat listxattr llistxattr lremovexattr lseek lsetxattr lstat mkdir mkdirat mknod
    mknodat newfstatat open openat pipe pipe2 pread64 preadv preadv2 pwrite64 pwritev pwritev2 read readahead
    readlink readlinkat readv removexattr rename renameat renameat2 rmdir sendfile setxattr stat statfs statx
    symlink symlinkat sync_file_range truncate umask unlink unlinkat utime utimensat utimes write writev
"""
# CUDA doesn't start without memfd_create, and it and OpenMP place memory on NUMA nodes.
MEMORY = """
    brk get_mempolicy madvise mbind membarrier memfd_create mincore mlock mlock2 mlockall mmap mprotect
    mremap msync munlock munlockall munmap set_mempolicy
"""
PROCESSES = """
    arch_prctl capget execve execveat exit exit_group fork futex futex_waitv getcpu getegid geteuid getgid
    getgroups getpgid getpgrp getpid getppid getpriority getrandom getresgid getresuid getrlimit getrusage
    getsid gettid getuid pidfd_open prctl prlimit64 rseq sched_get_priority_max sched_get_priority_min
    sched_getaffinity sched_getattr sched_getparam sched_getscheduler sched_rr_get_interval sched_setaffinity
    sched_setattr sched_setparam sched_setscheduler sched_yield set_robust_list set_tid_address setgid setpgid
    setpriority setregid setresgid setresuid setreuid setrlimit setsid setuid sysinfo uname vfork wait4 waitid
"""
SIGNALS_AND_TIME = """
    alarm clock_getres clock_gettime clock_nanosleep epoll_create epoll_create1 epoll_ctl epoll_pwait
    epoll_pwait2 epoll_wait eventfd eventfd2 getitimer gettimeofday kill nanosleep pause pidfd_send_signal
    poll ppoll pselect6 restart_syscall rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo rt_sigreturn
    rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo select setitimer sigaltstack signalfd signalfd4 tgkill
    time timer_create timer_delete timer_getoverrun timer_gettime timer_settime timerfd_create timerfd_gettime
    timerfd_settime times tkill
"""
SOCKETS = """
    accept accept4 bind getpeername getsockname getsockopt listen recvfrom recvmmsg recvmsg sendmmsg sendmsg
    sendto setsockopt shutdown
"""
# These reach the host, unless the sandbox has network and IPC namespaces of its own.
WITHIN_NAMESPACES = "connect semctl semget semop semtimedop shmat shmctl shmdt shmget"
MAKING_A_SANDBOX = "capset mount unshare"

CLONE_NAMESPACES = 0x7E020000  # the CLONE_NEW* flags. clone3 is left out, as no filter can read its flags.
SOCKET_TYPE = 0xF  # the mask for a socket's type, as the other bits of that argument are flags

Condition = tuple[int, int, int]  # (argument index, mask, value): the masked argument must equal the value
WHOLE = 0xFFFFFFFF


class Profile(Enum):
    IN_NAMESPACES = auto()  # a script under bubblewrap, or in a fork of a warm process
    WARM_PROCESS = auto()  # our own code, whose forks each make a sandbox and then add IN_NAMESPACES
    ON_THE_HOST = auto()  # a script under Landlock, which shares the host's namespaces


@cache
def compiled_filter(profile: Profile) -> bytes:
    """Return the profile's BPF program. A call of another architecture, such as i386, kills the process."""
    try:
        import pyseccomp
    except RuntimeError:  # pyseccomp raises this if the C library is missing
        raise InfrastructureError("libseccomp is not installed: run `apt-get install libseccomp2`") from None

    rules = pyseccomp.SyscallFilter(pyseccomp.ERRNO(errno.ENOSYS))
    rules.set_attr(pyseccomp.Attr.ACT_BADARCH, pyseccomp.KILL_PROCESS)
    for name, conditions in _allowed(profile):
        number = pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name)
        if number >= 0:  # this architecture has the call, and this libseccomp knows it
            arguments = [pyseccomp.Arg(at, pyseccomp.MASKED_EQ, mask, bits) for at, mask, bits in conditions]
            rules.add_rule(pyseccomp.ALLOW, number, *arguments)
    if profile is Profile.ON_THE_HOST:
        rules.add_rule(pyseccomp.ERRNO(errno.EACCES), "connect")
    with os.fdopen(os.memfd_create("seccomp"), "w+b") as program:
        rules.export_bpf(program)
        program.seek(0)
        return program.read()


def _allowed(profile: Profile) -> Iterator[tuple[str, list[Condition]]]:
    groups = [FILES, MEMORY, PROCESSES, SIGNALS_AND_TIME, SOCKETS]
    if profile is not Profile.ON_THE_HOST:
        groups.append(WITHIN_NAMESPACES)
    if profile is Profile.WARM_PROCESS:
        groups.append(MAKING_A_SANDBOX)
    for name in " ".join(groups).split():
        yield name, []
    yield "clone", [(0, CLONE_NAMESPACES, 0)]
    for call in ("socket", "socketpair"):
        for conditions in _sockets(profile):
            yield call, conditions


def _sockets(profile: Profile) -> Iterator[list[Condition]]:
    if profile is Profile.ON_THE_HOST:
        # CUDA needs a Unix socket. Datagram ones are forbidden, as they reach the host without `connect`.
        for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET):
            yield [(0, WHOLE, socket.AF_UNIX), (1, SOCKET_TYPE, kind)]
        return
    yield [(0, WHOLE, socket.AF_UNIX)]
    yield [(0, WHOLE, socket.AF_NETLINK), (2, WHOLE, socket.NETLINK_ROUTE)]  # gloo lists the interfaces
    for family in (socket.AF_INET, socket.AF_INET6):
        for protocol in (socket.IPPROTO_IP, socket.IPPROTO_TCP, socket.IPPROTO_UDP):
            yield [(0, WHOLE, family), (2, WHOLE, protocol)]
