"""Runs the tests that a sweep watches, at any commit and in any environment.

A ProjectSuite holds a repository's own tests. A ScriptSuite holds one *probe*: a script that we ship, which
either uses a family of models or is the template of a known failure.
"""

import ast
import hashlib
import logging
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.resources import files

from repro_templates.parsing import parse_python
from workers.environments.releases import Release
from workers.errors import UnusableInputError
from workers.known import known_failures
from workers.projects.failing_tests import FailingTest, FailureInvestigator
from workers.projects.survey import OUTCOMES, WHOLE, lies_in, survey
from workers.schema.observation import ResultOfTest
from workers.schema.sweep import Regression
from workers.schema.triage import (
    Cell,
    Device,
    Findings,
    Job,
    Outcome,
    Progress,
    Project,
    ProjectTest,
    ReportedEnvironment,
    ReportedFailure,
    Trial,
)
from workers.script.devices import move_to_cpu
from workers.script.editing import with_arguments
from workers.script.variants import script_variants
from workers.search.investigate import investigate
from workers.search.trials import TrialPool, VariantTrials
from workers.sweep.shared_executor import ANY_FAILURE, SweepExecutor

log = logging.getLogger(__name__)

# With these repeats and the gate's, a flaky test looks like a regression about once in 10,000 nights.
REPEATS = 3
LABEL = "watched "
NO_RECOMPILE = "torch._dynamo.config.error_on_recompile = True  # a second call must reuse the first's code"
REMEDIED = ", remedied"


@dataclass(frozen=True)
class Point:
    """An environment and a commit at which tests can be run."""

    cell: Cell
    commit: str | None = None  # of the watched repository, or None for a probe


@dataclass(frozen=True)
class Span:
    """The versions of one package that an investigation may try, oldest first."""

    package: str
    versions: Sequence[Release]


@dataclass(frozen=True)
class CaseResult:
    outcome: Outcome
    failure: ReportedFailure = field(default_factory=ReportedFailure)
    compiles: bool = False


@dataclass(frozen=True)
class Results:
    """The results of one run of a suite."""

    by_test: dict[str, CaseResult]
    problem: str | None = None  # why the run gave no answer, or only part of one
    is_final: bool = True  # False if a later run might get further, as after a failed download

    @property
    def outcome(self) -> Outcome:
        outcomes = {result.outcome for result in self.by_test.values()}
        if "bad" in outcomes:
            return "bad"
        return "good" if "good" in outcomes else "other"

    def outcome_of(self, test: str) -> Outcome:
        """Return a test's outcome, or that of its file or conftest.py if that failed to load."""
        if test == WHOLE:
            return self.outcome
        results = (each for name, each in self.by_test.items() if name == test or lies_in(test, name))
        return next((result.outcome for result in results), "other")

    def passed_in(self, test: str) -> dict[str, CaseResult]:
        """Return the passing results of this test, or of the tests in it if it is a file or a folder."""
        passed = {name: result for name, result in self.by_test.items() if result.outcome == "good"}
        return {name: result for name, result in passed.items() if name == test or lies_in(name, test)}


@dataclass(frozen=True)
class CheckTrials:
    """Runs the trials of one check, labelled by test and commit so that a retry can reuse them."""

    executor: SweepExecutor
    on_progress: Callable[[Progress], None]
    known: Sequence[Trial] = ()

    @staticmethod
    def has_label(trial: Trial) -> bool:
        return trial.form.startswith(LABEL)

    def pool(self, *subject: object) -> TrialPool:
        return TrialPool(self.executor, *self._labelled(subject))

    def investigate(self, job: Job, span: Span) -> Findings:
        executor = self.executor.offering(span.package, span.versions)
        return investigate(job, executor, *self._labelled((job.test, job.matrix.vary)))

    def tell_step(self, progress: Progress) -> None:
        """Report progress without its trial, for trials that a retry could not reuse."""
        self.on_progress(progress.model_copy(update={"trial": None}))

    def _labelled(self, subject: object) -> tuple[Callable[[Progress], None], list[Trial]]:
        label = f"{LABEL}{hashlib.sha256(repr(subject).encode()).hexdigest()[:12]} "

        def tell(progress: Progress) -> None:
            trial = progress.trial and progress.trial.model_copy(update={"form": label + progress.trial.form})
            self.on_progress(progress.model_copy(update={"trial": trial}))

        known = [
            trial.model_copy(update={"form": trial.form.removeprefix(label)})
            for trial in self.known
            if trial.form.startswith(label)
        ]
        return tell, known


