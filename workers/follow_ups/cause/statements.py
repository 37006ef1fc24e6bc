"""Cuts a hunk into its statements, where a diff of lines has joined changes that stand side by side."""

import ast
import difflib
from collections.abc import Iterator
from dataclasses import replace

from pyflakes.checker import Checker
from pyflakes.messages import UndefinedName

from workers.follow_ups.cause.changes import Changes, Hunk, Patch
from workers.follow_ups.cause.definitions import SourceFile, behaviour_of, parse_fragment


def by_statement(hunk: Hunk, changes: Changes) -> Patch:
    """Return hunks that add up to this one, each for one statement. Return it whole if there are none."""
    base, donor = changes.base(hunk.file), changes.donor(hunk.file)
    old = _statements_filling(base, hunk, hunk.start, hunk.end)
    new = _statements_filling(donor, hunk, hunk.donor_start, hunk.donor_end)
    if old is None or new is None or len({node.col_offset for node in [*old, *new]}) != 1:
        return frozenset([hunk])
    pieces = []
    for ours, theirs, place in _paired(old, new, hunk.end):
        start, end = _span(ours) if ours else (place, place)
        donor_start, donor_end = _span(theirs) if theirs else (hunk.donor_start, hunk.donor_start)
        lines = donor.lines[donor_start:donor_end]
        if not (ours and theirs and ast.dump(ours) == ast.dump(theirs)):
            pieces.append(Hunk(hunk.file, start, end, donor_start, donor_end, hunk.key, tuple(lines)))
    if len(pieces) < 2:
        return frozenset([hunk])
    return frozenset(replace(piece, is_a_piece=True) for piece in pieces)


def removals(hunk: Hunk, changes: Changes) -> Iterator[Hunk]:
    """Yield the removal of each call or assertion in the hunk that the donor's function lacks."""
    base, donor = changes.base(hunk.file), changes.donor(hunk.file)
    ours, theirs = base.definitions.get(hunk.key), donor.definitions.get(hunk.key)
    if not (ours and theirs):
        return
    kept = {ast.dump(node) for node in ast.walk(theirs.node) if isinstance(node, ast.stmt)}
    for block in _blocks(ours.node):
        added = [
            node
            for node in block
            if isinstance(node, ast.Expr | ast.Assert) and ast.dump(node) not in kept
            if _fills(node, base) and hunk.start < _span(node)[1] and _span(node)[0] < hunk.end
        ]
        for node in added:
            is_needed_as_a_body = node is added[0] and len(added) == len(block)
            lines = (f"{' ' * node.col_offset}pass\n",) if is_needed_as_a_body else ()
            place = hunk.donor_start
            yield Hunk(hunk.file, *_span(node), place, place, hunk.key, lines, is_a_piece=True)


def is_sound(patch: Patch, changes: Changes) -> bool:
    """Tell whether each function that gets pieces still parses, and binds each name that it uses."""
    for file, key in {(hunk.file, hunk.key) for hunk in patch if hunk.is_a_piece}:
        [swap] = changes.swaps(frozenset(hunk for hunk in patch if (hunk.file, hunk.key) == (file, key)))
        patched = SourceFile(swap.source).lines
        sides = [side.lines_of(side.definitions[key]) for side in (changes.base(file), changes.donor(file))]
        if not behaviour_of(patched) or _unbound(patched) - _unbound(sides[0]) - _unbound(sides[1]):
            return False
    return True


def _unbound(lines: list[str]) -> set[str]:
    messages = Checker(parse_fragment(lines)).messages
    return {message.message_args[0] for message in messages if isinstance(message, UndefinedName)}


def _paired(
    old: list[ast.stmt], new: list[ast.stmt], end: int
) -> Iterator[tuple[ast.stmt | None, ast.stmt | None, int]]:
    """Yield the statements that take each other's place, and the others alone, each with its place."""
    matcher = difflib.SequenceMatcher(None, [*map(_role, old)], [*map(_role, new)], autojunk=False)
    for tag, start, stop, new_start, new_stop in matcher.get_opcodes():
        ours, theirs = old[start:stop], new[new_start:new_stop]
        place = _span(old[stop])[0] if stop < len(old) else end
        if tag == "equal" or len(ours) == len(theirs):
            yield from ((one, other, place) for one, other in zip(ours, theirs, strict=True))
        else:
            yield from ((node, None, place) for node in ours)
            yield from ((None, node, place) for node in theirs)


def _role(node: ast.stmt) -> str:
    """Return what two versions of one statement have in common: its target, its test or what it calls."""
    match node:
        case ast.Assign(targets=[part, *_]) | ast.If(test=part) | ast.Expr(value=ast.Call(func=part)):
            return ast.dump(part)
    return type(node).__name__


def _statements_filling(source: SourceFile, hunk: Hunk, start: int, end: int) -> list[ast.stmt] | None:
    """Return the statements of one block that these lines consist of, or None if they are anything else."""
    function = source.definitions.get(hunk.key)
    if not function or function.kind != "function" or hunk.is_an_addition:
        return None
    code = {line for line in range(start, end) if source.lines[line].strip()[:1] not in ("", "#")}
    if not code:
        return []
    for block in _blocks(function.node):
        inside = [node for node in block if start <= _span(node)[0] and _span(node)[1] <= end]
        covered = {line for node in inside for line in range(*_span(node))}
        if code <= covered and all(_fills(node, source) for node in inside):
            return inside
    return None


def _blocks(function: ast.stmt) -> Iterator[list[ast.stmt]]:
    for node in ast.walk(function):
        for _, value in ast.iter_fields(node):
            if isinstance(value, list) and value and isinstance(value[0], ast.stmt):
                yield value


def _fills(node: ast.stmt, source: SourceFile) -> bool:
    """Tell whether a statement has its lines to itself. An `elif` is no statement of its own."""
    start, end = _span(node)
    tree = parse_fragment(source.lines[start:end])
    return tree is not None and [*map(ast.dump, getattr(tree.body[0], "body", []))] == [ast.dump(node)]


def _span(node: ast.stmt) -> tuple[int, int]:
    """Return the slice of the file's lines that it takes."""
    first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
    return first - 1, node.end_lineno or node.lineno
