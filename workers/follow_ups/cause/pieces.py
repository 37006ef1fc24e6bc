"""Splits the change to a function into pieces: single statements and conditions, at any depth.

A diff of lines sees one large hunk where a release has only indented a block. So the two versions are
compared as trees of clauses, and each piece is indented for its place in the base.
"""

import ast
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from pyflakes.checker import Checker
from pyflakes.messages import UndefinedName

from workers.follow_ups.cause.changes import Changes, Hunk, Patch
from workers.follow_ups.cause.definitions import (
    Definition,
    Key,
    SourceFile,
    behaviour_of,
    line_span,
    parse_fragment,
)

LAYOUT = (tokenize.COMMENT, tokenize.NL, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER)
LEAST_LIKENESS = 0.3  # two clauses with a smaller share of common words are not versions of each other
Pair = tuple["Clause | None", "Clause | None"]


@dataclass(eq=False)
class Clause:
    """A simple statement, or a heading such as `if x:` or `else:` with the clauses under it."""

    start: int  # `start` and `heading_end` slice the file's lines
    heading_end: int
    indent: int
    heading: tuple[str, ...]  # its tokens
    body: list["Clause"] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.body[-1].end if self.body else self.heading_end

    @cached_property
    def words(self) -> set[str]:
        own = {token for token in self.heading if token[-1].isalnum() or token[-1] in "_'\""}
        return own.union(*(clause.words for clause in self.body))


def split_by_statement(patch: Patch, changes: Changes) -> Patch:
    """Return the patch with each change to a function replaced by the pieces that it covers."""
    functions = {(hunk.file, hunk.key) for hunk in patch if not hunk.is_a_piece}
    by_function = {(file, key): pieces_of(file, key, changes) for file, key in functions}
    split: set[Hunk] = set()
    for hunk in patch:
        pieces = [] if hunk.is_a_piece else by_function[hunk.file, hunk.key]
        split.update([piece for piece in pieces if _covers(hunk, piece)] or [hunk])
    return frozenset(split)


def _covers(hunk: Hunk, piece: Hunk) -> bool:
    in_base = max(hunk.start, piece.start) < min(hunk.end, piece.end)
    return in_base or max(hunk.donor_start, piece.donor_start) < min(hunk.donor_end, piece.donor_end)


def pieces_of(file: str, key: Key, changes: Changes) -> list[Hunk]:
    """Return the pieces in which a function's body differs between the releases, if both have it."""
    in_base, in_donor = changes.definitions(file, key)
    if not (in_base and in_donor and in_base.kind == in_donor.kind == "function"):
        return []
    base, donor = changes.base(file), changes.donor(file)
    in_strings = {
        line
        for node in ast.walk(in_donor.node)
        if isinstance(node, ast.Constant | ast.JoinedStr)
        for line in range(node.lineno, node.end_lineno or 0)
    }

    def piece(start: int, end: int, indent: int, new: Clause | None = None, new_end: int = 0) -> Hunk:
        span = range(new.start, new_end) if new else range(0)
        shift = indent - new.indent if new else 0
        lines = (_shifted(donor.lines[line], 0 if line in in_strings else shift) for line in span)
        return Hunk(file, start, end, span.start, span.stop, key, tuple(lines), is_a_piece=True)

    def differences(old: Clause, new: Clause) -> Iterator[Hunk]:
        if old.heading != new.heading:
            yield piece(old.start, old.heading_end, old.indent, new, new.heading_end)
        ours, theirs = _unwrapped(old.body, new.body), _unwrapped(new.body, old.body)
        place, indent = (ours[0].start, ours[0].indent) if ours else (0, 0)
        for one, other in _paired(ours, theirs):
            if one:
                yield from differences(one, other) if other else [piece(one.start, one.end, indent)]
                place, indent = one.end, one.indent
            elif other:
                yield piece(place, place, indent, other, other.end)

    return list(differences(_tree_of(base, in_base), _tree_of(donor, in_donor)))


def _shifted(line: str, columns: int) -> str:
    if not (columns and line.strip()):
        return line
    return " " * (len(line) - len(line.lstrip(" ")) + columns) + line.lstrip(" ")


def _tree_of(source: SourceFile, function: Definition) -> Clause:
    """Return the clause of a function's `def`."""
    first = function.node.lineno - 1
    open_clauses: list[Clause] = []
    tokens: list[tokenize.TokenInfo] = []
    for token in tokenize.generate_tokens(iter(source.lines[first : function.end]).__next__):
        if token.type == tokenize.NEWLINE:
            (row, indent), texts = tokens[0].start, tuple(each.string for each in tokens if each.string)
            clause, tokens = Clause(first + row - 1, first + token.end[0], indent, texts), []
            open_clauses = [each for each in open_clauses if each.indent < indent]
            for parent in open_clauses[-1:]:
                parent.body.append(clause)
            open_clauses.append(clause)
        elif token.type not in LAYOUT:
            tokens.append(token)
    return open_clauses[0]


