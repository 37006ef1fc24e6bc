"""Runs a script on a package's commits without a build, by laying their Python over an installed release."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import lru_cache
from typing import Any

from workers.environments.mirror import Mirror
from workers.environments.releases import Release
from workers.follow_ups.cause.definitions import SourceFile, with_definitions_of
from workers.follow_ups.git_history import changes_beneath
from workers.schema.channels import commit_version, release_under
from workers.schema.follow_up import PATCHED, DefinitionName, EmptyStepError
from workers.schema.observation import Observation
from workers.schema.triage import Cell, Outcome, Override
from workers.search.confirm import are_confirmed
from workers.search.executor import TrialResult
from workers.search.resume import (
    ResumedInvestigation,
)
from workers.search.trials import VariantTrials

PYTHON_FILE = re.compile(r"(torch|functorch)(/\w+)+\.py", re.ASCII)
# The paths that a wheel is built from. torchgen and tools/autograd are Python, but they generate C++.
WHEEL_INPUT = re.compile(
    r"(aten|c10|caffe2|cmake|functorch|third_party|tools/autograd|torch|torchgen)/|CMakeLists\.txt|setup\.py"
)
DOCS_OR_STUB = re.compile(r".*\.(md|rst|pyi|pyi\.in)")
MOST_FILES = 200
# If the nearest nightly is further than this from a commit, a release serves as well.
MAX_NIGHTLY_DISTANCE = timedelta(days=45)
Sources = Mapping[str, str]  # the text of each file, by its path in site-packages


@dataclass(frozen=True)
class Overlay:
    """Runs the script on commits of a pure-Python library, whose source replaces the installed release."""

    repro: ResumedInvestigation
    package: str
    under: Cell  # the installed environment that the commits are laid over

    def cell(self, commit: str) -> Cell:
        release = release_under(self.under.packages[self.package])
        return self.under.with_release(self.package, commit_version(release, commit))

    def trials(self, commit: str) -> VariantTrials:
        return self.repro.trials

    def observe(self, commit: str) -> Observation:
        return self.trials(commit).observe(self.cell(commit))

    def outcome(self, commit: str) -> Outcome:
        return self.trials(commit).outcome(self.cell(commit))

    def start(self, *commits: str) -> None:
        for commit in commits:
            self.trials(commit).start(self.cell(commit))

    def are_confirmed(self, *commits: str) -> bool:
        return all(are_confirmed(self.trials(commit), self.cell(commit)) for commit in commits)


@dataclass(frozen=True)
class WheelOverlay(Overlay):
    """Runs the script on commits of torch. torch can't run from source, so its wheel's files are patched."""

    sources: Mapping[str, Sources]  # by commit

    def cell(self, commit: str) -> Cell:
        return self.under

    def trials(self, commit: str) -> VariantTrials:
        return with_sources(self.repro.trials, self.sources[commit])


def with_sources(trials: VariantTrials, sources: Sources) -> VariantTrials:
    """Return trials that run in new processes, with these files in place of the installed ones."""
    if not sources:
        return trials
    digest = hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:10]
    return replace(trials, variant=replace(trials.variant, name=f"{PATCHED} {digest}", sources=sources))


def run_unrecorded(
    trials: VariantTrials, cell: Cell, override: Override | None = None, /, **changes: Any
) -> TrialResult:
    """Run the script once with these fields of its Experiment changed, and keep no trial in the job."""
    experiment = trials.experiment(cell, override, trials.rate.seeds[0])
    return trials.pool.executor.observe(replace(experiment, **changes), lambda activity: None)


@dataclass(frozen=True)
class Hotpatch:
    """The Python changes between two commits of torch, which can be merged into the files of a wheel."""

    mirror: Mirror
    base: str
    head: str
    files: list[str]
    definitions: Sequence[DefinitionName] = ()  # if given, only the changes to these are applied
    beneath: Sequence["Hotpatch"] = ()  # the changes that it is stacked on, applied to both sides

    @classmethod
    def of_pull_request(cls, mirror: Mirror, base: str, head: str) -> "Hotpatch":
        """Return a pull request's patch. Raise EmptyStepError if it or its stack needs a build of torch."""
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
        """Merge the patch into the cell's wheel, and return an overlay that runs with and without it.

        The wheel may have the change already. A merge conflict gives None, unless `forced` is set: then the
        commits' lines win, and the two sides still differ only by the change.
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
            if not head:  # a deleted module can stay, as nothing imports it any more
                continue
            merged = self._merged(texts[file], base, head, forced=False)
            if merged is None and forced:
                merged = self._merged(texts[file], base, head, forced=True)
            if merged is None:
                return None
            without[file], with_it[file] = merged
        return without, with_it

    def _merged(self, text: str, base: str, head: str, *, forced: bool) -> tuple[str, str] | None:
        with_it = self.mirror.merged(text, base, head, forced=forced)
        if with_it is None:
            return None
        without = self.mirror.merged(with_it, head, base, forced=forced)
        return None if without is None else (without, with_it)


def wheel_files(cell: Cell, repro: ResumedInvestigation, files: Iterable[str]) -> list[str]:
    """Return the text of these files in the cell's torch wheel, with an empty text for a missing file."""
    executor, version = repro.trials.pool.executor, cell.packages["torch"]
    if not executor.source_of("torch", version, "torch/__init__.py"):
        executor.observe(repro.trials.experiment(cell, None, 0), lambda activity: None)  # this installs it
        if not executor.source_of("torch", version, "torch/__init__.py"):
            raise EmptyStepError(f"torch {version} could not be installed")
    return [executor.source_of("torch", version, file) or "" for file in files]


