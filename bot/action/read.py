"""The Action's step `read`: decides what to run. It writes nothing to GitHub, and runs no script."""

import logging
import random
import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from bot.action.case import IssueCase
from bot.action.record import IssueRecord, RecordedVerdict
from bot.action.tracker import Tracker, load_discussion, with_retries
from bot.action.watch import filed_numbers, watch_assignment
from bot.action.workflow import ActionWork, Assignment, WorkflowEvent, WorkFolder, add_to_summary, set_outputs
from bot.commands.state import apply_commands, requested_follow_ups
from bot.github.events import EventIssue
from bot.github.thread import VERDICT
from bot.repository_config import PATH
from bot.writing.markdown import span
from workers.environments.disk_cache import CacheDir
from workers.environments.repositories import MOST_BYTES, GitSource, Repositories
from workers.errors import InfrastructureError, UnusableInputError
from workers.follow_ups.steps import skip_reason
from workers.schema.follow_up import FollowUpRequest
from workers.schema.triage import Job

log = logging.getLogger(__name__)


def read_event(event: WorkflowEvent, folder: WorkFolder) -> None:
    """Write the event's assignments to the folder, and set the step's outputs `run`, `answer` and `stop`."""
    work, has_answer, stops = ActionWork(), False, False
    tracker = Tracker(event) if event.is_clock or event.number else None
    if tracker and event.is_clock:
        work = _read_clock(event, tracker)
        has_answer = bool(work.visits) and not work.assignments
    elif tracker and event.number:
        work, has_answer, stops = with_retries(partial(_read_issue, event.number, event, tracker))
    folder.begin(work)
    if tracker:
        copy_repository_for_run(tracker, work, folder)
    runs = [assignment for assignment in work.assignments if not assignment.waits]
    set_outputs(run=bool(runs), answer=has_answer, stop=stops and not runs)
    for assignment in work.assignments:
        state = "waits for a maintainer" if assignment.waits else "will run"
        subject = "The watched tests" if assignment.watch else f"#{assignment.number}: a {assignment.kind}"
        print(f"{subject} {state}.")
    if not work.assignments:
        print("There is nothing to run.")


def _read_issue(number: int, event: WorkflowEvent, tracker: Tracker) -> tuple[ActionWork, bool, bool]:
    """Return an issue's work, whether to post before the run ends, and whether to stop an earlier run."""
    discussion = load_discussion(tracker, number, event)
    if discussion is None:
        return ActionWork(), False, True
    case = IssueCase(discussion, event, tracker)
    _report_config_mistake(tracker)
    wants_triage = case.wants_triage()
    assignment = _triage_assignment(case) if wants_triage else _follow_up_assignment(case)
    # Hold the first comment until the verdict, because a later edit would notify nobody.
    is_first_run = assignment is not None and not (assignment.waits or discussion.verdict_comment)
    has_answer = _needs_a_write(case) or ((wants_triage or case.wants_follow_up()) and not is_first_run)
    is_halted = case.command_state.halted and any(
        apply_commands([each]).halted for each in case.accepted if each.command in case.new_commands
    )
    work = ActionWork(assignments=[assignment] if assignment else [])
    return work, has_answer, is_halted or (wants_triage and discussion.stored is not None)


def _needs_a_write(case: IssueCase) -> bool:
    """Return whether the bot has something to post, edit or delete on the issue, even if no job runs."""
    discussion = case.discussion
    if case.collected.notices or case.record != (discussion.stored or IssueRecord()):
        return True
    is_missing = discussion.stored is not None and VERDICT not in discussion.ours
    is_closing = case.record.closing in ("announced", "closing", "closed")
    return (
        is_missing
        or is_closing
        or any(len(posts) > 1 for posts in discussion.ours.values())
        or bool(discussion.stale_replies)
    )


def _triage_assignment(case: IssueCase) -> Assignment | None:
    job = case.planned[1]
    if not isinstance(job, Job):
        return None
    is_cleared = case.tracker.trusts_everyone or case.is_approved
    unasked = [step for step in case.tracker.config.follow_ups if step != "duplicates"]
    requested = _in_this_repository(requested_follow_ups(case.accepted), case)
    return Assignment(
        kind="triage",
        number=case.discussion.issue.number,
        key=case.key,
        job=job,
        follow_ups=requested.model_copy(update={"unasked": unasked}),
        command_count=len(case.accepted),
        is_cleared=is_cleared,
        waits=case.tracker.is_self_hosted and not is_cleared,
    )


def _follow_up_assignment(case: IssueCase) -> Assignment | None:
    verdict = case.record.verdict
    if not (case.wants_follow_up() and verdict and verdict.job) or skip_reason(verdict.findings):
        return None
    return Assignment(
        kind="follow-up",
        number=case.discussion.issue.number,
        key=verdict.key,
        job=_on_baseline_device(verdict.job, verdict),
        findings=verdict.findings,
        follow_ups=_in_this_repository(case.awaited, case),
        so_far=verdict.followed,
        command_count=len(case.accepted),
        is_cleared=True,  # only maintainers can ask for a follow-up, and the comment shows them the script
    )


