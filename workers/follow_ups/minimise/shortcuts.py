"""The ways to reach the failure directly, with recorded values in place of the code that makes them.

Has a draft's eager run record the values at some of its calls, loops and functions.

Turns a module that is made once into a function, with its layers as globals.
"""

import ast
import copy
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from pydantic import BaseModel, TypeAdapter, ValidationError

from repro_templates.harness.literals import RECORDED_VALUES, ValueRecorder
from workers.follow_ups.minimise import statement_cuts
from workers.follow_ups.minimise.drafts import Draft, Scope, own_nodes, rebuilt, statements
from workers.script.editing import PARSE_ERRORS

log = logging.getLogger(__name__)

RECORDER = "_recorded_values"
PROBE = f"""\
from {ValueRecorder.__module__} import {ValueRecorder.__name__}
{RECORDER} = {ValueRecorder.__name__}({{turn}})
try:
    pass
finally:
    print({RECORDER}.report())
"""
Site = ast.Call | ast.For | ast.FunctionDef


class _Texts(BaseModel):
    args: list[str | None]
    keywords: dict[str, str | None]


REPORT = TypeAdapter(dict[int, list[_Texts]])


@dataclass(frozen=True)
class Values:
    """The arguments of one call, or a loop's variables in one turn. One with no literal is None."""

    args: list[ast.expr | None]
    kwargs: dict[str, ast.expr | None]


def record(
    draft: Draft, sites: Sequence[Site], failing_turn: int, run_in_eager: Callable[[str], str]
) -> dict[Site, list[Values]]:
    """Return a few sets of values for each site that ran, the likeliest to fail first."""
    output = run_in_eager(_probe(draft, sites, failing_turn)) if sites else ""
    try:
        report = REPORT.validate_json(output.rpartition(RECORDED_VALUES)[2].partition("\n")[0])
    except ValidationError:
        log.info("A draft's values were not recorded, so its calls and loops stay")
        return {}
    return {site: list(map(_parsed, report.get(number, []))) for number, site in enumerate(sites)}


def parameters_of(function: ast.FunctionDef) -> list[str]:
    """Return the positional ones, without `self`."""
    names = [each.arg for each in [*function.args.posonlyargs, *function.args.args]]
    return names[1:] if names[:1] == ["self"] else names


def _probe(draft: Draft, sites: Sequence[Site], failing_turn: int) -> str:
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
        note = ast.parse(f"{RECORDER}.note({', '.join([str(number), *arguments])})").body
        swaps[site.body[0]] = [*note, copy.copy(site.body[0])]
    probe = ast.parse(PROBE.format(turn=failing_turn))
    guarded = probe.body[-1]
    assert isinstance(guarded, ast.Try)
    guarded.body += draft.swapped(swaps).tree.body
    return ast.unparse(probe)


def _parsed(texts: _Texts) -> Values:
    kwargs = {name: _expression(text) for name, text in texts.keywords.items() if name.isidentifier()}
    return Values(list(map(_expression, texts.args)), kwargs)


def _expression(text: str | None) -> ast.expr | None:
    """The text is the sandbox's. Like the script that it joins, it is only ever run there."""
    try:
        return ast.parse(text, mode="eval").body if text else None
    except PARSE_ERRORS:
        return None


Record = Callable[[Draft, Sequence[Site]], dict[Site, list[Values]]]