class WatchedSuite(ABC):
    def __init__(self, job: Job, names: Sequence[str], trials: CheckTrials) -> None:
        self.job, self.names = job, names
        self._trials, self._executor = trials, trials.executor
        self._runs: dict[str, Results] = {}

    def run(self, point: Point, only: Collection[str] | None = None, repeat: int = 0) -> Results:
        """Run all tests, or only these. The results are cached, so give a new `repeat` to run again."""
        narrowed = None if only is None or WHOLE in only else sorted(only)
        key = repr((point, narrowed, repeat))
        if key not in self._runs:
            self._runs[key] = self._run(point, narrowed, repeat)
        return self._runs[key]

    def steady(self, tests: Sequence[str], good: Point, bad: Point) -> list[str]:
        """Run the tests REPEATS more times, and return those that always pass at `good` and fail at `bad`."""
        for repeat in range(1, REPEATS + 1):
            for point, wanted in ((bad, "bad"), (good, "good")):
                results = self.run(point, tests, repeat) if tests else Results({})
                tests = [test for test in tests if results.outcome_of(test) == wanted]
        return list(tests)

    @abstractmethod
    def _run(self, point: Point, only: list[str] | None, repeat: int) -> Results: ...

    @abstractmethod
    def investigate(self, failures: dict[str, ReportedFailure], point: Point, span: Span) -> list[Regression]:
        """Investigate these failures over the span's versions, and return one regression for each cause."""

    def _as_reported(self, job: Job, cell: Cell, span: Span) -> Job:
        """Return the job as if a user had reported a failure in this cell, with the span as its matrix."""
        libraries = {name: version for name, version in cell.packages.items() if name != "torch"}
        environment = ReportedEnvironment(
            torch=cell.packages["torch"], python=cell.python, packages=libraries
        )
        versions = {name: [version] for name, version in cell.packages.items()}
        versions[span.package] = [release.version for release in span.versions]
        matrix = job.matrix.model_copy(
            update={"python": cell.python, "versions": versions, "vary": span.package}
        )
        return job.model_copy(update={"environment": environment, "matrix": matrix})

    def _regression(self, job: Job, findings: Findings, failures: dict[str, ReportedFailure]) -> Regression:
        """Build a Regression whose job has the usual matrix again, as later work on its issue needs that."""
        job = job.model_copy(update={"matrix": self.job.matrix})
        return Regression(job=job, findings=findings, failures=failures)


class ScriptSuite(WatchedSuite):
    """A suite of one probe. A probe asserts nothing, so the harness compares it with eager."""

    def _run(self, point: Point, only: list[str] | None, repeat: int) -> Results:
        variant = next(script_variants(self.job.snippet or "", self.job, self._executor.has_weights_for))
        with self._trials.pool("probe") as pool:
            observation = VariantTrials(pool, variant, {}, ANY_FAILURE).observe(point.cell, seed=repeat)
        outcome, why = ANY_FAILURE.outcome(observation)
        failure, reported = ANY_FAILURE.bug_in(observation), ReportedFailure()
        if failure and failure.kind == "error" and (error := failure.error):
            reported = ReportedFailure(type=error.type, message=error.message, raised_in=error.raised_in)
        elif failure:
            reported = ReportedFailure(kind=failure.kind)
        problem = str(why) if outcome == "other" else None
        result = CaseResult(outcome, reported, compiles=True)
        return Results({self.names[0]: result}, problem, is_final=not observation.not_run)

    def investigate(self, failures: dict[str, ReportedFailure], point: Point, span: Span) -> list[Regression]:
        [failure] = failures.values()
        job = self._as_reported(self.job, point.cell, span).model_copy(update={"failure": failure})
        findings = self._trials.investigate(job, span)
        return [self._regression(job, findings, failures)]


