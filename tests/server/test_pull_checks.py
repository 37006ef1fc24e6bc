"""`/triage check` on a library's pull request, from the webhook to the comment."""

import pytest

from bot.policy.commands import MOST_NOTICES_A_DAY
from bot.store.maintenance import erase_issue
from bot.store.overview import failures
from bot.tasks.dispatch import CONFIRM
from testkit import samples
from testkit.fake_executor import FakeExecutor, failing, passing, releases
from testkit.github_server import BAD_GATEWAY
from tests.follow_ups.repositories import Repository
from tests.server.local_bot import on_sqlite
from tests.server.test_sweep import RUNNER, work
from workers.search.investigate import investigate

LIBRARY = "Acme/diffusers"


class Library(FakeExecutor):
    """A script fails where the library has the flag that it prints."""

    def __init__(self, repository):
        super().__init__(self._run, torch=releases(["2.5.1"]), diffusers=releases(["0.1.0"]))
        self.repository, self.mirrors = repository, {"diffusers": repository.mirror()}

    def _run(self, experiment):
        flags = (
            self.repository.flags(experiment.cell.packages["diffusers"])
            if "diffusers" in experiment.script
            else ["plain"]
        )
        return failing() if any(f"'{flag}'" in experiment.script for flag in flags) else passing()

    def prepare_for(self, matrix):
        pass


@pytest.fixture
def library(bot, github, tmp_path):
    """Its bugs `open` and `secret` are unfixed, and `fixed` is fixed on the main branch."""
    repository = Repository(tmp_path / "diffusers")
    repository.commit("+open +fixed +secret +other")
    repository.release("0.1.0")
    repository.commit("-fixed")
    github.private.add("Acme/secret")
    executor = Library(repository)
    places = {
        "open": LIBRARY,
        "fixed": LIBRARY,
        "other": "Acme/models",
        "secret": "Acme/secret",
        "plain": LIBRARY,
    }
    for flag, place in places.items():
        script = samples.SCRIPT.replace("print(", f"print('{flag}', ") + (
            "import diffusers\n" if flag != "plain" else ""
        )
        github.open_issue(f"{samples.fenced(script)}\n\nPyTorch version: 2.5.1", repository=place)
    bot.work(lambda job, on_progress, known: investigate(job, executor, lambda progress: None))
    bot.tick(CONFIRM)
    return executor


def pull_request(github, library, flags):
    pull = github.open_issue("", "A change", repository=LIBRARY, is_pull_request=True)
    library.repository.pull_request(pull.number, flags)
    return pull


def test_one_comment_says_what_it_fixes_and_brings_back_and_names_nothing_private(bot, github, library):
    pull = pull_request(github, library, "-open +fixed -secret -other")
    asked = github.say(pull, "/triage check")
    bot.listen()
    assert "4 in all" in pull.replies[0] and asked.reactions == {"+1"}
    work(bot, library)
    [reply] = pull.replies
    assert [line.strip() for line in reply.splitlines()[:3]] == [
        "**Brings back** #2: passing before, and failing with it as reported.",
        "**Fixes** #1, Acme/models#1: failing before, and passing with it.",
        "Of 4 stored scripts, 1 don't execute what it changes.",
    ]
    github.set_private("Acme/models")
    bot.listen()
    bot.tick_later()
    assert "Acme/models" not in pull.replies[0] and "**Fixes** #1:" in pull.replies[0]

    library.repository.git("branch", "-D", f"pull-{pull.number}")
    library.repository.pull_request(pull.number)
    github.say(pull, "Once more:\n/triage check")
    work(bot, library)
    assert [reply.partition(":")[0] for reply in pull.replies] == ["**No change**"]


@on_sqlite
def test_only_a_maintainers_command_on_a_pull_request_counts_and_only_once(bot, github, library):
    pull = pull_request(github, library, "-open")
    github.say(pull, "/triage check", "stranger")
    github.say(pull, "> /triage check\n\n/triage run")
    github.say(issue := github.issues[LIBRARY, 1], "/triage check")
    bot.listen()
    assert bot.client.claim_round(RUNNER) is None
    assert "is for pull requests" in issue.replies[0]
    github.say(pull, "/triage check")
    event = github.log[-1]
    work(bot, library)
    bot.deliver(event.payload, event.name)
    assert bot.client.claim_round(RUNNER) is None