def _unwrapped(block: list[Clause], other: list[Clause]) -> list[Clause]:
    """Return the block with a clause replaced by its body, wherever the other release has that body bare."""
    bare = {clause.heading for clause in other} - {clause.heading for clause in block}
    wrappers = [
        each for each in block if 2 * sum(inner.heading in bare for inner in each.body) > len(each.body)
    ]
    return [inner for clause in block for inner in (clause.body if clause in wrappers else [clause])]


def _paired(old: list[Clause], new: list[Clause]) -> list[Pair]:
    """Pair the clauses in order, so that the pairs are most alike. A clause with no partner gets None."""
    best: dict[tuple[int, int], tuple[float, list[Pair]]] = {(0, 0): (0, [])}
    for i in range(len(old) + 1):
        for j in range(len(new) + 1):
            ways: list[tuple[tuple[int, int], float, Pair]] = []
            if i and j and (likeness := _likeness(old[i - 1], new[j - 1])) >= LEAST_LIKENESS:
                ways.append(((i - 1, j - 1), likeness, (old[i - 1], new[j - 1])))
            if j:
                ways.append(((i, j - 1), 0, (None, new[j - 1])))
            if i:
                ways.append(((i - 1, j), 0, (old[i - 1], None)))
            if ways:
                before, gain, pair = max(ways, key=lambda way: best[way[0]][0] + way[1])
                best[i, j] = best[before][0] + gain, [*best[before][1], pair]
    return best[len(old), len(new)][1]


def _likeness(one: Clause, other: Clause) -> float:
    if bool(one.body) != bool(other.body):
        return 0
    common = len(one.words & other.words) / (len(one.words | other.words) or 1)
    sets_one_name = one.heading[:2] == other.heading[:2] and "=" in one.heading[:2]
    return common + (one.heading == other.heading) + sets_one_name


def has_pieces(patch: Patch) -> bool:
    return any(hunk.is_a_piece for hunk in patch)


def removals(hunk: Hunk, changes: Changes) -> Iterator[Hunk]:
    """Yield a hunk that deletes each call or assertion in these lines that the donor's function lacks."""
    base = changes.base(hunk.file)
    in_base, in_donor = changes.definitions(hunk.file, hunk.key)
    if not (in_base and in_donor):
        return
    kept = {ast.dump(node) for node in ast.walk(in_donor.node) if isinstance(node, ast.stmt)}
    for block in _blocks(in_base.node):
        added = [
            node
            for node in block
            if isinstance(node, ast.Expr | ast.Assert) and ast.dump(node) not in kept
            if _has_own_lines(node, base)
            and hunk.start < line_span(node)[1]
            and line_span(node)[0] < hunk.end
        ]
        for node in added:
            is_needed_as_a_body = node is added[0] and len(added) == len(block)
            lines = (f"{' ' * node.col_offset}pass\n",) if is_needed_as_a_body else ()
            place = hunk.donor_start
            yield Hunk(hunk.file, *line_span(node), place, place, hunk.key, lines, is_a_piece=True)


def is_valid(patch: Patch, changes: Changes) -> bool:
    """Return whether each function that the patch changes only in part still parses and defines its names."""
    for file, key in {(hunk.file, hunk.key) for hunk in patch if hunk.is_a_piece}:
        [swap] = changes.swaps(frozenset(hunk for hunk in patch if (hunk.file, hunk.key) == (file, key)))
        patched = SourceFile(swap.source).lines
        sides = [side.lines_of(side.definitions[key]) for side in (changes.base(file), changes.donor(file))]
        if not behaviour_of(patched) or _undefined_names(patched) - _undefined_names(
            sides[0]
        ) - _undefined_names(sides[1]):
            return False
    return True


def _undefined_names(lines: list[str]) -> set[str]:
    messages = Checker(parse_fragment(lines)).messages
    return {message.message_args[0] for message in messages if isinstance(message, UndefinedName)}


def _blocks(function: ast.stmt) -> Iterator[list[ast.stmt]]:
    for node in ast.walk(function):
        for _, value in ast.iter_fields(node):
            if isinstance(value, list) and value and isinstance(value[0], ast.stmt):
                yield value


def _has_own_lines(node: ast.stmt, source: SourceFile) -> bool:
    """Return whether a statement shares its lines with no other. An `elif` belongs to its `if`."""
    start, end = line_span(node)
    tree = parse_fragment(source.lines[start:end])
    return tree is not None and [*map(ast.dump, getattr(tree.body[0], "body", []))] == [ast.dump(node)]
