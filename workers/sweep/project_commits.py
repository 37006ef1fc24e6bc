"""Bisects a repository's own commits: for the one that broke a test, and for the one that fixed it."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from packaging.version import Version

from workers.environments.repositories import ProjectMirror
from workers.follow_ups.overlays import describe
from workers.projects.survey import WHOLE
from workers.schema.channels import commit_version
from workers.schema.sweep import OWN_REPOSITORY, CommitBoundary, Regression
from workers.schema.triage import Cell, Findings, Job, Project, ProjectTest, ReportedFailure, Transition
from workers.sweep.executor import SweepExecutor, release_in
from workers.sweep.suites import CheckTrials, Point, ProjectSuite, Span, joined_entries
from workers.verdict.bisect import BAD_IS_LOW, GOOD_IS_LOW, bisect

# Longer than a day, as a night may begin late, and a commit may be pushed hours after it was made.
LAST_NIGHT = timedelta(hours=36)
STRIDES = (1, 4, 16, 64, 256)


@dataclass(frozen=True)
class CommitLine:
    """The default branch's recent commits, newest first. A merge stands for all that it brought."""

    mirror: ProjectMirror
    commits: list[str]

    @classmethod
    def of(cls, project: Project, executor: SweepExecutor) -> "CommitLine":
        mirror = executor.projects.repositories.mirror(project.repository or "")
        return cls(mirror, mirror.line_from(mirror.head()))

    @property
    def head(self) -> str:
        return self.commits[0]

    def of_last_night(self, recorded: str | None) -> str:
        """Return the commit that the last night ran, or by the dates would have run."""
        if recorded and recorded in self.commits:
            return recorded
        until = (datetime.now(UTC) - LAST_NIGHT).isoformat()
        older = self.mirror.hashes("--first-parent", "--max-count=1", f"--until={until}", self.head)
        return next(iter(older), self.commits[-1])

    def strides_behind(self, commit: str) -> list[str]:
        older = self.commits[self.commits.index(commit) + 1 :]
        return list(dict.fromkeys(older[:stride][-1] for stride in STRIDES if older))

    def regressions(
        self, suite: ProjectSuite, failures: dict[str, ReportedFailure], good: Point, span: Span
    ) -> list[Regression]:
        """Return one for each commit that broke some of these tests. They all pass at `good`."""
        by_boundary: dict[tuple[int, int], dict[str, ReportedFailure]] = defaultdict(dict)
        for test, failure in failures.items():
            by_boundary[self._narrow(suite, test, list(failures), good, passes_now=False)][test] = failure
        found = []
        for (bad, parent), broken in by_boundary.items():
            test = next(iter(broken))
            [first] = suite.investigate({test: broken[test]}, Point(good.cell, self.commits[bad]), span)
            if first.is_steady and suite.passes_by_the_gate(
                test, Point(good.cell, self.commits[parent]), span
            ):
                boundary = CommitBoundary(
                    good=self.commits[parent],
                    bad=describe(self.mirror, self.commits[bad]),
                    unanswered=parent - bad - 1,
                )
                found.append(first.model_copy(update={"failures": broken, "commit": boundary}))
        return found

    def fix(self, suite: ProjectSuite, bad: Point, span: Span) -> Transition | None:
        """Return the turn at the commit since which the suite passes, if it passes at the head."""
        test = WHOLE
        if suite.run(Point(bad.cell, self.head), [test]).outcome_of(test) != "good":
            return None
        if bad.commit in self.commits:
            newer, older = self._narrow(suite, test, [test], bad, passes_now=True)
            good, bad = Point(bad.cell, self.commits[newer]), Point(bad.cell, self.commits[older])
            is_sharp = older == newer + 1
        else:
            good, is_sharp = Point(bad.cell, self.head), False
        if not (suite.steady([test], good, bad) and suite.passes_by_the_gate(test, good, span)):
            return None
        return Transition(
            package=OWN_REPOSITORY,
            version=commit_version("0", good.commit or "", depth=1),
            passes=True,
            after=commit_version("0", bad.commit or "", depth=0),
            sharp=is_sharp,
        )

    def _narrow(
        self, suite: ProjectSuite, test: str, tests: Sequence[str], old: Point, *, passes_now: bool
    ) -> tuple[int, int]:
        """Return the indexes of the commits on both sides of the change. Each run serves all of `tests`."""
        sides = GOOD_IS_LOW if passes_now else BAD_IS_LOW
        return bisect(
            0,
            self.commits.index(old.commit or ""),
            lambda index: sides[suite.run(Point(old.cell, self.commits[index]), tests).outcome_of(test)],
        )


def fix_in_the_repository(job: Job, findings: Findings, trials: CheckTrials) -> Transition | None:
    """An issue's recheck keeps to the verdict's commit. This tries the default branch as it is now."""
    test, executor = findings.test, trials.executor
    if not (test and test.project.repository) or any(turn.passes for turn in findings.turns):
        return None
    line = CommitLine.of(test.project, executor)
    if line.head == test.project.commit:
        return None
    project = test.project.model_copy(update={"commit": line.head})
    cell = _newest_failing_cell(findings)
    span = Span("torch", [release_in(cell, "torch", executor)])
    for at_head, entries in joined_entries(job, project, [_as_entry(test)], executor)[0]:
        return line.fix(ProjectSuite(at_head, entries, trials), Point(cell, test.project.commit), span)
    return None  # the test is gone


def _as_entry(test: ProjectTest) -> str:
    """The id of a test that was picked from a folder lacks the options that the folder was run with."""
    launch = test.launch
    if not launch.pytest:
        return test.id
    variables = [f"{name}={value}" for name, value in launch.variables.items()]
    return shlex.join([*variables, "pytest", *launch.pytest, *launch.options])


def _newest_failing_cell(findings: Findings) -> Cell:
    """An index drops old nightlies, so the verdict's own cell may be out of reach."""
    failing = [
        trial.cell
        for trial in findings.trials
        if (trial.form, trial.override, trial.outcome) == (findings.form, None, "bad")
    ]
    return max(failing, key=lambda cell: Version(cell.packages["torch"]))