def wheels_near(commit: str, mirror: Mirror, repro: ResumedInvestigation) -> Iterator[Cell]:
    """Yield environments to try a torch commit in: the nearest nightly, the nearest release, the baseline."""
    plan, python = repro.plan.varying("torch", repro.baseline), repro.baseline.python
    date = mirror.date_of(commit)

    def age(nightly: Release) -> timedelta:
        return abs(nightly.date - date) if nightly.date else timedelta.max

    nightlies = [each for each in repro.trials.pool.executor.nightlies() if python in each.pythons]
    versions = [each.version for each in sorted(nightlies, key=age)[:1] if age(each) <= MAX_NIGHTLY_DISTANCE]
    releases = tuple(each.version for each in plan.releases if python in each.pythons)
    versions += _by_distance(mirror, commit, releases)[:1]
    for version in dict.fromkeys([*versions, repro.baseline.packages["torch"]]):
        yield repro.baseline.with_release("torch", version)


@lru_cache(maxsize=16)  # a pull request's check calls this once for each script
def _by_distance(mirror: Mirror, commit: str, releases: tuple[str, ...]) -> list[str]:
    tags = mirror.tagged(releases)
    return sorted(tags, key=lambda version: mirror.distance(tags[version], commit))


def _python_files(mirror: Mirror, base: str, head: str, subject: str) -> list[str]:
    """Return the changed Python files of the wheel. Raise EmptyStepError if the change needs a build."""
    changed = mirror.changed_files(base, head)
    for file in changed:
        folder = WHEEL_INPUT.match(file)
        if folder and not (PYTHON_FILE.fullmatch(file) or DOCS_OR_STUB.fullmatch(file)):
            where = folder[0].rstrip("/")  # the rest of the path is untrusted text
            raise EmptyStepError(
                f"{subject} changes compiled code, or other files than Python, in {where}: that needs a build"
            )
    files = list(filter(PYTHON_FILE.fullmatch, changed))
    if len(files) > MOST_FILES:
        raise EmptyStepError(f"{subject} changes over {MOST_FILES} of torch's Python files")
    return files
