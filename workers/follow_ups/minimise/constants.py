"""Writes a script's settings in where they are used, so that its argparse and its constants can go."""

import ast
from collections.abc import Iterator

from workers.follow_ups.minimise.drafts import Draft
from workers.follow_ups.minimise.names import Symbol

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
