"""Causes, commits and pull requests of torch, through the real service and on real releases."""

import re
import subprocess
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import requests

from testkit.processes import wait_until
from testkit.torch_history import make_history, python_files
from tests.runner.test_commands import command
from tests.server.test_end_to_end import EXAMPLE, PATIENCE_SECONDS, has_failed
from workers.execution.runner import Runner
from workers.sandbox.supervision import Limits
from workers.settings import RunnerSettings

pytestmark = pytest.mark.torch

RELEASES = ("2.4.1", "2.5.1", "2.6.0")
TORCH = "Acme/pytorch"
OTHER_BUGS = [  # of which the first executes the function that the fix changes
    "def f(x, s):\n    s.add(1)\n    print(s)\n    return x + 1\n"
    "torch.compile(f, backend='eager', fullgraph=True)(torch.ones(1), set())",
    "torch.compile(lambda x: print(x), backend='eager', fullgraph=True)(torch.ones(1))",
]


def git(folder, *arguments, **options):
    line = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
    return subprocess.run(line, check=True, capture_output=True, text=True, **options).stdout.strip()


def plain_cells():
    cells = Runner(RunnerSettings.load()).store.cells()
    return {folder: cell for folder, cell in cells.items() if not cell.companions and len(cell.packages) == 1}


@pytest.fixture(scope="module")
def installs():
    """Each release's site-packages."""
    assert not command("environments", "prepare", "--versions", f"torch={','.join(RELEASES)}").returncode
    folders = {cell.packages["torch"]: folder for folder, cell in plain_cells().items()}
    return {version: next(folders[version].glob("venv/lib/*/site-packages")) for version in RELEASES}


def passes_when_patched(patch, folder, cell):
    """In a plain Python, with the files that `patch` has changed mounted over the install's."""
    with (
        closing(Runner(RunnerSettings.load())) as runner,
        runner.environment(cell, print, inductor=False) as built,
    ):
        [site_packages] = built.folder.glob("venv/lib/*/site-packages")
        inside = Path("/env", site_packages.relative_to(built.folder / "venv"))
        files = re.findall(r"^\+\+\+ b/(.+)", patch, re.MULTILINE)
        for file in files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes((site_packages / file).read_bytes())
        subprocess.run(["patch", "-p1", "--fuzz=0"], input=patch, text=True, cwd=folder, check=True)
        subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
        patched = replace(built, mounts=built.mounts | {str(inside / file): folder / file for file in files})
        script = re.search(r"```python\n(.*?)```", EXAMPLE, re.DOTALL)[1]
        return not runner.sandbox.run([built.python, "-c", script], patched.contents(), Limits(300)).status


def test_from_an_issue_to_its_cause_its_commits_and_a_check_of_its_fix(
    installs, configure, processes, github, tmp_path, open_folder
):
    repository = tmp_path / "pytorch"
    # Dynamo's files alone: git takes most of a minute to store every state of all the others.
    make_history(repository, {each: python_files(installs[each], "torch/_dynamo") for each in RELEASES})
    configure(
        VERSIONS=f"torch={','.join(RELEASES)}",
        REPOSITORIES=f"torch=file://localhost{repository}",
        MAX_ATTEMPTS=1,
    )
    processes.start_serve()

    def wait_for(condition):
        def step():
            while github.outbox:
                processes.deliver(github.outbox.popleft())
            assert not has_failed(processes)
            return condition()

        return wait_until(step, PATIENCE_SECONDS)

    title, _, body = EXAMPLE.partition("\n")
    issue = github.open_issue(body, title.removeprefix("# "), repository=TORCH)
    wait_for(lambda: issue.verdicts and "Caused by" in issue.verdict)
    found = requests.get(f"{processes.address}/api/issues/{TORCH}/1", timeout=60).json()["sequel"]
    [*_, bad] = (cell for cell in plain_cells().values() if cell.packages["torch"] == "2.5.1")
    for key, commit_key, (older, newer) in (
        ("cause", "first_bad_commit", RELEASES[:2]),
        ("fix", "fixed_by_commit", RELEASES[1:]),
    ):
        cause, commit = found[key], found[commit_key]
        assert cause["verified"] and len(cause["definitions"]) <= 10 and cause["patch"] in issue.verdict
        assert passes_when_patched(cause["patch"], open_folder / key, bad)
        assert commit in git(
            repository, "rev-list", f"v{older}..v{newer}", "--", cause["definitions"][0]["file"]
        )
        assert commit[:10] in issue.verdict

    git(repository, "checkout", "--quiet", "-b", "fix", "v2.5.1")
    git(repository, "apply", "--index", input=found["fix"]["patch"])
    git(repository, "commit", "-m", "Trace set.update of any iterable")
    git(repository, "checkout", "--quiet", "-b", "revert")
    git(repository, "revert", "--no-edit", "HEAD")
    git(repository, "checkout", "--quiet", "-b", "native", "v2.5.1")
    Path(repository, "torch/csrc").mkdir(exist_ok=True)
    Path(repository, "torch/csrc/guards.cpp").write_text("int main() {}\n")
    git(repository, "add", ".")
    git(repository, "commit", "-m", "Speed up guards")
    git(repository, "checkout", "--quiet", "main")
    pulls = {}
    for branch, target in {"fix": "v2.5.1", "revert": "fix", "native": "v2.5.1"}.items():
        pull = pulls[branch] = github.open_issue("", branch, repository=TORCH, is_pull_request=True)
        merge = git(
            repository, "commit-tree", f"{branch}^{{tree}}", "-p", target, "-p", branch, "-m", "Merge"
        )
        git(repository, "update-ref", f"refs/pull/{pull.number}/head", branch)
        git(repository, "update-ref", f"refs/pull/{pull.number}/merge", merge)

    github.say(issue, f"/triage try #{pulls['fix'].number}\n/triage try #{pulls['native'].number}")
    wait_for(lambda: "**fixes it**" in issue.verdict)
    assert "changes compiled code" in issue.verdict and "each laid over torch 2.5.1" in issue.verdict

    github.configs[TORCH] = "follow_ups: []\nversions: {torch: [2.5.1]}"
    others = [
        github.open_issue(f"```python\nimport torch\n{bug}\n```\ntorch 2.5.1", repository=TORCH)
        for bug in OTHER_BUGS
    ]
    wait_for(lambda: all("reproduced" in other.labels for other in others))
    answers = {}
    for name in ("fix", "revert"):
        github.say(pull := pulls[name], "/triage check")
        [answers[name]] = wait_for(lambda pull=pull: "Checked at" in "".join(pull.replies) and pull.replies)
    rest = "Of 3 stored scripts, 2 behave as before."
    assert [line.strip() for line in answers["fix"].splitlines()[:2]] == [
        "**Fixes** #1: failing before, and passing with it.",
        rest,
    ]
    assert answers["revert"].startswith("**Brings back** #1: ") and rest in answers["revert"]

    result = command("check", "torch=2.6.0", "--json", HOME=str(tmp_path / "home"))
    assert re.findall(r'#(\d+)".*"effect": "(\w+)"', result.stdout) == [
        ("1", "fixes"),
        ("5", "nothing"),
        ("6", "nothing"),
    ]
