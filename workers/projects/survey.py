"""Runs all the tests that a job selects under plain pytest, without the harness. This is a *survey*."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from hashlib import sha256

from workers.schema.observation import ResultOfTest
from workers.schema.reasons import Reason
from workers.schema.triage import Cell, Job, Outcome, SurveyScope, Trial
from workers.script.variants import variant_of_test
from workers.search.executor import TrialExecutor
from workers.search.plan import make_plan
from workers.search.trials import TrialPool, VariantTrials
from workers.verdict.judge import PlainJudge

WHOLE = "."  # stands for all tests, as when an error in a conftest.py keeps pytest from starting
OUTCOMES: dict[str, Outcome] = {"passed": "good", "failed": "bad"}


@dataclass
class SurveyResult:
    cell: Cell
    results: dict[str, ResultOfTest] = field(default_factory=dict)
    trials: list[Trial] = field(default_factory=list)
    problem: Reason | None = None  # why some or all of the tests were not run

    def result_for(self, test: str) -> ResultOfTest | None:
        """Return a test's result, or that of its file, folder or conftest.py if that failed to load."""
        if test in self.results:
            return self.results[test]
        parents = (result for name, result in self.results.items() if lies_in(test, name))
        return next((each.model_copy(update={"id": test}) for each in parents), None)

    def outcome_of(self, test: str) -> str | None:
        result = self.result_for(test)
        return result.outcome if result else None


def lies_in(test: str, parent: str) -> bool:
    """Return whether a test id is inside `parent`, which is a class, a file, a folder or WHOLE."""
    return test != parent and (parent == WHOLE or test.startswith((f"{parent}::", f"{parent}/")))


def cell_for(job: Job, executor: TrialExecutor, torch: str) -> Cell:
    """Return the environment in which an investigation would try this release or nightly of torch."""
    reported = job.environment.model_copy(update={"torch": torch})
    plan = make_plan(job.snippet or "", job.model_copy(update={"environment": reported}), executor)
    return plan.start(plan.starts[0]).with_release("torch", torch)


def survey(job: Job, cell: Cell, pool: TrialPool, only: Collection[str] | None = None) -> SurveyResult:
    """Run the job's tests in one environment, and start pytest again for the rest if a run is cut short.

    `only` limits the run to these ids and files. A script counts as one test.
    """
    assert job.test
    found, variant = SurveyResult(cell), variant_of_test(job)
    while True:
        scope = SurveyScope(only=None if only is None else sorted(only), done=list(found.results))
        digest = sha256(f"{job.test.id} {scope.model_dump_json()}".encode()).hexdigest()[:10]
        name = f"{variant.name} pytest {digest}".strip()
        plain = replace(variant, name=name, survey=scope, is_reproducer=True)
        trials = VariantTrials(pool, plain, job.variables, PlainJudge(None, lambda failure: False))
        found.trials.append(trial := trials.trial(cell, None, trials.start(cell).result()))
        run = trial.observation.survey
        if run is None:
            return replace(found, problem=Reason(trial.observation.not_run or "no-report"))
        results = run.results
        if not job.test.launch.pytest:
            results = [result.model_copy(update={"id": job.test.id}) for result in results]
        new = {result.id: result for result in results if result.id not in found.results}
        found.results |= new
        if run.is_complete:
            return found
        if not new:
            return replace(found, problem=Reason("time-limit"))
