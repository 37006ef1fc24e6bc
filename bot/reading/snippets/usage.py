"""What a script does, read from its syntax tree: which definitions it reaches, and whether it compiles."""

import ast
import re
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from bot.reading.snippets.syntax import analyse, parse, without_comments

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef

# These match a reference: a dotted name with its imports resolved, or a keyword argument.
WRAPPER = (
    r"\btorch\.(?:compiler\.)?compile\b|dynamo\.(?:eval_frame\.)?optimize\w*|\.compile\((?=\)|fullgraph|dynamic"
    r"|backend|mode|options)|\bcompile_repeated_blocks\b|\baot_(?:function|module)\b"
)
WRAPS = re.compile(WRAPPER)  # nothing is compiled until the result is called
COMPILES = re.compile(
    rf"{WRAPPER}|dynamo\.(?:export|explain)\b|\baot_export_module\b|\bdynamo_backend ?=(?! ?[\"']no)"
    r"|\bTorchDynamoPlugin\b|\btorch_compile(?:_backend|_mode)? ?= ?(?!False|None)|\bCompileConfig\b"
    r"|\bcache_implementation ?= ?[\"']static\W|\btransformers\.(?:\w+\.)?StaticCache\b"  # generate compiles
    r"|\b_inductor\.(?:\w+\.)?(?:standalone_)?compile(?:_fx\w*)?\b(?!\.)"
)
# The other ways into the compiler.
TRACES = re.compile(
    r"\btorch\.export\.export|\bmake_fx$|\.(?:aoti?_\w+|run_repro|dynamo_export)$|^aot_\w+$|^dynamo=True$"
)
# These don't tell what an issue is about: ONNX export traces only from torch 2.9 on, and only in
# Inductor's own tests does `self.common` compile its argument.
MAY_TRACE = ("torch.onnx.export", "self.common")
TEST_RUNNERS = ("unittest.main", "pytest.main", "run_tests")
# A decorator with one of these in its name hands the function to a library, which calls it.
REGISTERING = ("register", "impl", "_op", "fixture")
# A model is only prepared by these methods, not run.
PREPARING = frozenset({"eval", "train", "to", "cuda", "half", "parameters"})
# Each one is followed through the whole script.
MAX_UNCALLED = 100
LONGEST_DOTTED_NAME = 8  # each prefix of a chain is a reference, so a long one costs its square


@dataclass(eq=False)
class Scope:
    """The module, a class or a function, without the bodies of the functions inside it."""

    node: ast.Module | Definition
    key: str = ""  # how other code refers to it: "f", or ".f" for a method
    is_implicit: bool = False  # reached along with its parent, though nothing names it
    is_compiled: bool = False  # by a decorator
    compiles: bool = False  # when it runs, by its own code or by its decorator
    parameters: set[str] = field(default_factory=set)
    inner: list["Scope"] = field(default_factory=list)
    names: list[ast.Name] = field(default_factory=list)  # those that are read
    keys: set[str] = field(default_factory=set)  # those of the scopes that it may call
    references: list[str] = field(default_factory=list)


