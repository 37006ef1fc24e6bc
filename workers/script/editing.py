"""Edits the text of an untrusted script: its expressions, its compile arguments and its extra files.

Edits made with LibCST keep every line at its number, because failures are compared by line.
"""

import ast
import io
import logging
import re
import sys
import tokenize
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any, TypeVar

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from repro_templates.harness.request import EXPORT_ONLY, INDUCTOR_ONLY, OPTIMIZE_NAMES
from repro_templates.models.live_code import LiveCode
from repro_templates.parsing import parse_python
from workers.environments.packages import ALLOWED

log = logging.getLogger(__name__)

MAX_CHARACTERS = 100_000  # editing a script of this size already takes seconds
# LibCST's native parser recurses over `a or b or ...` and `import a.b. ...`, and overflows the stack.
# Python's own parser refuses other deep nesting, but reads those as flat lists.
MAX_NAMES_IN_A_STATEMENT = 1000
PARSE_ERRORS = (SyntaxError, ValueError, RecursionError, MemoryError)  # all that ast.parse may raise

# A function that compiles: `torch.compile`, `torch.compiler.compile`.
COMPILE = re.compile(r"torch(\.compiler)?\.compile")
# The older way to compile: `torch._dynamo.optimize`.
OPTIMIZE = re.compile(r"torch\._dynamo(\.eval_frame)?\.optimize")
# A function that exports: `torch.export.export`.
EXPORT = re.compile(r"torch\.export\.export(_for_training)?")
# A method that compiles a module in place: `model.compile`.
IN_PLACE = re.compile(r".*\.compile(_repeated_blocks)?")
# A part of torch that isn't a setting: `torch.empty`, `torch.Tensor.sum`.
PATCHED = re.compile(r"torch(?!.*(?:config|backends))(?:\.\w+)+")
# The folders of a path below the working folder: `./configs/small/`.
RELATIVE_PATH = r"(?:\./)?(?:\w[\w-]{0,60}/){0,5}"

Arguments = Mapping[str, bool | str]
Position = tuple[int, int]  # a line, and a column in characters
# An edit gets a node whose children are already edited, and the node's end in the original script.
# It returns that node or a replacement.
Edit = Callable[[cst.CSTNode, Position], cst.CSTNode | cst.FlattenSentinel[Any]]
AstNode = TypeVar("AstNode", bound=ast.expr | ast.stmt)


def edit_script(script: str, edit: Edit) -> str:
    """Apply `edit` to every node. Return the script unchanged if it can't be edited safely."""
    try:
        _check_size(script)
        module = MetadataWrapper(cst.parse_module(script), unsafe_skip_copy=True)
        editor = _Editor(edit)
        edited = module.visit(editor).code
        parse_python(edited)
    except (*PARSE_ERRORS, tokenize.TokenError, cst.ParserSyntaxError) as error:
        log.warning("a script is left unedited: %s: %.200s", type(error).__name__, error)
        return script
    return edited if editor.has_edited else script


def parses(code: str) -> bool:
    try:
        parse_python(code)
    except PARSE_ERRORS:
        return False
    return True


def first_line(statement: ast.stmt) -> int:
    """Return the number of a statement's first line, counting its decorators."""
    return min(part.lineno for part in [statement, *getattr(statement, "decorator_list", ())])


def last_line(node: ast.stmt | ast.expr) -> int:
    return node.end_lineno or node.lineno


def spans(node: ast.stmt | ast.expr, line: int) -> bool:
    """Return whether this line is one of the node's lines, not counting its decorators."""
    return node.lineno <= line <= last_line(node)


def line_of(script: str, number: int) -> str:
    """Return the text of a line, counted from 1, or "" if the script has no such line."""
    return "".join(script.split("\n")[number - 1 : number]).strip()


def insert_lines(script: str, line: int, *new_lines: str) -> str:
    """Insert lines before the given line, which is counted from 1. Later lines move down."""
    lines = script.split("\n")
    return "\n".join([*lines[: line - 1], *new_lines, *lines[line - 1 :]])


