"""Times a triage against what a maintainer would run by hand: python -m benchmarks.runner [ISSUE...]

Environments are prepared first, off the clock. Nothing of one measurement is stored for the next.
"""

import json
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import psutil

from bot.jobs import default_matrix, plan
from bot.reading.reader import read_issue
from bot.sources import load_issue
from workers.execution.runner import Runner
from workers.sandbox.supervision import Limits, memory_of
from workers.schema.triage import Cell, Findings, Job, Override
from workers.settings import RunnerSettings

RELEASES = (
    "2.1.2,2.2.2,2.3.1,2.4.1,2.5.1,2.6.0,2.7.1,2.8.0,2.9.1,2.10.0,2.11.0,2.12.1,2.13.0,2.14.1,2.15.0,2.16.0"
)
FLAGS = ["--python", "3.11", "--versions", f"torch={RELEASES}"]
COMMAND = [sys.executable, "-m", "bot.cli"]
EXAMPLES = sorted(map(str, (Path(__file__).parents[1] / "examples").glob("*.md")))


def by_hand(runner: Runner, script: str, cell: Cell, override: Override | None) -> float:
    """Seconds for a plain `python repro.py` with bytecode, and with no compile cache and no harness."""
    override = override or Override()
    edits = ["import torch"]
    for name, value in override.settings.items():
        edits += [f"import {name.partition('.config.')[0]}.config", f"{name} = {value!r}"]
    if override.arguments:
        edits += [f"torch.compile = lambda *a, _c=torch.compile, **k: _c(*a, **k | {override.arguments})"]
    with runner.environment(cell, print, inductor=False) as environment:
        contents = environment.contents()
        variables = {k: v for k, v in contents.variables.items() if not k.startswith("TORCHINDUCTOR")}
        if override.subsystem:
            variables["TORCH_BISECT_BACKEND"] = "inductor"
            variables["TORCH_BISECT_SUBSYSTEM"] = override.subsystem
            variables["TORCH_BISECT_MAX"] = str(override.keep)
        contents = replace(
            contents,
            read_only={inside: path for inside, path in contents.read_only.items() if inside != "/seed"},
            files={"/job/repro.py": "\n".join([*edits, script]).encode()},
            variables=variables,
        )
        started = time.monotonic()
        runner.sandbox.run([environment.python, "/job/repro.py"], contents, Limits(seconds=600))
        return time.monotonic() - started


def from_the_command_line(issue: str) -> tuple[float, Findings]:
    started = time.monotonic()
    done = subprocess.run([*COMMAND, "triage", issue, "--json", *FLAGS], capture_output=True, check=True)
    return time.monotonic() - started, Findings.model_validate(json.loads(done.stdout))


def on_a_warm_runner(runner: Runner, job: Job) -> tuple[float, int]:
    """Seconds for the job's second investigation, and the most memory that the runner held in either."""
    samples, finished = [0], threading.Event()

    def sample() -> None:
        while not finished.wait(2):
            samples.append(memory_of(psutil.Process()))

    threading.Thread(target=sample, daemon=True).start()
    runner.investigate(job, lambda progress: None)
    started = time.monotonic()
    runner.investigate(job, lambda progress: None)
    seconds = time.monotonic() - started
    finished.set()
    runner.close()
    return seconds, max(samples)


def measure(runner: Runner, issue: str) -> tuple[float, float, float]:
    job = plan(read_issue(load_issue(issue)), default_matrix("cpu", "3.11", [f"torch={RELEASES}"]))
    assert isinstance(job, Job), f"{issue} has nothing to run"
    cold, findings = from_the_command_line(issue)
    warm, memory = on_a_warm_runner(runner, job)
    # A trial that couldn't start, for want of a setting, would cost a maintainer nothing.
    tried = {(str(t.cell), str(t.override)): t for t in findings.trials if not t.observation.not_run}
    plain = {key: by_hand(runner, job.snippet, trial.cell, trial.override) for key, trial in tried.items()}
    hand = sum(plain.values())
    print(f"{Path(issue).name}: {findings.layer}, {len(plain)} distinct trials, {hand:.0f} s by hand")
    print(
        f"  command line {cold:.0f} s ({hand / cold:.1f} times), warm {warm:.0f} s ({hand / warm:.1f} times)"
    )
    print(f"  most memory {memory / 10**9:.1f} GB", flush=True)
    if findings.layer == "inductor":
        cells = [Cell(python="3.11", device="cpu", packages={"torch": each}) for each in RELEASES.split(",")]
        one_pass = sum(plain.get((str(c), "None")) or by_hand(runner, job.snippet, c, None) for c in cells)
        print(
            f"  one plain pass over the releases {one_pass:.0f} s ({one_pass / cold:.1f} times)", flush=True
        )
    return hand, cold, warm


def main() -> None:
    subprocess.run([*COMMAND, "environments", "prepare", *FLAGS], check=True, stdout=subprocess.DEVNULL)
    runner = Runner(RunnerSettings.load())
    hand, cold, warm = map(
        sum, zip(*(measure(runner, issue) for issue in sys.argv[1:] or EXAMPLES), strict=True)
    )
    print(
        f"together: command line {hand / cold:.1f} times faster than by hand, warm runner {hand / warm:.1f}"
    )


if __name__ == "__main__":
    main()
