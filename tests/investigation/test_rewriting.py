"""A script by a language model, or from --script: when one is asked for, and what it can prove."""

import pytest

from bot.jobs import plan
from bot.reading.reader import read_issue
from bot.reading.report import Issue
from bot.writing.comment import write_comment
from testkit.fake_executor import SCRIPT, FakeExecutor, error, failing, passing, releases
from testkit.text_server import chat_endpoint, serving
from workers.schema.observation import Observation, Run
from workers.schema.triage import Findings, Matrix
from workers.search.investigate import investigate

BODY = """\
My model adds one. On torch 2.6.0 with fullgraph=True I get:
```
torch._dynamo.exc.Unsupported: cannot trace this
  Explanation: Dynamo does not know `frobnicate`
```"""
QUOTED = error(message="cannot trace this\nDynamo does not know `frobnicate`", is_the_compilers=True)
PASSES = SCRIPT.replace("+ 1", "+ 2")


def behave(experiment):
    return passing() if "+ 2" in experiment.script else failing(QUOTED)


@pytest.fixture
def model(monkeypatch):
    """It gives each of `replies` in turn."""

    class Model:
        replies, prompts, headers = [], [], []

    def reply(messages):
        Model.prompts.append(messages[-1]["content"])
        return Model.replies.pop(0)

    def answer(request):
        Model.headers.append(str(request.headers) + str(sorted(request.json)))
        return chat_endpoint(reply)(request) if Model.replies else ("{}", 200)

    with serving(answer) as url:
        monkeypatch.setenv("COMPILE_TRIAGE_MODEL_URL", f"{url}/v1")
        monkeypatch.setenv("COMPILE_TRIAGE_MODEL", "small-1")
        yield Model


def fenced(script):
    return f"Here it is:\n```python\n{script}```\n"


def triaged(behave=behave, body=BODY, given=None, **issue):
    report = read_issue(Issue(title="torch.compile fails", body=body, **issue))
    report = report.model_copy(update={"given_script": given})
    found = plan(report, Matrix())
    if not isinstance(found, Findings):
        found = investigate(found, FakeExecutor(behave, torch=releases(["2.6.0"])), lambda progress: None)
    return found, write_comment(report, found, "issue.md")


def test_by_default_no_job_holds_the_issues_text():
    assert read_issue(Issue(title="torch.compile fails", body=BODY)).issue_text is None


def test_the_model_is_shown_what_happened_and_the_comment_names_it(model, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "secret")
    model.replies += [fenced("def f(:\n"), fenced(PASSES), fenced(SCRIPT)]
    found, comment = triaged()
    assert (found.status, found.tie, found.script) == ("reproduced", "quoted error", SCRIPT)
    assert "came from `the language model small-1`" in comment.split("\n")[0]
    first, second, third = model.prompts
    assert "My model adds one" in first and "not valid Python" in second and "No error was raised" in third
    assert not [sent for sent in model.headers if "secret" in sent or "tools" in sent]


def test_the_rounds_end_and_a_passing_script_clears_nothing(model):
    model.replies += [fenced(PASSES)] * 5
    assert (triaged()[0].status, len(model.prompts)) == ("needs-repro", 3)


@pytest.mark.parametrize("replies", [[], ["It takes a GPU."]], ids=["nonsense", "no code"])
def test_a_model_without_a_script_changes_nothing(model, replies):
    model.replies += replies
    assert (triaged()[0].status, len(model.headers)) == ("needs-repro", 1)


@pytest.mark.parametrize(("allowed", "status"), [("false", "needs-repro"), ("true", "reproduced")])
def test_a_private_issue_is_shown_only_if_the_operator_allows(model, monkeypatch, allowed, status):
    monkeypatch.setenv("COMPILE_TRIAGE_MODEL_PRIVATE_ISSUES", allowed)
    model.replies.append(fenced(SCRIPT))
    assert (triaged(is_private=True)[0].status, bool(model.prompts)) == (status, allowed == "true")


@pytest.mark.parametrize("body", [f"{BODY}\n{fenced(SCRIPT)}", "On torch 2.6.0 the result is wrong."])
def test_no_model_is_asked_where_there_is_a_verdict_or_no_error(model, body):
    triaged(body=body)
    assert model.headers == []


def test_a_given_script_gets_the_same_proof():
    found, comment = triaged(given=SCRIPT)
    assert found.status == "reproduced" and "came from `--script`" in comment
    assert triaged(given=PASSES)[0].status == "inconclusive"
    assert triaged(given=SCRIPT, body="On torch 2.6.0 it is wrong.")[0].why.code == "no-quoted-error"


def test_a_given_script_that_fails_in_eager_blames_nobody():
    run = Run(ended="raised", calls=1, error=QUOTED, call_errors=[QUOTED])
    found, _ = triaged(lambda experiment: Observation(eager=run, plain=run, compiled=run), given=SCRIPT)
    assert found.status == "inconclusive"


@pytest.mark.parametrize(
    "change",
    [
        {"is_the_compilers": False},
        {"message": "cannot trace this\nDynamo does not know `print`"},
        {"message": "Observed exception\ncannot trace this: Dynamo does not know `frobnicate`"},
        {"chain": ["ValueError"], "causes": ["Unsupported"]},
    ],
)
def test_only_the_very_error_counts(change):
    found, _ = triaged(lambda experiment: failing(QUOTED.model_copy(update=change)), given=SCRIPT)
    assert found.status == "inconclusive"


@pytest.mark.parametrize(
    ("line", "counts"),
    [
        ("words = 'cannot ' + 'trace this'", False),
        ("exec(hidden)", False),
        ("from unittest import mock", False),
        ("from torch._dynamo.exc import unimplemented", False),
        ("torch.fx.Graph.lint = None", False),
        ("setattr(torch.fx, name, None)", False),
        ("torch._dynamo.config.verbose = True", True),
        ("torch._dynamo.config.patch(verbose=True)", True),
        ("net.eval().weight = torch.compile(net)", True),
    ],
)
def test_a_script_that_could_have_forged_the_error_does_not_count(line, counts):
    assert (triaged(given=f"{SCRIPT}{line}\n")[0].status == "reproduced") is counts
