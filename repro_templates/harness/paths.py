"""Finds code of the script that the compiler runs and eager doesn't, such as a pass or a decomposition.

A branch counts too: torch.export runs the script on fake tensors, which a test of types can tell from real
ones. So does a custom `backward` or a hook, which a traced program leaves out. In each case the two runs are
not of the same program, so their results may rightly differ.
"""

from __future__ import annotations

import re
import sys
from collections import Counter
from types import CodeType, FrameType
from typing import Any

from repro_templates.harness.patching import codes_within
from repro_templates.harness.request import Json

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
        self.in_backward: list[int] = []  # for each call in a backward pass, the function's first line

    def start(self, script: CodeType) -> None:
        import torch._dynamo

        # Dynamo's rewritten copies of these functions have other instructions, and are left out.
        functions = {id(code) for code in codes_within(script) if code is not script}
        steps = self.steps

        def on_call(frame: FrameType, event: str, argument: Any) -> Any:
            code = frame.f_code
            if id(code) not in functions:
                return None
            if torch._C._current_graph_task_id() >= 0:
                self.in_backward.append(code.co_firstlineno)
            if self.only_in_the_compiler and not _is_called_by_the_compiler(frame):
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

    def stop(self) -> Json:
        sys.settrace(None)
        return {"steps": self.steps, "in_backward": self.in_backward}


def _is_called_by_the_compiler(frame: FrameType) -> bool:
    caller = frame.f_back
    while caller:
        if found := CALLER.search(caller.f_code.co_filename):
            return bool(found["compiler"])
        caller = caller.f_back
    return False


def first_line_apart(eager: Json, compiled: Json) -> int | None:
    """Return the first line of the script at which the paths of these two runs part, if they do."""
    if not ("steps" in eager and "steps" in compiled):  # a run crashed
        return None
    lines: list[int] = [line for step, line in compiled["steps"].items() if step not in eager["steps"]]
    if compiled["traces"]:
        lines += Counter(eager["in_backward"]) - Counter(compiled["in_backward"])
    return lines[0] if lines else None
