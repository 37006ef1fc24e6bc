"""Which package to vary, over which releases, with what held still, and where to begin."""

from dataclasses import dataclass, replace

from packaging.version import InvalidVersion, Version

from workers.environments.index import Release
from workers.environments.packages import ALLOWED, LIBRARIES, needs_of
from workers.errors import BrokenRunnerError, UnusableInputError
from workers.investigation.bench import Bench
from workers.messages import Cell, Device, Job, ReportedFailure

# Of the Pythons that serve equally well, the one that the most releases of torch run on.
USUAL_PYTHON = "3.11"


@dataclass(frozen=True)
class Plan:
    package: str
    releases: list[Release]
    starts: list[str]  # where to look for the failure, nearest to the reporter's first
    reporters: list[str]  # those of them that are the reporter's own; a pass elsewhere says little
    pins: dict[str, Release]
    companions: list[str]
    device: Device
    pythons: list[str]  # that may be used, the reporter's first
    nightlies: list[str]

    @property
    def versions(self) -> list[str]:
        return [release.version for release in self.releases]

    def cell(self, version: str, python: str) -> Cell:
        packages = {name: release.version for name, release in self.pins.items()} | {self.package: version}
        return Cell(python=python, device=self.device, packages=packages, companions=self.companions)

    def pythons_for(self, version: str) -> list[str]:
        """Those that can run this release; failing that any one, whose trial will say why it can't."""
        needed = [*self.pins.values(), self.releases[self.versions.index(version)]]
        return [p for p in self.pythons if all(p in release.pythons for release in needed)] or self.pythons[
            :1
        ]

    def reach(self, python: str) -> tuple[bool, int]:
        """Whether this Python can run the newest release, and how many in all."""
        return python in self.releases[-1].pythons, sum(
            python in release.pythons for release in self.releases
        )


def make_plan(job: Job, bench: Bench) -> Plan:
    needs, listed = needs_of(job.snippet), job.matrix.versions
    reported = {**job.environment.packages, "torch": job.environment.torch}
    # A library behaves differently with its optional neighbours, so the reporter's come along.
    libraries = [
        name for name in LIBRARIES if name in needs.libraries or (needs.libraries and name in reported)
    ]
    pinned = [name for name in listed if len(listed[name]) == 1]
    used = list(dict.fromkeys(["torch", *libraries, *pinned]))
    allowed = {name: _allowed(name, listed.get(name), bench) for name in dict.fromkeys([*used, *listed])}

    choices = [name for name in used if len(listed.get(name, [])) > 1]
    choices += [name for name in ("torch", *needs.libraries) if name not in listed]
    package = choices[0] if choices else "torch"
    nightlies = bench.nightlies() if package == "torch" else []
    # The reporter's own nightly, if it is still to be had, joins the matrix.
    theirs = [each for each in nightlies if each.version == (reported["torch"] or "").partition("+")[0]]
    allowed[package] = sorted([*allowed[package], *theirs], key=lambda release: Version(release.version))
    starts, reporters = _nearest(reported.get(package), allowed[package], bench.releases(package))
    if theirs:
        starts = reporters = [theirs[0].version]
    elif not starts and _is_named(job.failure):
        # With no version, the failure may be an old release's. Only one that is named can be known there.
        starts = [*{Version(r.version).release[:2]: r.version for r in allowed[package]}.values()][::-1]
    own_builds = [release.version for release in allowed[package] if release.own]
    plan = Plan(
        package=package,
        releases=allowed[package],
        starts=list(dict.fromkeys([*starts, *own_builds, allowed[package][-1].version])),
        reporters=reporters,
        pins={},
        companions=[name for name in needs.companions if name not in used],
        device=job.matrix.device,
        pythons=_pythons(job, bench),
        nightlies=[nightly.version for nightly in nightlies],
    )
    start = plan.releases[plan.versions.index(plan.starts[0])]
    for name in (name for name in used if name != package):
        near, own = _nearest(reported.get(name), allowed[name], bench.releases(name))
        pin = (
            next(r for r in allowed[name] if r.version == near[0]) if near else _of_date(allowed[name], start)
        )
        differs = reported.get(name) and name in ("torch", *libraries) and own != [pin.version]
        plan = replace(plan, pins={**plan.pins, name: pin}, reporters=[] if differs else plan.reporters)
    return plan


def _is_named(failure: ReportedFailure | None) -> bool:
    return (
        failure is not None
        and failure.kind != "wrong-result"
        and bool(failure.message or failure.kind == "recompile")
    )


def _allowed(package: str, listed: list[str] | None, bench: Bench) -> list[Release]:
    if package not in ALLOWED:
        raise UnusableInputError(
            f"{package} is not a package that we install; these are: {', '.join(ALLOWED)}"
        )
    offered = {Version(release.version): release for release in bench.releases(package)}
    if not offered:
        raise BrokenRunnerError(f"the package index has no release of {package} for this machine")
    own = {version for version, release in offered.items() if release.own}
    if listed is None:
        return [offered[version] for version in own or offered if not offered[version].yanked]
    wanted = sorted({Version(Version(version).public) for version in listed} | own)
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
    """The releases nearest to what was reported, and those of them that are that very thing."""
    try:
        version = Version(reported or "")
    except InvalidVersion:
        return [], []
    versions = [Version(release.version) for release in allowed]
    public = Version(version.public)
    if not version.is_prerelease and "git" not in (version.local or ""):
        # "2.9" may be any of its patches, and is only covered when all of them are.
        digits = max(len(version.release), 2)
        meant = [
            r.version for r in reversed(offered) if Version(r.version).release[:digits] == version.release
        ]
        tried = [each for each in meant if Version(each) in versions]
        if tried:
            return tried, tried if tried == meant else []
    neighbours = [v for v in versions if v >= public][:1] + [v for v in versions if v < public][-1:]
    return [allowed[versions.index(each)].version for each in neighbours], []


def _of_date(releases: list[Release], peer: Release) -> Release:
    if not peer.date:
        return releases[-1]
    return ([r for r in releases if r.date and r.date <= peer.date] or releases[:1])[-1]


def _pythons(job: Job, bench: Bench) -> list[str]:
    if job.matrix.python:
        return [job.matrix.python]
    reporters = ".".join((job.environment.python or "").split(".")[:2])
    return sorted(
        bench.pythons(), key=lambda p: (p == reporters, p == USUAL_PYTHON, Version(p)), reverse=True
    )