def index_by_end(script: str, nodes: Iterable[AstNode]) -> dict[Position, AstNode]:
    """Index `ast` nodes by their end position, so that an `Edit` can tell which LibCST node is which.

    `ast` counts columns in bytes and LibCST in characters, so the columns are converted.
    """
    lines = script.encode().splitlines()
    return {
        (line, len(lines[line - 1][: node.end_col_offset].decode())): node
        for node in nodes
        if (line := node.end_lineno)
    }


def dotted(node: cst.CSTNode) -> str:
    """Return a dotted name as it is written, such as `torch.cuda.amp`. For `f().a.b`, return `.a.b`."""
    if isinstance(node, cst.Attribute):
        return f"{dotted(node.value)}.{node.attr.value}"
    return node.value if isinstance(node, cst.Name) else ""


def source_of(node: cst.CSTNode) -> str:
    return cst.Module([]).code_for_node(node)


def keyword_of(argument: cst.Arg) -> str:
    """Return the name of a keyword argument, or "" for a positional one."""
    return argument.keyword.value if argument.keyword else ""


def keyword_argument(name: str, value: str | cst.BaseExpression) -> cst.Arg:
    """Build `name=value`, with no spaces around the equals sign."""
    value = cst.parse_expression(value) if isinstance(value, str) else value
    no_space = cst.SimpleWhitespace("")
    return cst.Arg(value, cst.Name(name), cst.AssignEqual(no_space, no_space))


def line_breaks(node: cst.CSTNode) -> int:
    return source_of(node).count("\n")


def _with_line_breaks(space: cst.BaseParenthesizableWhitespace, count: int) -> cst.CSTNode:
    """Add `count` line breaks to whitespace that is inside brackets."""
    blank_lines = [cst.EmptyLine(indent=False)] * count
    if isinstance(space, cst.ParenthesizedWhitespace):
        return space.with_changes(empty_lines=[*space.empty_lines, *blank_lines])
    return cst.ParenthesizedWhitespace(empty_lines=blank_lines[1:], indent=True) if count else space


def replace_expression(old: cst.BaseExpression, new: str | cst.BaseExpression) -> cst.BaseExpression:
    """Return `new` with the parentheses of `old`, padded to span as many lines as `old`."""
    new = cst.parse_expression(new) if isinstance(new, str) else new
    new = new.with_changes(lpar=old.lpar, rpar=old.rpar)
    if lost := line_breaks(old) - line_breaks(new):
        closing = cst.RightParen().with_changes(
            whitespace_before=_with_line_breaks(cst.SimpleWhitespace(""), lost)
        )
        return new.with_changes(lpar=[*new.lpar, cst.LeftParen()], rpar=[closing, *new.rpar])
    return new


def _check_size(script: str) -> None:
    """Raise one of PARSE_ERRORS for a script that would crash or stall LibCST."""
    if len(script) > MAX_CHARACTERS:
        raise ValueError(f"it has over {MAX_CHARACTERS:,} characters")
    parse_python(script)
    names = 0
    for token in tokenize.generate_tokens(io.StringIO(script, newline=None).readline):
        if token.type == tokenize.NEWLINE:
            names = 0
        elif token.type == tokenize.NAME:
            names += 1
        elif token.type == tokenize.STRING and "f" in token.string[:2].lower():
            names += len(token.string) // 3  # before Python 3.12, an f-string's code is one token
        if names > MAX_NAMES_IN_A_STATEMENT:
            raise ValueError(f"the statement on line {token.start[0]} is too long")


class _Editor(cst.CSTTransformer):
    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, edit: Edit) -> None:
        super().__init__()
        self._edit = edit
        self.has_edited = False

    def on_leave(self, original_node: cst.CSTNode, updated_node: cst.CSTNode) -> Any:
        end = self.get_metadata(PositionProvider, original_node).end
        edited = self._edit(updated_node, (end.line, end.column))
        self.has_edited |= edited is not updated_node
        return edited


def with_arguments(script: str, arguments: Arguments) -> str:
    """Write keyword arguments into the script's calls of `torch.compile` and `torch.export.export`.

    A script that can't be edited is returned unchanged. The harness then forces the arguments at run time,
    and reports that it did.
    """
    return _with_arguments(script, tuple(arguments.items())) if arguments else script


