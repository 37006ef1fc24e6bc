"""Plans the Action's run of a repository's watched tests, and files issues for their regressions.

The issues that the Action has filed are its only record of which regressions are already known.
"""

from collections.abc import Iterator
from functools import partial
from itertools import islice

from bot.action.case import IssueCase
from bot.action.publish import SPARE_CHARACTERS, IssuePublisher, comment_body
from bot.action.record import FiledFor, RecordedJob, UnsafeTextError, vet
from bot.action.tracker import Tracker, load_discussion, with_retries
from bot.action.workflow import WATCH, Assignment, RunResult, WorkflowEvent, add_to_summary
from bot.github.thread import key_of
from bot.policy.sweeps import FILED, belongs_to, follow_ups_of_a_filed_issue, issue_text, joined, key_of_issue
from bot.reading.report import Report
from bot.writing.comment import write_comment
from bot.writing.markdown import span
from bot.writing.regression import regression_body, regression_title
from workers.schema.follow_up import FollowUpRequest, FollowUpResult
from workers.schema.sweep import Regression, Watch
from workers.schema.triage import Job

MOST_REMEMBERED = 100  # only the newest filed issues are loaded, as each costs two requests
MOST_FILED_PER_RUN = 20  # a cap, because a stranger's script could have forged the result


def filed_numbers(tracker: Tracker) -> list[int]:
    filed = (issue for issue in tracker.remote.our_issues() if (key_of(issue) or "").startswith(FILED))
    return [issue.number for issue in islice(filed, MOST_REMEMBERED)]


def regression_of(case: IssueCase) -> Regression | None:
    """Return the regression that the bot filed this issue for, with its latest findings, or None."""
    filed, verdict = case.record.filed_for, case.record.verdict
    if not (filed and verdict):
        return None
    job = verdict.job or Job(snippet=None)
    return Regression(job=job, findings=verdict.findings, failures=filed.failures, commit=filed.commit)


def watch_assignment(tracker: Tracker, filed: list[IssueCase]) -> Assignment:
    config = tracker.config
    known = [regression.known for regression in map(regression_of, filed) if regression]
    steps = [step for step in follow_ups_of_a_filed_issue(config.follow_ups) if step != "duplicates"]
    return Assignment(
        kind="watch",
        number=WATCH,
        key="",
        job=Job(snippet=None, matrix=tracker.matrix),
        watch=Watch(tests=config.watch, project=config.project(tracker.name), known=known),
        follow_ups=FollowUpRequest(unasked=steps),
        is_cleared=True,  # the default branch is the maintainers' own code
    )


class RegressionFiler:
    """Files issues for new regressions. Run it after the rechecks, so that a relapse gets no new issue."""

    def __init__(self, event: WorkflowEvent, tracker: Tracker) -> None:
        self._event, self._tracker = event, tracker

    def post(self, result: RunResult) -> None:
        """File the first MOST_FILED_PER_RUN regressions, and list what went wrong in the job's summary.

        If any is unsafe to post, file the rest, then raise UnsafeTextError.
        """
        if result.objection:
            add_to_summary(f"The watched tests could not be run: {span(result.objection, 400)}.")
        checked = result.checked
        if checked is None:
            return
        problems = checked.watch.problems if checked.watch else {}
        for test, why in problems.items():
            add_to_summary(f"Not filed: {span(test)}: {span(why, 400)}.")
        refused = None
        for index, found in enumerate(checked.regressions[:MOST_FILED_PER_RUN]):
            try:
                followed = result.followed_regressions.get(index, FollowUpResult())
                self._vet(found, followed)
                add_to_summary(with_retries(partial(self._file_or_merge, found, followed)))
            except UnsafeTextError as error:
                refused = error
        if refused:
            raise refused

    def _vet(self, found: Regression, followed: FollowUpResult) -> None:
        """Raise UnsafeTextError unless this is a steady failure of our own test, with a safe text."""
        name, test = self._tracker.name, found.findings.test
        if not (found.is_steady and test and test.project.repository == name and found.failures):
            raise UnsafeTextError("a regression that no watched test of this repository has")
        try:
            comment = write_comment(Report(is_compile=True), found.findings, name, followed)
            texts = [regression_title(found), regression_body(found), comment]
        except Exception as error:  # forged, inconsistent findings can raise anything while being written up
            raise UnsafeTextError(f"findings that can't be put into words ({type(error).__name__})") from None
        for text in texts:
            vet(text, name)

    def _file_or_merge(self, found: Regression, followed: FollowUpResult) -> str:
        """File the regression, or add it to a filed issue with the same cause. Return a summary line."""
        tracker, title = self._tracker, span(regression_title(found), 300)
        if tracker.config.shadow or tracker.config_mistake:
            return f"Not filed, as the bot keeps quiet here: {title}."
        for case in self._filed_cases():
            filed = regression_of(case)
            if filed and belongs_to(found, filed):
                case.record.filed_for = FiledFor(failures=joined(filed, found).failures, commit=filed.commit)
                IssuePublisher(case, set()).publish([])
                return f"{title} has the cause of {case.discussion.source}."
        # Look for the issue first: an earlier attempt may have created it although GitHub reported an error.
        issue = tracker.remote.our_issue(key_of_issue(found)) or tracker.remote.file_issue(*issue_text(found))
        # With "opened", a 404 is retried, because GitHub's replicas may not have the new issue yet.
        discussion = load_discussion(tracker, issue.number, WorkflowEvent(action="opened"))
        if discussion:
            self._give_verdict(IssueCase(discussion, self._event, tracker), found, followed)
        return f"Filed {tracker.name}#{issue.number}: {title}."

    def _filed_cases(self) -> Iterator[IssueCase]:
        for number in filed_numbers(self._tracker):
            if discussion := load_discussion(self._tracker, number, self._event):
                yield IssueCase(discussion, self._event, self._tracker)

    def _give_verdict(self, case: IssueCase, found: Regression, followed: FollowUpResult) -> None:
        record = case.record
        case.record_job(RecordedJob(state="done", key=case.key))
        record.filed_for = FiledFor(failures=found.failures, commit=found.commit)
        changes = {"job": found.job, "followed": followed, "is_approved": True}
        record.verdict = case.verdict_from(found.findings).model_copy(update=changes)
        record.verdict = comment_body(case, SPARE_CHARACTERS)[1].verdict
        IssuePublisher(case, set()).publish([])
