"""Tests how the Action's steps `read`, `run` and `post` handle issues, slash commands and edits."""

import base64
import random

import pytest

from bot.action.record import IssueRecord, with_record
from bot.writing.app_comment import WITHDRAWN
from testkit.github_server import BAD_GATEWAY
from testkit.samples import BODY, REPOSITORY, SCRIPT, VERDICT, WORD, WORDY_BODY, WORDY_SCRIPT, fenced
from tests.action.local_steps import last_event, record_of
from workers.errors import InfrastructureError, UnusableInputError

pytestmark = pytest.mark.slow
NO_SCRIPT = "torch.compile raises an error in my model. PyTorch version: 2.5.1"
NOTHING = {"run": False, "answer": False, "stop": False}


def holds(issue, word):
    return word in issue.verdict or word in record_of(issue).model_dump_json()


def test_the_three_commands_work_by_themselves_on_one_folder(steps):
    issue = steps.github.open_issue()
    run = steps.start().read().run().post()
    assert VERDICT in issue.verdict and VERDICT in run.summary
    assert {"compile", "reproduced", "regression"} <= set(issue.labels)
    assert b"<html" in (run.folder / "artifacts/1/page.html").read_bytes()


def test_an_issue_with_nothing_to_run_starts_no_runner_until_it_gets_a_script(steps):
    issue = steps.github.open_issue(NO_SCRIPT)
    assert not steps.handle().outputs["run"]
    assert "Needs a script" in issue.verdict and "needs repro" in issue.labels
    steps.say(issue, f"Here it is:\n{fenced(SCRIPT)}", "reporter")
    assert VERDICT in issue.verdict and "needs repro" not in issue.labels


def test_other_business_is_left_alone(steps):
    github = steps.github
    github.open_issue("The tokenizer drops accents.", "Accents")
    runs = [steps.start()]
    old = github.open_issue()  # from before the workflow
    github.say(old, "Any news?", "reporter")
    runs.append(steps.start())
    github.say(github.open_issue(is_pull_request=True), "/triage run")
    runs += [steps.start(), steps.start(("push", {}))]
    assert [run.read().run().post().outputs for run in runs] == [NOTHING] * 4
    assert github.writes == [] and steps.runner.jobs == []


def test_chatter_under_a_verdict_starts_no_job(steps):
    issue = steps.triaged()
    steps.github.say(issue, "Same here.", "stranger")
    assert steps.start().read().outputs == NOTHING


def test_two_runs_for_one_issue_give_one_comment(steps):
    issue = steps.github.open_issue()
    first, second = steps.start().read().run(), steps.start().read().run()
    first.post()
    steps.github.unlisted.add(issue.verdicts[0].id)  # as if both looked before either posted
    steps.github.hooks["create_comment"] = steps.github.unlisted.clear
    second.post()
    assert VERDICT in issue.verdict
    writes = len(steps.github.writes)
    first.post()
    assert len(steps.github.writes) == writes


def test_a_comment_that_github_took_and_denied_is_not_posted_twice(steps):
    steps.github.faults_after["create_comment"].append(BAD_GATEWAY)
    issue = steps.triaged()
    assert VERDICT in issue.verdict and record_of(issue).labels["regression"] == "ours"


def test_commands_last_and_are_answered_before_the_run_ends(steps):
    issue = steps.triaged()
    comment = steps.github.say(issue, "/triage versions torch=2.3.1,2.5.1")
    run = steps.start().read().answer()
    assert comment.reactions == {"+1"} and "under way" in issue.verdict
    run.finish()
    steps.github.unsay(issue, comment)
    steps.handle()
    steps.say(issue, "/triage run", "reporter")
    assert [job.matrix.versions for job in steps.runner.jobs[1:]] == [{"torch": ["2.3.1", "2.5.1"]}] * 2
    assert "Last good: 2.3.1" in issue.verdict and "under way" not in issue.verdict


