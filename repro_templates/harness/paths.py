"""Finds code of the script that the compiler runs and eager doesn't, such as a pass or a decomposition.

A branch counts too: torch.export runs the script on fake tensors, which a test of types can tell from real
ones. Either way the two runs are not of the same program, so their results may rightly differ.
"""

from __future__ import annotations

import re
import sys
from types import CodeType, FrameType
from typing import Any

from repro_templates.harness.patching import codes_within

# The nearest such frame above a function of the script says who called it. Dynamo's own calls only inspect
# objects, and fake tensors only ask for shapes, so neither can change a result.
CALLER = re.compile(
    r"/torch/(?:(?P<compiler>_inductor/|_functorch/|_?export/|fx/|_dynamo/(?:output_graph|repro/))"
    r"|_dynamo/|_subclasses/fake_tensor)"
)


class Paths:
    """A record of each step, from one instruction to the next, that the script's functions take."""

    def __init__(self, *, only_in_the_compiler: bool) -> None:
        self.only_in_the_compiler = only_in_the_compiler
        self.steps: dict[str, int] = {}  # the line at which each step begins, in the order first taken

    def start(self, script: CodeType) -> None:
        import torch._dynamo

        # Dynamo's rewritten copies of these functions have other instructions, and are left out.
        functions = {id(code) for code in codes_within(script) if code is not script}
        steps, only_in_the_compiler = self.steps, self.only_in_the_compiler

        def on_call(frame: FrameType, event: str, argument: Any) -> Any:
            code = frame.f_code
            if id(code) not in functions or (only_in_the_compiler and not _is_called_by_the_compiler(frame)):
                return None
            offset, line = -1, code.co_firstlineno

            def on_instruction(frame: FrameType, event: str, argument: Any) -> Any:
                nonlocal offset, line
                if event == "opcode":
                    steps.setdefault(f"{code.co_firstlineno} {code.co_name} {offset} {frame.f_lasti}", line)
                    offset, line = frame.f_lasti, frame.f_lineno or line
                return on_instruction

            frame.f_trace_opcodes = True
            return on_instruction

        for code in (*codes_within(on_call.__code__), _is_called_by_the_compiler.__code__):
            torch._dynamo.eval_frame.skip_code(code)
        sys._getframe().f_trace_opcodes = True  # Python 3.12 sends no such events unless one frame has asked
        sys.settrace(on_call)

    def stop(self) -> dict[str, int]:
        sys.settrace(None)
        return self.steps


def _is_called_by_the_compiler(frame: FrameType) -> bool:
    caller = frame.f_back
    while caller:
        if found := CALLER.search(caller.f_code.co_filename):
            return bool(found["compiler"])
        caller = caller.f_back
    return False


def first_line_apart(eager: dict[str, int], compiled: dict[str, int]) -> int | None:
    """Return the line at which the compiler first takes a step in the script that eager never takes."""
    return next((line for step, line in compiled.items() if step not in eager), None)
