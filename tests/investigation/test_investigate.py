import pytest

from bot.writing.advice import workaround_title
from testkit.fake_executor import (
    SCRIPT,
    FakeExecutor,
    error,
    failing,
    history_executor,
    job,
    passing,
    releases,
    triage,
)
from workers.schema.observation import Observation, Run
from workers.schema.triage import Override, ReportedEnvironment, ReportedFailure
from workers.search.investigate import investigate

TORCH = releases(["2.5.0", "2.6.0"])
REPORTED = ReportedFailure(type="Unsupported", message="cannot trace this")


def failing_unless(cured, **run):
    return FakeExecutor(
        lambda e: passing() if e.override and cured(e.override) else failing(**run), torch=TORCH
    )


def backend_in(*names):
    return lambda override: override.arguments.get("backend") in names


@pytest.mark.parametrize(
    ("passes", "layer"), [((), "dynamo"), (("eager",), "aot_autograd"), (("eager", "aot_eager"), "inductor")]
)
def test_the_layer_is_the_lowest_rung_that_fails(passes, layer):
    assert triage(failing_unless(backend_in(*passes)), "2.6.0").layer == layer


def test_a_strangers_backend_is_no_layer_of_ours():
    executor = failing_unless(backend_in("eager", "aot_eager"), backends=["custom"])
    found = triage(executor, "2.6.0")
    assert (found.layer, found.place) == (None, "custom backend")
    assert not [trial for trial in found.trials if trial.override and trial.override.settings]


def test_the_guilty_pass_is_found_by_halving():
    passes = [f"pass_{number}" for number in range(20)]

    def behave(experiment):
        override = experiment.override or Override()
        seen = {"applications": passes} if override.subsystem else {}
        cured = "backend" in override.arguments or (
            override.subsystem == "post_grad_passes" and override.keep <= 13
        )
        return passing(**seen) if cured else failing(**seen)

    found = triage(FakeExecutor(behave, torch=TORCH), "2.6.0")
    assert (found.place, found.culprit) == ("post-grad pass", "pass_13")


def test_cuda_graphs_are_a_rung_and_a_remedy():
    def cured(override):
        return "backend" in override.arguments or override.arguments.get("mode") == "default"

    found = triage(failing_unless(cured, cudagraphs=True), "2.6.0", device="cuda")
    assert (found.layer, found.place) == ("inductor", "CUDA graphs")
    assert found.workarounds[0].code == 'torch.compile(f, mode="default")(torch.ones(1))'


def test_workarounds_are_ranked_by_cost_and_each_has_a_good_trial():
    def behave(experiment):
        override = experiment.override or Override()
        cured = (
            "backend" in override.arguments or "torch._inductor.config.inplace_buffers" in override.settings
        )
        return passing() if cured or experiment.cell.packages["torch"] != "2.5.0" else failing()

    found = triage(FakeExecutor(behave, torch=releases(["2.4.0", "2.5.0", "2.6.0"])), "2.5.0")
    assert [(workaround_title(each), each.disables_compile) for each in found.workarounds] == [
        ("upgrade to torch 2.6.0", False),
        ("set `torch._inductor.config.inplace_buffers = False`", False),
        ("downgrade to torch 2.4.0", False),
        ('pass `backend="aot_eager"`', True),
    ]


def test_both_sides_of_a_boundary_run_again_in_fresh_processes():
    found = triage(history_executor("2.4.0+ 2.5.0x 2.6.0x 2.7.0+"), "2.5.0")
    assert {trial.packages["torch"] for trial in found.trials if trial.fresh} == set(found.releases)


def test_no_trial_runs_twice_but_to_confirm():
    executor = history_executor("2.3.0+ 2.4.0x 2.5.0x 2.6.0x 2.7.0+")
    triage(executor, "2.5.0")
    assert len(executor.experiments) == len({repr(each) for each in executor.experiments})


def test_the_trials_of_an_earlier_attempt_are_not_run_again():
    first = triage(history_executor("2.4.0+ 2.5.0x 2.6.0+"), "2.5.0")
    executor = history_executor("2.4.0+ 2.5.0x 2.6.0+")
    assert investigate(job("2.5.0"), executor, lambda progress: None, first.trials) == first
    assert executor.experiments == []


def test_an_exception_from_the_watcher_ends_the_investigation():
    executor = history_executor(" ".join(f"2.{minor}.0?" for minor in range(30)) + " 2.30.0x")

    def give_up(progress):
        if len(executor.experiments) > 3:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        investigate(job("2.30.0"), executor, give_up)
    assert executor.interrupted
    assert len(executor.experiments) < 12


