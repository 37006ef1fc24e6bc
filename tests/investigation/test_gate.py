"""No claim without a witness."""

import random
from collections import Counter

import pytest

from bot.reading.reader import read_issue
from bot.reading.report import Issue, Report
from bot.writing.comment import write_comment
from bot.writing.history import outcome_on_the_newest, trials_in
from testkit.fake_executor import SCRIPT, FakeExecutor, error, failing, job, passing, releases
from workers.schema.observation import BrokenContract, Comparison, CompileEvent, Observation, Run
from workers.schema.reasons import Reason
from workers.schema.triage import ReportedFailure, form_of_reproducer
from workers.search.investigate import investigate
from workers.verdict.failure import Failure
from workers.verdict.judge import Judge
from workers.verdict.tie import is_the_reported_error

VERSIONS = ["2.4.0", "2.5.0", "2.6.0"]
REPORTED = ReportedFailure(type="Unsupported", message="cannot trace this")
WRONG = ReportedFailure(kind="wrong-result")
ON_A_GPU = SCRIPT.replace("(1)", '(1, device="cuda")')
SLIP = error(stage="script", chain=["ValueError"], message="the shapes do not fit")
SLIPS = Run(ended="raised", calls=1, error=SLIP, call_errors=[SLIP])
IN_EAGER_TOO = Observation(eager=SLIPS, plain=SLIPS, compiled=SLIPS)
SLIP_REPORTED = ReportedFailure(type="ValueError", message=SLIP.message)


def differing(printed="", **run):
    return passing(output=printed, **run).model_copy(update={"comparison": Comparison(result="different")})


def answer(behave, torch="2.5.0", script=SCRIPT, failure=REPORTED, environment=(), **fields):
    asked = job(torch, script, failure)
    fields["environment"] = asked.environment.model_copy(update=dict(environment))
    executor = FakeExecutor(behave, torch=releases(VERSIONS), diffusers=releases(["0.31.0"]))
    executor.offered["accelerate"] = releases(["1.0.0"])
    executor.find_wheel = lambda name, *_: f"{name}==1.0"
    return investigate(asked.model_copy(update=fields), executor, lambda progress: None)


def verdict(found):
    return found.why.code if found.why else found.status


def on(version, seen):
    return lambda each: seen if each.cell.packages["torch"] == version else passing()


def test_a_failure_that_only_the_harness_sees_is_no_verdict():
    assert verdict(answer(lambda each: passing() if each.is_reproducer else failing())) == "not-in-plain-run"


def test_nor_is_one_that_came_once():
    assert verdict(answer(lambda each: failing() if each.seed == 0 else passing())) == "seen-once"


def test_a_pass_that_only_the_harness_sees_clears_nothing():
    assert (
        verdict(answer(lambda each: failing() if each.is_reproducer else passing())) == "differs-in-plain-run"
    )


def test_a_release_on_which_the_reproducer_fails_is_not_named_as_good():
    found = answer(lambda each: failing() if each.is_reproducer else on("2.5.0", failing())(each))
    assert (found.status, found.last_good, found.fixed_in, found.workarounds) == (
        "reproduced",
        None,
        None,
        [],
    )


def test_an_error_that_a_fork_changes_is_looked_for_in_new_processes():
    forked = failing(error(chain=["RuntimeError"], message="cannot start twice in a fork"))
    found = answer(lambda each: forked if each.shares_imports and not each.is_reproducer else failing())
    assert (found.status, found.form) == ("reproduced", "in new processes")


