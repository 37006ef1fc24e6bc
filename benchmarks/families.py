"""Runs each family's usage on its stand-in, and prints a table of results.

python -m benchmarks.families [SCRIPT...] [--only old|newest] [--inductor]
"""

import argparse
import os
from contextlib import closing
from pathlib import Path
from unittest import mock

from repro_templates.harness.errors import headline
from workers.environments.disk_cache import GB
from workers.environments.packages import requirements_of
from workers.execution.runner import Runner
from workers.hub import extra_libraries
from workers.schema.observation import Observation
from workers.schema.triage import Cell, Matrix, Override
from workers.script.devices import move_to_cpu
from workers.search.executor import Experiment
from workers.settings import RunnerSettings

SCRIPTS = Path(__file__).parents[1] / "repro_templates" / "usages"
PYTHON = "3.11"
OLD_TORCH, NEW_TORCH = "2.6.0", "2.14.1"
# Qwen-Image came with torch 2.8, and the Dynamo of 2.6 fails on it.
LATER_TORCH = {"qwen_image": "2.8.0"}
MEMORY_CAP_GB = 2
# The old release for each script: of diffusers, or of transformers where it uses no diffusers.
OLD_RELEASES = {
    "sd15": "0.21.4",
    "sdxl": "0.21.4",
    "controlnet": "0.21.4",
    "deepfloyd_if": "0.21.4",
    "pixart": "0.27.0",
    "lora": "0.27.0",
    "sd3": "0.30.3",
    "flux": "0.30.3",
    "single_model": "0.32.2",
    "cogvideox": "0.32.2",
    "hunyuan_video": "0.32.2",
    "ltx": "0.32.2",
    "wan": "0.33.1",
    "qwen_image": "0.35.2",
    "language_model": "4.48.3",
}


def cell_for(runner: Runner, script: str, torch: str, release: str | None) -> Cell:
    """The script's main library at that release or its newest, and the others as of its date."""
    main, *others = requirements_of(script).libraries + extra_libraries(script)
    chosen = [each for each in runner.releases(main) if release in (None, each.version)][-1]
    packages = {"torch": torch, main: chosen.version}
    for name in others:
        usable = (each for each in reversed(runner.releases(name)) if not each.yanked)
        packages[name] = next(r.version for r in usable if r.date and chosen.date and r.date <= chosen.date)
    return Cell(python=PYTHON, device="cpu", packages=packages)


def outcome(observation: Observation) -> str:
    eager, compiled = observation.eager, observation.compiled
    for run in filter(None, (eager, compiled)):
        if run.ended != "finished":
            return f"{run.error.type}: {headline(run.error.message)}" if run.error else run.ended
    if not compiled:
        return str(observation.not_run)
    result = observation.comparison and observation.comparison.result
    if not compiled.graphs or result not in ("identical", "rounding"):
        return f"{compiled.graphs} graphs, {result}"
    return (
        "pass"
        + ", with graph breaks" * bool(compiled.graph_breaks)
        + ", recompiles" * bool(compiled.recompiles)
    )


def measure(runner: Runner, script: str, cell: Cell, override: Override | None) -> str:
    experiment = Experiment(
        script, {}, cell, override, fresh=True, ends_in_dynamo=bool(override), models="tiny"
    )
    with mock.patch.object(runner.trials.pool, "note_memory") as samples:
        result = runner.observe(experiment, lambda work: None)
    peak = max((call.args[0] for call in samples.call_args_list), default=0) / GB
    torch, release, *_ = cell.packages.values()
    return f"{release} | {torch} | {outcome(result.observation)} | {peak:.1f} | {result.seconds:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="*", default=list(OLD_RELEASES))
    parser.add_argument("--only", choices=["old", "newest"])
    parser.add_argument("--inductor", action="store_true")
    arguments = parser.parse_args()
    override = None if arguments.inductor else Override(arguments={"backend": "eager"})
    os.environ["COMPILE_TRIAGE_HUB_URL"] = "off"
    print("| script | release | torch | result | GB | s |")
    print("| --- " * 6 + "|")
    with closing(Runner(RunnerSettings(trial_memory_gb=MEMORY_CAP_GB))) as runner:
        runner.prepare_for(Matrix(python=PYTHON))
        for name in (Path(each).stem for each in arguments.scripts):
            script, _ = move_to_cpu((SCRIPTS / f"{name}.py").read_text())
            ages = {
                "old": (LATER_TORCH.get(name, OLD_TORCH), OLD_RELEASES[name]),
                "newest": (NEW_TORCH, None),
            }
            for age in [arguments.only] if arguments.only else ages:
                cell = cell_for(runner, script, *ages[age])
                print(f"| `{name}` | {measure(runner, script, cell, override)} |", flush=True)


if __name__ == "__main__":
    main()
