import pytest

from testkit.fake_executor import SCRIPT, FakeExecutor, error, failing, passing, releases, triage
from workers.schema.observation import Observation, Run
from workers.schema.triage import ReportedFailure
from workers.script.substitutes import without_import


@pytest.mark.parametrize(
    "imports",
    ["import acme", "import acme.gears as g", "from acme.gears import (\n  A,\n  B)", "if 1:\n  import acme"],
)
def test_an_unused_import_goes_and_the_lines_keep_their_numbers(imports):
    script = f"{imports}\nanswer = 42"
    shorter, names = without_import(script, "acme"), {}
    exec(shorter, names)
    assert (names["answer"], shorter.count("\n")) == (42, script.count("\n"))


@pytest.mark.parametrize(
    "script",
    [
        "import acme.gears\nacme.gears.turn()",
        "from acme import A, B\nB()",
        "from acme import *",
        "import acme, os",
        "import acme; x = 1",
        "x = 1; import acme",
        "import other",
    ],
)
def test_an_import_that_is_used_or_shares_its_line_stays(script):
    assert without_import(script, "acme") is None


@pytest.mark.parametrize(("rest", "status"), [(failing(), "reproduced"), (passing(), "inconclusive")])
def test_without_its_unused_imports_only_a_failure_counts(rest, status):
    def behave(experiment):
        for package in ("acme", "widgets"):
            if f"import {package}" in experiment.script:
                message = f"No module named '{package}'"
                lack = error(stage="script", chain=["ModuleNotFoundError"], message=message, call=None)
                return Observation(eager=Run(ended="raised", error=lack))
        return rest

    script, reported = f"import acme\nimport widgets\n{SCRIPT}", ReportedFailure(message="cannot trace this")
    found = triage(FakeExecutor(behave, torch=releases(["2.6.0"])), "2.6.0", script, reported)
    assert found.status == status
    assert ["acme" in found.changes[0], "widgets" in found.changes[1]] == [True, True]