@dataclass(frozen=True)
class Shortcuts:
    """Its lines are those of the original script."""

    calling_line: int | None  # the statement that makes the compiled call
    failing_line: int | None  # the statement inside it at which the compiler fails
    kept_lines: Collection[int]
    record: Record

    def cuts(self, draft: Draft) -> Iterator[Draft]:
        """Yield drafts with a direct call or a single turn, each without the code that it makes needless."""
        around_the_call = _path_to(self.calling_line, draft)
        if not around_the_call:
            return
        calls = [node for node in own_nodes(around_the_call[-1]) if isinstance(node, ast.Call)]
        calls = [call for call in calls if _may_be_compiled(call, draft)]
        loops = [node for node in around_the_call[:-1] if isinstance(node, ast.For)]
        is_traced = self.failing_line != self.calling_line
        inner = _InnerFunction.at(self.failing_line, draft) if is_traced else None
        sites: list[Site] = [*calls, *loops, *(inner.sites if inner else ())]
        values = self.record(draft, list(dict.fromkeys(sites)))
        lines = {around_the_call[-1].lineno, self.failing_line or 0}
        for changed in inner.compiled_alone(draft, around_the_call, values) if inner else ():
            yield from statement_cuts.slices(changed, lines)
        for changed in (
            *(each for call in calls for each in _direct_calls(draft, call, around_the_call, values)),
            *(each for loop in loops for each in _single_turns(draft, loop, values)),
        ):
            yield from statement_cuts.slices(changed, {*lines, *self.kept_lines})
            yield from statement_cuts.leftovers(changed)


def _direct_calls(
    draft: Draft, call: ast.Call, path: list[ast.stmt], values: dict[Site, list[Values]]
) -> Iterator[Draft]:
    """Yield the call with literal arguments: in place of the loops round it, and then where it stands."""
    scopes = [place for place, node in enumerate(path) if isinstance(node, Scope)]
    outermost = path[scopes[-1] + 1 if scopes else 0 :][:1]
    for turn in values.get(call, []):
        if direct := _called_with(call.func, turn, call):
            alone = ast.Expr(direct, lineno=path[-1].lineno, end_lineno=path[-1].lineno)
            yield draft.swapped(dict.fromkeys(outermost, alone))
            yield draft.swapped({call: direct})


def _single_turns(draft: Draft, loop: ast.For, values: dict[Site, list[Values]]) -> Iterator[Draft]:
    """Yield the loop's body in its place, after the values that its variables had in one turn."""
    read = {node.id for reads in draft.names.reads.values() for node in reads if isinstance(node, ast.Name)}
    for turn in values.get(loop, []):
        assignments = [
            ast.Assign([ast.Name(name, ast.Store())], value, lineno=loop.lineno, end_lineno=loop.lineno)
            for name, value in turn.kwargs.items()
            if value and name in read
        ]
        yield draft.swapped({loop: [*assignments, *loop.body]})


@dataclass(frozen=True)
class _InnerFunction:
    """The function that holds the failing line. For a `forward`, also the call that makes its module."""

    function: ast.FunctionDef
    construction: ast.Call | None = None

    @classmethod
    def at(cls, line: int | None, draft: Draft) -> "_InnerFunction | None":
        match [node for node in _path_to(line, draft) if isinstance(node, Scope)]:
            case [ast.FunctionDef() as function] if not function.decorator_list:
                return cls(function)
            case [ast.ClassDef(name=name), ast.FunctionDef(name="forward" | "__call__") as function]:
                return next((cls(function, call) for call in calls_of(name, draft)), None)
        return None

    @property
    def sites(self) -> list[Site]:
        return [self.function, self.construction] if self.construction else [self.function]

    def compiled_alone(
        self, draft: Draft, path: list[ast.stmt], values: dict[Site, list[Values]]
    ) -> Iterator[Draft]:
        """Yield the draft with a last line that compiles and calls only this, in place of the old call."""
        targets: list[ast.expr | None] = [ast.Name(self.function.name, ast.Load())]
        if made := self.construction:
            targets = [_called_with(made.func, turn, made) for turn in values.get(made, [])]
        options = next((call.keywords for call in calls_of("torch.compile", draft)), [])
        compile_ = ast.Attribute(ast.Name("torch", ast.Load()), "compile", ast.Load())
        # A module that is made once gets every input. Several are most often called in the same order.
        turns = values.get(self.function, [])
        for target, turn in zip(targets * len(turns), turns, strict=False):
            names = [ast.Name(name, ast.Load()) for name in parameters_of(self.function)]
            as_written = ast.Call(compile_, [*names], [])
            if target and (direct := _called_with(ast.Call(compile_, [target], options), turn, as_written)):
                last = ast.Expr(direct, lineno=path[-1].lineno, end_lineno=path[-1].lineno)
                without_the_call = draft.swapped({path[-1]: None})
                without_the_call.tree.body.append(last)
                yield without_the_call


