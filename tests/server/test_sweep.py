"""Sweeps from the clock to GitHub, with the real investigation on releases that behave as they are told."""

from concurrent.futures import ThreadPoolExecutor
from datetime import time

import pytest

from bot.policy.sweeps import LEAST_WORSENED_PROBES
from bot.settings import ServerSettings
from bot.store.maintenance import erase_issue
from bot.store.overview import failures
from bot.store.sweeps import rounds, schedule
from bot.store.tables import ChangeRow, CheckRow, SweepRow
from bot.tasks.sweep import begin, sweep
from testkit import samples
from testkit.fake_executor import error, failing, passing
from testkit.github_server import BAD_GATEWAY
from tests.server.local_bot import on_sqlite
from tests.sweep.releases import MARKS, Index, is_canary
from workers.daemon.attempt import RoundAttempt, Sweeper
from workers.daemon.bot_client import LeaseLostError
from workers.errors import UnusableInputError
from workers.schema.protocol import Presence
from workers.schema.sweep import CheckResult
from workers.search.investigate import investigate

NIGHT = "2.7.0.dev20250101"
RUNNER = Presence(name="runner", device="cpu")


@pytest.fixture
def index():
    return Index("2.4.1+ 2.5.1x")


def triaged(bot, index, count=1):
    issues = [bot.github.open_issue() for _ in range(count)]
    bot.work(lambda job, on_progress, known: investigate(job, index, lambda progress: None))
    return issues


def work(bot, index):
    bot.listen()
    sweeper = Sweeper(index)
    while held := bot.client.claim_round(RUNNER):
        RoundAttempt(bot.client, held, sweeper).run()
    bot.listen()


def swept(bot, index, history=""):
    """Gives the writes that it made."""
    index.publish(history)
    bot.github.requests.clear()
    begin(bot.context, nightly=False)
    work(bot, index)
    assert not bot.rows(SweepRow)[-1].running
    return bot.github.writes


def told(bot):
    with bot.database() as session:
        return dict(failures(session))


@on_sqlite
def test_a_fix_is_told_once_and_no_change_writes_nothing(bot, index):
    [issue] = triaged(bot, index)
    assert swept(bot, index, "2.5.2x") == []
    assert swept(bot, index, "2.6.0+") == ["edit_comment", "add_labels", "create_comment"]
    assert "fixed in 2.6.0" in issue.verdict.splitlines()[0]
    assert "fixed in newer release" in issue.labels
    [reply] = issue.replies
    assert "fixed in 2.6.0" in reply
    assert (swept(bot, index), index.experiments, issue.state) == ([], [], "open")
    assert [row.versions for row in bot.rows(SweepRow)] == [["torch 2.5.2"], ["torch 2.6.0"], []]


def test_a_script_that_prints_a_nul_stops_no_sweep(bot, index):
    def printing(experiment):
        seen = index.by_mark(experiment)
        return seen.model_copy(update={"eager": seen.eager.model_copy(update={"output": "a\0b"})})

    index.behave = printing
    [issue] = triaged(bot, index)
    swept(bot, index, "2.6.0+")
    assert "fixed in 2.6.0" in issue.verdict


@on_sqlite
def test_a_closed_issue_hears_only_that_it_is_back(bot, index):
    [issue] = triaged(bot, index)
    bot.github.change(issue, "closed", state="closed")
    bot.listen()
    swept(bot, index, "2.6.0+")
    assert issue.replies == []
    swept(bot, index, "2.7.0x")
    [reply] = issue.replies
    assert "back in 2.7.0" in reply
    assert "back in 2.7.0" in issue.verdict
    assert {"failing again", "fixed in newer release"} & {*issue.labels} == {"failing again"}
    assert issue.state == "closed"


@on_sqlite
def test_a_broken_nightly_is_one_notice(bot, index):
    index.publish("2.6.0+")
    issues = triaged(bot, index, 2)
    assert swept(bot, index, f"{NIGHT}!") == []
    assert list(told(bot)) == [f"torch {NIGHT}, broken"]
    assert (swept(bot, index), index.experiments) == ([], [])
    assert swept(bot, index, "2.7.0.dev20250102+") == []
    assert len(bot.rows(ChangeRow)) == 1
    assert not any(issue.replies for issue in issues)


@on_sqlite
def test_strangers_issues_that_fail_on_a_nightly_hide_no_relapse(bot, index):
    index.publish("2.6.0+")
    for number in range(LEAST_WORSENED_PROBES + 1):
        bot.github.open_issue(author=f"stranger{number}")
    [honest] = triaged(bot, index)
    swept(bot, index, f"{NIGHT}x")
    assert f"back in {NIGHT}" in honest.replies[0] and told(bot) == {}


