"""What people take back on GitHub goes from our comment, the pages and the database."""

import pytest

from bot.masking import MASK
from bot.store.tables import DeliveryRow, IssueRow, JobRow
from bot.tasks.dispatch import REREAD
from bot.tasks.github_calls import MAX_NOT_FOUND
from testkit import samples
from testkit.samples import BODY, ERROR, REPOSITORY, SCRIPT, VERDICT, WORD, WORDY_BODY, WORDY_SCRIPT, fenced
from tests.server.local_bot import on_sqlite
from workers.schema.follow_up import FollowUpResult
from workers.schema.observation import Observation, Run
from workers.schema.triage import NamedRemedy, Override, Progress, Workaround

PAGE = f"/issues/{REPOSITORY}/1"
OLDER = "on an older text"


def quoting(job, on_progress, known):
    """A runner that copies the script into all that it may."""
    found = samples.investigate(job, on_progress, known)
    if not job.snippet:
        return found
    text = "".join([job.snippet, *(each.script for each in job.attempts)])
    seen = {"observation": Observation(eager=Run(ended="finished", output=text)), "reason": text}
    trials = [trial.model_copy(update=seen) for trial in found.trials]
    trials.append(trials[0].model_copy(update={"override": Override(uncompiled=text)}))
    on_progress(Progress(step=text, trial=trials[-1]))
    cure = Workaround(
        kind="remedy", remedy=NamedRemedy(name="a", title=text), code=text, diff=text, verified=True
    )
    quotes = {"evidence": text, "culprit": text, "changes": [text], "workarounds": [cure], "trials": trials}
    return found.model_copy(update=quotes)


def work(bot):
    bot.work(quoting, follow=lambda asked, job, *_: FollowUpResult(minimal=job.snippet))


def everywhere(bot, issue):
    return "".join(
        [bot.public_text(), bot.stored_text(), *issue.replies, *(each.body for each in issue.verdicts)]
    )


@pytest.mark.parametrize("told", [True, False])
@pytest.mark.parametrize("where", ["issue", "answer", "run", "try"])
def test_a_script_that_is_taken_back_goes_and_its_verdict_says_so(bot, github, where, told):
    issue = github.open_issue({"issue": WORDY_BODY, "answer": ERROR}.get(where, BODY))
    if where == "answer":
        comment = github.say(issue, fenced(WORDY_SCRIPT), "reporter")
    elif where != "issue":
        comment = github.say(issue, f"/triage {where}\n{fenced(WORDY_SCRIPT)}")
    github.say(issue, "/triage minimise")
    work(bot)
    assert WORD in issue.verdict
    if where == "issue":
        github.edit(issue, BODY)
    elif where == "run":
        github.reword(issue, comment, "Never mind.")
    else:
        github.unsay(issue, comment)
    if not told:
        github.outbox.clear()
        bot.tick(REREAD)
    work(bot)
    assert WORD not in everywhere(bot, issue)
    for text in (issue.verdict, bot.http.get(PAGE).text):
        assert VERDICT in text
        assert OLDER in text.lower()
    github.say(issue, f"/triage run\n{fenced(SCRIPT)}")
    work(bot)
    assert OLDER not in issue.verdict.lower()


def test_late_events_bring_nothing_back(bot, github):
    issue = github.open_issue(WORDY_BODY)
    github.unsay(issue, github.say(issue, f"/triage run\n/triage {WORD}\n{fenced(WORDY_SCRIPT)}"))
    github.edit(issue, BODY)
    github.outbox.reverse()
    work(bot)
    assert VERDICT in issue.verdict
    assert WORD not in everywhere(bot, issue)


@on_sqlite
def test_a_job_under_way_starts_again_on_what_is_left(bot, github):
    issue = bot.triaged()
    comment = github.say(issue, f"/triage run\n{fenced(WORDY_SCRIPT)}")
    bot.listen()
    assert WORD in bot.claim().job.snippet
    github.unsay(issue, comment)
    work(bot)
    assert [job.state for job in bot.rows(JobRow) if not job.follows] == ["done", "cancelled", "done"]
    assert WORD not in everywhere(bot, issue)


@on_sqlite
def test_an_edit_whose_event_is_late_is_seen_before_the_first_comment(bot, github):
    issue = bot.queued(WORDY_BODY)
    github.edit(issue, BODY)
    github.outbox.clear()
    work(bot)
    assert WORD not in str([each.body for each in github.exchanges])
    assert OLDER not in issue.verdict.lower()


