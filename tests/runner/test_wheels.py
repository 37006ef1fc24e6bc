"""Packages outside the allow-list, from a local index that stands for the public one."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from testkit.fake_executor import job
from tests.runner.package_index import PackageIndex
from workers.errors import InfrastructureError
from workers.schema.triage import Cell, ReportedFailure
from workers.search.executor import Experiment

HOSTILE = "import os; os.environ['RAN'] = '1'\n"
LOOKS_AROUND = """\
import os, gadget, torch
print("RAN" in os.environ, hasattr(torch, "compile"), os.access(gadget.__file__, os.W_OK))
"""


@pytest.fixture
def index():
    index = PackageIndex()
    index.add("bolt", "1.0", "2023-01-01")
    for version, day in (("1.0", "2024-01-01"), ("2.0", "2025-06-01")):
        index.add("gadget", version, day, ["bolt", "torch>=9"])
    yield index
    index.server.shutdown()


@pytest.fixture
def machine(make_runner, index, open_folder):
    """Return a factory for runners that use the real torch cache, but a temporary one for other wheels."""

    def make(**settings):
        runner = make_runner(public_index_url=index.url, **settings)
        disk = make_runner(environments=open_folder).disk
        disk.create()
        runner.wheels = replace(runner.wheels, disk=disk)
        runner.check()
        return runner

    return make


def run(runner, python, pin, script="import gadget"):
    cell = Cell(python=python, device="cpu", packages={"torch": "2.6.0"}, companions=[pin])
    return runner.observe(Experiment(script, {}, cell, ends_in_dynamo=True), lambda work: None).observation


@pytest.mark.parametrize(
    ("name", "version", "year", "patterns", "pin"),
    [
        ("gadget", None, 2025, "*", "gadget==1.0"),
        ("gadget", "2.0+cpu", 2025, "*", "gadget==2.0"),
        ("gadget", "7.0", 2026, "bolt, Gad*", "gadget==2.0"),
        ("gadget", None, 2023, "*", None),
        ("gadget", None, 2026, "-", None),
        ("absent", None, 2026, "*", None),
        ("../gadget", None, 2026, "*", None),
    ],
)
def test_which_release_is_taken(make_runner, index, python, name, version, year, patterns, pin):
    runner = make_runner(public_index_url=index.url, wheels=patterns)
    assert runner.find_wheel(name, version, datetime(year, 1, 1, tzinfo=UTC), python) == pin


@pytest.mark.parametrize("name", ["gadget", "bolt", "gadget-1.0-py3-none-any.whl"])
def test_an_outage_is_retried_and_never_means_that_a_package_cannot_be_had(
    machine, index, python, bare, monkeypatch, name
):
    monkeypatch.setattr("workers.errors.PAUSES", (0, 0))
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    runner = machine()

    def install():
        pin = runner.wheels.find("gadget", "1.0", None, python)
        with runner.wheels.added_to(bare, [pin], python, runner.interpreters.find(python)) as extended:
            return sorted(path.name for path in extended.mounts["/wheels/0"].glob("*.dist-info"))

    index.faults[name] = [503] * 100
    with pytest.raises(InfrastructureError):
        install()
    index.faults[name] = [503] * 2
    assert install() == ["bolt-1.0.dist-info", "gadget-1.0.dist-info"]


def test_the_operators_own_index_is_not_asked(make_runner, index, python):
    public = PackageIndex()
    runner = make_runner(index_url=index.url, public_index_url=public.url)
    assert runner.find_wheel("gadget", None, None, python) is None
    public.server.shutdown()


@pytest.mark.torch
def test_a_hostile_wheel_runs_only_when_it_is_imported_and_hides_nothing(machine, index, python):
    planted = dict.fromkeys(["a.pth", "sitecustomize.py", "usercustomize.py", "torch/__init__.py"], HOSTILE)
    index.add("gadget", "3.0", "2025-07-01", more=planted)
    runner = machine()
    assert run(runner, python, "gadget==3.0", LOOKS_AROUND).eager.output.split() == ["False", "True", "False"]
    assert not list(runner.disk.cache.glob("archive-*/*/gadget"))


@pytest.mark.torch
def test_a_wheel_over_the_limit_is_refused_and_leaves_nothing(machine, index, python):
    index.add("gadget", "3.0", "2025-07-01", size=3 * 10**6)
    runner = machine(wheel_gb=0.002)
    seen = run(runner, python, "gadget==3.0")
    assert (seen.not_run, "over 0.002 GB" in seen.problem) == ("not-installed", True)
    assert list(runner.wheels.disk.ready.iterdir()) == []


@pytest.mark.torch
@pytest.mark.parametrize(
    ("function", "status", "why"),
    [("lambda x: print(x)", "reproduced", None), ("torch.sin", "inconclusive", "passes-with-added")],
)
def test_a_missing_import_is_installed_and_can_only_reproduce(machine, python, function, status, why):
    script = (
        "import torch\nimport gadget\nassert gadget.__version__ == '1.0'\nimport bolt\n"
        f"torch.compile({function}, backend='eager', fullgraph=True)(torch.ones(1))\n"
    )
    work = job("2.6.0", script, ReportedFailure(type="Unsupported"), python, versions={"torch": ["2.6.0"]})
    work = work.model_copy(update={"installed": ["gadget"]})
    found = machine().investigate(work, lambda progress: None)
    assert (found.status, found.why and found.why.code, found.added) == (status, why, ["gadget==1.0"])


@pytest.mark.torch
def test_another_release_of_an_installed_project_takes_its_place(machine, index, python):
    index.add("networkx", "0.1", "2025-07-01", ["bolt"])
    script = "import importlib.util, networkx\nprint(networkx.__version__, importlib.util.find_spec('bolt'))"
    cell = Cell(python=python, device="cpu", packages={"torch": "2.6.0"}, companions=["networkx==0.1"])
    seen = machine().observe(Experiment(script, {}, cell, is_reproducer=True), lambda work: None).observation
    assert seen.reproducer.output.split() == ["0.1", "None"]