@pytest.mark.parametrize(
    ("history", "reported", "status"),
    [
        ("2.5.0+ 2.6.0+", "2.5.0", "not-reproduced"),
        ("2.5.0+ 2.6.0+", "2.6.0.dev20241101", "inconclusive"),
        ("2.5.0+ 2.6.0+", None, "inconclusive"),
        ("2.5.0+ 2.6.0x", "2.5.0", "not-reproduced"),
    ],
)
def test_a_pass_clears_only_the_reporters_own_release(history, reported, status):
    assert triage(history_executor(history), reported).status == status


def test_another_failure_than_the_reported_one_is_no_verdict():
    failure = ReportedFailure(type="KeyError", message="missing layer")
    found = triage(history_executor("2.5.0+ 2.6.0x"), "2.6.0", failure=failure)
    assert (found.status, found.first_bad, found.evidence) == ("inconclusive", None, "Traceback")


@pytest.mark.parametrize(
    ("history", "failure", "status"),
    [("2.6.0x", REPORTED, "reproduced"), ("2.6.0+", REPORTED, "needs-gpu"), ("2.6.0x", None, "needs-gpu")],
)
def test_a_script_moved_to_the_cpu_counts_only_with_the_reported_failure(history, failure, status):
    found = triage(history_executor(history), "2.6.0", SCRIPT.replace("(1)", "(1, device='cuda:0')"), failure)
    assert (found.status, found.changes[:1]) == (status, ['changed the device "cuda" to "cpu"'])
    assert "device='cpu'" in found.script


@pytest.mark.parametrize(("uncomment", "status"), [(True, "reproduced"), (False, "not-reproduced")])
def test_a_commented_line_is_tried_only_where_the_issue_says_so(uncomment, status):
    asked = job("2.6.0", f"{SCRIPT}\n# shared = True\n", ReportedFailure())
    executor = FakeExecutor(
        lambda each: failing() if "\nshared" in each.script else passing(), torch=releases(["2.6.0"])
    )
    found = investigate(asked.model_copy(update={"uncomment": uncomment}), executor, lambda progress: None)
    assert found.status == status


def test_a_pass_clears_nothing_where_the_issue_may_mean_other_code():
    asked = job("2.6.0").model_copy(update={"other_code": True})
    assert investigate(asked, history_executor("2.6.0+"), lambda progress: None).status == "inconclusive"


@pytest.mark.parametrize(("graphs", "status"), [(2, "not-reproduced"), (5, "inconclusive")])
def test_a_script_that_compiles_again_and_again_is_not_cleared_of_recompiles(graphs, status):
    executor = FakeExecutor(lambda each: passing(graphs=graphs), torch=TORCH)
    assert triage(executor, "2.6.0", failure=ReportedFailure(kind="recompile")).status == status


def test_a_pass_on_the_cpu_does_not_clear_a_gpus_failure():
    failure = ReportedFailure(type="RuntimeError", message="CUDA error: device-side assert triggered")
    assert triage(history_executor("2.6.0+"), "2.6.0", failure=failure).status == "needs-gpu"


@pytest.mark.parametrize(
    ("result", "status"), [("identical", "inconclusive"), ("rounding", "not-reproduced")]
)
def test_prints_that_rounding_does_not_explain_keep_a_report_open(result, status):
    executor = FakeExecutor(lambda e: passing(result).model_copy(update={"prints_differ": True}), torch=TORCH)
    assert triage(executor, "2.6.0", failure=ReportedFailure(kind="wrong-result")).status == status


@pytest.mark.parametrize(("printed", "status"), [("True", "inconclusive"), ("False", "needs-repro")])
def test_a_script_about_the_wrapper_needs_no_compiled_call(printed, status):
    plain, compiled = Run(ended="finished", output="False"), Run(ended="finished", output=printed)
    seen = Observation(eager=compiled, plain=plain, compiled=compiled, prints_differ=plain != compiled)
    found = triage(
        FakeExecutor(lambda e: seen, torch=TORCH), "2.6.0", failure=ReportedFailure(kind="wrong-result")
    )
    assert found.status == status
    assert found.evidence == ("Uncompiled:\nFalse\nCompiled:\nTrue" if printed == "True" else None)


