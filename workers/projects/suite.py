"""Finds out whether a project can move to a release of torch: which of its tests break, and why."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from packaging.version import Version

from workers.projects.failing_tests import FailingTest, FailureInvestigator
from workers.projects.survey import OUTCOMES, WHOLE, SurveyResult, cell_for, lies_in, survey
from workers.schema.observation import Observation, ResultOfTest, Survey
from workers.schema.reasons import Reason
from workers.schema.suite import Standing, Suite, SuiteEntry
from workers.schema.triage import Findings, Job, Progress, Trial
from workers.search.executor import TrialExecutor
from workers.search.investigate import investigate
from workers.search.plan import make_plan
from workers.search.trials import TrialPool
from workers.verdict import gate

FAILING = ("failed", "timed-out")


class NotRunError(Exception):
    """Raised if the newest release could not run all of the tests."""

    def __init__(self, why: Reason, details: str | None) -> None:
        self.why, self.details = why, details


@dataclass
class SuiteCheck:
    job: Job  # a completed job whose test selects the whole suite
    executor: TrialExecutor
    narrowed: Callable[[Job, str], Job]  # returns the job for one test of the suite
    on_progress: Callable[[Progress], None]
    surveys: list[SurveyResult] = field(default_factory=list)  # the newest release first

    def run(self) -> Suite:
        """Run the suite, investigate its failures, and return a report. May raise NotRunError."""
        self._survey()
        tests = self._tests()
        failing = [self._as_failing(test, each) for test in tests if (each := self._newest_failing(test))]
        groups = FailureInvestigator(self.executor, self._investigate, self.on_progress).investigate(failing)
        entries = {test: self._without_a_failure(test) for test in tests}
        groups.sort(key=lambda group: (not group[0].findings.reproducer, -len(group)))
        for number, group in enumerate(groups, start=1):
            for member in group:
                entry = self._with_verdict(member.job, member.findings, number)
                entries[entry.id] = entry
        newest = self.surveys[0]
        listed = {*entries, *_parents_of_tests(list(newest.results), tests)}
        others = (each.outcome for name, each in newest.results.items() if name not in listed)
        return Suite(torch=newest.cell.packages["torch"], entries=[*entries.values()], others=Counter(others))

    def _survey(self) -> None:
        """Run all tests on the newest release, and some of them again on older releases.

        If the matrix names releases of torch, each runs the tests that compile or don't pass. Otherwise the
        previous minor release runs the tests that failed before they compiled anything.
        """
        plan = make_plan(self.job.snippet or "", self.job, self.executor)
        latest, *older = [release.version for release in reversed(plan.allowed["torch"])]
        with TrialPool(self.executor, self.on_progress) as pool:
            newest = survey(self.job, cell_for(self.job, self.executor, latest), pool)
            self.surveys = [newest]
            _raise_if_not_run(newest)
            results = newest.results.values()
            if "torch" in self.job.matrix.versions:
                wanted = [each.id for each in results if each.compiles or each.outcome != "passed"]
            else:
                # A test that fails before it compiles may still be a compile test. An older release can tell.
                wanted = [each.id for each in results if each.outcome in FAILING and not each.compiles]
                minor = Version(latest).release[:2]
                older = [each for each in older if Version(each).release[:2] < minor][:1]
            if not wanted:
                return
            for version in older:
                cell = cell_for(self.job, self.executor, version)
                self.surveys.append(survey(self.job, cell, pool, None if WHOLE in wanted else wanted))

    def _tests(self) -> list[str]:
        """Return the tests that compile something or have broken, and the files that fail to load."""
        ids = list(dict.fromkeys(test for each in self.surveys for test in each.results))
        parents = _parents_of_tests(ids, ids)
        every_result = (result for each in self.surveys for result in each.results.values())
        compiling = {result.id.partition("::")[0] for result in every_result if result.compiles}

        def matters(test: str) -> bool:
            results = [result for each in self.surveys if (result := each.result_for(test))]
            is_unloadable = "::" not in test and results[0].outcome in FAILING
            # A skipped test had no chance to compile, so go by the other tests in its file.
            may_compile = results[0].outcome == "skipped" and test.partition("::")[0] in compiling
            compiles = may_compile or any(result.compiles for result in results)
            return is_unloadable or self._has_broken(test) or compiles

        return [test for test in ids if test not in parents and matters(test)]

    def _has_broken(self, test: str) -> bool:
        newest, *earlier = (each.outcome_of(test) for each in self.surveys)
        return newest in FAILING and "passed" in earlier

    def _newest_failing(self, test: str) -> SurveyResult | None:
        return next((each for each in self.surveys if each.outcome_of(test) == "failed"), None)

    def _as_failing(self, test: str, surveyed: SurveyResult) -> FailingTest:
        job = self.narrowed(self.job, test)
        environment = job.environment.model_copy(update={"torch": surveyed.cell.packages["torch"]})
        return FailingTest(job.model_copy(update={"environment": environment}), surveyed.cell)

    def _investigate(self, job: Job) -> Findings:
        return investigate(job, self.executor, self.on_progress)

    def _without_a_failure(self, test: str) -> SuiteEntry:
        job = self.narrowed(self.job, test)
        result = self.surveys[0].result_for(test) or ResultOfTest(id=test, outcome="skipped")
        standings: dict[str, Standing] = {"passed": "passes", "skipped": "skipped"}
        standing = "breaks" if self._has_broken(test) else standings.get(result.outcome, "no-answer")
        findings = gate.of_a_plain_run(result, self.surveys[0].cell)
        return SuiteEntry(id=test, standing=standing, job=job, findings=self._with_surveys(findings, job))

    def _with_verdict(self, job: Job, findings: Findings, cause: int) -> SuiteEntry:
        assert job.test
        test = job.test.id
        if findings.status == "not-reproduced":
            failed = (result for each in self.surveys if (result := each.result_for(test)))
            result = next(result for result in failed if result.outcome == "failed")
            findings = self._with_surveys(gate.of_a_plain_run(result, findings.baseline), job)
        standing: Standing
        if self.surveys[0].outcome_of(test) == "passed":
            standing = "fixed" if findings.reproducer else "passes"
        elif self.surveys[0].outcome_of(test) == "skipped":
            standing = "skipped"
        elif findings.last_good or (self._has_broken(test) and not findings.failure_rate):
            standing = "breaks"
        else:
            standing = "fails" if findings.reproducer else "no-answer"
        number = cause if findings.reproducer else None
        return SuiteEntry(id=test, standing=standing, job=job, findings=findings, cause=number)

    def _with_surveys(self, findings: Findings, job: Job) -> Findings:
        """Return the findings with the test's plain pytest runs as their trials."""
        assert job.test
        trials = [
            Trial(
                **dict(each.cell),
                outcome=OUTCOMES.get(result.outcome, "other"),
                why=gate.of_a_plain_run(result, each.cell).why,
                seconds=result.seconds,
                fresh=True,
                observation=Observation(survey=Survey(results=[result])),
            )
            for each in self.surveys[::-1]
            if (result := each.result_for(job.test.id))
        ]
        releases = [each.cell.packages["torch"] for each in self.surveys[::-1]]
        fields = {"test": job.test, "package": "torch", "releases": releases, "trials": trials}
        return findings.model_copy(update=fields)


def _parents_of_tests(names: list[str], tests: list[str]) -> set[str]:
    """Return the names that are a file or a folder with any of these tests in it."""
    return {name for name in names if "::" not in name and any(lies_in(test, name) for test in tests)}


def _raise_if_not_run(surveyed: SurveyResult) -> None:
    if surveyed.problem:
        raise NotRunError(surveyed.problem, surveyed.trials[-1].observation.problem)
    whole = surveyed.results.get(WHOLE)
    if not surveyed.results or (whole and whole.type == "UsageError"):
        raise NotRunError(Reason("no-such-test", whole.message if whole else "no tests ran"), None)
