"""Proposes drafts that reach the failure directly, with recorded values in place of the code that made them.

An eager run records the values at a few calls, loops and functions. A draft then makes the compiled call with
literal arguments, runs one iteration of a loop, or compiles only the function that fails.
"""

import ast
import copy
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from pydantic import BaseModel, TypeAdapter, ValidationError

from repro_templates.harness.literals import RECORDED_VALUES, ValueRecorder
from repro_templates.parsing import parse_python
from workers.follow_ups.minimise import statement_cuts
from workers.follow_ups.minimise.drafts import Draft, Import, Scope, own_nodes, parameters_of, statements
from workers.script.editing import PARSE_ERRORS

log = logging.getLogger(__name__)

RECORDER = "_recorded_values"
RECORDING_SCRIPT = f"""\
from {ValueRecorder.__module__} import {ValueRecorder.__name__}
{RECORDER} = {ValueRecorder.__name__}({{iteration}})
try:
    pass
finally:
    print({RECORDER}.report())
"""
Site = ast.Call | ast.For | ast.FunctionDef  # a place at which values are recorded


class _Texts(BaseModel):
    args: list[str | None]
    keywords: dict[str, str | None]


REPORT = TypeAdapter(dict[int, list[_Texts]])


@dataclass(frozen=True)
class Values:
    """The arguments of one call, or a loop's variables in one iteration. A value with no literal is None."""

    args: list[ast.expr | None]
    kwargs: dict[str, ast.expr | None]


RecordedValues = dict[Site, list[Values]]


def record(
    draft: Draft, sites: Sequence[Site], failing_iteration: int, run_in_eager: Callable[[str], str]
) -> RecordedValues:
    """Run the draft in eager and return a few sets of values for each site, the likeliest to fail first."""
    output = run_in_eager(_recording_script(draft, sites, failing_iteration)) if sites else ""
    try:
        report = REPORT.validate_json(output.rpartition(RECORDED_VALUES)[2].partition("\n")[0])
    except ValidationError:
        log.info("A draft's values were not recorded, so its calls and loops stay")
        return {}
    return {site: list(map(_parsed, report.get(number, []))) for number, site in enumerate(sites)}


def _recording_script(draft: Draft, sites: Sequence[Site], failing_iteration: int) -> str:
    swaps: dict[ast.AST, ast.AST | list[ast.stmt] | None] = {
        node: None
        for node in draft.tree.body
        if isinstance(node, ast.ImportFrom) and node.module == "__future__"
    }
    for number, site in enumerate(sites):
        if isinstance(site, ast.Call):
            noting = ast.Attribute(ast.Name(RECORDER), "noting")
            swaps[site.func] = ast.Call(noting, [ast.Constant(number), copy.copy(site.func)], [])
            continue
        if isinstance(site, ast.For):
            names = [node.id for node in ast.walk(site.target) if isinstance(node, ast.Name)]
            arguments = [f"{name}={name}" for name in dict.fromkeys(names)]
        else:
            arguments = [*parameters_of(site), *(f"{each.arg}={each.arg}" for each in site.args.kwonlyargs)]
        note = parse_python(f"{RECORDER}.note({', '.join([str(number), *arguments])})").body
        swaps[site.body[0]] = [*note, copy.copy(site.body[0])]
    script = parse_python(RECORDING_SCRIPT.format(iteration=failing_iteration))
    guarded = script.body[-1]
    assert isinstance(guarded, ast.Try)
    guarded.body += draft.swapped(swaps).tree.body
    return ast.unparse(script)


def _parsed(texts: _Texts) -> Values:
    kwargs = {name: _expression(text) for name, text in texts.keywords.items() if name.isidentifier()}
    return Values(list(map(_expression, texts.args)), kwargs)


def _expression(text: str | None) -> ast.expr | None:
    """Parse a recorded literal. It is untrusted, but like the script it only ever runs in the sandbox."""
    try:
        body = parse_python(text or "").body
    except PARSE_ERRORS:
        return None
    return body[0].value if len(body) == 1 and isinstance(body[0], ast.Expr) else None


@dataclass(frozen=True)
class Shortcuts:
    """The cuts that use recorded values. All line numbers refer to the original script."""

    calling_line: int | None  # the statement that makes the compiled call
    failing_line: int | None  # the statement inside that call at which the compiler fails
    kept_lines: Collection[int]  # the statements that no cut may remove
    record: Callable[[Draft, Sequence[Site]], RecordedValues]

    def cuts(self, draft: Draft) -> Iterator[Draft]:
        """Yield drafts with a direct call or a single iteration, without the code that is then unused."""
        path = _enclosing_statements(self.calling_line, draft)
        if not path:
            return
        calls = [node for node in own_nodes(path[-1]) if isinstance(node, ast.Call)]
        calls = [call for call in calls if _may_be_compiled(call, draft)]
        loops = [node for node in path[:-1] if isinstance(node, ast.For)]
        is_traced = self.failing_line != self.calling_line
        inner = _InnerFunction.at(self.failing_line, draft) if is_traced else None
        sites: list[Site] = [*calls, *loops, *(inner.sites if inner else ())]
        values = self.record(draft, list(dict.fromkeys(sites)))
        lines = {path[-1].lineno, self.failing_line or 0}
        if inner:
            for changed in inner.compiled_alone(draft, path, values):
                yield from statement_cuts.slices(changed, lines)
        for changed in (
            *(each for call in calls for each in _direct_calls(draft, call, path, values)),
            *(each for loop in loops for each in _single_iterations(draft, loop, values)),
        ):
            yield from statement_cuts.slices(changed, {*lines, *self.kept_lines})
            yield from statement_cuts.unused_assignments(changed)


