import ast
from itertools import chain

import pytest

from testkit.fake_executor import FakeExecutor, job, passing, releases
from tests.follow_ups import toy
from tests.follow_ups.padding import bury
from tests.follow_ups.repositories import followed
from workers.follow_ups.minimise import expression_cuts, statement_cuts
from workers.follow_ups.minimise.as_test import written_tests
from workers.follow_ups.minimise.drafts import Draft, count_lines
from workers.schema.observation import Comparison

SMALLEST = "import torch\ntorch.compile(lambda x: torch.odd(x), backend='eager')({})\n"
MODEL = """\
import torch


class Model:
    def __init__(self):
        self.first = lambda x: x + 3
        self.second = lambda x: x * 5
        self.unused = abs

    def __call__(self, x):
        h1 = self.first(x)
        h2 = self.second(h1)
        for _ in range(4):
            if h2 > 0:
                h3 = torch.odd(
                    h2 + 7
                )
        h4 = h3 - 1
        return h4


def main():
    log = []
    model = torch.compile(Model(), fullgraph=True)
    try:
        log.append(model(640))
    finally:
        print(log)


if __name__ == "__main__":
    main()
"""


COMMAND = """\
import argparse
import sys
import torch

CONFIG = {"offset": 3}
STEPS = 2

def f(x):
    return torch.odd(x + CONFIG["offset"] * STEPS)

def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("-w", "--hidden-width", type=int, default=640)
    args = parser.parse_args()
    torch.compile(f)(args.hidden_width)

if __name__ == "__main__":
    sys.exit(main())
"""


def never(x):
    return False


def always(x):
    return True


def minimise(script, seconds=600, **releases):
    executor = toy.executor(**releases or {"v2_4": never, "v2_5": always})
    return followed(job("2.5.0", script), executor, seconds=seconds, asked=["minimise"]), executor


def minimal_of_a_printed_difference(script):
    """Compiled `abs` gives a wrong result, and the eager run is deterministic if the script has a seed."""

    def behave(experiment):
        lines = experiment.script.splitlines()
        at = next((number for number, line in enumerate(lines, 1) if "compile(abs)(" in line), None)
        wrong = Comparison(result="different", aspect="value", script_line=at)
        eager = passing().eager.model_copy(update={"is_deterministic": "seed" in experiment.script})
        seen = {"comparison": wrong, "prints_differ": True, "eager": eager}
        return passing().model_copy(update=seen if at else {})

    executor = FakeExecutor(behave, torch=releases(["2.5.0"]))
    return followed(job("2.5.0", script), executor, asked=["minimise"]).minimal


def test_statements_layers_and_sizes_are_cut():
    result, _ = minimise(MODEL)
    assert result.minimal == (
        "import torch\n\nclass Model:\n\n    def __call__(self, x):\n        torch.odd(x)\n"
        "torch.compile(Model(), backend='eager')(2)\n"
    )
    assert (result.shrinking.lines_before, result.shrinking.lines_after) == (count_lines(MODEL), 5)
    assert result.shrinking.is_complete


def test_only_the_needed_layer_of_a_sequence_stays():
    script = "import torch\ntorch.compile(torch.Sequential(abs, int, abs, lambda x: torch.odd(x), abs))(2)\n"
    assert "torch.Sequential(lambda x: torch.odd(x))" in minimise(script)[0].minimal


def test_a_size_is_made_small_and_never_left_to_its_default():
    script = SMALLEST.format(2).replace("backend", "layers=12, fullgraph=True, backend")
    assert ", layers=1, backend='eager')" in minimise(script)[0].minimal


def test_settings_are_written_in_so_that_argparse_goes():
    assert minimise(COMMAND)[0].minimal == SMALLEST.format(2)


def test_a_test_takes_no_arguments_from_pytest_and_does_not_exit():
    test = minimise(COMMAND, seconds=0)[0].minimal_test
    assert ("parse_args([])" in test, "sys.exit" in test) == (True, False)
    for ending in ("assert len(sys.argv) == 1", "sys.exit(0)"):
        result, _ = minimise(f"import sys\n{SMALLEST.format(2)}{ending}\n", seconds=0)
        assert (ending in result.minimal, result.minimal_test) == (True, None)


