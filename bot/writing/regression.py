"""The issue that the bot files for a regression of its own probes. The verdict follows as a comment."""

from collections.abc import Sequence

from bot.writing.comment import EVIDENCE_LENGTH, SCRIPT_LENGTH
from bot.writing.markdown import block, span
from bot.writing.transitions import version_name
from bot.writing.verdict import symptom_of
from workers.schema.triage import Findings


def first_failing(findings: Findings) -> str:
    return findings.first_bad or findings.baseline_release or ""


def regression_title(findings: Findings, probes: Sequence[str]) -> str:
    more = f" and {len(probes) - 1} more" if len(probes) > 1 else ""
    version = version_name(first_failing(findings))
    symptom = symptom_of(findings).lower()
    return f"Regression in {findings.package} {version} under torch.compile ({symptom}): {probes[0]}{more}"


def regression_body(findings: Findings, probes: Sequence[str]) -> str:
    """In the shape of a report, so that `/triage run` can read it."""
    cell = findings.baseline
    assert cell
    versions = [f"PyTorch version: {cell.packages['torch']}", f"Python version: {cell.python}"]
    versions += [f"{name}=={version}" for name, version in cell.packages.items() if name != "torch"]
    return "\n\n".join(
        [
            f"The nightly sweep compiles scripts of its own. These pass on {findings.package} "
            f"{version_name(findings.last_good or '')}, and fail in one way on "
            f"{version_name(first_failing(findings))}:",
            "\n".join(f"- {span(name)}" for name in probes),
            "The first of them:",
            block(findings.script or "", SCRIPT_LENGTH, "python"),
            block(findings.evidence or "", EVIDENCE_LENGTH),
            block("\n".join(versions), 1000),
        ]
    )
