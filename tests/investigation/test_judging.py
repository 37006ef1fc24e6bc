import pytest

from testkit.fake_executor import EAGER, error, failing, passing
from workers.schema.observation import Comparison, Observation, Run
from workers.schema.triage import ReportedFailure
from workers.verdict.failure import Failure, failures_in
from workers.verdict.judge import Judge
from workers.verdict.reporter import own_mistake
from workers.verdict.same_failure import same_bug
from workers.verdict.tie import is_the_reported, is_the_reported_error

HELPER = {
    "library_function": "has_to",
    "library_callers": ["forward", "send"],
    "library_code": "return hasattr(t, 'to')",
}
SENTENCE = {"message": "torch.cat(): expected a non-empty list of Tensors"}
BACKEND = {"stage": "backend", "chain": ["BackendCompilerFailed", "RuntimeError"], "user_line": 6}


def as_failure(**fields):
    return Failure("error", "", error(**fields))


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ({}, {"message": "quite other words"}, True),
        ({}, {"chain": ["UserError"]}, True),
        ({}, {"user_line": 3}, False),
        ({}, {"script_line": 7}, False),
        ({}, {"chain": ["InternalTorchDynamoError", "KeyError"]}, False),
        ({"library_function": "forward"}, {"library_function": "scale_lora"}, False),
        (HELPER, {"library_function": "send"}, True),
        (HELPER, {"library_function": "can_move", "library_code": "return hasattr(t, 'to')"}, True),
        (HELPER, {"library_function": "send", "message": "quite other words"}, False),
        (HELPER, {"library_function": "forward"}, False),
        (BACKEND, BACKEND | {"chain": ["InductorError", "RuntimeError"]}, True),
        (BACKEND, BACKEND | {"message": "shapes do not broadcast"}, False),
        (BACKEND, BACKEND | {"stage": "runtime"}, False),
        (BACKEND | SENTENCE, BACKEND | SENTENCE | {"chain": ["ValueError"]}, True),
        (
            BACKEND | {"message": "bad size"},
            BACKEND | {"message": "bad size", "chain": ["ValueError"]},
            False,
        ),
    ],
)
def test_the_same_bug(one, other, same):
    assert same_bug(as_failure(**one), as_failure(**other)) == same


@pytest.mark.parametrize(
    ("reported", "matches"),
    [
        ({"type": "Unsupported", "message": "cannot trace this at 0x7f3a (line 12)"}, True),
        ({"type": "Unsupported"}, True),
        ({"type": "Unsupported", "message": "older wording", "line": "return x + 1"}, True),
        ({"type": "Unsupported", "message": "some other trouble"}, False),
        ({"type": "KeyError"}, False),
        ({"kind": "wrong-result"}, False),
        ({"kind": "graph-break"}, True),
    ],
)
def test_the_reported_failure(reported, matches):
    assert is_the_reported(as_failure(user_code="return x + 1"), ReportedFailure(**reported)) == matches


NO_PROOF = {
    "no graph": passing(graphs=0),
    "never called": passing(calls=0),
    "results in the doubtful band": passing("unclear"),
    "results never compared": passing().model_copy(update={"comparison": None}),
    "an error was swallowed": passing(swallowed=[error()]),
    "the script caught an error": passing(call_errors=[error()]),
    "timed out": passing(ended="timed-out"),
    "killed for memory": passing(ended="crashed", signal="Killed"),
    "fails in eager": passing().model_copy(
        update={"eager": Run(ended="raised", error=error(stage="script"))}
    ),
    "not installed": Observation(not_run="not-installed"),
    "nothing at all": Observation(),
}


@pytest.mark.parametrize("name", NO_PROOF)
def test_good_needs_proof(name):
    outcome, reason = Judge("error", lambda failure: False).outcome(NO_PROOF[name])
    assert outcome == "other"
    assert reason


@pytest.mark.parametrize(("kind", "outcome"), [("error", "good"), ("wrong-result", "other")])
def test_random_results_clear_an_error_but_not_wrong_numbers(kind, outcome):
    assert Judge(kind, lambda failure: False).outcome(passing("shapes-only"))[0] == outcome


@pytest.mark.parametrize(
    "message", ["CUDA out of memory. Tried 2 GiB", "fatal error: Python.h: No such file"]
)
def test_what_the_runner_lacks_is_no_bug(message):
    assert Judge(None, lambda failure: True).outcome(failing(error(message=message)))[0] == "other"


def test_a_check_that_the_script_raises_itself_is_not_an_error_of_the_compiler():
    check = error(stage="script", chain=["ValueError"], user_code="raise ValueError('differs')", call=None)
    assert failures_in(passing("rounding", ended="raised", error=check), None) == []


@pytest.mark.parametrize(
    ("message", "kinds"), [("index out of range", ["wrong-result"]), ("not implemented for 'Half'", [])]
)
def test_an_exception_that_only_eager_raises(message, kinds):
    eager = Run(
        ended="raised", calls=1, call_errors=[error(stage="script", chain=["RuntimeError"], message=message)]
    )
    lost = Comparison(result="different", aspect="exception")
    observation = passing().model_copy(update={"eager": eager, "comparison": lost})
    assert [failure.kind for failure in failures_in(observation, None)] == kinds