@lru_cache(maxsize=64)
def _with_arguments(script: str, arguments: tuple[tuple[str, bool | str], ...]) -> str:
    try:
        code = LiveCode(script)
    except PARSE_ERRORS as error:  # a maintainer's edit may not parse; the trial will report that
        log.warning("a script is left without its arguments: %s", error)
        return script
    literals = {name: repr(value).replace("'", '"') for name, value in arguments}
    export_literals = {name: literals.pop(name) for name in EXPORT_ONLY if name in literals}
    calls = index_by_end(script, (node for node in code.nodes if isinstance(node, ast.Call)))
    decorators = (decorator for node in code.nodes for decorator in getattr(node, "decorator_list", ()))
    bare_decorators = index_by_end(
        script, (node for node in decorators if COMPILE.fullmatch(code.dotted(node)))
    )

    def edit(node: cst.CSTNode, end: Position) -> cst.CSTNode:
        if isinstance(node, cst.Decorator) and end in bare_decorators and literals:
            return node.with_changes(decorator=_with_keywords(cst.Call(node.decorator), literals))
        if isinstance(node, cst.Call) and (call := calls.get(end)):
            called = code.dotted(call.func)
            if EXPORT.fullmatch(called):
                return _with_keywords(node, export_literals)
            if OPTIMIZE.fullmatch(called):
                return _edit_optimize(node, literals, has_positional=bool(call.args))
            if COMPILE.fullmatch(called) or (IN_PLACE.fullmatch(called) and not call.args):
                return _with_keywords(node, literals)
        return node

    return edit_script(script, edit)


def _edit_optimize(call: cst.Call, literals: dict[str, str], has_positional: bool) -> cst.Call:
    """Set arguments of `torch._dynamo.optimize`, which takes the backend first and has older keywords."""
    literals = {OPTIMIZE_NAMES.get(name, name): literal for name, literal in literals.items()}
    if has_positional and "backend" in literals:
        call = call.with_changes(args=[with_value(call.args[0], literals.pop("backend")), *call.args[1:]])
    return _with_keywords(call, literals)


def _with_keywords(call: cst.Call, literals: dict[str, str]) -> cst.Call:
    """Set keyword arguments of a call. With another backend, remove those that only Inductor accepts."""
    args = list(call.args)
    names = [keyword_of(arg) or arg.star for arg in args]
    for index, name in enumerate(names):
        if name in literals:
            args[index] = with_value(args[index], literals[name])
    is_inductor = literals.get("backend", '"inductor"') == '"inductor"'
    refused = [index for index, name in enumerate(names) if name in INDUCTOR_ONLY and not is_inductor]
    keywords = [index for index, name in enumerate(names) if name not in ("", "*")]
    new = [keyword_argument(name, literal) for name, literal in literals.items() if name not in names]
    place = [*refused, *keywords, len(args)][0]
    call = call.with_changes(args=[*args[:place], *new, *args[place:]])
    for index in reversed(refused):
        call = _without_argument(call, index + len(new))
    return call


def with_value(arg: cst.Arg, literal: str) -> cst.Arg:
    """Replace an argument's value with the code in `literal`."""
    return arg.with_changes(value=replace_expression(arg.value, literal))


def _without_argument(call: cst.Call, index: int) -> cst.Call:
    """Remove an argument from a call, and move its line breaks to the whitespace before it."""
    args = list(call.args)
    removed = args.pop(index)
    lost = line_breaks(removed)
    if index == 0:
        space = _with_line_breaks(call.whitespace_before_args, lost)
        return call.with_changes(args=args, whitespace_before_args=space)
    previous = args[index - 1]
    if line_breaks(previous) or line_breaks(removed.value):
        comma = previous.comma if isinstance(previous.comma, cst.Comma) else cst.Comma()
        comma = comma.with_changes(whitespace_after=_with_line_breaks(comma.whitespace_after, lost))
        args[index - 1] = previous.with_changes(comma=comma)
    else:  # the two arguments share a line, so the previous one takes over its ending
        args[index - 1] = previous.with_changes(
            comma=removed.comma, whitespace_after_arg=removed.whitespace_after_arg
        )
    return call.with_changes(args=args)


