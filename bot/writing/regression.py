"""Writes the issue that the bot files when watched tests regress. The verdict follows as a comment."""

from bot.writing.comment import SCRIPT_LENGTH, evidence_block
from bot.writing.follow_ups import commit_link, describe_commit
from bot.writing.markdown import block, bullets, paragraphs, span
from bot.writing.project import command_of
from bot.writing.transitions import version_name
from bot.writing.verdict import symptom_of
from workers.projects.survey import WHOLE
from workers.schema.channels import SHORT
from workers.schema.sweep import OWN_REPOSITORY, CommitBoundary, Regression
from workers.search.resume import crossings

MOST_LISTED = 50
NAME_LENGTH = 100  # of a test's name in the title, which GitHub limits to 256 characters


def blamed_version(found: Regression) -> tuple[str, str]:
    """Return the package to blame and its first version known to fail, or `OWN_REPOSITORY` and a commit."""
    findings = found.findings
    if found.commit:
        return OWN_REPOSITORY, found.commit.bad.hash[:SHORT]
    broke = [each.versions[1] for each in crossings(findings) if each.change == "broke"]
    return findings.package or "", next(iter(broke), findings.first_bad or findings.baseline_release or "")


def regression_title(found: Regression) -> str:
    first, *others = found.failures
    more = f" and {len(others)} more" if others else ""
    package, version = blamed_version(found)
    where = f"commit {version}" if found.commit else f"{package} {version_name(version)}"
    how = "also fails uncompiled"
    if found.findings.status == "reproduced":
        how = symptom_of(found.findings).lower()
    name = _test_name(first, NAME_LENGTH) if found.job.test else first
    return f"Regression in {where} under torch.compile ({how}): {name}{more}"


def _test_name(test: str, limit: int) -> str:
    return "all tests" if test == WHOLE else span(test, limit)


def regression_body(found: Regression) -> str:
    """Return the issue's body. It is laid out like a user's report, so that `/triage run` can read it."""
    findings, cell = found.findings, found.findings.baseline
    assert cell
    versions = [f"PyTorch version: {cell.packages['torch']}", f"Python version: {cell.python}"]
    versions += [f"{name}=={version}" for name, version in cell.packages.items() if name != "torch"]
    return paragraphs(
        _opening(found),
        bullets([_test_name(name, 300) for name in found.failures], MOST_LISTED),
        "The first of them:",
        _first_test(found),
        evidence_block(findings),
        block("\n".join(versions), 1000),
    )


def _opening(found: Regression) -> str:
    findings, test = found.findings, found.findings.test
    package, version = blamed_version(found)
    good, bad = version_name(findings.last_good or ""), version_name(version)
    sides = f"pass on {package} {good}, and fail in the same way on {bad}"
    if test is None:
        return f"The nightly sweep compiles scripts of its own. These {sides}:"
    repository = test.project.repository or ""
    if found.commit:
        return _commit_opening(found.commit, repository, findings.baseline_release or "")
    commit = commit_link(repository, test.project.commit or "", SHORT)
    return f"**{package} moved**, and not this repository. At {commit}, these watched tests {sides}:"


def _commit_opening(boundary: CommitBoundary, repository: str, torch: str) -> str:
    text = (
        f"**This repository moved**, and not torch. On torch {version_name(torch)}, these watched tests "
        f"pass at {commit_link(repository, boundary.good, SHORT)}, "
        f"and fail at {describe_commit(repository, boundary.bad, SHORT)}."
    )
    if boundary.unanswered:
        text += f" Commits between the two on which they can't run: {boundary.unanswered}."
    return text


def _first_test(found: Regression) -> str:
    test = found.findings.test
    if test is None:
        return block(found.findings.script or "", SCRIPT_LENGTH, "python")
    return block(command_of(test), 2000, "shell")
