"""The differences between two releases of a package, as hunks that can be laid over one of them.

Puts one release's code into the other's words, so that no change depends on a sweeping rename.
"""

import ast
import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import PurePosixPath

from workers.follow_ups.cause.definitions import Definition, Key, SourceFile, behaviour_of
from workers.search.executor import Swap

NAME = re.compile(r"(\.?)\b([A-Za-z_]\w*)")
COMMENTS_AND_STRINGS = re.compile(r'"""[\s\S]*?"""|#.*')
MOST_HELPERS = 30
Read = Callable[[str], SourceFile]  # a file of one release, by its path from site-packages


@dataclass(frozen=True, order=True)
class Hunk:
    """Lines of the base release's file, and the donor release's that take their place."""

    file: str
    start: int
    end: int
    donor_start: int
    donor_end: int
    key: Key  # of the definition that it is in, or is
    lines: tuple[str, ...]
    is_an_import: bool = False
    is_an_addition: bool = False  # of a whole definition
    is_a_piece: bool = False  # one statement of a larger change, so the result is code that no release has


Patch = frozenset[Hunk]


class Changes:
    def __init__(self, base: Read, donor: Read) -> None:
        self.base, self.donor = base, donor
        self.hunks = cache(self._hunks)
        self._needs = cache(self._needed_by)
        self.added_methods: dict[str, list[tuple[str, Key]]] = defaultdict(list)  # that ran, by short name

    def translated(self, translate: Callable[[str], str]) -> "Changes":
        """With the donor's files put through it, where that leaves them valid."""

        @cache
        def donor(file: str) -> SourceFile:
            original = self.donor(file)
            changed = SourceFile(translate(original.text))
            return changed if changed != original and changed.definitions else original

        return Changes(self.base, donor)

    def changed_in(self, file: str) -> Iterator[Key]:
        """Functions and constants, by their text. A class that only one release has counts as a whole."""
        base, donor = self.base(file), self.donor(file)
        if base.text == donor.text:
            return
        for key, definition in (base.definitions | donor.definitions).items():
            ours, theirs = base.definitions.get(key), donor.definitions.get(key)
            has_owner = not definition.owner or all(
                (definition.owner, 0) in s.definitions for s in (base, donor)
            )
            is_the_same = ours and theirs and base.lines_of(ours) == donor.lines_of(theirs)
            if definition.kind in ("function", "constant") and has_owner and not is_the_same:
                yield key

    def completed(self, patch: Patch) -> Patch:
        """With the helpers, constants and imports that its lines need, and that the base lacks."""
        whole, pending = set(patch), list(patch)
        while pending and len(whole) < len(patch) + MOST_HELPERS:
            new = self._needs(pending.pop()) - whole
            whole |= new
            pending += new
        return frozenset(whole)

    def reversed(self, patch: Patch, other_way: "Changes") -> Patch:
        """The same changes, from the base to the donor. Its helpers may stay."""
        changed = [hunk for hunk in patch if not (hunk.is_an_import or hunk.is_an_addition)] or patch
        return frozenset(
            back
            for hunk in changed
            for back in other_way.hunks(hunk.file, hunk.key)
            if len(self.hunks(hunk.file, hunk.key)) == 1
            or (back.donor_start <= hunk.end and hunk.start <= back.donor_end)
        )

    def sources(self, patch: Patch) -> dict[str, str]:
        """Each file's new text."""
        files = sorted({hunk.file for hunk in patch})
        return {file: "".join(_applied(self.base(file).lines, _in(file, patch))) for file in files}

    def diff(self, patch: Patch) -> str:
        """For `patch -p1` in site-packages."""
        return "".join(
            line
            for file, text in self.sources(patch).items()
            for line in difflib.unified_diff(
                self.base(file).lines, SourceFile(text).lines, f"a/{file}", f"b/{file}"
            )
        )

    def swaps(self, patch: Patch) -> list[Swap]:
        """The same changes, for a process that has imported the base."""
        swaps = []
        ordered = sorted(patch, key=lambda hunk: (hunk.file, hunk.donor_start))
        for file, key in dict.fromkeys((hunk.file, hunk.key) for hunk in ordered):
            hunks, base = [hunk for hunk in _in(file, patch) if hunk.key == key], self.base(file)
            old = None if hunks[0].is_an_import else base.definitions.get(key)
            lines = _applied(base.lines_of(old), hunks, old.start) if old else hunks[0].lines
            owner, _, name = key[0].rpartition(".")
            span = (old.start + 1, old.end) if old else None
            swaps.append(Swap(module_of(file), owner, name, "".join(lines), span))
        return swaps

    def _hunks(self, file: str, key: Key) -> Patch:
        """Each leaves the definition whole, and changes what it does."""
        base, donor = self.base(file), self.donor(file)
        ours, theirs = base.definitions.get(key), donor.definitions.get(key)
        if ours and theirs and ours.node.col_offset == theirs.node.col_offset:
            return frozenset(_differences(file, key, base, ours, donor, theirs))
        if ours and not theirs:
            return frozenset([Hunk(file, ours.start, ours.end, 0, 0, key, ())])
        return frozenset(self._addition(file, key, theirs) if theirs and not ours else ())

    def _addition(self, file: str, key: Key, new: Definition) -> Iterator[Hunk]:
        """It goes after its nearest earlier neighbour that the base has too."""
        base, donor = self.base(file), self.donor(file)
        column = donor.definitions[new.owner, 0].node.col_offset + 4 if new.owner else 0
        neighbours = [
            (theirs.start < new.start, ours)
            for other, theirs in donor.definitions.items()
            if (ours := base.definitions.get(other))
            and (ours.owner, ours.node.col_offset) == (new.owner, column)
        ]
        earlier = [ours.end for is_earlier, ours in neighbours if is_earlier]
        place = earlier[-1] if earlier else next((ours.start for _, ours in neighbours), None)
        if new.kind == "import" and place is not None:
            yield Hunk(file, place, place, new.start, new.end, key, (_import_of(new),), is_an_import=True)
        elif place is not None and new.node.col_offset == column:
            gap = () if new.kind == "constant" else ("\n",)
            yield Hunk(
                file, place, place, new.start, new.end, key, (*gap, *donor.lines_of(new)), is_an_addition=True
            )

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
                needed |= self._lacking(file, key)
        for module, name in re.findall(r"\b(\w+)\.(\w+)", code):
            if (definition := donor.definitions.get((module, 0))) and definition.kind == "import":
                needed |= self._imported(hunk.file, definition, name)
        for dots, module, names in re.findall(r"from (\.*)([\w.]*) import (\([^)]*\)|.*)", code):
            for name in re.findall(r"\w+", names):
                needed |= self._lacking_in(_absolute(hunk.file, len(dots), module), name)
        return frozenset(needed)

    def _lacking(self, file: str, key: Key) -> Patch:
        is_lacking = key in self.donor(file).definitions and key not in self.base(file).definitions
        return self.hunks(file, key) if is_lacking else frozenset()

    def _imported(self, file: str, statement: Definition, attribute: str | None = None) -> Patch:
        """What the import names; or with `attribute`, that of the module which it names."""
        if not isinstance(statement.node, ast.ImportFrom):
            return frozenset()
        module = _absolute(file, statement.node.level, statement.node.module or "")
        name = _alias_of(statement).name
        return (
            self._lacking_in(f"{module}/{name}", attribute) if attribute else self._lacking_in(module, name)
        )

    def _lacking_in(self, module: str, name: str) -> Patch:
        return self._lacking(f"{module}.py", (name, 0)) | self._lacking(f"{module}/__init__.py", (name, 0))


