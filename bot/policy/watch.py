"""Decides which regressions of watched tests get an issue, and what that issue is."""

import hashlib
from collections.abc import Sequence

from bot.github.thread import marked
from bot.writing.regression import regression_body, regression_title
from workers.projects.causes import have_one_cause
from workers.schema.follow_up import Step
from workers.schema.sweep import Regression
from workers.sweep.coverage import is_covered, is_fixed_in
from workers.verdict.same_failure import are_reported_alike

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
