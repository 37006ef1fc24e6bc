"""Is it a bug, whose is it, is it fixed, and what should be changed?"""

import pytest

from bot.policy.text import bare_findings
from bot.reading.report import Report
from bot.writing.comment import write_comment
from bot.writing.json_output import to_json
from bot.writing.labels import PROFILES, labels_for
from bot.writing.terminal import TrialLines
from testkit.fake_executor import (
    SCRIPT,
    FakeExecutor,
    error,
    failing,
    history_executor,
    passing,
    releases,
    triage,
)
from workers.schema.observation import Comparison, CompileEvent, Observation, Run, TracedLine
from workers.schema.triage import ReportedFailure
from workers.script import remedies

REPORT = Report(is_compile=True)
OWN_LINE = TracedLine(function="f", code="return x + 1")
IN_PEFT = TracedLine(package="peft", function="LoraLayer.forward", code="return x * self.scaling")
IN_TORCH = TracedLine(package="torch", function="_BatchNorm.forward", code="float(self.count)")
RECOMPILE = ReportedFailure(kind="recompile")


def always(seen, versions=("2.6.0", "2.9.0")):
    return FakeExecutor(lambda each: seen, torch=releases(versions))


def refused(**advice):
    return failing(error(place=OWN_LINE, advice=advice))


def recompiling(guard, place=OWN_LINE):
    return passing(calls=4, recompiles=3, events=[CompileEvent(kind="recompile", reason=guard, place=place)])


def lines(found):
    return write_comment(REPORT, found, "issue.md").splitlines()


CONSTRAINT = failing(error(chain=["ConstraintViolationError"]))
LIMIT = error(
    stage="runtime", chain=["RuntimeError"], message="torch.compile does not currently support that"
)


@pytest.mark.parametrize(
    ("seen", "by_design", "headline"),
    [
        (refused(hint="fundamental"), True, "Expected behaviour"),
        (refused(settings={"torch._dynamo.config.allow_it": True}), None, "Reproduced"),
        (
            refused(hint="supportable", settings={"torch._dynamo.config.allow_it": True}),
            None,
            "Not supported yet",
        ),
        (refused(hint="bug"), False, "Reproduced"),
        (refused(), None, "Reproduced"),
        (failing(error(chain=["InternalTorchDynamoError", "KeyError"])), False, "Reproduced"),
        (failing(LIMIT), True, "Expected behaviour"),
        (CONSTRAINT.model_copy(update={"has_a_fixed_dimension": True}), True, "Expected behaviour"),
        (refused().model_copy(update={"backward_fails": True}), True, "Expected behaviour"),
        (failing(error(place=IN_TORCH, advice={"hint": "fundamental"})), None, "Reproduced"),
        (CONSTRAINT, None, "Reproduced"),
        (recompiling("f: rate == 0.01"), True, "Expected behaviour"),
        (recompiling("f: ___check_obj_id(step.__code__, 1400)"), True, "Expected behaviour"),
        (
            recompiling("f: tensor 'x' dtype mismatch. expected Float, actual Half"),
            True,
            "Expected behaviour",
        ),
        (recompiling("f: 0/0: 2 <= x.size()[0]     # x + 1  # a.py:3 in f"), True, "Expected behaviour"),
        (recompiling("f: 0/0: 2 <= x.size()[0] <= 64"), None, "Reproduced"),
        (recompiling("f: tensor 'x' size mismatch at index 0. expected 2, actual 3"), None, "Reproduced"),
    ],
)
def test_torch_says_whether_it_is_meant(seen, by_design, headline):
    found = triage(always(seen), "2.6.0", failure=RECOMPILE if seen.compiled.recompiles else None)
    assert (to_json(found)["by_design"], lines(found)[0].startswith(f"**{headline}")) == (by_design, True)
    assert ("oncall: pt2" in labels_for(REPORT, found, PROFILES["pytorch"])) == (not by_design)
    assert not (by_design and "module: dynamo" in labels_for(REPORT, found, PROFILES["pytorch"]))