def module_of(file: str) -> str:
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _absolute(file: str, level: int, module: str) -> str:
    """The path of an imported module, without its ending."""
    package = PurePosixPath(file).parts[:-level] if level else ()
    return "/".join([*package, *filter(None, module.split("."))])


def _alias_of(statement: Definition) -> ast.alias:
    assert isinstance(statement.node, ast.Import | ast.ImportFrom)
    return next(
        a for a in statement.node.names if (a.asname or a.name.partition(".")[0]) == statement.short_name
    )


def _import_of(statement: Definition) -> str:
    node, names = statement.node, [_alias_of(statement)]
    single = (
        ast.ImportFrom(node.module, names, node.level)
        if isinstance(node, ast.ImportFrom)
        else ast.Import(names)
    )
    return f"{ast.unparse(single)}\n"


def _in(file: str, patch: Patch) -> list[Hunk]:
    return [hunk for hunk in patch if hunk.file == file]


def _applied(lines: list[str], hunks: Iterable[Hunk], offset: int = 0) -> list[str]:
    lines = list(lines)
    for hunk in sorted(hunks, reverse=True):
        lines[hunk.start - offset : hunk.end - offset] = hunk.lines
    return lines


def _differences(
    file: str, key: Key, base: SourceFile, ours: Definition, donor: SourceFile, theirs: Definition
) -> Iterator[Hunk]:
    """A difference that leaves the definition in pieces is joined with the next."""
    old, new = base.lines_of(ours), donor.lines_of(theirs)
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
        span = ours.start + begun[0], ours.start + end, theirs.start + begun[1], theirs.start + new_end
        hunk = Hunk(file, *span, key, tuple(new[begun[1] : new_end]))
        if changed := behaviour_of(_applied(old, [hunk], ours.start)):
            hunks += [hunk] if changed != behaviour else []
            begun = None
    # Parts that are each whole may not add up. Then the definition is taken in one piece.
    if behaviour_of(_applied(old, hunks, ours.start)) != behaviour_of(new):
        hunks = [Hunk(file, ours.start, ours.end, theirs.start, theirs.end, key, tuple(new))]
    yield from hunks


