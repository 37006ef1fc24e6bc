"""What a sweep watches, as suites: each runs its tests at a commit in a cell, and tells how they went.

Our own watched project, whose tests are scripts: the stand-ins' usages, and the known templates.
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

from workers.environments.releases import Release
from workers.errors import UnusableInputError
from workers.known import known_failures
from workers.projects.breakage import FailingTest, investigate_tests
from workers.projects.survey import WHOLE, lies_in, survey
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
from workers.sweep.executor import ANY_FAILURE, SweepExecutor

log = logging.getLogger(__name__)

# With the gate's own runs, a test that fails at random shows a steady boundary once in some 10,000 nights.
REPEATS = 3
LABEL = "watched "
OUTCOMES: dict[str, Outcome] = {"passed": "good", "failed": "bad"}


@dataclass(frozen=True)
class Point:
    cell: Cell
    commit: str | None = None  # of the repository; probes have none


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
    by_test: dict[str, CaseResult]
    problem: str | None = None  # why the run gave no answer, or only part of one
    is_final: bool = True  # False if another night might get further, as after a failed download

    @property
    def outcome(self) -> Outcome:
        outcomes = {result.outcome for result in self.by_test.values()}
        if "bad" in outcomes:
            return "bad"
        return "good" if "good" in outcomes else "other"

    def outcome_of(self, test: str) -> Outcome:
        """A test whose file or conftest.py can't be loaded has the outcome of that."""
        if test == WHOLE:
            return self.outcome
        results = (each for name, each in self.by_test.items() if name == test or lies_in(test, name))
        return next((result.outcome for result in results), "other")

    def passed_in(self, test: str) -> dict[str, CaseResult]:
        """Return the test if it passed. For a file that couldn't be loaded elsewhere, those of its tests."""
        return {
            name: result
            for name, result in self.by_test.items()
            if result.outcome == "good" and (name == test or lies_in(name, test))
        }


@dataclass(frozen=True)
class CheckTrials:
    """The trials of one check. They are of many tests and commits, so each is reported under a label."""

    executor: SweepExecutor
    on_progress: Callable[[Progress], None]
    known: Sequence[Trial] = ()

    @staticmethod
    def has_label(trial: Trial) -> bool:
        return trial.form.startswith(LABEL)

    def pool(self, *subject: object) -> TrialPool:
        return TrialPool(self.executor, *self._labelled(subject))

    def investigate(self, job: Job, executor: SweepExecutor) -> Findings:
        return investigate(job, executor, *self._labelled((job.test, job.matrix.vary)))

    def tell_step(self, progress: Progress) -> None:
        """Report progress without its trial, where no later attempt could make use of that."""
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
        """Run all its tests, or only these. The same run is made once."""
        narrowed = None if only is None or WHOLE in only else sorted(only)
        key = repr((point, narrowed, repeat))
        if key not in self._runs:
            self._runs[key] = self._run(point, narrowed, repeat)
        return self._runs[key]

    def steady(self, tests: Sequence[str], good: Point, bad: Point) -> list[str]:
        """Return the tests that pass at the one point and fail at the other, each time that they are run."""
        for repeat in range(1, REPEATS + 1):
            for point, wanted in ((bad, "bad"), (good, "good")):
                results = self.run(point, tests, repeat) if tests else Results({})
                tests = [test for test in tests if results.outcome_of(test) == wanted]
        return list(tests)

    @abstractmethod
    def _run(self, point: Point, only: list[str] | None, repeat: int) -> Results: ...

    @abstractmethod
    def investigate(self, failures: dict[str, ReportedFailure], point: Point, span: Span) -> list[Regression]:
        """Return the gate's findings on these failures, one for each cause."""

    def _as_reported(self, job: Job, cell: Cell, span: Span) -> Job:
        """Return the job of someone who reports a failure in this cell, and asks for the span's search."""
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
        """The job gets the usual matrix back, as later work on its issue knows nothing of the span."""
        return Regression(
            job=job.model_copy(update={"matrix": self.job.matrix}), findings=findings, failures=failures
        )


