"""Splits the difference between two releases of a package into hunks that can be applied one by one.

The *base* is the release that gets patched, usually the bad one. The *donor* is the release that the new
lines come from. Widespread renames can be undone first, so that a hunk doesn't depend on them.
"""

import ast
import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import PurePosixPath

from pyflakes.checker import Checker
from pyflakes.messages import UndefinedName

from workers.follow_ups.cause.definitions import (
    Definition,
    Key,
    SourceFile,
    behaviour_of,
    line_span,
    parse_fragment,
)
from workers.search.executor import Swap

NAME = re.compile(r"(\.?)\b([A-Za-z_]\w*)")
COMMENTS_AND_STRINGS = re.compile(r'"""[\s\S]*?"""|#.*')
MOST_HELPERS = 30
TOKEN = re.compile(r"\w+|\W")
WORD = re.compile(r"[A-Za-z_]\w*")
FEWEST_USES = 3  # a replacement must occur this often to count as a rename
LONGEST_NAME = 60  # characters
MOST_LINES = 400  # longer functions are not searched for renames
ReadFile = Callable[[str], SourceFile]  # returns a file of one release, given its path in site-packages


@dataclass(frozen=True, order=True)
class Hunk:
    """The replacement of some lines of a file in the base release by lines of the donor release."""

    file: str
    start: int
    end: int
    donor_start: int
    donor_end: int
    key: Key  # the definition that it changes, adds or removes
    lines: tuple[str, ...]
    is_an_import: bool = False
    is_an_addition: bool = False  # it adds a whole definition
    is_a_piece: bool = False  # it is one statement of a larger change, so it makes code that no release has


Patch = frozenset[Hunk]


