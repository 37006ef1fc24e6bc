"""Decides which of a sweep's new versions were of no use, and what an issue is told of the others.

Decides which regressions of watched tests get an issue, and what that issue is.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

from bot.github.thread import marked
from bot.policy.commands import Notice
from bot.writing.regression import regression_body, regression_title
from bot.writing.releases import news_comment
from workers.projects.causes import have_one_cause, is_covered, is_fixed_in
from workers.schema.channels import channel_of
from workers.schema.follow_up import Step
from workers.schema.sweep import BrokenVersion, CheckResult, Regression, VersionResult
from workers.schema.triage import Transition
from workers.verdict.same_failure import are_reported_alike

# Fewer probes than this may well share one real regression.
LEAST_VICTIMS = 5
SUMMARIES = {
    "broken": "broken: it can't compile even one linear layer, so no issue was told of it",
    "uninstallable": "could not be installed for some repros; the next sweep tries again",
}


def faults_among(
    results: Sequence[CheckResult], probes: Sequence[CheckResult] = ()
) -> dict[BrokenVersion, str]:
    """Return each useless version with its summary. `probes` are the results of our own scripts.

    Runners find most, with a script of ours. The rest show only across probes. Issues have no say, as anyone
    can write scripts that fail on a nightly, and would so hide what it does to other people's.
    """
    faults = {fault: SUMMARIES[fault.kind] for result in results for fault in result.faults}
    by_version: dict[tuple[str, str], list[VersionResult]] = defaultdict(list)
    for result in probes:
        for sighting in result.sightings:
            by_version[sighting.package, sighting.version].append(sighting)
    for (package, version), sightings in by_version.items():
        # A release is there to stay, so what it breaks is news however much that is.
        if channel_of(version) != "release" and (victims := _victims(sightings)):
            summary = (
                f"broken: {victims} of {len(sightings)} probes went worse at once, so no issue was told of it"
            )
            faults.setdefault(BrokenVersion(package=package, version=version, kind="broken"), summary)
    return faults


def _victims(sightings: list[VersionResult]) -> int:
    """How many went worse, if that is most of all, or most of those that had passed. Otherwise none."""
    worse = {sighting for sighting in sightings if sighting.outcome not in (sighting.before, "good")}
    for group in (sightings, [sighting for sighting in sightings if sighting.before == "good"]):
        count = sum(check in worse for check in group)
        if count >= LEAST_VICTIMS and 2 * count > len(group):
            return sum(sighting in worse for sighting in sightings)
    return 0


def rests_on(checked: CheckResult, broken: list[tuple[str, str]]) -> bool:
    """Return whether a change that the check found was seen on one of these broken versions."""
    return any(
        (sighting.package, sighting.version) in broken and sighting.outcome not in (sighting.before, "other")
        for sighting in checked.sightings
    )


def news_notice(turns: Sequence[Transition], *, is_open: bool) -> Notice | None:
    """Return the comment that tells of a fix or a relapse. Whoever closed an issue knows that it is fixed."""
    news = [turn for turn in turns if is_open or not turn.passes]
    if not news:
        return None
    last = news[-1]
    key = f"{'fixed' if last.passes else 'back'} {last.package} {last.version.replace('+', '-')}"
    return Notice(key, news_comment(news))


FILED = "regression "  # how the marker's key begins in the body of a filed issue


def belongs_to(found: Regression, filed: Regression) -> bool:
    """Return whether the issue of `filed` stands for `found` too. `filed` has its latest findings."""
    cell = found.findings.baseline
    if cell is None or is_fixed_in(cell, filed.findings.turns):
        return False
    # The issue was told tonight that its bug is back.
    if all(is_covered(test, failure, cell, [filed.known]) for test, failure in found.failures.items()):
        return True
    if _boundary(found) != _boundary(filed):
        return False
    if found.commit or found.failures.keys() & filed.failures.keys():
        return True
    return have_one_cause(found.findings, filed.findings) if found.job.test else _fail_alike(found, filed)


def _boundary(found: Regression) -> tuple[str | None, ...]:
    return (found.commit.bad.hash,) if found.commit else (found.findings.package, found.findings.last_good)


def _fail_alike(one: Regression, other: Regression) -> bool:
    """Two probes have different scripts, so their lines can't be compared."""
    places = {(each.findings.kind, each.findings.layer, each.findings.culprit) for each in (one, other)}
    return len(places) == 1 and are_reported_alike(one.job.failure, other.job.failure)


def joined(filed: Regression, found: Regression) -> Regression:
    return filed.model_copy(update={"failures": filed.failures | found.failures})


def key_of_issue(found: Regression) -> str:
    """It follows from the regression alone, so that a second attempt finds the issue of the first."""
    subject = repr((_boundary(found), next(iter(found.failures))))
    return FILED + hashlib.sha256(subject.encode()).hexdigest()[:16]


def issue_text(found: Regression) -> tuple[str, str]:
    return regression_title(found), marked(regression_body(found), key_of_issue(found))


def follow_ups_of_a_filed_issue(usual: Sequence[Step]) -> list[Step]:
    """Nobody reported it, so it comes with a draft for PyTorch's tracker, unless follow-ups are off."""
    return [*dict.fromkeys([*usual, "upstream"])] if usual else []
