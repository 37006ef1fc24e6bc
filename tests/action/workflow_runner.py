"""Runs the reusable workflow and action.yml from their own text: conditions, outputs, artifacts and shell.

Each job gets a new folder, a token with its own permissions, and nothing else. The steps that install
software are left out, and the cache always has its key, so that the job `cache` installs nothing.

`compile-triage` takes seconds to import, so only the jobs named in `apart` start it as a process. In the
others the shell calls a stub that records its arguments and variables, and this process runs the command.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml
from typer.testing import CliRunner

from bot.cli.main import app
from testkit.samples import REPOSITORY
from tests.action.local_steps import READ_TOKEN, WRITE_TOKEN

ROOT = Path(__file__).parents[2]
WORKFLOW = yaml.safe_load((ROOT / ".github/workflows/triage.yml").read_text())
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
TOKENS = {"read": READ_TOKEN, "write": WRITE_TOKEN, None: "may-do-nothing"}
EXPRESSION = re.compile(r"\$\{\{(.*?)\}\}", re.DOTALL)
TOKEN = re.compile(r"'[^']*'|!=|&&|\|\||!|\w+\(|[a-z][\w.-]*")
OPERATORS = {"&&": " and ", "||": " or ", "!": " not ", "!=": "!="}
FUNCTIONS = {"startsWith": str.startswith, "fromJSON": json.loads, "always": lambda: True, "cancelled": bool}
STAND_IN = '#!/bin/sh\nprintf "%s\\n" "$@" >"$RUNNER_TEMP/arguments"\nenv -0 >"$RUNNER_TEMP/variables"\n'


def install_command(temp, text):
    command = temp / "compile-triage-venv/bin/compile-triage"
    command.parent.mkdir(parents=True)
    command.write_text(text)
    command.chmod(0o755)


def run_noted_command(temp):
    arguments = (temp / "arguments").read_text().splitlines()
    variables = dict(each.split("=", 1) for each in (temp / "variables").read_text().split("\0") if each)
    done = CliRunner().invoke(app, arguments, env=variables, catch_exceptions=False)
    assert done.exit_code == 0, done.output


def evaluate(expression, contexts):
    def look_up(path):
        value = contexts
        for key in path.split("."):
            value = value.get(key, "") if isinstance(value, dict) else ""
        return value

    def in_python(match):
        token = match[0]
        if token in OPERATORS:
            return OPERATORS[token]
        return token if token.endswith(("'", "(")) else f"look_up({token!r})"

    return eval(f"({TOKEN.sub(in_python, expression)})", {**FUNCTIONS, "look_up": look_up})


def filled(mapping, contexts):
    def text(match):
        value = evaluate(match[1], contexts)
        return json.dumps(value) if isinstance(value, bool) else str(value)

    return {key: EXPRESSION.sub(text, str(value)) for key, value in mapping.items()}


def is_due(holder, contexts):
    return evaluate(EXPRESSION.sub(r"\1", holder.get("if", "always()")), contexts)


class LocalWorkflow:
    def __init__(self, github, place, event, apart, **inputs):
        self.apart = apart
        self.github, self.place = github, Path(tempfile.mkdtemp(dir=place))
        self.name, self.payload = event
        declared = WORKFLOW[True]["workflow_call"]["inputs"]  # YAML reads the key `on` as true
        self.inputs = {name: about["default"] for name, about in declared.items()} | inputs
        self.needs, self.artifacts, self.tokens = {}, {}, {}
        (self.place / "event.json").write_text(json.dumps(self.payload))
        (self.place / "summary").touch()

    @property
    def summary(self):
        return (self.place / "summary").read_text()

    def run(self):
        for name, job in WORKFLOW["jobs"].items():
            token = TOKENS[job["permissions"].get("issues")]
            temp = self.place / name
            contexts = {
                "github": {"event": self.payload, "event_name": self.name, "token": token, "run_attempt": 1},
                "inputs": self.inputs,
                "needs": {key: self.needs.get(key) for key in _listed(job.get("needs", []))},
                "runner": {"temp": str(temp), "environment": "github-hosted", "arch": "X64"},
                "steps": {},
            }
            if is_due(job, contexts):
                temp.mkdir()
                if name in self.apart:
                    (temp / "compile-triage-venv").symlink_to(sys.prefix)
                else:
                    install_command(temp, STAND_IN)
                self._steps(name, job["steps"], contexts, filled(WORKFLOW["env"], contexts))
                self.needs[name] = {"outputs": filled(job.get("outputs", {}), contexts)}
        return self

    def _steps(self, job, steps, contexts, variables):
        for step in steps:
            if step.get("id") not in ("install", "sandbox") and is_due(step, contexts):
                outputs = self._step(job, step, contexts, variables)
                contexts["steps"][step.get("id")] = {"outputs": outputs, "outcome": "success"}

    def _step(self, job, step, contexts, variables):
        given = filled(step.get("with", {}), contexts)
        match step.get("uses", "").partition("@")[0]:
            case "":
                return self._shell(job, step, contexts, variables | filled(step.get("env", {}), contexts))
            case "./":
                assert given.keys() <= ACTION["inputs"].keys()
                defaults = {name: about.get("default") for name, about in ACTION["inputs"].items()}
                inner = contexts | {"inputs": defaults | given, "steps": {}}
                self._steps(job, ACTION["runs"]["steps"], inner, variables)
                return filled({name: about["value"] for name, about in ACTION["outputs"].items()}, inner)
            case "actions/upload-artifact" if Path(given["path"]).exists():
                assert given["name"] not in self.artifacts
                self.artifacts[given["name"]] = Path(given["path"])
                return {"artifact-id": given["name"]}
            case "actions/cache/restore":
                return {"cache-hit": "true"}
            case "actions/download-artifact":
                source, target = self.artifacts[given["artifact-ids"]], Path(given["path"])
                # An artifact holds files alone, without empty folders or permissions.
                for path in filter(Path.is_file, source.rglob("*")):
                    (target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, target / path.relative_to(source))
        return {}

    def _shell(self, job, step, contexts, variables):
        self.tokens[job] = variables.get("GITHUB_TOKEN")
        output = Path(contexts["runner"]["temp"], "output")
        output.write_text("")
        usual = {
            "GITHUB_EVENT_NAME": self.name,
            "GITHUB_EVENT_PATH": str(self.place / "event.json"),
            "GITHUB_API_URL": self.github.address,
            "GITHUB_REPOSITORY": REPOSITORY,
            "GITHUB_OUTPUT": str(output),
            "GITHUB_STEP_SUMMARY": str(self.place / "summary"),
            "RUNNER_TEMP": contexts["runner"]["temp"],
            "RUNNER_ENVIRONMENT": contexts["runner"]["environment"],
        }
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
        done = subprocess.run(command, env=os.environ | usual | variables, capture_output=True, text=True)
        assert done.returncode == 0, f"{job}: {done.stdout}{done.stderr}"
        if (output.parent / "arguments").exists():
            run_noted_command(output.parent)
        return dict(line.split("=", 1) for line in output.read_text().splitlines())


def _listed(value):
    return [value] if isinstance(value, str) else value
