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

from workers.follow_ups.cause.definitions import Definition, Key, SourceFile, behaviour_of
from workers.search.executor import Swap

NAME = re.compile(r"(\.?)\b([A-Za-z_]\w*)")
COMMENTS_AND_STRINGS = re.compile(r'"""[\s\S]*?"""|#.*')
MOST_HELPERS = 30
RUNS_ONCE = re.compile(r"\b(lru_)?cache$")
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

    def acts_at_import(self, hunk: Hunk) -> bool:
        """Return whether a warm process is past the hunk's effect: what is registered, or computed once."""
        old, new = self.definitions(hunk.file, hunk.key)
        definition = old or new
        decorators = getattr(definition.node, "decorator_list", []) if definition else []
        if old and old.start <= hunk.start < old.node.lineno - 1:
            return True
        if old:
            return any(RUNS_ONCE.search(ast.unparse(each).partition("(")[0]) for each in decorators)
        return bool(decorators and new and not new.owner and new.kind == "function")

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
