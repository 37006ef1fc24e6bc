import pytest

from testkit.fake_executor import SCRIPT, FakeExecutor, job, passing, releases
from workers.errors import UnusableInputError
from workers.schema.triage import ReportedFailure
from workers.search.plan import make_plan

TORCH = ["2.4.1", "2.5.0", "2.5.1", "2.6.0", "2.7.0"]
WITH_DIFFUSERS = f"import diffusers, einops, a_strangers_package\n{SCRIPT}"


def plan(*arguments, **keywords):
    executor = FakeExecutor(
        lambda experiment: passing(),
        pythons=["3.9", "3.11", "3.12"],
        torch=releases(TORCH, ["3.9", "3.11", "3.12"]),
        diffusers=releases(["0.30.0", "0.31.0", "0.32.0"], ["3.11"], first_day=50),
        peft=releases(["0.10.0"], ["3.11"]),
    )
    asked = job(*arguments, **keywords)
    return make_plan(asked.snippet, asked, executor)


@pytest.mark.parametrize(
    ("reported", "starts", "reported_versions"),
    [
        ("2.5.1+cu124", ["2.5.1", "2.7.0"], ["2.5.1"]),
        ("2.5", ["2.5.1", "2.5.0", "2.7.0"], ["2.5.1", "2.5.0"]),
        ("2.6.0.dev20241101+cpu", ["2.6.0", "2.5.1", "2.7.0"], []),
        ("2.6.0a0+git1234abc", ["2.6.0", "2.5.1", "2.7.0"], []),
        ("2.5.1+git1234abc", ["2.5.1", "2.5.0", "2.7.0"], []),
        ("2.9.0", ["2.7.0"], []),
        ("main", ["2.7.0", "2.6.0", "2.5.1", "2.4.1"], []),
        (None, ["2.7.0", "2.6.0", "2.5.1", "2.4.1"], []),
    ],
)
def test_where_to_begin(reported, starts, reported_versions):
    assert (plan(reported).starts, plan(reported).reported_versions) == (starts, reported_versions)


def test_a_minor_is_not_the_reporters_while_a_patch_is_left_out():
    assert plan("2.5", versions={"torch": ["2.5.1", "2.6.0"]}).reported_versions == []


def test_an_unknown_version_names_its_neighbours():
    with pytest.raises(
        UnusableInputError, match=r"unknown version torch 2.5.7: the nearest are 2.5.1 and 2.6.0"
    ):
        plan(versions={"torch": ["2.5.7"]})


def test_a_package_off_the_allow_list_is_refused():
    with pytest.raises(UnusableInputError, match="leftpad is not a package that we install"):
        plan(versions={"leftpad": ["1.0"]})


def test_a_script_gets_only_allowed_packages_and_the_reporters_neighbours():
    made = plan("2.6.0", WITH_DIFFUSERS, packages={"diffusers": "0.30.0", "peft": "0.10.0", "other": "1"})
    cell = made.cell("2.4.1", "3.11")
    assert cell.packages == {"torch": "2.4.1", "diffusers": "0.30.0", "peft": "0.10.0"}
    assert cell.companions == ["einops"]


def test_a_library_without_a_version_is_of_the_reported_torchs_date():
    assert plan("2.5.1", WITH_DIFFUSERS).cell("2.7.0", "3.11").packages["diffusers"] == "0.31.0"


def test_each_release_that_is_guessed_at_gets_the_libraries_of_its_date():
    guessed = plan(None, WITH_DIFFUSERS, ReportedFailure(message="cannot trace this"))
    assert [guessed.start(each).packages for each in ("2.7.0", "2.5.1")] == [
        {"torch": "2.7.0", "diffusers": "0.32.0"},
        {"torch": "2.5.1", "diffusers": "0.31.0"},
    ]


def test_with_torch_pinned_the_library_varies():
    made = plan("2.6.0", WITH_DIFFUSERS, packages={"diffusers": "0.31.0"}, versions={"torch": ["2.6.0"]})
    assert (made.package, made.reported_versions) == ("diffusers", ["0.31.0"])


def test_a_pin_that_differs_from_the_report_is_not_the_reporters_environment():
    made = plan("2.5.1", WITH_DIFFUSERS, packages={"diffusers": "0.31.0"}, versions={"torch": ["2.6.0"]})
    assert made.reported_versions == []


@pytest.mark.parametrize(("reported", "first"), [("3.9.18", "3.9"), ("3.13.1", "3.11"), (None, "3.11")])
def test_the_reporters_python_comes_first_if_it_is_here(reported, first):
    assert plan("2.6.0", python=reported).pythons_for("2.6.0")[0] == first
