"""The step `read`: decides what there is to do. It writes nothing to GitHub, and runs no script.

Hands the repository to `run`, which has no token to fetch it with.
"""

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
from workers.environments.cache_dir import CacheDir
from workers.environments.repositories import MOST_BYTES, GitSource, Repositories
from workers.errors import InfrastructureError, UnusableInputError
from workers.follow_ups.steps import skip_reason
from workers.schema.follow_up import FollowUpRequest
from workers.schema.triage import Job

log = logging.getLogger(__name__)


def hand_over_repository(tracker: Tracker, work: ActionWork, folder: WorkFolder) -> None:
    """Put the recent commits into the folder, and those of standing verdicts, if a test is to be run."""
    runs = [each for each in work.assignments if (each.watch or each.job.test) and not each.waits]
    if not runs:
        return
    tests = [each.findings.test for each in runs if each.findings and each.findings.test]
    with tempfile.TemporaryDirectory() as scratch:
        try:
            address, authorization = with_retries(tracker.remote.git_access)
            source = GitSource(address, (("http.extraHeader", f"Authorization: {authorization}"),))
            mirror = Repositories(CacheDir(Path(scratch), MOST_BYTES), lambda name: source).mirror(
                tracker.name
            )
            mirror.head()
        except (InfrastructureError, UnusableInputError) as error:
            log.error("No test of the repository will run: %s", error)  # the other work needs none of it
            return
        for commit in filter(None, {test.project.commit for test in tests}):
            try:
                mirror.provide(commit)
            except InfrastructureError as error:  # the branch was rewritten
                log.warning("The verdict at commit %s will not be rechecked: %s", commit, error)
        mirror.save_as(folder.repository)


def read_event(event: WorkflowEvent, folder: WorkFolder) -> None:
    work, has_answer, stops = ActionWork(), False, False
    tracker = Tracker(event) if event.is_clock or event.number else None
    if tracker and event.is_clock:
        work = _read_clock(event, tracker)
        has_answer = bool(work.visits) and not work.assignments
    elif tracker and event.number:
        work, has_answer, stops = with_retries(partial(_read_issue, event.number, event, tracker))
    folder.begin(work)
    if tracker:
        hand_over_repository(tracker, work, folder)
    runs = [assignment for assignment in work.assignments if not assignment.waits]
    set_outputs(run=bool(runs), answer=has_answer, stop=stops and not runs)
    for assignment in work.assignments:
        told = "waits for a maintainer" if assignment.waits else "will run"
        subject = "The watched tests" if assignment.watch else f"#{assignment.number}: a {assignment.kind}"
        print(f"{subject} {told}.")
    if not work.assignments:
        print("There is nothing to run.")


def _read_issue(number: int, event: WorkflowEvent, tracker: Tracker) -> tuple[ActionWork, bool, bool]:
    """Return the work, whether there is something to post at once, and whether a run under way should end."""
    discussion = load_discussion(tracker, number, event)
    if discussion is None:
        return ActionWork(), False, True
    case = IssueCase(discussion, event, tracker)
    _tell_of_mistake(tracker)
    wants_triage = case.wants_triage()
    assignment = _triage(case) if wants_triage else _follow_up(case)
    # The first comment waits for the verdict, as a new comment notifies everyone and an edit nobody.
    is_first_run = assignment is not None and not (assignment.waits or discussion.verdict_comment)
    has_answer = _has_news(case) or ((wants_triage or case.wants_follow_up()) and not is_first_run)
    is_halted = case.command_state.halted and any(
        apply_commands([each]).halted for each in case.accepted if each.command in case.new_commands
    )
    work = ActionWork(assignments=[assignment] if assignment else [])
    return work, has_answer, is_halted or (wants_triage and discussion.stored is not None)


def _has_news(case: IssueCase) -> bool:
    """Return whether GitHub lacks a write, whatever runs."""
    discussion = case.discussion
    if case.hearing.notices or case.record != (discussion.stored or IssueRecord()):
        return True
    is_missing = discussion.stored is not None and VERDICT not in discussion.ours
    is_closing = case.record.closing in ("announced", "closing", "closed")
    return (
        is_missing
        or is_closing
        or any(len(posts) > 1 for posts in discussion.ours.values())
        or bool(discussion.stale_replies)
    )


