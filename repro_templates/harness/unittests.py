"""What unittest's runner keeps to itself: it prints each test's result, and ends with a bare SystemExit."""

from __future__ import annotations

import traceback
from typing import Any

from repro_templates.harness.unrecorded import before_calls


class ResultWatcher:
    def __init__(self, script: str, asked: set[str]) -> None:
        self.script, self.asked = script, asked
        self.failures: dict[int, BaseException] = {}  # by the line of the test

    def watch(self, unittest: Any) -> None:
        before_calls(unittest.TestResult, "addSkip", lambda *_: self.asked.add("skip"))
        for name in ("addError", "addFailure", "addSubTest"):
            before_calls(unittest.TestResult, name, self._keep_failure)

    def cause_of(self, error: BaseException) -> BaseException:
        """The topmost failure, not the first: two runs are compared by the lines that they got past."""
        return self.failures[min(self.failures)] if self.failures and isinstance(error, SystemExit) else error

    def _keep_failure(self, *arguments: Any) -> None:
        _, error, frames = arguments[-1] or (None, None, None)  # a subtest may have passed
        lines = [n for frame, n in traceback.walk_tb(frames) if frame.f_code.co_filename == self.script]
        if error is not None and lines:
            self.failures.setdefault(lines[0], error)