@pytest.mark.parametrize(
    ("seen", "script", "version", "fields", "tie"),
    [
        (differing(), SCRIPT, "2.5.0", {}, "their release"),
        (differing(), SCRIPT, "2.6.0", {}, None),
        (differing(), ON_A_GPU, "2.5.0", {}, None),
        (
            differing("tensor([0., 7.])"),
            ON_A_GPU,
            "2.5.0",
            {"output": ["tensor([0., 7.], device='cuda:0')"]},
            "quoted output",
        ),
        (differing("tensor([0., 7.])"), ON_A_GPU, "2.5.0", {"output": ["tensor([0., 8.])"]}, None),
        (differing("False"), ON_A_GPU, "2.5.0", {"output": ["is_available: False"]}, None),
        (differing("torch.half torch.int8"), ON_A_GPU, "2.5.0", {"output": ["half, int8"]}, "quoted output"),
        (differing("False"), SCRIPT, "2.6.0", {"output": ["False"]}, None),
        (
            differing(ended="raised", error=error(stage="script", chain=["AssertionError"], call=None)),
            ON_A_GPU,
            "2.5.0",
            {},
            "own check",
        ),
    ],
)
def test_a_wrong_result_needs_a_tie(seen, script, version, fields, tie):
    found = answer(on(version, seen), script=script, failure=WRONG, **fields)
    assert (found.status == "reproduced", found.tie) == (tie is not None, tie)


@pytest.mark.parametrize(
    ("title", "status"),
    [
        ("No set.union in Dynamo", "reproduced"),
        ("`merge_keys` breaks", "reproduced"),
        ("OmegaConf can't be traced", "reproduced"),
        ("It fails", "inconclusive"),
    ],
)
def test_with_no_version_and_no_date_the_title_must_name_what_fails(title, status):
    refused = failing(
        error(
            message="call_method SetVariable union",
            user_code="return a.union(b)",
            library_function="merge_keys",
            traced_packages=["omegaconf"],
        )
    )
    assert answer(on("2.4.0", refused), torch=None, failure=None, title=title).status == status


@pytest.mark.parametrize(
    ("quoted", "tie"),
    [
        ("V0101 guards.py:1] [__recompiles]  - 6/0: L['rate'] == 1.5", "quoted output"),
        ("- 0/1: rate == 1.5  # f.py:3", "quoted output"),
        ("- 0/1: L['drop_rate'] == 1.5", None),
        ("- 0/1: L['rate'] == 1.55", None),
    ],
)
def test_a_recompile_is_tied_by_its_guard(quoted, tie):
    event = CompileEvent(kind="recompile", reason="f: 0/0: rate == 1.5  # repro.py:4")
    seen, reported = passing(calls=4, recompiles=3, events=[event]), ReportedFailure(kind="recompile")
    assert answer(lambda each: seen, script=ON_A_GPU, failure=reported, output=[quoted]).tie == tie


def test_where_the_issue_says_that_a_cpu_is_right_a_cpu_proves_nothing():
    for behave in (lambda each: failing(), lambda each: passing()):
        found = answer(behave, environment={"only_on": "rocm"})
        assert (found.status, found.trials) == ("needs-gpu", [])


@pytest.mark.parametrize(
    ("theirs", "ours", "same"),
    [
        ({"type": "AttributeError", "message": "'int' object has no attribute 'shape'"}, {}, True),
        ({"type": "AttributeError", "message": "'int' object has no attribute 'dtype'"}, {}, False),
        ({"type": "RuntimeError", "message": "'int' object has no attribute 'shape'"}, {}, False),
        ({"type": "KeyError"}, {"causes": ["KeyError"]}, True),
        (
            {"message": "'BigModel' object has no attribute 'shape'"},
            {"message": "'f' object has no attribute 'shape'"},
            True,
        ),
        (
            {"type": "AttributeError", "traced_packages": ["diffusers", "accelerate"]},
            {"traced_packages": ["diffusers"] * 2},
            False,
        ),
        ({"type": "AttributeError", "line": "return x + 1"}, {"script_lines": [6, 4]}, True),
        ({"type": "AttributeError", "line": "return x + 1"}, {"script_lines": [6]}, False),
    ],
)
def test_a_quoted_error_is_its_class_its_names_and_its_place(theirs, ours, same):
    seen = error(**{"chain": ["AttributeError"], "message": "'int' object has no attribute 'shape'"} | ours)
    assert is_the_reported_error(seen, ReportedFailure(**theirs), SCRIPT) == same


