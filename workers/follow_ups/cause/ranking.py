"""Ranks the definitions that differ between two releases by how likely each is to be the cause."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from workers.follow_ups.cause.changes import Changes, Hunk, Patch
from workers.follow_ups.cause.definitions import Definition, Key
from workers.follow_ups.cause.pieces import removals
from workers.schema.observation import Frame, TracedLine

Coverage = Mapping[str, Mapping[int, int]]  # when each line of each file last ran, counted in executed lines
# The weights of a candidate's score, which were tuned on known regressions.
OWN_LINES = 3.0  # the script runs changed lines that a trivial script doesn't
OWN_FUNCTION = 1.0  # a trivial script doesn't run the function at all
AVOIDED_BY_A_CURE = 3.0  # the function doesn't run under a setting that cures the script
HOLDS_THE_TRACED_LINE = 6.0  # the line that Dynamo fails at was changed
IN_TRACEBACK, OUTWARD_DECAY = 3.0, 0.85  # the weight decays with each frame outward
LATE = 2.0  # the function ran shortly before the error
IN_LAYER = 1.5  # the file belongs to the layer that the verdict blames
SETTING = 2.0  # the constant is in a config.py
LAYER_FOLDERS = {
    "dynamo": "torch/_dynamo/",
    "export": "torch/_export/",
    "aot_autograd": "torch/_functorch/",
    "inductor": "torch/_inductor/",
}


@dataclass(frozen=True)
class LinesRun:
    """The lines of one release that the script runs, and those that a trivial compiled script runs."""

    script: Coverage
    trivial: Coverage

    def ran(self, file: str, lines: range, *, beyond_trivial: bool = False) -> bool:
        """Return whether the script ran any of these lines, or any that the trivial script didn't run."""
        ignored = self.trivial.get(file, {}) if beyond_trivial else {}
        return any(line in self.script.get(file, {}) and line not in ignored for line in lines)


@dataclass(frozen=True)
class Candidate:
    file: str
    key: Key
    score: float


@dataclass(frozen=True)
class TracedStack:
    """The library code that Dynamo was tracing when the script failed."""

    place: TracedLine | None = None
    callers: Sequence[str] = ()  # by their short names, innermost first

    @property
    def functions(self) -> list[str]:
        return [self.place.function.rpartition(".")[2], *self.callers] if self.place else []


