"""Inductor tries each vector instruction set by building a library and loading it: seconds each."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

PROBE = re.compile(r'\s*import torch\s+from ctypes import cdll\s+cdll\.LoadLibrary\("[^"]+"\)\s*')


def answer_probes_by_forking() -> None:
    """Many releases load it in a new interpreter. This is the same test, in a fork that has torch already."""
    original = subprocess.check_call

    def check_call(*arguments: Any, **options: Any) -> int:
        command = arguments[0] if arguments else None
        if not (isinstance(command, list) and command[1:2] == ["-c"] and PROBE.fullmatch(command[-1])):
            return original(*arguments, **options)
        pid = os.fork()
        if pid == 0:
            try:
                exec(command[-1], {})
                os._exit(0)
            finally:
                os._exit(1)
        if os.waitpid(pid, 0)[1]:
            raise subprocess.CalledProcessError(1, command)
        return 0

    subprocess.check_call = check_call


def keep_built_probes() -> None:
    """Before 2.4 each process builds them anew. What the same command built for the seed will do."""
    original = subprocess.check_output

    def check_output(*arguments: Any, **options: Any) -> Any:
        command = arguments[0] if arguments else None
        if not (isinstance(command, list) and _builds_a_probe([str(word) for word in command])):
            return original(*arguments, **options)
        built = Path(command[-1])
        kept = built.with_suffix(f".{hashlib.sha256(repr(command).encode()).hexdigest()[:16]}")
        if kept.exists():
            shutil.copy(kept, built)
            return b""
        output = original(*arguments, **options)
        shutil.copy(built, kept)
        return output

    subprocess.check_output = check_output


def _builds_a_probe(command: list[str]) -> bool:
    sources = [Path(word) for word in command if word.endswith(".cpp") and command[-2:-1] == ["-o"]]
    return any(source.is_file() and b"__avx_chk_kernel" in source.read_bytes() for source in sources)