@pytest.mark.parametrize(
    ("behave", "fields", "status"),
    [
        (lambda each: IN_EAGER_TOO, {}, "not-a-compile-bug"),
        (lambda each: IN_EAGER_TOO if each.seed == 0 else passing(), {}, "inconclusive"),
        (lambda each: IN_EAGER_TOO, {"repaired": True}, "inconclusive"),
        (on("2.6.0", IN_EAGER_TOO), {}, "inconclusive"),
        (lambda each: passing(), {"failure": None}, "not-reproduced"),
        (lambda each: passing(), {"failure": None, "repaired": True}, "inconclusive"),
    ],
)
def test_to_blame_or_clear_takes_the_script_as_posted_on_their_release(behave, fields, status):
    assert answer(behave, **{"failure": SLIP_REPORTED} | fields).status == status


@pytest.mark.parametrize(
    ("failure", "shown"),
    [
        (REPORTED, "Unsupported: cannot trace this"),
        (ReportedFailure(kind="wrong-result", type="AssertionError"), "AssertionError"),
        (ReportedFailure(kind="crash"), "crash"),
    ],
)
def test_a_pass_does_not_clear_a_report_that_shows_an_error(failure, shown):
    found = answer(lambda each: passing(), failure=failure)
    assert (found.status, found.why, found.passes_as_written) == (
        "inconclusive",
        Reason("not-as-shown", shown),
        True,
    )


@pytest.mark.parametrize(
    ("printed", "shown", "is_cleared"),
    [
        ("tensor([9., 9.])", "tensor([3., 3.], device='cuda:0')", False),
        ("tensor([9., 9.])\ntensor([3., 3.])", "tensor([3., 3.])", True),
        ("tensor([2, 1, 1])", "tensor([1, 1, 1, 1])", False),
        ("same: True", "same: False", False),
        ("loss 0.5", "loss nan", False),
        ("error 2e-07", "error 4.8e-07", True),
        ("draw {seed}", "draw 77", True),
        ("draw {seed}, gap 0.0", "draw 77, gap 1.5", False),
        ("tensor([9., 9.])", "trained for 3 days", True),
    ],
)
def test_nor_one_that_shows_output_which_the_script_never_prints(printed, shown, is_cleared):
    found = answer(lambda each: passing(output=printed.format(seed=each.seed)), failure=WRONG, output=[shown])
    assert verdict(found) == ("not-reproduced" if is_cleared else "not-as-shown")


@pytest.mark.parametrize(
    ("shown", "expected"), [("gap 0.06", "not-reproduced"), ("gap 40.0", "not-as-shown")]
)
def test_rounding_explains_only_a_difference_of_about_its_size(shown, expected):
    seen = passing("rounding", output="gap 0.02").model_copy(update={"prints_show_rounding": True})
    assert verdict(answer(lambda each: seen, failure=WRONG, output=[shown])) == expected


@pytest.mark.parametrize(
    ("fails_without_it", "is_fixed", "expected"),
    [(False, False, "own-path"), (True, False, "reproduced"), (False, True, "reproduced")],
)
def test_code_that_only_the_compiler_runs_must_be_shown_innocent(fails_without_it, is_fixed, expected):
    def behave(each):
        if each.compares_paths:
            return Observation(line_apart=None if each.override else 4)
        is_right = (each.override and not fails_without_it) or (
            is_fixed and each.cell.packages["torch"] == "2.6.0"
        )
        return passing() if is_right else differing()

    found = answer(behave, failure=WRONG)
    assert verdict(found) == expected
    assert not found.why or found.why.subject == "return x + 1"


@pytest.mark.parametrize(
    ("still_wrong", "outcome"), [(["result[1]"], "other"), (["result[0]", "result[1]"], "bad")]
)
def test_a_release_that_cures_some_of_the_wrong_values_gives_no_answer(still_wrong, outcome):
    def behave(each):
        wrong = still_wrong if each.cell.packages["torch"] == "2.6.0" else ["result[0]", "result[1]"]
        return passing().model_copy(update={"comparison": Comparison(result="different", wrong_values=wrong)})

    assert outcome_on_the_newest(answer(behave, failure=WRONG)) == outcome


