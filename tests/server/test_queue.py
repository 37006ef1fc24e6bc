"""Whose job a runner gets."""

from bot.store.tables import JobRow
from bot.tasks.dispatch import wake
from testkit.samples import REPOSITORY, VERDICT
from workers.schema.protocol import Presence

MOVED = "no CUDA runner was there, so this was tried on a CPU"


def served(bot):
    jobs = {job.id: job.requester for job in bot.rows(JobRow)}
    return [jobs[claim.job_id] for claim in iter(bot.claim, None)]


def test_maintainers_go_first_and_then_people_take_turns(bot, github):
    for author in ["flood", "flood", "flood", "one", "two"]:
        bot.queued(author=author)
    github.say(bot.queued(author="late"), "/triage device cpu\n/triage try dynamic=False")
    bot.listen()
    assert served(bot) == ["maintainer", "flood", "one", "two", "flood", "flood"]


def test_repositories_take_turns(bot):
    for author, repository in [("a", REPOSITORY), ("b", REPOSITORY), ("c", REPOSITORY), ("d", "Acme/quiet")]:
        bot.queued(author=author, repository=repository)
    assert served(bot) == ["a", "d", "b", "c"]


def test_a_job_over_a_quota_waits_for_tomorrow_unless_a_maintainer_asks(make_bot, github):
    bot = make_bot(AUTHOR_QUOTA=1, REPOSITORY_QUOTA=2)
    issues = [bot.triaged(author=author) for author in ["flood", "flood", "one", "two", "three"]]
    assert [bool(issue.verdicts) for issue in issues] == [True, False, True, False, False]
    github.say(issues[-1], "/triage run")
    bot.work()
    assert [bool(issue.verdicts) for issue in issues] == [True, False, True, False, True]
    bot.let_pass(hours=25)
    bot.work()
    assert all(issue.verdicts for issue in issues)


def test_a_cuda_job_is_kept_for_a_cuda_runner(make_bot):
    bot = make_bot(DEVICE="cuda")
    bot.client.show_presence(Presence(name="gpu", device="cuda"))
    issue = bot.queued()
    assert bot.calls == [wake("cuda")]
    assert bot.claim(device="cpu") is None
    bot.work(device="cuda")
    assert bot.claims[0].job.matrix.device == "cuda"
    assert MOVED not in issue.verdict


def test_a_cuda_job_with_no_cuda_runner_is_tried_on_a_cpu_and_says_so(make_bot):
    bot = make_bot(DEVICE="cuda")
    bot.client.show_presence(Presence(name="gpu", device="cuda"))
    bot.let_pass(hours=1)
    issue = bot.triaged()
    assert (bot.calls, bot.claims[0].job.matrix.device) == ([wake("cpu")], "cpu")
    assert VERDICT in issue.verdict.splitlines()[0]
    assert MOVED in issue.verdict


def test_an_idle_runner_is_woken_again_only_while_there_is_work_for_it(bot):
    bot.queued()
    bot.calls.clear()
    for device, idle in [("cpu", False), ("cuda", True), ("cpu", True)]:
        bot.client.show_presence(Presence(name=device, device=device, idle=idle))
    bot.claim()
    bot.client.show_presence(Presence(name="cpu", device="cpu", idle=True))
    assert bot.calls == [wake("cpu")]
