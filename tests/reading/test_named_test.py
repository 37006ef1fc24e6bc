import pytest

from bot.reading.mentions import named_test


@pytest.mark.parametrize(
    ("text", "test"),
    [
        ("Run `pytest -xq tests/test_a.py::TestA::test_b`.", "tests/test_a.py::TestA::test_b"),
        ("FAILED tests/test_a.py::test_b[x y-[1]] - KeyError: [2]", "tests/test_a.py::test_b[x y-[1]]"),
        (
            "FAILED test_a.py::test_a\n\n$ RUN_SLOW=1 python -m pytest ./test_a.py::test_b",
            "test_a.py::test_b",
        ),
        ("`test_a.py::test_a` fails\npytest 'test_a.py::test_b[1]'", "test_a.py::test_b[1]"),
        ("pytest tests\\unit\\test_a.py::test_b", "tests/unit/test_a.py::test_b"),
        ("python3 test/test_a.py TestA.test_b", "test/test_a.py::TestA::test_b"),
        ("pytest -v tests/test_a.py --tb=short -k 'test_b' -s", "tests/test_a.py -k test_b"),
        ("```\npytest -s tests/test_a.py\n```", "tests/test_a.py"),
        ("pytest /home/me/tests/test_a.py::test_b", None),
        ("pytest ../other/test_a.py::test_b", None),
        ('File "tests/test_a.py", line 3, in test_b', None),
        ("It also fails under pytest with model.py", None),
    ],
)
def test_the_forms_in_which_people_name_a_test(text, test):
    assert named_test(text) == test
