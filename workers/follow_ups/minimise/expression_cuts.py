"""The ways to make a draft's statements smaller: fewer layers, fewer arguments, smaller sizes.

Writes a script's settings in where they are used, so that its argparse and its constants can go.
"""

import ast
from collections.abc import Iterator

from workers.follow_ups.minimise.drafts import Draft, Symbol, is_count

# Not 0 or 1, on which Dynamo specialises.
SMALL_SIZES = (2, 4, 8, 32)
# Sizes that depend on each other, such as a width and three times it, shrink together or not at all.
FACTORS = (16, 4, 2)
LAYER_LISTS = ("Sequential", "ModuleList")


def bypasses(draft: Draft) -> Iterator[Draft]:
    """An operation's input in place of its result."""
    alone = {node.value for node in ast.walk(draft.tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(draft.tree):
        for operand in _operands(node, draft):
            if node not in alone or isinstance(
                operand, ast.Call
            ):  # or it would be a statement that does nothing
                yield draft.swapped({node: operand})


def shorter_lists(draft: Draft) -> Iterator[Draft]:
    """Fewer layers, items, imported names, decorators and keywords."""
    for node in ast.walk(draft.tree):
        items = _items(node)
        size = max(1, len(items) // 2)
        while size and items:
            for start in range(0, len(items), size):
                yield draft.swapped(dict.fromkeys(items[start : start + size]))
            size //= 2


def smaller_sizes(draft: Draft) -> Iterator[Draft]:
    numbers = {
        node: node.value
        for node in ast.walk(draft.tree)
        if isinstance(node, ast.Constant) and isinstance(node.value, int) and is_count(node)
    }
    for factor in FACTORS:
        divisible = {
            node: value for node, value in numbers.items() if value % factor == 0 and value >= 4 * factor
        }
        yield draft.swapped({node: ast.Constant(value // factor) for node, value in divisible.items()})
    for value in sorted({*numbers.values()}, reverse=True):
        for smaller in (size for size in SMALL_SIZES if size < value):
            yield draft.swapped({node: ast.Constant(smaller) for node in numbers if numbers[node] == value})
    for count in _repetitions(draft.tree):
        for smaller in (number for number in (1, 2) if number < numbers.get(count, 0)):  # type: ignore[call-overload]
            yield draft.swapped({count: ast.Constant(smaller)})


def _operands(node: ast.AST, draft: Draft) -> list[ast.expr]:
    match node:
        case ast.BinOp():
            found = [node.left, node.right]
        case ast.IfExp():
            found = [node.body, node.orelse]
        case ast.Call(func=ast.Attribute(value=receiver)):
            found = [receiver, *node.args[:1]]
        case ast.Call():
            found = node.args[:1]
        case _:
            found = []
    return [node for node in found if _may_be_a_tensor(node, draft)]


def _may_be_a_tensor(node: ast.expr, draft: Draft) -> bool:
    while isinstance(node, ast.Attribute):
        node = node.value
    if isinstance(node, ast.Name):
        symbols = (reads[node] for reads in draft.names.reads.values() if node in reads)
        return all(map(draft.names.is_variable, symbols))
    return isinstance(node, ast.Call | ast.BinOp | ast.Subscript | ast.Compare)


def _items(node: ast.AST) -> list[ast.AST]:
    match node:
        case ast.Call():
            layers = node.args if ast.unparse(node.func).endswith(LAYER_LISTS) else []
            return [*layers, *filter(_is_worth_dropping, node.keywords)]
        case ast.List(elts=items) | ast.Tuple(elts=items) if not all(map(is_count, items)):
            return [*items] if isinstance(node.ctx, ast.Load) and len(items) > 1 else []
        case ast.Import(names=names) | ast.ImportFrom(names=names):
            return [*names] if len(names) > 1 else []
        case ast.FunctionDef() | ast.ClassDef():
            return [*node.decorator_list]
    return []


def _is_worth_dropping(keyword: ast.keyword) -> bool:
    """A size's default may be a full model's, and the default backend is the slowest."""
    is_a_size = is_count(keyword.value) or isinstance(keyword.value, ast.Tuple | ast.List)
    return not is_a_size and keyword.arg != "backend"


def _repetitions(tree: ast.Module) -> Iterator[ast.expr]:
    """`range(12)`, and `num_layers=12`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.keyword):
            yield node.value
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "range":
            yield from node.args[-1:]


FLAG_DEFAULTS = {"store_true": False, "store_false": True}


def inlinings(draft: Draft) -> Iterator[Draft]:
    """All at once, then each alone: Dynamo may well treat a global otherwise than a literal."""
    uses = {symbol: found for symbol in draft.names.binders if (found := _uses(symbol, draft))}
    for symbols in [uses, *([use] for use in uses)]:
        yield draft.swapped({node: value for symbol in symbols for node, value in uses[symbol].items()})


def _uses(symbol: Symbol, draft: Draft) -> dict[ast.AST, ast.AST]:
    """For `N = 4`, `CONFIG = {"width": 4}` or `args = parser.parse_args()`: the literal at each use."""
    binder, *others = draft.names.binders[symbol] or [None]
    if others or not isinstance(binder, ast.Assign) or [*map(ast.unparse, binder.targets)] != [symbol[1]]:
        return {}
    reads = {node for reads in draft.names.reads.values() for node, read in reads.items() if read == symbol}
    if isinstance(binder.value, ast.Constant):
        return {node: binder.value for node in reads if isinstance(getattr(node, "ctx", None), ast.Load)}
    entries = _entries(binder.value, draft.tree)
    return {
        node: entries[key]
        for node in ast.walk(draft.tree)
        if isinstance(node, ast.Attribute | ast.Subscript) and node.value in reads
        if isinstance(node.ctx, ast.Load)
        if (key := node.attr if isinstance(node, ast.Attribute) else ast.unparse(node.slice)) in entries
    }


def _entries(value: ast.expr, tree: ast.Module) -> dict[str, ast.Constant]:
    if isinstance(value, ast.Dict):
        pairs = {ast.unparse(key): inner for key, inner in zip(value.keys, value.values, strict=True) if key}
    else:
        pairs = dict(_defaults(tree)) if ast.unparse(value).endswith("parse_args()") else {}
    return {key: inner for key, inner in pairs.items() if isinstance(inner, ast.Constant)}


def _defaults(tree: ast.Module) -> Iterator[tuple[str, ast.expr]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".add_argument") and node.args:
            given = {keyword.arg: keyword.value for keyword in node.keywords}
            name = max((ast.unparse(argument).strip("'-") for argument in node.args), key=len).replace(
                "-", "_"
            )
            action = getattr(given.get("action"), "value", "")
            yield name, given.get("default", ast.Constant(FLAG_DEFAULTS.get(action)))
