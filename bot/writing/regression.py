"""The issue that the bot files for a regression of watched tests. The verdict follows as a comment."""

from bot.writing.comment import EVIDENCE_LENGTH, SCRIPT_LENGTH, SUPPRESS_ERRORS
from bot.writing.markdown import block, span
from bot.writing.project import command_of
from bot.writing.releases import version_name
from bot.writing.verdict import symptom_of
from workers.follow_ups.overlays import crossings
from workers.projects.survey import WHOLE
from workers.schema.channels import SHORT
from workers.schema.sweep import OWN_REPOSITORY, CommitBoundary, Regression

MOST_LISTED = 50
NAME_LENGTH = 100  # in a title, which GitHub limits to 256 characters


def what_moved(found: Regression) -> tuple[str, str]:
    """Return the package, and its first version that is known to fail."""
    findings = found.findings
    if found.commit:
        return OWN_REPOSITORY, found.commit.bad.hash[:SHORT]
    broke = [each.versions[1] for each in crossings(findings) if each.change == "broke"]
    return findings.package or "", next(iter(broke), findings.first_bad or findings.baseline_release or "")


def regression_title(found: Regression) -> str:
    first, *others = found.failures
    more = f" and {len(others)} more" if others else ""
    package, version = what_moved(found)
    where = f"commit {version}" if found.commit else f"{package} {version_name(version)}"
    how = "also fails uncompiled"
    if found.findings.status == "reproduced":
        how = symptom_of(found.findings).lower()
    name = _named(first, NAME_LENGTH) if found.job.test else first
    return f"Regression in {where} under torch.compile ({how}): {name}{more}"


def _named(test: str, limit: int) -> str:
    return "all tests" if test == WHOLE else span(test, limit)


def regression_body(found: Regression) -> str:
    """It has the shape of a report, so that `/triage run` can read it."""
    findings, cell = found.findings, found.findings.baseline
    assert cell
    names = [f"- {_named(name, 300)}" for name in found.failures]
    if len(names) > MOST_LISTED:
        names[MOST_LISTED:] = [f"- and {len(names) - MOST_LISTED} more"]
    versions = [f"PyTorch version: {cell.packages['torch']}", f"Python version: {cell.python}"]
    versions += [f"{name}=={version}" for name, version in cell.packages.items() if name != "torch"]
    parts = [
        _opening(found),
        "\n".join(names),
        "The first of them:",
        _first_test(found),
        block(SUPPRESS_ERRORS.sub("", findings.evidence or ""), EVIDENCE_LENGTH),
        block("\n".join(versions), 1000),
    ]
    return "\n\n".join(parts)


def _opening(found: Regression) -> str:
    findings, test = found.findings, found.findings.test
    package, version = what_moved(found)
    good, bad = version_name(findings.last_good or ""), version_name(version)
    sides = f"pass on {package} {good}, and fail in one way on {bad}"
    if test is None:
        return f"The nightly sweep compiles scripts of its own. These {sides}:"
    repository = test.project.repository or ""
    if found.commit:
        return _commit_opening(found.commit, repository, findings.baseline_release or "")
    commit = _link(repository, test.project.commit or "")
    return f"**{package} moved**, and not this repository. At {commit}, these watched tests {sides}:"


def _commit_opening(boundary: CommitBoundary, repository: str, torch: str) -> str:
    bad, number = boundary.bad, boundary.bad.pull_request
    origin = f" from [pull request {number}](https://github.com/{repository}/pull/{number})" if number else ""
    gap = (
        f" Commits between the two on which they can't run: {boundary.unanswered}."
        if boundary.unanswered
        else ""
    )
    return (
        f"**This repository moved**, and not torch. On torch {version_name(torch)}, these watched tests "
        f"pass at {_link(repository, boundary.good)}, and fail at {_link(repository, bad.hash)}{origin}: "
        f"{span(bad.subject)}.{gap}"
    )


def _first_test(found: Regression) -> str:
    test = found.findings.test
    if test is None:
        return block(found.findings.script or "", SCRIPT_LENGTH, "python")
    return block(command_of(test), 2000, "shell")


def _link(repository: str, commit: str) -> str:
    return f"[{commit[:SHORT]}](https://github.com/{repository}/commit/{commit})"
