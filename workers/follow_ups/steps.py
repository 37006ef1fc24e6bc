"""Runs the steps of a follow-up, the quickest first. A step that finds nothing doesn't stop the next."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

from workers.environments.mirror import GitError, Mirror
from workers.follow_ups.cause.finding import CauseFinder
from workers.follow_ups.commits import TorchCommitSearch, bisect_commits
from workers.follow_ups.duplicates import try_candidate
from workers.follow_ups.minimise.as_test import verified_test
from workers.follow_ups.minimise.search import minimise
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
from workers.search.resume import Crossing, ResumedInvestigation, crossings, resume, with_inductor_ready
from workers.search.trials import TrialPool

MOST_TRIALS = 300  # limits the size of the result when commands are repeated many times
Found = dict[str, Any]  # fields of a FollowUpResult


@dataclass(frozen=True)
class Budgets:
    """The time limits of the slow steps, in seconds."""

    minimise: float
    cause: float  # for each boundary


def skip_reason(findings: Findings) -> str | None:
    """Return why no follow-up can run on this verdict, or None if one can."""
    if not has_a_repro(findings):
        return "the issue's own script has not shown the failure"
    if findings.measurement:
        return "time and memory are judged by comparing several trials, so no single trial is evidence"
    return "the failure is intermittent, so no single trial is evidence" if findings.failure_rate else None


def could_find_something(step: Step, findings: Findings) -> bool:
    """Return whether the verdict gives a step anything to work on. A runner may still lack the repository."""
    if skip_reason(findings):
        return False
    packages = {crossing.package for crossing in crossings(findings)}
    is_possible = {
        "cause": findings.package in packages,
        "commit": bool(packages),
        "suspects": "torch" in packages,
        "upstream": _is_torch_regression(findings),
    }
    return is_possible.get(step, True)


def unanswered(requested: FollowUpRequest, so_far: FollowUpResult, reason: str) -> FollowUpResult:
    """Return `so_far`, with `reason` as the answer to each step and pull request that was asked for."""
    answers = [
        PullRequestAnswer(asked=request, effect="no-answer", reason=reason)
        for request in requested.pull_requests
    ]
    empty = so_far.empty_steps | dict.fromkeys(requested.asked, reason)
    return _with_answers(so_far, answers).model_copy(update={"empty_steps": empty})


def follow_up(
    asked: FollowUp, job: Job, pool: TrialPool, mirrors: Mapping[str, Mirror], budgets: Budgets
) -> FollowUpResult:
    """Run the requested steps and pull requests. The pool must start with the verdict's trials."""
    requested, verdict = asked.request, asked.verdict
    if reason := skip_reason(verdict):
        return unanswered(requested, asked.so_far, reason)
    repro = with_inductor_ready(resume(job, verdict, pool, pool.executor))
    steps = _Steps(repro, requested, mirrors, budgets, asked.so_far)
    wanted = [step for step in get_args(Step) if step in (*requested.asked, *requested.unasked)]
    for index, step in enumerate(wanted):
        pool.remaining = wanted[index:]
        steps.run(step)
    answers = [try_pull_request(request, repro, mirrors) for request in requested.pull_requests]
    further = [trial for trial in pool.judged()[len(verdict.trials) :] if not trial.form.startswith(DRAFT)]
    kept = [*asked.so_far.further_trials, *further][-MOST_TRIALS:]
    return _with_answers(steps.result, answers).model_copy(update={"further_trials": kept})


def _with_answers(result: FollowUpResult, answers: list[PullRequestAnswer]) -> FollowUpResult:
    latest = {answer.asked: answer for answer in [*result.pull_requests, *answers]}
    return result.model_copy(update={"pull_requests": [*latest.values()][-MOST_PULL_REQUESTS:]})


