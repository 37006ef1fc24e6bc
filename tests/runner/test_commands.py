import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from workers.schema.triage import Cell

pytestmark = pytest.mark.slow  # each starts the command, which asks the package index
EXAMPLE = str(Path(__file__).parents[2] / "examples/regression.md")


def command(*arguments, stdin="", **settings):
    variables = os.environ | {f"COMPILE_TRIAGE_{name}": value for name, value in settings.items()}
    line = [sys.executable, "-m", "bot.cli", *arguments]
    return subprocess.run(line, input=stdin, env=variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.md"], "missing.md"),
        (["-"], "empty"),
        ([EXAMPLE, "--versions", "torch=2.5.99"], "unknown version torch 2.5.99"),
        ([EXAMPLE, "--versions", "torch=latest"], "unknown version torch 'latest'"),
        ([EXAMPLE, "--versions", "2.5.1"], "PACKAGE=V,V"),
        (["-", "--versions", "troch=2.6.0"], "troch is not a package"),
        ([EXAMPLE, "--python", "2.7"], "unknown version of Python"),
        ([EXAMPLE, "--device", "tpu"], "unknown device"),
        ([EXAMPLE, "--interpreter", "no-such-python"], "no such interpreter"),
        ([EXAMPLE, "--interpreter", "true"], "is no Python"),
        ([EXAMPLE, "--repository", "https://example.com/diffusers"], "PACKAGE=URL"),
        ([EXAMPLE, "--repository", "diffusers=no/such/folder"], "no such folder"),
        ([EXAMPLE, "--try", "dynamic=False"], "name a pull request"),
        ([EXAMPLE, "--try", "12", "--no-sandbox"], "in the sandbox only"),
        ([EXAMPLE, "--minimise", "--no-sandbox"], "in the sandbox only"),
        ([EXAMPLE, "--duplicates-in", "no/such/folder"], "no such folder"),
        (["-", "--no-sandbox"], "for a local file alone"),
        (["acme/widgets#1", "--no-sandbox"], "for a local file alone"),
    ],
)
def test_bad_input_is_one_line_and_status_2(arguments, cause):
    done = command("triage", *arguments, "--json", GITHUB_URL="http://127.0.0.1:9")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert cause in done.stderr


def test_a_broken_runner_is_one_line_and_status_1():
    done = command("triage", EXAMPLE, ENVIRONMENTS="/proc/nowhere")
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert "COMPILE_TRIAGE_ENVIRONMENTS" in done.stderr


def test_an_issue_about_something_else_gets_no_comment_and_no_label():
    found = json.loads(command("triage", "-", "--json", stdin="Typo in the docs\n\nIt says teh.").stdout)
    assert (found["status"], found["comment"], found["labels"]) == ("ignored", "", [])


def test_doctor_passes_here_and_fails_on_a_folder_it_cannot_use():
    assert command("doctor").returncode == 0
    done = command("doctor", ENVIRONMENTS="/proc/nowhere")
    assert (done.returncode, "FAIL  disk" in done.stdout) == (1, True)


@pytest.mark.torch
def test_the_example_gets_its_verdict():
    done = command(
        "triage", EXAMPLE, "--json", "--labels", "pytorch", VERSIONS="torch == 2.4.1, 2.5.1, 2.6.0"
    )
    found = json.loads(done.stdout)
    keys = ["status", "kind", "package", "last_good", "first_bad", "fixed_in", "layer"]
    assert [found[key] for key in keys] == [
        "reproduced",
        "error",
        "torch",
        "2.4.1",
        "2.5.1",
        "2.6.0",
        "dynamo",
    ]
    assert found["comment"].startswith("**Regression in torch 2.5.1**, fixed in 2.6.0.")
    assert found["labels"] == ["oncall: pt2", "module: dynamo", "module: regression", "has workaround"]
    assert "bad   torch 2.5.1" in done.stderr


@pytest.mark.torch
def test_without_the_sandbox_a_local_file_still_gets_its_verdict(tmp_path):
    (script := tmp_path / "repro.py").write_text(
        "import torch\ntorch.compile(lambda x: x.view(7), backend='eager')(torch.ones(2))\n"
    )
    done = command("triage", script, "--json", "--versions", "torch=2.6.0", "--no-sandbox")
    assert json.loads(done.stdout)["status"] == "not-a-compile-bug", done.stderr


@pytest.mark.torch
def test_an_existing_interpreter_is_a_cell_and_needs_no_index(runner, python, open_folder):
    cell = Cell(python=python, device="cpu", packages={"torch": "2.6.0"})
    with runner.environment(cell, lambda work: None, inductor=False) as built:
        # The sandbox's user must be able to read the interpreter too, so this one is the runner's own copy.
        interpreter = runner.interpreters.find(python)
        prefix = built.mounts.get(str(interpreter.prefix), interpreter.prefix)
        executable = prefix / interpreter.executable.relative_to(interpreter.prefix)
        subprocess.run([executable, "-m", "venv", "--without-pip", open_folder / "own"], check=True)
        packages = next(built.folder.glob("venv/lib/*/site-packages"))
        (next(open_folder.glob("own/lib/*/site-packages")) / "torch.pth").write_text(str(packages))
        own = str(open_folder / "own/bin/python")
        done = command("doctor", "--interpreter", own, INDEX_URL="file:///none")
        script = "import torch\ntorch.compile(torch.sin, backend='eager')"
        triaged = command(
            "triage", "-", "--comment", "--interpreter", own, stdin=script, INDEX_URL="file:///none"
        )
    assert f"triage - --device cpu --python {python} --comment --interpreter {own} <<" in triaged.stdout
    assert done.returncode == 0, done.stdout
    assert "triage    torch 2.6.0+" in done.stdout
