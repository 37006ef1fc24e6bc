"""The step `post` trusts nothing that comes from the machine that ran the script."""

import json

import pytest

from bot.action.record import UnsafeTextError, vet
from bot.reading.report import Report
from bot.writing.comment import write_comment
from bot.writing.markdown import block, span
from testkit.fake_executor import history_executor, triage
from testkit.samples import REPOSITORY, VERDICT
from workers.known import known_failures
from workers.schema.triage import Diagnosis

ACTIVE = [
    "@someone",
    "&#64;someone",
    "see #12",
    "other/repo#12",
    "https://example.com",
    "www.example.com",
    "[here](//example.com)",
    "[here](https://github.com/other/repo/pull/1)",
    "[here](https://github.com/pytorch/pytorch/compare/../../../other)",
    "![](picture.png)",
    "<img src=x>",
    "<!-- hidden",
    "<details><summary>`@someone`</summary>",
    f"{'> ' * 30}@someone",
]


@pytest.mark.parametrize("text", ACTIVE)
def test_what_github_would_act_on_passes_only_as_code(text):
    with pytest.raises(UnsafeTextError):
        vet(text, REPOSITORY)
    vet(f"{span(text)}\n\n{block(text, 1000)}", REPOSITORY)


@pytest.mark.parametrize("name", known_failures())
def test_the_words_of_every_known_failure_pass(name):
    known = known_failures()[name]
    findings = triage(history_executor("2.4.1+ 2.5.1x 2.6.0+"), "2.5.1")
    diagnosis = Diagnosis(name=name, title=known.title, cause=known.cause)
    comment = write_comment(
        Report(is_compile=True), findings.model_copy(update={"known": diagnosis}), "a/b#1"
    )
    assert known.title in comment
    vet("\n\n".join([comment, *(remedy.title for remedy in known.remedies)]), REPOSITORY)


def forged(steps, change):
    issue = steps.github.open_issue()
    run = steps.start().read().run()
    path = run.folder / "results/1.json"
    result = json.loads(path.read_text())
    change(result["findings"])
    path.write_text(json.dumps(result))
    return issue, run.post()


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"package": "torch @someone"},
        {"known": {"name": "x", "title": "[x](https://example.com)", "cause": ""}},
        {"status": "inconclusive", "why": {"code": "as-stored", "subject": "@someone"}},
        {"status": "ignored"},
        {"status": "@someone"},
        {"releases": []},
        {"last_good": "@someone"},
    ],
    ids=str,
)
def test_a_forged_result_is_refused(steps, fields):
    issue, run = forged(steps, lambda findings: findings.update(fields))
    assert "Could not run" in issue.verdict and issue.labels == []
    assert not any(word in issue.verdict + run.summary for word in ("@someone", "example.com"))


@pytest.mark.slow
def test_a_credential_in_a_result_is_masked(steps):
    issue, _ = forged(steps, lambda findings: findings.update(evidence="hf_" + "a1B2" * 9))
    assert VERDICT in issue.verdict and "hf_" not in issue.verdict


@pytest.mark.slow
def test_the_files_cannot_choose_the_issue(steps):
    other, issue = steps.github.open_issue(), steps.github.open_issue()
    run = steps.start().read().run()
    work = json.loads((run.folder / "work.json").read_text())
    work["assignments"][0]["number"], work["visits"] = other.number, [other.number]
    (run.folder / "work.json").write_text(json.dumps(work))
    (run.folder / f"results/{issue.number}.json").rename(run.folder / f"results/{other.number}.json")
    run.post()
    assert steps.github.writes == []


@pytest.mark.slow
def test_no_link_is_followed(steps, tmp_path):
    issue = steps.github.open_issue()
    run, outside = steps.start().read().run(), tmp_path / "outside"
    outside.mkdir()
    (run.folder / "artifacts").symlink_to(outside)
    path = run.folder / "results/1.json"
    path.symlink_to(path.rename(outside / "result.json"))
    run.post()
    assert "Could not run" in issue.verdict and [each.name for each in outside.iterdir()] == ["result.json"]
