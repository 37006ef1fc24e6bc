"""Where to look for a failure when the issue names no version."""

from datetime import date, timedelta

from packaging.version import Version

from workers.environments.releases import Release
from workers.schema.triage import Job, ReportedFailure, TracebackLine
from workers.search.executor import TrialExecutor

# A failure that the issue doesn't name could be any old gap, so the search stays near the date.
OLDER_IF_UNNAMED = 2
# A line that a release lacks counts as one that has moved so far.
LOST_LINE = 1000
# A nightly is at most so much older than the release that it leads to.
BETWEEN_RELEASES = timedelta(days=120)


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
    """Of the releases on disk, the one in which the traceback's lines have moved least."""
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
    return (
        failure is not None
        and failure.kind != "wrong-result"
        and bool(failure.message or failure.kind == "recompile")
    )
