"""Proposes smaller drafts by simplifying expressions: fewer layers and arguments, smaller sizes, literals."""

import ast
from collections.abc import Iterator

from workers.follow_ups.minimise.drafts import Draft, Symbol, calls_under, integers_in, is_integer

# Dynamo specialises on the sizes 0 and 1, so those are not tried.
SMALL_SIZES = (2, 4, 8, 32)
# Sizes that depend on each other, such as a width and three times that width, must shrink together.
FACTORS = (16, 4, 2)
LAYER_LISTS = ("Sequential", "ModuleList")
FLAG_DEFAULTS = {"store_true": False, "store_false": True}


def bypasses(draft: Draft) -> Iterator[Draft]:
    """Yield drafts in which one operation is replaced by one of its inputs."""
    alone = {node.value for node in ast.walk(draft.tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(draft.tree):
        for operand in _operands(node, draft):
            if node not in alone or isinstance(operand, ast.Call):  # a bare name as a statement does nothing
                yield draft.swapped({node: operand})


def shorter_lists(draft: Draft) -> Iterator[Draft]:
    """Yield drafts with fewer layers, list items, imported names, decorators or keyword arguments."""
    for node in ast.walk(draft.tree):
        items = _items(node)
        size = max(1, len(items) // 2)
        while size and items:
            for start in range(0, len(items), size):
                yield draft.swapped(dict.fromkeys(items[start : start + size]))
            size //= 2


def smaller_sizes(draft: Draft) -> Iterator[Draft]:
    """Yield drafts with smaller integers: all divided by a factor, one value replaced, or fewer repeats."""
    numbers = integers_in(draft.tree)
    for factor in FACTORS:
        divisible = [node for node, value in numbers.items() if value % factor == 0 and value >= 4 * factor]
        yield draft.swapped({node: ast.Constant(numbers[node] // factor) for node in divisible})
    for value in sorted({*numbers.values()}, reverse=True):
        for smaller in (size for size in SMALL_SIZES if size < value):
            yield draft.swapped({node: ast.Constant(smaller) for node in numbers if numbers[node] == value})
    for count in _repetitions(draft.tree):
        for smaller in (number for number in (1, 2) if number < numbers.get(count, 0)):
            yield draft.swapped({count: ast.Constant(smaller)})


def _operands(node: ast.AST, draft: Draft) -> list[ast.expr]:
    match node:
        case ast.BinOp():
            found = [node.left, node.right]
        case ast.IfExp():
            return [node.body, node.orelse]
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
        return all(map(draft.names.is_variable, draft.names.symbols_at(node)))
    return isinstance(node, ast.Call | ast.BinOp | ast.Subscript | ast.Compare | ast.List | ast.ListComp)


def _items(node: ast.AST) -> list[ast.AST]:
    match node:
        case ast.Call():
            layers = node.args if ast.unparse(node.func).endswith(LAYER_LISTS) else []
            return [*layers, *filter(_is_worth_dropping, node.keywords)]
        case ast.List(elts=items) | ast.Tuple(elts=items) if not all(map(is_integer, items)):
            return [*items] if isinstance(node.ctx, ast.Load) and len(items) > 1 else []
        case ast.Import(names=names) | ast.ImportFrom(names=names):
            return [*names] if len(names) > 1 else []
        case ast.FunctionDef() | ast.ClassDef():
            return [*node.decorator_list]
    return []


def _is_worth_dropping(keyword: ast.keyword) -> bool:
    """Return False for sizes, whose default may be a full model's, and `backend`, whose default is slow."""
    is_a_size = is_integer(keyword.value) or isinstance(keyword.value, ast.Tuple | ast.List)
    return not is_a_size and keyword.arg != "backend"


def _repetitions(tree: ast.Module) -> Iterator[ast.expr]:
    """Yield the expressions that may count repetitions, as in `range(12)` and `num_layers=12`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.keyword):
            yield node.value
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "range":
            yield from node.args[-1:]


def constants(draft: Draft) -> Iterator[Draft]:
    """Yield drafts with constants replaced by their values, so that constants and argparse can be deleted.

    All are replaced at once and then each alone, because Dynamo may treat a global differently from a
    literal.
    """
    uses = {symbol: found for symbol in draft.names.binders if (found := _literals_for(symbol, draft))}
    for symbols in [uses, *([use] for use in uses)]:
        yield draft.swapped({node: value for symbol in symbols for node, value in uses[symbol].items()})


def _literals_for(symbol: Symbol, draft: Draft) -> dict[ast.AST, ast.AST]:
    """Map each use of `N = 4`, `CONFIG = {"width": 4}` or `args = parser.parse_args()` to its literal."""
    binder, *others = draft.names.binders[symbol] or [None]
    if others or not isinstance(binder, ast.Assign) or [*map(ast.unparse, binder.targets)] != [symbol[1]]:
        return {}
    reads = {node for reads in draft.names.reads.values() for node, read in reads.items() if read == symbol}
    if isinstance(binder.value, ast.Constant):
        return {node: binder.value for node in reads if isinstance(getattr(node, "ctx", None), ast.Load)}
    entries = _entries(binder.value, draft.tree)
    literals: dict[ast.AST, ast.AST] = {}
    for node in ast.walk(draft.tree):
        if isinstance(node, ast.Attribute | ast.Subscript) and node.value in reads:
            key = node.attr if isinstance(node, ast.Attribute) else ast.unparse(node.slice)
            if key in entries and isinstance(node.ctx, ast.Load):
                literals[node] = entries[key]
    return literals


def _entries(value: ast.expr, tree: ast.Module) -> dict[str, ast.Constant]:
    if isinstance(value, ast.Dict):
        pairs = {ast.unparse(key): inner for key, inner in zip(value.keys, value.values, strict=True) if key}
    else:
        pairs = dict(_argparse_defaults(tree)) if ast.unparse(value).endswith("parse_args()") else {}
    return {key: inner for key, inner in pairs.items() if isinstance(inner, ast.Constant)}


def _argparse_defaults(tree: ast.Module) -> Iterator[tuple[str, ast.expr]]:
    for node in calls_under(tree):
        if ast.unparse(node.func).endswith(".add_argument") and node.args:
            given = {keyword.arg: keyword.value for keyword in node.keywords}
            flag = max((ast.unparse(argument).strip("'-") for argument in node.args), key=len)
            action = getattr(given.get("action"), "value", "")
            yield flag.replace("-", "_"), given.get("default", ast.Constant(FLAG_DEFAULTS.get(action)))