def _in_this_repository(requested: FollowUpRequest, case: IssueCase) -> FollowUpRequest:
    """Return the request, with pull requests that name no repository resolved to the workflow's own."""
    pull_requests = [request.of(case.tracker.name) for request in requested.pull_requests]
    return requested.model_copy(update={"pull_requests": pull_requests})


def _on_baseline_device(job: Job, verdict: RecordedVerdict) -> Job:
    device = verdict.findings.baseline.device if verdict.findings.baseline else job.matrix.device
    return job.model_copy(update={"matrix": job.matrix.model_copy(update={"device": device})})


def _read_clock(event: WorkflowEvent, tracker: Tracker) -> ActionWork:
    """Return the work of a scheduled run: the watched tests, and the issues to recheck."""
    work = ActionWork(matrix=with_retries(lambda: tracker.matrix))
    _report_config_mistake(tracker)
    if tracker.config_mistake:
        return work
    filed = with_retries(partial(filed_numbers, tracker)) if tracker.config.watch else []
    tonight = with_retries(partial(_issues_to_recheck, tracker, filed))
    cases = {
        number: case
        for number in dict.fromkeys([*tonight, *filed])
        if (case := with_retries(partial(_recorded_case, number, event, tracker)))
    }
    if tracker.config.watch:
        work.assignments.append(watch_assignment(tracker, [cases[each] for each in filed if each in cases]))
    for number in (number for number in tonight if number in cases):
        if assignment := _recheck_assignment(cases[number]):
            work.assignments.append(assignment)
        if assignment or _needs_a_write(cases[number]):
            work.visits.append(number)
    return work


def _issues_to_recheck(tracker: Tracker, filed: list[int]) -> list[int]:
    """Return today's batch of the labelled and the `filed` issues, at most `recheck_issues`, shuffled."""
    numbers = sorted({issue.number for issue in _labelled_issues(tracker) if issue.comments} | {*filed})
    most, day = tracker.settings.recheck_issues, datetime.now(UTC).toordinal()
    start = day * most % len(numbers) if numbers else 0
    chosen = [*numbers[start:], *numbers[:start]][:most]
    random.Random(day).shuffle(chosen)  # so that the time limit doesn't always cut off the same issues
    return chosen


def _labelled_issues(tracker: Tracker) -> Iterator[EventIssue]:
    names = tracker.label_names
    label = names.get("reproduced") or names.get("compile")
    yield from tracker.remote.issues("all", [label] if label else [])
    # Expected behaviour is not labelled as reproduced. Recheck it too, as a later torch may lift the limit.
    if label and names.get("by-design"):
        yield from tracker.remote.issues("all", [names["by-design"]])


def _recorded_case(number: int, event: WorkflowEvent, tracker: Tracker) -> IssueCase | None:
    discussion = load_discussion(tracker, number, event)
    return IssueCase(discussion, event, tracker) if discussion and discussion.stored else None


def _recheck_assignment(case: IssueCase) -> Assignment | None:
    verdict, state = case.record.verdict, case.command_state
    if not (verdict and verdict.job and verdict.is_whole) or skip_reason(verdict.findings):
        return None
    is_cleared = case.tracker.trusts_everyone or verdict.is_approved
    is_replaced = case.record.job is not None and case.record.job.state == "queued"
    if state.muted or state.retracted or is_replaced or (case.tracker.is_self_hosted and not is_cleared):
        return None
    job = verdict.job.model_copy(update={"matrix": state.matrix(case.tracker.matrix)})
    return Assignment(
        kind="recheck",
        number=case.discussion.issue.number,
        key=verdict.findings_key,
        job=_on_baseline_device(job, verdict),
        findings=verdict.findings,
        is_cleared=is_cleared,
    )


def copy_repository_for_run(tracker: Tracker, work: ActionWork, folder: WorkFolder) -> None:
    """Copy the git repository into the folder if any of its tests will run, because `run` has no token.

    The copy has the recent commits, and those of the verdicts to recheck. A failed fetch is only logged.
    """
    runs = [each for each in work.assignments if (each.watch or each.job.test) and not each.waits]
    if not runs:
        return
    tests = [each.findings.test for each in runs if each.findings and each.findings.test]
    with tempfile.TemporaryDirectory() as scratch:
        try:
            address, authorization = with_retries(tracker.remote.git_access)
            source = GitSource(address, (("http.extraHeader", f"Authorization: {authorization}"),))
            repositories = Repositories(CacheDir(Path(scratch), MOST_BYTES), lambda name: source)
            mirror = repositories.mirror(tracker.name)
            mirror.head()
        except (InfrastructureError, UnusableInputError) as error:
            log.error("No test of the repository will run: %s", error)  # issues' scripts can still run
            return
        for commit in filter(None, {test.project.commit for test in tests}):
            try:
                mirror.provide(commit)
            except InfrastructureError as error:  # the branch was rewritten
                log.warning("The verdict at commit %s will not be rechecked: %s", commit, error)
        mirror.save_as(folder.repository)


def _report_config_mistake(tracker: Tracker) -> None:
    if mistake := tracker.config_mistake:
        print(f"::error file={PATH}::The bot runs nothing until this file is fixed: see the job's summary.")
        add_to_summary(f"`{PATH}` has a mistake, {span(mistake, 400)}.")