def test_a_wrong_result_that_is_only_printed_keeps_eagers_beside_it():
    script = "import torch\nprint('begin')\nx = torch.ones(2)\nprint(torch.compile(abs)(x))\nprint(abs(x))\n"
    minimal = minimal_of_a_printed_difference(script)
    assert minimal == script.replace("print('begin')\n", "")


def test_a_hundred_unrelated_lines_cost_a_handful_of_trials():
    noise = "".join(f"def helper{n}(a):\n    return a + {n}\nprint(helper{n}(1))\n" for n in range(34))
    result, executor = minimise(f"{noise}{SMALLEST.format(2)}{noise}")
    assert result.minimal == SMALLEST.format(2)
    assert len(executor.experiments) < 25


def test_the_result_is_confirmed_in_fresh_processes_and_drafts_are_not_kept():
    result, _ = minimise(MODEL)
    kept = {(t.packages["torch"], t.outcome, t.fresh) for t in result.further_trials if "minimal" in t.form}
    assert {("2.4.0", "good", True), ("2.5.0", "bad", True)} <= kept
    assert len(result.further_trials) == 6


def test_a_cut_that_the_last_good_release_fails_is_refused():
    result, _ = minimise(SMALLEST.format(640), v2_4=lambda x: x < 8, v2_5=always)
    assert result.minimal == SMALLEST.format(8)


def test_a_cut_that_loses_the_fix_is_taken_back():
    result, _ = minimise(SMALLEST.format(640), v2_4=never, v2_5=always, v2_6=lambda x: x < 8)
    assert result.minimal == SMALLEST.format(8)
    assert [cell.packages["torch"] for cell in result.shrinking.passes_on] == ["2.4.0", "2.6.0"]


def test_another_error_on_the_same_line_is_not_the_bug():
    result, _ = minimise(
        SMALLEST.format(640), v2_4=never, v2_5=lambda x: x >= 8 or "a quite different complaint"
    )
    assert result.minimal == SMALLEST.format(8)


def test_the_same_error_on_another_line_is_not_the_bug():
    script = "import torch\n\ndef f(x):\n    torch.odd(x + 640)\n    torch.odd(x)\ntorch.compile(f)(2)\n"
    assert "x + 32" in minimise(script, v2_4=never, v2_5=lambda x: x > 30 or x == 1)[0].minimal


def test_with_no_time_it_says_so_and_cuts_nothing():
    result, _ = minimise(MODEL, seconds=0)
    assert (ast.dump(ast.parse(result.minimal)), result.shrinking.is_complete) == (
        ast.dump(ast.parse(MODEL)),
        False,
    )


def test_the_test_is_offered_once_it_has_failed_and_passed():
    result, _ = minimise(MODEL)
    assert "def test_under_torch_compile():\n    torch._dynamo.reset()\n" in result.minimal_test
    ran = [
        (t.packages["torch"], t.observation.compiled.ended) for t in result.further_trials if "test" in t.form
    ]
    assert ran == [("2.5.0", "raised"), ("2.4.0", "finished")]


def test_a_test_runs_what_stood_under_main_with_the_issues_variables():
    script = "import torch\nif __name__ == '__main__':\n    text = '''a\nb'''\n"
    plain, with_globals = written_tests(script, "error", {"TORCH_LOGS": "it's"})
    assert plain.startswith("import os\nos.environ['TORCH_LOGS'] = \"it's\"\nimport torch\n")
    assert plain.endswith("\n    text = 'a\\nb'\n")
    assert "    global text\n" in with_globals


@pytest.mark.parametrize("script", [MODEL, bury(MODEL)], ids=["a model", "buried"])
def test_no_cut_changes_the_draft_that_it_is_made_from(script):
    draft = Draft(ast.parse(script))
    cuts = chain(
        statement_cuts.slices(draft, [15]),
        statement_cuts.unwrappings(draft),
        statement_cuts.deletions(draft, 3),
        expression_cuts.shorter_lists(draft),
        expression_cuts.smaller_sizes(draft),
    )
    assert sum(each.compiles and each.size < draft.size for each in cuts) > 5
    assert ast.dump(draft.tree) == ast.dump(ast.parse(script))
