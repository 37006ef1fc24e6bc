"""The Python changes between two commits of torch, merged into the files of a wheel."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache

from workers.environments.mirror import Mirror
from workers.environments.releases import Release
from workers.follow_ups.cause.definitions import SourceFile, with_definitions_of
from workers.follow_ups.git_history import changes_beneath
from workers.follow_ups.overlays import Sources, WheelOverlay
from workers.schema.follow_up import DefinitionName, EmptyStepError
from workers.schema.triage import Cell
from workers.search.resume import ResumedInvestigation

PYTHON_FILE = re.compile(r"(torch|functorch)(/\w+)+\.py", re.ASCII)
# What a wheel is made from. Of its Python, torchgen and tools/autograd generate C++.
GOES_INTO_THE_WHEEL = re.compile(
    r"(aten|c10|caffe2|cmake|functorch|third_party|tools/autograd|torch|torchgen)/|CMakeLists\.txt|setup\.py"
)
IS_NEVER_RUN = re.compile(r".*\.(md|rst|pyi|pyi\.in)")
MOST_FILES = 200
# A nightly that is further than this from a commit is no nearer than a release.
NEAR = timedelta(days=45)


@dataclass(frozen=True)
class Hotpatch:
    mirror: Mirror
    base: str
    head: str
    files: list[str]
    definitions: Sequence[DefinitionName] = ()  # if given, all else in those files is left as it is
    beneath: Sequence["Hotpatch"] = ()  # what it is stacked on, which both of its sides get

    @classmethod
    def of_pull_request(cls, mirror: Mirror, base: str, head: str) -> "Hotpatch":
        """Raises EmptyStepError if Python alone doesn't make the change, and those beneath it."""
        files = _python_files(mirror, base, head, "it")
        if not files:
            raise EmptyStepError("it changes none of torch's Python files")
        beneath = [
            cls(mirror, before, after, _python_files(mirror, before, after, "the stack beneath it"))
            for before, after in changes_beneath(mirror, base, head)
        ]
        return cls(mirror, base, head, files, beneath=beneath)

    def laid_over(
        self, cell: Cell, repro: ResumedInvestigation, *, forced: bool = False
    ) -> WheelOverlay | None:
        """The wheel with and without the change, whether or not it has it already. None at a conflict.

        `forced` takes the commits' own lines at a conflict. The two sides still differ by the change alone.
        """
        files = sorted({file for patch in (*self.beneath, self) for file in patch.files})
        wheel = dict(zip(files, wheel_files(cell, repro, files), strict=True))
        sides = wheel, wheel
        for patch in (*self.beneath, self):
            applied = patch._applied_to(sides[1], forced=forced)
            if applied is None:
                return None
            sides = applied
        sources = {
            commit: {file: text for file, text in side.items() if text != wheel[file]}
            for commit, side in zip((self.base, self.head), sides, strict=True)
        }
        return WheelOverlay(repro, "torch", cell, sources)

    def _applied_to(self, texts: Sources, *, forced: bool) -> tuple[dict[str, str], dict[str, str]] | None:
        """Return the files without this change and with it, or None at a conflict."""
        without, with_it = dict(texts), dict(texts)
        for file in self.files:
            base, head = (self.mirror.file_at(commit, file) for commit in (self.base, self.head))
            if names := {each.name for each in self.definitions if each.file == file}:
                head = with_definitions_of(SourceFile(base), SourceFile(head), names)
            if not head:  # a deleted module may stay, as nothing imports it any more
                continue
            merged = self._merged(texts[file], base, head, forced=False)
            if merged is None and forced:
                merged = self._merged(texts[file], base, head, forced=True)
            if merged is None:
                return None
            without[file], with_it[file] = merged
        return without, with_it

    def _merged(self, ours: str, base: str, head: str, *, forced: bool) -> tuple[str, str] | None:
        with_it = self.mirror.merged(ours, base, head, forced=forced)
        without = None if with_it is None else self.mirror.merged(with_it, head, base, forced=forced)
        return None if with_it is None or without is None else (without, with_it)


def wheel_files(cell: Cell, repro: ResumedInvestigation, files: Iterable[str]) -> list[str]:
    """A file that the wheel lacks is empty."""
    executor, version = repro.trials.pool.executor, cell.packages["torch"]
    if not executor.source_of("torch", version, "torch/__init__.py"):
        executor.observe(repro.trials.experiment(cell, None, 0), lambda activity: None)  # which installs it
        if not executor.source_of("torch", version, "torch/__init__.py"):
            raise EmptyStepError(f"torch {version} could not be installed")
    return [executor.source_of("torch", version, file) or "" for file in files]


def wheels_near(commit: str, mirror: Mirror, repro: ResumedInvestigation) -> Iterator[Cell]:
    """The nightly nearest in time, the release nearest in history, then the report's own."""
    plan, python = repro.plan.varying("torch", repro.baseline), repro.baseline.python
    date = mirror.date_of(commit)

    def age(nightly: Release) -> timedelta:
        return abs(nightly.date - date) if nightly.date else timedelta.max

    nightlies = [each for each in repro.trials.pool.executor.nightlies() if python in each.pythons]
    versions = [nightly.version for nightly in sorted(nightlies, key=age)[:1] if age(nightly) <= NEAR]
    releases = tuple(each.version for each in plan.releases if python in each.pythons)
    versions += _by_distance(mirror, commit, releases)[:1]
    for version in dict.fromkeys([*versions, repro.baseline.packages["torch"]]):
        yield repro.baseline.with_release("torch", version)


@lru_cache(maxsize=16)  # a check asks for each script
def _by_distance(mirror: Mirror, commit: str, releases: tuple[str, ...]) -> list[str]:
    tags = mirror.tagged(releases)
    return sorted(tags, key=lambda version: mirror.distance(tags[version], commit))


def _python_files(mirror: Mirror, base: str, head: str, subject: str) -> list[str]:
    """Return the changed files that a wheel has. Raises EmptyStepError if the change needs a build."""
    changed = mirror.changed_files(base, head)
    if built := [file for file in changed if _needs_a_build(file)]:
        folder = GOES_INTO_THE_WHEEL.match(built[0])  # the rest of the name is a stranger's text
        where = folder[0].rstrip("/") if folder else ""
        raise EmptyStepError(
            f"{subject} changes compiled code, or other files than Python, in {where}: that needs a build"
        )
    files = list(filter(PYTHON_FILE.fullmatch, changed))
    if len(files) > MOST_FILES:
        raise EmptyStepError(f"{subject} changes over {MOST_FILES} of torch's Python files")
    return files


def _needs_a_build(file: str) -> bool:
    return bool(GOES_INTO_THE_WHEEL.match(file)) and not (
        PYTHON_FILE.fullmatch(file) or IS_NEVER_RUN.fullmatch(file)
    )