@dataclass
class _Steps:
    repro: ResumedInvestigation
    request: FollowUpRequest
    mirrors: Mapping[str, Mirror]
    budgets: Budgets
    result: FollowUpResult
    torch_searches: list[tuple[Bisection, list[Suspect]]] | None = None

    def run(self, step: Step) -> None:
        """Run one step, and add to `result` what it found or why it found nothing."""
        empty = {name: reason for name, reason in self.result.empty_steps.items() if name != step}
        methods = {
            "duplicates": self._duplicates,
            "cause": self._cause,
            "suspects": self._suspects,
            "commit": self._commit,
            "minimise": self._minimise,
            "upstream": self._upstream,
        }
        try:
            found = methods[step]()
        except (EmptyStepError, GitError) as reason:
            found = {}
            if step in self.request.asked:
                empty[step] = str(reason)
        self.result = self.result.model_copy(update={**found, "empty_steps": empty})

    def _duplicates(self) -> Found:
        if not self.request.relatives:
            self.result = self.result.model_copy(update={"duplicates": []})
            raise EmptyStepError("no issue that may be named here has the same failure and the same boundary")
        return {"duplicates": [try_candidate(candidate, self.repro) for candidate in self.request.relatives]}

    def _cause(self) -> Found:
        found: Found = {"cause": None, "fix": None, "cause_searches": []}
        for crossing in self._crossings(self.repro.findings.package):
            cause, search = CauseFinder(crossing, self.repro, self.budgets.cause).find()
            found["cause" if crossing.change == "broke" else "fix"] = cause
            found["cause_searches"].append(search)
        return found

    def _suspects(self) -> Found:
        mirror, boundaries = self._mirror("torch"), self._crossings("torch")
        if self.torch_searches is None:  # the steps `suspects` and `commit` share one search
            if not self.result.cause_searches and self.repro.findings.package == "torch":
                self.run("cause")
            causes = {"broke": self.result.cause, "fixed": self.result.fix}
            causes = {change: cause for change, cause in causes.items() if cause and cause.package == "torch"}
            self.torch_searches = [
                TorchCommitSearch(each, self.repro, mirror, self.budgets.cause).find(causes.get(each.change))
                for each in boundaries
            ]
        suspects = [suspect for _, suspects in self.torch_searches for suspect in suspects]
        return self._with_bisections([bisection for bisection, _ in self.torch_searches]) | {
            "suspects": suspects
        }

    def _commit(self) -> Found:
        boundaries = self._crossings()
        boundaries = [each for each in boundaries if each.package in self.mirrors] or boundaries
        if any(each.package == "torch" for each in boundaries):
            self.result = self.result.model_copy(update=self._suspects())
        searches = {
            f"the commit of {crossing.package} that {crossing.change} it": partial(
                bisect_commits, crossing, self.repro, self._mirror(crossing.package)
            )
            for crossing in boundaries
            if crossing.package != "torch"
        }
        return self._with_bisections([*self.repro.trials.pool.side_by_side(searches).values()])

    def _with_bisections(self, new: list[Bisection]) -> Found:
        # A search that found nothing is reported only if someone asked for it.
        was_asked = bool({"commit", "suspects"} & {*self.request.asked})
        latest = {(each.package, each.change): each for each in [*self.result.bisections, *new]}
        bisections = [each for each in latest.values() if was_asked or each.commit or each.among]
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
        if not _is_torch_regression(self.repro.findings):
            raise EmptyStepError("the verdict is not that torch has regressed")
        if not self.result.minimal and "minimise" not in self.result.empty_steps:
            self.run("minimise")
        return {"wants_upstream": True}

    def _mirror(self, package: str) -> Mirror:
        if package not in self.mirrors:
            raise EmptyStepError(f"the runner was not given {package}'s repository")
        return self.mirrors[package]

    def _crossings(self, package: str | None = None) -> list[Crossing]:
        if found := [each for each in crossings(self.repro.findings) if package in (None, each.package)]:
            return found
        which = f"release of {package}" if package else "release"
        raise EmptyStepError(f"no {which} was seen to pass, so there is nothing to search between")


def _is_torch_regression(findings: Findings) -> bool:
    return findings.status == "reproduced" and findings.package == "torch" and bool(findings.last_good)
