"""Follow-ups, from the command to the comment. They come after the verdict, and never keep one waiting."""

import pytest

from bot.store.tables import JobRow
from testkit import samples
from testkit.samples import REPOSITORY, VERDICT
from tests.follow_ups.repositories import followed
from tests.follow_ups.test_likeness import world
from tests.server.local_bot import on_sqlite
from workers.daemon.attempt import JobAttempt
from workers.daemon.bot_client import LeaseLostError
from workers.errors import InfrastructureError
from workers.schema.follow_up import MinimisedScript, PullRequest
from workers.schema.triage import Findings
from workers.search.investigate import investigate

OTHER, SECRET = "Acme/others", "Acme/hushed"
MINIMAL = "import torch\ntorch.compile(abs)(torch.ones(1))\n"


def minimises(asked, job, on_progress, known):
    shrinking = MinimisedScript(
        lines_before=3,
        lines_after=2,
        is_complete=True,
        evidence="",
        fails_on=[asked.verdict.baseline],
        passes_on=[],
    )
    found = {"minimal": MINIMAL, "shrinking": shrinking} if "minimise" in asked.request.asked else {}
    return samples.follow_up(asked, job, on_progress, known).model_copy(update={**found, "empty_steps": {}})


def one_bug(job, on_progress, known):
    return investigate(*world(), on_progress)


def tries_relatives(asked, job, on_progress, known):
    return followed(*world(), **dict(asked.request))


@pytest.fixture
def reported(bot, github):
    """Opens an issue with the same bug as all the others."""

    def report(repository=REPOSITORY):
        issue = github.open_issue(repository=repository)
        bot.work(one_bug, follow=tries_relatives)
        return issue

    return report


@on_sqlite
def test_a_follow_up_adds_to_the_one_comment_and_runs_no_triage_again(bot, github):
    issue = bot.triaged()
    assert github.say(issue, "/triage minimize").reactions == set()
    bot.listen()
    assert "**Still to come**: `/triage minimise`" in issue.verdict
    assert VERDICT in issue.verdict.splitlines()[0]
    bot.work(follow=minimises)
    github.say(issue, "/triage try #12")
    bot.work(follow=minimises)
    assert [claim.follow_up and claim.follow_up.request.asked for claim in bot.claims] == [
        None,
        ["minimise"],
        [],
    ]
    assert bot.claims[-1].follow_up.request.pull_requests == [PullRequest(repository=REPOSITORY, number=12)]
    assert (MINIMAL in issue.verdict, "#12` could not be tried" in issue.verdict) == (True, True)
    assert ("Still to come" in issue.verdict, len(issue.verdicts)) == (False, 1)
    page = bot.http.get(f"/api/issues/{REPOSITORY}/1").json
    assert (page["status"], page["sequel"]["minimal"]) == ("reproduced", MINIMAL)
    assert 'id="minimal"' in bot.http.get(f"/issues/{REPOSITORY}/1").text


@on_sqlite
def test_a_command_during_the_first_run_waits_for_its_comment(bot, github):
    issue = bot.queued()
    claim = bot.claim()
    github.say(issue, "/triage minimise")
    bot.listen()
    JobAttempt(bot.client, claim).run(samples.investigate)
    assert (bot.claim(), issue.verdicts) == (None, [])
    bot.listen()
    assert VERDICT in issue.verdict
    assert bot.claim().follow_up.verdict.first_bad == samples.FIRST_BAD


@on_sqlite
def test_a_command_on_an_issue_with_no_verdict_starts_the_triage(bot, github):
    issue = bot.triaged()
    github.say(issue, "/triage retract")
    github.say(issue, "/triage minimise")
    bot.work(follow=minimises)
    assert (VERDICT in issue.verdict, MINIMAL in issue.verdict) == (True, True)


def test_a_running_follow_up_makes_way_for_a_new_issue_and_goes_on_later(make_bot, github):
    bot = make_bot(LEASE_SECONDS=1000)  # a new issue waits a tenth of this for an idle runner
    github.say(bot.triaged(), "/triage minimise")
    bot.listen()
    claim, done = bot.claim(), samples.trial("2.5.0", "bad")
    bot.client.report_trial(claim, 0, done)
    bot.queued()
    bot.client.beat(claim, None)  # an idle runner may yet come
    bot.let_pass(seconds=101)
    with pytest.raises(LeaseLostError):
        bot.client.beat(claim, None)
    first, second = bot.claim(), bot.claim()
    assert (first.follow_up, second.job_id, second.known) == (None, claim.job_id, [done])
    assert [row.failures for row in bot.rows(JobRow)] == [0, 0, 0]


