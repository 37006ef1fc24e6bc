"""Which of a project's tests break and why, on fake releases whose outcomes each test lists."""

from xml.etree import ElementTree

import pytest

from bot.writing.backlog import REPORT, answer, as_junit, as_markdown, sections_of
from bot.writing.comment import write_comment
from testkit.fake_executor import FakeExecutor, error, releases
from workers.projects.suite import SuiteCheck
from workers.schema.observation import Observation, ReproducerRun, ResultOfTest, Run, RunOfTest, Survey
from workers.schema.triage import Job, Launch, Matrix, Project, ProjectTest
from workers.search.executor import TrialResult

VERSIONS = ["2.4.1", "2.5.1", "2.6.0"]
SOURCE = """\
def test_sum(): check(lambda x: x.cumsum(0))
def test_sum_again(): check(lambda y: y.cumsum(1))
def test_sort(): check(lambda x: x.sort().values.flip(0))
"""
NUMBERS = {"stage": "script", "chain": ["AssertionError"], "traceback": "assert_close(a, b)", "call": None}
# A history has a mark for each release. `+` passes, `s` is skipped, and `o` fails only among the others.
ERRORS = {
    "a": error(message="call_method SetVariable update [TensorVariable()] {}"),
    "A": error(message="call_method SetVariable update [ListVariable()] {}", user_line=9),
    "b": error(message="call_method SetVariable discard [TensorVariable()] {}", user_line=7),
    "n": error(**NUMBERS),
    "e": error(stage="script", chain=["UnpicklingError"], message="Weights only", call=None),
    "c": error(stage="script", chain=["AssertionError"], message="assert 0 == 1", call=None),
    "m": error(stage="script", chain=["ModuleNotFoundError"], message="No module named 'jax'", call=None),
}
CURED_BY = {"a": "dynamic=True", "A": "dynamic=True", "n": 'backend="'}


class Releases(FakeExecutor):
    def __init__(self, histories):
        super().__init__(None, torch=releases(VERSIONS))
        self.histories = {f"t.py::{name}": marks for name, marks in histories.items()}

    def observe(self, experiment, on_work):
        self.experiments.append(experiment)
        place = VERSIONS.index(experiment.cell.packages["torch"])
        marks = {test: history[place] for test, history in self.histories.items()}
        if experiment.survey:
            return TrialResult(Observation(survey=self.surveyed(marks, experiment.survey.only)), 1)
        mark, override = marks[experiment.test.id], str(experiment.override or "")
        if experiment.is_reproducer:
            return TrialResult(Observation(reproducer=ReproducerRun(exit_status=int(mark in ERRORS))), 1)
        is_off = override == "disable=True"
        is_cured = CURED_BY.get(mark, "nothing") in override or (is_off and mark not in "ecm")
        raised = None if is_cured else ERRORS.get(mark)
        run = Run(
            ended="raised" if raised else "finished",
            error=raised,
            calls=1,
            unrecorded=not is_off,
            backends=["inductor"],
        )
        test = RunOfTest(is_changed=bool(override), skipped="old" if mark == "s" else None)
        return TrialResult(Observation(compiled=run, test=test), 1)

    def surveyed(self, marks, only):
        if set(marks.values()) == {"e"} and len(marks) > 1:  # the file can't be imported
            return Survey(results=[ResultOfTest(id="t.py", outcome="failed")])
        outcomes = {"+": "passed", "s": "skipped"}
        return Survey(
            results=[
                ResultOfTest(id=test, outcome=outcomes.get(mark, "failed"), compiles="plain" not in test)
                for test, mark in marks.items()
                if only is None or {test, "t.py"} & set(only)
            ]
        )


def narrowed(job, test):
    one = job.test.model_copy(update={"id": test, "launch": Launch(pytest=[test])})
    return job.model_copy(update={"test": one})


def scrub(histories, listed=True):
    test = ProjectTest(project=Project(folder="."), id="t.py", launch=Launch(pytest=["t.py"]))
    matrix = Matrix(versions={"torch": VERSIONS} if listed else {})
    executor = Releases(histories)
    suite = SuiteCheck(
        Job(snippet=SOURCE, test=test, matrix=matrix), executor, narrowed, lambda _: None
    ).run()
    return suite, {entry.id.partition("::")[2]: entry for entry in suite.entries}, executor


