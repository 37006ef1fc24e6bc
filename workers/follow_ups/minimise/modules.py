"""Turns a module that is made once into a function, with its layers as globals."""

import ast
import copy
from collections.abc import Iterator

from workers.follow_ups.minimise.drafts import Draft, rebuilt
from workers.follow_ups.minimise.recording import parameters_of
from workers.follow_ups.minimise.shortcuts import calls_of


def forwards(draft: Draft) -> Iterator[Draft]:
    """Yield the draft with a class's `forward` in place of the class, and of its one instance."""
    for module in (node for node in draft.tree.body if isinstance(node, ast.ClassDef)):
        methods = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
        made = calls_of(module.name, draft)
        if len(made) == 1 and "forward" in methods and methods.keys() <= {"__init__", "forward"}:
            yield _as_a_function(draft, module, methods, made[0])


def _as_a_function(
    draft: Draft, module: ast.ClassDef, methods: dict[str, ast.FunctionDef], made: ast.Call
) -> Draft:
    taken = {node.id for node in ast.walk(draft.tree) if isinstance(node, ast.Name)}
    taken |= {node.arg for node in ast.walk(draft.tree) if isinstance(node, ast.arg)}

    def free(name: str) -> str:
        return free(f"{name}_") if name in taken else name

    as_globals: dict[ast.AST, ast.AST] = {
        node: ast.Name(free(node.attr), node.ctx)
        for node in ast.walk(module)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"
    }
    function = rebuilt(methods["forward"], as_globals)
    function.name = free("forward")
    function.args.args = function.args.args[1:]
    setup: list[ast.stmt] = []
    if initialiser := methods.get("__init__"):
        body = rebuilt(initialiser, as_globals | _arguments_written_in(initialiser, made)).body
        setup = [node for node in body if not ast.unparse(node).startswith(("super(", "pass"))]
    return draft.swapped({module: [*setup, function], made: ast.Name(function.name, ast.Load())})


def _arguments_written_in(initialiser: ast.FunctionDef, made: ast.Call) -> dict[ast.AST, ast.AST]:
    """Return, for each use of a parameter, the expression that it was given or that is its default."""
    names = parameters_of(initialiser)
    given: dict[str | None, ast.expr] = dict(zip(names[::-1], initialiser.args.defaults[::-1], strict=False))
    given |= zip(names, made.args, strict=False)
    given |= {keyword.arg: keyword.value for keyword in made.keywords}
    return {
        node: copy.deepcopy(given[node.id])
        for node in ast.walk(initialiser)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in given
    }
