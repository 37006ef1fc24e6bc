"""Works out from a script's syntax tree which definitions it reaches, and whether it runs the compiler.

This follows whole functions, and asks what a call that we add would reach. The runner's `LiveCode` answers a
different question: which single expressions can affect a finished script.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from bot.reading.snippets.syntax import analyse, parse, without_comments
from workers.script.editing import first_line, last_line

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef

# The patterns below match a *reference*: a dotted name with its imports resolved, or a keyword argument.
WRAPPER = (
    r"\btorch\.(?:compiler\.)?compile\b|dynamo\.(?:eval_frame\.)?optimize\w*|\.compile\((?=\)|fullgraph|dynamic"
    r"|backend|mode|options)|\bcompile_repeated_blocks\b|\baot_(?:function|module)\b"
)
# A reference that wraps a function, and compiles only when the result is called: `torch.compile`.
WRAPS = re.compile(WRAPPER)
# A reference that uses torch.compile, directly or through a library: `torch.compile`, `torch_compile=True`.
COMPILES = re.compile(
    rf"{WRAPPER}|dynamo\.(?:export|explain)\b|\baot_export_module\b|\bdynamo_backend ?=(?! ?[\"']no)"
    r"|\bTorchDynamoPlugin\b|\btorch_compile(?:_backend|_mode)? ?= ?(?!False|None)|\bCompileConfig\b"
    r"|\bcache_implementation ?= ?[\"']static\W|\btransformers\.(?:\w+\.)?StaticCache\b"  # generate compiles
    r"|\b_inductor\.(?:\w+\.)?(?:standalone_)?compile(?:_fx\w*)?\b(?!\.)"
)
# A reference that enters the compiler in another way: `torch.export.export`, `make_fx`.
TRACES = re.compile(
    r"\btorch\.export\.export|\bmake_fx$|\.(?:aoti?_\w+|run_repro|dynamo_export)$|^aot_\w+$|^dynamo=True$"
)
# These may run the compiler, but don't show that an issue is about it: ONNX export traces only from torch 2.9
# on, and `self.common` compiles its argument only in Inductor's own tests.
MAY_TRACE = ("torch.onnx.export", "self.common")
TEST_RUNNERS = ("unittest.main", "pytest.main", "run_tests")
# A decorator with one of these in its name hands the function to a library, which calls it.
REGISTERING = ("register", "impl", "_op", "fixture")
# These methods prepare a model without running it.
PREPARING = frozenset({"eval", "train", "to", "cuda", "half", "parameters"})
# Each uncalled definition costs one pass over the whole script.
MAX_UNCALLED = 100
LONGEST_DOTTED_NAME = 8  # every prefix of a name is a reference too, so the cost is quadratic


@dataclass(eq=False)
class Scope:
    """The module, a class or a function, without the bodies of the functions inside it."""

    node: ast.Module | Definition
    key: str = ""  # how other code refers to it: "f", or ".f" for a method
    is_implicit: bool = False  # reached along with its parent, though nothing names it
    is_compiled: bool = False  # it has a compile decorator
    compiles: bool = False  # running it runs the compiler, through its code or its decorator
    parameters: set[str] = field(default_factory=set)
    inner: list["Scope"] = field(default_factory=list)
    names: list[ast.Name] = field(default_factory=list)  # the variables that it reads
    keys: set[str] = field(default_factory=set)  # the keys of the scopes that it may call
    references: list[str] = field(default_factory=list)


class Usage:
    """The scopes of a script, and which of them a run of the script reaches."""

    def __init__(self, tree: ast.Module) -> None:
        self._imports: dict[str, str] = {}
        self._wrapped: set[str] = set()  # globals that are bound to something compiled
        self._prepared: set[ast.expr] = set()
        self.module = Scope(tree)
        self.scopes = [self.module]
        for scope in self.scopes:  # the list grows as inner scopes are found
            self._read(scope)
        self.references = [reference for scope in self.scopes for reference in scope.references]
        self.reached = self.reach()
        runners = [name for scope in self.reached for name in scope.references if name.endswith(TEST_RUNNERS)]
        self.has_test_runner = bool(runners)
        if runners:
            for scope in self.module.inner:
                is_collected = "pytest.main" in runners and scope.key.startswith("test")
                scope.is_implicit |= is_collected or isinstance(scope.node, ast.ClassDef)
            self.reached = self.reach()
        self.runs_compiler = any(scope.compiles for scope in self.reached)

    @cached_property
    def uncalled(self) -> dict[Scope, set[Scope]]:
        """The top-level definitions that may lack only a call, each with the scopes that a call would reach.

        There are none if the script already runs the compiler, or if it makes calls and never compiles. If it
        has code that compiles, only the definitions that lead there count.
        """
        compiles = has_entry_point(self.references)
        if self.runs_compiler or (not compiles and self._has_top_level_call()):
            return {}
        idle = [scope for scope in self.module.inner if scope not in self.reached][:MAX_UNCALLED]
        reaches = {scope: self.reach(scope) for scope in idle}
        return {
            scope: reach
            for scope, reach in reaches.items()
            if not compiles or any(inner.compiles for inner in reach)
        }

    @cached_property
    def needed(self) -> set[Scope]:
        """The scopes that the script reaches, or would reach if its uncalled definitions were called."""
        return self.reached.union(*self.uncalled.values())

    @property
    def unused(self) -> frozenset[str]:
        """The names of the top-level definitions that the script could do without."""
        return frozenset(scope.key for scope in self.module.inner if scope not in self.needed)

    def reach(self, *called: Scope) -> set[Scope]:
        """Return the scopes that may run if the module runs, and then the scopes in `called` are called."""
        reached: set[Scope] = set()
        keys: set[str] = set()
        waiting: dict[str, list[Scope]] = defaultdict(list)
        pending = [self.module, *called]
        while pending:
            scope = pending.pop()
            if scope in reached:
                continue
            reached.add(scope)
            for inner in scope.inner:
                if inner.is_implicit or inner.key in keys:
                    pending.append(inner)
                else:
                    waiting[inner.key].append(inner)
            for key in scope.keys - keys:
                pending += waiting.pop(key, [])
            keys |= scope.keys
        return reached

    def _has_top_level_call(self) -> bool:
        statements = (node for node in self.module.node.body if not isinstance(node, Definition))
        return any(isinstance(inner, ast.Call) for node in statements for inner in ast.walk(node))

    def _read(self, scope: Scope) -> None:
        """Record what a scope uses. A top-level `torch.compile` counts only once its result is used."""
        for statement in scope.node.body:
            wrapped = self._wrapped_name(statement) if scope is self.module else None
            compiled_before = scope.compiles
            self._read_statement(statement, scope)
            if wrapped:
                scope.compiles = compiled_before
                self._wrapped.add(wrapped)

    def _read_statement(self, statement: ast.stmt, scope: Scope) -> None:
        pending: list[ast.AST] = [statement]  # no recursion: a script may be nested very deeply
        while pending:
            node = pending.pop()
            if isinstance(node, Definition):
                self._define(node, scope)
                continue
            self._record(node, scope)
            if isinstance(node, ast.Attribute):
                pending.append(node.value)
            elif not isinstance(node, ast.Name | ast.Constant):
                pending += reversed(list(ast.iter_child_nodes(node)))

    def _record(self, node: ast.AST, scope: Scope) -> None:
        """Add to the scope the variable, attribute or import that this one node uses."""
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            scope.names.append(node.target)
        elif (
            isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id not in scope.parameters
        ):
            scope.names.append(node)
            scope.keys.add(node.id)
            scope.compiles |= node.id in self._wrapped and node not in self._prepared
        elif isinstance(node, ast.Attribute):
            scope.keys.add(f".{node.attr}")
            if node.attr in PREPARING:
                self._prepared.add(node.value)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            self._import(node, scope)
        if reference := self._reference(node):
            scope.references.append(reference)
            scope.compiles |= _is_entry_point(reference)

    def _import(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> None:
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            scope.references.append(prefix + alias.name)
            if prefix or alias.asname:
                self._imports[alias.asname or alias.name] = prefix + alias.name

    def _define(self, node: Definition, parent: Scope) -> None:
        """Add the scope of a function or a class to its parent."""
        decorators = [
            self._dotted(getattr(decorator, "func", decorator)) for decorator in node.decorator_list
        ]
        scope = Scope(node, node.name)
        if isinstance(node, Function):
            scope.parameters = {parameter.arg for parameter in (*node.args.args, *node.args.kwonlyargs)}
        scope.is_implicit = any(word in name for name in decorators for word in REGISTERING)
        if isinstance(parent.node, ast.ClassDef):
            scope.key = f".{node.name}"
            # A base class other than nn.Module may call any method.
            is_plain = all(self._dotted(base).endswith("nn.Module") for base in parent.node.bases)
            is_test = node.name.startswith("test") and not parent.node.bases
            scope.is_implicit |= (
                node.name == "forward" or node.name.startswith("__") or is_test or not is_plain
            )
        parent.inner.append(scope)
        self.scopes.append(scope)

        # Decorators, defaults and bases run in the parent, but a compile decorator compiles only later.
        compiled_before, parent.compiles = parent.compiles, False
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.stmt):
                for inner in ast.walk(child):
                    self._record(inner, parent)
        scope.is_compiled = scope.compiles = parent.compiles
        parent.compiles = compiled_before

    def _wrapped_name(self, statement: ast.stmt) -> str | None:
        """Return the variable that the statement binds to something compiled, if it does.

        That is `model` for `model = torch.compile(net)`, `model.unet = torch.compile(net)` and
        `model.compile()`.
        """
        match statement:
            case ast.Assign(targets=[target], value=value):
                pass
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=target, attr=method)) as value):
                if not method.startswith("compile"):
                    return None
            case _:
                return None
        callee = value.func if isinstance(value, ast.Call) else value
        if isinstance(callee, ast.Call) and (not callee.args or "optimize" in self._dotted(callee.func)):
            callee = callee.func  # a decorator, applied by hand
        is_wrapper = not isinstance(callee, ast.Call) and (
            WRAPS.search(self._dotted(callee)) or WRAPS.search(self._reference(value))
        )
        while isinstance(target, ast.Attribute):
            target = target.value
        return target.id if is_wrapper and isinstance(target, ast.Name) else None

    def _reference(self, node: ast.AST) -> str:
        """Return the node as a reference, such as `torch.compile` or `fullgraph=True`, or else ""."""
        if isinstance(node, ast.Attribute | ast.Name):
            return self._dotted(node)
        if isinstance(node, ast.keyword) and node.arg:
            return _keyword_reference(node.arg, node.value)
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "attr", "") == "cache_implementation":
            return _keyword_reference("cache_implementation", node.value)
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "compile" and not node.args:
            if WRAPS.search(self._dotted(node.func)):
                return ""  # this is `torch.compile`, whose name is already a reference
            return f".compile({next((keyword.arg for keyword in node.keywords if keyword.arg), '')})"
        return ""

    def _dotted(self, node: ast.AST) -> str:
        """Return the dotted name of an expression, with an import's alias replaced by its full name."""
        parts: list[str] = []
        while isinstance(node, ast.Attribute) and len(parts) < LONGEST_DOTTED_NAME:
            parts.insert(0, node.attr)
            node = node.value
        root = self._imports.get(node.id, node.id) if isinstance(node, ast.Name) else ""
        return ".".join([root, *parts])


