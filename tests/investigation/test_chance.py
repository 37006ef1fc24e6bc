"""Intermittent failures: found by other seeds, and never cured by luck."""

import random
from collections import Counter

import pytest

from bot.writing.advice import workaround_title
from bot.writing.history import trials_in
from testkit.fake_executor import FakeExecutor, error, failing, job, passing, releases, triage
from workers.schema.observation import Observation, Run
from workers.schema.triage import Override, ReportedFailure, TryRequest
from workers.search.investigate import investigate
from workers.verdict.witness import FailureRate

VERSIONS = ["2.3.0", "2.4.0", "2.5.0", "2.6.0", "2.7.0"]
REPORTED = ReportedFailure(type="Unsupported", message="cannot trace this")
LAYERS = {"dynamo": (), "aot_autograd": ("eager",), "inductor": ("eager", "aot_eager")}
GOOD, BAD = passing(), failing()


class History:
    """A bug in an unbroken run of releases round 2.5.0, which shows in a share of its runs."""

    def __init__(self, number, rate=None, bad=None, layer=None):
        dice = random.Random(number)
        self.number = number
        self.rate = rate or dice.choice([0.05, 0.1, 0.2, 0.35, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1])
        self.bad = bad or VERSIONS[dice.randint(0, 2) : dice.randint(3, 5)]
        self.layer = layer or dice.choice(list(LAYERS))
        # In some histories the failure is none: our forks cause it, or one run is a fluke.
        self.illusion = None if rate else dice.choice([None] * 6 + ["forks", "fluke"])

    def behave(self, experiment):
        version, override = experiment.cell.packages["torch"], experiment.override or Override()
        has_bug = version in self.bad and override.arguments.get("backend") not in LAYERS[self.layer]
        luck = random.Random(f"{self.number} {version} {override} {experiment.seed}").random()
        if self.illusion == "fluke":
            return (
                BAD if (version, experiment.seed, experiment.is_reproducer) == ("2.5.0", 3, False) else GOOD
            )
        if self.illusion == "forks" and experiment.fresh:
            return GOOD
        return BAD if has_bug and luck < self.rate else GOOD

    def triage(self, **fields):
        asked = job("2.5.0", failure=REPORTED).model_copy(update={"intermittent": True, **fields})
        return investigate(asked, FakeExecutor(self.behave, torch=releases(VERSIONS)), lambda progress: None)

    def false_claims(self, found):
        cures = {f'pass `backend="{backend}"`' for backend in LAYERS[self.layer]}
        claims = {
            "status": found.status == ("reproduced" if self.illusion else "not-reproduced"),
            "good release": {found.last_good, found.next_good} & set(self.bad),
            "first bad": found.first_bad not in (None, self.bad[0]),
            "layer": found.layer not in (None, self.layer),
            "workaround": any(
                each.verified_on in self.bad and workaround_title(each) not in cures
                for each in found.workarounds
            ),
        }
        return [claim for claim, is_false in claims.items() if is_false]


@pytest.mark.slow
def test_no_triage_claims_what_a_flaky_history_lacks():
    tally = Counter()
    for number in range(400):
        history = History(number)
        found = history.triage()
        tally[history.illusion] += 1
        tally["false"] += bool(history.false_claims(found))
        if history.rate >= 0.35 and not history.illusion:
            tally["frequent"] += 1
            tally["placed"] += found.layer == history.layer
    assert tally["false"] == 0
    assert min(tally["forks"], tally["fluke"]) > 20
    assert tally["placed"] > 0.9 * tally["frequent"]


def test_a_bug_of_nine_runs_in_ten_that_no_setting_affects_gets_no_workaround():
    histories = [History(number, 0.9, VERSIONS, "dynamo") for number in range(200)]
    assert [each.number for each in histories if each.triage().workarounds] == []


def test_a_bug_of_one_run_in_three_gets_its_boundary_and_its_rate():
    found = History(1, 1 / 3, ["2.4.0", "2.5.0"]).triage()
    assert (found.last_good, found.first_bad, found.fixed_in) == ("2.3.0", "2.4.0", "2.6.0")
    baseline = [each.outcome for each in trials_in(found.baseline, found)]
    assert found.failure_rate == (baseline.count("bad"), len(baseline))


@pytest.mark.parametrize(
    ("intermittent", "failing_seed", "status"),
    [(False, 7, "reproduced"), (False, 40, "not-reproduced"), (True, 40, "reproduced")],
)
def test_more_seeds_are_tried_where_the_reporter_calls_it_intermittent(intermittent, failing_seed, status):
    executor = FakeExecutor(
        lambda each: BAD if each.seed in (failing_seed, failing_seed + 30) else GOOD,
        torch=releases(["2.5.0", "2.6.0"]),
    )
    asked = job("2.5.0").model_copy(update={"intermittent": intermittent})
    found = investigate(asked, executor, lambda progress: None)
    assert (found.status, found.fixed_in, found.workarounds) == (status, None, [])


def test_a_changed_script_that_is_called_flaky_is_not_hunted_for_long():
    executor = FakeExecutor(lambda each: GOOD, torch=releases(["2.5.0"]))  # a second a trial
    on_a_gpu = job("2.5.0", 'import torch\ntorch.compile(abs)(torch.ones(2, device="cuda"))', REPORTED)
    found = investigate(on_a_gpu.model_copy(update={"intermittent": True}), executor, lambda progress: None)
    assert (found.status, max(each.seed for each in executor.experiments)) == ("needs-gpu", 59)


def test_a_release_that_passes_only_at_times_is_no_good_one():
    def behave(experiment):
        version = experiment.cell.packages["torch"]
        return GOOD if version == "2.3.0" or (version == "2.4.0" and experiment.seed % 4 < 2) else BAD

    found = triage(FakeExecutor(behave, torch=releases(VERSIONS[:3])), "2.5.0")
    assert (found.last_good, found.first_bad) == ("2.3.0", "2.4.0")


def test_a_maintainers_try_is_not_answered_by_a_lucky_pass():
    attempts = [
        TryRequest(override=Override(settings={f"torch._dynamo.config.x{n}": True})) for n in range(20)
    ]
    found = History(3, 0.5, VERSIONS, "dynamo").triage(attempts=attempts)
    assert {answer.outcome for answer in found.answers} == {"bad"}


def test_a_script_that_fails_by_its_own_chance_is_no_compiler_bug():
    slip = Run(ended="raised", calls=1, error=error(stage="script"), call_errors=[error(stage="script")])
    in_eager = Observation(eager=slip, plain=slip, compiled=GOOD.compiled)
    executor = FakeExecutor(lambda each: in_eager if each.seed == 3 else BAD, torch=releases(VERSIONS))
    assert triage(executor, "2.5.0").status == "inconclusive"


def test_a_rarer_failure_takes_more_passes():
    needed = [FailureRate(bad, 40).passes_needed for bad in (40, 36, 20, 12)]
    assert needed == sorted(set(needed))
    assert FailureRate(1, 96).passes_needed is None


def test_no_further_seed_is_tried_where_the_script_fails_to_compile_in_another_way():
    executor = FakeExecutor(lambda each: failing(error(chain=["KeyError"])), torch=releases(["2.5.0"]))
    flaky = job("2.5.0", failure=ReportedFailure(kind="wrong-result")).model_copy(
        update={"intermittent": True}
    )
    assert investigate(flaky, executor, lambda progress: None).status == "inconclusive"
    assert {each.seed for each in executor.experiments} == {0}
