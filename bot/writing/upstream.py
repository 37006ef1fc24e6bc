"""Drafts a regression report for PyTorch's torch.compile issue form. A person has to file it."""

from pydantic import BaseModel

from bot.reading.report import Report
from bot.writing.advice import workaround_title
from bot.writing.follow_ups import CODE_LENGTH, cause_lines
from bot.writing.history import release_tables
from bot.writing.markdown import block, folded, paragraphs, span, with_variables
from bot.writing.project import command_of
from bot.writing.verdict import LAYERS, symptom_of, verdict
from workers.schema.follow_up import FollowUpResult
from workers.schema.triage import Cell, Findings
from workers.search.resume import crossings, failure_in

ISSUE_FORM = "https://github.com/pytorch/pytorch/issues/new?template=pt2-bug-report.yml"
LOG_LENGTH, DRAFT_LENGTH = 3_000, 13_000
TITLE_LENGTH, SUBJECT_LENGTH = 256, 100


class UpstreamDraft(BaseModel):
    title: str
    body: str  # Markdown, with a heading for each field of the form


def upstream_draft(
    report: Report, findings: Findings, followed: FollowUpResult, public_name: str | None
) -> UpstreamDraft | None:
    """Return the draft, or None unless the `upstream` follow-up has run and found a torch regression."""
    cell = findings.baseline
    if not (followed.wants_upstream and cell):
        return None
    evidence = followed.shrinking.evidence if followed.shrinking else findings.evidence
    fixes = [
        workaround_title(workaround)
        for workaround in findings.workarounds
        if workaround.verified and not workaround.changes_release
    ]
    suspects = [f"- {suspect.hash} {span(suspect.subject, 120)}" for suspect in followed.suspects]
    suspects_heading = "These commits change the suspected functions, and are untested:"
    minimal_note = "The tables are of the reported script, of which this is the minimal form."
    body = paragraphs(
        "### \N{BUG} Describe the bug",
        verdict(report, findings)[0],
        *cause_lines(followed),
        *(
            f"{'Broken' if each.change == 'broke' else 'Fixed'} by {each.commit.hash}."
            for each in followed.bisections
            if each.commit and each.package == "torch"
        ),
        f"First reported in {public_name}." if public_name else "",
        with_variables(report.variables),
        _repro(findings, followed),
        minimal_note if followed.minimal else "",
        release_tables(report, findings),
        f"Verified workarounds: {'; '.join(fixes)}." if fixes else "",
        "\n".join([suspects_heading, *suspects]) if suspects else "",
        "### Error logs",
        block(evidence or "", LOG_LENGTH),
        "### Versions",
        block(_versions(cell), 1000),
    )
    return UpstreamDraft(title=_title(findings, cell), body=body + "\n")


def _repro(findings: Findings, followed: FollowUpResult) -> str:
    test = findings.test
    if test is None:
        return block(followed.minimal or findings.script or "", CODE_LENGTH, "python")
    repository, commit = test.project.repository, test.project.commit
    where = f"{span(repository)} at {span(commit or '')}" if repository else "the project"
    return f"In a checkout of {where}:\n\n{block(command_of(test), CODE_LENGTH, 'shell')}"


def draft_fold(draft: UpstreamDraft, findings: Findings, *, is_public: bool) -> str:
    is_fixed = findings.next_good and not findings.fails_again
    warning = "That tracker is public and this issue may be private, so check the script first."
    return folded(
        "A draft for PyTorch's tracker",
        f"The bot files nothing there. Read this, and paste its parts into [the form]({ISSUE_FORM}).",
        "" if is_public else warning,
        f"torch {findings.next_good} passes already, so there may be nothing to file." if is_fixed else "",
        block(draft.title, TITLE_LENGTH),
        block(draft.body, DRAFT_LENGTH, "markdown"),
    )


def _title(findings: Findings, cell: Cell) -> str:
    layer = f" in {LAYERS[findings.layer]}" if findings.layer in LAYERS else ""
    libraries = [name for name in cell.packages if name in (findings.script or "") and name != "torch"]
    bad = next((crossing.versions[1] for crossing in crossings(findings)), cell.packages["torch"])
    beside = f", with {libraries[0]}" if libraries else ""
    symptom = symptom_of(findings).lower()
    failure = failure_in(cell, findings)
    error = failure.error if failure and failure.kind == "error" else None
    headline = error and f"{error.type}: {error.message}".partition("\n")[0].strip(" :")
    subject = " ".join((headline or findings.culprit or "").split())[:SUBJECT_LENGTH]
    title = f"torch.compile regression from {findings.last_good} to {bad}: {symptom}{layer}{beside}"
    return f"{title} ({subject})" if subject else title


def _versions(cell: Cell) -> str:
    """Describe the runner's environment in the format of `torch.utils.collect_env`."""
    lines = [f"PyTorch version: {cell.packages['torch']}", "OS: Linux", f"Python version: {cell.python}"]
    lines += [f"Is CUDA available: {cell.device == 'cuda'}", "", "Versions of relevant libraries:"]
    lines += [f"[pip3] {name}=={version}" for name, version in sorted(cell.packages.items())]
    return "\n".join(lines)
