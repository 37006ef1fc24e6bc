"""Bisects a watched repository's own commits, to find the one that broke a test or fixed it."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from packaging.version import Version

from workers.environments.repositories import ProjectMirror
from workers.follow_ups.git_history import describe_commit
from workers.projects.survey import WHOLE
from workers.schema.channels import commit_version
from workers.schema.sweep import OWN_REPOSITORY, CommitBoundary, Regression
from workers.schema.triage import Cell, Findings, Job, Project, ProjectTest, ReportedFailure, Transition
from workers.sweep.shared_executor import SweepExecutor
from workers.sweep.suites import CheckTrials, Point, ProjectSuite, Span, joined_entries
from workers.verdict.bisect import BAD_IS_LOW, GOOD_IS_LOW, bisect

# This is over a day, because a sweep may start late and a commit may be pushed hours after it was made.
PREVIOUS_SWEEP_AGE = timedelta(hours=36)
STRIDES = (1, 4, 16, 64, 256)


@dataclass(frozen=True)
class DefaultBranch:
    """The recent first-parent commits of a repository's default branch, newest first."""

    mirror: ProjectMirror
    commits: list[str]

    @classmethod
    def of(cls, project: Project, executor: SweepExecutor) -> "DefaultBranch":
        mirror = executor.projects.repositories.mirror(project.repository or "")
        return cls(mirror, mirror.first_parents_of(mirror.head()))

    @property
    def head(self) -> str:
        return self.commits[0]

    def previously_swept(self, recorded: str | None) -> str:
        """Return the commit that the previous sweep ran. If none is recorded, estimate it from the dates."""
        if recorded and recorded in self.commits:
            return recorded
        until = (datetime.now(UTC) - PREVIOUS_SWEEP_AGE).isoformat()
        older = self.mirror.hashes("--first-parent", "--max-count=1", f"--until={until}", self.head)
        return next(iter(older), self.commits[-1])

    def strides_behind(self, commit: str) -> list[str]:
        """Return a few commits before this one, at growing distances."""
        older = self.commits[self.commits.index(commit) + 1 :]
        return list(dict.fromkeys(older[:stride][-1] for stride in STRIDES if older))

    def regressions(
        self, suite: ProjectSuite, failures: dict[str, ReportedFailure], good: Point, span: Span
    ) -> list[Regression]:
        """Bisect each test from `good` to the head, and return a regression for each confirmed bad commit."""
        by_boundary: dict[tuple[int, int], dict[str, ReportedFailure]] = defaultdict(dict)
        for test, failure in failures.items():
            by_boundary[self._bisect(suite, test, list(failures), good, passes_now=False)][test] = failure
        found = []
        for (bad, parent), broken in by_boundary.items():
            test = next(iter(broken))
            [first] = suite.investigate({test: broken[test]}, Point(good.cell, self.commits[bad]), span)
            at_parent = Point(good.cell, self.commits[parent])
            if first.is_steady and suite.passes_by_the_gate(test, at_parent, span):
                boundary = CommitBoundary(
                    good=self.commits[parent],
                    bad=describe_commit(self.mirror, self.commits[bad]),
                    unanswered=parent - bad - 1,
                )
                found.append(first.model_copy(update={"failures": broken, "commit": boundary}))
        return found

    def fix(self, suite: ProjectSuite, bad: Point, span: Span) -> Transition | None:
        """Bisect from `bad` to the head for the commit that fixed the suite. Return None if unconfirmed."""
        if suite.run(Point(bad.cell, self.head), [WHOLE]).outcome != "good":
            return None
        if bad.commit in self.commits:
            newer, older = self._bisect(suite, WHOLE, [WHOLE], bad, passes_now=True)
            good, bad = Point(bad.cell, self.commits[newer]), Point(bad.cell, self.commits[older])
            is_sharp = older == newer + 1
        else:
            good, is_sharp = Point(bad.cell, self.head), False
        if not (suite.steady([WHOLE], good, bad) and suite.passes_by_the_gate(WHOLE, good, span)):
            return None
        return Transition(
            package=OWN_REPOSITORY,
            version=commit_version("0", good.commit or "", depth=1),
            passes=True,
            after=commit_version("0", bad.commit or "", depth=0),
            sharp=is_sharp,
        )

    def _bisect(
        self, suite: ProjectSuite, test: str, tests: Sequence[str], old: Point, *, passes_now: bool
    ) -> tuple[int, int]:
        """Return the newer and the older index around the change in `test`. Each run has all of `tests`."""
        sides = GOOD_IS_LOW if passes_now else BAD_IS_LOW
        return bisect(
            0,
            self.commits.index(old.commit or ""),
            lambda index: sides[suite.run(Point(old.cell, self.commits[index]), tests).outcome_of(test)],
        )


def fix_in_the_repository(job: Job, findings: Findings, trials: CheckTrials) -> Transition | None:
    """Return the commit that fixed an issue's test, or None if it still fails or a fix is already known."""
    test, executor = findings.test, trials.executor
    if not (test and test.project.repository) or any(each.passes for each in findings.turns):
        return None
    branch = DefaultBranch.of(test.project, executor)
    if branch.head == test.project.commit:
        return None
    project = test.project.model_copy(update={"commit": branch.head})
    cell = _newest_failing_cell(findings)
    span = Span("torch", [executor.release_in(cell, "torch")])
    jobs, _ = joined_entries(job, project, [_as_entry(test)], executor)
    if not jobs:  # the test is gone
        return None
    return branch.fix(ProjectSuite(*jobs[0], trials), Point(cell, test.project.commit), span)


def _as_entry(test: ProjectTest) -> str:
    """Return the test as a `watch` entry, with the variables and pytest options that it was run with."""
    launch = test.launch
    if not launch.pytest:
        return test.id
    variables = [f"{name}={value}" for name, value in launch.variables.items()]
    return shlex.join([*variables, "pytest", *launch.pytest, *launch.options])


def _newest_failing_cell(findings: Findings) -> Cell:
    """Return the newest environment that failed, as the index may have dropped the verdict's own nightly."""
    failing = [
        trial.cell
        for trial in findings.trials
        if (trial.form, trial.override, trial.outcome) == (findings.form, None, "bad")
    ]
    return max(failing, key=lambda cell: Version(cell.packages["torch"]))
