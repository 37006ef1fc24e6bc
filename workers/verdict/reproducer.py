"""Writes the reproducer: the issue's script, with a header that turns its failure into an exit status.

The header needs only Python and torch. A reproducer is shown only after a plain run has proved it.
"""

import ast
import json
import math
import re
import signal
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import libcst as cst
from jinja2 import Environment, PackageLoader, StrictUndefined

from repro_templates.parsing import parse_python
from workers.schema.kinds import EXPECTED_RECOMPILES, CostKind
from workers.schema.observation import Comparison, Error, Observation, Run, SideEffect
from workers.script.editing import PARSE_ERRORS, Position, edit_script, index_by_end, line_of
from workers.script.variants import ScriptVariant
from workers.verdict.failure import Failure, is_own_check
from workers.verdict.layers import TRACERS
from workers.verdict.same_failure import GENERIC_TYPES, ON_EVERY_STACK, REFUSALS
from workers.verdict.witness import FailureRate

# In a template, this line separates the header from the code that runs just before the script imports torch.
BEFORE_TORCH = "# before torch"
# A reproducer repeats an intermittent failure until it would miss it only this often, within a limit of runs.
MISSED_SHARE, MOST_RUNS = 0.01, 30
USUAL_RTOL = 1e-4
SIGNALS = {signal.strsignal(number): number.name for number in signal.Signals}
# A stretch of a message with no number, address or path, as those change between runs.
STEADY_TEXT = re.compile(r"(?<![\w/.])[A-Za-z'`](?:(?![\w.]*[\d/])[^\d/\n]){3,70}")
# The harness names a value by its path. These roots stand for the arguments of the templates' `call`.
ROOTS = (
    (r"argument (\d+)", r"args[\1 - 1]"),
    (r"argument (\w+)", r'kwargs["\1"]'),
    (r"nonlocal (\w+)", r'__import__("inspect").getclosurevars(model).nonlocals["\1"]'),
    (r"self\b", 'getattr(model, "__self__", model)'),
    (r"([A-Za-z_]\w*)", r'globals()["\1"]'),
)
STEP = re.compile(r"\.[A-Za-z_]\w*|\[(?:\d+|'\w*')\]")
TEMPLATES = Environment(
    loader=PackageLoader("workers.verdict"),
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
# Text from the sandbox goes into the code as a literal.
TEMPLATES.filters["code"] = lambda value: json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Reproducers:
    """Writes the reproducers of one variant of the script."""

    variant: ScriptVariant
    variables: Mapping[str, str]

    def for_failure(self, failure: Failure, seen: Observation, rate: FailureRate) -> Iterator[str]:
        """Yield the reproducers that may show this failure, the simplest first."""
        seeds = _seeds(rate)
        eager, compiled = seen.eager or Run(ended="finished"), seen.compiled or Run(ended="finished")
        error = failure.error
        if error and (failure.kind != "wrong-result" or is_own_check(error)):
            # A failure to compile doesn't depend on values, so its script is spared the seeds.
            is_seedless = rate.is_steady and error.stage in ("dynamo", "backend")
            yield from self._for_error(error, eager, compiled, [] if is_seedless else seeds)
        elif failure.kind == "crash":
            yield self._render("crash", seeds, signal=SIGNALS.get(failure.aspect, "SIGSEGV"))
        elif failure.kind == "hang":
            yield self._render("hang", seeds, seconds=math.ceil(eager.seconds + (compiled.limit or 0)))
        elif failure.kind == "graph-break":
            yield self._for_graph_break(failure, compiled)
        elif failure.kind == "recompile":
            recompiles = min(compiled.recompiles, EXPECTED_RECOMPILES + 1)
            yield self._render("recompile", [], logs="recompiles", recompiles=recompiles)
            # torch logs no recompile where it has dropped the old graph, as when a guarded object has died.
            yield self._render("graphs", [], graphs=compiled.graphs - compiled.recompiles + recompiles)
        if failure.kind == "wrong-result":
            yield from self._for_difference(failure, seen, seeds, USUAL_RTOL)
            if seen.comparison and seen.comparison.compiled_error:  # the values may be large beside the error
                yield from self._for_difference(failure, seen, seeds, rtol=0)

    def as_posted(self) -> str:
        """Return a reproducer that exits 1 if the script fails in any way."""
        return self._render("error", [0], shows_it="True", is_swallowed=False)

    def for_cost(self, kind: CostKind, limit: float, run: Run) -> str:
        """Return a reproducer that exits 1 above `limit`, in seconds, bytes or (`slow`) times eager."""
        backend = next((name for name in ("inductor", "aot_eager") if name in run.backends), "eager")
        return self._render(
            "cost",
            [],
            kind=kind,
            limit=f"{limit:.3g}",
            backends=run.backends,
            warming_backend=backend,
            fallback_random=False,
        )

    def _for_error(self, error: Error, eager: Run, compiled: Run, seeds: list[int]) -> Iterator[str]:
        is_swallowed = error in compiled.swallowed
        shows_it = _condition(error, is_swallowed=is_swallowed)
        script = self.variant.script
        ends_the_script = error == compiled.error and _is_in_last_statement(script, error.script_line)
        if not (is_swallowed or (ends_the_script and (error.call or 0) + 1 >= eager.calls)):
            marked = _with_reported_call(script, error.calling_line)
            in_eager = sorted({each.type for each in eager.call_errors})
            if marked != script:
                yield self._render(
                    "error_at_call", seeds, marked, shows_it=shows_it, raised_in_eager=in_eager
                )
        yield self._render("error", seeds, shows_it=shows_it, is_swallowed=is_swallowed)

    def _for_graph_break(self, failure: Failure, compiled: Run) -> str:
        """Return a reproducer that looks in torch's log for the break's reason or its line of the script."""
        lines = [event.line for event in compiled.events if event.reason == failure.aspect and event.line]
        code = [line_of(self.variant.script, line) for line in lines[:1]]
        marks = [mark for mark in [*code, _steady_text(failure.aspect or "")] if mark]
        return self._render("graph_break", [], logs="graph_breaks", shows_it=_any_of(marks))

    def _for_difference(
        self, failure: Failure, seen: Observation, seeds: list[int], rtol: float
    ) -> Iterator[str]:
        comparison = seen.comparison or Comparison(result="identical")
        differences: list[Comparison | SideEffect] = [comparison] if comparison.result == "different" else []
        differences += [effect for effect in seen.side_effects if effect.aspect == failure.aspect]
        backends = seen.compiled.backends if seen.compiled else []
        tolerances = f"rtol={rtol:g}, atol={_tolerance(comparison):.3g}"
        is_of_a_result = comparison.result == "different" and (comparison.subject or "").startswith("result")
        if is_of_a_result and comparison.is_pure and not TRACERS & set(backends):
            shows_it = _all_of([["AssertionError"], ["assert_close(actual, expected"]])
            yield self._render("result", seeds, tolerances=tolerances, shows_it=shows_it, is_swallowed=False)
        for difference in differences[:2]:
            if isinstance(difference, SideEffect) and difference.printed_line:
                uses_orig_mod = "_orig_mod" in self.variant.script
                yield self._render(
                    "prints", seeds, index=difference.printed_line - 1, uses_orig_mod=uses_orig_mod
                )
            elif compared := _compared(difference):
                is_of_gradients = (difference.subject or "").startswith("gradient")
                is_in_ranks = self.variant.ranks or re.search("multiprocessing", self.variant.script)
                checks_each_call = not (is_in_ranks or is_of_gradients)
                yield self._render(
                    "difference",
                    seeds,
                    aspect="gradients" if is_of_gradients else difference.aspect,
                    compared=compared,
                    tolerances=tolerances,
                    last_check=difference.call + 1
                    if checks_each_call and difference.call is not None
                    else None,
                    is_in_ranks=is_in_ranks,
                    backends=backends,
                    fallback_random=comparison.fallback_random,
                )

    def _render(self, name: str, seeds: list[int], script: str = "", logs: str = "", **values: Any) -> str:
        variant, script = self.variant, script or self.variant.script
        launcher = (
            ["-m", "torch.distributed.run", f"--nproc_per_node={variant.ranks}"] if variant.ranks else []
        )
        launcher += ["-m", "repro_templates.models", variant.models] if variant.models else []
        words = ["sys.executable", *map(json.dumps, launcher), "__file__"]
        text = TEMPLATES.get_template(f"{name}.jinja").render(
            BEFORE_TORCH=BEFORE_TORCH,
            command=f"[{', '.join(words)}]",
            variables={**self.variables, **({"TORCH_LOGS": logs} if logs else {})},
            seeds=seeds,
            uses_numpy=bool(re.search(r"\b(np|numpy)\.random\b", script)),
            models=variant.models,
            backend=variant.backend,
            **values,
        )
        head, setup = text.split(f"{BEFORE_TORCH}\n", 1)
        future, opening, rest = _split(script)
        return f"{future}{head}{opening}{setup}{chr(10) if setup else ''}{rest}"


@dataclass(frozen=True)
class ReproducersOfTest(Reproducers):
    """Writes reproducers that run a project's test, and turn its result into the usual exit status."""

    def for_failure(self, failure: Failure, seen: Observation, rate: FailureRate) -> Iterator[str]:
        yield self._for_runs(len(_seeds(rate)))

    def as_posted(self) -> str:
        return self._for_runs(1)

    def _for_runs(self, runs: int) -> str:
        assert self.variant.test
        project, launch = self.variant.test.project, self.variant.test.launch
        words = launch.script or launch.command
        if launch.pytest:
            words = ["-m", "pytest", *launch.pytest, *launch.options, "-rpfE", "--color=no"]
        return TEMPLATES.get_template("test.jinja").render(
            variables={**self.variables, **project.variables, **launch.variables},
            folders=launch.package_folders,
            words=words,
            is_python=not launch.command,
            is_pytest=bool(launch.pytest),
            runs=runs,
        )


def _seeds(rate: FailureRate) -> list[int]:
    """Return the seeds that a reproducer must try in order to see a failure of this rate."""
    if rate.is_steady:
        return [rate.seeds[0]]
    runs = math.ceil(math.log(MISSED_SHARE) / math.log(1 - rate.share))
    return rate.seeds_to_try(max(2, min(runs, MOST_RUNS)))


def _condition(error: Error, *, is_swallowed: bool) -> str:
    """Return a Python expression that recognises this error in `output`, even as other releases word it."""
    classes = sorted(REFUSALS) if error.type in REFUSALS else [error.type]
    # Old releases print only this wrapper's name.
    classes += [name for name in error.chain[:-1] if name == "InternalTorchDynamoError"]
    if is_own_check(error) or (error.has_traced_line and not is_swallowed):
        places = [error.user_code]
    else:
        places = [_steady_text(error.message)]
        is_telling = error.raised_in not in (None, "__init__", *ON_EVERY_STACK)
        places += [f"in {error.raised_in}"] if is_telling and error.type not in GENERIC_TYPES else []
    if error.type == "SystemExit":  # Python prints no traceback for it
        return "True"
    return _all_of([classes, [place for place in places if place]])


def _all_of(groups: list[list[str]]) -> str:
    return " and ".join(
        _any_of(group) if len(group) == 1 else f"({_any_of(group)})" for group in groups if group
    )


def _any_of(marks: list[str]) -> str:
    return " or ".join(f"{json.dumps(mark, ensure_ascii=False)} in output" for mark in marks) or "True"


def _steady_text(message: str) -> str:
    """Return a part of the message's first line that stays the same from run to run."""
    stretches = [found.strip() for found in STEADY_TEXT.findall(message.strip().partition("\n")[0])]
    return next((text for text in stretches if len(text) >= 20), max(stretches, key=len, default=""))


def _compared(difference: Comparison | SideEffect) -> str | None:
    """Return a Python expression for the value that differs. Its path comes from the sandbox, so check it."""
    path = difference.subject or "result"
    if difference.aspect != "state" and path.startswith(("result", "gradient")):
        return "result"
    if difference.aspect != "state":
        return '[args, kwargs, list(getattr(getattr(model, "__self__", model), "buffers", list)())]'
    length = re.fullmatch(r"len\((.*)\)", path)
    path = length[1] if length else path
    for pattern, replacement in ROOTS:
        root = re.match(pattern, path, re.ASCII)
        if root and not STEP.sub("", path[root.end() :]):
            expression = root.expand(replacement) + path[root.end() :]
            return f"len({expression})" if length else expression
    return None


def _tolerance(comparison: Comparison) -> float:
    """Return an `atol` that lies between eager's own rounding error and the bug's error."""
    if comparison.eager_error is None or comparison.compiled_error is None:
        return 1e-3
    return max(0.0, comparison.compiled_error - comparison.eager_error) / 2


def _statements(script: str) -> list[ast.stmt]:
    try:
        return parse_python(script).body
    except PARSE_ERRORS:  # the syntax of a newer Python than ours: the head then simply goes first
        return []


def _is_in_last_statement(script: str, line: int | None) -> bool:
    return all(statement.lineno <= (line or 0) for statement in _statements(script))


def _with_reported_call(script: str, line: int | None) -> str:
    """Return the script with the statement at this line wrapped in `with reported_call()`."""
    statements = (node for top in _statements(script) for node in ast.walk(top) if isinstance(node, ast.stmt))
    at_the_line = index_by_end(
        script,
        (
            node
            for node in statements
            if node.lineno <= (line or 0) <= (node.end_lineno or 0) and not hasattr(node, "body")
        ),
    )

    def edit(node: cst.CSTNode, end: Position) -> cst.CSTNode:
        if not (isinstance(node, cst.SimpleStatementLine) and end in at_the_line):
            return node
        block = cst.IndentedBlock([node.with_changes(leading_lines=[])])
        item = cst.WithItem(cst.parse_expression("reported_call()"))
        return cst.With([item], block, leading_lines=node.leading_lines)

    return edit_script(script, edit)


def _split(script: str) -> tuple[str, str, str]:
    """Split the script into its `__future__` imports, the code before it imports a package, and the rest."""
    future_end = opening_end = 0
    for statement in _statements(script):
        modules = _imported_by(statement)
        if "__future__" in modules:
            future_end = statement.end_lineno or 0
        if modules - sys.stdlib_module_names or isinstance(statement, ast.FunctionDef | ast.ClassDef):
            break
        opening_end = statement.end_lineno or 0
    lines = script.splitlines(keepends=True)
    return "".join(lines[:future_end]), "".join(lines[future_end:opening_end]), "".join(lines[opening_end:])


def _imported_by(statement: ast.stmt) -> set[str]:
    modules = [node.module or "" for node in ast.walk(statement) if isinstance(node, ast.ImportFrom)]
    modules += [
        alias.name for node in ast.walk(statement) if isinstance(node, ast.Import) for alias in node.names
    ]
    return {module.partition(".")[0] for module in modules}
