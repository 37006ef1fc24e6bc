"""Closing fixed issues, which a repository must ask for."""

import pytest

from bot.tasks.dispatch import CLOSE, REREAD
from testkit.github_server import BAD_GATEWAY
from testkit.samples import BODY, REPOSITORY
from tests.server.local_bot import on_sqlite
from tests.server.test_sweep import NIGHT, swept, triaged
from tests.sweep.releases import Index

ASKING = "close_fixed_after_days: 7"


@pytest.fixture
def index():
    return Index("2.4.1+ 2.5.1x 2.6.0+")


@pytest.fixture
def issue(bot, github, index):
    github.configs[REPOSITORY] = ASKING
    return triaged(bot, index)[0]


def wait(bot, days):
    bot.let_pass(days=days)
    bot.tick(CLOSE)


def test_it_is_announced_closed_with_its_evidence_and_reopened(bot, index, issue):
    assert "passes on torch 2.6.0" in issue.replies[0] and "in 7 days" in issue.replies[0]
    wait(bot, 6)
    assert (issue.state, len(issue.replies)) == ("open", 1)
    wait(bot, 2)
    assert issue.state == "closed" and "| pass | FAIL | pass |" in issue.replies[1]
    swept(bot, index, "2.7.0x")
    assert issue.state == "open" and "back in 2.7.0" in issue.replies[2]
    swept(bot, index, "2.8.0+")
    wait(bot, 8)
    assert issue.state == "closed" and "passed on 2.8.0" in issue.replies[-1]


@pytest.mark.parametrize(
    ("config", "history"),
    [
        ("", "2.5.1x 2.6.0+"),
        (ASKING, "2.5.1x 2.6.0x"),
        (ASKING, "2.5.1x 2.6.0+ 2.7.0?"),
        (f"{ASKING}\nshadow: true", "2.5.1x 2.6.0+"),
    ],
)
def test_nothing_else_is_closed(bot, github, config, history):
    github.configs[REPOSITORY] = config
    [issue] = triaged(bot, Index(history))
    wait(bot, 30)
    wait(bot, 30)
    assert (issue.state, issue.replies) == ("open", [])


@pytest.mark.parametrize(
    "objection", ["a comment", "a lost comment", "deleting it", "the configuration", "a relapse"]
)
def test_an_objection_keeps_it_open(bot, github, index, issue, objection):
    if "comment" in objection:
        github.say(issue, "It still fails for me.", "someone")
    elif objection == "deleting it":
        github.unsay(issue, issue.comments[-1])
    elif objection == "a relapse":
        swept(bot, index, "2.7.0x")
    else:
        github.configs[REPOSITORY] = "follow_ups: []"
    if objection == "a lost comment":
        github.outbox.clear()
    wait(bot, 8)
    wait(bot, 8)
    assert issue.state == "open" and "will close" not in "".join(issue.replies)


def test_one_that_a_person_reopens_stays_open_and_one_that_they_close_stays_closed(bot, github, index, issue):
    wait(bot, 8)
    github.change(issue, "reopened", state="open")
    wait(bot, 8)
    wait(bot, 8)
    assert issue.state == "open"
    github.change(issue, "closed", state="closed")
    swept(bot, index, "2.7.0x")
    assert issue.state == "closed"


@on_sqlite
@pytest.mark.parametrize("when", ["faults_before", "faults_after"])
def test_a_failed_request_closes_it_once_and_as_our_own_doing(bot, github, index, issue, when):
    getattr(github, when)["edit_issue"].append(BAD_GATEWAY)
    wait(bot, 8)
    bot.tick_later()
    assert (issue.state, len(issue.replies), github.doubled) == ("closed", 2, 0)
    swept(bot, index, "2.7.0x")
    assert issue.state == "open"


def stays_open(bot, issue):
    for _ in range(3):
        wait(bot, 8)
    return issue.state == "open"


def reopen(github, issue):
    if issue.state == "open":
        github.change(issue, "closed", state="closed")
    github.change(issue, "reopened", by="reporter", state="open")


@pytest.fixture
def restored(restore, backup):
    def start():
        bot = restore(backup)
        bot.tick(REREAD)
        return bot

    return start


@on_sqlite
@pytest.mark.parametrize("told", [True, False])
def test_one_that_a_person_reopens_during_the_notice_stays_open(bot, github, issue, told):
    reopen(github, issue)
    if not told:
        github.outbox.clear()
    assert stays_open(bot, issue) and "won't: someone has reopened it" in issue.replies[0]


@on_sqlite
def test_one_that_a_person_reopened_before_we_asked_is_never_announced(bot, github, index):
    [issue] = triaged(bot, index)
    reopen(github, issue)
    github.configs[REPOSITORY] = ASKING
    github.say(issue, "/triage help")
    assert stays_open(bot, issue) and issue.replies == []