def _direct_calls(
    draft: Draft, call: ast.Call, path: list[ast.stmt], values: RecordedValues
) -> Iterator[Draft]:
    """Yield drafts whose call has literal arguments, first without the blocks around it, then in them."""
    scopes = [place for place, node in enumerate(path) if isinstance(node, Scope)]
    outermost = path[scopes[-1] + 1 if scopes else 0 :][:1]
    for recorded in values.get(call, []):
        if direct := _called_with(call.func, recorded, call):
            alone = ast.Expr(direct, lineno=path[-1].lineno, end_lineno=path[-1].lineno)
            yield draft.swapped(dict.fromkeys(outermost, alone))
            yield draft.swapped({call: direct})


def _single_iterations(draft: Draft, loop: ast.For, values: RecordedValues) -> Iterator[Draft]:
    """Yield drafts in which the loop is replaced by its body, with its variables set as in one iteration."""
    read = {node.id for reads in draft.names.reads.values() for node in reads if isinstance(node, ast.Name)}
    for recorded in values.get(loop, []):
        assignments = [
            ast.Assign([ast.Name(name, ast.Store())], value, lineno=loop.lineno, end_lineno=loop.lineno)
            for name, value in recorded.kwargs.items()
            if value and name in read
        ]
        yield draft.swapped({loop: [*assignments, *loop.body]})


@dataclass(frozen=True)
class _InnerFunction:
    """The function that holds the failing line. For a `forward`, `construction` builds its module."""

    function: ast.FunctionDef
    construction: ast.Call | None = None

    @classmethod
    def at(cls, line: int | None, draft: Draft) -> "_InnerFunction | None":
        match [node for node in _enclosing_statements(line, draft) if isinstance(node, Scope)]:
            case [ast.FunctionDef() as function] if not function.decorator_list:
                return cls(function)
            case [ast.ClassDef(name=name), ast.FunctionDef(name="forward" | "__call__") as function]:
                return next((cls(function, call) for call in draft.calls_of(name)), None)
        return None

    @property
    def sites(self) -> list[Site]:
        return [self.function, self.construction] if self.construction else [self.function]

    def compiled_alone(self, draft: Draft, path: list[ast.stmt], values: RecordedValues) -> Iterator[Draft]:
        """Yield drafts that compile and call only this function, in place of the original compiled call."""
        targets: list[ast.expr | None] = [ast.Name(self.function.name, ast.Load())]
        if made := self.construction:
            targets = [_called_with(made.func, recorded, made) for recorded in values.get(made, [])]
        options = next((call.keywords for call in draft.calls_of("torch.compile")), [])
        compile_ = ast.Attribute(ast.Name("torch", ast.Load()), "compile", ast.Load())
        # A single instance gets every input. Several are usually called in the order they were built.
        inputs = values.get(self.function, [])
        for target, recorded in zip(targets * len(inputs), inputs, strict=False):
            names = [ast.Name(name, ast.Load()) for name in parameters_of(self.function)]
            as_written = ast.Call(compile_, [*names], [])
            if target and (
                direct := _called_with(ast.Call(compile_, [target], options), recorded, as_written)
            ):
                last = ast.Expr(direct, lineno=path[-1].lineno, end_lineno=path[-1].lineno)
                without_the_call = draft.swapped({path[-1]: None})
                without_the_call.tree.body.append(last)
                yield without_the_call


def _called_with(function: ast.expr, recorded: Values, written: ast.Call) -> ast.Call | None:
    """Build a call from the recorded arguments, or else the written ones. Return None if one is missing."""
    is_spelt_out = not any(isinstance(node, ast.Starred) for node in written.args)
    positional = dict(enumerate(written.args)) if is_spelt_out else {}
    named = {keyword.arg: keyword.value for keyword in written.keywords}
    args = [value or positional.get(place) for place, value in enumerate(recorded.args)]
    kwargs = {name: value or named.get(name) for name, value in recorded.kwargs.items()}
    if None in (*args, *kwargs.values()):
        return None
    keywords = [ast.keyword(name, value) for name, value in kwargs.items() if value]
    return ast.Call(function, list(filter(None, args)), keywords)


def _enclosing_statements(line: int | None, draft: Draft) -> list[ast.stmt]:
    """Return the statements that enclose this original line, outermost first, ending with its own."""
    everything = statements(draft.tree)
    found = [node for node in everything if node.lineno == line][-1:]
    return [node for node in everything if found and (node is found[0] or found[0] in statements(node))]


def _may_be_compiled(node: ast.Call, draft: Draft) -> bool:
    """Return whether this could be the compiled call: it has arguments, and calls no builtin or import."""
    if not (node.args or node.keywords):
        return False
    root = node.func
    while isinstance(root, ast.Attribute):
        root = root.value
    binders = [binder for symbol in draft.names.symbols_at(root) for binder in draft.names.binders[symbol]]
    is_bound_here = any(not isinstance(binder, Import) for binder in binders)
    return is_bound_here or isinstance(root, ast.Call)
