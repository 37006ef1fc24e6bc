"""The minimal script as a pytest test. It is offered only if it fails and passes as the script does."""

import ast
import textwrap
from collections.abc import Iterator
from functools import partial

import libcst as cst

from workers.follow_ups.minimise.drafts import NameBindings, rebuilt
from workers.follow_ups.minimise.search import named
from workers.schema.follow_up import TEST, MinimisedScript
from workers.schema.kinds import COUNTERS, KINDS, Kind
from workers.schema.observation import Observation
from workers.script.editing import Position, dotted, edit_script, replace_expression
from workers.search.resume import ResumedInvestigation
from workers.verdict.same_failure import is_alike

NAME = "test_under_torch_compile"
# As pytest calls it: with arguments of its own, and taking any exit for a failure.
CALL = f"""
import sys

sys.argv = ["pytest", "-q", "test_repro.py"]
try:
    {NAME}()
except SystemExit:
    raise RuntimeError("the test exits")
"""
OPENING = ["torch._dynamo.reset()", "torch.manual_seed(0)"]
# For a script that only prints, or leaves the judging to the harness.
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
    bad, good = repro.baseline, shrinking.passes_on[:1]
    for test in written_tests(script, repro.failure.kind, repro.job.variables):
        trials = named(test + CALL, repro, TEST, partial(is_alike, repro.failure))
        for cell in (bad, *good):
            trials.start(cell)
        # With no good release, the run in which nothing is compiled shows that the test can pass.
        seen = [trials.observe(cell).compiled for cell in good] or [trials.observe(bad).eager]
        passes = all(run and run.ended == "finished" for run in seen)
        if passes and trials.outcome(bad) == "bad" and _ends(trials.observe(bad)) != "finished":
            return test
    return None


def written_tests(script: str, kind: Kind, variables: dict[str, str]) -> Iterator[str]:
    """The plainest first. Dynamo treats globals otherwise, so the names may have to stay global."""
    for text, helpers in _with_checks(script, kind):
        tree = _as_if_main(ast.parse(edit_script(text, _without_command_line)))
        head = [statement for statement in tree.body if _belongs_at_the_top(statement)]
        settings = [f"os.environ[{name!r}] = {value!r}" for name, value in variables.items()]
        imports = [*(["import os", *settings] if settings else []), *(["import copy"] if helpers else [])]
        imports += [*map(ast.unparse, head), "import torch._dynamo"]
        body = ast.Module([statement for statement in tree.body if statement not in head], [])
        opening = [*OPENING, *([f"{COUNTERS}.clear()"] if KINDS[kind].assertion else [])]
        bound = sorted(name for scope, name in NameBindings(body).binders if scope is body)
        for declaration in ([], [f"global {', '.join(bound)}"])[: 1 + bool(bound)]:
            # As a tree, so that indenting can't change a string of several lines.
            function = ast.parse(
                f"def {NAME}():\n" + textwrap.indent("\n".join([*declaration, *opening]), "    ")
            )
            assert isinstance(function.body[0], ast.FunctionDef)
            function.body[0].body += body.body
            yield "\n\n\n".join(["\n".join(imports), *helpers, ast.unparse(function)]) + "\n"


def _with_checks(script: str, kind: Kind) -> Iterator[tuple[str, list[str]]]:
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
    """Under pytest, `sys.argv` holds pytest's own arguments."""
    match node:
        case cst.Call(func=cst.Attribute(attr=cst.Name("parse_args" | "parse_known_args")), args=[]):
            return node.with_changes(args=[cst.Arg(cst.List([]))])
    return node


def _as_if_main(tree: ast.Module) -> ast.Module:
    """Under pytest a module's name is not `__main__`, and `sys.exit(main())` is a failure."""
    guards = [
        statement
        for statement in tree.body
        if isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)
    ]
    exits = {
        node: node.args[0]
        for guard in guards
        for node in ast.walk(guard)
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("sys.exit", "exit") and node.args
    }
    swaps: dict[ast.AST, ast.AST | list[ast.stmt]] = {guard: guard.body for guard in guards}
    unguarded: ast.Module = rebuilt(tree, swaps | exits)
    return unguarded


def _belongs_at_the_top(statement: ast.stmt) -> bool:
    """torch reads its variables when it is imported."""
    is_setting = isinstance(statement, ast.Assign | ast.Expr) and ast.unparse(statement).startswith(
        "os.environ"
    )
    return is_setting or isinstance(statement, ast.Import | ast.ImportFrom)


def _ends(seen: Observation) -> str | None:
    """How the run that is compiled in earnest ended, which is the one that pytest would make."""
    return seen.compiled.ended if seen.compiled else None
