"""The Action's step `post`: writes the comment, the labels, the job's summary and the artifacts."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from bot.action.case import UNDER_WAY, IssueCase
from bot.action.publish import SPARE_CHARACTERS, IssuePublisher, comment_body
from bot.action.record import RecordedJob, RecordedVerdict, UnsafeTextError, vet
from bot.action.tracker import Tracker, load_discussion, with_retries
from bot.action.watch import RegressionFiler
from bot.action.workflow import (
    WATCH,
    ActionWork,
    Assignment,
    RunResult,
    WorkflowEvent,
    WorkFolder,
    add_to_summary,
    remove,
)
from bot.commands.state import requested_follow_ups
from bot.policy.commands import Notice
from bot.policy.sweeps import faults_among, news_notice, rests_on
from bot.writing.comment import write_comment
from bot.writing.issue_page import IssuePage, issue_page_of
from bot.writing.labels import labels_for
from bot.writing.markdown import span
from bot.writing.trace import trace_archive
from bot.writing.transitions import transition_lines
from bot.writing.verdict import verdict as verdict_lines
from workers.errors import InfrastructureError
from workers.follow_ups.steps import skip_reason, unanswered
from workers.schema.sweep import has_a_repro
from workers.schema.triage import Findings

log = logging.getLogger(__name__)

NO_RESULT = "the workflow's run job gave no usable result: see its log, and try again with /triage run"
REFUSED = "the result of the workflow's run job was refused, and the log of the post job says why"

RenderPage = Callable[[IssuePage], bytes]


@dataclass(frozen=True)
class StepOutputs:
    """What the steps `read` and `run` left for one issue."""

    ticket: str
    assignment: Assignment | None
    result: RunResult | None
    is_under_way: bool  # `run` is still busy, so a missing result is not a failure


@dataclass
class ResultRecorder:
    """Puts a result of `run` into the issue's record, if the issue still needs it and it is safe to show."""

    case: IssueCase
    outputs: StepOutputs
    verdict: RecordedVerdict | None = None  # the new or changed verdict, before it is shortened to fit
    news: list[Notice] = field(default_factory=list)

    def record(self) -> None:
        case, assignment = self.case, self.outputs.assignment
        wants_triage = case.wants_triage()
        if wants_triage and isinstance(findings := case.planned[1], Findings):
            case.record_job(RecordedJob(state="done", key=case.key))
            case.record.verdict = self.verdict = case.verdict_from(findings)
        elif assignment and assignment.kind == "triage" and self._is_awaited(assignment, wants_triage):
            self._record_triage(assignment, is_new=wants_triage)
        elif wants_triage:
            # The issue changed after `read`. The empty key makes that change's own event start a new run.
            case.record_job(RecordedJob(state="queued", key=""))
        elif assignment and assignment.kind == "follow-up":
            self._record_follow_up(assignment)
        elif assignment and assignment.kind == "recheck":
            self._record_recheck(assignment)
        self._answer_impossible_follow_ups()

    def _is_awaited(self, assignment: Assignment, wants_triage: bool) -> bool:
        """Return whether the issue still needs this triage: it was not changed or stopped since `read`."""
        job = self.case.record.job
        is_open = job is not None and job.key == assignment.key and job.state in (*UNDER_WAY, "failed")
        return (wants_triage or is_open) and assignment.key == self.case.key and not self.case.is_stopped

    def _record_triage(self, assignment: Assignment, *, is_new: bool) -> None:
        case, result = self.case, self.outputs.result or RunResult()
        job = RecordedJob(state="queued", key=case.key, ticket=self.outputs.ticket)
        if result.findings is None and not (is_new or (case.record.job or job).ticket == job.ticket):
            return  # a later run has taken this job over, and cancelled ours
        case.record_job(job)
        if assignment.waits or result.waits:
            job.state = "waiting"
        elif result.findings:
            verdict = case.verdict_from(result.findings)
            verdict.moved_to_cpu = result.moved_to_cpu
            job.state = "done"
            if not self._accept_if_safe(self._with_follow_ups(verdict, assignment, result)):
                job.state, job.objection = "failed", REFUSED
        elif not self.outputs.is_under_way:
            job.state, job.objection = "failed", result.objection or NO_RESULT

    def _record_follow_up(self, assignment: Assignment) -> None:
        verdict = self.case.record.verdict
        if self.outputs.is_under_way or self.case.is_stopped or not (verdict and verdict.is_whole):
            return
        if verdict.key == assignment.key and verdict.heard < assignment.command_count:
            given_up = self._with_follow_ups(verdict, assignment, RunResult())
            if not self._accept_if_safe(
                self._with_follow_ups(verdict, assignment, self.outputs.result or RunResult())
            ):
                self.case.record.verdict = given_up

    def _with_follow_ups(
        self, verdict: RecordedVerdict, assignment: Assignment, result: RunResult
    ) -> RecordedVerdict:
        """Return the verdict with the follow-ups' results. If the run gave none, mark them as given up."""
        answered = max(0, min(assignment.command_count, len(self.case.accepted)))
        commands = [each for each in self.case.accepted if (each.id or 0) <= answered]
        unanswered_commands = commands if result.followed is None else []
        changes = {
            "heard": answered,
            "followed": result.followed or verdict.followed,
            "given_up": requested_follow_ups(unanswered_commands, verdict.heard),
        }
        return verdict.model_copy(update=changes)

    def _record_recheck(self, assignment: Assignment) -> None:
        case, result = self.case, self.outputs.result
        verdict, checked = case.record.verdict, result.checked if result else None
        if not (verdict and verdict.is_whole and checked and checked.findings):
            return
        if verdict.findings_key != assignment.key or case.command_state.muted:
            return
        if checked.findings.status != verdict.findings.status or not has_a_repro(verdict.findings):
            log.warning("%s: the recheck is refused, as it would change the status.", case.discussion.source)
            return
        transitions = [each for each in checked.findings.turns if each not in verdict.findings.turns]
        if self._accept_if_safe(verdict.model_copy(update={"findings": checked.findings})):
            notice = news_notice(transitions, is_open=case.discussion.issue.state == "open")
            self.news = [notice] if notice and self._is_safe(notice) else []

    def _answer_impossible_follow_ups(self) -> None:
        case, verdict = self.case, self.case.record.verdict
        if verdict and not case.is_under_way and case.awaited and (reason := skip_reason(verdict.findings)):
            verdict.followed = unanswered(case.awaited, verdict.followed, reason)
            verdict.heard = len(case.accepted)

    def _accept_if_safe(self, verdict: RecordedVerdict) -> bool:
        """Record the verdict and return True, unless its comment is unsafe to post.

        The shorter comment that would be left once the issue's text is removed must be safe too.
        """
        case, before = self.case, self.case.record.verdict
        try:
            if verdict.findings.status in ("ignored", "labelled"):
                raise UnsafeTextError("a status that no run gives")
            whole = write_comment(verdict.report, verdict.findings, case.discussion.source, verdict.followed)
            vet(whole, case.tracker.name)
            case.record.verdict = verdict.bare(text_state="removed")
            comment_body(case)
            case.record.verdict = verdict
            case.record.verdict = comment_body(case, SPARE_CHARACTERS)[1].verdict
        except Exception as error:  # forged, inconsistent findings can raise anything while being written up
            why = f"it holds {error}" if isinstance(error, UnsafeTextError) else type(error).__name__
            log.warning("%s: the result is refused: %s", case.discussion.source, why)
            case.record.verdict = before
            return False
        self.verdict = verdict
        return True

    def _is_safe(self, notice: Notice) -> bool:
        try:
            vet(f"{notice.content}\n\n{notice.key}", self.case.tracker.name)
        except UnsafeTextError as error:
            log.warning("%s: the news is refused: it holds %s", self.case.discussion.source, error)
            return False
        return True