@on_sqlite
@pytest.mark.parametrize("objection", ["reopening", "a comment", "a comment on our closure"])
def test_an_objection_outlasts_a_bad_nightly(bot, github, index, issue, objection):
    if objection != "a comment":
        wait(bot, 8)
    if objection == "reopening":
        reopen(github, issue)
    else:
        github.say(issue, "It still fails for me.", "reporter")
    bot.listen()
    swept(bot, index, f"{NIGHT}x")
    swept(bot, index, "2.7.0.dev20250102+")
    assert "fixed in 2.7.0.dev20250102" in issue.replies[-1] and stays_open(bot, issue)


@on_sqlite
def test_after_a_bad_nightly_it_gets_a_whole_new_notice(bot, index, issue):
    wait(bot, 8)
    swept(bot, index, f"{NIGHT}x")
    swept(bot, index, "2.7.0.dev20250102+")
    wait(bot, 6)
    assert issue.state == "open" and "in 7 days" in issue.replies[-1]
    wait(bot, 2)
    assert issue.state == "closed"


@on_sqlite
@pytest.mark.parametrize("when", ["before the notice", "during the notice"])
@pytest.mark.parametrize("where", ["issue", "comment"])
def test_one_whose_author_has_edited_it_stays_open(bot, github, where, when):
    github.configs[REPOSITORY] = ASKING
    issue = github.open_issue()
    comment = github.say(issue, "Any news?", "reporter")
    triaged(bot, index := Index("2.4.1+ 2.5.1x"), 0)
    if when == "during the notice":
        swept(bot, index, "2.6.0+")
    if where == "issue":
        github.edit(issue, f"{BODY}\nEdit: it still fails.")
    else:
        github.reword(issue, comment, "It still fails.")
    swept(bot, index, "2.6.0+")
    assert stays_open(bot, issue) and "will close" not in "".join(issue.replies)


@on_sqlite
@pytest.mark.parametrize("why", ["its script was moved", "no CUDA runner was there"])
def test_a_cuda_issue_is_not_closed_on_a_cpus_evidence(bot, github, index, why):
    is_moved = why == "its script was moved"
    github.configs[REPOSITORY] = ASKING if is_moved else f"{ASKING}\ndevice: cuda"
    issue = bot.queued(BODY.replace("ones(2)", "ones(2, device='cuda')") if is_moved else BODY)
    bot.let_pass(minutes=11)
    triaged(bot, index, 0)
    assert "fixed in 2.6.0" in issue.verdict
    assert stays_open(bot, issue) and issue.replies == []


@pytest.mark.parametrize("backed_up", ["before the fix", "during the notice"])
@pytest.mark.parametrize("since", ["a person reopened it", "the bug came back"])
@on_sqlite
def test_a_restore_forgets_neither_a_reopening_nor_our_own_closure(
    bot, github, operate, backup, restored, backed_up, since
):
    github.configs[REPOSITORY] = ASKING
    [issue] = triaged(bot, index := Index("2.4.1+ 2.5.1x"))
    if backed_up == "during the notice":
        swept(bot, index, "2.6.0+")
    operate("backup", backup)
    swept(bot, index, "2.6.0+")
    wait(bot, 8)
    assert issue.state == "closed"
    if since == "a person reopened it":
        reopen(github, issue)
    github.outbox.clear()
    bot = restored()
    swept(bot, index, "2.7.0x" if since == "the bug came back" else "")
    assert stays_open(bot, issue)


@on_sqlite
def test_a_relapse_in_a_backup_reopens_nothing_that_was_fixed_since(bot, github, operate, backup, restored):
    github.configs[REPOSITORY] = ASKING
    [issue] = triaged(bot, index := Index("2.5.1x 2.6.0+"))
    swept(bot, index, "2.7.0x")
    operate("backup", backup)
    swept(bot, index, "2.8.0+")
    wait(bot, 8)
    bot = restored()
    github.unsay(issue, issue.verdicts[0])  # which has it published
    bot.listen()
    assert issue.state == "closed" and "back in 2.7.0" in issue.verdict


@on_sqlite
def test_a_notice_in_a_backup_does_not_shorten_a_later_one(bot, index, issue, operate, backup, restored):
    operate("backup", backup)
    swept(bot, index, "2.7.0x")
    swept(bot, index, "2.8.0+")
    wait(bot := restored(), 8)
    assert issue.state == "open"
    wait(bot, 8)
    assert issue.state == "closed"


@on_sqlite
def test_an_objection_after_a_failed_request_takes_back_the_closing_comment(bot, github, issue):
    github.faults_before["edit_issue"].append(BAD_GATEWAY)
    wait(bot, 8)
    github.say(issue, "Not so fast.", "someone")
    assert stays_open(bot, issue) and "Closed as fixed" not in "".join(issue.replies)
