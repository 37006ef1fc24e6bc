"""Keeping each issue's summary, so that a page of many issues never opens their findings."""

from sqlalchemy import exists, select
from sqlalchemy.orm import Session

from bot.reading.report import Report
from bot.store.tables import IssueRow, JobRow, SummaryRow
from bot.store.work import insert
from bot.writing.grids import results_of
from bot.writing.labels import labels_for
from workers.schema.triage import Findings

MESSAGE_CHARACTERS = 160
# PostgreSQL refuses an index entry over 2,704 bytes.
WORDS_BYTES, NAME_BYTES = 1600, 100
FACTS = {"fixed": "is_fixed", "workaround": "has_workaround"}  # the columns that agree with labels
VERDICT_COLUMNS = {"status", "kind", "layer", "package", "last_good", "first_bad", "fixed_in"}


def summarise(session: Session, issue_id: int) -> None:
    """Call it with the issue locked, after any change to its title, state or verdict."""
    shown = (IssueRow.repository_id, IssueRow.opened_at, IssueRow.is_open, IssueRow.title, IssueRow.author)
    issue = session.execute(select(*shown).filter_by(id=issue_id)).one_or_none()
    jobs = (
        select(JobRow.report, JobRow.findings)
        .filter_by(issue_id=issue_id, follows=None)
        .order_by(JobRow.id.desc())
    )
    comment_context = session.execute(jobs.filter_by(state="done", retracted=False).limit(1)).first()
    job = comment_context or session.execute(jobs.limit(1)).first()
    if issue is None or job is None:
        return
    findings = Findings.model_validate(comment_context.findings) if comment_context else None
    retracted = session.scalar(select(exists().where(JobRow.issue_id == issue_id, JobRow.retracted)))
    report = Report.model_validate(job.report)
    values = {
        "repository_id": issue.repository_id,
        "opened_at": issue.opened_at,
        "is_open": issue.is_open,
        "was_retracted": retracted,
        "words": _words([issue.title, issue.author], report, findings),
        **(_verdict(report, findings) if findings else _no_verdict("retracted" if retracted else "pending")),
    }
    new = insert(session, SummaryRow).values(issue_id=issue_id, **values)
    session.execute(new.on_conflict_do_update(index_elements=["issue_id"], set_=values))


def searchable(text: str) -> str:
    """Both databases compare it alike, and can store it."""
    return text.casefold().replace("\0", " ").encode(errors="replace").decode()


def _verdict(report: Report, findings: Findings) -> dict[str, object]:
    labels = labels_for(report, findings, FACTS)
    named = findings.model_dump(include=VERDICT_COLUMNS)
    return {
        **{column: text and _cut(text, NAME_BYTES) for column, text in named.items()},
        **{column: column in labels for column in FACTS.values()},
        "results": results_of(findings),
    }


def _no_verdict(status: str) -> dict[str, object]:
    return (
        dict.fromkeys(VERDICT_COLUMNS)
        | dict.fromkeys(FACTS.values(), False)
        | {"status": status, "results": {}}
    )


def _words(known: list[str | None], report: Report, findings: Findings | None) -> str:
    if failure := report.failure:
        known += [
            *dict.fromkeys([failure.type, *failure.chain]),
            (failure.message or "")[:MESSAGE_CHARACTERS],
        ]
    if findings:
        known += [findings.culprit, findings.known.title if findings.known else None]
    return _cut(searchable(" ".join(filter(None, known))), WORDS_BYTES)


def _cut(text: str, limit: int) -> str:
    return text.encode()[:limit].decode(errors="ignore")