@on_sqlite
def test_other_words_change_nothing_and_a_longer_script_is_only_noted(bot, github):
    issue = bot.triaged(WORDY_BODY)
    before = issue.verdict
    github.edit(issue, WORDY_BODY.replace("It fails", "Sadly this breaks"))
    github.unsay(issue, github.say(issue, "Any news?", "reporter"))
    bot.work()
    assert issue.verdict == before
    github.edit(issue, WORDY_BODY.replace("print(", "f(torch.ones(3))\nprint("))
    bot.work()
    assert (OLDER in issue.verdict.lower(), WORD in issue.verdict) == (True, True)


@pytest.mark.parametrize("state", ["muted", "locked", "closed", "shadow: true", "shadow: ture"])
@on_sqlite
def test_it_goes_also_where_the_bot_keeps_quiet(bot, github, state):
    issue = bot.triaged(WORDY_BODY)
    if state == "muted":
        github.say(issue, "/triage mute")
    elif state in ("locked", "closed"):
        github.change(issue, state, locked=state == "locked", state="closed")
    else:
        github.configs[REPOSITORY] = state
    github.edit(issue, "Gone.")
    bot.work()
    assert "older text" in issue.verdict
    assert WORD not in everywhere(bot, issue)


@on_sqlite
def test_a_reply_goes_with_the_slip_that_it_quotes(bot, github):
    issue = bot.triaged()
    slip = github.say(issue, f"/triage {WORD}")
    bot.listen()
    assert WORD in issue.replies[0]
    github.reword(issue, slip, "/triage rnu")
    bot.listen()
    assert len(issue.replies) == 1
    assert WORD not in everywhere(bot, issue)


@pytest.mark.parametrize("told", [True, False])
def test_a_deleted_issue_leaves_no_text(bot, github, told):
    issue = github.open_issue(WORDY_BODY, f"torch.compile fails on {WORD}")
    work(bot)
    github.faults_before["get_permission"] += [({"message": "Nope"}, 400)] * 99
    github.say(issue, "/triage run")
    bot.listen()
    github.faults_before.clear()
    github.change(issue, "deleted", deleted=True)
    if not told:
        github.outbox.clear()
        bot.tick(REREAD)
    bot.listen()
    bot.tick_later()
    bot.deliver(github.log[0].payload)
    assert WORD not in bot.public_text() + bot.stored_text()


def test_a_failed_delivery_loses_the_text_and_can_still_be_retried(bot, github, operate):
    issue = github.open_issue(WORDY_BODY)
    github.say(issue, "Thanks")
    github.outbox.pop()
    github.log[0].payload["issue"]["comments"] = 1
    github.faults_before["list_comments"] += [({"message": "Not Found"}, 404)] * MAX_NOT_FOUND
    for _ in range(MAX_NOT_FOUND):
        bot.tick_later()
    assert bot.row(DeliveryRow).state == "failed"
    github.edit(issue, BODY)
    bot.listen()
    assert WORD not in bot.stored_text()
    operate("retry")
    bot.tick()
    bot.work()
    assert VERDICT in issue.verdict


def test_a_credential_is_masked_before_it_is_stored(bot, github):
    token = "hf_" + "aB3" * 12
    issue = github.open_issue(WORDY_BODY.replace(WORD, token), f"torch.compile fails with {token} \ud83d")
    bot.http.post("/webhook", **samples.signed(github.outbox.pop().payload))
    assert token not in bot.stored_text()
    github.say(issue, f"/triage try\n{fenced(WORDY_SCRIPT.replace(WORD, token))}")
    work(bot)
    assert MASK in issue.verdict
    assert token not in everywhere(bot, issue) + str(bot.claims)
    assert bot.row(IssueRow).title.endswith(f"{MASK} \ufffd")


def test_an_issue_closed_before_its_verdict_gets_no_comment_until_it_is_wanted(bot, github):
    reopened, commanded = bot.queued(), bot.queued()
    for issue in (reopened, commanded):
        github.change(issue, "closed", state="closed")
    bot.work()
    assert github.writes == []
    github.change(reopened, "reopened", state="open")
    github.say(commanded, "/triage run")
    bot.work()
    assert all(VERDICT in issue.verdict for issue in (reopened, commanded))
