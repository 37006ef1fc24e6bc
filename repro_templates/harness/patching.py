"""Applies the parts of an override that aren't arguments of torch.compile, in this process alone.

It can replace a package's files or single definitions, keep a function out of the graph, or switch off one of
the compiler's subsystems.
"""

from __future__ import annotations
import __future__

import ast
import functools
import gc
import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, Callable, Iterator

from repro_templates.harness.importing import when_imported
from repro_templates.harness.request import NAME_LENGTH, Json, Request, module_of

LAZY_ANNOTATIONS = __future__.annotations.compiler_flag
BISECTOR = "torch._inductor.compiler_bisector.CompilerBisector"
MOST_APPLICATIONS = 2000


def overlay_sources(sources: dict[str, str]) -> None:
    """Make later imports load these sources, which may replace a package's files or add new ones."""
    if sources:
        sys.meta_path.insert(0, SourceFinder(sources))


class SourceFinder:
    """An import hook that serves the given sources, by path from site-packages, in place of files on disk."""

    def __init__(self, sources: dict[str, str]) -> None:
        self.sources = sources

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        stem = name.replace(".", "/")
        file = next((file for file in (f"{stem}.py", f"{stem}/__init__.py") if file in self.sources), None)
        if file is None:
            return None
        package: Any = importlib.machinery.PathFinder.find_spec(name.partition(".")[0])
        place = str(Path(package.origin).parent.parent / file)
        return importlib.util.spec_from_file_location(
            name, place, loader=_Loader(name, place, self.sources[file])
        )


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, source: str) -> None:
        super().__init__(name, path)
        self.source = source

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.source, self.path, "exec", dont_inherit=True)


def swap_definitions(swaps: list[Json]) -> None:
    """Replace, add or delete definitions in modules: now if a module is imported, or else when it is."""
    pending = [swap for swap in swaps if swap["module"] in sys.modules]
    for swap in swaps:
        if swap not in pending:
            when_imported(swap["module"], functools.partial(_swap, swap))
    while pending:  # retry, because one swap may depend on another, in any module
        failed: list[Json] = []
        for swap in pending:
            try:
                _swap(swap, sys.modules[swap["module"]])
            except (ImportError, NameError, AttributeError):
                if len(failed) + 1 == len(pending):
                    raise
                failed.append(swap)
        pending = failed


def _swap(swap: Json, module: Any) -> None:
    owner = functools.reduce(getattr, filter(None, swap["owner"].split(".")), module)
    if not swap["source"]:
        delattr(owner, swap["name"])
        return
    source = swap["source"].lstrip("\n")
    node: Any = ast.parse(f"if 1:\n{source}" if source[0].isspace() else source).body[0]
    node = node.body[0] if isinstance(node, ast.If) else node
    if (
        isinstance(node, ast.FunctionDef)
        and swap["lines"]
        and _replace_code(node, swap["lines"], module, owner)
    ):
        return
    if not (isinstance(node, ast.AnnAssign) and node.value is None):
        value = _evaluate(node, swap["name"], module, owner)
        for holder in [owner, *(_importers(module, swap["name"]) if owner is module else ())]:
            setattr(holder, swap["name"], value)


def _importers(module: Any, name: str) -> list[Any]:
    """Return the modules of the same package that have imported this global by its name."""
    package, old = module.__name__.partition(".")[0], vars(module).get(name)
    siblings = [each for path, each in list(sys.modules.items()) if path.partition(".")[0] == package]
    return [each for each in siblings if old is not None and getattr(each, "__dict__", {}).get(name) is old]


def _replace_code(node: ast.FunctionDef, lines: list[int], module: Any, owner: Any) -> bool:
    """Give the new code to each live function defined in `lines`, and return whether there was one.

    Rebinding the name isn't enough, because a decorator or a table may still hold the old function.
    """
    decorators, node.decorator_list = node.decorator_list, []
    new = _evaluate(node, node.name, module, owner)
    node.decorator_list = decorators
    # Its inner functions may be alive too, such as a decorator's wrappers.
    codes = {(code.co_name, code.co_freevars): code for code in codes_within(new.__code__)}
    is_replaced = False
    for function in _functions(module.__file__):
        old = function.__code__
        code = codes.get((old.co_name, old.co_freevars))
        if code and lines[0] <= old.co_firstlineno <= lines[1]:
            function.__code__ = code
            if code is new.__code__:
                function.__defaults__, function.__kwdefaults__ = new.__defaults__, new.__kwdefaults__
                is_replaced = True
    return is_replaced


def _evaluate(node: ast.stmt, name: str, module: Any, owner: Any) -> Any:
    """Execute a definition, and return the value of `name`. A method's `super()` is bound to `owner`."""
    tree: Any = ast.parse("pass" if owner is module else f"class {owner.__name__}: pass")
    (tree if owner is module else tree.body[0]).body = [node]
    names: Json = {}
    # Put it on line 1, so that no later swap, which searches by line, mistakes it for its own target.
    for part in ast.walk(tree):
        if hasattr(part, "lineno"):
            part.lineno = part.end_lineno = 1  # type: ignore[attr-defined]
            part.col_offset = part.end_col_offset = 0  # type: ignore[attr-defined]
    exec(compile(tree, module.__file__, "exec", LAZY_ANNOTATIONS, dont_inherit=True), vars(module), names)
    if owner is module:
        return names[name]
    value = vars(names[owner.__name__])[name]
    function = getattr(value, "__func__", getattr(value, "fget", value))
    if isinstance(function, FunctionType) and "__class__" in function.__code__.co_freevars:
        (function.__closure__ or ())[function.__code__.co_freevars.index("__class__")].cell_contents = owner
    return value


def codes_within(code: CodeType) -> Iterator[CodeType]:
    """Yield the code of each function that this code defines, at any depth, and then the code itself."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_within(constant)
    yield code


def _functions(file: str) -> list[FunctionType]:
    gc.unfreeze()  # a warm process has frozen its objects, which hides them from `get_objects`
    found = [
        each for each in gc.get_objects() if type(each) is FunctionType and each.__code__.co_filename == file
    ]
    gc.freeze()
    return found


def missing_setting(request: Request) -> str | None:
    """Return a requested setting that this torch lacks. Old releases would silently accept and ignore it."""
    for name in [*request.settings, *([BISECTOR] if request.subsystem else [])]:
        try:
            holder, attribute = _holder(name)
            getattr(holder, attribute)
        except (ImportError, AttributeError):
            return name
    return None


def _holder(name: str) -> tuple[Any, str]:
    module = module_of(name)
    holder = importlib.import_module(module)
    *groups, attribute = name[len(module) + 1 :].split(".")
    for group in groups:
        holder = getattr(holder, group)
    return holder, attribute


def keep_out_of_graph(tree: ast.Module, function: str) -> None:
    """Decorate the named function with torch._dynamo.disable, without changing any line number."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == function:
            decorator = ast.parse("__import__('torch._dynamo')._dynamo.disable", mode="eval").body
            for part in ast.walk(decorator):
                ast.copy_location(part, node)
            node.decorator_list.append(decorator)


def limit_subsystem(subsystem: str, keep: int, applications: list[str]) -> None:
    """Make torch's compiler bisector skip a subsystem after `keep` uses, and list each in `applications`."""

    def disable(backend: str, asked: str, describe: Callable[[], str] | None = None) -> bool:
        if asked != subsystem:
            return False
        if len(applications) < MOST_APPLICATIONS:
            applications.append(str(describe() if describe else asked)[:NAME_LENGTH])
        return len(applications) > keep

    getattr(*_holder(BISECTOR)).disable_subsystem = staticmethod(disable)
