"""Plans a search: which package to vary over which releases, what to pin, and where to look first."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from functools import partial

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from workers.environments.packages import LIBRARIES, NEIGHBOURS, check_allowed, requirements_of
from workers.environments.releases import Release
from workers.errors import InfrastructureError, UnusableInputError
from workers.hub import extra_libraries
from workers.schema.channels import channel_of, commit_of
from workers.schema.triage import Cell, Device, Job, ReportedFailure, TracebackLine
from workers.search.executor import TrialExecutor

# A failure that the issue doesn't name could be any old gap, so the search stays near the date.
OLDER_IF_UNNAMED = 2
# A traceback's line that a release lacks counts as having moved by this many lines.
LOST_LINE = 1000
# A nightly is at most so much older than the release that it leads to.
BETWEEN_RELEASES = timedelta(days=120)
# This Python is preferred after the reporter's, as the most releases of torch run on it.
USUAL_PYTHON = "3.11"


@dataclass(frozen=True)
class Plan:
    """The releases that one search may try, and the versions of everything that it holds still."""

    package: str
    allowed: dict[str, list[Release]]  # the matrix of each package in the cell
    imported: list[str]  # the libraries that the script itself imports
    listed: list[str]  # the packages of which the matrix names several releases
    asked_for: str | None  # the one package that a maintainer wants searched
    starts: list[str]  # where to look for the failure, nearest to the reporter's first
    reported_versions: list[str]  # those of `starts` that are exactly what the reporter has
    near: list[str]  # those that the reporter may have had, where a failure needs no other tie
    pins: dict[str, Release]
    companions: list[str]
    device: Device
    pythons: list[str]  # the reporter's first
    torch_nightlies: list[str]
    pins_by_start: dict[str, dict[str, Release]] = field(default_factory=dict)

    @property
    def releases(self) -> list[Release]:
        return self.allowed[self.package]

    @property
    def nightlies(self) -> list[str]:
        return self.torch_nightlies if self.package == "torch" else []

    @property
    def versions(self) -> list[str]:
        return [release.version for release in self.releases]

    def cell(self, version: str, python: str) -> Cell:
        packages = {name: release.version for name, release in self.pins.items()} | {self.package: version}
        return Cell(python=python, device=self.device, packages=packages, companions=self.companions)

    def start(self, version: str) -> Cell:
        """Return the cell in which to look for the failure on this release, with its best Python."""
        plan = replace(self, pins=self.pins_by_start.get(version, self.pins))
        return plan.cell(version, plan.pythons_for(version)[0])

    def dated_cell(self, version: str, python: str) -> Cell:
        """Return a cell in which the libraries that this package builds on are as old as this release."""
        cell = self.cell(version, python)
        for name in self.pins.keys() & NEIGHBOURS.get(self.package, ()):
            cell = cell.with_release(name, _of_date(self.allowed[name], self.release(version)).version)
        return cell

    def varying(self, package: str, cell: Cell) -> "Plan":
        """Return a plan that varies `package`, and pins all others as the cell has them."""
        held = {
            name: self.release(version, name) for name, version in cell.packages.items() if name != package
        }
        return replace(self, package=package, pins=held)

    def narrowed(self) -> "Plan":
        """Return a cheaper plan that keeps only the first of `starts`, or two if no version was reported."""
        return replace(self, starts=self.starts[: 1 if self.reported_versions else 2])

    def release(self, version: str, package: str | None = None) -> Release:
        return next(
            release for release in self.allowed[package or self.package] if release.version == version
        )

    def pythons_for(self, version: str) -> list[str]:
        """Return the Pythons that can run this release. If none can, return one, whose trial will say why."""
        needed = [*self.pins.values(), self.release(version)]
        fitting = [python for python in self.pythons if all(python in each.pythons for each in needed)]
        return fitting or self.pythons[:1]

    def reach(self, python: str) -> tuple[bool, int]:
        """Return whether this Python can run the newest release, and how many releases it can run."""
        runnable = [release for release in self.releases if python in release.pythons]
        return self.releases[-1] in runnable, len(runnable)


def make_plan(
    script: str, job: Job, executor: TrialExecutor, *, nearest_only: bool = False, added: Sequence[str] = ()
) -> Plan:
    """Plan the search for a script. `added` names the packages that a run has shown to be missing."""
    listed = job.matrix.versions
    if job.test:
        # The project's requirements are installed apart. Only a library that is listed joins the cell.
        script = "\n".join(f"import {name}" for name in job.test.launch.libraries if name in listed)
    needs = requirements_of(script)
    reported = {**job.environment.packages, "torch": job.environment.torch}
    libraries = _libraries(script, needs.libraries, job, executor, added)
    used = list(dict.fromkeys(["torch", *libraries, *(name for name in listed if len(listed[name]) == 1)]))
    allowed = {name: _allowed(name, listed.get(name), executor) for name in dict.fromkeys([*used, *listed])}
    if job.test and job.test.launch.oldest_torch and "torch" not in listed:
        oldest = Version(job.test.launch.oldest_torch)
        supported = [release for release in allowed["torch"] if Version(release.version) >= oldest]
        allowed["torch"] = supported or allowed["torch"][-1:]
    several = [name for name in used if len(listed.get(name, [])) > 1]
    package = _first_package(job, used, several, needs.libraries)

    nightlies = executor.nightlies()
    theirs = _nearest_nightly(reported["torch"], nightlies) if package == "torch" else []
    starts, reported_versions = _nearest(reported.get(package), allowed[package], executor.releases(package))
    if theirs:  # it joins the matrix
        allowed["torch"] = sorted([*allowed["torch"], *theirs], key=lambda release: Version(release.version))
        is_the_same = theirs[0].version == (reported["torch"] or "").partition("+")[0]
        reported_versions = [theirs[0].version] if is_the_same else []
        starts = reported_versions or [theirs[0].version, *starts]
    others = [name for name in used if name != package]
    near = [version for version in starts if _is_near(version, reported.get(package))]
    for named in job.environment.also_named if reported_versions and package == "torch" else ():
        # They may have had that one, so it must pass too for `not-reproduced`.
        also = _nearest(named, allowed[package], executor.releases(package))[1][-1:]
        starts, reported_versions = [*starts, *also], list(dict.fromkeys([*reported_versions, *also]))
    guesses = []
    if job.test and not starts:  # a project asks about the listed releases, or else the newest
        versions = [release.version for release in allowed[package]][::-1]
        starts = near = reported_versions = versions if package in listed else versions[:1]
    if not starts:
        starts, near = _guesses(job, package, allowed[package], others, executor)
        guesses = starts
    near = [*near, *(release.version for release in allowed[package] if release.own)]
    starts = [*starts, *(release.version for release in allowed[package] if release.own)]
    newest = [] if nearest_only and starts else [allowed[package][-1].version]
    plan = Plan(
        package=package,
        allowed={name: allowed[name] for name in used},
        imported=needs.libraries,
        listed=several,
        asked_for=job.matrix.vary,
        starts=list(dict.fromkeys([*starts, *newest])),
        reported_versions=reported_versions,
        near=near,
        pins={},
        companions=[name for name in [*needs.companions, *added] if name not in used],
        device=job.matrix.device,
        pythons=_pythons(job, executor),
        torch_nightlies=[nightly.version for nightly in nightlies],
    )
    pinned = partial(_pinned, reported=reported, mattering=["torch", *libraries], executor=executor)
    # Whoever had an old torch had the libraries of its time, and today's don't start on it.
    dated = {guess: pinned(replace(plan, starts=[guess])).pins for guess in guesses if package == "torch"}
    return replace(pinned(plan), pins_by_start=dated)


def _nearest_nightly(reported: str | None, nightlies: list[Release]) -> list[Release]:
    """Return the reported version's nightly of the nearest day, if any. A source build gets the newest."""
    built = re.match(r"(\d+\.\d+\.\d+)(?:\.dev(\d{8})|a0)", reported or "")
    same = [nightly for nightly in nightlies if built and Version(nightly.version).base_version == built[1]]
    if not (built and built[2]):
        return same[-1:]
    day = _day(int(built[2]))
    return sorted(same, key=lambda nightly: abs(_day(Version(nightly.version).dev or 0) - day))[:1]


