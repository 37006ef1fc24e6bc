"""Which changed definitions a script runs, the likeliest cause first.

Cuts a hunk into its statements, where a diff of lines has joined changes that stand side by side.
"""

import ast
import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from pyflakes.checker import Checker
from pyflakes.messages import UndefinedName

from workers.follow_ups.cause.changes import Changes, Hunk, Patch
from workers.follow_ups.cause.definitions import Definition, Key, SourceFile, behaviour_of, parse_fragment
from workers.schema.observation import Frame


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


Coverage = Mapping[str, Mapping[int, int]]  # by file and line: when it last ran, as a count of lines
# Weights, as found on known regressions.
OWN_LINES, OWN_FUNCTION, IN_TRACEBACK, LATE, IN_LAYER, SETTING = 3.0, 1.0, 3.0, 2.0, 1.5, 2.0
HOLDS_THE_TRACED_LINE = 6.0  # a change to the very line that fails goes before all else
OUTWARD_DECAY = 0.85
LAYER_FOLDERS = {
    "dynamo": "torch/_dynamo/",
    "export": "torch/_export/",
    "aot_autograd": "torch/_functorch/",
    "inductor": "torch/_inductor/",
}


@dataclass(frozen=True)
class LinesRun:
    """What one release runs for the script, and for a trivial one."""

    script: Coverage
    trivial: Coverage

    def ran(self, file: str, lines: range, *, beyond_trivial: bool = False) -> bool:
        ours, usual = self.script.get(file, {}), self.trivial.get(file, {}) if beyond_trivial else {}
        return any(line in ours and line not in usual for line in lines)


@dataclass(frozen=True)
class Candidate:
    file: str
    key: Key
    score: float


@dataclass(frozen=True)
class TracedStack:
    """Where in a library Dynamo was tracing when the script failed."""

    functions: Sequence[str] = ()  # by their short names, innermost first
    code: str = ""  # the innermost one's line