@pytest.mark.parametrize(
    ("check", "own"), [("assert torch.allclose(a, b)", True), ("assert 'fused' in code", False)]
)
def test_a_comparison_that_fails_uncompiled_too_is_the_users_own(check, own):
    run = Run(
        ended="raised", error=error(stage="script", chain=["AssertionError"], call=None, traceback=check)
    )
    observation = Observation(eager=run, plain=run, compiled=run)
    assert bool(own_mistake(observation, ReportedFailure(kind="wrong-result"))) == own


@pytest.mark.parametrize(("caught", "kinds"), [("AssertionError", ["error"]), ("RuntimeError", [])])
def test_an_exception_that_changes_its_type_and_escapes_the_script_is_an_error(caught, kinds):
    eager = Run(ended="finished", calls=1, call_errors=[error(stage="script", chain=[caught])])
    observation = failing(error(stage="runtime", chain=["RuntimeError"])).model_copy(update={"eager": eager})
    assert [failure.kind for failure in failures_in(observation, None)] == kinds


def test_where_an_exception_was_lost_raising_it_again_is_a_pass():
    raised = error(stage="runtime", chain=["IndexError"])
    run = Run(ended="raised", calls=1, error=raised, call_errors=[raised])
    lost = Failure("wrong-result", "", line=6, aspect="exception")
    assert Judge.of(lost).outcome(Observation(eager=run, compiled=run))[0] == "good"


def test_a_graph_break_counts_only_when_it_is_the_complaint():
    observation = passing(graph_breaks=["call to print"])
    assert failures_in(observation, "error") == []
    assert [failure.kind for failure in failures_in(observation, "graph-break")] == ["graph-break"]


def test_a_time_out_is_a_hang_only_when_one_was_reported():
    observation = Observation(eager=EAGER, compiled=Run(ended="timed-out"))
    assert failures_in(observation, "error") == []
    assert [failure.kind for failure in failures_in(observation, "hang")] == ["hang"]


@pytest.mark.parametrize(
    ("plain", "reported", "own"),
    [
        ({}, "shapes cannot be multiplied", True),
        ({}, "an illegal memory access", False),
        ({"script_line": 5}, "shapes cannot be multiplied", False),
        ({"stage": "dynamo"}, "shapes cannot be multiplied", False),
        ({"chain": ["ModuleNotFoundError"]}, "shapes cannot be multiplied", False),
    ],
)
def test_only_the_reported_error_at_the_same_line_is_the_users_own(plain, reported, own):
    fields = {"stage": "script", "chain": ["RuntimeError"], "message": "shapes cannot be multiplied"}
    run = Run(ended="raised", error=error(**fields | plain))
    observation = failing().model_copy(update={"eager": run, "plain": run})
    assert bool(own_mistake(observation, ReportedFailure(type="RuntimeError", message=reported))) == own


@pytest.mark.parametrize(
    ("compiled", "own"),
    [
        ({"user_line": 4}, True),
        ({"user_line": 3}, False),
        ({"user_line": 4, "chain": ["AssertionError"]}, False),
        ({"user_line": 3, "message": "while tracing: shapes cannot be multiplied"}, True),
        ({"stage": "backend", "user_line": 6}, False),
        ({"stage": "runtime", "user_line": 6}, True),
    ],
)
def test_a_slip_later_in_the_compiled_call_does_not_excuse_the_compiler(compiled, own):
    slip = error(stage="script", chain=["RuntimeError"], message="shapes cannot be multiplied")
    run = Run(ended="raised", error=slip)
    observation = failing(error(**compiled)).model_copy(update={"eager": run, "plain": run})
    assert bool(own_mistake(observation, None)) == own


@pytest.mark.parametrize(
    ("theirs", "ours", "same"),
    [
        (
            "cannot trace the builtin _C.expand. File a bug",
            "cannot trace the builtin weakref.ref. File a bug",
            False,
        ),
        ("cannot trace the builtin _C.expand", "call_function UserDefinedClassVariable", False),
        ("cannot trace the builtin _C.expand", "skipped function\n  context: qualname: expand", True),
        ("cannot trace self.my_cache in /src/net.py", "skipped function", True),
        ("cannot trace a tensor of torch.float16. See docs.example", "skipped function", True),
    ],
)
def test_a_refusal_at_the_reported_line_must_be_about_the_same_thing(theirs, ours, same):
    reported = ReportedFailure(type="Unsupported", message=theirs, line="y = f(x)")
    assert is_the_reported_error(error(message=ours, user_code="y = f(x)"), reported) == same


def test_a_forged_number_of_a_call_is_not_counted_up_to():
    swallowed = {"stage": "dynamo", "chain": ["KeyError"], "message": "", "traceback": ""}
    seen = passing(swallowed=[swallowed]).model_dump()
    assert failures_in(Observation.model_validate(seen), None)
    seen["eager"]["uncovered_call"] = 10**18
    assert failures_in(Observation.model_validate(seen), None) == []