def _day(stamp: int) -> int:
    """Turn YYYYMMDD into a rough count of days. A reported date may not exist, so `date` won't do."""
    return stamp // 10_000 * 372 + stamp // 100 % 100 * 31 + stamp % 100


def _guesses(
    job: Job, package: str, releases: list[Release], others: list[str], executor: TrialExecutor
) -> tuple[list[str], list[str]]:
    """Return the releases to try if the issue gives no version, and those that the reporter may have had."""
    reported = {**job.environment.packages, "torch": job.environment.torch}
    for name in others:
        offered = {release.version: release for release in executor.releases(name)}
        if near := _nearest(reported.get(name), [*offered.values()], [*offered.values()])[0]:
            dated = [_of_date(releases, offered[near[0]]).version]
            return dated, dated
    return likely_releases(job, package, releases, executor)


def _is_near(version: str, reported: str | None) -> bool:
    """Tell whether a release is of the reported minor, or is one that a reported nightly lies beside."""
    ours, theirs = Version(version), Version(reported or version)
    is_unreleased = theirs.is_prerelease or "git" in (theirs.local or "")
    minors = (theirs.minor - 1, theirs.minor) if is_unreleased else (theirs.minor,)
    return ours.major == theirs.major and ours.minor in minors


def _libraries(
    script: str, imported: list[str], job: Job, executor: TrialExecutor, added: Sequence[str]
) -> list[str]:
    """Return the libraries that the script needs, and the optional ones beside them that the reporter has."""
    needed = [*imported, *extra_libraries(script), *added]
    beside = {name for library in needed for name in NEIGHBOURS.get(library, ())}
    theirs = {
        name
        for name in beside
        if name in (*job.environment.packages, *job.installed) and executor.releases(name)
    }
    return [name for name in LIBRARIES if name in needed or name in theirs]