def _keyword_reference(name: str, node: ast.expr) -> str:
    """Return `name=value`. Only on/off values are kept, since any other text could match a pattern."""
    value = getattr(node, "value", ...)
    if value not in (True, False, None, "no", "static"):
        value = ...
    return f"{name}={value!r}"


@lru_cache(maxsize=4)  # several steps ask about the same code in a row
def usage_of(code: str) -> Usage | None:
    """Analyse what the code reaches. Return None if it doesn't parse."""
    tree = parse(code)
    return None if isinstance(tree, str) else Usage(tree)


def references_in(code: str) -> list[str]:
    """Return the dotted names and keyword arguments that the code uses, or its lines if it doesn't parse."""
    usage = usage_of(code)
    return list(dict.fromkeys(usage.references)) if usage else without_comments(code).split("\n")


def undefined_in_reach(code: str) -> list[str]:
    """Return the undefined names that a run of the code could hit, in order of use."""
    usage, names = usage_of(code), analyse(code)
    if usage is None or not names.undefined:
        return []
    # The body of a class runs whether or not anything uses the class.
    running = usage.needed | {scope for scope in usage.module.inner if isinstance(scope.node, ast.ClassDef)}
    met = {
        name.id
        for scope in running
        for name in scope.names
        if (name.lineno, name.col_offset) in names.undefined_at
    }
    return [name for name in names.undefined if name in met]


def effective_lines(code: str, unused: Container[str] = ()) -> list[str]:
    """Return the code's lines with comments, docstrings and the `unused` top-level definitions blanked."""
    lines = [line.rstrip() for line in without_comments(code).split("\n")]
    usage = usage_of(code)
    for scope in usage.scopes if usage else []:
        for node in scope.node.body:
            is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
            is_unused = isinstance(node, Definition) and not scope.key and node.name in unused
            if is_unused or (is_docstring and node.lineno != getattr(scope.node, "lineno", 0)):
                first, last = first_line(node), last_line(node)
                lines[first - 1 : last] = [""] * (last - first + 1)
    return lines


def has_entry_point(references: Iterable[str]) -> bool:
    """Return whether any of the references enters the compiler."""
    return any(map(_is_entry_point, references))


@lru_cache(maxsize=1024)
def _is_entry_point(reference: str) -> bool:
    return bool(COMPILES.search(reference) or TRACES.search(reference) or reference in MAY_TRACE)
