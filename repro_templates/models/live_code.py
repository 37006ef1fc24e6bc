"""Finds the part of a script that can run, and the library names that it uses. The runner uses this too."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from typing import Iterator

from repro_templates.parsing import parse_python

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
ESCAPES = (ast.Yield, ast.YieldFrom, ast.Await, ast.NamedExpr)  # these hand their value to other code
MAKES_TENSORS = r"(randn?|randn_tensor|zeros|ones|empty|full|normal|from_numpy|Linear)"
ARRAY_LIBRARIES = ("torch", "numpy")
# These decorators and base classes don't call the code. Any other may hand it to a library that does.
PASSIVE = re.compile(
    r"\b(compile|disable|no_grad|inference_mode|(static|class)method|property|dataclass|Module|object)$"
)
COMPILES = re.compile(r"^torch\..*\b(compile|export|optimize)$")
# These find a script's functions by name, so they can run one that nothing refers to.
RUNS_TESTS = re.compile(r"\b((unit|py)test\.\w+|run_tests)$")
RUNS_ANYTHING = re.compile(r"globals|locals|eval|exec|sys\.modules|timeit\..*|fire\.Fire")
TEST = re.compile(r"test|set_?up|tear_?down", re.IGNORECASE)


class LiveCode:
    """The nodes of a script that can run: no docstrings, dead branches, or unused definitions and values."""

    def __init__(self, source: str) -> None:
        tree = parse_python(source)
        # Until we know which imports run, any of them may define a name.
        self._origins = dict(pair for node in ast.walk(tree) for pair in _imported_by(node))
        self.nodes = self._reachable(tree)
        self._origins = dict(pair for node in self.nodes for pair in _imported_by(node))
        self.imports = {origin for node in self.nodes for _, origin in _imported_by(node, whole=True)}
        constants = [node.value for node in self.nodes if isinstance(node, ast.Constant)]
        self.numbers = {value for value in constants if type(value) is int}
        self.strings = {value for value in constants if isinstance(value, str)}
        tests = [node for node in self.nodes if isinstance(node, ast.Compare)]
        compared = {node for test in tests for node in ast.walk(test)}
        given = [node.value for node in self.nodes if isinstance(node, ast.Constant) and node not in compared]
        self.given_numbers = self.numbers.intersection(given)  # leaves out those only used in comparisons
        self.names = set(self._library_names())

    def uses(self, pattern: str) -> bool:
        """Return whether the pattern matches a library name that the live code uses.

        Names look like `torch.randn`, `.transformer_blocks` or `clip_skip=`. The script's own don't count.
        """
        return any(re.search(pattern, name) for name in self.names)

    def dotted(self, node: ast.AST) -> str:
        """Return a node's full name, such as `torch.nn.Linear`, or `.attr` if its root isn't imported."""
        attributes = ""
        while isinstance(node, ast.Attribute):
            attributes = f".{node.attr}{attributes}"
            node = node.value
        return self._origins.get(getattr(node, "id", ""), "") + attributes

    def _reachable(self, tree: ast.Module) -> list[ast.AST]:
        live: list[ast.AST] = [tree]
        referred: set[str] = set()
        waiting: dict[str, list[ast.AST]] = defaultdict(list)
        added: set[ast.AST] = set()
        for node in live:  # the list grows during the loop
            references = set(self._references(node))
            referred |= references
            ready = [definition for name in sorted(references) for definition in waiting.pop(name, ())]
            for child in _children(node):
                needs = self._references_needed(child, node)
                if needs is None or needs & referred:
                    ready.append(child)
                for name in needs or ():
                    waiting[name].append(child)
            live += [child for child in dict.fromkeys(ready) if child not in added]
            added.update(ready)
        return live

    def _references(self, node: ast.AST) -> Iterator[str]:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield f".{node.value}"  # for getattr
        elif isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Load):
            yield node.id if isinstance(node, ast.Name) else f".{node.attr}"
            name = self.dotted(node) or getattr(node, "id", "")
            if RUNS_ANYTHING.fullmatch(name):
                yield "<anything>"
            if RUNS_TESTS.search(name):
                yield "<tests>"

    def _references_needed(self, node: ast.AST, parent: ast.AST) -> set[str] | None:
        """Return the references of which any one makes this node live, or None if it is always live."""
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            is_method = isinstance(parent, ast.ClassDef)
            wrappers = [*node.decorator_list, *getattr(parent, "bases", ())]
            if not all(map(self._is_passive, wrappers)) or re.fullmatch(r"__\w+__", node.name):
                return None
            if is_method and node.name == "forward":
                return None
            names = {f".{node.name}", node.name} if is_method else {node.name}
            if TEST.match(node.name) or isinstance(node, ast.ClassDef):
                names.add("<tests>")
            return {*names, "<anything>"}
        if isinstance(node, ast.Expr) and self._has_no_effect(node.value):
            return set()
        if isinstance(node, (ast.Assign, ast.AnnAssign)) and not isinstance(parent, ast.ClassDef):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            if node.value and self._has_no_effect(node.value):
                if all(isinstance(target, ast.Name) for target in targets):
                    return {"<anything>", *(target.id for target in targets if isinstance(target, ast.Name))}
                # Ignore torch's settings: a workaround adds such lines, and must get the same stand-in.
                if isinstance(node.value, ast.Constant) and self.dotted(targets[0]).startswith("torch."):
                    return set()
        return None

    def _is_passive(self, node: ast.expr) -> bool:
        node = node.func if isinstance(node, ast.Call) else node
        return bool(PASSIVE.search(self.dotted(node) or getattr(node, "id", "")))

    def _has_no_effect(self, value: ast.expr) -> bool:
        """Return whether an expression only makes tensors, or uses no names but torch's and numpy's."""
        nodes = [] if isinstance(value, ast.Lambda) else list(ast.walk(value))
        calls = [self.dotted(node.func) for node in nodes if isinstance(node, ast.Call)]
        roots = [self.dotted(node).partition(".")[0] for node in nodes if isinstance(node, ast.Name)]
        runs_more = any(RUNS_TESTS.search(call) or COMPILES.search(call) for call in calls)
        if runs_more or any(isinstance(node, ESCAPES) for node in nodes):
            return False
        if all(re.search(rf"\.{MAKES_TENSORS}$", call) for call in calls):
            return True
        return all(root in ARRAY_LIBRARIES for root in roots)

    def _library_names(self) -> Iterator[str]:
        own = set(_own_names(self.nodes))
        for node in self.nodes:
            if isinstance(node, ast.Name) and (node.id in self._origins or node.id not in own):
                yield self._origins.get(node.id, f".{node.id}")
            elif isinstance(node, ast.Attribute):
                if not self.dotted(node).startswith("."):
                    yield self.dotted(node)
                # A wrapper's method often has the name of the one that it calls: self.pipe.load_adapter().
                elif f".{node.attr}" not in own or isinstance(node.value, ast.Attribute):
                    yield f".{node.attr}"
            elif isinstance(node, ast.Dict):
                yield from (f"{key.value!s}=" for key in node.keys if isinstance(key, ast.Constant))
            elif isinstance(node, ast.Call):
                callee = getattr(node.func, "id", "")
                given = [option.arg for option in node.keywords if _constant_truth(option.value) is not False]
                yield from (f"{option}=" for option in given if f"{callee}({option})" not in own)
        yield from (origin for origin in self.imports if origin.endswith("*"))


def _own_names(nodes: list[ast.AST]) -> Iterator[str]:
    """Yield the names that the script defines, as `variable`, `.member` or `function(parameter)`."""
    for node in nodes:
        if isinstance(node, FUNCTIONS):
            yield node.name
            yield from (f"{node.name}({given.arg})" for given in node.args.args + node.args.kwonlyargs)
        elif isinstance(node, ast.ClassDef):
            yield node.name
            yield from (f".{member.name}" for member in node.body if isinstance(member, FUNCTIONS))
        elif isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [f".{node.attr}"] if getattr(node.value, "id", "") == "self" else []


def _imported_by(node: ast.AST, *, whole: bool = False) -> Iterator[tuple[str, str]]:
    """Yield each name that an import binds, and its origin: for `import a.b`, `a`, or `a.b` if `whole`."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            root = alias.name.partition(".")[0]
            yield alias.asname or root, alias.name if alias.asname or whole else root
    elif isinstance(node, ast.ImportFrom) and node.module:
        yield from ((alias.asname or alias.name, f"{node.module}.{alias.name}") for alias in node.names)


def _children(node: ast.AST) -> Iterator[ast.AST]:
    """Yield a node's children, except for a branch that is never taken and code after a return or raise."""
    truth = _constant_truth(node.test) if isinstance(node, (ast.If, ast.While)) else None
    skipped = {None: "", True: "orelse", False: "body"}[truth]
    for field, value in ast.iter_fields(node):
        if field == skipped:
            continue
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST):
                yield child
            if isinstance(child, (ast.Return, ast.Raise)):
                break


def _constant_truth(node: ast.expr) -> bool | None:
    if "TYPE_CHECKING" in (getattr(node, "id", ""), getattr(node, "attr", "")):
        return False
    return bool(node.value) if isinstance(node, ast.Constant) else None