@pytest.mark.parametrize(
    ("older", "newest", "by_design"),
    [
        (passing(), refused(hint="fundamental"), False),
        (refused(), refused(hint="fundamental"), True),
        (refused(hint="fundamental"), passing(), False),
        (refused(hint="fundamental"), passing(graphs=0), None),
    ],
)
def test_only_what_every_release_does_is_by_design(older, newest, by_design):
    seen = {"2.5.0": older, "2.6.0": refused(hint="fundamental"), "2.9.0": newest}
    executor = FakeExecutor(lambda each: seen[each.cell.packages["torch"]], torch=releases(seen))
    assert triage(executor, "2.6.0").by_design == by_design


def test_a_librarys_line_is_named_with_its_package():
    found = triage(always(recompiling("forward: self.scaling == 2.0", IN_PEFT)), "2.6.0", failure=RECOMPILE)
    assert "peft's `LoraLayer.forward` reads a Python float, so each new value recompiles" in lines(found)[0]
    assert to_json(found)["traced_package"] == "peft"


@pytest.mark.parametrize(
    ("history", "newest"), [("2.5.0x 2.6.0+", "good"), ("2.5.0x 2.6.0x", "bad"), ("2.5.0x 2.6.0?", "other")]
)
def test_the_outcome_on_the_newest_release(history, newest):
    assert to_json(triage(history_executor(history), "2.5.0"))["newest"] == newest


def failing_later(**fields):
    later = error(**{"call": 1, "script_line": 9, "user_line": 8, "user_code": "print(y)"} | fields)
    seen = passing(ended="raised", calls=2, error=later, call_errors=[later])
    return seen.model_copy(update={"eager": Run(ended="finished", calls=2)})


@pytest.mark.parametrize(
    ("message", "fixed_in"), [("no printing here", "2.6.0"), ("cannot trace this", None)]
)
def test_a_separate_failure_does_not_hide_the_fix_but_the_same_one_does(message, fixed_in):
    seen = {"2.5.0": failing(), "2.6.0": failing_later(message=message)}
    executor = FakeExecutor(lambda each: seen[each.cell.packages["torch"]], torch=releases(seen))
    executor.plainly = lambda each: int(each.cell.packages["torch"] == "2.5.0")
    found = triage(executor, "2.5.0")
    assert (found.fixed_in, "`print(y)`" in lines(found)[3]) == (fixed_in, bool(fixed_in))


@pytest.mark.parametrize(("line", "fixed_in"), [(5, "2.6.0"), (9, None)])
def test_nor_does_an_earlier_one_that_the_script_catches_on_another_line(line, fixed_in):
    caught = error(call=0, calling_line=line, user_line=2, message="that is meant to fail")
    bug = error(call=1, calling_line=9, script_line=9)
    seen = {
        "2.5.0": failing(bug, calls=2, call_errors=[caught, bug]),
        "2.6.0": passing(calls=2, call_errors=[caught]),
    }
    eager = {"eager": Run(ended="finished", calls=2)}
    executor = FakeExecutor(
        lambda each: seen[each.cell.packages["torch"]].model_copy(update=eager), torch=releases(seen)
    )
    executor.plainly = lambda each: int(each.cell.packages["torch"] == "2.5.0")
    reported = ReportedFailure(type="Unsupported", message=bug.message)
    assert triage(executor, "2.5.0", failure=reported).fixed_in == fixed_in


def test_a_default_with_which_torch_departs_from_eager_is_expected():
    def behave(experiment):
        is_cured = "skip_nnmodule_hook_guards" in str(experiment.override)
        return passing("identical" if is_cured else "different")

    script = SCRIPT + "net.register_forward_hook(print)\n"
    found = triage(FakeExecutor(behave, torch=releases(["2.5.0", "2.6.0"])), "2.6.0", script)
    assert lines(found)[0].startswith("**Expected behaviour**: by default torch.compile misses a hook")
    assert "skip_nnmodule_hook_guards = False" in lines(found)[1]


def test_a_fault_of_the_scripts_own_backend_goes_to_nobody_on_call():
    executor = FakeExecutor(
        lambda each: passing() if each.override else failing(backends=["custom"]), torch=releases(["2.6.0"])
    )
    found = triage(executor, "2.6.0")
    assert lines(found)[0].startswith("**Fails only with the script's own backend**")
    assert labels_for(REPORT, found, PROFILES["pytorch"]) == []


