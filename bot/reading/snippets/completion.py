"""Adds what a script needs to run, where there is no doubt about it: imports, and the call of its test."""

import ast
import re
from dataclasses import dataclass, field

from bot.reading.snippets.imports import import_for
from bot.reading.snippets.syntax import analyse, parse

ENTRY_POINT = re.compile(r"test|main$|repro|run", re.IGNORECASE)


@dataclass(frozen=True)
class Script:
    code: str
    repairs: list[str] = field(default_factory=list)
    undefined_names: list[str] = field(default_factory=list)
    syntax_error: str | None = None

    @property
    def is_runnable(self) -> bool:
        return not self.undefined_names and not self.syntax_error


def complete(code: str, repairs: list[str]) -> Script:
    tree = parse(code)
    if isinstance(tree, str):
        return Script(code + "\n", repairs, syntax_error=tree)
    calls, arguments = _missing_calls(tree, code)
    names = analyse(code)
    imports = {name: line for name in names.undefined if (line := import_for(name, code))}
    lines = code.split("\n")
    if imports:
        position = _first_free_line(tree)
        lines[position:position] = [*sorted(imports.values(), key=lambda line: (line[0] == "f", line)), ""]
    if calls:
        lines += ["", "", *calls]
    added = [f"Added the missing import: {line}" for line in imports.values()]
    added += [f"Added a call, since nothing made it: {call}" for call in calls]
    undefined = [name for name in names.undefined if name not in imports] + arguments
    return Script("\n".join(lines) + "\n", repairs + added, undefined, names.error)


def _first_free_line(tree: ast.Module) -> int:
    """Imports go after `from __future__`, and after the settings that torch reads as it loads."""
    position = 0
    for node in tree.body:
        match node:
            case ast.ImportFrom(module="__future__") | ast.Import(names=[ast.alias(name="os")]):
                position = node.end_lineno or position
            case ast.Expr(value=ast.Constant()):
                position = node.end_lineno or position
            case ast.Assign(
                targets=[ast.Subscript(value=ast.Attribute(attr="environ"))], value=ast.Constant()
            ) if any(
                isinstance(earlier, ast.Import) for earlier in tree.body[:3] if earlier.lineno <= position
            ):
                position = node.end_lineno or position
            case _:
                break
    return position


def _missing_calls(tree: ast.Module, code: str) -> tuple[list[str], list[str]]:
    """The calls of the tests that nothing calls, or else the arguments that such a test waits for."""
    if re.search(r"\b(?:unittest\.main|pytest\.main|run_tests)\(", code):
        return [], []
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    if not re.search(r"def (?:test|main\b)", code) and _acts(tree):
        return [], []
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    idle = [node for node in functions if node.name not in used]
    if _acts(tree) and any(node.name in used and ENTRY_POINT.search(node.name) for node in functions):
        return [], []  # the author chose which of them to run
    tests = [node for node in idle if node.name.startswith("test") or node.name == "main"]
    if not tests and len(idle) == 1 and not _acts(tree) and not _required(idle[0]):
        tests = idle
    calls = [call for node in tests if (call := _call_of(node))]
    calls += [call for node in classes if node.name not in used for call in _test_case_calls(node)]
    return (calls, []) if calls or not tests else ([], _required(tests[0]))


def _acts(tree: ast.Module) -> bool:
    passive = (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)
    return any(
        isinstance(inner, ast.Call)
        for node in tree.body
        if not isinstance(node, passive)
        for inner in ast.walk(node)
    )


def _required(function: ast.FunctionDef) -> list[str]:
    positional = [*function.args.posonlyargs, *function.args.args]
    keywords = zip(function.args.kwonlyargs, function.args.kw_defaults, strict=True)
    required = positional[: len(positional) - len(function.args.defaults)]
    return [argument.arg for argument in required + [name for name, default in keywords if default is None]]


def _call_of(test: ast.FunctionDef) -> str | None:
    required = _required(test)
    if not required:
        return f"{test.name}()"
    uses_self = any(isinstance(node, ast.Name) and node.id == "self" for node in ast.walk(test))
    return f"{test.name}(None)" if required == ["self"] and not uses_self else None


def _test_case_calls(case: ast.ClassDef) -> list[str]:
    methods = [node for node in case.body if isinstance(node, ast.FunctionDef)]
    tests = [node.name for node in methods if node.name.startswith("test") and _required(node) == ["self"]]
    match case.bases:
        case [ast.Name(id="TestCase") | ast.Attribute(attr="TestCase")]:
            # Unlike unittest.main(), debug() lets the exception out.
            return [f'{case.name}("{name}").debug()' for name in tests]
        case [] if case.name.startswith("Test") and len(tests) == len(methods):
            return [f"{case.name}().{name}()" for name in tests]
    return []