def test_it_survives_a_dead_runner_an_erased_issue_and_githubs_errors(bot, github, library):
    pull = pull_request(github, library, "-open -other")
    github.faults_after["create_comment"].append(BAD_GATEWAY)
    github.say(pull, "/triage check")
    bot.listen()
    assert bot.client.claim_round(RUNNER)
    erase_issue(bot.database, "Acme/models", 1)
    bot.tick_later()
    work(bot, library)
    assert [reply.partition(":")[0] for reply in pull.replies] == ["**Fixes** #1"]


def test_it_waits_for_new_issues_and_can_be_cancelled(bot, github, library):
    pull = pull_request(github, library, "-open")
    github.say(pull, "/triage check")
    bot.queued()
    assert bot.client.claim_round(RUNNER) is None
    github.say(pull, "/triage cancel")
    bot.work()
    assert (pull.replies[0].partition("\n")[0], bot.client.claim_round(RUNNER)) == ("**Cancelled**.", None)


@on_sqlite
def test_what_keeps_it_from_an_answer_is_told(bot, github, library):
    pull = pull_request(github, library, "-open")
    library.mirrors.clear()
    github.faults_before["create_comment"] += [({"message": "Resource not accessible by integration"}, 403)]
    github.say(pull, "/triage check")
    bot.listen()
    with bot.database() as session:
        assert "write to pull requests" in dict(failures(session))[f"{pull.source}, its check"]
    work(bot, library)
    assert "**No answer**" in pull.replies[0] and "was not given this repository" in pull.replies[0]


@pytest.mark.parametrize(
    ("writer", "text", "reaction", "reply"),
    [
        ("maintainer", "/triage chekc", "confused", "Did you mean `/triage check`?"),
        ("maintainer", f"/triage try {samples.WORD}", "confused", "not a command here"),
        ("maintainer", "/triage run", "confused", "is for issues"),
        ("stranger", "/triage help", "+1", "`/triage check` runs the stored scripts"),
        ("stranger", "/triage check", "-1", "need the triage role"),
    ],
)
@on_sqlite
def test_a_typo_or_a_refusal_gets_its_one_reply(bot, github, writer, text, reaction, reply):
    pull = github.open_issue("", "A change", is_pull_request=True)
    github.faults_after["create_comment"].append(BAD_GATEWAY)
    comment = github.say(pull, text, writer)
    event = github.log[-1]
    bot.listen()
    bot.deliver(event.payload, event.name)
    bot.tick_later()
    assert [reply in each for each in pull.replies] == [True] and comment.reactions == {reaction}
    assert samples.WORD not in pull.replies[0] + bot.stored_text()


@on_sqlite
def test_replies_on_a_pull_request_are_rationed_and_keep_to_the_configuration(bot, github):
    github.configs |= {"Acme/shadowy": "shadow: true", "Acme/broken": "shadow: ture"}
    places = [samples.REPOSITORY, *github.configs]
    pulls = [github.open_issue("", "A change", repository=each, is_pull_request=True) for each in places]
    for _ in range(MOST_NOTICES_A_DAY):
        github.say(pulls[0], "/triage chekc", "stranger")
    for pull in pulls[1:]:
        github.say(pull, "/triage check")
    bot.listen()
    assert [len(pull.replies) for pull in pulls] == [MOST_NOTICES_A_DAY // 2, 0, 1]  # reactions count too
    assert "has a mistake" in pulls[2].replies[0]


@on_sqlite
def test_a_shadow_verdict_is_neither_run_nor_named(bot, github, library):
    github.configs[LIBRARY] = "shadow: true"
    script = samples.SCRIPT.replace("print(", "print('open', ") + "import diffusers\n"
    github.open_issue(f"{samples.fenced(script)}\n\nPyTorch version: 2.5.1", repository=LIBRARY)
    bot.work(lambda job, on_progress, known: investigate(job, library, lambda progress: None))
    github.configs[LIBRARY] = "shadow: false"
    github.say(pull := pull_request(github, library, "-open"), "/triage check")
    work(bot, library)
    assert "**Fixes** #1:" in pull.replies[0] and "Of 4 stored" in pull.replies[0]
