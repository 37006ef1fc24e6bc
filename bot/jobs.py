"""Turns an issue's report into a job for a runner, and builds the matrix of versions that the job may try."""

import re
from collections.abc import Sequence
from typing import Any

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from bot.reading.report import Report
from bot.reading.snippets.repair import RESTORATIONS
from workers.environments.packages import check_allowed
from workers.errors import UnusableInputError
from workers.schema.triage import Device, Findings, Job, Matrix
from workers.settings import Settings
from workers.verdict import gate

# An undefined name that looks like a class or function of a library, so the runner may find its import.
LIBRARY_NAME = re.compile(r"[A-Z][a-z]\w+|\w+_\w{3,}")
MOST_UNDEFINED_NAMES = 3
DEVICES: dict[str, Device] = {"cpu": "cpu", "cuda": "cuda"}


class MatrixSettings(Settings):
    device: str = "cpu"
    python: str | None = None
    versions: str = ""


def default_matrix(
    device: str | None = None, python: str | None = None, versions: Sequence[str] = ()
) -> Matrix:
    """Return the matrix from the settings, overridden by any of the arguments that are given."""
    settings = MatrixSettings.load()
    matrix = Matrix(
        device=_device(device or settings.device),
        python=_python(python or settings.python),
        versions=parse_versions(settings.versions) | parse_versions(" ".join(versions)),
    )
    for package in matrix.versions:
        check_allowed(package)
    return matrix


def _device(text: str) -> Device:
    if text.strip().lower() not in DEVICES:
        raise UnusableInputError(f"unknown device {text!r}: it is cpu or cuda")
    return DEVICES[text.strip().lower()]


def _python(text: str | None) -> str | None:
    if text is None:
        return None
    match = re.fullmatch(r"(?:python ?)?(3\.(?:[89]|1[0-5]))(?:\.\d+)?", text.strip().lower())
    if not match:
        raise UnusableInputError(f"unknown version of Python {text!r}: give one from 3.8 on, such as 3.11")
    return match[1]


def parse_versions(text: str) -> dict[str, list[str]]:
    """Parse `torch=2.5.1,2.6.0 diffusers=0.32.2` into versions by package. `==` is accepted too."""
    versions: dict[str, list[str]] = {}
    for entry in re.sub(r"\s*(,|=)=?\s*", r"\1", text).split():
        package, _, listed = entry.partition("=")
        if not package or not listed.strip(","):
            raise UnusableInputError(
                f"versions are given as PACKAGE=V,V, such as torch=2.5.1,2.6.0, not {entry!r}"
            )
        known = versions.setdefault(canonicalize_name(package), [])
        for version in filter(None, listed.split(",")):
            try:
                public = Version(version).public
            except InvalidVersion:
                raise UnusableInputError(
                    f"unknown version {package} {version!r}: not a version number"
                ) from None
            if public not in known:
                known.append(public)
    return versions


def plan(report: Report, matrix: Matrix) -> Job | Findings:
    """Return the job that investigates the report, or the final findings if there is nothing to run."""
    if not ((report.is_compile and report.is_defect) or report.given_script):
        return gate.without_a_failure(is_compile=report.is_compile)
    snippet = report.snippet if _may_run(report) else None
    if not (snippet or report.known_failures or report.links or report.issue_text or report.given_script):
        return gate.without_trials(None)
    return job_for_report(
        report,
        matrix,
        snippet=snippet,
        earlier_snippets=report.earlier_snippets,
        links=report.links,
        given_script=report.given_script,
        issue_text=report.issue_text,
        title=report.title,
        is_script=report.is_script,
        output=report.output,
        named_packages=report.named_packages,
        installed=report.installed,
        passes_through=[name for name in report.passes_through if name in report.installed],
        tensors=report.tensors,
        repaired=not set(report.repairs) <= RESTORATIONS,
        lacks_names=bool(report.undefined_names),
        ranks=report.ranks,
        other_code=report.other_code,
        uncomment=report.uncomment,
    )


def job_for_report(report: Report, matrix: Matrix, **what_to_run: Any) -> Job:
    """Return a job with the report's failure and environment. `what_to_run` gives its script or test."""
    return Job(
        known_failures=report.known_failures,
        variables=report.variables,
        environment=report.environment,
        failure=report.failure,
        further_errors=report.further_errors,
        intermittent=report.intermittent,
        matrix=matrix,
        **what_to_run,
    )


def _may_run(report: Report) -> bool:
    """Return whether the script is worth running: it parses, and at most a few names are undefined.

    Undefined names pass only if the runner may supply them, or the quoted error may come before their use.
    """
    names = report.undefined_names
    if report.syntax_error or len(names) > MOST_UNDEFINED_NAMES:
        return False
    may_be_in_torch = all(map(LIBRARY_NAME.fullmatch, names))
    return may_be_in_torch or bool(report.tensors or (report.failure and report.failure.is_detailed))