def without_patches(script: str) -> tuple[str, list[str]]:
    """Take out the statements that replace a part of torch, or limit Python's stack. Return those too."""
    removed = []

    def edit(node: cst.CSTNode, end: Position) -> cst.CSTNode:
        match node:
            case cst.Assign(targets=[target]) if PATCHED.fullmatch(dotted(target.target)):
                removed.append(source_of(node))
                return cst.Expr(replace_expression(node.value, "None"))
            case cst.Call() if dotted(node.func) == "sys.setrecursionlimit":
                removed.append(source_of(node))
                return replace_expression(node, "None")
        return node

    return edit_script(script, edit), removed


def with_version(script: str, package: str, version: str) -> str | None:
    """Return the script as it would run if `package.__version__` were this one, or None if it never asks."""
    name = f"{package}.__version__"

    def edit(node: cst.CSTNode, end: Position) -> cst.CSTNode:
        if isinstance(node, cst.Attribute) and dotted(node) == name:
            return replace_expression(node, f"type({name})({version!r})")  # torch's compares as a version
        return node

    asks = any(name in line and not line.lstrip().startswith("print(") for line in script.split("\n"))
    return edit_script(script, edit) if asks else None


def with_embedded_files(script: str, files: Mapping[str, str]) -> tuple[str, list[str]]:
    """Make the script write those of `files` that it imports or opens, so that it runs as one file.

    Return the new script and the names of the files that it writes.
    """
    needed: list[str] = []
    sources = [script]
    for source in sources:  # the list grows, because a module may need further files
        found = [name for name in files if name not in needed and _is_used(name, source)]
        needed += found
        sources += [files[name] for name in found if name.endswith(".py")]
    if not (needed and parses(script)):
        return script, []
    code = "\n".join(sources)
    writers = [
        code_to_write_module(name, files[name])
        if name.endswith(".py")
        else _code_to_write_data(name, files[name], code)
        for name in needed
    ]
    futures = [node for node in parse_python(script).body if getattr(node, "module", "") == "__future__"]
    last_future = max(map(last_line, futures), default=0)
    return insert_lines(script, last_future + 1, *writers), needed


def code_to_write_module(name: str, module: str) -> str:
    """Return statements that write `module` to a file called `name`, where an import will find it."""
    text = _literal("\n" + module)
    return (
        "import pathlib, sys, tempfile\n"
        "sys.path.insert(0, tempfile.mkdtemp())\n"
        f'pathlib.Path(sys.path[0], "{name}").write_text({text})'
    )


def _is_used(name: str, code: str) -> bool:
    """Return whether the code imports this module, or has this data file's path in a string."""
    if name.endswith(".py"):
        module = name.removesuffix(".py")
        if not module.isidentifier() or module in sys.stdlib_module_names or module in ALLOWED:
            return False  # an excerpt of a library's file must not hide the library
        return bool(re.search(rf"^ *(?:import|from) {module}\b", code, re.MULTILINE))
    return _path_of(name, code) is not None


def _path_of(name: str, code: str) -> str | None:
    """Return the relative path by which a string in the code names this file, if there is one."""
    found = re.search(rf"""(["'])({RELATIVE_PATH}{re.escape(name)})\1""", code)
    return found[2] if found else None


def _code_to_write_data(name: str, text: str, code: str) -> str:
    """Return statements that write `text` to the path at which `code` expects the file `name`."""
    path = PurePosixPath(_path_of(name, code) or name)
    lines = ["import pathlib"]
    if path.parent.name:
        lines.append(f"pathlib.Path({str(path.parent)!r}).mkdir(parents=True, exist_ok=True)")
    return "\n".join([*lines, f"pathlib.Path({str(path)!r}).write_text({_literal(text)})"])


def _literal(text: str) -> str:
    """Return a Python string literal for the text, in readable triple quotes where possible."""
    text = text.removesuffix("\n") + "\n"
    return repr(text) if "'''" in text else f"r'''{text}'''"