class Changes:
    """The difference between a base and a donor release, worked out file by file when it is needed."""

    def __init__(self, base: ReadFile, donor: ReadFile) -> None:
        self.base, self.donor = base, donor
        self.hunks = cache(self._hunks)
        self._needs = cache(self._needed_by)
        # The methods that only the donor has and that the script ran, by short name. Ranking fills this in.
        self.added_methods: dict[str, list[tuple[str, Key]]] = defaultdict(list)

    def with_renames_undone(self, undo_renames: Callable[[str], str]) -> "Changes":
        """Return a copy in which `undo_renames` has rewritten each donor file that stays valid."""

        @cache
        def donor(file: str) -> SourceFile:
            original = self.donor(file)
            changed = SourceFile(undo_renames(original.text))
            return changed if changed != original and changed.definitions else original

        return Changes(self.base, donor)

    def definitions(self, file: str, key: Key) -> tuple[Definition | None, Definition | None]:
        """Return a definition as the base has it and as the donor has it."""
        return self.base(file).definitions.get(key), self.donor(file).definitions.get(key)

    def changed_in(self, file: str) -> Iterator[Key]:
        """Yield the functions and constants whose text differs, except in classes that one release lacks."""
        base, donor = self.base(file), self.donor(file)
        if base.text == donor.text:
            return
        for key, definition in (base.definitions | donor.definitions).items():
            if definition.kind not in ("function", "constant"):
                continue
            if definition.owner and any(
                (definition.owner, 0) not in side.definitions for side in (base, donor)
            ):
                continue
            in_base, in_donor = self.definitions(file, key)
            if not (in_base and in_donor) or base.lines_of(in_base) != donor.lines_of(in_donor):
                yield key

    def with_dependencies(self, patch: Patch) -> Patch:
        """Return the patch plus the helpers, constants and imports that it needs and that the base lacks."""
        whole, pending = set(patch), list(patch)
        while pending and len(whole) < len(patch) + MOST_HELPERS:
            new = self._needs(pending.pop()) - whole
            whole |= new
            pending += new
        return frozenset(whole)

    def inverted(self, patch: Patch, other_way: "Changes") -> Patch:
        """Return the hunks of `other_way` that undo this patch, leaving the helpers that it added."""
        changed = [hunk for hunk in patch if not (hunk.is_an_import or hunk.is_an_addition)] or patch
        return frozenset(
            back
            for hunk in changed
            for back in other_way.hunks(hunk.file, hunk.key)
            if len(self.hunks(hunk.file, hunk.key)) == 1
            or (back.donor_start <= hunk.end and hunk.start <= back.donor_end)
        )

    def sources(self, patch: Patch) -> dict[str, str]:
        """Return the patched text of each file that the patch changes."""
        files = sorted({hunk.file for hunk in patch})
        return {file: "".join(_applied(self.base(file).lines, _hunks_in(file, patch))) for file in files}

    def diff(self, patch: Patch) -> str:
        """Return the patch as a unified diff, for `patch -p1` in site-packages."""
        return "".join(
            line
            for file, text in self.sources(patch).items()
            for line in difflib.unified_diff(
                self.base(file).lines, SourceFile(text).lines, f"a/{file}", f"b/{file}"
            )
        )

    def swaps(self, patch: Patch) -> list[Swap]:
        """Return the patch as definitions to replace in a process that has already imported the base."""
        swaps = []
        ordered = sorted(patch, key=lambda hunk: (hunk.file, hunk.donor_start))
        for file, key in dict.fromkeys((hunk.file, hunk.key) for hunk in ordered):
            hunks, base = [hunk for hunk in _hunks_in(file, patch) if hunk.key == key], self.base(file)
            old = None if hunks[0].is_an_import else base.definitions.get(key)
            lines = _applied(base.lines_of(old), hunks, old.start) if old else hunks[0].lines
            owner, _, name = key[0].rpartition(".")
            span = (old.start + 1, old.end) if old else None
            swaps.append(Swap(_module_name(file), owner, name, "".join(lines), span))
        return swaps

    def _hunks(self, file: str, key: Key) -> Patch:
        """Return the hunks of one definition. Each changes its behaviour and leaves it valid Python."""
        base, donor = self.base(file), self.donor(file)
        in_base, in_donor = self.definitions(file, key)
        if in_base and in_donor and in_base.node.col_offset == in_donor.node.col_offset:
            return frozenset(_differences(file, key, base, in_base, donor, in_donor))
        if in_base and not in_donor:
            return frozenset([Hunk(file, in_base.start, in_base.end, 0, 0, key, ())])
        return self._addition(file, key, in_donor) if in_donor and not in_base else frozenset()

    def _addition(self, file: str, key: Key, new: Definition) -> Patch:
        """Return a hunk that inserts a new definition after the nearest earlier one that the base has too."""
        base, donor = self.base(file), self.donor(file)
        column = donor.definitions[new.owner, 0].node.col_offset + 4 if new.owner else 0
        neighbours = [
            (in_donor.start < new.start, in_base)
            for other, in_donor in donor.definitions.items()
            if (in_base := base.definitions.get(other))
            and (in_base.owner, in_base.node.col_offset) == (new.owner, column)
        ]
        earlier = [in_base.end for is_earlier, in_base in neighbours if is_earlier]
        place = earlier[-1] if earlier else next((in_base.start for _, in_base in neighbours), None)
        if place is None:
            return frozenset()
        span = place, place, new.start, new.end
        if new.kind == "import":
            return frozenset([Hunk(file, *span, key, (_import_of(new),), is_an_import=True)])
        if new.node.col_offset != column:
            return frozenset()
        gap = () if new.kind == "constant" else ("\n",)
        return frozenset([Hunk(file, *span, key, (*gap, *donor.lines_of(new)), is_an_addition=True)])

    def _needed_by(self, hunk: Hunk) -> Patch:
        donor = self.donor(hunk.file)
        if hunk.is_an_import:
            return self._imported(hunk.file, donor.definitions[hunk.key])
        needed: set[Hunk] = set()
        code = COMMENTS_AND_STRINGS.sub("", "".join(hunk.lines))
        owner = hunk.key[0].rpartition(".")[0]
        for dot, name in set(NAME.findall(code)):
            places = [(hunk.file, (f"{owner}.{name}", 0)), *self.added_methods[name]] if dot else []
            for file, key in places or [(hunk.file, (name, 0))]:
                needed |= self._if_missing(file, key)
        for module, name in re.findall(r"\b(\w+)\.(\w+)", code):
            if (definition := donor.definitions.get((module, 0))) and definition.kind == "import":
                needed |= self._imported(hunk.file, definition, name)
        for dots, module, names in re.findall(r"from (\.*)([\w.]*) import (\([^)]*\)|.*)", code):
            for name in re.findall(r"\w+", names):
                needed |= self._if_missing_from(_module_path(hunk.file, len(dots), module), name)
        return frozenset(needed)

    def _if_missing(self, file: str, key: Key) -> Patch:
        is_missing = key in self.donor(file).definitions and key not in self.base(file).definitions
        return self.hunks(file, key) if is_missing else frozenset()

    def _imported(self, file: str, statement: Definition, attribute: str | None = None) -> Patch:
        """Return the hunks that add the imported name, or that name's `attribute`, if the base lacks it."""
        if not isinstance(statement.node, ast.ImportFrom):
            return frozenset()
        module = _module_path(file, statement.node.level, statement.node.module or "")
        name = _alias_of(statement).name
        if attribute:
            return self._if_missing_from(f"{module}/{name}", attribute)
        return self._if_missing_from(module, name)

    def _if_missing_from(self, module: str, name: str) -> Patch:
        return self._if_missing(f"{module}.py", (name, 0)) | self._if_missing(
            f"{module}/__init__.py", (name, 0)
        )