@pytest.mark.parametrize(
    ("history", "standing", "status", "first_bad"),
    [
        ("+++", "passes", "not-reproduced", None),
        ("++a", "breaks", "reproduced", "2.6.0"),
        ("+ba", "breaks", "reproduced", "2.5.1"),  # any failure counts, as for plain pytest
        ("+sa", "breaks", "reproduced", None),
        ("+a+", "fixed", "reproduced", "2.5.1"),
        ("aaa", "fails", "reproduced", None),
        ("++e", "breaks", "not-a-compile-bug", "2.6.0"),
        ("++c", "breaks", "reproduced", "2.6.0"),  # a count of graphs fails uncompiled too
        ("++o", "breaks", "inconclusive", None),
        ("mmm", "no-answer", "inconclusive", None),
        ("++s", "skipped", "inconclusive", None),
    ],
)
def test_a_tests_history_gives_its_standing(history, standing, status, first_bad):
    suite, entries, _ = scrub({"test_it": history})
    findings = entries["test_it"].findings
    assert (entries["test_it"].standing, findings.status, findings.first_bad) == (standing, status, first_bad)
    assert "pytest t.py::test_it" in write_comment(REPORT, findings, "t.py")
    assert ("fails in another way" in as_markdown(suite, sections_of(suite, {}))) == (history == "+ba")


def test_tests_are_grouped_by_cause_and_only_the_first_of_each_is_searched():
    histories = {"one": "++a", "two": "++A", "three": "++a", "other": "++b", "earlier": "+aa", "fine": "+++"}
    suite, entries, executor = scrub(histories)
    groups = [[entry.id[6:] for entry in section.entries] for section in sections_of(suite, {})]
    assert sorted(groups) == [["earlier"], ["one", "two", "three"], ["other"]]
    assert answer(suite) == "**torch 2.6.0 breaks 5 of 6 tests**, for 3 reasons."
    follower = entries["two"].findings
    assert (follower.first_bad, follower.layer) == ("2.6.0", "dynamo")
    assert [fix.verified for fix in follower.workarounds if fix.override] == [True]
    its_own = [each for each in executor.experiments if each.test.id == "t.py::three"]
    assert {str(each.override) for each in its_own} == {"None", "dynamic=True"}
    assert not any(each.is_reproducer for each in its_own)


def test_wrong_results_share_a_cause_only_if_the_tests_compute_alike():
    _, entries, _ = scrub(dict.fromkeys(["test_sum", "test_sum_again", "test_sort"], "++n"))
    assert entries["test_sum"].findings.kind == "wrong-result"
    assert entries["test_sum"].cause == entries["test_sum_again"].cause != entries["test_sort"].cause


def test_a_test_that_compiles_nothing_is_listed_only_if_it_breaks():
    suite, entries, _ = scrub(
        {"plain_passes": "+++", "plain_fails": "eee", "plain_breaks": "++e"}, listed=False
    )
    assert (list(entries), suite.others) == (["plain_breaks"], {"passed": 1, "failed": 1})


def test_a_skipped_test_is_listed_beside_those_that_compile():
    entries = scrub({"test_sum": "+++", "plain_for_a_gpu": "sss"})[1]
    assert entries["plain_for_a_gpu"].standing == "skipped"
    assert not scrub({"plain_passes": "+++", "plain_for_a_gpu": "sss"})[1]


def test_a_break_outside_the_compiler_names_its_error_and_may_be_meant():
    suite, entries, _ = scrub({"plain_breaks": "++e"})
    assert entries["plain_breaks"].findings.by_design is None
    assert "UnpicklingError: Weights only" in sections_of(suite, {})[0].lines[0]


def test_a_file_that_stops_importing_breaks_each_of_its_tests():
    suite, entries, _ = scrub({"one": "++e", "two": "++e"}, listed=False)
    assert {name: (each.cause, each.findings.first_bad) for name, each in entries.items()} == {
        "one": (1, "2.6.0"),
        "two": (1, "2.6.0"),
    }
    assert suite.others == {}


def test_passing_tests_cost_one_run():
    suite, _, executor = scrub({f"test_{number}": "+++" for number in range(200)}, listed=False)
    assert (len(executor.experiments), len(suite.with_standing("passes"))) == (1, 200)


def test_junit_xml_holds_any_id():
    suite, _, _ = scrub({"C::test_a[<\x1b::]": "++a", "test_b": "+++", "test_c": "++s", "test_d": "mmm"})
    cases = ElementTree.fromstring(as_junit(suite)).find("testsuite")
    assert [cases.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["4", "1", "1", "1"]
    assert (cases[0].get("classname"), cases[0].get("name")) == ("t.C", "test_a[<?::]")
    assert cases[0].find("failure").get("message").startswith("Regression in torch 2.6.0")