def test_a_backend_that_worked_on_an_older_release_is_no_regression_of_torch():
    def behave(each):
        is_old = each.cell.packages["torch"] == "2.5.0"
        return passing() if each.override or is_old else failing(backends=["custom"])

    found = triage(FakeExecutor(behave, torch=releases(["2.5.0", "2.6.0"])), "2.6.0")
    assert lines(found)[0].startswith("**Fails only with the script's own backend**")
    assert "That backend works on 2.5.0." in lines(found)[0]
    assert labels_for(REPORT, found, PROFILES["pytorch"]) == []


def test_a_regression_that_a_default_explains_says_so():
    def behave(each):
        is_cured = "skip_nnmodule_hook_guards" in str(each.override) or each.cell.packages["torch"] == "2.5.0"
        return passing("identical" if is_cured else "different")

    script = SCRIPT + "net.register_forward_hook(print)\n"
    found = triage(FakeExecutor(behave, torch=releases(["2.5.0", "2.6.0"])), "2.6.0", script)
    assert lines(found)[0].startswith("**Changed in torch 2.6.0, perhaps on purpose**: by default")
    assert lines(bare_findings(found))[0].startswith("**Changed in torch 2.6.0, perhaps on purpose**: torch")
    assert (found.first_bad, found.by_design) == ("2.6.0", None)
    assert labels_for(REPORT, found, PROFILES["pytorch"]) == ["has workaround"]


@pytest.mark.parametrize(
    ("non_strict_since", "opening"), [("2.6.0", "**Changed in"), ("2.5.0", "**Regression in")]
)
def test_a_failure_that_came_with_exports_new_default_is_no_regression(non_strict_since, opening):
    def behave(each):
        version = each.cell.packages["torch"]
        is_strict = each.override.arguments.get("strict") if each.override else version < non_strict_since
        has_bug = version == "2.6.0" or non_strict_since == "2.6.0"
        return (failing if has_bug and not is_strict else passing)(backends=["export"])

    script = "import torch\ntorch.export.export(torch.nn.ReLU(), (torch.ones(1),))\n"
    found = triage(FakeExecutor(behave, torch=releases(["2.5.0", "2.6.0"])), "2.6.0", script)
    assert lines(found)[0].startswith(opening)


@pytest.mark.parametrize(("newest", "has_caveat"), [("different", True), ("identical", False)])
def test_a_difference_on_every_release_is_not_said_to_be_a_bug(newest, has_caveat):
    def behave(each):
        return passing(newest if each.cell.packages["torch"] == "2.6.0" else "different")

    found = triage(FakeExecutor(behave, torch=releases(["2.5.0", "2.6.0"])), "2.5.0")
    assert ("whether this is intended" in lines(found)[0]) is has_caveat


@pytest.mark.parametrize(
    ("raised", "has_caveat"),
    [({"stage": "script", "call": None}, True), ({"stage": "runtime", "call": None}, True), ({}, False)],
)
def test_nor_is_an_error_of_the_script_that_follows_from_one(raised, has_caveat):
    stops = error(chain=["IndexError"], **raised)
    seen = failing(stops, call_errors=[stops] if stops.call is not None else [])
    assert ("whether this is intended" in lines(triage(always(seen), "2.6.0"))[0]) is has_caveat


def test_an_error_that_names_the_setting_which_cures_it_may_be_intended():
    setting = "torch._functorch.config.donated_buffer"
    named = error(
        stage="runtime",
        chain=["RuntimeError"],
        message=f"Buffers are donated. Set {setting}=False",
        advice={"settings": {setting: False}},
    )

    def behave(each):
        return (
            passing()
            if setting in str(each.override) or each.cell.packages["torch"] == "2.5.0"
            else failing(named)
        )

    found = triage(FakeExecutor(behave, torch=releases(["2.5.0", "2.6.0"])), "2.6.0")
    assert lines(found)[0].startswith(
        f"**Changed in torch 2.6.0, perhaps on purpose**: torch says: `Set {setting}"
    )


