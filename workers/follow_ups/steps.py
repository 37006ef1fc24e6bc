"""The steps of a follow-up, the quickest first. One that has nothing to give never stops the next."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_args

from workers.environments.mirror import GitError, Mirror
from workers.follow_ups.cause.finding import CauseFinder
from workers.follow_ups.commits import TorchCommitSearch, bisect_commits
from workers.follow_ups.duplicates import try_candidate
from workers.follow_ups.minimise.as_test import verified_test
from workers.follow_ups.minimise.search import minimise
from workers.follow_ups.overlays import Crossing, crossings
from workers.follow_ups.pull_requests import try_pull_request
from workers.schema.follow_up import (
    DRAFT,
    MOST_PULL_REQUESTS,
    Bisection,
    EmptyStepError,
    FollowUp,
    FollowUpRequest,
    FollowUpResult,
    PullRequestAnswer,
    Step,
    Suspect,
)
from workers.schema.sweep import has_a_repro
from workers.schema.triage import Findings, Job
from workers.search.resume import ResumedInvestigation, resume
from workers.search.trials import TrialPool

MOST_TRIALS = 300  # or commands that are given again and again would outgrow a message
Found = dict[str, Any]  # fields of a Sequel


@dataclass(frozen=True)
class Budgets:
    """In seconds."""

    minimise: float
    cause: float  # for each boundary


def skip_reason(findings: Findings) -> str | None:
    """Why this verdict can have no follow-up at all."""
    if not has_a_repro(findings):
        return "the issue's own script has not shown the failure"
    if findings.measurement:
        return "a cost is judged against other trials on one machine, so no single trial is evidence"
    return "the failure is intermittent, so no single trial is evidence" if findings.failure_rate else None


def could_find_something(step: Step, findings: Findings) -> bool:
    """As far as the verdict tells. Whether a runner has the repository, it doesn't."""
    checks = {
        "cause": _own_crossings,
        "commit": _crossings,
        "suspects": _torch_crossings,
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
    in_torch: list[tuple[Bisection, list[Suspect]]] | None = None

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
        mirror, spans = self._mirror("torch"), _torch_crossings(self.repro.findings)
        if self.in_torch is None:  # `commit` asks for the same
            if not self.sequel.cause_searches and self.repro.findings.package == "torch":
                self.take("cause")
            causes = {"broke": self.sequel.cause, "fixed": self.sequel.fix}
            causes = {change: cause for change, cause in causes.items() if cause and cause.package == "torch"}
            self.in_torch = [
                TorchCommitSearch(span, self.repro, mirror, self.budgets.cause).find(causes.get(span.change))
                for span in spans
            ]
        suspects = [suspect for _, suspects in self.in_torch for suspect in suspects]
        return self._with_bisections([bisection for bisection, _ in self.in_torch]) | {"suspects": suspects}

    def _commit(self) -> Found:
        spans = _crossings(self.repro.findings)
        spans = [span for span in spans if span.package in self.mirrors] or spans
        if any(span.package == "torch" for span in spans):
            self.sequel = self.sequel.model_copy(update=self._suspects())
        searches = {
            f"the commit of {crossing.package} that {crossing.change} it": partial(
                bisect_commits, crossing, self.repro, self._mirror(crossing.package)
            )
            for crossing in spans
            if crossing.package != "torch"
        }
        return self._with_bisections([*self.repro.trials.pool.side_by_side(searches).values()])

    def _with_bisections(self, new: list[Bisection]) -> Found:
        is_told = bool({"commit", "suspects"} & {*self.wishes.asked})
        latest = {(each.package, each.change): each for each in [*self.sequel.bisections, *new]}
        bisections = [each for each in latest.values() if is_told or each.commit or each.among]
        package = self.repro.findings.package
        named = {
            each.change: each.commit.hash for each in bisections if each.commit and each.package == package
        }
        return {
            "bisections": bisections,
            "first_bad_commit": named.get("broke"),
            "fixed_by_commit": named.get("fixed"),
        }

    def _minimise(self) -> Found:
        if self.repro.job.test:
            raise EmptyStepError("a project's test can't be shrunk, as it is more than one file")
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


def _crossings(findings: Findings, package: str | None = None) -> list[Crossing]:
    if found := [crossing for crossing in crossings(findings) if package in (None, crossing.package)]:
        return found
    which = f"release of {package}" if package else "release"
    raise EmptyStepError(f"no {which} was seen to pass, so there is nothing to search between")


def _own_crossings(findings: Findings) -> list[Crossing]:
    """Those of the package that the verdict names."""
    return _crossings(findings, findings.package)


def _torch_crossings(findings: Findings) -> list[Crossing]:
    return _crossings(findings, "torch")


def _check_torchs_regression(findings: Findings) -> None:
    if findings.status != "reproduced" or findings.package != "torch" or not findings.last_good:
        raise EmptyStepError("the verdict is not that torch has regressed")