def calls_of(name: str, draft: Draft) -> list[ast.Call]:
    calls = [node for node in ast.walk(draft.tree) if isinstance(node, ast.Call)]
    return [call for call in calls if ast.unparse(call.func) == name]


def _called_with(function: ast.expr, turn: Values, written: ast.Call) -> ast.Call | None:
    """Return a call with the recorded arguments. One with no literal stays as it is written, if it can."""
    is_spelt_out = not any(isinstance(node, ast.Starred) for node in written.args)
    positional = dict(enumerate(written.args)) if is_spelt_out else {}
    named = {keyword.arg: keyword.value for keyword in written.keywords}
    args = [value or positional.get(place) for place, value in enumerate(turn.args)]
    kwargs = {name: value or named.get(name) for name, value in turn.kwargs.items()}
    if None in (*args, *kwargs.values()):
        return None
    keywords = [ast.keyword(name, value) for name, value in kwargs.items() if value]
    return ast.Call(function, list(filter(None, args)), keywords)


def _path_to(line: int | None, draft: Draft) -> list[ast.stmt]:
    """Return the statement that came from this line, after those that hold it."""
    everything = statements(draft.tree)
    found = [node for node in everything if node.lineno == line][-1:]
    return [node for node in everything if found and (node is found[0] or found[0] in statements(node))]


def _may_be_compiled(node: ast.Call, draft: Draft) -> bool:
    """Tell whether it may be the compiled call: it has arguments, and calls no builtin or import."""
    if not (node.args or node.keywords):
        return False
    root = node.func
    while isinstance(root, ast.Attribute):
        root = root.value
    symbols = [reads[root] for reads in draft.names.reads.values() if root in reads]
    binders = [binder for symbol in symbols for binder in draft.names.binders[symbol]]
    is_bound_here = any(not isinstance(binder, statement_cuts.Import) for binder in binders)
    return is_bound_here or isinstance(root, ast.Call)


def forwards(draft: Draft) -> Iterator[Draft]:
    """Yield the draft with a class's `forward` in place of the class, and of its one instance."""
    for module in (node for node in draft.tree.body if isinstance(node, ast.ClassDef)):
        methods = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
        made = calls_of(module.name, draft)
        if len(made) == 1 and "forward" in methods and methods.keys() <= {"__init__", "forward"}:
            yield _as_a_function(draft, module, methods, made[0])


def _as_a_function(
    draft: Draft, module: ast.ClassDef, methods: dict[str, ast.FunctionDef], made: ast.Call
) -> Draft:
    taken = {node.id for node in ast.walk(draft.tree) if isinstance(node, ast.Name)}
    taken |= {node.arg for node in ast.walk(draft.tree) if isinstance(node, ast.arg)}

    def free(name: str) -> str:
        return free(f"{name}_") if name in taken else name

    as_globals: dict[ast.AST, ast.AST] = {
        node: ast.Name(free(node.attr), node.ctx)
        for node in ast.walk(module)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"
    }
    function = rebuilt(methods["forward"], as_globals)
    function.name = free("forward")
    function.args.args = function.args.args[1:]
    setup: list[ast.stmt] = []
    if initialiser := methods.get("__init__"):
        body = rebuilt(initialiser, as_globals | _arguments_written_in(initialiser, made)).body
        setup = [node for node in body if not ast.unparse(node).startswith(("super(", "pass"))]
    return draft.swapped({module: [*setup, function], made: ast.Name(function.name, ast.Load())})


def _arguments_written_in(initialiser: ast.FunctionDef, made: ast.Call) -> dict[ast.AST, ast.AST]:
    """Return, for each use of a parameter, the expression that it was given or that is its default."""
    names = parameters_of(initialiser)
    given: dict[str | None, ast.expr] = dict(zip(names[::-1], initialiser.args.defaults[::-1], strict=False))
    given |= zip(names, made.args, strict=False)
    given |= {keyword.arg: keyword.value for keyword in made.keywords}
    return {
        node: copy.deepcopy(given[node.id])
        for node in ast.walk(initialiser)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in given
    }