class Usage:
    """The scopes of a script, and the ones that running it reaches."""

    def __init__(self, tree: ast.Module) -> None:
        self._imports: dict[str, str] = {}
        self._wrapped: set[str] = set()  # globals that are bound to something compiled
        self._prepared: set[ast.expr] = set()
        self.module = Scope(tree)
        self.scopes = [self.module]
        for scope in self.scopes:  # the list grows as they are found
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
        """The definitions that the script is there for but never calls, each with all that it would reach."""
        compiles = has_entry_point(self.references)
        if self.runs_compiler or (not compiles and self._acts()):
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
        return self.reached.union(*self.uncalled.values())

    @property
    def unused(self) -> frozenset[str]:
        """The names of the top-level definitions that the script could do without."""
        return frozenset(scope.key for scope in self.module.inner if scope not in self.needed)

    def reach(self, *called: Scope) -> set[Scope]:
        """The scopes that may run when the module does, and `called` after it."""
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
                (pending if inner.is_implicit or inner.key in keys else waiting[inner.key]).append(inner)
            for key in scope.keys - keys:
                pending += waiting.pop(key, [])
            keys |= scope.keys
        return reached

    def _acts(self) -> bool:
        statements = (node for node in self.module.node.body if not isinstance(node, Definition))
        return any(isinstance(inner, ast.Call) for node in statements for inner in ast.walk(node))

    def _read(self, scope: Scope) -> None:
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
            self._note(node, scope)
            if isinstance(node, ast.Attribute):
                pending.append(node.value)
            elif not isinstance(node, ast.Name | ast.Constant):
                pending += reversed(list(ast.iter_child_nodes(node)))

    def _note(self, node: ast.AST, scope: Scope) -> None:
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
        decorators = [
            self._dotted(getattr(decorator, "func", decorator)) for decorator in node.decorator_list
        ]
        scope = Scope(node, node.name)
        if isinstance(node, Function):
            scope.parameters = {parameter.arg for parameter in (*node.args.args, *node.args.kwonlyargs)}
        scope.is_implicit = any(word in name for name in decorators for word in REGISTERING)
        if isinstance(parent.node, ast.ClassDef):
            scope.key = f".{node.name}"
            # Any other base class may call any method.
            is_plain = all(self._dotted(base).endswith("nn.Module") for base in parent.node.bases)
            is_test = node.name.startswith("test") and not parent.node.bases
            scope.is_implicit |= (
                node.name == "forward" or node.name.startswith("__") or is_test or not is_plain
            )
        parent.inner.append(scope)
        self.scopes.append(scope)

        # Decorators, defaults and bases are evaluated where they stand, but call nothing that they compile.
        compiled_before, parent.compiles = parent.compiles, False
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.stmt):
                for inner in ast.walk(child):
                    self._note(inner, parent)
        scope.is_compiled = scope.compiles = parent.compiles
        parent.compiles = compiled_before

    def _wrapped_name(self, statement: ast.stmt) -> str | None:
        """`model`, for `model = torch.compile(net)`, `model.unet = torch.compile(net)`, `model.compile()`."""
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
        if isinstance(node, ast.Attribute | ast.Name):
            return self._dotted(node)
        if isinstance(node, ast.keyword) and node.arg:
            return _setting(node.arg, node.value)
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "attr", "") == "cache_implementation":
            return _setting("cache_implementation", node.value)
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "compile" and not node.args:
            if WRAPS.search(self._dotted(node.func)):
                return ""  # torch's function, which is a reference already
            return f".compile({next((keyword.arg for keyword in node.keywords if keyword.arg), '')})"
        return ""

    def _dotted(self, node: ast.AST) -> str:
        parts: list[str] = []
        while isinstance(node, ast.Attribute) and len(parts) < LONGEST_DOTTED_NAME:
            parts.insert(0, node.attr)
            node = node.value
        root = self._imports.get(node.id, node.id) if isinstance(node, ast.Name) else ""
        return ".".join([root, *parts])


def _setting(name: str, node: ast.expr) -> str:
    """Return `name=value`. Only a value that switches something is kept, as any other could say anything."""
    value = getattr(node, "value", ...)
    return f"{name}={value if value in (True, False, None, 'no', 'static') else ...!r}"


@lru_cache(maxsize=4)  # several steps ask about the same code in a row
def usage_of(code: str) -> Usage | None:
    """None if the code doesn't parse."""
    tree = parse(code)
    return None if isinstance(tree, str) else Usage(tree)


def references_in(code: str) -> list[str]:
    """The names and keyword arguments that the code uses; if it doesn't parse, its lines."""
    usage = usage_of(code)
    return list(dict.fromkeys(usage.references)) if usage else without_comments(code).split("\n")


def undefined_in_reach(code: str) -> list[str]:
    """The undefined names that running the code may come to, in order of use."""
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
    """The code's lines, with comments, docstrings and the top-level definitions in `unused` blanked."""
    lines = [line.rstrip() for line in without_comments(code).split("\n")]
    usage = usage_of(code)
    for scope in usage.scopes if usage else []:
        for node in scope.node.body:
            is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
            is_unused = isinstance(node, Definition) and not scope.key and node.name in unused
            if is_unused or (is_docstring and node.lineno != getattr(scope.node, "lineno", 0)):
                first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
                last = node.end_lineno or first
                lines[first - 1 : last] = [""] * (last - first + 1)
    return lines


def has_entry_point(references: Iterable[str]) -> bool:
    return any(map(_is_entry_point, references))


@lru_cache(maxsize=1024)
def _is_entry_point(reference: str) -> bool:
    return bool(COMPILES.search(reference) or TRACES.search(reference) or reference in MAY_TRACE)
