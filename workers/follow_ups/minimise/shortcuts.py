"""The ways to reach the failure directly, with recorded values in place of the code that makes them."""

import ast
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from workers.follow_ups.minimise import statement_cuts
from workers.follow_ups.minimise.drafts import Draft
from workers.follow_ups.minimise.names import Scope, own_nodes, statements
from workers.follow_ups.minimise.recording import Site, Values, parameters_of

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
