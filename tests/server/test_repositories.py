"""A repository is known by its id, and is public only on GitHub's recent word."""

import pytest

from bot.store.tables import IssueRow, RepositoryRow
from bot.tasks.dispatch import CONFIRM, TIDY
from testkit.github_schema import check_event
from testkit.github_server import BAD_GATEWAY
from testkit.samples import REPOSITORY, VERDICT, WORD, WORDY_BODY, signed
from tests.server.local_bot import on_sqlite

PAGE = f"/issues/{REPOSITORY}/1"
RENAMED = "Acme/renamed"


def pass_on(bot, github, told):
    if told == "never":
        github.outbox.clear()
    elif told == "backwards":
        github.outbox.reverse()
    bot.work()


@pytest.mark.parametrize("told", ["in order", "backwards", "never"])
def test_a_new_repository_under_an_old_name_inherits_nothing(bot, github, told):
    github.private.add(REPOSITORY)
    github.say(bot.triaged(WORDY_BODY), "/triage mute")
    github.delete_repository(REPOSITORY)
    if told == "never":
        github.outbox.clear()
    new = github.open_issue()
    github.say(new, "/triage help", "stranger")
    if told == "backwards":
        github.outbox.reverse()
    bot.work()
    assert VERDICT in new.verdict
    assert VERDICT in bot.http.get(PAGE).text
    assert WORD not in new.verdict + bot.public_text()
    bot.let_pass(days=31)
    bot.tick(TIDY)
    assert WORD not in bot.stored_text()


@on_sqlite
def test_a_verdict_is_not_posted_to_the_repository_that_took_the_name(bot, github):
    github.private.add(REPOSITORY)
    issue = bot.queued(WORDY_BODY)
    github.rename(REPOSITORY, RENAMED)
    other = github.open_issue()
    pass_on(bot, github, "never")
    bot.tick()
    assert (other.comments, WORD in issue.verdict) == ([], True)
    assert WORD not in bot.public_text()


@pytest.mark.parametrize("new", [RENAMED, "someone/models"])
def test_a_mute_and_the_old_address_follow_a_repository_until_it_is_private(bot, github, new):
    issue = bot.triaged(WORDY_BODY)
    github.say(issue, "/triage mute")
    bot.listen()
    github.rename(REPOSITORY, new)
    github.say(issue, "/triage run", "reporter")
    pass_on(bot, github, "backwards")
    assert (bot.row(IssueRow).muted, bot.row(IssueRow).source, len(bot.claims)) == (True, f"{new}#1", 1)
    for prefix in ("", "/api"):
        moved = bot.http.get(prefix + PAGE)
        assert (moved.status_code, moved.location) == (301, f"{prefix}/issues/{new}/1")
    assert len(bot.http.get(f"/api/issues?repository={REPOSITORY}").json["issues"]) == 1
    github.set_private(new)
    bot.listen()
    assert bot.http.get(PAGE).status_code == 404
    assert WORD not in bot.public_text()


@pytest.mark.parametrize("told", ["in order", "never"])
@pytest.mark.parametrize("deed", ["hidden", "uninstalled", "given away"])
def test_pages_close_when_a_repository_is_hidden_or_out_of_reach(bot, github, deed, told):
    bot.triaged(WORDY_BODY)
    assert WORD in bot.http.get(PAGE).text
    if deed == "hidden":
        github.set_private(REPOSITORY)
    elif deed == "uninstalled":
        github.set_installed(REPOSITORY, False)
    else:
        github.rename(REPOSITORY, "stranger/models")
    check_event(github.log[-1])
    if told == "never":
        github.outbox.clear()
        bot.tick(CONFIRM)
    else:  # and the event waits in the queue
        bot.http.post("/webhook", **signed(github.log[-1].payload, github.log[-1].name))
    assert bot.http.get(PAGE).status_code == 404
    assert WORD not in bot.public_text()


@on_sqlite
def test_pages_open_again_with_the_app(bot, github):
    bot.triaged()
    for installed, status in [(False, 404), (True, 200)]:
        github.set_installed(REPOSITORY, installed)
        bot.listen()
        assert bot.http.get(PAGE).status_code == status


@on_sqlite
def test_after_an_outage_nothing_is_shown_before_github_is_asked(bot, make_bot, github):
    bot.triaged()
    bot.triaged(repository="Acme/other")
    github.private.add(REPOSITORY)
    listed = make_bot().http.get("/api/issues").json["issues"]
    assert [each["repository"] for each in listed] == ["Acme/other"]


@on_sqlite
def test_an_old_word_does_not_count_while_github_is_down(bot, github):
    bot.triaged()
    github.faults_before["get_installation"] += [BAD_GATEWAY] * 9
    bot.let_pass(minutes=20)
    assert [bot.http.get(PAGE).status_code for _ in range(3)] == [404] * 3
    assert len(github.faults_before["get_installation"]) == 8
    github.faults_before.clear()
    bot.tick(CONFIRM)
    assert bot.http.get(PAGE).status_code == 200


@on_sqlite
def test_a_transferred_issues_address_leads_only_to_what_is_public(bot, github):
    github.transfer(bot.triaged(WORDY_BODY), "Acme/other")
    bot.work()
    assert bot.http.get(PAGE).location == "/issues/Acme/other/1"
    github.set_private("Acme/other")
    bot.listen()
    assert bot.http.get(PAGE).status_code == 404


def test_two_rows_of_one_repository_from_an_earlier_release_are_joined(bot, github):
    issue = bot.triaged()
    github.say(issue, "/triage mute")
    bot.listen()
    github.rename(REPOSITORY, RENAMED)
    github.outbox.clear()
    with bot.database.begin() as session:
        session.get(RepositoryRow, 1).github_id = None
        session.add(
            twin := RepositoryRow(key=RENAMED.lower(), name=RENAMED, installation_id=99, private=False)
        )
        seen = {
            name: getattr(bot.row(IssueRow), name) for name in ("title", "body", "opened_at", "updated_at")
        }
        session.add(IssueRow(repository=twin, number=1, is_open=True, has_comments=True, **seen))
    bot.tick(CONFIRM)
    assert (bot.row(RepositoryRow).name, bot.row(IssueRow).muted) == (RENAMED, True)
    assert VERDICT in bot.http.get(PAGE, follow_redirects=True).text