@on_sqlite
def test_a_package_that_one_issue_chose_makes_no_version_broken(bot, index):
    def behave(experiment):
        is_spoilt = experiment.cell.companions and experiment.cell.packages["torch"] == NIGHT
        return MARKS["?"] if is_spoilt else index.by_mark(experiment)

    index.publish("2.6.0+")
    index.behave = behave
    bot.github.open_issue(
        samples.BODY.replace("import torch", "import einops\nimport torch").replace("x + 1", "einops.f(x)")
    )
    triaged(bot, index, 0)
    assert all(each.cell.companions for each in index.experiments)
    [honest] = triaged(bot, index)
    swept(bot, index, f"{NIGHT}x")
    assert f"back in {NIGHT}" in honest.replies[0] and told(bot) == {}


@on_sqlite
def test_muted_retracted_and_erased_issues_are_left_alone(bot, index):
    muted, retracted, muted_meanwhile, erased, other = triaged(bot, index, 5)
    bot.github.say(muted, "/triage mute")
    bot.github.say(retracted, "/triage retract")
    bot.listen()
    index.publish("2.6.0+")
    begin(bot.context, nightly=False)
    held = bot.client.claim_round(RUNNER)
    assert len(held.checks) == 3
    bot.github.say(muted_meanwhile, "/triage mute")
    bot.listen()
    erase_issue(bot.database, erased.repository, erased.number)
    RoundAttempt(bot.client, held, Sweeper(index)).run()
    work(bot, index)
    assert [
        issue for issue in bot.github.issues.values() if "fixed in" in issue.verdict or issue.replies
    ] == [other]


def test_two_clocks_make_one_sweep_a_night_and_a_missed_night_is_made_up(bot):
    bot.tick()
    assert bot.rows(SweepRow) == []
    for count, days in enumerate([1, 3], 1):
        bot.let_pass(days=days)
        with ThreadPoolExecutor(4) as clocks:
            list(clocks.map(sweep, [bot.context] * 4))
        bot.tick()
        assert [row.nightly for row in bot.rows(SweepRow)] == [True] * count


@on_sqlite
@pytest.mark.parametrize(("hour", "sweeps"), [("22:30", 1), ("off", 0)])
def test_the_clock_begins_it(make_bot, hour, sweeps):
    bot = make_bot(SWEEP_HOUR=hour)
    bot.tick()
    bot.let_pass(days=1)
    bot.tick()
    assert len(bot.rows(SweepRow)) == sweeps


@on_sqlite
def test_it_yields_to_a_new_issue(bot, index):
    [issue] = triaged(bot, index)
    index.publish("2.6.0+")
    begin(bot.context, nightly=False)
    held = bot.client.claim_round(RUNNER)
    bot.client.beat(held, None)
    bot.queued()
    with pytest.raises(LeaseLostError):
        bot.client.beat(held, None)
    assert bot.client.claim_round(RUNNER) is None
    bot.work()
    work(bot, index)
    assert "fixed in 2.6.0" in issue.verdict


def test_it_resumes_after_a_crash_with_the_trials_that_were_reported(bot, index):
    [issue] = triaged(bot, index)
    index.publish("2.6.0+")
    begin(bot.context, nightly=False)
    lost = bot.client.claim_round(RUNNER)
    trial = samples.trial("2.6.0", "good").model_copy(update={"observation": passing()})
    bot.client.report_trial(lost, 0, trial, "checks/1/")
    bot.tick_later()
    with pytest.raises(LeaseLostError):
        bot.client.report_result(lost, CheckResult(), "checks/1/")
    work(bot, index)
    assert "fixed in 2.6.0" in issue.verdict
    assert [each for each in index.experiments if not each.fresh and each.seed == trial.seed] == []


@on_sqlite
def test_what_the_budget_left_goes_first_next_time(bot, index, monkeypatch):
    monkeypatch.setattr(rounds, "ROUND_SIZE", 1)
    first, second = triaged(bot, index, 2)
    index.publish("2.6.0+")
    begin(bot.context, nightly=False)
    RoundAttempt(bot.client, bot.client.claim_round(RUNNER), Sweeper(index)).run()
    bot.let_pass(minutes=bot.context.settings.sweep_minutes)
    work(bot, index)
    assert (len(first.replies), len(second.replies)) == (1, 0)
    assert (bot.row(SweepRow).checked, bot.row(SweepRow).running) == (1, None)
    begin(bot.context, nightly=False)
    assert [check.id for check in bot.client.claim_round(RUNNER).checks] == [2]