WARNS = "/env/torch/_dynamo/functions.py:9: UserWarning: The cache is ignored, so results may be incorrect."
WARNED = passing("different", output=WARNS)
RAISED_WARNING = failing(error(chain=["InternalTorchDynamoError", "UserWarning"]))
LIMITED = failing(
    error(chain=["RuntimeError"], message="Skipped:\n  modes are not supported in torch.compile")
)


@pytest.mark.parametrize(
    ("history", "opening", "by_design"),
    [
        ([WARNED] * 3, "**Differs from eager, perhaps on purpose**: torch warns: `The cache is", None),
        ([WARNED, WARNED, passing()], "**Reproduced on torch 2.6.0**, fixed in 2.7.0", False),
        ([passing(), LIMITED, LIMITED], "**Changed in torch 2.6.0, perhaps on purpose**: torch says", None),
        ([passing(), RAISED_WARNING, RAISED_WARNING], "**Changed in torch 2.6.0, perhaps on purpose**", None),
        ([LIMITED] * 3, "**Expected behaviour**: this is a stated limit", True),
    ],
)
def test_what_torch_warns_of_is_a_bug_only_once_a_release_fixes_it(history, opening, by_design):
    seen = dict(zip(["2.5.0", "2.6.0", "2.7.0"], history, strict=True))
    found = triage(
        FakeExecutor(lambda each: seen[each.cell.packages["torch"]], torch=releases(seen)), "2.6.0"
    )
    assert lines(found)[0].startswith(opening)
    assert found.by_design is by_design


@pytest.mark.parametrize(
    ("backend", "eager_error", "status"),
    [("eager", 0.1, "inconclusive"), ("inductor", 0.1, "not-reproduced"), ("inductor", 0, "inconclusive")],
)
def test_only_other_kernels_on_inexact_values_may_be_less_exact_by_rounding(backend, eager_error, status):
    close = Comparison(result="rounding", aspect="value", eager_error=eager_error, compiled_error=3)
    seen = passing(backends=[backend]).model_copy(update={"comparison": close, "prints_show_rounding": True})
    assert triage(always(seen), "2.6.0", failure=ReportedFailure(kind="wrong-result")).status == status


def test_earlier_releases_that_give_no_answer_are_not_said_to_fail():
    found = triage(history_executor("2.4.0? 2.5.0x"), "2.5.0")
    assert "Earlier releases give no answer." in lines(found)[0]


@pytest.mark.parametrize(("quoted", "status"), [("ValueError", "reproduced"), ("KeyError", "inconclusive")])
def test_an_issue_may_quote_the_error_that_compiling_loses(quoted, status):
    raised = error(stage="script", chain=["ValueError"], message="max() arg is an empty sequence", call=0)
    lost = Comparison(result="different", aspect="exception", call=0, script_line=3)
    eager = Run(ended="raised", calls=1, error=raised, call_errors=[raised])
    seen = passing().model_copy(update={"comparison": lost, "eager": eager})
    reported = ReportedFailure(type=quoted, message="max() arg is empty")
    assert triage(always(seen), "2.6.0", failure=reported).status == status


def test_a_fall_back_to_eager_ends_a_crash_but_counts_as_giving_up():
    falls_back = passing(graphs=0, graph_breaks=["unsupported"])

    def behave(experiment):
        return (
            falls_back if experiment.override or experiment.cell.packages["torch"] == "2.6.0" else failing()
        )

    found = triage(FakeExecutor(behave, torch=releases(["2.5.0", "2.6.0"])), "2.5.0")
    assert found.fixed_in == "2.6.0"
    assert [each.disables_compile for each in found.workarounds] == [False, True]
    assert "- 2.6.0: passes, though Dynamo leaves the call uncompiled at a graph break" in lines(found)
    assert triage(always(falls_back), "2.6.0").status == "inconclusive"