def _first_package(job: Job, used: list[str], several: list[str], imported: list[str]) -> str:
    """Return the package whose releases are varied while looking for the failure."""
    if vary := job.matrix.vary:
        if vary not in used:
            raise UnusableInputError(f"the script doesn't use {vary}, so its releases can make no difference")
        return vary
    free = [name for name in ("torch", *imported) if name not in job.matrix.versions]
    reported = {**job.environment.packages, "torch": job.environment.torch}
    # A nightly or a commit lies between two releases, and both must be tried.
    unsure = [name for name in free if re.search("dev|git|a0", reported.get(name) or "")]
    return next(iter([*several, *unsure, *free]), "torch")


def _pinned(
    plan: Plan, reported: dict[str, str | None], mattering: list[str], executor: TrialExecutor
) -> Plan:
    """Return the plan with each other package pinned to the reporter's release, or to one of its date."""
    pins, reported_versions, is_near = {}, plan.reported_versions, True
    for name in (name for name in plan.allowed if name != plan.package):
        near, own = _nearest(reported.get(name), plan.allowed[name], executor.releases(name))
        if near:
            pins[name] = next(release for release in plan.allowed[name] if release.version == near[0])
        else:
            # A library goes with the one that builds on it, rather than with torch.
            peers = [pins[name] for name in plan.imported if name in pins]
            start = next(release for release in plan.releases if release.version == plan.starts[0])
            pins[name] = _of_date(plan.allowed[name], next(iter(peers), start))
        if reported.get(name) and name in mattering and own != [pins[name].version]:
            reported_versions = []
        if near and name in mattering and not _is_near(pins[name].version, reported.get(name)):
            is_near = False
    return replace(plan, pins=pins, reported_versions=reported_versions, near=plan.near if is_near else [])


def _allowed(package: str, listed: list[str] | None, executor: TrialExecutor) -> list[Release]:
    """Return the package's releases in the matrix: the listed ones, or else all that the index offers."""
    check_allowed(package)
    offered = {Version(release.version): release for release in executor.releases(package)}
    if not offered:
        raise InfrastructureError(f"the package index has no release of {package} for this machine")
    own = {version for version, release in offered.items() if release.own}
    if listed is None:
        return [offered[version] for version in own or offered if not offered[version].yanked]
    # A sweep offers commits as versions. Any other local label, such as +cu121, only names a build.
    wanted = sorted({Version(each if commit_of(each) else Version(each).public) for each in listed} | own)
    for version in wanted:
        if version not in offered:
            near = [v for v in offered if v < version][-1:] + [v for v in offered if v > version][:1]
            raise UnusableInputError(
                f"unknown version {package} {version}: the nearest are {' and '.join(map(str, near))}"
            )
    return [offered[version] for version in wanted]