def test_a_strangers_command_is_refused_once_and_never_runs_later(steps):
    issue = steps.triaged()
    comments = [steps.say(issue, "/triage run", "stranger") for _ in range(2)]
    steps.say(issue, "Thanks.", "maintainer")
    assert [comment.reactions for comment in comments] == [{"-1"}] * 2
    assert len(issue.replies) == 1 and len(steps.runner.jobs) == 1


def test_an_authors_runs_have_a_quota(steps):
    steps.set(AUTHOR_QUOTA="1")
    issue = steps.triaged()
    assert [steps.say(issue, "/triage run", "reporter").reactions for _ in range(2)] == [{"+1"}, {"-1"}]


def test_a_reply_to_a_typo_goes_when_the_typo_does(steps):
    issue = steps.triaged()
    comment = steps.say(issue, f"/triage {WORD}")
    steps.say(issue, "Oops.")
    assert WORD in issue.replies[0]
    steps.github.reword(issue, comment, "Never mind.")
    steps.handle()
    assert issue.replies == []


def test_a_command_whose_event_was_lost_is_picked_up_at_the_next(steps):
    issue = steps.triaged()
    steps.github.say(issue, "/triage retract")
    steps.say(issue, "Why?", "reporter")
    assert "Retracted" in issue.verdict and VERDICT not in issue.verdict and issue.labels == []


@pytest.mark.parametrize("command", ["cancel", "mute", "retract"])
def test_a_stop_ends_the_run_and_its_result_is_dropped(steps, command):
    issue = steps.github.open_issue()
    run = steps.start().read().answer().run()
    steps.github.say(issue, f"/triage {command}")
    assert steps.handle().outputs["stop"]
    run.post()
    assert not any(VERDICT in comment.body for comment in issue.comments)


def test_a_run_that_a_later_one_cancelled_reports_no_failure(steps):
    issue = steps.triaged()
    steps.github.say(issue, "/triage run")
    first = steps.start().read().answer()
    steps.github.say(issue, "/triage run")
    second = steps.start().read().answer()
    first.post()
    assert "under way" in issue.verdict
    second.finish()
    assert record_of(issue).job.state == "done"


def test_a_command_that_another_runs_post_recorded_first_still_runs(steps):
    issue = steps.github.open_issue()
    first = steps.start().read().run()
    steps.github.say(issue, "/triage versions torch=2.3.1,2.5.1")
    second = steps.start()
    first.post()
    second.read().answer().finish()
    assert "Last good: 2.3.1" in issue.verdict


def test_a_run_that_breaks_says_so_and_can_be_run_again(steps):
    issue = steps.github.open_issue()
    working, steps.runner.findings_for = steps.runner.findings_for, lambda job: 1 / 0
    run = steps.start().read()
    with pytest.raises(InfrastructureError):
        run.run()
    run.post()
    assert "Could not run" in issue.verdict
    steps.runner.findings_for = working
    run.run().post()
    assert VERDICT in issue.verdict


def test_follow_ups_run_on_the_standing_verdict(steps):
    issue = steps.triaged()
    steps.say(issue, "/triage minimise\n/triage duplicates\n/triage try #7")
    assert len(steps.runner.jobs) == 1
    [asked] = steps.runner.follow_ups
    assert asked.asked == ["minimise"]
    assert asked.pull_requests[0].repository == issue.repository
    assert "No minimal script" in issue.verdict and "keeps no index" in issue.verdict
    assert "Still to come" not in issue.verdict


def test_cuda_falls_back_to_the_cpu_and_says_so(steps):
    steps.configure("device: cuda")
    assert "tried on a CPU" in steps.triaged().verdict


def test_the_configuration_names_the_labels_and_a_removed_one_stays_off(steps):
    steps.configure("profile: pytorch\nlabels: {regression: worse}")
    issue = steps.triaged()
    assert sorted(issue.labels) == ["oncall: pt2", "worse"]
    steps.github.unlabel(issue, "worse")
    steps.github.label(issue, "theirs")
    steps.say(issue, "/triage run")
    assert issue.labels == ["oncall: pt2", "theirs"]


