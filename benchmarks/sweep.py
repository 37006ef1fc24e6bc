"""Times `compile-triage sweep` on one new release against plain runs: python -m benchmarks.sweep

The repros are stored with one real trial each on the old release. Environments are prepared off the clock.
"""

import argparse
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from sqlalchemy import select

from benchmarks.runner import COMMAND, by_hand
from bot.github.events import IssueEvent
from bot.reading.report import Report
from bot.store.database import connect
from bot.store.issues import get_or_add_issue
from bot.store.jobs import add_job
from bot.store.repositories import add_repository
from bot.store.tables import ChangeRow, IssueRow, JobRow, SweepRow
from testkit import samples
from testkit.deployment import environment, least_settings
from testkit.github_server import GitHub
from testkit.processes import for_this_checkout, serve_in_thread
from workers.execution.runner import Runner
from workers.schema.triage import Cell, Findings, Job, Matrix, ReportedEnvironment, Trial
from workers.script.variants import ScriptVariant
from workers.search.trials import TrialPool, VariantTrials
from workers.settings import PREFIX, RunnerSettings
from workers.sweep.shared_executor import ANY_FAILURE

OLD, NEW = (Cell(python="3.11", device="cpu", packages={"torch": each}) for each in ("2.5.1", "2.6.0"))
# Each with the place for a number that makes it differ from the others.
IN_INDUCTOR = """\
def ramp():
    return torch.full((2, {n}), {n}).cumsum(1, dtype=torch.float64)

print(torch.compile(ramp)())
"""
IN_DYNAMO = """\
def step(x):
    y = x.sin() + {n}
    {refused}
    return y

print(torch.compile(step, fullgraph=True)(torch.ones({n})))
"""
REFUSED = [
    "print(y)",
    "y = y * y.max().item()",
    "y = y if y.sum() > 0 else -y",
    "y = y + len(open(__file__).name)",
]
FIXED_IN_NEW = """\
def score(logits, met, tags):
    met.update(map(abs, tags))
    return logits.softmax(-1)

print(torch.compile(score, backend="aot_eager")(torch.ones(2, {n}), set(), [-{n}, 9]))
"""


def script_for(place: int) -> str:
    """Of ten, five fail in Inductor and five in Dynamo, and the new release fixes one."""
    shape = IN_INDUCTOR if place % 2 else IN_DYNAMO if place % 10 else FIXED_IN_NEW
    return "import torch\n\n" + shape.format(n=place + 2, refused=REFUSED[place // 2 % len(REFUSED)])


def one_trial(runner: Runner, script: str, cell: Cell) -> Trial:
    with TrialPool(runner, lambda progress: None) as pool:
        VariantTrials(pool, ScriptVariant(script), {}, ANY_FAILURE).observe(cell)
    return pool.judged()[0]


def verdict_on_old(runner: Runner, script: str) -> Findings:
    trial = one_trial(runner, script, OLD)
    failure = ANY_FAILURE.bug_in(trial.observation)
    assert failure, script
    history = {"package": "torch", "releases": [OLD.packages["torch"]], "cells": [OLD]}
    return Findings(
        status="reproduced", kind=failure.kind, baseline=OLD, script=script, trials=[trial], **history
    )


def store(database, github: GitHub, findings: Findings) -> None:
    github.open_issue(samples.fenced(findings.script))
    job = Job(snippet=findings.script, environment=ReportedEnvironment(torch=OLD.packages["torch"]))
    with database.begin() as session:
        event = IssueEvent.model_validate(github.log[-1].payload)
        issue = get_or_add_issue(
            session, add_repository(session, event.repository, event.installation.id), event
        )
        report = Report(is_compile=True, snippet=job.snippet).model_dump(mode="json")
        row = JobRow(
            issue_id=issue.id, requester="", priority=1, report=report, job=job.model_dump(mode="json")
        )
        add_job(session, row, findings)
        session.flush()
        stored = session.get_one(IssueRow, issue.id, populate_existing=True)
        stored.state, stored.due_at = "published", None


def timed_sweep(folder: Path, verdicts: list[Findings]) -> float:
    key = samples.new_key(bits=2048)
    github = GitHub(key)
    _, github.address = serve_in_thread(github.app)
    settings = least_settings(folder, key, github) | {
        "DATABASE_URL": f"sqlite:///{folder}/triage.db",
        "VERSIONS": f"torch={OLD.packages['torch']},{NEW.packages['torch']}",
    }
    database = connect(settings["DATABASE_URL"])
    for findings in verdicts:
        store(database, github, findings)
    of_the_runner = {name: value for name, value in os.environ.items() if name.startswith(PREFIX)}
    variables = for_this_checkout(of_the_runner | environment(settings))
    started = time.monotonic()
    subprocess.run([*COMMAND, "sweep"], env=variables, check=True, capture_output=True)
    seconds = time.monotonic() - started
    with database() as session:
        sweep, changes = session.scalars(select(SweepRow)).one(), session.scalars(select(ChangeRow)).all()
    assert sweep.checked == len(verdicts)
    assert [each.kind for each in changes] == ["fixed"] * len(verdicts[::10])
    print(f"sweep: {sweep.trials} trials, {len(changes)} fixed, {seconds:.0f} s", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tens", type=int, default=10, help="of repros; each ten has the same mix")
    parser.add_argument("--plain-tens", type=int, help="run only so many tens plainly, and scale their time")
    arguments = parser.parse_args()
    scripts = [script_for(place) for place in range(10 * arguments.tens)]
    sample = scripts[: 10 * (arguments.plain_tens or arguments.tens)]
    with closing(Runner(RunnerSettings.load())) as runner, tempfile.TemporaryDirectory() as folder:
        runner.prepare_for(Matrix(python=NEW.python))
        with runner.environment(NEW, print, inductor=True), ThreadPoolExecutor(runner.width) as threads:
            verdicts = list(threads.map(lambda script: verdict_on_old(runner, script), scripts))
        runner.close()
        swept = timed_sweep(Path(folder), verdicts)
        plain = sum(by_hand(runner, script, one_trial(runner, script, NEW)) for script in sample)
    print(f"{len(sample)} plain runs, one after another: {plain:.0f} s")
    print(f"for each repro, the sweep is {plain / len(sample) / (swept / len(scripts)):.1f} times faster")


if __name__ == "__main__":
    main()