def _nearest(
    reported: str | None, allowed: list[Release], offered: list[Release]
) -> tuple[list[str], list[str]]:
    """Return the allowed releases nearest to the reported version, and those that match it exactly."""
    try:
        version = Version(reported or "")
    except InvalidVersion:
        return [], []
    versions = [Version(release.version) for release in allowed]
    if reported and channel_of(reported) != "release" and version in versions:
        return [reported], [reported]
    public = Version(version.public)
    if not version.is_prerelease and "git" not in (version.local or ""):
        # "2.9" may be any of its patches, and is only covered when all of them are.
        digits = max(len(version.release), 2)
        meant = [
            r.version for r in reversed(offered) if Version(r.version).release[:digits] == version.release
        ]
        tried = [version for version in meant if Version(version) in versions]
        if tried:
            return tried, tried if tried == meant else []
    neighbours = [v for v in versions if v >= public][:1] + [v for v in versions if v < public][-1:]
    return [allowed[versions.index(neighbour)].version for neighbour in neighbours], []


def _of_date(releases: list[Release], peer: Release) -> Release:
    """Return the release that was the newest when `peer` came out."""
    if not peer.date:
        return releases[-1]
    return ([r for r in releases if r.date and r.date <= peer.date] or releases[:1])[-1]


def _pythons(job: Job, executor: TrialExecutor) -> list[str]:
    if job.matrix.python:
        return [job.matrix.python]
    reported = ".".join((job.environment.python or "").split(".")[:2])
    pythons = executor.pythons()
    if job.test:
        wanted = SpecifierSet(job.test.launch.pythons)
        pythons = [python for python in pythons if f"{python}.99" in wanted] or pythons
    return sorted(pythons, key=lambda p: (p == reported, p == USUAL_PYTHON, Version(p)), reverse=True)


def likely_releases(
    job: Job, package: str, releases: list[Release], executor: TrialExecutor
) -> tuple[list[str], list[str]]:
    """Return the releases to try, the likeliest first, and those of them that the reporter may have had."""
    newest_of_minor = {Version(release.version).release[:2]: release.version for release in releases}
    filed = job.environment.date or date.max
    current = [release.version for release in releases if release.date and release.date.date() <= filed][-1:]
    minors = [*reversed(newest_of_minor.values())]
    older = [version for version in minors if not current or Version(version) < Version(current[0])]
    if not current and (first := releases[0].date):  # the issue is older than every release
        oldest = minors[::-1][: None if _is_named(job.failure) else 1 + OLDER_IF_UNNAMED]
        return oldest, oldest[:1] if first.date() - filed <= BETWEEN_RELEASES else []
    # Whoever had a nightly had part of the next release.
    later = [version for version in minors if version not in (*older, *current)]
    if package == "torch" and (traced := _by_traceback(job.environment.traceback, releases, executor)):
        current = [traced, *current]
    of_its_date = [*current, *(version for version in later[-1:] if _follows(version, current))]
    if _is_named(job.failure):
        likely = [*current, *later[-1:], *older, *later]
    elif package != "torch":
        likely = current
    else:
        likely = [*current, *later[-1:], *(older[:OLDER_IF_UNNAMED] if job.environment.date else older)]
    likely = list(dict.fromkeys(likely))
    # A script that is given by itself reports nothing, so whatever it shows is what was asked for.
    return likely, likely if job.is_script else [version for version in likely if version in of_its_date]


def _follows(version: str, current: list[str]) -> bool:
    return not current or Version(version).minor == Version(current[-1]).minor + 1


def _by_traceback(lines: list[TracebackLine], releases: list[Release], executor: TrialExecutor) -> str | None:
    """Return the installed release whose source has the traceback's lines nearest to the quoted numbers."""
    drifts = {}
    for release in releases if lines else ():
        sources = {line.file: executor.source_of("torch", release.version, line.file) for line in lines}
        if any(sources.values()):
            drifts[release.version] = sum(_drift(line, sources[line.file] or "") for line in lines)
    best = min(reversed(drifts), key=lambda version: drifts[version], default=None)
    return best if best and drifts[best] < len(lines) * LOST_LINE / 2 else None


def _drift(quoted: TracebackLine, source: str) -> int:
    numbers = [number for number, line in enumerate(source.split("\n"), 1) if line.strip() == quoted.code]
    return min([LOST_LINE, *(abs(number - quoted.line) for number in numbers)])


def _is_named(failure: ReportedFailure | None) -> bool:
    """Tell whether the issue describes its failure well enough to recognise it on any release."""
    return (
        failure is not None
        and failure.kind != "wrong-result"
        and bool(failure.message or failure.kind == "recompile")
    )


def common_python(releases: list[Release], preferred: str, plan: Plan) -> str | None:
    """Return a Python version that all these releases support: `preferred`, or else one of the plan's."""
    pythons = [preferred, *plan.pythons]
    return next((python for python in pythons if all(python in each.pythons for each in releases)), None)