@pytest.mark.parametrize(
    ("failure", "is_script", "fixed_in"),
    [(REPORTED, False, "2.5.0"), (None, True, "2.5.0"), (None, False, None)],
)
def test_without_a_version_an_older_release_counts_with_a_tie(failure, is_script, fixed_in):
    asked = job(failure=failure).model_copy(update={"is_script": is_script})
    found = investigate(asked, history_executor("2.3.0+ 2.4.0x 2.5.0+ 2.6.0+"), lambda progress: None)
    assert (found.fixed_in, found.why and found.why.code) == (fixed_in, None if fixed_in else "no-tie")


def test_a_package_that_is_not_installed_ends_the_search_and_is_named():
    missing = error(
        stage="script", chain=["ModuleNotFoundError"], message="No module named 'vllm'", call=None
    )
    run = Run(ended="raised", error=missing)
    executor = FakeExecutor(
        lambda e: Observation(eager=run, compiled=run), torch=releases(["2.4.0", "2.5.0", "2.6.0"])
    )
    found = triage(executor, failure=REPORTED)
    assert (found.status, len(found.trials)) == ("inconclusive", 1)
    assert found.why.code == "missing-package"


def test_one_python_serves_the_search_even_if_the_reporters_cannot():
    torch = releases(["2.4.0", "2.5.0"], ["3.9", "3.11"]) + releases(["2.9.0"], ["3.11"])
    executor = FakeExecutor(
        lambda e: failing() if e.cell.packages["torch"] == "2.5.0" else passing(),
        ["3.9", "3.11"],
        torch=torch,
    )
    found = triage(executor, "2.5.0", python="3.9.18")
    assert found.trials[0].python == "3.9"
    assert {trial.python for trial in found.trials[1:]} == {"3.11"}
    assert (found.first_bad, found.fixed_in) == ("2.5.0", "2.9.0")


def test_where_the_newest_release_has_dropped_this_python_the_last_that_has_it_is_tried():
    marks = {"2.0.0": failing(), "2.1.0": passing(), "2.2.0": passing(), "2.3.0": failing()}
    torch = releases(marks, ["3.10"]) + releases(["2.4.0"], ["3.11"])
    executor = FakeExecutor(
        lambda e: marks.get(e.cell.packages["torch"], Observation()), ["3.10", "3.11"], torch=torch
    )
    found = triage(executor, "2.0.0")
    assert (found.fixed_in, found.fails_again) == ("2.1.0", True)


def test_an_issue_without_a_version_is_tried_on_the_release_of_its_date():
    executor = history_executor("2.4.0+ 2.5.0x 2.6.0+")
    filed = ReportedEnvironment(date=executor.releases("torch")[1].date.date())
    found = investigate(job().model_copy(update={"environment": filed}), executor, lambda progress: None)
    assert (found.first_bad, found.fixed_in) == ("2.5.0", "2.6.0")
    assert found.trials[0].packages["torch"] == "2.5.0"


@pytest.mark.parametrize(
    ("torch", "status"), [(None, "inconclusive"), ("2.5.0", "not-reproduced"), ("2.6.0", "reproduced")]
)
@pytest.mark.parametrize("failure", [None, ReportedFailure(kind="wrong-result")])
def test_a_side_effect_that_nobody_noticed_counts_only_in_the_reporters_release(torch, status, failure):
    aliased = Observation.model_validate(
        passing().model_dump() | {"side_effects": [{"aspect": "aliasing", "detail": "shares memory"}]}
    )
    executor = FakeExecutor(
        lambda each: aliased if each.cell.packages["torch"] == "2.6.0" else passing(),
        torch=releases(["2.5.0", "2.6.0"]),
    )
    assert triage(executor, torch, failure=failure).status == status


@pytest.mark.parametrize(("torch", "intermittent"), [(None, True), ("2.4.0.dev20240501", False)])
def test_nor_does_it_count_in_a_hunt_or_far_from_a_reported_nightly(torch, intermittent):
    aliased = Observation.model_validate(
        passing().model_dump() | {"side_effects": [{"aspect": "aliasing", "detail": "shares memory"}]}
    )
    executor = FakeExecutor(
        lambda each: aliased if each.cell.packages["torch"] == "2.6.0" else passing(),
        torch=releases(["2.3.0", "2.4.0", "2.5.0", "2.6.0"]),
    )
    asked = job(torch).model_copy(update={"intermittent": intermittent})
    assert investigate(asked, executor, lambda progress: None).status == "inconclusive"