@dataclass
class Ranking:
    changes: Changes
    bad: LinesRun
    good: LinesRun
    frames: Sequence[Frame]
    layer: str | None
    traced: TracedStack = TracedStack()
    cured: Coverage | None = None  # the lines that the bad release runs under a setting that cures the script

    def __post_init__(self) -> None:
        self.by_short_name: dict[str, list[tuple[str, Key]]] = {}  # the changed functions that ran
        self._end = max((time for lines in self.bad.script.values() for time in lines.values()), default=1)

    def candidates(self) -> list[Candidate]:
        """Return the changed functions and constants that could each fix the script, the likeliest first."""
        found = [each for file in {*self.bad.script, *self.good.script} for each in self._functions(file)]
        return sorted([*found, *self._constants()], key=lambda each: (-each.score, each.file, each.key))

    def has_run(self, hunk: Hunk, *, beyond_trivial: bool = False) -> bool:
        """Return whether the script ran the hunk's lines on either release."""
        sides = (self.bad, hunk.start, hunk.end), (self.good, hunk.donor_start, hunk.donor_end)
        return any(
            runs.ran(hunk.file, range(start + 1, end + 1), beyond_trivial=beyond_trivial)
            for runs, start, end in sides
        )

    def is_on_the_good_path(self, hunk: Hunk) -> bool:
        """Return whether the good release ran the hunk's new lines, or the bad one its deleted lines."""
        new_lines = range(hunk.donor_start + 1, hunk.donor_end + 1)
        return self.good.ran(hunk.file, new_lines) if new_lines else self.has_run(hunk)

    def that_ran(self, patch: Patch) -> Patch:
        return frozenset(filter(self.has_run, patch))

    def removals_at(self, place: TracedLine | None, candidate: Candidate) -> Iterator[Patch]:
        """Yield patches that delete the new statement that Dynamo failed at, then all new ones that ran."""
        if not (place and place.function == candidate.key[0]):
            return
        hunks = self.changes.hunks(candidate.file, candidate.key)
        added = self.that_ran(frozenset(each for hunk in hunks for each in removals(hunk, self.changes)))
        if failing := frozenset(hunk for hunk in added if self._has_the_line(hunk, place)):
            yield from (failing, added)

    def _functions(self, file: str) -> Iterator[Candidate]:
        for key in self.changes.changed_in(file):
            in_bad, in_good = self.changes.definitions(file, key)
            definition = in_bad or in_good
            ran_on_bad = bool(in_bad and self.bad.ran(file, in_bad.body_lines))
            ran_on_good = bool(in_good and self.good.ran(file, in_good.body_lines))
            if not (definition and definition.kind == "function" and (ran_on_bad or ran_on_good)):
                continue
            self.by_short_name.setdefault(definition.short_name, []).append((file, key))
            if not in_bad and definition.owner:
                self.changes.added_methods[definition.short_name].append((file, key))
            # A new function runs by itself only if it overrides another, or is looked up or registered.
            runs_by_itself = not in_bad and (
                definition.owner or getattr(definition.node, "decorator_list", None)
            )
            may_have_run = in_bad and not self.bad.script  # a crash leaves no coverage
            if (ran_on_bad or runs_by_itself or may_have_run) and self.changes.hunks(file, key):
                yield Candidate(file, key, self._score(file, key, in_bad, in_good))

    def _score(self, file: str, key: Key, in_bad: Definition | None, in_good: Definition | None) -> float:
        hunks = self.changes.hunks(file, key)
        is_run_by_any_script = any(
            runs.ran(file, side.body_lines) and runs.trivial.get(file, {}).keys() & side.body_lines
            for runs, side in ((self.bad, in_bad), (self.good, in_good))
            if side
        )
        evidence = [
            (OWN_LINES, any(self.has_run(hunk, beyond_trivial=True) for hunk in hunks)),
            (OWN_FUNCTION, not is_run_by_any_script),
            (
                AVOIDED_BY_A_CURE,
                in_bad and self.cured and not self.cured.get(file, {}).keys() & in_bad.body_lines,
            ),
            (HOLDS_THE_TRACED_LINE, any(self._has_the_line(hunk, self.traced.place) for hunk in hunks)),
            (IN_LAYER, self._is_in_layer(file)),
            (-OWN_LINES, not self.that_ran(hunks)),
        ]
        score = sum(weight for weight, applies in evidence if applies)
        return score + self._nearness_to_failure(file, in_bad) if in_bad else score

    def _nearness_to_failure(self, file: str, function: Definition) -> float:
        """Score a function of the bad release by its depth in the traceback, and by how late it ran."""
        lines, times = function.body_lines, self.bad.script.get(file, {})
        depths = [depth for depth, each in enumerate(self.frames) if each.file == file and each.line in lines]
        depths += [depth for depth, name in enumerate(self.traced.functions) if name == function.short_name]
        in_traceback = OUTWARD_DECAY ** depths[0] if depths else 0
        last_run = max((times.get(line, 0) for line in lines), default=0)
        lateness = last_run / self._end if self.frames else 0.5  # with no traceback, time says nothing
        return IN_TRACEBACK * in_traceback + LATE * lateness

    def _is_in_layer(self, file: str) -> bool:
        return self.layer in LAYER_FOLDERS and file.startswith(LAYER_FOLDERS[self.layer])

    def _has_the_line(self, hunk: Hunk, place: TracedLine | None) -> bool:
        if not (place and place.function == hunk.key[0] and self.has_run(hunk)):
            return False
        return place.code.strip() in map(str.strip, self.changes.base(hunk.file).lines[hunk.start : hunk.end])

    def _constants(self) -> Iterator[Candidate]:
        """Yield the changed constants and config defaults that an executed line mentions."""
        words: dict[str, set[str]] = {}
        for file, lines in self.bad.script.items():
            executed = (text for line in lines for text in self.changes.base(file).lines[line - 1 : line])
            words[file] = set(re.findall(r"\w+", "".join(executed)))
        everywhere = set().union(*words.values())
        imported = {
            each.short_name
            for file in words
            for each in self.changes.base(file).definitions.values()
            if each.kind == "import" and each.short_name in words[file]
        }
        configs = {f"{file.rpartition('/')[0]}/config.py" for file in words}
        for file in {*words, *configs}:
            mentioned = everywhere if file in configs else words[file] | imported
            evidence = [(IN_LAYER, self._is_in_layer(file)), (SETTING, file in configs)]
            score = OWN_FUNCTION + sum(weight for weight, applies in evidence if applies)
            for key in self.changes.changed_in(file):
                in_bad, in_good = self.changes.definitions(file, key)
                is_used = in_bad and in_bad.kind == "constant" and in_bad.short_name in mentioned
                if is_used and in_good and self.changes.hunks(file, key):
                    yield Candidate(file, key, score)
