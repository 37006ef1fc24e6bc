"""The steps of a follow-up, the quickest first. One that has nothing to give never stops the next."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_args

from workers.environments.mirror import GitError, Mirror
from workers.environments.packages import LIBRARIES
from workers.follow_ups.bisection import bisect_commits
from workers.follow_ups.cause.finding import CauseFinder
from workers.follow_ups.crossings import Crossing, crossings
from workers.follow_ups.duplicates import try_candidate
from workers.follow_ups.minimise.as_test import verified_test
from workers.follow_ups.minimise.search import minimise
from workers.follow_ups.pull_requests import try_pull_request
from workers.follow_ups.suspects import find_suspects, regression_frames
from workers.investigation.resume import ResumedInvestigation, resume
from workers.investigation.trials import TrialPool
from workers.schema.follow_up import (
    DRAFT,
    MOST_PULL_REQUESTS,
    EmptyStepError,
    FollowUp,
    FollowUpRequest,
    FollowUpResult,
    PullRequestAnswer,
    Step,
)
from workers.schema.triage import Findings, Job

MOST_TRIALS = 300  # or commands that are given again and again would outgrow a message
Found = dict[str, Any]  # fields of a Sequel


@dataclass(frozen=True)
class Budgets:
    """In seconds."""

    minimise: float
    cause: float  # for each boundary


def skip_reason(findings: Findings) -> str | None:
    """Why this verdict can have no follow-up at all."""
    if findings.status != "reproduced":
        return "the issue's own script has not shown the failure"
    if findings.measurement:
        return "a cost is judged against other trials on one machine, so no single trial is evidence"
    return "the failure is intermittent, so no single trial is evidence" if findings.failure_rate else None


def could_find_something(step: Step, findings: Findings) -> bool:
    """As far as the verdict tells. Whether a runner has the repository, it doesn't."""
    checks = {
        "cause": _own_crossings,
        "commit": _library_crossings,
        "suspects": regression_frames,
        "upstream": _check_torchs_regression,
    }
    try:
        if step in checks:
            checks[step](findings)
    except EmptyStepError:
        return False
    return not skip_reason(findings)


def unanswered(requested: FollowUpRequest, so_far: FollowUpResult, reason: str) -> FollowUpResult:
    answers = [
        PullRequestAnswer(asked=request, effect="no-answer", reason=reason)
        for request in requested.pull_requests
    ]
    empty = so_far.empty_steps | dict.fromkeys(requested.asked, reason)
    return _with_answers(so_far, answers).model_copy(update={"empty_steps": empty})


def follow_up(
    asked: FollowUp, job: Job, pool: TrialPool, mirrors: Mapping[str, Mirror], budgets: Budgets
) -> FollowUpResult:
    """The pool must begin with the verdict's trials."""
    requested, verdict = asked.wishes, asked.verdict
    if reason := skip_reason(verdict):
        return unanswered(requested, asked.so_far, reason)
    repro = resume(job, verdict, pool, pool.executor)
    # What passes gets past Dynamo, so Inductor should be ready for it.
    repro = replace(repro, trials=replace(repro.trials, failed_in_dynamo=None))
    steps = _Steps(repro, requested, mirrors, budgets, asked.so_far)
    wanted = [step for step in get_args(Step) if step in (*requested.asked, *requested.unasked)]
    for place, step in enumerate(wanted):
        pool.remaining = wanted[place:]
        steps.take(step)
    followed = _with_answers(
        steps.sequel, [try_pull_request(request, repro, mirrors) for request in requested.pull_requests]
    )
    further = [trial for trial in pool.judged()[len(verdict.trials) :] if not trial.form.startswith(DRAFT)]
    return followed.model_copy(
        update={"further_trials": [*asked.so_far.further_trials, *further][-MOST_TRIALS:]}
    )


def _with_answers(followed: FollowUpResult, answers: list[PullRequestAnswer]) -> FollowUpResult:
    latest = {answer.asked: answer for answer in [*followed.pull_requests, *answers]}
    return followed.model_copy(update={"pull_requests": [*latest.values()][-MOST_PULL_REQUESTS:]})


