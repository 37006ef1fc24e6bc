"""Answers whether a project can move to a release of torch: which of its tests break, and why."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from packaging.version import Version

from workers.projects.breakage import FailingTest, investigate_tests
from workers.projects.survey import WHOLE, SurveyResult, cell_for, lies_in, survey
from workers.schema.observation import Observation, ResultOfTest, Survey
from workers.schema.reasons import Reason
from workers.schema.suite import Standing, Suite, SuiteEntry
from workers.schema.triage import Findings, Job, Outcome, Progress, Trial
from workers.search.executor import TrialExecutor
from workers.search.investigate import investigate
from workers.search.plan import make_plan
from workers.search.trials import TrialPool
from workers.verdict import gate

OUTCOMES: dict[str, Outcome] = {"passed": "good", "failed": "bad"}
FAILING = ("failed", "timed-out")


class NotRunError(Exception):
    """The newest release ran none of the tests, or not all of them."""

    def __init__(self, why: Reason, details: str | None) -> None:
        self.why, self.details = why, details


@dataclass
class SuiteCheck:
    job: Job  # completed; its test selects the whole suite
    executor: TrialExecutor
    narrowed: Callable[[Job, str], Job]  # gives the job for one of its tests
    on_progress: Callable[[Progress], None]
    surveys: list[SurveyResult] = field(default_factory=list)  # the newest release first

    def run(self) -> Suite:
        """Raises NotRunError."""
        self._survey()
        tests = self._tests()
        failing = [self._as_failing(test, each) for test in tests if (each := self._newest_failing(test))]
        groups = (
            investigate_tests(failing, self.executor, self._investigate, self.on_progress) if failing else []
        )
        entries = {test: self._without_a_failure(test) for test in tests}
        groups.sort(key=lambda group: (not group.leader.findings.reproducer, -len(group.members)))
        for number, group in enumerate(groups, start=1):
            for member in group.members:
                entry = self._with_verdict(member.job, member.findings, number)
                entries[entry.id] = entry
        newest = self.surveys[0]
        listed = {*entries, *_holders(list(newest.results), tests)}
        others = (each.outcome for name, each in newest.results.items() if name not in listed)
        return Suite(torch=newest.cell.packages["torch"], entries=[*entries.values()], others=Counter(others))

    def _survey(self) -> None:
        """Run all tests on the newest release, and those that matter on each other one that is listed."""
        plan = make_plan(self.job.snippet or "", self.job, self.executor)
        versions = [release.version for release in plan.allowed["torch"]][::-1]
        with TrialPool(self.executor, self.on_progress) as pool:
            newest = survey(self.job, cell_for(self.job, self.executor, versions[0]), pool)
            self.surveys = [newest]
            _check_ran(newest)
            results = newest.results.values()
            if "torch" in self.job.matrix.versions:
                wanted = [each.id for each in results if each.compiles or each.outcome != "passed"]
            else:
                # Only a release that gets further can tell whether such a test compiles anything.
                wanted = [each.id for each in results if each.outcome in FAILING and not each.compiles]
                minor = Version(versions[0]).release[:2]
                versions = [
                    versions[0],
                    *[each for each in versions if Version(each).release[:2] < minor][:1],
                ]
            for version in versions[1:] if wanted else []:
                cell = cell_for(self.job, self.executor, version)
                self.surveys.append(survey(self.job, cell, pool, None if WHOLE in wanted else wanted))

    def _tests(self) -> list[str]:
        """Return the tests that compile or break, and the files that no release can load."""
        ids = list(dict.fromkeys(test for each in self.surveys for test in each.results))
        holders = _holders(ids, ids)
        compiling = {
            name.partition("::")[0]
            for each in self.surveys
            for name, result in each.results.items()
            if result.compiles
        }

        def matters(test: str) -> bool:
            results = [result for each in self.surveys if (result := each.result_for(test))]
            is_unloadable = "::" not in test and results[0].outcome in FAILING
            # A skipped test has had no chance to compile, so its neighbours speak for it.
            may_compile = results[0].outcome == "skipped" and test.partition("::")[0] in compiling
            compiles = may_compile or any(result.compiles for result in results)
            return is_unloadable or self._has_broken(test) or compiles

        return [test for test in ids if test not in holders and matters(test)]

    def _outcome(self, test: str, surveyed: SurveyResult) -> str | None:
        result = surveyed.result_for(test)
        return result.outcome if result else None

    def _has_broken(self, test: str) -> bool:
        newest, *earlier = (self._outcome(test, each) for each in self.surveys)
        return newest in FAILING and "passed" in earlier

    def _newest_failing(self, test: str) -> SurveyResult | None:
        return next((each for each in self.surveys if self._outcome(test, each) == "failed"), None)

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
        if self._outcome(test, self.surveys[0]) == "passed":
            standing = "fixed" if findings.reproducer else "passes"
        elif self._outcome(test, self.surveys[0]) == "skipped":
            standing = "skipped"
        elif findings.last_good or (self._has_broken(test) and not findings.failure_rate):
            standing = "breaks"
        else:
            standing = "fails" if findings.reproducer else "no-answer"
        number = cause if findings.reproducer else None
        return SuiteEntry(id=test, standing=standing, job=job, findings=findings, cause=number)

    def _with_surveys(self, findings: Findings, job: Job) -> Findings:
        """Give findings that rest on the plain runs alone those runs as their trials."""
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
        described = {"test": job.test, "package": "torch", "releases": releases, "trials": trials}
        return findings.model_copy(update=described)


def _holders(names: list[str], tests: list[str]) -> set[str]:
    """Return the files and folders among the names whose tests are known, from a release that loads them."""
    return {name for name in names if "::" not in name and any(lies_in(test, name) for test in tests)}


def _check_ran(surveyed: SurveyResult) -> None:
    if surveyed.problem:
        raise NotRunError(surveyed.problem, surveyed.trials[-1].observation.problem)
    whole = surveyed.results.get(WHOLE)
    if not surveyed.results or (whole and whole.type == "UsageError"):
        raise NotRunError(Reason("no-such-test", whole.message if whole else "no tests ran"), None)