def test_a_workaround_that_keeps_compiling_is_preferred_to_an_earlier_one_that_falls_back():
    def behave(experiment):
        if experiment.override and experiment.override.edit:
            return passing(graph_breaks=["disabled"])
        if experiment.override and experiment.override.arguments.get("dynamic"):
            return passing(graphs=0, graph_breaks=["unsupported"])
        return failing(error(place=OWN_LINE))

    found = triage(FakeExecutor(behave, torch=releases(["2.6.0"])), "2.6.0")
    assert [(each.remedy.name, each.disables_compile) for each in found.workarounds] == [
        ("line-in-eager", False)
    ]


def test_a_setting_that_only_the_newest_release_names_is_tried_on_the_reporters():
    setting = {"torch._dynamo.config.allow_it": True}

    def behave(experiment):
        if experiment.override and experiment.override.settings == setting:
            return passing()
        return refused(settings=setting) if experiment.cell.packages["torch"] == "2.9.0" else refused()

    found = triage(FakeExecutor(behave, torch=releases(["2.6.0", "2.9.0"])), "2.6.0")
    assert [(each.override.settings, each.verified_on) for each in found.workarounds] == [(setting, "2.6.0")]
    assert found.by_design


STEPS = """\
import torch

def unused(x):
    return x.cos()

@torch.compile
def f(x, größe):
    "A docstring."
    y = x
    for a, b in zip(größe, größe[1:]):
        y += a * b
    if (n := len(größe)) > 1:
        yield n
    return y.sum(), (
        x
    )
"""


def test_each_line_that_does_work_is_tried_in_eager_and_the_failing_one_first():
    edits = list(remedies.lines_in_eager(STEPS, 11, [6]))
    assert [edit.title.split(" outside")[0] for edit in edits] == [
        "run the failing line",
        "run line 10",
        "run line 14",
    ]
    assert "y += torch._dynamo.disable(lambda: a * b)()\n" in edits[0].script
    assert "in torch._dynamo.disable(lambda: zip(größe, größe[1:]))():\n" in edits[1].script
    assert edits[2].script.endswith("disable(lambda: (y.sum(), (\n        x\n    )))()\n")


@pytest.mark.parametrize(("graph_breaks", "is_tried"), [([], False), (["Tensor.item"], True)])
def test_scalars_are_captured_only_where_dynamo_stopped_at_one(graph_breaks, is_tried):
    script = SCRIPT + "print(torch.ones(1).item())\n"
    found = triage(always(failing(graph_breaks=graph_breaks)), "2.6.0", script)
    assert any("capture_scalar" in str(trial.override) for trial in found.trials) == is_tried


def test_a_function_that_is_traced_to_its_end_with_nothing_to_compile_passes():
    assert triage(always(passing(graphs=0, traced_whole=True)), "2.6.0").status == "not-reproduced"


def test_a_report_on_the_newest_release_does_not_call_an_earlier_one_the_newest():
    found = triage(history_executor("2.6.0+ 2.7.0x 2.8.0x"), "2.8.0")
    assert lines(found)[0].startswith("**Regression in torch 2.7.0**, still failing in 2.8.0")


def test_releases_that_the_matrix_leaves_out_are_named_at_the_boundary():
    executor = history_executor("2.1.0+ 2.2.0+ 2.3.0x 2.4.0x 2.5.0+ 2.6.0+ 2.7.0+")
    first = lines(triage(executor, "2.3.0", versions={"torch": ["2.1.0", "2.3.0", "2.7.0"]}))[0]
    assert "fixed in 2.7.0 or before (2.4.0 to 2.6.0 not tried)" in first
    assert "Not tried between them: 2.2.0." in first


def test_a_setting_that_torch_names_is_tried_first_and_is_told_from_a_downgrade():
    def behave(experiment):
        is_cured = experiment.override and "torch._dynamo.config.allow_it" in experiment.override.settings
        is_old = experiment.cell.packages["torch"] == "2.5.0"
        return passing() if is_cured or is_old else refused(settings={"torch._dynamo.config.allow_it": True})

    found = triage(FakeExecutor(behave, torch=releases(["2.5.0", "2.6.0"])), "2.6.0")
    assert lines(found)[1] == (
        "**Workaround** (verified): downgrade to torch 2.5.0, "
        "or stay on 2.6.0 and set `torch._dynamo.config.allow_it = True`."
    )


