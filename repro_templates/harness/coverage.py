"""Records which lines of a package's functions a run executes, and when each last ran."""

from __future__ import annotations

import importlib.util
import inspect
import itertools
import sys
from pathlib import Path
from types import FrameType
from typing import Any

from repro_templates.harness.request import OWN_CODE


class Coverage:
    def __init__(self, package: str, script: str) -> None:
        spec = None if package == OWN_CODE else importlib.util.find_spec(package)
        origin = script if package == OWN_CODE else spec and spec.origin
        self.folder = f"{Path(origin).parent}/" if origin else "//"
        self.package = package
        self.lines: dict[str, dict[int, int]] = {}

    def start(self) -> None:
        import torch._dynamo

        folder, files, clock = self.folder, self.lines, itertools.count()
        is_own = self.package == OWN_CODE

        def on_call(frame: FrameType, event: str, argument: Any) -> Any:
            code = frame.f_code
            # The bodies of modules and classes run wherever they are first imported.
            counts = is_own or code.co_flags & inspect.CO_NEWLOCALS
            if not (counts and code.co_filename.startswith(folder)):
                return None
            if code.co_filename not in files:
                files[code.co_filename] = {}
            return on_line

        def on_line(frame: FrameType, event: str, argument: Any) -> Any:
            if event == "line":
                files[frame.f_code.co_filename][frame.f_lineno] = next(clock)
            return on_line

        for function in (on_call, on_line):
            torch._dynamo.eval_frame.skip_code(function.__code__)
        sys.settrace(on_call)

    def stop(self) -> dict[str, dict[int, int]]:
        sys.settrace(None)
        return {
            f"{self.package}/{file[len(self.folder) :]}": {line: time for line, time in lines.items() if line}
            for file, lines in self.lines.items()
            if file.endswith(".py")
        }

    def join(self, files: dict[str, dict[int, int]]) -> None:
        """Adds a rank's."""
        joined(self.lines, files)


def joined(files: dict[str, dict[int, int]], more: dict[str, dict[int, int]]) -> dict[str, dict[int, int]]:
    """Changes the first."""
    for file, lines in more.items():
        files.setdefault(file, {}).update(lines)
    return files