@on_sqlite
def test_a_wish_holds_for_a_new_verdict_until_it_is_cancelled(bot, github):
    issue = bot.triaged()
    for command, is_shown in [("minimise", True), ("run", True), ("cancel\n/triage run", False)]:
        github.say(issue, f"/triage {command}")
        bot.work(follow=minimises)
        assert (MINIMAL in issue.verdict) == is_shown
    assert sum(bool(claim.follow_up) for claim in bot.claims) == 2


@on_sqlite
def test_a_follow_up_that_breaks_leaves_the_verdict_and_is_not_queued_again(make_bot, github):
    def breaks(*given):
        raise InfrastructureError("/a/path/of/the/runner")

    bot = make_bot(MAX_ATTEMPTS=1)
    issue = bot.triaged()
    github.say(issue, "/triage commit")
    bot.work(follow=breaks)
    bot.tick_later()
    assert (VERDICT in issue.verdict.splitlines()[0], "/a/path" in issue.verdict) == (True, False)
    assert "**Could not run**: `/triage commit`" in issue.verdict
    assert [row.state for row in bot.rows(JobRow)] == ["done", "failed"]


@on_sqlite
def test_with_no_reproduction_the_answer_needs_no_runner(bot, github):
    issue = github.open_issue()
    bot.work(lambda *given: Findings(status="needs-repro"))
    github.say(issue, "/triage upstream")
    bot.listen()
    assert "**No draft for PyTorch**: the issue's own script has not shown the failure." in issue.verdict
    assert (bot.claim(), "Still to come" in issue.verdict) == (None, False)


@on_sqlite
def test_only_maintainers_ask_for_follow_ups(bot, github):
    issue = bot.triaged()
    comment = github.say(issue, "/triage try #12", "reporter")
    bot.listen()
    assert (comment.reactions, bot.claim()) == ({"-1"}, None)


@on_sqlite
def test_duplicates_are_named_unasked_across_repositories(reported):
    first, second, elsewhere = reported(), reported(), reported(OTHER)
    assert "Likely the same" not in first.verdict
    assert "**Likely the same as** #1: " in second.verdict
    assert "`pip install torch==2.4.0` works here too" in second.verdict
    assert f"**Likely the same as** {REPOSITORY}#1 and {REPOSITORY}#2: " in elsewhere.verdict


@on_sqlite
def test_a_private_issue_is_named_in_its_own_repository_alone(bot, github, reported):
    github.private |= {SECRET, OTHER}
    issues = [reported(each) for each in (SECRET, SECRET, OTHER, REPOSITORY)]
    github.say(issues[-1], "/triage duplicates")
    bot.work(follow=tries_relatives)
    assert ["Likely the same" in each.verdict for each in issues] == [False, True, False, False]
    assert "**No duplicate**" in issues[-1].verdict
    assert "hushed" not in bot.claims[-1].model_dump_json()


@on_sqlite
def test_an_issue_in_shadow_mode_gets_no_mention_from_elsewhere(github, reported):
    github.configs[OTHER] = "shadow: true"
    github.configs[REPOSITORY] = "shadow: false"
    reported(OTHER)
    first, second = reported(), reported()
    assert ("Likely the same" in first.verdict, OTHER in second.verdict) == (False, False)
    assert f"{REPOSITORY}#1" in reported("Acme/third").verdict


@on_sqlite
def test_a_shadow_verdict_is_not_named_in_its_own_repository_once_shadow_mode_ends(bot, github, reported):
    github.configs[REPOSITORY] = "shadow: true"
    reported()
    github.configs[REPOSITORY] = "shadow: false"
    second, third = reported(), reported()
    assert "Likely the same" not in second.verdict
    assert "**Likely the same as** #2: " in third.verdict


def test_a_repository_that_turns_private_is_no_longer_named(bot, github, reported):
    reported(SECRET)
    issue = reported()
    assert SECRET in issue.verdict
    github.private.add(SECRET)
    github.tell_of_repository("privatized", SECRET)
    bot.listen()
    bot.tick()
    assert SECRET not in issue.verdict + bot.http.get(f"/api/issues/{REPOSITORY}/1").text


@on_sqlite
def test_a_repository_chooses_what_follows_unasked(bot, github, reported):
    github.configs[REPOSITORY] = "follow_ups: []"
    assert "Likely the same" not in [reported(), reported()][1].verdict
    github.configs[REPOSITORY] = "follow_ups: Minimize"
    bot.triaged()
    assert bot.claims[-1].follow_up.request.unasked == ["minimise"]