@dataclass
class _Steps:
    repro: ResumedInvestigation
    wishes: FollowUpRequest
    mirrors: Mapping[str, Mirror]
    budgets: Budgets
    sequel: FollowUpResult

    def take(self, step: Step) -> None:
        empty = {name: reason for name, reason in self.sequel.empty_steps.items() if name != step}
        ways = {
            "duplicates": self._duplicates,
            "cause": self._cause,
            "suspects": self._suspects,
            "commit": self._commit,
            "minimise": self._minimise,
            "upstream": self._upstream,
        }
        try:
            found = ways[step]()
        except (EmptyStepError, GitError) as reason:
            found = {}
            empty |= {step: str(reason)} if step in self.wishes.asked else {}
        self.sequel = self.sequel.model_copy(update={**found, "empty_steps": empty})

    def _duplicates(self) -> Found:
        if not self.wishes.relatives:
            self.sequel = self.sequel.model_copy(update={"duplicates": []})
            raise EmptyStepError("no issue that may be named here has the same failure and the same boundary")
        return {"duplicates": [try_candidate(candidate, self.repro) for candidate in self.wishes.relatives]}

    def _cause(self) -> Found:
        found: Found = {"cause": None, "fix": None, "cause_searches": []}
        for crossing in _own_crossings(self.repro.findings):
            cause, search = CauseFinder(crossing, self.repro, self.budgets.cause).find()
            found["cause" if crossing.change == "broke" else "fix"] = cause
            found["cause_searches"].append(search)
        return found

    def _suspects(self) -> Found:
        versions, frames = regression_frames(self.repro.findings)
        if suspects := find_suspects(self._mirror("torch"), versions, frames):
            return {"suspects": suspects}
        raise EmptyStepError(f"no commit between {' and '.join(versions)} touches the traceback's files")

    def _commit(self) -> Found:
        findings = self.repro.findings
        spans = _library_crossings(findings)
        searches = {
            f"the commit of {crossing.package} that {crossing.change} it": partial(
                bisect_commits, crossing, self.repro, self._mirror(crossing.package)
            )
            for crossing in [span for span in spans if span.package in self.mirrors] or spans
        }
        bisections = [*self.repro.trials.pool.side_by_side(searches).values()]
        named = {b.change: b.commit.hash for b in bisections if b.commit and b.package == findings.package}
        is_told = "commit" in self.wishes.asked
        return {
            "bisections": [
                bisection for bisection in bisections if is_told or bisection.commit or bisection.among
            ],
            "first_bad_commit": named.get("broke"),
            "fixed_by_commit": named.get("fixed"),
        }

    def _minimise(self) -> Found:
        script, shrinking = minimise(self.repro, time.monotonic() + self.budgets.minimise)
        test = verified_test(script, self.repro, shrinking)
        return {"minimal": script, "shrinking": shrinking, "minimal_test": test}

    def _upstream(self) -> Found:
        _check_torchs_regression(self.repro.findings)
        if not self.sequel.minimal and "minimise" not in self.sequel.empty_steps:
            self.take("minimise")
        return {"wants_upstream": True}

    def _mirror(self, package: str) -> Mirror:
        if package not in self.mirrors:
            raise EmptyStepError(f"the runner was not given {package}'s repository")
        return self.mirrors[package]


def _own_crossings(findings: Findings) -> list[Crossing]:
    """Those of the package that the verdict names."""
    if own := [crossing for crossing in crossings(findings) if crossing.package == findings.package]:
        return own
    raise EmptyStepError("no release was seen to pass, so there is nothing to search between")


def _library_crossings(findings: Findings) -> list[Crossing]:
    found = crossings(findings)
    if not found:
        raise EmptyStepError("no release was seen to pass, so there is nothing to search between")
    if libraries := [crossing for crossing in found if crossing.package in LIBRARIES]:
        return libraries
    raise EmptyStepError("the boundary is torch's, whose commits need a build, so only `suspects` can be had")


def _check_torchs_regression(findings: Findings) -> None:
    if findings.package != "torch" or not findings.last_good:
        raise EmptyStepError("the verdict is not that torch has regressed")