@dataclass
class Ranking:
    changes: Changes
    bad: LinesRun
    good: LinesRun
    frames: Sequence[Frame]
    layer: str | None
    traced: TracedStack = TracedStack()

    def __post_init__(self) -> None:
        self.by_short_name: dict[str, list[tuple[str, Key]]] = {}  # all that changed and ran on either side
        self._end = max((time for lines in self.bad.script.values() for time in lines.values()), default=1)

    def candidates(self) -> list[Candidate]:
        """Those that could cure it alone."""
        found = [
            candidate for file in {*self.bad.script, *self.good.script} for candidate in self._functions(file)
        ]
        return sorted([*found, *self._constants()], key=lambda each: (-each.score, each.file, each.key))

    def has_run(self, hunk: Hunk, *, beyond_trivial: bool = False) -> bool:
        return self.bad.ran(
            hunk.file, range(hunk.start + 1, hunk.end + 1), beyond_trivial=beyond_trivial
        ) or self.good.ran(
            hunk.file, range(hunk.donor_start + 1, hunk.donor_end + 1), beyond_trivial=beyond_trivial
        )

    def is_taken(self, hunk: Hunk) -> bool:
        donors = range(hunk.donor_start + 1, hunk.donor_end + 1)
        return self.good.ran(hunk.file, donors) if donors else self.has_run(hunk)

    def that_ran(self, patch: Patch) -> Patch:
        return frozenset(filter(self.has_run, patch))

    def removals_at_the_traced_line(self, candidate: Candidate) -> Iterator[Patch]:
        """Yield the removal of the new statement that Dynamo failed at, and then of all new ones."""
        base = self.changes.base(candidate.file)
        ours = base.definitions.get(candidate.key)
        if not (ours and ours.short_name in self.traced.functions[:1]):
            return
        hunks = self.changes.hunks(candidate.file, candidate.key)
        added = self.that_ran(frozenset(each for hunk in hunks for each in removals(hunk, self.changes)))
        if failing := {
            each for each in added if self.traced.code in map(str.strip, base.lines[each.start : each.end])
        }:
            yield from (frozenset(failing), added)

    def _functions(self, file: str) -> Iterator[Candidate]:
        base, donor = self.changes.base(file), self.changes.donor(file)
        for key in self.changes.changed_in(file):
            ours, theirs = base.definitions.get(key), donor.definitions.get(key)
            definition = ours or theirs
            on_bad = bool(ours and self.bad.ran(file, ours.body_lines))
            on_good = bool(theirs and self.good.ran(file, theirs.body_lines))
            if not (definition and definition.kind == "function" and (on_bad or on_good)):
                continue
            self.by_short_name.setdefault(definition.short_name, []).append((file, key))
            if not ours and definition.owner:
                self.changes.added_methods[definition.short_name].append((file, key))
            # A new function runs by itself only if it overrides another, or is looked up or registered.
            is_found = not ours and (definition.owner or getattr(definition.node, "decorator_list", None))
            # A crash leaves no record of what ran.
            if (on_bad or is_found or (ours and not self.bad.script)) and self.changes.hunks(file, key):
                yield Candidate(file, key, self._score(file, key, ours, theirs))

    def _score(self, file: str, key: Key, ours: Definition | None, theirs: Definition | None) -> float:
        hunks = self.changes.hunks(file, key)
        times = self.bad.script.get(file, {})
        last = max((times.get(line, 0) for line in ours.body_lines), default=0) if ours else 0
        depths = [
            depth
            for depth, frame in enumerate(self.frames)
            if ours and frame.file == file and frame.line in ours.body_lines
        ]
        depths += [
            depth for depth, name in enumerate(self.traced.functions) if ours and name == ours.short_name
        ]
        is_its_own = all(
            not runs.ran(file, side.body_lines)
            or not any(line in runs.trivial.get(file, {}) for line in side.body_lines)
            for runs, side in ((self.bad, ours), (self.good, theirs))
            if side
        )
        evidence = [
            (OWN_LINES, any(self.has_run(hunk, beyond_trivial=True) for hunk in hunks)),
            (OWN_FUNCTION, is_its_own),
            (HOLDS_THE_TRACED_LINE, any(map(self._has_the_traced_line, hunks))),
            (IN_TRACEBACK, OUTWARD_DECAY ** depths[0] if depths else 0),
            (LATE, last / self._end if self.frames else bool(ours) / 2),
            (IN_LAYER, file.startswith(LAYER_FOLDERS.get(self.layer or "", "/"))),
            (-OWN_LINES, not self.that_ran(hunks)),
        ]
        return sum(weight * amount for weight, amount in evidence)

    def _has_the_traced_line(self, hunk: Hunk) -> bool:
        is_innermost = hunk.key[0].rpartition(".")[2] in self.traced.functions[:1]
        lines = self.changes.base(hunk.file).lines[hunk.start : hunk.end]
        return is_innermost and self.traced.code in map(str.strip, lines) and self.has_run(hunk)

    def _constants(self) -> Iterator[Candidate]:
        """Settings whose default has changed, and tables, where a line that ran names them."""
        named: dict[str, set[str]] = {}
        for file, lines in self.bad.script.items():
            text = self.changes.base(file).lines
            named[file] = {
                word for line in lines for word in re.findall(r"\w+", "".join(text[line - 1 : line]))
            }
        everywhere = set().union(*named.values())
        settings = {f"{file.rpartition('/')[0]}/config.py" for file in named}
        for file in {*named, *settings}:
            base, donor = self.changes.base(file), self.changes.donor(file)
            for key in self.changes.changed_in(file):
                ours = base.definitions.get(key)
                is_named = ours and ours.short_name in (everywhere if file in settings else named[file])
                if ours and ours.kind == "constant" and is_named and key in donor.definitions:
                    in_layer = file.startswith(LAYER_FOLDERS.get(self.layer or "", "/"))
                    score = OWN_FUNCTION + IN_LAYER * in_layer + SETTING * (file in settings)
                    yield from [Candidate(file, key, score)] if self.changes.hunks(file, key) else []
