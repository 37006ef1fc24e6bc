"""The cause search narrows a library function to statements, starting at the line that Dynamo traced."""

import sys

from testkit.fake_executor import FakeExecutor, error, failing, job, passing, releases
from tests.follow_ups.repositories import followed
from workers.schema.observation import TracedLine

FILE = "diffusers/model.py"
SCRIPT = "import torch, diffusers\ntorch.compile(diffusers.forward)([3])\n"
GOOD = """\
def embed(ids):
    return sum(ids)


def forward(ids):
    size = len(ids)
    total = embed(ids)
    return total * size
"""
# `embed` takes a number now, so the old `forward` doesn't fit it, and no whole change cures the script.
WARNS = """\
def embed(ids):
    return +ids


def forward(ids):
    size = len(ids)
    if size == 1:
        warn(
            "a batch of ids is deprecated"
        )
        ids = ids[0]
    if size < 2:
        warn("so is this")
    total = embed(ids + 0)
    return total * size
"""


def cause_between(good, bad, traced="warn("):
    """The library fails to compile where it calls `warn` or `scale`."""
    files = {"1.0": good, "2.0": bad}

    def behave(experiment):
        source = experiment.sources.get(FILE) or files[experiment.cell.packages["diffusers"]]
        lines, refused = {}, []

        def warn(*_):
            caller = sys._getframe(1)
            refused.append(caller.f_code.co_name)

        names = {"warn": warn, "scale": lambda ids: (refused.append("forward"), ids.append(1))}

        def on_line(frame, event, argument):
            if frame.f_code.co_filename == FILE:
                lines[frame.f_lineno] = len(lines)
            return on_line

        for text in [source, *(swap.source for swap in experiment.swaps)]:
            exec(compile(text, FILE, "exec"), names)
        is_the_script = "diffusers" in experiment.script
        sys.settrace(on_line)
        try:
            result = names["forward"]([3]) if is_the_script else 0
        except (TypeError, NameError) as raised:
            return failing(error(chain=[type(raised).__name__], message=str(raised)))
        finally:
            sys.settrace(None)
        seen = passing()
        for function in refused[:1]:
            place = TracedLine(package="diffusers", function=function, code=traced)
            seen = failing(error(place=place, library_function="forward"))  # as in nested modules
        eager = seen.eager.model_copy(update={"checksum": result})
        coverage = {FILE: lines} if experiment.covers == "diffusers" else {}
        return seen.model_copy(update={"eager": eager, "coverage": coverage})

    executor = FakeExecutor(behave, torch=releases(["2.6.0"]), diffusers=releases(list(files)))
    executor.source_of = lambda package, version, file: files[version] if file == FILE else "\n"
    asked = job("2.6.0", SCRIPT, packages={"diffusers": "2.0"})
    return followed(asked, executor, asked=["cause"]).cause


def changed_lines(cause):
    return [line[0] + line[1:].strip() for line in cause.patch.splitlines()[2:] if line[0] in "+-"]


def test_new_warnings_are_removed_from_a_function_whose_other_changes_must_stay():
    cause = cause_between(GOOD, WARNS)
    assert [each.name for each in cause.definitions] == ["forward"]
    assert changed_lines(cause) == [
        "-warn(",
        '-"a batch of ids is deprecated"',
        "-)",
        '-warn("so is this")',
        "+pass",
    ]


def test_warnings_are_followed_from_function_to_function():
    bad = WARNS.replace("    return +ids\n", "    warn(\n        'and this'\n    )\n    return +ids\n")
    cause = cause_between(GOOD, bad)
    assert [each.name for each in cause.definitions] == ["embed", "forward"]
    assert changed_lines(cause)[:3] == ["-warn(", "-'and this'", "-)"]
    assert "+return sum(ids)" not in changed_lines(cause)


def test_a_cure_loses_the_statements_that_it_does_not_need():
    bad = GOOD.replace("    size = len(ids)\n", "    first = 1\n    size = warn(1) or 1\n    last = 2\n")
    assert changed_lines(cause_between(GOOD, bad, "size = warn(1) or 1")) == [
        "-size = warn(1) or 1",
        "+size = len(ids)",
    ]


def test_a_statement_is_not_removed_if_that_changes_the_results():
    good = GOOD.replace("sum(ids)", "sum(ids) + 1")
    bad = GOOD.replace("    total = embed(ids)\n", "    scale(ids)\n    total = embed(ids, 0)\n")
    cause = cause_between(good, bad.replace("def embed(ids)", "def embed(ids, start)"), "scale(ids)")
    assert {"-scale(ids)", "+total = embed(ids)", "+return sum(ids) + 1"} <= set(changed_lines(cause))


def test_a_name_stays_bound_for_a_branch_that_the_script_does_not_take():
    good = GOOD.replace("    size = len(ids)\n", "    size = len(ids)\n    count = 0\n")
    good = good.replace("* size", "* size if ids else count")
    bad = good.replace("    count = 0\n", "    other = 1\n    count, more = warn(1), 2\n")
    changed = changed_lines(cause_between(good, bad, "count, more = warn(1), 2"))
    assert changed == ["-count, more = warn(1), 2", "+count = 0"]
