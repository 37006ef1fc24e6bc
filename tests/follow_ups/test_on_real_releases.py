"""Follow-ups with real torch, in the sandbox."""

import json
import re
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from testkit.fake_executor import job, releases
from tests.follow_ups.padding import bury
from tests.models.conftest import RELEASES
from tests.runner.test_commands import EXAMPLE, command
from workers.execution.runner import Runner
from workers.follow_ups.minimise.as_test import NAME, written_tests
from workers.follow_ups.minimise.drafts import count_lines
from workers.schema.channels import commit_of, commit_version
from workers.schema.follow_up import FollowUp, FollowUpRequest, PullRequest
from workers.schema.triage import Cell
from workers.search.executor import Experiment
from workers.settings import RunnerSettings

pytestmark = pytest.mark.torch
SCRIPT = """\
import torch
from diffusers import scale

torch.compile(scale, backend="eager", fullgraph=True)(torch.ones(2))
"""


class TaggedRunner(Runner):
    """Its releases of diffusers are a test repository's tags, all over one real environment."""

    def __init__(self, repository):
        super().__init__(RunnerSettings.load(), repositories={"diffusers": str(repository.folder)})
        self.repository = repository

    def releases(self, package):
        real = super().releases(package)
        return [*releases(["0.0.1", "0.0.2"], self.pythons()), *real] if package == "diffusers" else real

    def observe(self, experiment, on_work):
        version = experiment.cell.packages["diffusers"]
        commit = commit_of(version) or self.repository.git("rev-parse", f"v{version}^{{commit}}")
        packages = RELEASES | {"diffusers": commit_version(RELEASES["diffusers"], commit)}
        return super().observe(
            replace(experiment, cell=experiment.cell.model_copy(update={"packages": packages})), on_work
        )


def python_of(runner):
    return next(each for each in ("3.11", "3.12", "3.10") if runner.interpreters.find(each))


def test_a_repository_is_bisected_and_a_pull_request_tried_with_nothing_built(repository, tmp_path):
    repository.release("0.0.1")
    repository.commit("+broken", times=3)
    repository.commit("-broken")
    repository.branch("feature")
    culprit = repository.commit("+bug")
    repository.merge("feature")
    repository.release("0.0.2")
    (repository.folder / "setup.py").write_text(f"open({str(tmp_path / 'built')!r}, 'w')")
    repository.pull_request(7, "-bug")
    with closing(TaggedRunner(repository)) as runner:
        runner.check()
        runner.mirrors["diffusers"].release_commits("0.0.1", "0.0.2")
        versions = {"torch": [RELEASES["torch"]], "diffusers": ["0.0.1", "0.0.2"]}
        asked = job(RELEASES["torch"], SCRIPT, packages={"diffusers": "0.0.2"}, versions=versions)
        asked = asked.model_copy(
            update={"matrix": asked.matrix.model_copy(update={"python": python_of(runner)})}
        )
        verdict = runner.investigate(asked, lambda progress: None)
        request = FollowUpRequest(asked=["commit"], pull_requests=[PullRequest(number=7)])
        result = runner.follow_up(FollowUp(request=request, verdict=verdict), asked, lambda progress: None)
    assert (result.first_bad_commit, result.pull_requests[0].effect) == (culprit, "fixes")
    assert "half a rename" in [
        t.observation.eager.error.message for t in result.further_trials if t.outcome == "other"
    ]
    assert not (tmp_path / "built").exists()


def test_a_buried_script_shrinks():
    issue = Path(EXAMPLE).read_text()
    script = re.search(r"```python\n(.*?)```", issue, re.DOTALL)[1]
    flags = ["--versions", "torch=2.4.1,2.5.1", "--upstream"]
    result = json.loads(
        command("triage", "-", "--json", *flags, stdin=issue.replace(script, bury(script))).stdout
    )
    assert result["first_bad"] == "2.5.1"
    assert count_lines(result["minimal"]) <= count_lines(script) < count_lines(result["script"]) - 99
    assert "met.update(map(abs, tags))" in result["minimal_test"]
    assert result["minimal"] in result["upstream"]["body"]


@pytest.mark.parametrize(
    ("kind", "faulty", "sound"),
    [
        ("wrong-result", "x + torch.compiler.is_compiling()", "x + 1"),
        ("graph-break", "(x + 1, print())[0] + 1", "x + 1"),
        ("recompile", "x + len(word)", "x + 1"),
    ],
)
def test_a_script_with_no_assertion_of_its_own_gets_one_that_can_fail(kind, faulty, sound):
    calls = "for word in ('a', 'bb', 'ccc', 'dddd'):\n    f(torch.ones(2), word)\n"
    with closing(Runner(RunnerSettings.load())) as runner:
        runner.check()
        cell = Cell(python=python_of(runner), device="cpu", packages={"torch": "2.6.0"})
        ends = []
        for line in (faulty, sound):
            script = (
                f"import torch\n@torch.compile(backend='eager')\ndef f(x, word):\n    return {line}\n{calls}"
            )
            *_, test = written_tests(script, kind, {})
            run = runner.observe(
                Experiment(f"{test}{NAME}()", {}, cell, ends_in_dynamo=True), print
            ).observation.compiled
            ends.append(run.error.type if run.error else run.ended)
    assert ends == ["AssertionError", "finished"]
