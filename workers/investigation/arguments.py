"""Writes arguments into a script's calls of torch.compile, as its author would. No line moves."""

import ast
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache

from repro_templates.harness.request import INDUCTORS_OWN, OPTIMIZE_NAMES
from repro_templates.models.live_code import LiveCode

COMPILE = re.compile(r"torch(\.compiler)?\.compile")
OPTIMIZE = re.compile(r"torch\._dynamo(\.eval_frame)?\.optimize")
IN_PLACE = re.compile(r".*\.compile(_repeated_blocks)?")
NEXT_COMMA = re.compile(rb"[\s)]*?,[ \t]*")
Arguments = Mapping[str, bool | str]
Splice = tuple[int, int, str]  # from and to, in bytes, and the text to put there


def with_arguments(script: str, arguments: Arguments) -> str:
    return _with_arguments(script, tuple(arguments.items())) if arguments else script


@lru_cache(maxsize=64)
def _with_arguments(script: str, arguments: tuple[tuple[str, bool | str], ...]) -> str:
    try:
        code = LiveCode(script)
    except SyntaxError:  # a maintainer's changed script, whose trial will say so
        return script
    editor = _Editor(script.encode())
    edited = editor.source
    for start, end, text in sorted(editor.splices(code, dict(arguments)), reverse=True):
        kept = b"\n" * edited.count(b"\n", start, end)
        edited = edited[:start] + text.encode() + kept + edited[end:]
    try:
        ast.parse(edited)
    except SyntaxError:  # the harness then forces the arguments, and says that it did
        return script
    return edited.decode()


class _Editor:
    def __init__(self, source: bytes) -> None:
        self.source = source
        self.line_starts = [0, *(found.end() for found in re.finditer(rb"\r\n?|\n", source))]

    def splices(self, code: LiveCode, arguments: Arguments) -> Iterator[Splice]:
        for node in code.nodes:
            for decorator in getattr(node, "decorator_list", ()):
                if COMPILE.fullmatch(code.dotted(decorator)):
                    yield self._end(decorator), self._end(decorator), f"({_written(arguments)})"
            if not isinstance(node, ast.Call):
                continue
            called = code.dotted(node.func)
            if OPTIMIZE.fullmatch(called):
                renamed = {OPTIMIZE_NAMES.get(name, name): value for name, value in arguments.items()}
                if node.args and "backend" in renamed:
                    yield self._start(node.args[0]), self._end(node.args[0]), _literal(renamed.pop("backend"))
                yield from self._keywords(node, renamed)
            elif COMPILE.fullmatch(called) or (IN_PLACE.fullmatch(called) and not node.args):
                yield from self._keywords(node, arguments)

    def _keywords(self, call: ast.Call, arguments: Arguments) -> Iterator[Splice]:
        given = {keyword.arg: keyword for keyword in call.keywords}
        new = {name: value for name, value in arguments.items() if name not in given}
        for name in arguments.keys() & given.keys():
            yield self._start(given[name]), self._end(given[name]), _written({name: arguments[name]})
        is_inductor = arguments.get("backend", "inductor") == "inductor"
        for keyword in (given[name] for name in INDUCTORS_OWN if name in given and not is_inductor):
            comma = None if new else NEXT_COMMA.match(self.source, self._end(keyword), self._end(call) - 1)
            yield self._start(keyword), comma.end() if comma else self._end(keyword), _written(new)
            new = {}
        if new and call.keywords:
            yield self._start(call.keywords[0]), self._start(call.keywords[0]), f"{_written(new)}, "
        elif new:
            closing = self._end(call) - 1
            tail = (
                re.sub(rb"#.*", b"", self.source[self._end(call.args[-1]) : closing]) if call.args else b","
            )
            yield closing, closing, ("" if b"," in tail else ", ") + _written(new)

    def _start(self, node: ast.expr | ast.keyword) -> int:
        return self.line_starts[node.lineno - 1] + node.col_offset

    def _end(self, node: ast.expr | ast.keyword) -> int:
        return self.line_starts[(node.end_lineno or node.lineno) - 1] + (node.end_col_offset or 0)


def _written(arguments: Arguments) -> str:
    return ", ".join(f"{name}={_literal(value)}" for name, value in arguments.items())


def _literal(value: bool | str) -> str:
    return repr(value).replace("'", '"')