def test_a_later_typo_that_shares_a_word_with_the_compilers_error_blames_nobody():
    typo = error(stage="script", chain=["KeyError"], message="'trace'", script_line=9, call=None)
    stops = Run(ended="raised", calls=1, error=typo)
    assert (
        answer(lambda each: failing().model_copy(update={"eager": stops, "plain": stops})).status
        == "reproduced"
    )


@pytest.mark.parametrize(
    ("stage", "graphs", "fixed_in"), [("dynamo", 1, "2.6.0"), ("runtime", 2, "2.6.0"), ("runtime", 1, None)]
)
def test_a_release_is_judged_at_the_reported_call_and_by_its_graph(stage, graphs, fixed_in):
    later = error(stage=stage, chain=["RuntimeError"], message="sizes differ", call=1, script_line=7)
    eager = {"eager": Run(ended="finished", calls=2)}
    fails_later = failing(later, calls=2, graphs=graphs).model_copy(
        update=eager | {"comparison": Comparison(result="identical")}
    )

    def behave(each):
        if each.cell.packages["torch"] != "2.6.0":
            return failing().model_copy(update=eager)
        return passing() if each.is_reproducer else fails_later

    assert answer(behave).fixed_in == fixed_in


@pytest.mark.parametrize(
    ("gate", "fixed_in"),
    [("dynamic = torch.__version__ < '2.6'", None), ("print(torch.__version__)", "2.6.0")],
)
def test_a_release_is_not_good_because_the_script_avoids_the_bug_there(gate, fixed_in):
    def behave(each):
        is_old = each.cell.packages["torch"] < "2.6" or "type(torch.__version__)('2.5.0')" in each.script
        return failing() if is_old else passing()

    found = answer(behave, script=f"{SCRIPT}{gate}\n")
    headline = write_comment(Report(is_compile=True), found, "issue.md").partition("\n")[0]
    assert found.fixed_in == fixed_in
    assert ("2.6.0 passes, but a check didn't confirm" in headline) is (fixed_in is None)


@pytest.mark.parametrize(
    ("message", "outcome"), [("On fake tensors: the shapes do not fit", "good"), ("no kernel", "other")]
)
def test_a_lost_exception_is_back_once_tracing_raises_it(message, outcome):
    in_eager = error(stage="script", chain=["RuntimeError"], message=SLIP.message)
    traced = failing(error(chain=["TorchRuntimeError"], message=message))
    seen = traced.model_copy(
        update={"eager": Run(ended="raised", calls=1, error=in_eager, call_errors=[in_eager])}
    )
    assert Judge.of(Failure("wrong-result", "", aspect="exception")).outcome(seen)[0] == outcome


@pytest.mark.parametrize(
    ("line", "is_needed", "expected"),
    [
        ("torch.empty = torch.zeros", True, "own-patch"),
        ("sys.setrecursionlimit(\n90)", True, "own-patch"),
        ("torch.empty = torch.zeros", False, "reproduced"),
        ("torch._dynamo.config.specialize_int = True", True, "reproduced"),
    ],
)
def test_a_failure_that_needs_the_scripts_patch_to_torch_is_no_verdict(line, is_needed, expected):
    found = answer(
        lambda each: failing() if line in each.script or not is_needed else passing(),
        script=f"{SCRIPT}{line}\n",
    )
    assert verdict(found) == expected


def test_dynamos_own_error_in_place_of_eagers_blames_nobody_and_is_described():
    internal = failing(error(chain=["AssertionError"], message="unsafe constant"))
    seen = internal.model_copy(update={"eager": SLIPS, "plain": SLIPS})
    found = answer(
        lambda each: seen, failure=ReportedFailure(type="AssertionError", message="unsafe constant")
    )
    assert (found.status, found.why) == ("inconclusive", Reason("fails-otherwise-in-eager", "ValueError"))


def needing(module, seen):
    lacking = error(
        stage="script", chain=["ModuleNotFoundError"], message=f"No module named '{module}'", call=None
    )
    stops = Run(ended="raised", error=lacking)
    return lambda each: seen if each.cell.companions else Observation(eager=stops, compiled=stops)