class ScriptSuite(WatchedSuite):
    """A probe. It asserts nothing, so the harness judges it."""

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
        return Results(
            {self.names[0]: CaseResult(outcome, reported, compiles=True)}, problem, not observation.not_run
        )

    def investigate(self, failures: dict[str, ReportedFailure], point: Point, span: Span) -> list[Regression]:
        [failure] = failures.values()
        job = self._as_reported(self.job, point.cell, span).model_copy(update={"failure": failure})
        findings = self._trials.investigate(job, self._executor.offering(span.package, span.versions))
        return [self._regression(job, findings, failures)]


class ProjectSuite(WatchedSuite):
    """Entries of a repository's `watch` list that one process runs. `job` is completed, at the head."""

    def __init__(self, job: Job, names: Sequence[str], trials: CheckTrials) -> None:
        super().__init__(job, names, trials)
        assert job.test
        self._jobs: dict[str | None, Job | None] = {job.test.project.commit: job}

    def passes_by_the_gate(self, test: str, point: Point, span: Span) -> bool:
        job = self._as_reported(self._job_of(test, point.commit), point.cell, span)
        executor = self._executor.offering(span.package, span.versions)
        return self._trials.investigate(job, executor).passes_as_written

    def investigate(self, failures: dict[str, ReportedFailure], point: Point, span: Span) -> list[Regression]:
        executor = self._executor.offering(span.package, span.versions)
        failing = [
            FailingTest(self._as_reported(self._job_of(test, point.commit), point.cell, span), point.cell)
            for test in failures
        ]
        regressions = []
        investigate_one = partial(self._trials.investigate, executor=executor)
        for group in investigate_tests(failing, executor, investigate_one, self._trials.tell_step):
            tests = [member.job.test.id for member in group.members if member.job.test]
            # The test's file is in the repository, and would only fill the record.
            job = group.leader.job.model_copy(update={"snippet": None})
            regressions.append(
                self._regression(job, group.leader.findings, {test: failures[test] for test in tests})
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
        return Results(
            by_test, f"{found.problem}: {details}" if details else str(found.problem), is_final=False
        )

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
    """Return a job for each process that the entries take, with its entries; and why the others can't run.

    Starting pytest and importing torch take seconds, so all entries that only select tests share a process.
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
    return executor.projects.completed(
        Job(snippet=None, test=ProjectTest(project=project, id=test), matrix=job.matrix)
    )


NO_RECOMPILE = "torch._dynamo.config.error_on_recompile = True  # a second call must reuse the first's code"
REMEDIED = ", remedied"


@cache
def probes(device: Device) -> dict[str, str]:
    """The scripts by name. A template fails by design, so it tells nothing until a release fixes it."""
    scripts = {
        f"family {path.name.removesuffix('.py')}": with_arguments(
            path.read_text(encoding="utf-8"), {"fullgraph": True}
        )
        for path in (files("repro_templates") / "usages").iterdir()
        if path.name.endswith(".py")
    }
    for name, known in known_failures().items():
        if not known.script or (known.needs_gpu and device == "cpu"):
            continue
        if not known.of_setup:
            scripts[f"template {name}"] = known.script
        remedied = (
            remedy.applied_to(known.script) for remedy in known.remedies if not remedy.disables_compile
        )
        if script := next(filter(None, remedied), None):
            scripts[f"template {name}{REMEDIED}"] = script
    return {
        name: _called_twice(move_to_cpu(script)[0] if device == "cpu" else script)
        for name, script in sorted(scripts.items())
    }


def fails_by_design(name: str) -> bool:
    return name.startswith("template ") and not name.endswith(REMEDIED)


def _called_twice(script: str) -> str:
    """Repeat what follows the last call of torch.compile, or else the last statement."""
    statements = ast.parse(script).body
    compiling = [index for index, statement in enumerate(statements) if _calls_compile(statement)]
    after = statements[compiling[-1] + 1 :] if compiling else []
    again = [ast.get_source_segment(script, statement) or "" for statement in after or statements[-1:]]
    return "\n".join([script.rstrip(), "", NO_RECOMPILE, *again, ""])


def _calls_compile(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return False
    calls = (node for node in ast.walk(statement) if isinstance(node, ast.Call))
    return any(ast.unparse(call.func).endswith("compile") for call in calls)