@pytest.mark.parametrize(("cure", "by_design"), [("allow_it", True), ("fullgraph", None)])
def test_a_refusal_that_names_a_setting_is_expected_only_if_one_graph_can_be_had(cure, by_design):
    refusal = refused(settings={"torch._dynamo.config.allow_it": True})
    refusal = refusal.model_copy(update={"compiled": refusal.compiled.model_copy(update={"fullgraph": True})})
    executor = FakeExecutor(
        lambda each: passing() if cure in str(each.override) else refusal, torch=releases(["2.6.0"])
    )
    found = triage(executor, "2.6.0", SCRIPT.replace("(f)", "(f, fullgraph=True)"))
    assert (found.by_design, [each.verified for each in found.workarounds]) == (by_design, [True])


def test_a_change_that_cannot_matter_is_not_tried():
    script = "class Net:\n    def __init__(self):\n        super().__init__()\n" + SCRIPT + "Net()\n"
    tried = {str(trial.override) for trial in triage(always(failing()), "2.6.0", script).trials}
    assert not [
        each for each in tried if "__init__" in each or "capture_scalar" in each or "dynamic=False" in each
    ]


@pytest.mark.parametrize(
    ("chain", "message", "says"),
    [
        (
            ["FileNotFoundError"],
            "[Errno 2] No such file or directory: 'best.pt'",
            "reads `best.pt`, which the bot's",
        ),
        (["URLError"], "name resolution failed", "has no network"),
    ],
)
def test_what_the_sandbox_lacks_is_named(chain, message, says):
    stops = Run(ended="raised", error=error(stage="script", chain=chain, message=message, call=None))
    assert says in lines(triage(always(Observation(eager=stops, plain=stops, compiled=stops)), "2.6.0"))[0]


def test_torchs_advice_to_hide_the_error_is_not_passed_on():
    advice = (
        "You can suppress this exception and fall back to eager by setting:\n"
        "    import torch._dynamo\n    torch._dynamo.config.suppress_errors = True"
    )
    comment = "\n".join(lines(triage(always(failing(error(traceback=f"It broke.\n\n{advice}"))), "2.6.0")))
    assert ("It broke." in comment, "suppress_errors" in comment) == (True, False)


def test_a_terminal_gets_one_line_for_all_the_seeds():
    shown, trials = TrialLines(), triage(history_executor("2.5.0x"), "2.5.0").trials
    printed = [
        str(line) for line in [*(line for trial in trials for line in shown.add(trial)), *shown.flush()]
    ]
    assert "bad   torch 2.5.0  (8 runs; error)" in printed
    assert len(printed) == len(set(printed)) < len(trials)


@pytest.mark.parametrize(
    ("script", "guard", "edited"),
    [
        ("opt = Adam(weights, lr=1e-2)", "step: self.param_groups[0]['lr'] == 0.01", "lr=torch.tensor(1e-2)"),
        (
            "def f(x, rate): ...\ng = torch.compile(f)\ng(x, 0.9**n)",
            "f: rate == 0.9",
            "g(x, torch.tensor(0.9**n))",
        ),
        ("net.scale = 1 / step", "forward: self.scale == 0.5", "net.scale = torch.tensor(1 / step)"),
    ],
)
def test_a_guarded_float_becomes_a_tensor(script, guard, edited):
    assert edited in next(remedies.for_a_guarded_float(script, guard)).script


def test_each_mark_is_softened_by_itself_and_then_all():
    script = "torch._dynamo.mark_dynamic(x, 0)\ntorch._dynamo.mark_dynamic(x, 1, min=2)\n"
    edits = [edit.script.replace("torch._dynamo.", "") for edit in remedies.for_marked_dimensions(script)]
    assert edits == [
        "mark_dynamic(x, 0)\nmaybe_mark_dynamic(x, 1)\n",
        "maybe_mark_dynamic(x, 0)\nmark_dynamic(x, 1, min=2)\n",
        "maybe_mark_dynamic(x, 0)\nmaybe_mark_dynamic(x, 1)\n",
    ]
