"""Many releases try each vector instruction set in a new interpreter, which imports torch: seconds each."""

from __future__ import annotations

import os
import re
import subprocess
from typing import Any

PROBE = re.compile(r'\s*import torch\s+from ctypes import cdll\s+cdll\.LoadLibrary\("[^"]+"\)\s*')


def answer_probes_by_forking() -> None:
    """The same test, in a fork that has imported torch already."""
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