@on_sqlite
def test_a_check_that_keeps_breaking_is_given_up_alone(bot, index):
    sound = bot.github.open_issue(samples.BODY.replace("x + 1", "x + 2"))
    triaged(bot, index)
    index.behave = lambda each: index.by_mark(each) if "x + 2" in each.script else 1 / 0
    swept(bot, index, "2.6.0+")
    assert "fixed in 2.6.0" in sound.verdict
    assert "ZeroDivisionError" in told(bot)["Acme/models#2, not swept"]


@pytest.fixture
def probing(make_bot, index, monkeypatch):
    """A bot with three probes. On a version marked x, two fail with one cause and the third with another."""
    scripts = {name: f"{samples.SCRIPT}# {name}\n" for name in ("family a", "family b", "template c")}
    for module in (schedule, rounds):
        monkeypatch.setattr(module, "probes", lambda device: scripts)

    def behave(experiment):
        seen = index.by_mark(experiment)
        is_third = "template c" in experiment.script and seen == MARKS["x"] and not is_canary(experiment)
        return failing(error(chain=["KeyError"], message="no such lowering")) if is_third else seen

    index.publish("2.5.1+")
    index.behave = behave
    bot = make_bot(SWEEP_TRACKER="https://github.com/acme/tracker")
    bot.github.open_issue("Welcome", "Read this first", repository="Acme/tracker")
    assert swept(bot, index) == []
    return bot


def filed(bot):
    return list(bot.github.issues.values())[1:]


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_probes_are_bisected_and_filed_by_cause_and_then_followed(probing, index):
    swept(probing, index, "2.6.0+ 2.6.1x 2.7.0x")
    shared, other = filed(probing)
    assert shared.title.startswith("Regression in torch 2.6.1")
    assert "`family a`\n- `family b`\n\n" in shared.body
    assert "template c" in other.title
    assert "**Regression in torch 2.6.1**" in shared.verdict
    assert "regression" in shared.labels
    assert (swept(probing, index), index.experiments) == ([], [])
    assert swept(probing, index, "2.8.0x") == []
    swept(probing, index, "2.9.0+")
    assert "fixed in 2.9.0" in shared.replies[0]
    assert len(filed(probing)) == 2


@on_sqlite
def test_a_nightlys_regression_is_filed_once_even_if_github_denies_it(probing, index):
    probing.github.faults_after["create_issue"].append(BAD_GATEWAY)
    swept(probing, index, f"{NIGHT}+ 2.7.0.dev20250102x 2.7.0.dev20250103x")
    probing.tick_later()
    assert swept(probing, index, "2.7.0.dev20250104x") == []
    assert len(filed(probing)) == 2
    assert all("Regression in torch 2.7.0.dev20250102" in each.verdict for each in filed(probing))
    assert not any("compare" in each.verdict for each in filed(probing))


@on_sqlite
def test_a_broken_nightly_files_nothing(probing, index):
    assert swept(probing, index, f"{NIGHT}!") == []
    assert [row.kind for row in probing.rows(ChangeRow)] == ["broken"]


def test_the_operator_hears_of_a_probe_that_has_never_passed(make_bot, index, monkeypatch):
    scripts = dict.fromkeys(["family a", "template b", "template b, remedied"], samples.SCRIPT)
    for module in (schedule, rounds):
        monkeypatch.setattr(module, "probes", lambda device: scripts)
    bot = make_bot(SWEEP_TRACKER="acme/tracker")
    for _ in range(2):
        assert swept(bot, index) == []
        assert told(bot) == {
            f"probe: {name}, not watched": "torch 2.5.1: Unsupported, also on all that came before"
            for name in ("family a", "template b, remedied")
        }
    assert (swept(bot, index, "2.6.0+"), told(bot)) == ([], {})


@on_sqlite
def test_without_a_tracker_no_probe_runs(bot, index):
    swept(bot, index)
    assert (bot.rows(CheckRow), index.experiments) == ([], [])


def test_its_settings_as_people_type_them(configure):
    for text, hour in {"3": time(3), "03:30 UTC": time(3, 30), "0": time(0), "OFF": None}.items():
        configure(SWEEP_HOUR=text)
        assert ServerSettings.load().sweep_hour == hour
    for name, text, cause in [
        ("SWEEP_HOUR", "24", "an hour in UTC"),
        ("SWEEP_TRACKER", "tracker", "owner/repo"),
        ("SWEEP_TRACKER", "other/tracker", "OWNERS"),
    ]:
        configure(**{"SWEEP_HOUR": "", name: text})
        with pytest.raises(UnusableInputError, match=f"{name}: .*{cause}"):
            ServerSettings.load()