TOKEN = re.compile(r"\w+|\W")
WORD = re.compile(r"[A-Za-z_]\w*")
FEWEST_USES = 3
LONGEST = 60  # characters
MOST_LINES = 400  # of a function that is looked through


def translation(changes: Changes, files: Iterable[str]) -> Callable[[str], str] | None:
    """From the donor's words to the base's, line for line. None if nothing was renamed."""
    files = list(files)
    known = {word for file in files for word in WORD.findall(changes.base(file).text)}
    counts = Counter(pair for file in files for pair in _replacements(changes, file))
    table: dict[str, str] = {}
    for (new, old), count in counts.most_common():
        if count >= FEWEST_USES and set(WORD.findall(new)) - known:
            table.setdefault(new, old)
    if not table:
        return None
    ends = (
        re.escape(new) + (r"(?!\w)" if new[-1].isalnum() else "")
        for new in sorted(table, key=len, reverse=True)
    )
    pattern = re.compile(rf"(?<!\w)(?:{'|'.join(ends)})")
    return lambda text: pattern.sub(lambda match: table[match[0]], text)


def _replacements(changes: Changes, file: str) -> Iterator[tuple[str, str]]:
    """The part that differs, wherever one line became one line."""
    base, donor = changes.base(file), changes.donor(file)
    for key in changes.changed_in(file):
        ours, theirs = base.definitions.get(key), donor.definitions.get(key)
        if not (ours and theirs and ours.end - ours.start <= MOST_LINES):
            continue
        old, new = base.lines_of(ours), donor.lines_of(theirs)
        for tag, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
            if tag == "replace" and end - start == new_end - new_start:
                pairs = map(_differing, new[new_start:new_end], old[start:end])
                yield from (pair for pair in pairs if all(map(_is_a_phrase, pair)))


def _differing(one: str, other: str) -> tuple[str, str]:
    tokens = [TOKEN.findall(line) for line in (one, other)]
    for _ in ("from the start", "from the end"):
        same = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(*tokens, strict=False))))
        tokens = [line[same:][::-1] for line in tokens]
    return "".join(tokens[0]), "".join(tokens[1])


def _is_a_phrase(text: str) -> bool:
    is_balanced = all(text.count(pair[0]) == text.count(pair[1]) for pair in ("()", "[]"))
    return (
        bool(WORD.match(text)) and len(text) <= LONGEST and is_balanced and not re.search(r"""["'#:]""", text)
    )
