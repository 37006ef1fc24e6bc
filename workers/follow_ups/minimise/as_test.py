"""Rewrites the minimal script as a pytest test."""

import ast
import textwrap
from collections.abc import Iterator
from functools import partial

import libcst as cst

from repro_templates.parsing import parse_python
from workers.follow_ups.minimise.drafts import Import, NameBindings, calls_under, rebuilt
from workers.follow_ups.minimise.search import has_finished, trials_of_script
from workers.schema.follow_up import TEST, MinimisedScript
from workers.schema.kinds import COUNTERS, KINDS, Kind
from workers.script.editing import Position, dotted, edit_script, replace_expression
from workers.search.resume import ResumedInvestigation
from workers.verdict.same_failure import is_alike

NAME = "test_under_torch_compile"
# Calls the test as pytest would: with pytest's own arguments, and treating any exit as a failure.
CALL = f"""
import sys

sys.argv = ["pytest", "-q", "test_repro.py"]
try:
    {NAME}()
except SystemExit:
    raise RuntimeError("the test exits")
"""
OPENING = ["torch._dynamo.reset()", "torch.manual_seed(0)"]
# Replaces torch.compile in a script that has no assertion of its own.
CHECKED_COMPILE = """\
def checked_compile(function=None, **options):
    if function is None:
        return lambda decorated: checked_compile(decorated, **options)
    compiled = torch.compile(function, **options)

    def call(*args, **kwargs):
        eager_args, eager_kwargs = copy.deepcopy((args, kwargs))
        with torch.random.fork_rng():
            expected = function(*eager_args, **eager_kwargs)
        actual = compiled(*args, **kwargs)
        torch.testing.assert_close(actual, expected)
        return actual

    return call"""


def verified_test(script: str, repro: ResumedInvestigation, shrinking: MinimisedScript) -> str | None:
    """Return the script as a test that was seen to fail with the bug and to pass without it, or else None."""
    bad, good = repro.baseline, shrinking.passes_on[:1]
    for test in written_tests(script, repro.failure.kind, repro.job.variables):
        trials = trials_of_script(test + CALL, repro, TEST, partial(is_alike, repro.failure))
        for cell in (bad, *good):
            trials.start(cell)
        # If no release is good, the eager run must show that the test can pass.
        seen = [trials.observe(cell).compiled for cell in good] or [trials.observe(bad).eager]
        passes = all(map(has_finished, seen))
        if passes and trials.outcome(bad) == "bad" and not has_finished(trials.observe(bad).compiled):
            return test
    return None


def written_tests(script: str, kind: Kind, variables: dict[str, str]) -> Iterator[str]:
    """Yield ways to write the script as a test, the simplest first."""
    for text, helpers in _with_checks(script, kind):
        tree = _as_if_main(parse_python(edit_script(text, _without_command_line)))
        head = [statement for statement in tree.body if _belongs_at_the_top(statement)]
        body = ast.Module([statement for statement in tree.body if statement not in head], [])
        settings = [f"os.environ[{name!r}] = {value!r}" for name, value in variables.items()]
        imports = ["import os", *settings] if settings else []
        if helpers:
            imports.append("import copy")
        imports += [*map(ast.unparse, head), "import torch._dynamo"]
        preamble = "\n\n\n".join(["\n".join(imports), *helpers, ""])
        opening = [*OPENING, f"{COUNTERS}.clear()"] if KINDS[kind].assertion else OPENING
        yield preamble + _test_function(opening, body)
        # Dynamo treats globals differently from locals, so the bug may need the names to stay global.
        if bound := sorted(name for scope, name in NameBindings(body).binders if scope is body):
            yield preamble + _test_function([f"global {', '.join(bound)}", *opening], body)


def _test_function(opening: list[str], body: ast.Module) -> str:
    # Join the two as trees, because indenting the text would change multi-line strings.
    [function] = parse_python(f"def {NAME}():\n" + textwrap.indent("\n".join(opening), "    ")).body
    assert isinstance(function, ast.FunctionDef)
    function.body += body.body
    return ast.unparse(function) + "\n"


def _with_checks(script: str, kind: Kind) -> Iterator[tuple[str, list[str]]]:
    """Yield the script, then versions of it with an added assertion, each with the helpers that it needs."""
    yield script, []
    if assertion := KINDS[kind].assertion:
        yield f"{script}{assertion}\n", []
    if kind == "wrong-result":
        yield edit_script(script, _with_checked_compile), [CHECKED_COMPILE]


def _with_checked_compile(node: cst.CSTNode, _: Position) -> cst.CSTNode:
    if isinstance(node, cst.Attribute) and dotted(node) == "torch.compile":
        return replace_expression(node, "checked_compile")
    return node


def _without_command_line(node: cst.CSTNode, _: Position) -> cst.CSTNode:
    """Make argparse parse an empty list, because under pytest `sys.argv` holds pytest's own arguments."""
    match node:
        case cst.Call(func=cst.Attribute(attr=cst.Name("parse_args" | "parse_known_args")), args=[]):
            return node.with_changes(args=[cst.Arg(cst.List([]))])
    return node


def _as_if_main(tree: ast.Module) -> ast.Module:
    """Unwrap `if __name__ == "__main__"` and `sys.exit(main())`, neither of which works under pytest."""
    guards = [node for node in tree.body if isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)]
    exits = {
        node: node.args[0]
        for guard in guards
        for node in calls_under(guard)
        if ast.unparse(node.func) in ("sys.exit", "exit") and node.args
    }
    swaps: dict[ast.AST, ast.AST | list[ast.stmt]] = {guard: guard.body for guard in guards}
    unguarded: ast.Module = rebuilt(tree, swaps | exits)
    return unguarded


def _belongs_at_the_top(statement: ast.stmt) -> bool:
    """Return whether this is an import, or sets an environment variable that torch may read at import."""
    if isinstance(statement, ast.Assign | ast.Expr):
        return ast.unparse(statement).startswith("os.environ")
    return isinstance(statement, Import)
