"""An issue with no script goes to a runner all the same, if its error may be a known failure's."""

import pytest

from bot.store.tables import JobRow
from testkit.samples import SCRIPT, VERDICT, fenced, investigate
from tests.server.local_bot import on_sqlite
from workers.errors import InfrastructureError, UnusableInputError

KNOWN = """```
Traceback (most recent call last):
  File "/venv/site-packages/accelerate/hooks.py", line 160, in new_forward
    args, kwargs = module._hf_hook.pre_forward(module, *args, **kwargs)
torch._dynamo.exc.Unsupported: hasattr: TensorVariable()
```

PyTorch version: 2.5.1
"""


def match_a_template(job, on_progress, known):
    findings = investigate(job.model_copy(update={"snippet": "the template"}), on_progress, known)
    return findings.model_copy(update={"status": "known-failure", "answers": []})


@on_sqlite
def test_the_label_that_asks_for_a_script_stays_until_one_comes(bot, github):
    issue = bot.triaged(KNOWN.replace("PyTorch version: 2.5.1", ""))
    assert [claim.job.snippet for claim in bot.claims] == [None]
    assert sorted(issue.labels) == ["compile", "needs repro", "needs versions"]
    github.say(issue, "PyTorch version: 2.5.1", "reporter")
    bot.listen()
    assert "under way" in issue.verdict
    assert sorted(issue.labels) == ["compile", "needs repro"]
    bot.work()
    github.say(issue, fenced(SCRIPT), "reporter")
    bot.listen()
    assert issue.labels == ["compile"]
    bot.work()
    assert VERDICT in issue.verdict
    assert [action for action, _, name in issue.history if name == "needs repro"] == ["labeled", "unlabeled"]


def test_talk_starts_nothing_but_a_script_that_cannot_run_is_answered(bot, github):
    issue = bot.triaged(KNOWN)
    github.say(issue, "Thanks, I will look.", "reporter")
    bot.work()
    assert len(bot.rows(JobRow)) == 1
    github.say(issue, fenced("import torch\ntorch.compile(model)(ids, mask, cache)\n"), "reporter")
    bot.work()
    assert "`model`" in issue.verdict


@on_sqlite
def test_a_known_failure_gives_way_to_the_authors_script(bot, github):
    issue = github.open_issue(KNOWN)
    github.say(issue, "/triage try dynamic=False")
    bot.work(match_a_template)
    assert "`/triage try` had nothing to change" in issue.verdict
    github.say(issue, fenced(SCRIPT), "reporter")
    bot.work()
    assert bot.claims[-1].known == []
    assert VERDICT in issue.verdict
    assert "had nothing to change" not in issue.verdict


def failing(error):
    def fail(*_):
        raise error("no such release")

    return fail


@pytest.mark.parametrize("error", [InfrastructureError, UnusableInputError])
def test_a_script_is_asked_for_when_the_check_of_a_likeness_is_given_up(make_bot, github, error):
    bot, issue = make_bot(MAX_ATTEMPTS=1), github.open_issue(KNOWN)
    bot.work(failing(error))
    assert issue.verdict.startswith("**Needs a script")
    assert "resembles a known failure" in issue.verdict
    assert ("no such release" in issue.verdict) == (error is UnusableInputError)
    assert sorted(issue.labels) == ["compile", "needs repro"]
    github.say(issue, "/triage retract")
    bot.listen()
    assert issue.verdict.startswith("**Retracted**")
    assert issue.labels == []


@on_sqlite
def test_a_script_that_was_given_is_not_asked_for_again_though_its_job_fails(bot, github):
    issue = bot.triaged(KNOWN)
    github.say(issue, fenced(SCRIPT), "reporter")
    bot.listen()
    assert issue.verdict.startswith("**Triage is under way**")
    bot.work(failing(UnusableInputError))
    assert issue.verdict.startswith("**Could not run**")
    assert issue.labels == ["compile"]


def test_a_retried_job_is_no_longer_said_to_be_given_up(make_bot, github, operate):
    bot, issue = make_bot(MAX_ATTEMPTS=1), github.open_issue(KNOWN)
    bot.work(failing(InfrastructureError))
    operate("retry")
    bot.tick_later()
    assert issue.verdict.startswith("**Triage is under way**")
