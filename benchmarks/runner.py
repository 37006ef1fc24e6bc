"""Times a triage against what a maintainer would run by hand: python -m benchmarks.runner [ISSUE...]

By hand is each distinct trial, once, as a plain `python repro.py` with no compile cache. The triage also
repeats its trials, and runs its reproducer. Environments are prepared first, off the clock.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from bot.jobs import default_matrix, plan
from bot.reading.reader import read_issue
from bot.sources import load_issue
from repro_templates.harness.request import settings_code
from workers.execution.runner import Runner
from workers.sandbox.supervision import Limits
from workers.schema.triage import Findings, Job, Override, Trial
from workers.script.editing import with_arguments
from workers.settings import RunnerSettings

RELEASES = (
    "2.1.2,2.2.2,2.3.1,2.4.1,2.5.1,2.6.0,2.7.1,2.8.0,2.9.1,2.10.0,2.11.0,2.12.1,2.13.0,2.14.1,2.15.0,2.16.0"
)
PYTHON = "3.11"
COMMAND = [sys.executable, "-m", "bot.cli"]
EXAMPLES = sorted(map(str, (Path(__file__).parents[1] / "examples").glob("*.md")))
# Room for a warm process of each release.
SETTINGS = {"COMPILE_TRIAGE_MEMORY_BUDGET_GB": "12", "COMPILE_TRIAGE_WARM_MINUTES": "5"}


def by_hand(runner: Runner, script: str, trial: Trial) -> float:
    """With bytecode, but with no compile cache and no harness. It must end as the trial did."""
    override = trial.override or Override()
    script = "\n".join([settings_code(override.settings), with_arguments(script, override.arguments)])
    with runner.environment(trial.cell, print, inductor=False) as environment:
        contents = environment.contents()
        variables = {k: v for k, v in contents.variables.items() if not k.startswith("TORCHINDUCTOR")}
        if override.subsystem:
            variables["TORCH_BISECT_BACKEND"] = "inductor"
            variables["TORCH_BISECT_SUBSYSTEM"] = override.subsystem
            variables["TORCH_BISECT_MAX"] = str(override.keep)
        contents = replace(
            contents,
            read_only={inside: path for inside, path in contents.read_only.items() if inside != "/seed"},
            files={"/job/repro.py": script.encode()},
            variables=variables,
        )
        started = time.monotonic()
        done = runner.sandbox.run([environment.python, "/job/repro.py"], contents, Limits(seconds=600))
    run = trial.observation.compiled
    assert run and (done.status == 0) == (run.ended == "finished"), (trial.cell, override, done.complaint)
    assert not run.error or run.error.type.encode() in done.stderr, (trial.cell, override, done.complaint)
    return time.monotonic() - started


def flags(releases: str) -> list[str]:
    return ["--python", PYTHON, "--versions", f"torch={releases}"]


def from_the_terminal(issue: str, releases: str) -> tuple[float, Findings]:
    started = time.monotonic()
    done = subprocess.run(
        [*COMMAND, "triage", issue, "--json", *flags(releases)], capture_output=True, check=True
    )
    return time.monotonic() - started, Findings.model_validate(json.loads(done.stdout))


def on_a_warm_runner(job: Job, known: Sequence[Trial] = ()) -> tuple[float, Findings]:
    """It takes over the terminal's warm processes. The `known` trials are not run again."""
    with closing(Runner(RunnerSettings.load(), parks=True)) as runner:
        runner.prepare_for(job.matrix)
        started = time.monotonic()
        findings = runner.investigate(job, lambda progress: None, known)
        return time.monotonic() - started, findings


def profile(findings: Findings) -> str:
    """Where the trials' seconds go, on all cores together."""
    spent: Counter[str] = Counter()
    for trial in findings.trials:
        if trial.observation.reproducer:
            spent["the reproducer's runs"] += trial.seconds
            continue
        compiled = trial.observation.compiled.seconds if trial.observation.compiled else 0
        spent["the compiled run of distinct trials" if trial.seed == 0 else "that of their repeats"] += (
            compiled
        )
        spent["eager runs, comparisons, forks and starts"] += trial.seconds - compiled
    return ", ".join(f"{what} {seconds:.1f} s" for what, seconds in spent.items())


def measure(issue: str, releases: str) -> None:
    job = plan(read_issue(load_issue(issue)), default_matrix("cpu", PYTHON, [f"torch={releases}"]))
    assert isinstance(job, Job) and job.snippet, f"{issue} has nothing to run"
    ways = {way: from_the_terminal(issue, releases) for way in ("first command", "next command")}
    findings = ways["first command"][1]
    ways["warm runner"] = on_a_warm_runner(job)
    plain_runs = [trial for trial in findings.trials if trial.observation.reproducer]
    ways["its search alone"] = on_a_warm_runner(job, plain_runs)
    verdicts = {(each.status, each.first_bad, each.fixed_in, each.layer) for _, each in ways.values()}
    assert len(verdicts) == 1, verdicts
    # A trial that couldn't start, for want of a setting, would cost a maintainer nothing. One of an edited
    # script is left out too, as the findings don't keep its text.
    tried = {
        (str(trial.cell), str(trial.override)): trial
        for trial in findings.trials
        if trial.observation.compiled and not (trial.override and trial.override.edit)
    }
    with closing(Runner(RunnerSettings.load())) as runner:
        hand = sum(by_hand(runner, job.snippet, trial) for trial in tried.values())
    print(f"{Path(issue).name}: {len(findings.trials)} trials, {len(tried)} distinct, {hand:.0f} s by hand")
    for way, (seconds, found) in ways.items():
        print(f"  {way}: {seconds:.1f} s, {hand / seconds:.1f} times faster ({profile(found)})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("issues", nargs="*", default=EXAMPLES)
    parser.add_argument("--releases", default=RELEASES, help="of torch, with commas; all 16 take 50 GB")
    arguments = parser.parse_args()
    os.environ |= SETTINGS
    subprocess.run(
        [*COMMAND, "environments", "prepare", *flags(arguments.releases)],
        check=True,
        stdout=subprocess.DEVNULL,
    )
    for issue in arguments.issues:
        with closing(Runner(RunnerSettings.load())) as runner:  # the first command is to find no warm process
            runner.trials.pool.adopt_all(runner.disk.parked)
        measure(issue, arguments.releases)


if __name__ == "__main__":
    main()
