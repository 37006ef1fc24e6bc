"""The step `post`: writes the comment, the labels, the job's summary and the artifacts."""

import logging
from collections.abc import Callable
from functools import partial

from bot.action.case import IssueCase
from bot.action.discussion import load_discussion
from bot.action.folder import WATCH, ActionWork, RunResult, WorkFolder, remove
from bot.action.publish import IssuePublisher
from bot.action.results import Handover, Intake
from bot.action.tracker import Tracker, with_retries
from bot.action.vetting import UnsafeTextError
from bot.action.watch import Filing
from bot.action.workflow import WorkflowEvent, add_to_summary
from bot.policy.sweeps import faults_among, rests_on
from bot.writing.issue_page import IssuePage, issue_page_of
from bot.writing.labels import labels_for
from bot.writing.markdown import span
from bot.writing.trace import trace_archive
from bot.writing.transitions import transition_lines
from bot.writing.verdict import verdict as verdict_lines
from workers.errors import InfrastructureError

log = logging.getLogger(__name__)

RenderPage = Callable[[IssuePage], bytes]


def post_results(event: WorkflowEvent, folder: WorkFolder, render: RenderPage, *, is_under_way: bool) -> None:
    work = folder.work()
    # Which issue is written to is the event's to say. The clock writes only where we have a record.
    numbers = list(dict.fromkeys(work.visits)) if event.is_clock else list(filter(None, [event.number]))
    is_watching = event.is_clock and not is_under_way and any(each.watch for each in work.assignments)
    if not (numbers or is_watching):
        print("There is nothing to post.")
        return
    tracker = Tracker(event)
    numbers = numbers[: tracker.settings.recheck_issues]
    results = {} if is_under_way else _results(folder, [*numbers, WATCH] if is_watching else numbers)
    remove(folder.artifacts)
    failed = []
    for number in numbers:
        handover = _handover(work, number, results.get(number), event, is_under_way)
        try:
            intake = with_retries(partial(_post_issue, number, event, tracker, handover, set()))
        except (InfrastructureError, UnsafeTextError) as error:
            failed.append(f"#{number}: {error}")
            continue
        if intake:
            _report(intake, folder, render)
    try:
        if is_watching and WATCH in results:
            Filing(event, tracker).post(results[WATCH])
    except (InfrastructureError, UnsafeTextError) as error:
        failed.append(f"the watched tests: {error}")
    if failed:
        raise InfrastructureError(f"could not post on {'; '.join(failed)}")


def _results(folder: WorkFolder, numbers: list[int]) -> dict[int, RunResult]:
    """Return them masked, without the rechecks that rest on a version which is broken as a whole."""
    results = {}
    for number in numbers:
        try:
            if result := folder.result(number):
                results[number] = result.masked()
        except ValueError:
            log.warning("#%d: the result is ignored: it is no longer valid once it is masked.", number)
    faults = faults_among([result.checked for result in results.values() if result.checked])
    for fault, summary in faults.items():
        add_to_summary(f"{span(f'{fault.package} {fault.version}')}: {summary}.")
    broken = [(fault.package, fault.version) for fault in faults if fault.kind == "broken"]
    return {
        number: result
        for number, result in results.items()
        if not (result.checked and rests_on(result.checked, broken))
    }


def _handover(
    work: ActionWork, number: int, result: RunResult | None, event: WorkflowEvent, is_under_way: bool
) -> Handover:
    fitting = (
        each
        for each in work.assignments
        if each.number == number and (each.kind == "recheck") == event.is_clock
    )
    return Handover(work.ticket, next(fitting, None), result, is_under_way)


def _post_issue(
    number: int, event: WorkflowEvent, tracker: Tracker, handover: Handover, added_labels: set[str]
) -> Intake | None:
    discussion = load_discussion(tracker, number, event)
    if discussion is None or (event.is_clock and discussion.stored is None):
        return None
    intake = Intake(IssueCase(discussion, event, tracker), handover)
    intake.take()
    IssuePublisher(intake.case, added_labels).publish(intake.news)
    return intake


def _report(intake: Intake, folder: WorkFolder, render: RenderPage) -> None:
    """A summary can't be edited when the issue is, so it has the verdict but not the script."""
    case, job, verdict = intake.case, intake.case.record.job, intake.verdict
    issue, source = case.discussion.issue, case.discussion.source
    if verdict is None:
        told = f"the latest job is {job.state}" if job else "no job has run"
        add_to_summary(f"### {source}\n\nThere is no new verdict: {told}.")
        print(f"#{issue.number}: {told}.")
        return
    report, findings = verdict.report, verdict.findings
    lines = "  \n".join([*verdict_lines(report, findings), *transition_lines(findings)])
    add_to_summary(f"### {source}\n\n{lines}")
    print(f"#{issue.number}: {findings.status}.")
    labels = labels_for(report, findings, case.tracker.label_names)
    public_name = source if case.tracker.is_public else None
    page = issue_page_of(issue.title, source, report, findings, labels, verdict.followed, public_name)
    files = {
        "page.html": render(page),
        "reproducer.py": findings.reproducer and findings.reproducer.encode(),
        "trace.zip": trace_archive(findings.trials),
    }
    place = folder.artifacts / str(issue.number)
    place.mkdir(parents=True)
    for name, content in files.items():
        if content:
            (place / name).write_bytes(content)