def _triage(case: IssueCase) -> Assignment | None:
    job = case.planned[1]
    if not isinstance(job, Job):
        return None
    is_cleared = case.tracker.trusts_everyone or case.is_approved
    unasked = [step for step in case.tracker.config.follow_ups if step != "duplicates"]
    return Assignment(
        kind="triage",
        number=case.discussion.issue.number,
        key=case.key,
        job=job,
        wishes=_in_this_repository(requested_follow_ups(case.accepted), case).model_copy(
            update={"unasked": unasked}
        ),
        heard=len(case.accepted),
        is_cleared=is_cleared,
        waits=case.tracker.is_self_hosted and not is_cleared,
    )


def _follow_up(case: IssueCase) -> Assignment | None:
    verdict = case.record.verdict
    if not (case.wants_follow_up() and verdict and verdict.job) or skip_reason(verdict.findings):
        return None
    return Assignment(
        kind="follow-up",
        number=case.discussion.issue.number,
        key=verdict.key,
        job=_on_the_verdicts_device(verdict.job, verdict),
        findings=verdict.findings,
        wishes=_in_this_repository(case.awaited, case),
        so_far=verdict.followed,
        heard=len(case.accepted),
        is_cleared=True,  # only maintainers can ask for one, and the comment shows them its script
    )


def _in_this_repository(requested: FollowUpRequest, case: IssueCase) -> FollowUpRequest:
    pull_requests = [request.of(case.tracker.name) for request in requested.pull_requests]
    return requested.model_copy(update={"pull_requests": pull_requests})


def _on_the_verdicts_device(job: Job, verdict: RecordedVerdict) -> Job:
    device = verdict.findings.baseline.device if verdict.findings.baseline else job.matrix.device
    return job.model_copy(update={"matrix": job.matrix.model_copy(update={"device": device})})


def _read_clock(event: WorkflowEvent, tracker: Tracker) -> ActionWork:
    work = ActionWork(matrix=with_retries(lambda: tracker.matrix))
    _tell_of_mistake(tracker)
    if tracker.config_mistake:
        return work
    filed = with_retries(partial(filed_numbers, tracker)) if tracker.config.watch else []
    tonight = with_retries(partial(_tonights_issues, tracker, filed))
    cases = {
        number: case
        for number in dict.fromkeys([*tonight, *filed])
        if (case := with_retries(partial(_recorded_case, number, event, tracker)))
    }
    if tracker.config.watch:
        work.assignments.append(watch_assignment(tracker, [cases[each] for each in filed if each in cases]))
    for number in (number for number in tonight if number in cases):
        if assignment := _recheck(cases[number]):
            work.assignments.append(assignment)
        if assignment or _has_news(cases[number]):
            work.visits.append(number)
    return work


def _tonights_issues(tracker: Tracker, filed: list[int]) -> list[int]:
    """Return the issues that may have been reproduced. If they are too many, the nights take turns."""
    numbers = sorted({issue.number for issue in _labelled_issues(tracker) if issue.comments} | {*filed})
    most, day = tracker.settings.recheck_issues, datetime.now(UTC).toordinal()
    start = day * most % len(numbers) if numbers else 0
    chosen = [*numbers[start:], *numbers[:start]][:most]
    random.Random(day).shuffle(chosen)  # or the same issues would always be cut off by the time limit
    return chosen


def _labelled_issues(tracker: Tracker) -> Iterator[EventIssue]:
    names = tracker.label_names
    label = names.get("reproduced") or names.get("compile")
    yield from tracker.remote.issues("all", [label] if label else [])
    # Expected behaviour has its own label in place of that one, and a later torch may lift the limit.
    if label and names.get("by-design"):
        yield from tracker.remote.issues("all", [names["by-design"]])


def _recorded_case(number: int, event: WorkflowEvent, tracker: Tracker) -> IssueCase | None:
    discussion = load_discussion(tracker, number, event)
    return IssueCase(discussion, event, tracker) if discussion and discussion.stored else None


def _recheck(case: IssueCase) -> Assignment | None:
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
        job=_on_the_verdicts_device(job, verdict),
        findings=verdict.findings,
        is_cleared=is_cleared,
    )


def _tell_of_mistake(tracker: Tracker) -> None:
    if mistake := tracker.config_mistake:
        print(f"::error file={PATH}::The bot runs nothing until this file is fixed: see the job's summary.")
        add_to_summary(f"`{PATH}` has a mistake, {span(mistake, 400)}.")