@pytest.mark.parametrize(
    ("module", "installed", "added"),
    [
        ("helpers", [], []),
        ("helpers", ["helpers"], ["helpers==1.0"]),
        ("tensordict", [], ["tensordict==1.0"]),
    ],
)
def test_only_what_is_known_to_be_a_package_is_installed(module, installed, added):
    found = answer(
        needing(module, failing()), script=f"import {module}\n{module}.go()\n{SCRIPT}", installed=installed
    )
    assert (found.added, found.status == "reproduced") == (added, bool(added))


def test_a_faulty_op_beside_a_wheel_that_we_chose_blames_nobody():
    faulty = differing().model_copy(update={"broken_contract": BrokenContract(operator="a::b", detail="")})
    found = answer(
        needing("tensordict", faulty), script=f"import tensordict\ntensordict.go()\n{SCRIPT}", failure=WRONG
    )
    assert found.status == "inconclusive"


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({}, "inconclusive"),
        ({"named_packages": ["accelerate"]}, "reproduced"),
        ({"installed": ["accelerate"]}, "reproduced"),
    ],
)
def test_a_library_that_the_issue_names_is_installed(fields, status):
    def behave(experiment):
        return failing() if "accelerate" in experiment.cell.packages else passing()

    assert answer(behave, script=f"import diffusers\n{SCRIPT}", **fields).status == status


def test_a_script_that_a_reply_replaced_is_tried_if_the_reply_passes():
    found = answer(
        lambda each: failing() if "# first" in each.script else passing(),
        earlier_snippets=[f"{SCRIPT}# first\n"],
    )
    assert (found.status, found.script) == ("reproduced", f"{SCRIPT}# first\n")


OBSERVATIONS = [
    passing(),
    failing(),
    failing(error(user_line=3)),
    differing(),
    IN_EAGER_TOO,
    passing(graphs=0),
]


def generated(number):
    """Each cell and override has a usual observation, from which single runs and plain runs may stray."""
    dice = random.Random(number)
    strays, weights = dice.choice([0, 0, 0.05, 0.3]), [4, dice.choice([1, 6]), 1, 1, dice.choice([0, 4]), 1]

    def behave(experiment):
        experiment_name = f"{number} {experiment.cell} {experiment.override}"
        own = random.Random(f"{experiment_name} {experiment.seed} {experiment.is_reproducer}")
        chooser = (
            own if own.random() < strays + 0.2 * experiment.is_reproducer else random.Random(experiment_name)
        )
        return chooser.choices(OBSERVATIONS, weights)[0]

    script = dice.choice([SCRIPT, SCRIPT, ON_A_GPU])
    failure = dice.choice([REPORTED, REPORTED, WRONG, SLIP_REPORTED, None])
    torch, repaired = dice.choice(["2.5.0", "2.5.0", "2.6.0.dev20241101", None]), dice.random() < 0.2
    return answer(behave, torch, script, failure, repaired=repaired), torch, failure, repaired


def test_every_claim_has_its_witness():
    claims = Counter()
    for number in range(250):
        found, torch, failure, repaired = generated(number)
        claims[found.status] += 1
        outcomes = [trial.outcome for trial in trials_in(found.baseline, found)] if found.baseline else []
        form = form_of_reproducer(found.reproducer or "")
        plainly = {trial.packages["torch"]: trial.outcome for trial in found.trials if trial.form == form}
        if found.status == "reproduced":
            assert outcomes.count("bad") >= 2 and plainly[found.baseline.packages["torch"]] == "bad", number
            is_quoted = failure is not None and failure.message is not None
            assert is_quoted or not found.moved_to_cpu, number
            assert is_quoted or torch != "2.5.0" or found.baseline.packages["torch"] == torch, number
        else:
            assert not (found.good_releases or found.workarounds or found.reproducer), number
        if found.status in ("not-reproduced", "not-a-compile-bug"):
            assert len(outcomes) >= 2 and "bad" not in outcomes and not (repaired or found.changes), number
        if found.status == "not-reproduced":
            assert found.baseline.packages["torch"] == torch and not (failure and failure.type), number
        for version in found.good_releases:
            claims["boundary"] += 1
            seen = [
                trial.outcome for trial in trials_in(found.baseline.with_release("torch", version), found)
            ]
            assert plainly[version] == "good" and seen.count("good") >= 2 and "bad" not in seen, number
        for workaround in found.workarounds:
            if workaround.override:
                claims["workaround"] += 1
                seen = [trial.outcome for trial in found.trials if trial.override == workaround.override]
                assert seen.count("good") >= 2 and "bad" not in seen, number
        if found.status == "reproduced" and found.layer:
            claims["layer"] += 1
            eager = [trial.outcome for trial in found.trials if str(trial.override) == 'backend="eager"']
            assert ("bad" in eager) == (found.layer == "dynamo"), number
    made = ("reproduced", "not-reproduced", "not-a-compile-bug", "boundary", "workaround", "layer")
    assert all(claims[claim] for claim in made), claims


