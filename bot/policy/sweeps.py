"""Decides what a sweep reports: which versions are broken, what issues are told, and which are filed."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

from bot.github.thread import marked
from bot.policy.commands import Notice
from bot.writing.regression import regression_body, regression_title
from bot.writing.transitions import news_comment
from workers.projects.causes import have_one_cause, is_covered, is_fixed_in
from workers.schema.channels import channel_of
from workers.schema.follow_up import Step
from workers.schema.sweep import BrokenVersion, CheckResult, Regression, VersionResult
from workers.schema.triage import Transition
from workers.verdict.same_failure import are_reported_alike

# At least this many probes must get worse to call a version broken. Fewer may share one real regression.
LEAST_WORSENED_PROBES = 5
SUMMARIES = {
    "broken": "broken: it can't compile even one linear layer, so no issue was told of it",
    "uninstallable": "could not be installed for some repros; the next sweep tries again",
}
FILED = "regression "  # how the marker's key begins in the body of a filed issue


def faults_among(
    results: Sequence[CheckResult], probes: Sequence[CheckResult] = ()
) -> dict[BrokenVersion, str]:
    """Return each version that is broken or can't be installed, with a sentence that says so.

    Runners find most of them with a trivial script. The rest show when most `probes` (the results of our own
    scripts) get worse at once. Issues' scripts don't count, because anyone could write scripts that fail on a
    nightly, and so hide its effect on other people's issues.
    """
    faults = {fault: SUMMARIES[fault.kind] for result in results for fault in result.faults}
    by_version: dict[tuple[str, str], list[VersionResult]] = defaultdict(list)
    for result in probes:
        for each in result.sightings:
            by_version[each.package, each.version].append(each)
    for (package, version), outcomes in by_version.items():
        # Users will install a release, so report what it breaks, however much that is.
        if channel_of(version) != "release" and (count := _count_mass_failure(outcomes)):
            summary = (
                f"broken: {count} of {len(outcomes)} probes went worse at once, so no issue was told of it"
            )
            faults.setdefault(BrokenVersion(package=package, version=version, kind="broken"), summary)
    return faults


def _count_mass_failure(results: list[VersionResult]) -> int:
    """Return how many probes got worse on one version, or 0 if too few did to call the version broken.

    It takes LEAST_WORSENED_PROBES, and a majority either of all probes or of those that passed before.
    """
    worse = [each for each in results if each.outcome not in (each.before, "good")]
    passed_before = [each for each in results if each.before == "good"]
    for group in (results, passed_before):
        count = len([each for each in group if each in worse])
        if count >= LEAST_WORSENED_PROBES and 2 * count > len(group):
            return len(worse)
    return 0


def rests_on(checked: CheckResult, broken: list[tuple[str, str]]) -> bool:
    """Return whether the check saw a changed outcome on one of the `broken` (package, version) pairs."""
    return any(
        (each.package, each.version) in broken and each.outcome not in (each.before, "other")
        for each in checked.sightings
    )


def news_notice(transitions: Sequence[Transition], *, is_open: bool) -> Notice | None:
    """Return the comment that reports a fix or a relapse, or None. A closed issue only gets a relapse."""
    news = [each for each in transitions if is_open or not each.passes]
    if not news:
        return None
    last = news[-1]
    key = f"{'fixed' if last.passes else 'back'} {last.package} {last.version.replace('+', '-')}"
    return Notice(key, news_comment(news))


def belongs_to(found: Regression, filed: Regression) -> bool:
    """Return whether the regression `found` is covered by the issue that was filed for `filed`.

    `filed` must carry that issue's latest findings.
    """
    cell = found.findings.baseline
    if cell is None or is_fixed_in(cell, filed.findings.turns):
        return False
    # The filed issue already covers all these failures, as when its recheck has just found a relapse.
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
    """Return whether two probes fail in the same way. Their scripts differ, so lines are not compared."""
    places = {(each.findings.kind, each.findings.layer, each.findings.culprit) for each in (one, other)}
    return len(places) == 1 and are_reported_alike(one.job.failure, other.job.failure)


def joined(filed: Regression, found: Regression) -> Regression:
    """Return the filed regression with the failing tests of `found` added."""
    return filed.model_copy(update={"failures": filed.failures | found.failures})


def key_of_issue(found: Regression) -> str:
    """Return the marker key for a regression's issue. It is deterministic, so a retry finds the issue."""
    subject = repr((_boundary(found), next(iter(found.failures))))
    return FILED + hashlib.sha256(subject.encode()).hexdigest()[:16]


def issue_text(found: Regression) -> tuple[str, str]:
    """Return the title and the body of the issue to file for a regression."""
    return regression_title(found), marked(regression_body(found), key_of_issue(found))


def follow_ups_of_a_filed_issue(usual: Sequence[Step]) -> list[Step]:
    """Return the steps for an issue that the bot filed: `usual` and `upstream`, or none if `usual` is []."""
    return [*dict.fromkeys([*usual, "upstream"])] if usual else []
