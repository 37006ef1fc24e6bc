import pytest

from testkit.fake_executor import FakeExecutor, error, failing, job, passing, releases
from tests.follow_ups.repositories import followed
from workers.follow_ups.duplicates import are_alike, duplicates_among
from workers.schema.observation import Comparison, Frame
from workers.schema.triage import Matrix, Override, TryRequest
from workers.search.investigate import investigate

REGRESSION = "2.4.0+ 2.5.0x 2.6.0x"
WRONG = passing().model_copy(
    update={"comparison": Comparison(result="different", aspect="value", script_line=6)}
)


def script(line, function="f"):
    return (
        f"import torch\n\ndef {function}(x):\n    return {line}\n\ntorch.compile({function})(torch.ones(1))\n"
    )


def world(history=REGRESSION, line="x.sort(x.sum())", seen=None, cure=None, function="f", **fields):
    marks = {word[:-1]: word[-1] for word in history.split()}
    outcomes = {"+": passing(), "?": failing(error(user_line=3))}
    outcomes["x"] = seen or failing(error(**{"user_code": f"return {line}"} | fields))

    def behave(experiment):
        has_fixed_release = cure and experiment.override == cure
        return passing() if has_fixed_release else outcomes[marks[experiment.cell.packages["torch"]]]

    reported = next(version for version in reversed(marks) if marks[version] == "x")
    return job(reported, script(line, function)), FakeExecutor(behave, torch=releases(list(marks)))


def verdict(*arguments, **details):
    return investigate(*world(*arguments, **details), lambda progress: None)


def frames(function):
    return [Frame(file="torch/_dynamo/exc.py", line=1, function=name) for name in ("unimplemented", function)]


IN_LIBRARY = {"library_function": "forward", "library_code": "logger.warning(text)"}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({}, {"function": "rank", "line": "x.sort(  x.sum() )", "user_line": 9, "script_line": 30}),
        ({}, {"history": "2.3.0+ 2.4.1+ 2.5.0x"}),
        ({"history": "2.5.0x 2.6.0+"}, {"history": "2.4.0x 2.5.0x 2.6.0+"}),
        ({"history": "2.3.0+ 2.4.0? 2.5.0x"}, {"history": "2.3.0+ 2.4.0? 2.5.0x"}),
        (IN_LIBRARY, IN_LIBRARY | {"line": "x.pipeline()"}),
        ({"seen": WRONG}, {"seen": WRONG, "function": "rank"}),
    ],
    ids=["reworded", "another matrix", "one fix", "one range", "one line of a library", "one wrong result"],
)
def test_the_same_failure_with_the_same_boundary_is_alike(one, other):
    assert are_alike(verdict(**one), verdict(**other))
    assert are_alike(verdict(**other), verdict(**one))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({}, {"history": "2.4.0+ 2.5.0+ 2.6.0x"}),
        ({}, {"history": "2.4.0+ 2.5.0x 2.6.0+"}),
        ({"history": "2.4.0x 2.5.0x"}, {"history": "2.4.0x 2.5.0x"}),
        ({"history": "2.4.0+ 2.5.0? 2.6.0x"}, {"history": "2.4.0+ 2.5.0+ 2.6.0x"}),
        ({}, {"line": "x.topk(2)"}),
        ({}, {"message": "guard failed on something else"}),
        ({}, {"chain": ["KeyError"]}),
        ({"frames": frames("call_method")}, {"frames": frames("var_getattr")}),
        (IN_LIBRARY, IN_LIBRARY | {"library_code": "logger.warning(other_text)"}),
        ({"seen": WRONG}, {"seen": WRONG, "line": "x.cumsum(x.sum())"}),
        ({}, {"seen": WRONG}),
    ],
    ids=[
        *("a later regression", "only one is fixed", "no boundary", "a range is no boundary", "another call"),
        *("other words", "another type", "another place in torch", "another line of a library"),
        *("another wrong operator", "another kind"),
    ],
)
def test_a_shared_message_or_boundary_alone_is_not_enough(one, other):
    assert not are_alike(verdict(**one), verdict(**other))
    assert not are_alike(verdict(**other), verdict(**one))


@pytest.mark.parametrize("works_here", [True, False])
def test_what_a_maintainer_found_there_is_tried_here(works_here):
    cure = Override(settings={"torch._dynamo.config.specialize_int": True})
    asked, executor = world(cure=cure)
    asked = asked.model_copy(update={"attempts": [TryRequest(override=cure)]})
    earlier = [
        ("acme/a#1", verdict(line="x.topk(2)")),
        ("acme/b#2", investigate(asked, executor, lambda _: None)),
    ]
    relatives = duplicates_among(verdict(), earlier)
    [duplicate] = followed(
        *world(cure=cure if works_here else None), unasked=["duplicates"], relatives=relatives
    ).duplicates
    assert duplicate.source == "acme/b#2"
    assert [(each.title, each.works) for each in duplicate.workarounds] == [
        ("pip install torch==2.4.0", True),
        (str(cure), works_here),
    ]


def test_a_release_outside_the_matrix_is_named_and_not_run():
    asked, executor = world("2.4.0+ 2.5.0x 2.6.0+")
    limited = asked.model_copy(update={"matrix": Matrix(versions={"torch": ["2.4.0", "2.5.0"]})})
    relatives = duplicates_among(verdict("2.4.0+ 2.5.0x"), [("acme/a#1", verdict("2.4.0+ 2.5.0x 2.6.0+"))])
    [move] = followed(limited, executor, asked=["duplicates"], relatives=relatives).duplicates[0].workarounds
    assert (move.title, move.is_tried, executor.experiments) == ("pip install torch==2.6.0", False, [])