class ProjectSuite(WatchedSuite):
    """The entries of a repository's `watch` list that run in one process. `job` is for its head commit."""

    def __init__(self, job: Job, names: Sequence[str], trials: CheckTrials) -> None:
        super().__init__(job, names, trials)
        assert job.test
        self._jobs: dict[str | None, Job | None] = {job.test.project.commit: job}

    def passes_by_the_gate(self, test: str, point: Point, span: Span) -> bool:
        """Return whether a full investigation confirms that the test passes at this point."""
        job = self._as_reported(self._job_of(test, point.commit), point.cell, span)
        return self._trials.investigate(job, span).passes_as_written

    def investigate(self, failures: dict[str, ReportedFailure], point: Point, span: Span) -> list[Regression]:
        executor = self._executor.offering(span.package, span.versions)
        failing = [
            FailingTest(self._as_reported(self._job_of(test, point.commit), point.cell, span), point.cell)
            for test in failures
        ]
        investigate_one = partial(self._trials.investigate, span=span)
        investigator = FailureInvestigator(executor, investigate_one, self._trials.tell_step)
        regressions = []
        for group in investigator.investigate(failing):
            tests = [member.job.test.id for member in group if member.job.test]
            # The test's file is in the repository, so it need not be stored.
            job = group[0].job.model_copy(update={"snippet": None})
            regressions.append(
                self._regression(job, group[0].findings, {test: failures[test] for test in tests})
            )
        return regressions

    def _run(self, point: Point, only: list[str] | None, repeat: int) -> Results:
        job = self._job_at(point.commit)
        if job is None:
            return Results({}, "the commit has none of these tests")
        with self._trials.pool(job.test, only, repeat) as pool:
            found = survey(job, point.cell, pool, only)
        by_test = {test: _result_of(result) for test, result in found.results.items()}
        if found.problem is None:
            return Results(by_test)
        details = found.trials[-1].observation.problem
        problem = f"{found.problem}: {details}" if details else str(found.problem)
        return Results(by_test, problem, is_final=False)

    def _job_at(self, commit: str | None) -> Job | None:
        assert self.job.test
        if commit not in self._jobs:
            project = self.job.test.project.model_copy(update={"commit": commit})
            jobs, _ = joined_entries(self.job, project, self.names, self._executor)
            self._jobs[commit] = next((job for job, _ in jobs), None)
        return self._jobs[commit]

    def _job_of(self, test: str, commit: str | None) -> Job:
        job = self._job_at(commit)
        assert job  # the test has been run at this commit
        return job if test == WHOLE else self._executor.projects.narrowed(job, test)


def _result_of(result: ResultOfTest) -> CaseResult:
    failure = ReportedFailure(type=result.type, message=result.message)
    return CaseResult(OUTCOMES.get(result.outcome, "other"), failure, result.compiles)


def joined_entries(
    job: Job, project: Project, entries: Sequence[str], executor: SweepExecutor
) -> tuple[list[tuple[Job, list[str]]], dict[str, str]]:
    """Return the jobs that run these `watch` entries, each with its entries, and why the others can't run.

    Starting pytest and importing torch take seconds, so all entries that only select tests share one job.
    """
    jobs, unusable = [], {}
    selecting: dict[str, list[str]] = {}
    for entry in entries:
        try:
            completed = _completed(job, project, entry, executor)
        except UnusableInputError as error:
            log.warning("%s can't be run at %s: %s", project.repository, project.commit, error)
            unusable[entry] = str(error)
            continue
        assert completed.test
        launch = completed.test.launch
        if launch.pytest and not (launch.variables or launch.options):
            selecting[entry] = launch.pytest
        else:
            jobs.append((completed, [entry]))
    if selecting:
        together = shlex.join(["pytest", *(word for words in selecting.values() for word in words)])
        jobs.insert(0, (_completed(job, project, together, executor), list(selecting)))
    return jobs, unusable


def _completed(job: Job, project: Project, test: str, executor: SweepExecutor) -> Job:
    selected = ProjectTest(project=project, id=test)
    return executor.projects.completed(Job(snippet=None, test=selected, matrix=job.matrix))


@cache
def probes(device: Device) -> dict[str, str]:
    """Return the built-in scripts that a sweep watches, by name. Each fails if a second call recompiles."""
    scripts = {}
    for path in (files("repro_templates") / "usages").iterdir():
        if path.name.endswith(".py"):
            usage = path.read_text(encoding="utf-8")
            scripts[f"family {path.name.removesuffix('.py')}"] = with_arguments(usage, {"fullgraph": True})
    for name, known in known_failures().items():
        if not known.script or (known.needs_gpu and device == "cpu"):
            continue
        if not known.of_setup:
            scripts[f"template {name}"] = known.script
        remedied = (each.applied_to(known.script) for each in known.remedies if not each.disables_compile)
        if script := next(filter(None, remedied), None):
            scripts[f"template {name}{REMEDIED}"] = script
    return {
        name: _called_twice(move_to_cpu(script)[0] if device == "cpu" else script)
        for name, script in sorted(scripts.items())
    }


def fails_by_design(name: str) -> bool:
    """Return whether a probe is a known failure's template, which fails until a release fixes it."""
    return name.startswith("template ") and not name.endswith(REMEDIED)


def _called_twice(script: str) -> str:
    """Return the script with its calls repeated at the end, where a recompile is an error.

    The repeated statements are those after the last torch.compile, or else the last statement.
    """
    statements = parse_python(script).body
    compiling = [index for index, statement in enumerate(statements) if _calls_compile(statement)]
    after = statements[compiling[-1] + 1 :] if compiling else []
    again = [ast.get_source_segment(script, statement) or "" for statement in after or statements[-1:]]
    return "\n".join([script.rstrip(), "", NO_RECOMPILE, *again, ""])


def _calls_compile(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return False
    calls = (node for node in ast.walk(statement) if isinstance(node, ast.Call))
    return any(ast.unparse(call.func).endswith("compile") for call in calls)
