"""Splits a Python file into its definitions: functions, methods, classes, constants and imports."""

import ast
import logging
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from repro_templates.parsing import parse_python
from workers.script.editing import first_line

log = logging.getLogger(__name__)

DefinitionKind = Literal["function", "class", "constant", "import"]
Key = tuple[str, int]  # a qualified name, and how many definitions of that name come before it


@dataclass(frozen=True)
class Definition:
    kind: DefinitionKind
    owner: str  # its class, if any
    short_name: str
    start: int  # `start` and `end` slice the file's lines, and include the decorators
    end: int
    node: ast.stmt = field(compare=False)

    @property
    def name(self) -> str:
        return f"{self.owner}.{self.short_name}" if self.owner else self.short_name

    @property
    def body_lines(self) -> range:
        """The line numbers of the body, counted from 1 as in tracebacks and coverage."""
        body = getattr(self.node, "body", [self.node])
        return range(body[0].lineno, self.end + 1)


@dataclass(frozen=True)
class SourceFile:
    text: str

    @cached_property
    def lines(self) -> list[str]:
        return [f"{line}\n" for line in self.text.removesuffix("\n").split("\n")] if self.text else []

    @cached_property
    def definitions(self) -> dict[Key, Definition]:
        try:
            body = parse_python(self.text).body
        except SyntaxError as error:
            log.info("A file that doesn't parse has no definitions: %s", error)
            return {}
        seen: Counter[str] = Counter()
        found = {}
        for definition in _definitions_in(body, ""):
            found[definition.name, seen[definition.name]] = definition
            seen[definition.name] += 1
        return found

    def lines_of(self, definition: Definition) -> list[str]:
        return self.lines[definition.start : definition.end]

    def lines_named(self, name: str) -> list[str]:
        """Return the lines of all definitions with this qualified name."""
        named = [each for each in self.definitions.values() if each.name == name]
        return [line for each in named for line in self.lines_of(each)]


def with_definitions_of(base: SourceFile, donor: SourceFile, names: Collection[str]) -> str:
    """Return the text of `base` with the named definitions replaced by those that `donor` has."""
    lines = list(base.lines)
    for key, old in reversed(base.definitions.items()):
        if key[0] in names and key in donor.definitions:
            lines[old.start : old.end] = donor.lines_of(donor.definitions[key])
    return "".join(lines)


def _definitions_in(body: list[ast.stmt], owner: str) -> Iterator[Definition]:
    for node in body:
        span = *line_span(node), node
        match node:
            case ast.FunctionDef(name=name):
                yield Definition("function", owner, name, *span)
            case ast.ClassDef(name=name):
                yield (whole := Definition("class", owner, name, *span))
                yield from _definitions_in(node.body, whole.name)
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                yield Definition("constant", owner, name, *span)
            case ast.Import() | ast.ImportFrom():
                for alias in node.names:
                    yield Definition("import", owner, alias.asname or alias.name.partition(".")[0], *span)
            case ast.If() if "TYPE_CHECKING" in ast.unparse(node.test):
                yield from _definitions_in(node.orelse, owner)
            case ast.If() | ast.Try():
                yield from _definitions_in([*node.body, *node.orelse], owner)


def line_span(node: ast.stmt) -> tuple[int, int]:
    """Return the start and end of a statement with its decorators, as a slice of the file's lines."""
    return first_line(node) - 1, node.end_lineno or node.lineno


def parse_fragment(lines: list[str]) -> ast.Module | None:
    """Parse lines of code, under an `if 1:` if they are indented. Return None at a syntax error."""
    text = "".join(lines)
    try:
        return parse_python(f"if 1:\n{text}" if text[:1].isspace() else text)
    except SyntaxError:
        return None


def behaviour_of(lines: list[str]) -> str | None:
    """Dump the code's syntax tree without docstrings and annotations. Return None at a syntax error."""
    tree = parse_fragment(lines)
    return ast.dump(_DropDocsAndAnnotations().visit(tree)) if tree else None


class _DropDocsAndAnnotations(ast.NodeTransformer):
    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        return node.value and self.generic_visit(ast.Assign([node.target], node.value))

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)