def _module_name(file: str) -> str:
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _module_path(file: str, level: int, module: str) -> str:
    """Return the path, without `.py`, of the module that an absolute or relative import in `file` names."""
    package = PurePosixPath(file).parts[:-level] if level else ()
    return "/".join([*package, *filter(None, module.split("."))])


def _alias_of(statement: Definition) -> ast.alias:
    assert isinstance(statement.node, ast.Import | ast.ImportFrom)
    aliases = statement.node.names
    return next(
        each for each in aliases if (each.asname or each.name.partition(".")[0]) == statement.short_name
    )


def _import_of(statement: Definition) -> str:
    node, names = statement.node, [_alias_of(statement)]
    if isinstance(node, ast.ImportFrom):
        return ast.unparse(ast.ImportFrom(node.module, names, node.level)) + "\n"
    return ast.unparse(ast.Import(names)) + "\n"


def _hunks_in(file: str, patch: Patch) -> list[Hunk]:
    return [hunk for hunk in patch if hunk.file == file]


def _applied(lines: list[str], hunks: Iterable[Hunk], offset: int = 0) -> list[str]:
    lines = list(lines)
    for hunk in sorted(hunks, reverse=True):
        lines[hunk.start - offset : hunk.end - offset] = hunk.lines
    return lines


def _differences(
    file: str, key: Key, base: SourceFile, in_base: Definition, donor: SourceFile, in_donor: Definition
) -> Iterator[Hunk]:
    """Yield the hunks between two versions of a definition. One that isn't valid alone joins the next."""
    old, new = base.lines_of(in_base), donor.lines_of(in_donor)
    behaviour = behaviour_of(old)
    if behaviour == behaviour_of(new):
        return
    opcodes = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    hunks: list[Hunk] = []
    begun: tuple[int, int] | None = None
    for tag, start, end, new_start, new_end in opcodes:
        if tag == "equal":
            continue
        begun = begun or (start, new_start)
        span = (
            in_base.start + begun[0],
            in_base.start + end,
            in_donor.start + begun[1],
            in_donor.start + new_end,
        )
        hunk = Hunk(file, *span, key, tuple(new[begun[1] : new_end]))
        if changed := behaviour_of(_applied(old, [hunk], in_base.start)):
            if changed != behaviour:
                hunks.append(hunk)
            begun = None
    # Hunks that are each valid may not add up to the donor's code. Then replace the whole definition.
    if behaviour_of(_applied(old, hunks, in_base.start)) != behaviour_of(new):
        hunks = [Hunk(file, in_base.start, in_base.end, in_donor.start, in_donor.end, key, tuple(new))]
    yield from hunks


def split_by_statement(hunk: Hunk, changes: Changes) -> Patch:
    """Split a hunk into one hunk for each changed statement. Return it whole if it can't be split."""
    if hunk.is_a_piece:
        return frozenset([hunk])
    base, donor = changes.base(hunk.file), changes.donor(hunk.file)
    old = _statements_filling(base, hunk, hunk.start, hunk.end)
    new = _statements_filling(donor, hunk, hunk.donor_start, hunk.donor_end)
    if old is None or new is None or len({node.col_offset for node in [*old, *new]}) != 1:
        return frozenset([hunk])
    pieces = []
    for in_base, in_donor, place in _paired(old, new, hunk.end):
        start, end = line_span(in_base) if in_base else (place, place)
        donor_start, donor_end = line_span(in_donor) if in_donor else (hunk.donor_start, hunk.donor_start)
        lines = tuple(donor.lines[donor_start:donor_end])
        if not (in_base and in_donor and ast.dump(in_base) == ast.dump(in_donor)):
            pieces.append(
                Hunk(hunk.file, start, end, donor_start, donor_end, hunk.key, lines, is_a_piece=True)
            )
    return frozenset(pieces if len(pieces) > 1 else [hunk])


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


