"""Implements `--project` for `triage` and `scrub`, which runs the tests of a local checkout."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.markdown import Markdown
from rich.text import Text

from bot.cli.triage import refuse_given
from bot.cli.triage_io import json_result, showing_progress, write_file
from bot.reading.report import Issue
from bot.writing.backlog import REPORT, Section, answer, as_junit, as_markdown, heading, sections_of
from bot.writing.reasons import reason_text
from bot.writing.terminal import follow_up_summary, harmless
from workers.errors import InfrastructureError, UnusableInputError
from workers.execution.runner import Runner
from workers.projects.suite import NotRunError, SuiteCheck
from workers.schema.follow_up import FollowUp, FollowUpRequest, FollowUpResult
from workers.schema.reasons import Reason
from workers.schema.suite import Suite, SuiteEntry
from workers.schema.triage import Findings, Job, Matrix, Project, ProjectTest
from workers.sweep.shared_executor import BacklogExecutor

# The reasons for which a test can't run that are the user's to fix.
REFUSALS = ("needs-build", "no-such-test", "not-installed", "unsupported-python")
VARIABLE = re.compile(r"([A-Za-z_]\w*)=(.*)", re.ASCII | re.DOTALL)
TESTS_FAIL = 3  # the exit status with --exit-code; 1 is for a broken runner, and 2 for unusable input
SHOWN_TESTS = 20  # for each cause


def named_test(
    source: str,
    arguments: Sequence[str] | None,
    folder: str | None,
    extras: Sequence[str] | None,
    requirements: Sequence[str] | None,
    variables: Sequence[str] | None,
) -> ProjectTest | None:
    """Return the test that the command line names, or None without `--project`. Raise on unusable flags."""
    if folder is None:
        given = {"--extra": extras, "--with": requirements, "--env": variables}
        refuse_given(
            {**given, f"a second argument, {' '.join(arguments or ())},": arguments}, "needs --project"
        )
        if "::" in source and Path(source.partition("::")[0]).is_file():
            raise UnusableInputError(f"{source} is a pytest id: name its checkout with --project")
        return None
    root = Path(folder).expanduser()
    if not (folder and root.is_dir()):
        raise UnusableInputError(f"--project {folder}: no such folder")
    assignments = [(each, VARIABLE.fullmatch(each)) for each in variables or ()]
    if wrong := [each for each, assignment in assignments if not assignment]:
        raise UnusableInputError(f"--env {wrong[0]}: give it as NAME=VALUE")
    project = Project(
        folder=folder,
        extras=[name.strip() for each in extras or () for name in each.split(",") if name.strip()],
        requirements=[each.strip() for each in requirements or ()],
        variables={found[1]: found[2] for _, found in assignments if found},
    )
    test = _relative_to_root(source.strip(), root)
    if arguments:
        # A first argument with spaces is a path if that exists, and otherwise a command line to split.
        first = [test] if (root / test.partition("::")[0]).exists() else test.split()
        test = shlex.join([*first, *arguments])
    return ProjectTest(project=project, id=test)


def job_for(test: ProjectTest, matrix: Matrix) -> Job:
    return Job(snippet=None, test=test, is_script=True, matrix=matrix)


def _relative_to_root(test: str, root: Path) -> str:
    """Make the test's path relative to the project's root, if it was given from the current folder."""
    for path in (test.partition("::")[0], test.partition(" ")[0].partition("::")[0]):
        here, there = Path(path).expanduser().resolve(), root.resolve()
        is_from_the_root = not Path(path).is_absolute() and (root / path).exists()
        if path and here.exists() and here.is_relative_to(there) and not is_from_the_root:
            return str(here.relative_to(there)) + test.removeprefix(path)
    return test


def register_checkout(job: Job, runner: Runner) -> Job:
    """Register the job's local checkout with the runner, and fill in the job from the test's files."""
    assert job.test and job.test.project.folder
    runner.projects.add_folder(job.test.project.folder)
    return runner.projects.completed(job)


def refuse_what_cannot_run(findings: Findings) -> None:
    """Raise UnusableInputError if the test could not run for one of the reasons in REFUSALS."""
    if findings.test and findings.why and findings.why.code in REFUSALS:
        problems = (trial.observation.problem for trial in findings.trials)
        raise _error_for(findings.test, findings.why, next(filter(None, problems), None))


def _error_for(test: ProjectTest | None, why: Reason, details: str | None) -> Exception:
    if test and why.code == "no-such-test":
        advice = "`pytest --collect-only -q` lists the ids"
        return UnusableInputError(harmless(f"{test.id}: {reason_text(why)}. {advice}"))
    text = harmless(": ".join(filter(None, [reason_text(why), details])))
    if why.code == "needs-build":
        return UnusableInputError(f"{text}. Build it in place in the checkout, and it is used as it is")
    if why.code in REFUSALS:
        return UnusableInputError(text)
    return InfrastructureError(f"pytest can't run: {text}")


def scrub_project(job: Job, runner: Runner) -> Suite:
    """Run the project's tests across the releases, and return their findings."""
    job = register_checkout(job, runner)
    runner.prepare_for(job.matrix, continues=False)
    with showing_progress() as show:
        try:
            suite = SuiteCheck(job, BacklogExecutor(runner), runner.projects.narrowed, show).run()
        except NotRunError as error:
            raise _error_for(job.test, error.why, error.details) from None
        except BaseException:
            runner.interrupt()
            raise
    reasons = [entry.findings.why for entry in suite.entries]
    if reasons and reasons[0] and all(why and why.code == "needs-build" for why in reasons):
        raise _error_for(job.test, reasons[0], None)
    return suite