def post_results(event: WorkflowEvent, folder: WorkFolder, render: RenderPage, *, is_under_way: bool) -> None:
    work = folder.work()
    # The event names the issue, as the files could be forged. A scheduled run has to take the numbers from
    # the files, so `_post_issue` then writes only to issues that already have our record.
    numbers = list(dict.fromkeys(work.visits)) if event.is_clock else list(filter(None, [event.number]))
    is_watching = event.is_clock and not is_under_way and any(each.watch for each in work.assignments)
    if not (numbers or is_watching):
        print("There is nothing to post.")
        return
    tracker = Tracker(event)
    numbers = numbers[: tracker.settings.recheck_issues]
    results = {} if is_under_way else _load_results(folder, [*numbers, WATCH] if is_watching else numbers)
    remove(folder.artifacts)
    failed = []
    for number in numbers:
        outputs = _outputs_for(work, number, results.get(number), event, is_under_way)
        try:
            recorder = with_retries(partial(_post_issue, number, event, tracker, outputs, set()))
        except (InfrastructureError, UnsafeTextError) as error:
            failed.append(f"#{number}: {error}")
            continue
        if recorder:
            _write_summary_and_artifacts(recorder, folder, render)
    try:
        if is_watching and WATCH in results:
            RegressionFiler(event, tracker).post(results[WATCH])
    except (InfrastructureError, UnsafeTextError) as error:
        failed.append(f"the watched tests: {error}")
    if failed:
        raise InfrastructureError(f"could not post on {'; '.join(failed)}")


def _load_results(folder: WorkFolder, numbers: list[int]) -> dict[int, RunResult]:
    """Load the results, and mask credentials in them.

    Versions that are broken or uninstallable are added to the job's summary. A result that relies on a broken
    version is dropped.
    """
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


def _outputs_for(
    work: ActionWork, number: int, result: RunResult | None, event: WorkflowEvent, is_under_way: bool
) -> StepOutputs:
    fitting = (
        each
        for each in work.assignments
        if each.number == number and (each.kind == "recheck") == event.is_clock
    )
    return StepOutputs(work.ticket, next(fitting, None), result, is_under_way)


def _post_issue(
    number: int, event: WorkflowEvent, tracker: Tracker, outputs: StepOutputs, added_labels: set[str]
) -> ResultRecorder | None:
    discussion = load_discussion(tracker, number, event)
    if discussion is None or (event.is_clock and discussion.stored is None):
        return None
    recorder = ResultRecorder(IssueCase(discussion, event, tracker), outputs)
    recorder.record()
    IssuePublisher(recorder.case, added_labels).publish(recorder.news)
    return recorder


def _write_summary_and_artifacts(recorder: ResultRecorder, folder: WorkFolder, render: RenderPage) -> None:
    """Add the issue's verdict to the job's summary, and write its page, reproducer and trace as artifacts.

    The summary leaves out the script, because it can't be edited if the author later removes that text.
    """
    case, job, verdict = recorder.case, recorder.case.record.job, recorder.verdict
    issue, source = case.discussion.issue, case.discussion.source
    if verdict is None:
        state = f"the latest job is {job.state}" if job else "no job has run"
        add_to_summary(f"### {source}\n\nThere is no new verdict: {state}.")
        print(f"#{issue.number}: {state}.")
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
    issue_folder = folder.artifacts / str(issue.number)
    issue_folder.mkdir(parents=True)
    for name, content in files.items():
        if content:
            (issue_folder / name).write_bytes(content)
