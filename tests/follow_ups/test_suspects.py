import pytest

from testkit.fake_executor import MARKS, error, failing, history_executor, job
from tests.follow_ups.repositories import followed
from workers.schema.observation import Comparison, Frame

FILE = "torch/_dynamo/sets.py"
SOURCE = """\
class Lists:
    def call_method(self):
        return {lists}


class Sets:
    def call_method(self):
        first = {first}
        gap = 0
        return {raising}
"""
FRAMES = [
    Frame(file="torch/_dynamo/exc.py", line=1, function="unimplemented"),
    Frame(file=FILE, line=10, function="call_method"),
    Frame(file="torch/version.py", line=1, function="<module>"),
    Frame(file="torch/../--output=x.py", line=1, function="hostile"),
]


@pytest.fixture
def change(repository):
    values = dict.fromkeys(["lists", "first", "raising"], 0)
    (repository.folder / "torch/_dynamo").mkdir(parents=True)

    def make(message="Change it", **changed):
        values.update(changed)
        (repository.folder / FILE).write_text(SOURCE.format(**values))
        return repository.save(message)

    make()
    return make


def suspects(repository, monkeypatch, history="2.4.0+ 2.5.0x", seen=None):
    monkeypatch.setitem(MARKS, "x", seen or failing(error(frames=FRAMES)))
    return followed(
        job("2.5.0"), history_executor(history), {"torch": repository.mirror("torch")}, asked=["suspects"]
    )


def test_the_line_goes_before_its_function_and_that_before_its_file(repository, change, monkeypatch):
    change("Before the last good release", raising=1)
    repository.release("2.4.0")
    line = change(
        "Trace updates\n\nPull Request resolved: https://github.com/pytorch/pytorch/pull/99", raising=2
    )
    function = change(first=1)
    namesake = change(lists=1)
    (repository.folder / "torch/_dynamo/exc.py").write_text("def unimplemented(): pass\n")
    repository.save("Reword every error")
    repository.release("2.5.0")
    change("After the first bad release", raising=3)

    found = suspects(repository, monkeypatch).suspects

    assert [each.hash for each in found] == [line, function, namesake]
    assert [each.touches for each in found] == [[f"{FILE}:call_method"]] * 2 + [[FILE]]
    assert (found[0].pull_request, found[0].tested, found[0].repository) == (99, False, "pytorch/pytorch")


def test_at_most_five_and_none_that_was_reverted_or_is_in_the_good_release(repository, change, monkeypatch):
    repository.git("branch", "old")
    picked = change("Picked into the release", raising=1)
    reverted = change(raising=2)
    revert = change(f"Revert it\n\nThis reverts commit {reverted}.", raising=1)
    others = [change(lists=number) for number in range(1, 8)]
    repository.release("2.5.0")
    repository.git("checkout", "old")
    repository.commit()
    repository.git("cherry-pick", picked)
    repository.git("tag", "v2.4.0")
    repository.git("checkout", "trunk")
    found = {each.hash for each in suspects(repository, monkeypatch).suspects}
    assert (len(found), found & {picked, reverted, revert}, found <= {*others}) == (5, set(), True)


def test_two_nightlies_narrow_the_range(repository, change, monkeypatch):
    repository.release("2.4.0")
    nights = {"2024-07-01": change(raising=1), "2024-07-02": change(first=1)}
    change(raising=2)
    repository.release("2.5.0")
    repository.branch("nightly")
    for day, commit in nights.items():
        repository.save(f"{day} nightly release ({commit})")
    repository.git("checkout", "trunk")
    found = suspects(repository, monkeypatch, "2.4.0+ 2.5.0.dev20240701+ 2.5.0.dev20240702x 2.5.0x").suspects
    assert [each.hash for each in found] == [nights["2024-07-02"]]


def test_without_a_traceback_or_a_good_release_nobody_is_suspected(repository, change, monkeypatch):
    wrong = MARKS["+"].model_copy(update={"comparison": Comparison(result="different", aspect="value")})
    assert "no traceback" in suspects(repository, monkeypatch, seen=wrong).empty_steps["suspects"]
    assert "no earlier torch" in suspects(repository, monkeypatch, "2.4.0x 2.5.0x").empty_steps["suspects"]
    assert "no tag" in suspects(repository, monkeypatch).empty_steps["suspects"]