def test_shadow_mode_only_writes_the_summary(steps):
    steps.configure("shadow: true")
    issue = steps.github.open_issue()
    assert VERDICT in steps.handle().summary
    steps.say(issue, "/triage run")
    steps.say(issue, "Interesting.")
    assert steps.github.writes == [] and len(steps.runner.jobs) == 2


def test_an_invalid_configuration_runs_nothing_and_tells_who_gives_a_command(steps):
    steps.configure("shadw: true")
    issue = steps.triaged()
    steps.say(issue, "/triage run")
    assert steps.runner.jobs == [] and issue.verdicts == [] and "did you mean shadow" in issue.replies[0]


def test_an_edit_leaves_the_verdict_standing(steps):
    issue = steps.triaged()
    steps.github.edit(issue, BODY.replace(SCRIPT, f"{SCRIPT}print(torch.ones(3))\n"))
    steps.handle()
    assert "has been edited since" in issue.verdict and len(steps.runner.jobs) == 1


def test_removed_text_leaves_the_comment_and_its_record(steps):
    issue = steps.triaged(WORDY_BODY)
    assert WORD in record_of(issue).verdict.report.snippet
    steps.github.edit(issue, BODY)
    steps.handle()
    assert not holds(issue, WORD) and VERDICT in issue.verdict


def test_a_commands_script_goes_with_its_comment(steps):
    issue = steps.triaged()
    comment = steps.say(issue, f"/triage run\n{fenced(WORDY_SCRIPT)}")
    assert WORD in issue.verdict
    steps.github.unsay(issue, comment)
    steps.handle()
    assert not holds(issue, WORD)


def test_removed_text_is_withdrawn_in_shadow_mode_too(steps):
    issue = steps.triaged(WORDY_BODY)
    steps.configure("shadow: true")
    steps.github.edit(issue, BODY)
    steps.handle()
    assert issue.verdict.startswith(WITHDRAWN) and not holds(issue, WORD)


def test_text_removed_during_the_run_is_never_posted(steps):
    issue = steps.github.open_issue(WORDY_BODY)
    run = steps.start().read().run()
    steps.github.edit(issue, BODY)
    edit = steps.start()
    run.post()
    assert issue.comments == [] and not (run.folder / "artifacts").exists()
    edit.read().answer().finish()
    assert VERDICT in issue.verdict and not holds(issue, WORD)


def test_a_credential_reaches_no_file_and_no_comment(steps):
    token = "hf_" + "a1B2" * 9
    issue = steps.github.open_issue(WORDY_BODY.replace(WORD, token))
    files = [path for path in steps.handle().folder.rglob("*") if path.is_file()]
    assert len(files) >= 3 and not any(token.encode() in path.read_bytes() for path in files)
    assert "REDACTED" in issue.verdict and not holds(issue, token)


@pytest.mark.parametrize("forger", ["stranger", "other-app[bot]"])
def test_a_record_that_another_account_wrote_counts_for_nothing(steps, forger):
    muted = steps.triaged()
    steps.say(muted, "/triage mute")
    issue = steps.github.open_issue()
    opened = last_event(steps.github)
    copy = steps.github.say(issue, muted.verdict, forger)
    steps.handle(opened)
    assert copy.body == muted.verdict and "Muted" not in issue.verdict and record_of(issue).commands == []


def test_a_record_that_the_script_prints_counts_for_nothing(steps):
    forged = with_record("", IssueRecord(approved="anything"))
    usual = steps.runner.findings_for
    steps.runner.findings_for = lambda job: usual(job).model_copy(update={"evidence": forged})
    issue = steps.triaged()
    assert forged.strip() in issue.verdict and record_of(issue).approved is None