@dataclass(frozen=True)
class SuiteOutput:
    profile: Mapping[str, str]
    as_json: bool
    as_comment: bool
    junit: Path | None

    def write(self, suite: Suite, followed: dict[str, FollowUpResult]) -> None:
        sections = sections_of(suite, followed)
        if self.as_json:
            for entry in suite.entries:
                print(json.dumps(self._line(entry, followed.get(entry.id, FollowUpResult()))))
            Console(stderr=True).print(Markdown(answer(suite)))
        elif self.as_comment:
            print(as_markdown(suite, sections), end="")
        else:
            for section in sections:
                _print_section(Console(), section)
            Console().print(Markdown(answer(suite)))
        if self.junit:
            write_file("--junit", self.junit, as_junit(suite))

    def _line(self, entry: SuiteEntry, followed: FollowUpResult) -> dict[str, object]:
        result = json_result(Issue(title=entry.id), entry.id, REPORT, entry.findings, followed, self.profile)
        return {"test": entry.id, "group": entry.standing, "cause_group": entry.cause, **result}


def follow_up_and_write(
    suite: Suite, requested: FollowUpRequest, runner: Runner, output: SuiteOutput
) -> None:
    """Run the follow-ups on the first test of each cause, then write the result."""
    followed = {}
    sections = sections_of(suite, {}) if requested else []
    try:
        for section in sections:
            entry = section.entries[0]
            with showing_progress() as show:
                asked = FollowUp(request=requested, verdict=entry.findings)
                followed[entry.id] = runner.follow_up(asked, entry.job, show)
    finally:  # write the verdicts even if a follow-up fails
        output.write(suite, followed)


def _print_section(console: Console, section: Section) -> None:
    console.rule(heading(section), align="left")
    console.print(Markdown(harmless("  \n".join(section.lines)), hyperlinks=False))
    for entry in section.entries[:SHOWN_TESTS]:
        console.print(Text(f"  {harmless(entry.id)}", "bold"), soft_wrap=True)
    if len(section.entries) > SHOWN_TESTS:
        console.print(f"  and {len(section.entries) - SHOWN_TESTS} more, which --json and --comment list")
    if section.followed.causes:
        patches = FollowUpResult(cause=section.followed.cause, fix=section.followed.fix)
        console.print(follow_up_summary(patches, section.entries[0].id, None), soft_wrap=True)
    console.print()
