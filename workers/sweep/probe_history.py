"""Tries a probe on each new version, one package at a time from where it last passed."""

from dataclasses import replace

from packaging.version import Version

from workers.environments.packages import LIBRARIES
from workers.environments.releases import Release
from workers.schema.channels import channel_of
from workers.schema.sweep import BrokenVersion, CheckResult, ProbeState, Regression, VersionResult
from workers.schema.triage import Cell, Job, ReportedEnvironment, ReportedFailure, Trial
from workers.script.variants import script_variants
from workers.search.examine import examine
from workers.search.plan import make_plan
from workers.search.reproduce import Reproduction
from workers.search.trials import TrialPool, VariantTrials
from workers.sweep.executor import ANY_FAILURE, SweepExecutor
from workers.sweep.spans import between, plan_over, python_for, release_in
from workers.verdict.evidence import CandidateFailure
from workers.verdict.failure import Failure
from workers.verdict.same_failure import same_bug

MOST_REPORTED = 10


class ProbeRecheck:
    def __init__(self, job: Job, watch: ProbeState, pool: TrialPool, executor: SweepExecutor) -> None:
        self._job, self._night = job, executor
        self._plan = make_plan(job.snippet or "", job, executor)
        self._trials = VariantTrials(
            pool, next(script_variants(job.snippet or "", job, executor.has_weights_for)), {}, ANY_FAILURE
        )
        if watch.good and (watch.good.device, {*watch.good.packages}) != (
            job.matrix.device,
            {*self._plan.allowed},
        ):
            watch = ProbeState()  # the operator has changed the matrix
        self._good, self._start, self._hindrance = watch.good, watch.start, watch.hindrance
        self._seen, self._reported = dict(watch.seen), list(watch.reported)
        self._sightings: list[VersionResult] = []
        self._faults: list[BrokenVersion] = []
        self._regressions: list[Regression] = []

    def run(self) -> CheckResult:
        if not self._good:
            self._look_for_a_first_pass()
        # What a library builds on goes before it.
        for package in [name for name in ("torch", *LIBRARIES[::-1]) if name in self._plan.allowed]:
            self._follow(package, self._plan.allowed[package])
        for package in self._plan.allowed if self._good else []:
            self._follow(package, self._night.unreleased(package, self._plan, self._job.matrix))
        return CheckResult(
            sightings=self._sightings,
            faults=self._faults,
            regressions=self._regressions,
            watch=ProbeState(
                good=self._good,
                start=self._start,
                hindrance=self._hindrance,
                seen=self._seen,
                reported=self._reported[-MOST_REPORTED:],
            ),
        )

    def _look_for_a_first_pass(self) -> None:
        """In the newest torch and main library, with the other libraries of that one's date."""
        plan = self._plan
        newest = {name: releases[-1] for name, releases in plan.allowed.items()}
        python = python_for([*newest.values()], plan.pythons[0], plan) or plan.pythons[0]
        main = next(iter(plan.imported), "torch")
        pins = {name: release for name, release in newest.items() if name != main}
        cell = replace(plan, package=main, pins=pins).dated_cell(newest[main].version, python)
        if cell == self._start:
            return
        trial = self._try(cell)
        if trial.outcome == "good":
            self._good, self._hindrance = cell, None
            return
        failure = ANY_FAILURE.bug_in(trial.observation)
        self._hindrance = f"{cell}: {failure.error.type if failure and failure.error else trial.why}"
        if trial.seconds:  # or else it never ran, and may another night
            self._start = cell

    def _follow(self, package: str, track: list[Release]) -> None:
        good = self._good
        if not (good and track and self._is_new(package, track[-1].version, good)):
            return
        release, version = track[-1], track[-1].version
        needed = [release, *(release_in(good, name, self._night) for name in good.packages)]
        python = python_for(needed, good.python, self._plan)
        if not python:
            return
        before = good.model_copy(update={"python": python})
        trial = self._try(before.with_release(package, version))
        if fault := trial.outcome != "good" and self._night.fault_in(package, trial, good):
            self._faults.append(fault)
            return
        others = [tried for tried in self._seen.get(package, []) if channel_of(tried) != channel_of(version)]
        self._seen[package] = [*others, version]
        failure = ANY_FAILURE.bug_in(trial.observation)
        is_known = failure is not None and self._was_reported(failure)
        self._sightings.append(
            VersionResult(
                package=package, version=version, before="bad" if is_known else "good", outcome=trial.outcome
            )
        )
        if trial.outcome == "good" and channel_of(version) == "release":
            self._good = trial.cell
        elif failure and not is_known:
            span = [
                release_in(good, package, self._night),
                *between(track, good.packages[package], version),
                release,
            ]
            self._bisect(package, span, trial, failure)

    def _is_new(self, package: str, version: str, good: Cell) -> bool:
        return (
            Version(version) > Version(good.packages[package])
            and version not in self._seen.get(package, [])
            and (package, version) not in self._night.broken
        )

    def _try(self, cell: Cell) -> Trial:
        return self._trials.trial(cell, None, self._trials.start(cell).result())

    def _was_reported(self, failure: Failure) -> bool:
        reported = (
            failure for trial in self._reported for failure in ANY_FAILURE.failures(trial.observation)
        )
        return any(same_bug(failure, earlier) for earlier in reported)

    def _bisect(self, package: str, span: list[Release], trial: Trial, failure: Failure) -> None:
        new = [trial.packages[package]]
        plan = plan_over(span, package, trial.cell, self._plan, self._night)
        plan = replace(plan, pythons=[trial.python], starts=new, reporters=new, near=new, pins_by_start={})
        # The probe's own trial is the report.
        job = self._job.model_copy(
            update={"environment": _environment(trial), "failure": _as_reported(failure)}
        )
        trials, form = replace(self._trials), self._trials.form
        search = Reproduction(job, plan, trials)
        findings = examine(
            search, search.run_from(CandidateFailure(trial.cell, 0, failure, trial.observation, trial.cell))
        )
        if not findings.last_good:  # the rules of the verdict didn't bear it out
            return
        self._reported.append(trial)
        are_neighbours = channel_of(findings.last_good) == channel_of(trial.packages[package])
        described = {
            "first_bad": findings.first_bad if are_neighbours else None,
            "script": form.script,
            "form": form.name,
            "models": form.models,
            "changes": trial.observation.eager.stand_ins if trial.observation.eager else [],
            "trials": trials.pool.judged(),
        }
        self._regressions.append(Regression(job=job, findings=findings.model_copy(update=described)))


def _environment(cell: Cell) -> ReportedEnvironment:
    libraries = {name: version for name, version in cell.packages.items() if name != "torch"}
    return ReportedEnvironment(torch=cell.packages["torch"], python=cell.python, packages=libraries)


def _as_reported(failure: Failure) -> ReportedFailure:
    if failure.kind != "error" or not failure.error:
        return ReportedFailure(kind=failure.kind)
    error = failure.error
    return ReportedFailure(type=error.type, message=error.message, raised_in=error.raised_in)