def _paired(
    old: list[ast.stmt], new: list[ast.stmt], end: int
) -> Iterator[tuple[ast.stmt | None, ast.stmt | None, int]]:
    """Yield (old statement, new statement, line to insert at), with None for a missing counterpart."""
    matcher = difflib.SequenceMatcher(
        None, [*map(_pairing_key, old)], [*map(_pairing_key, new)], autojunk=False
    )
    for tag, start, stop, new_start, new_stop in matcher.get_opcodes():
        in_base, in_donor = old[start:stop], new[new_start:new_stop]
        place = line_span(old[stop])[0] if stop < len(old) else end
        if tag == "equal" or len(in_base) == len(in_donor):
            yield from ((one, other, place) for one, other in zip(in_base, in_donor, strict=True))
        else:
            yield from ((node, None, place) for node in in_base)
            yield from ((None, node, place) for node in in_donor)


def _pairing_key(node: ast.stmt) -> str:
    """Return what identifies a statement in both releases: its target, its condition or what it calls."""
    match node:
        case ast.Assign(targets=[part, *_]) | ast.If(test=part) | ast.Expr(value=ast.Call(func=part)):
            return ast.dump(part)
    return type(node).__name__


def _statements_filling(source: SourceFile, hunk: Hunk, start: int, end: int) -> list[ast.stmt] | None:
    """Return the statements that make up these lines, or None unless they are whole and in one block."""
    function = source.definitions.get(hunk.key)
    if not function or function.kind != "function" or hunk.is_an_addition:
        return None
    code = {line for line in range(start, end) if source.lines[line].strip()[:1] not in ("", "#")}
    if not code:
        return []
    for block in _blocks(function.node):
        inside = [node for node in block if start <= line_span(node)[0] and line_span(node)[1] <= end]
        covered = {line for node in inside for line in range(*line_span(node))}
        if code <= covered and all(_has_own_lines(node, source) for node in inside):
            return inside
    return None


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


def find_renames(changes: Changes, files: Collection[str]) -> Callable[[str], str] | None:
    """Return a function that rewrites the donor's names to the base's, or None if nothing was renamed."""
    known = {word for file in files for word in WORD.findall(changes.base(file).text)}
    counts = Counter(pair for file in files for pair in _replacements(changes, file))
    table: dict[str, str] = {}
    for (new, old), count in counts.most_common():
        if count >= FEWEST_USES and set(WORD.findall(new)) - known:
            table.setdefault(new, old)
    if not table:
        return None
    longest_first = sorted(table, key=len, reverse=True)
    alternatives = (re.escape(new) + (r"(?!\w)" if new[-1].isalnum() else "") for new in longest_first)
    pattern = re.compile(rf"(?<!\w)(?:{'|'.join(alternatives)})")
    return lambda text: pattern.sub(lambda match: table[match[0]], text)


def _replacements(changes: Changes, file: str) -> Iterator[tuple[str, str]]:
    """Yield the donor's and the base's differing words, wherever one line replaced one line."""
    base, donor = changes.base(file), changes.donor(file)
    for key in changes.changed_in(file):
        in_base, in_donor = changes.definitions(file, key)
        if not (in_base and in_donor and in_base.end - in_base.start <= MOST_LINES):
            continue
        old, new = base.lines_of(in_base), donor.lines_of(in_donor)
        for tag, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
            if tag == "replace" and end - start == new_end - new_start:
                pairs = map(_differing_parts, new[new_start:new_end], old[start:end])
                yield from (pair for pair in pairs if all(map(_could_be_a_name, pair)))


def _differing_parts(one: str, other: str) -> tuple[str, str]:
    tokens = [TOKEN.findall(line) for line in (one, other)]
    for _ in ("from the start", "from the end"):
        same = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(*tokens, strict=False))))
        tokens = [line[same:][::-1] for line in tokens]
    return "".join(tokens[0]), "".join(tokens[1])


def _could_be_a_name(text: str) -> bool:
    if not WORD.match(text) or len(text) > LONGEST_NAME or re.search(r"""["'#:]""", text):
        return False
    return text.count("(") == text.count(")") and text.count("[") == text.count("]")
