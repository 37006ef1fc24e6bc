"""`compile-triage check`: a release candidate against every stored script."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from workers.errors import UnusableInputError

if TYPE_CHECKING:
    from workers.schema.triage import Findings, Job


def check(
    candidate: Annotated[
        str, typer.Argument(metavar="PACKAGE=VERSION", help="Such as torch=2.9.0 or diffusers=0.36.0rc1.")
    ],
    index_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Where torch's candidate is. Default: PyTorch's test index."),
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="cpu|cuda", help="Whose scripts to run. Default: cpu.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each issue.")] = False,
) -> None:
    """Say which stored issues a release candidate fixes, and which it brings back. Posts nothing."""
    from rich.console import Console
    from rich.markdown import Markdown
    from rich.progress import track

    from bot.jobs import default_matrix, parse_versions
    from bot.writing.checks import CheckedIssue, check_lines
    from workers.environments.packages import HOMES
    from workers.execution.runner import Runner
    from workers.search.resume import resume
    from workers.search.trials import TrialPool
    from workers.settings import RunnerSettings
    from workers.sweep.changes import candidate_effect
    from workers.sweep.executor import SweepExecutor

    given = parse_versions(candidate) if "=" in candidate else {}
    named = [(name, version) for name, versions in given.items() for version in versions]
    if len(named) != 1 or named[0][0] not in HOMES:
        raise UnusableInputError(f"name one version of one of {', '.join(HOMES)}, such as torch=2.9.0")
    [(package, version)] = named
    matrix = default_matrix(device).model_copy(update={"versions": {}})
    stored = _stored_repros(matrix.device)
    with closing(Runner(RunnerSettings.load(), parks=True)) as runner:
        runner.prepare_for(matrix)
        release = runner.offers.add_candidate(package, version, index_url).version
        executor, progress = SweepExecutor(runner), Console(stderr=True)
        progress.print(f"{package} {version} against {release}, for {len(stored)} scripts", highlight=False)

        def run(issue: str, is_open: bool, job: "Job", findings: "Findings") -> CheckedIssue:
            with TrialPool(executor, lambda step: None) as pool:
                try:
                    effect = candidate_effect(
                        resume(job, findings, pool, executor), package, release, version
                    )
                except UnusableInputError as error:
                    effect = {"effect": "no-answer", "reason": str(error)}
            return CheckedIssue.model_validate({"issue": issue, "is_open": is_open, **effect})

        with ThreadPoolExecutor(runner.width) as threads:
            try:
                answers = threads.map(lambda repro: run(*repro), stored)
                checked = list(
                    track(answers, "Checking", total=len(stored), console=progress, transient=True)
                )
            finally:
                runner.interrupt()
    if as_json:
        for each in checked:
            print(json.dumps(each.model_dump(exclude={"head", "laid_over"})))
    else:
        Console().print(Markdown("  \n".join(check_lines(checked))))


def _stored_repros(device: str) -> list[tuple[str, bool, "Job", "Findings"]]:
    from bot.cli.admin import open_for_reading
    from bot.store.sweeps.schedule import is_of_a_test, standing_repros, steady_baselines
    from bot.store.tables import IssueRow, JobRow
    from workers.schema.triage import Findings, Job

    stored = []
    with open_for_reading() as database, database() as session:
        scripts = standing_repros(None).where(~is_of_a_test())
        for head, cell in steady_baselines(session, JobRow.id.in_(scripts.correlate(None))):
            if cell.device == device:
                row, issue = session.get_one(JobRow, head.id), session.get_one(IssueRow, head.issue_id)
                job = Job.model_validate(row.job)
                job = job.model_copy(update={"matrix": job.matrix.model_copy(update={"device": device})})
                stored.append((issue.source, issue.is_open, job, Findings.model_validate(row.findings)))
    return stored
