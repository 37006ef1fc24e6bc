"""Times `scrub --project` on 200 passing tests against plain pytest: python -m benchmarks.project

The tests are small and stop before Inductor, so that our fixed costs weigh as much as they can. Plain pytest
has the same environment and bytecode. Installs are off the clock.
"""

import argparse
import json
import subprocess
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from benchmarks.runner import COMMAND
from repro_templates.harness.request import BYTECODE
from workers.environments.provisioning import compile_bytecode
from workers.execution.runner import Runner
from workers.sandbox.supervision import Limits
from workers.schema.triage import Cell, Matrix, Project, ProjectTest
from workers.settings import RunnerSettings

COUNT = 200
CELL = Cell(python="3.11", device="cpu", packages={"torch": "2.6.0"})
TESTS = f"""\
import pytest, torch

@pytest.mark.parametrize("size", range(1, {COUNT + 1}))
def test_scales(size):
    torch._dynamo.reset()
    scale, x = lambda x: (x * size).softmax(0), torch.rand(size)
    torch.testing.assert_close(torch.compile(scale, backend="aot_eager", fullgraph=True)(x), scale(x))
"""
PLAIN_PYTEST = f"""\
mkdir -p /tmp/bytecode/wheels && ln -s /bytecode/* /tmp/bytecode
ln -s /wheels/0/{BYTECODE.format(CELL.python)} /tmp/bytecode/wheels/0
PYTHONPYCACHEPREFIX=/tmp/bytecode PYTHONPATH=/wheels/0 python -m pytest -q -p no:cacheprovider /checkout
"""


def by_pytest(folder: str) -> float:
    with closing(Runner(RunnerSettings.load())) as runner:
        runner.prepare_for(Matrix(python=CELL.python))
        runner.projects.add_folder(folder)
        test, interpreter = (
            ProjectTest(project=Project(folder=folder), id="."),
            runner.interpreters.find(CELL.python),
        )
        with (
            runner.projects.open(test, CELL.python, interpreter, print) as project,
            runner.environment(CELL, print, inductor=True) as environment,
        ):
            compile_bytecode(runner.sandbox, environment, project.wheel_folders[0], CELL.python)
            contents = replace(project.added_to(environment).contents(), files={})
            started = time.monotonic()
            done = runner.sandbox.run(["sh", "-c", PLAIN_PYTEST], contents, Limits(seconds=600))
            assert f"{COUNT} passed".encode() in done.stdout, done.complaint
            return time.monotonic() - started


def by_scrub(folder: str) -> float:
    flags = ["--project", folder, "--python", CELL.python, "--versions", "torch=2.6.0", "--json"]
    started = time.monotonic()
    done = subprocess.run([*COMMAND, "scrub", ".", *flags], capture_output=True, check=True)
    seconds = time.monotonic() - started
    assert [json.loads(line)["group"] for line in done.stdout.splitlines()] == ["passes"] * COUNT
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_scales.py").write_text(TESTS)
        for _ in range(parser.parse_args().rounds):
            plain, ours = by_pytest(folder), by_scrub(folder)
            print(f"plain pytest {plain:.1f} s, scrub {ours:.1f} s: {ours / plain:.2f} times", flush=True)


if __name__ == "__main__":
    main()
