"""Tests the workflow's YAML files, by running them step by step on real releases of torch."""

import os
import subprocess
import zipfile

import pytest
import yaml

from testkit.samples import REPOSITORY, WORD
from tests.action.local_steps import CLOCK, last_event, record_of
from tests.action.workflow_runner import (
    ACTION,
    ROOT,
    WORKFLOW,
    LocalWorkflow,
    evaluate,
    filled,
    install_command,
)

TITLE, _, BODY = (ROOT / "examples/regression.md").read_text().replace("aot_eager", "eager").partition("\n")
HEADLINE = "**Reproduced on torch 2.5.1**"
SECRET_LINE = f"print('{WORD}')\n"


@pytest.mark.torch
def test_an_issue_from_its_opening_to_its_fix(workflow_github, tmp_path):
    github = workflow_github
    github.configs[REPOSITORY] = "follow_ups: []\npython: 3.11"

    def workflow(event=None, torch="2.5.1", apart=("run",)):
        settings = f"# the releases\nCOMPILE_TRIAGE_VERSIONS=torch={torch}\n"
        return LocalWorkflow(github, tmp_path, event or last_event(github), apart, settings=settings).run()

    body = BODY.replace("met = set()\n", f"{SECRET_LINE}met = set()\n")
    issue = github.open_issue(body, f"{TITLE} $(touch {tmp_path}/ran) ${{{{ github.token }}}}")
    opened = workflow(apart=WORKFLOW["jobs"])
    assert list(opened.needs) == ["read", "run", "post"] and opened.tokens["run"] == ""
    assert HEADLINE in issue.verdict and HEADLINE in opened.summary
    assert {"reproduced", "dynamo"} <= set(issue.labels) and not (tmp_path / "ran").exists()
    artifacts = opened.artifacts["triage-1"] / "1"
    reproducer = (artifacts / "reproducer.py").read_text()
    assert "met.update" in reproducer and reproducer.strip() in issue.verdict
    assert "Reproduced on torch" in (artifacts / "page.html").read_text()
    assert zipfile.ZipFile(artifacts / "trace.zip").namelist()

    refused = github.say(issue, "/triage retract", "stranger")
    assert list(workflow().needs) == ["read", "answer"]
    assert refused.reactions == {"-1"} and "Retracted" not in issue.verdict

    night = workflow(CLOCK, torch="2.5.1,2.6.0")
    assert list(night.needs) == ["read", "run", "post", "cache"]
    assert "fixed in 2.6.0" in issue.verdict and "fixed in 2.6.0" in issue.replies[-1]

    github.edit(issue, body.replace(SECRET_LINE, f"{SECRET_LINE}print(1)\n"))
    assert list(workflow().needs) == ["read", "answer"]
    assert "has been edited since" in issue.verdict and WORD in issue.verdict

    github.edit(issue, BODY)
    workflow()
    assert WORD not in issue.verdict + record_of(issue).model_dump_json()
    assert f"{HEADLINE}, fixed in 2.6.0" in issue.verdict

    accepted = github.say(issue, "/triage versions torch=2.6.0")
    assert list(workflow().needs) == ["read", "answer", "run", "post"]
    assert accepted.reactions == {"+1"} and "Tried on torch 2.6.0" in issue.verdict
    assert record_of(issue).verdict.findings.trials[0].outcome == "good"
    assert "reproduced" not in issue.labels


@pytest.mark.parametrize(
    ("given", "runner", "is_own"),
    [
        ("ubuntu-24.04", "ubuntu-24.04", "false"),
        ("gpu", "gpu", "true"),
        ('["self-hosted", "gpu"]', ["self-hosted", "gpu"], "true"),
        ('{"group": "gpus"}', {"group": "gpus"}, "true"),
    ],
)
def test_the_input_names_the_runner_and_tells_read_whose_it_is(given, runner, is_own):
    contexts = {"inputs": {"runs-on": given}}
    assert evaluate(WORKFLOW["jobs"]["run"]["runs-on"][3:-2], contexts) == runner
    assert filled(WORKFLOW["env"], contexts) == {"COMPILE_TRIAGE_SELF_HOSTED": is_own}


def take_the_step(place, settings):
    """Run action.yml's last step, with a command that prints the one setting that it was given."""
    install_command(place, '#!/bin/sh\nprintf %s "${COMPILE_TRIAGE_X-unset}"')
    shell = ["bash", "-eo", "pipefail", "-c", ACTION["runs"]["steps"][-1]["run"]]
    variables = {"PATH": os.environ["PATH"], "RUNNER_TEMP": str(place), "SETTINGS": settings}
    return subprocess.run(shell, env=variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("COMPILE_TRIAGE_X=torch=2.5.1,2.6.0 peft=0.14.0", "torch=2.5.1,2.6.0 peft=0.14.0"),
        ('COMPILE_TRIAGE_X="torch=2.5.1,2.6.0"', "torch=2.5.1,2.6.0"),
        ("export COMPILE_TRIAGE_X='triage: #1'  # ours", "triage: #1"),
        ("  COMPILE_TRIAGE_X: /mnt/cache \r", "/mnt/cache"),
        ("COMPILE_TRIAGE_X = a#b # why", "a#b"),
        ("COMPILE_TRIAGE_X=$(echo ran)", "$(echo ran)"),
        ("COMPILE_TRIAGE_X=", ""),
        ("# COMPILE_TRIAGE_X=1\n\r\n", "unset"),
    ],
)
def test_a_setting_may_be_written_as_in_a_shell_or_in_yaml(tmp_path, line, value):
    assert take_the_step(tmp_path, line).stdout == value


@pytest.mark.parametrize("line", ["DEVICE=cuda", 'COMPILE_TRIAGE_X="cuda'])
def test_a_line_that_is_no_setting_fails_the_step(tmp_path, line):
    done = take_the_step(tmp_path, line)
    assert done.returncode == 2 and "must be COMPILE_TRIAGE_NAME=value" in done.stdout


def test_no_shell_holds_an_expression():
    steps = [*ACTION["runs"]["steps"], *(step for job in WORKFLOW["jobs"].values() for step in job["steps"])]
    assert [step for step in steps if "${{" in step.get("run", "")] == []


def test_the_job_that_runs_scripts_has_no_permission_and_cannot_write_the_cache():
    jobs = WORKFLOW["jobs"]
    assert jobs["run"]["permissions"] == {} and jobs["run"]["cache-mode"] == "read"
    assert [name for name, job in jobs.items() if job.get("cache-mode") != "none"] == ["run", "cache"]


def test_the_readme_shows_the_example_which_grants_what_the_jobs_need():
    example = (ROOT / "examples/workflow.yml").read_text()
    assert example in (ROOT / "README.md").read_text()
    needed = {permission for job in WORKFLOW["jobs"].values() for permission in job["permissions"].items()}
    assert needed - {("issues", "read")} == set(yaml.safe_load(example)["permissions"].items())