def test_a_report_is_not_cleared_while_another_release_that_it_names_fails():
    report = read_issue(
        Issue(
            title="Wrong result with torch.compile",
            body=f"Our servers are on 2.4.0.\n```python\n{SCRIPT}\n```\nPyTorch version: 2.6.0",
        )
    )
    assert (report.environment.torch, report.environment.also_named) == ("2.6.0", ["2.4.0"])
    behave = on("2.4.0", differing())
    assert answer(behave, "2.6.0", failure=WRONG).status == "not-reproduced"
    named = answer(behave, "2.6.0", failure=WRONG, environment={"also_named": ["2.4.0"]})
    assert named.status == "inconclusive"


@pytest.mark.parametrize(
    ("words", "is_in_doubt"),
    [("Put SLOW=1 in your shell.", True), ("With `DEPTH` above one.", True), ("It is slow.", False)],
)
def test_nor_if_its_words_name_a_switch_of_the_script(words, is_in_doubt):
    body = f"{words}\n```python\nimport os\nmode = os.getenv('SLOW')\nDEPTH = 1\nprint(DEPTH)\n{SCRIPT}\n```"
    assert read_issue(Issue(title="torch.compile fails", body=body)).other_code is is_in_doubt


@pytest.mark.parametrize(("traced", "is_tied"), [("names.add(tag)", True), ("names.pop()", False)])
def test_the_quoted_line_may_be_in_a_file_that_the_script_writes(traced, is_tied):
    script = "write('lib.py', '''\nnames.add(tag)\n''')\nimport lib\ncompiled(lib.note)()"
    seen = error(chain=["KeyError"], message="", script_lines=[5], library_code=traced)
    assert (
        is_the_reported_error(seen, ReportedFailure(type="KeyError", line="names.add(tag)"), script)
        is is_tied
    )


def test_their_output_is_tied_on_another_release_that_they_name():
    found = answer(
        on("2.4.0", differing("tensor([0., 7.])")),
        failure=WRONG,
        environment={"also_named": ["2.4.0"]},
        output=["tensor([0., 7.])"],
    )
    assert (found.tie, found.fixed_in) == ("quoted output", "2.5.0")


def test_a_backends_error_is_in_the_place_that_its_message_quotes():
    theirs = ReportedFailure(type="RuntimeError", message="a view is modified", line="return x + 1")
    message = "a view is modified\nOriginal traceback:\n    return x + 1"
    ours = error(stage="backend", chain=["RuntimeError"], message=message, script_lines=[6])
    assert is_the_reported_error(ours, theirs, SCRIPT)
    assert not is_the_reported_error(ours.model_copy(update={"message": theirs.message}), theirs, SCRIPT)


def test_a_plain_run_that_hangs_once_is_cut_short_and_run_again():
    executor = FakeExecutor(on("2.5.0", failing()), torch=releases(VERSIONS))
    plainly = executor.plainly
    executor.plainly = lambda experiment: None if experiment.seconds else plainly(experiment)
    found = investigate(job("2.5.0", failure=REPORTED), executor, lambda progress: None)
    assert (found.last_good, found.first_bad, found.fixed_in) == ("2.4.0", "2.5.0", "2.6.0")
    limits = [
        each.seconds
        for each in executor.experiments
        if each.is_reproducer and each.cell.packages["torch"] == "2.5.0"
    ]
    assert limits == [17, None]
