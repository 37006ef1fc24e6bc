"""Whose regression it is, where a script uses libraries."""

import pytest

from bot.writing.advice import workaround_title
from testkit.fake_executor import SCRIPT, FakeExecutor, error, failing, passing, releases, triage
from workers.errors import UnusableInputError
from workers.schema.observation import Observation, Run

WITH_DIFFUSERS = f"import diffusers\n{SCRIPT}"
IN_DIFFUSERS = error(libraries=["diffusers", "torch"])
REPORTED = {"diffusers": "0.31.0", "transformers": "4.41.0"}
CANNOT_IMPORT = Observation(eager=Run(ended="raised", error=error(stage="script", chain=["ImportError"])))


def executor(fails, starts=lambda packages: True, diffusers_day=50):
    def behave(experiment):
        if not starts(experiment.cell.packages):
            return CANNOT_IMPORT
        return failing(IN_DIFFUSERS) if fails(experiment.cell.packages) else passing()

    return FakeExecutor(
        behave,
        torch=releases(["2.5.0", "2.6.0", "2.7.0"]),
        diffusers=releases(["0.30.0", "0.31.0", "0.32.0"], first_day=diffusers_day),
        transformers=releases(["4.40.0", "4.41.0", "4.42.0"], first_day=20),
    )


def blamed(made, **matrix):
    return triage(made, "2.6.0", WITH_DIFFUSERS, packages=REPORTED, **matrix)


@pytest.mark.parametrize(
    ("package", "first_bad"), [("torch", "2.6.0"), ("diffusers", "0.31.0"), ("transformers", "4.41.0")]
)
def test_the_package_whose_release_brought_it_leads(package, first_bad):
    found = blamed(executor(lambda packages: packages[package] >= first_bad))
    assert (found.package, found.first_bad) == (package, first_bad)
    assert not any(history.good_releases for history in found.others)


def test_one_package_may_bring_it_and_another_cure_it():
    found = blamed(executor(lambda each: each["diffusers"] >= "0.31.0" and each["torch"] < "2.7.0"))
    assert (found.package, found.first_bad, found.fixed_in) == ("diffusers", "0.31.0", None)
    assert [(each.package, each.fixed_in) for each in found.others] == [("torch", "2.7.0")]
    assert [workaround_title(each) for each in found.workarounds] == [
        "upgrade to torch 2.7.0",
        "downgrade to diffusers 0.30.0",
    ]
    assert {"torch": "2.7.0", "diffusers": "0.30.0", "transformers": "4.41.0"} in [
        trial.packages for trial in found.trials
    ]


@pytest.mark.parametrize(("diffusers_day", "package"), [(50, "diffusers"), (-50, "torch")])
def test_where_it_takes_two_releases_the_later_one_brought_it(diffusers_day, package):
    made = executor(
        lambda each: each["diffusers"] >= "0.31.0" and each["torch"] >= "2.6.0", diffusers_day=diffusers_day
    )
    assert blamed(made).package == package


def test_a_bystander_is_left_alone_once_a_suspect_explains_it():
    found = blamed(executor(lambda each: each["diffusers"] == "0.31.0"))
    assert {trial.packages["transformers"] for trial in found.trials} == {"4.41.0"}


def needs_its_own_transformers(packages):
    return packages["diffusers"] < "0.32.0" or packages["transformers"] >= "4.42.0"


def test_a_release_that_cannot_start_gets_the_libraries_of_its_date():
    found = blamed(executor(lambda each: each["diffusers"] < "0.32.0", needs_its_own_transformers))
    assert (found.package, found.fixed_in) == ("diffusers", "0.32.0")
    assert found.workarounds[0].code == "pip install diffusers==0.32.0 transformers==4.42.0"


def test_and_is_not_credited_with_their_cure():
    found = blamed(executor(lambda each: each["transformers"] < "4.42.0", needs_its_own_transformers))
    assert (found.package, found.fixed_in) == ("transformers", "4.42.0")
    assert not any(history.good_releases for history in found.others)


def test_a_maintainer_may_choose_the_package():
    found = blamed(executor(lambda each: each["diffusers"] >= "0.31.0"), vary="torch")
    assert (found.package, found.others) == ("torch", [])
    assert {trial.packages["diffusers"] for trial in found.trials} == {"0.31.0"}


def test_but_not_one_that_the_script_does_without():
    with pytest.raises(UnusableInputError, match="the script doesn't use diffusers"):
        triage(executor(lambda each: True), "2.6.0", vary="diffusers")


def test_a_library_is_not_searched_to_its_first_release_in_vain():
    made = executor(lambda each: True, lambda each: int(each["diffusers"].split(".")[1]) >= 31)
    made.offered["diffusers"] = releases([f"0.{minor}.0" for minor in range(1, 32)])
    found = triage(made, "2.6.0", WITH_DIFFUSERS, packages={"diffusers": "0.31.0"})
    assert len({trial.packages["diffusers"] for trial in found.trials}) == 5


def test_without_its_version_torch_is_of_the_librarys_date():
    found = triage(executor(lambda each: True), None, WITH_DIFFUSERS, packages={"diffusers": "0.30.0"})
    assert found.baseline.packages == {"torch": "2.5.0", "diffusers": "0.30.0"}
