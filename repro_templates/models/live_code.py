"""The part of a script that can run, and what it takes from libraries. The runner reads scripts so too."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from typing import Iterator

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
PASSES_ON = (ast.Yield, ast.YieldFrom, ast.Await, ast.NamedExpr)
MAKES_TENSORS = r"(randn?|randn_tensor|zeros|ones|empty|full|normal|from_numpy|Linear)"
ARRAY_LIBRARIES = ("torch", "numpy")
# Any other decorator or base class may hand the code to a library, which calls it.
PASSIVE = re.compile(
    r"\b(compile|disable|no_grad|inference_mode|(static|class)method|property|dataclass|Module|object)$"
)
# These find a script's functions by name.
RUNS_TESTS = re.compile(r"\b((unit|py)test\.\w+|run_tests)$")
RUNS_ANYTHING = re.compile(r"globals|locals|eval|exec|sys\.modules|timeit\..*|fire\.Fire")
TEST = re.compile(r"test|set_?up|tear_?down", re.IGNORECASE)


class LiveCode:
    """Leaves out comments, docstrings, dead branches, and definitions and values that nothing refers to."""

    def __init__(self, source: str) -> None:
        tree = ast.parse(source)
        # Until it is known which imports run, any of them may explain a name.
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
        self.given_numbers = self.numbers.intersection(given)  # not those that are only compared with
        self.names = set(self._library_names())

    def uses(self, pattern: str) -> bool:
        """Among names such as `torch.randn`, `.transformer_blocks` and `clip_skip=`, but none of its own."""
        return any(re.search(pattern, name) for name in self.names)

    def dotted(self, node: ast.AST) -> str:
        """With an import's own name for its alias. What isn't imported leaves only its attributes."""
        attributes = ""
        while isinstance(node, ast.Attribute):
            attributes = f".{node.attr}{attributes}"
            node = node.value
        return self._origins.get(getattr(node, "id", ""), "") + attributes

    def _reachable(self, tree: ast.Module) -> list[ast.AST]:
        live: list[ast.AST] = [tree]
        referred: set[str] = set()
        waiting: dict[str, list[ast.AST]] = defaultdict(list)
        woken: set[ast.AST] = set()
        for node in live:  # which grows meanwhile
            references = set(self._references(node))
            referred |= references
            ready = [definition for name in sorted(references) for definition in waiting.pop(name, ())]
            for child in _children(node):
                needs = self._woken_by(child, node)
                if needs is None or needs & referred:
                    ready.append(child)
                for name in needs or ():
                    waiting[name].append(child)
            live += [child for child in dict.fromkeys(ready) if child not in woken]
            woken.update(ready)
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

    def _woken_by(self, node: ast.AST, parent: ast.AST) -> set[str] | None:
        """The references of which one must be live for this node to matter. None if it always does."""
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
                # A workaround adds such a line, and must meet the same stand-in.
                if isinstance(node.value, ast.Constant) and self.dotted(targets[0]).startswith("torch."):
                    return set()
        return None

    def _is_passive(self, node: ast.expr) -> bool:
        node = node.func if isinstance(node, ast.Call) else node
        return bool(PASSIVE.search(self.dotted(node) or getattr(node, "id", "")))

    def _has_no_effect(self, value: ast.expr) -> bool:
        """It calls nothing but what makes a tensor, or knows nothing but torch and numpy."""
        nodes = [] if isinstance(value, ast.Lambda) else list(ast.walk(value))
        calls = [self.dotted(node.func) for node in nodes if isinstance(node, ast.Call)]
        roots = [self.dotted(node).partition(".")[0] for node in nodes if isinstance(node, ast.Name)]
        if any(isinstance(node, PASSES_ON) for node in nodes) or any(map(RUNS_TESTS.search, calls)):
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
    """Those that the script has chosen: `variable`, `.member` and `function(parameter)`."""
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
    """Each name that it binds, with what that stands for or, if `whole`, with all that is imported."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            root = alias.name.partition(".")[0]
            yield alias.asname or root, alias.name if alias.asname or whole else root
    elif isinstance(node, ast.ImportFrom) and node.module:
        yield from ((alias.asname or alias.name, f"{node.module}.{alias.name}") for alias in node.names)


def _children(node: ast.AST) -> Iterator[ast.AST]:
    """Without a branch that is never taken, and what follows a return."""
    truth = _constant_truth(node.test) if isinstance(node, (ast.If, ast.While)) else None
    skipped = {None: "", True: "orelse", False: "body"}[truth]
    for field, value in ast.iter_fields(node):
        for child in () if field == skipped else value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST):
                yield child
            if isinstance(child, (ast.Return, ast.Raise)):
                break


def _constant_truth(node: ast.expr) -> bool | None:
    if "TYPE_CHECKING" in (getattr(node, "id", ""), getattr(node, "attr", "")):
        return False
    return bool(node.value) if isinstance(node, ast.Constant) else None
