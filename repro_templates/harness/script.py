"""One seeded run of the script, in this process."""

from __future__ import annotations

import ast
import ctypes
import random
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from repro_templates.harness.errors import describe_error, headline
from repro_templates.harness.importing import when_imported
from repro_templates.harness.interception import Interceptor
from repro_templates.harness.overrides import keep_out_of_graph
from repro_templates.harness.recorder import Recorder
from repro_templates.harness.request import COUNT_OF_GRAPHS, Json, Request

# eager: calls are recorded but not compiled. twin: again, with inputs nudged.
# plain: torch.compile does nothing.
Mode = Literal["eager", "twin", "plain", "compiled"]
RECORDING = "calls.pickle"
M_PERTURB = -6


def run_script(request: Request, mode: Mode, folder: Path) -> Json:
    recorder = Recorder(request.script, compiling=mode == "compiled", nudging=mode == "twin")
    interceptor = Interceptor(request, None if mode == "plain" else recorder)
    when_imported("torch", interceptor.intercept_compile)
    when_imported("torch._dynamo", interceptor.intercept_optimize)
    when_imported("torch", lambda torch: torch.manual_seed(0))
    when_imported("numpy.random", lambda numpy_random: numpy_random.seed(0))
    random.seed(0)
    stand_ins: list[str] = []
    blamed = None
    if request.models:
        from repro_templates.models import stand_in

        blamed = stand_in(request.models, stand_ins)
    if mode == "twin":
        # Fills new memory with a pattern, so that a result made of torch.empty differs between runs.
        ctypes.CDLL(None).mallopt(M_PERTURB, 0xB5)

    ending: dict[str, Any] = {"ended": "finished"}
    try:
        _run_as_main(request, mode)
    except BaseException as error:
        if not (isinstance(error, SystemExit) and not error.code):
            cause = blamed(error) if blamed and mode != "compiled" else error
            described = recorder.account_of(cause) or describe_error(cause, request.script)
            ending = {"ended": "raised", "error": described, "refused": error is interceptor.refusal}
    recorder.save(folder / RECORDING)
    ending["stand_ins"] = [headline(note) for note in dict.fromkeys(stand_ins)][:20]
    return {**ending, **recorder.summary(), **interceptor.summary()}


def _waive_counts(tree: ast.Module) -> None:
    """An assertion on the number of graphs can't hold where nothing is compiled."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert) and COUNT_OF_GRAPHS.search(ast.dump(node.test)):
            node.test = ast.copy_location(ast.Constant(value=True), node.test)


def _run_as_main(request: Request, mode: Mode) -> None:
    tree = ast.parse(request.source, request.script)
    if mode != "compiled":
        _waive_counts(tree)
    elif request.uncompiled:
        keep_out_of_graph(tree, request.uncompiled)
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = request.script
    sys.argv = [request.script]
    exec(compile(tree, request.script, "exec", dont_inherit=True), vars(main))