def test_a_deleted_comment_is_posted_again_and_a_damaged_one_is_replaced(steps):
    issue = steps.triaged()
    before = issue.verdict
    steps.github.unsay(issue, issue.verdicts[0])
    steps.handle()
    assert issue.verdict == before
    issue.verdicts[0].body = before.replace("record: /", "record: ")
    assert record_of(issue) is None
    steps.say(issue, "/triage run")
    assert record_of(issue).verdict


def test_a_verdict_that_does_not_fit_loses_its_output_and_then_its_script(steps):
    noise, usual = random.Random(0), steps.runner.findings_for

    def text(length):
        return base64.b32encode(noise.randbytes(length)).decode()[:length]

    def noisy(job):
        findings = usual(job)
        last = findings.trials[-1]
        runs = [last.observation.eager.model_copy(update={"output": text(8000)}) for _ in range(20)]
        seen = [last.observation.model_copy(update={"eager": run}) for run in runs]
        trials = [last.model_copy(update={"observation": each}) for each in seen]
        return findings.model_copy(update={"trials": [*findings.trials, *trials]})

    steps.runner.findings_for = noisy
    assert record_of(steps.triaged()).verdict.is_whole
    table = "".join(f"t{line} = '{text(90)}'\n" for line in range(600))
    steps.runner.findings_for = lambda job: usual(job).model_copy(update={"evidence": text(8000)})
    issue = steps.triaged(BODY.replace(SCRIPT, SCRIPT + table))
    assert VERDICT in issue.verdict and "Abridged" in issue.verdict


def test_a_deleted_or_transferred_issue_gets_nothing(steps):
    deleted = steps.github.open_issue()
    runs = [steps.start().read().run()]
    moved = steps.github.open_issue()
    runs.append(steps.start().read().run())
    deleted.deleted = True
    steps.github.transfer(moved, "Acme/other")
    for run in runs:
        run.post()
    assert steps.github.writes == []


@pytest.mark.parametrize(
    ("step", "variables", "cause"),
    [
        ("read", {}, "GITHUB_TOKEN is not set"),
        ("read", {"GITHUB_EVENT_NAME": None}, "GITHUB_EVENT_NAME is not set"),
        ("read", {"GITHUB_EVENT_PATH": __file__}, "is not the JSON"),
        ("read", {"GITHUB_TOKEN": "rea\nds"}, "GITHUB_TOKEN: it holds a space"),
        ("read", {"GITHUB_TOKEN": "“reads”"}, "GITHUB_TOKEN: it holds a space"),
        ("read", {"GITHUB_TOKEN": "reads", "GITHUB_API_URL": "127.0.0.1:1"}, "GITHUB_API_URL: it is not"),
        ("read", {"GITHUB_TOKEN": "reads", "GITHUB_OUTPUT": f"{__file__}/x"}, "GITHUB_OUTPUT: can't write"),
        ("run", {}, "action read"),
    ],
)
def test_a_step_names_what_it_lacks(steps, step, variables, cause):
    steps.github.open_issue()
    with pytest.raises(UnusableInputError, match=cause):
        steps.start().command(step, **variables)


@pytest.mark.parametrize("step", ["run", "post"])
def test_damaged_work_is_not_taken_for_no_work(steps, step):
    steps.github.open_issue()
    run = steps.start().read()
    (run.folder / "work.json").write_text("{")
    with pytest.raises(UnusableInputError, match="is damaged"):
        run.command(step, GITHUB_TOKEN="writes")


def test_spaces_around_a_variable_do_no_harm(steps):
    steps.github.open_issue()
    padded = {"GITHUB_API_URL": f"{steps.github.address} ", "GITHUB_REPOSITORY": f"{REPOSITORY}\n"}
    assert "a triage will run" in steps.start().command("read", GITHUB_TOKEN="reads\n", **padded).output


def test_the_optional_variables_may_be_missing(steps):
    issue, run = steps.github.open_issue(), steps.start()
    lacking = dict.fromkeys(["GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY", "GITHUB_REPOSITORY"])
    for step in ("read", "run", "post"):
        run.command(step, GITHUB_TOKEN="writes", **lacking)
    assert VERDICT in issue.verdict
