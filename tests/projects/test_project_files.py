"""What is read from a checkout: its requirements, and how a test is started."""

import os

import pytest

from testkit.checkouts import write_checkout
from workers.environments import declarations
from workers.environments.declarations import copy_checkout, read_declarations
from workers.environments.projects import launch_of
from workers.environments.requirements import needs_of
from workers.errors import UnusableInputError
from workers.schema.triage import Project

PYPROJECT = """
    [project]
    name = "My_Shelf"
    dependencies = ["torch>=2.4", "Einops>=0.7"]
    [project.optional-dependencies]
    tests = ["my-shelf[io]", "hypothesis"]
    io = ["h5py"]
    dev = ["sphinx"]
    [dependency-groups]
    testing = [{include-group = "Plug_Ins"}]
    plug-ins = ["pytest-timeout", {include-group = "testing"}]
"""


def needs(root, files, **project):
    write_checkout(root, files)
    return needs_of(root, read_declarations(root), Project(**project))


def lines(requirements):
    return " ".join(sorted({str(each) for each in requirements} - {"pytest"}))


@pytest.mark.parametrize(
    ("files", "required", "optional"),
    [
        ({"pyproject.toml": PYPROJECT}, "einops>=0.7 torch>=2.4", "h5py hypothesis pytest-timeout"),
        (
            {
                "requirements.txt": "\ufeffscipy==1.12 \\\r\n --hash=a:0\r\n# note\r\n-r more/b.txt\r\n",
                "more/b.txt": "tqdm  # bars\n-r ../requirements.txt\n",
                "requirements-dev.txt": "-e .\nmock\n",
            },
            "scipy==1.12 tqdm",
            "mock",
        ),
        ({"requirements.txt": "tqdm\r\n".encode("utf-16"), "tests/requirements.txt": "mock"}, "tqdm", "mock"),
        (
            {
                "pyproject.toml": '[tool.setuptools.dynamic]\ndependencies = {file = ["deps.in"]}',
                "deps.in": "tqdm",
            },
            "tqdm",
            "",
        ),
        (
            {
                "setup.py": """
                    BASE = ["tqdm"]
                    setuptools.setup(install_requires=BASE + ["rich", f()], extras_require={"test": ["mock"]})
                """
            },
            "rich tqdm",
            "mock",
        ),
        (
            {"setup.cfg": "[options]\ninstall_requires =\n  tqdm>=4\n[options.extras_require]\ndev = mock"},
            "tqdm>=4",
            "mock",
        ),
        (
            {
                "pyproject.toml": """
                    [tool.poetry.dependencies]
                    python = "^3.9"
                    einops = "^0.7.1"
                    rich = {version = "~13.2", extras = ["jupyter"]}
                    h5py = {version = "*", optional = true}
                    [tool.poetry.group.test.dependencies]
                    mock = "5.1.0"
                """
            },
            "einops==0.7.*,>=0.7.1 rich[jupyter]==13.2.*,>=13.2",
            "mock==5.1.0",
        ),
        ({"pyproject.toml": "project = 3\ntool = {poetry = [1]}\ndependency-groups = {test = 4}"}, "", ""),
    ],
)
def test_requirements_are_read_in_each_usual_form(tmp_path, files, required, optional):
    found = needs(tmp_path, files)
    assert (lines(found.required), lines(found.optional)) == (required, optional)
    assert "pytest" in map(str, found.required)


def test_the_user_chooses_the_extras_and_may_lift_a_pin(tmp_path):
    found = needs(tmp_path, {"pyproject.toml": PYPROJECT}, extras=["IO"], requirements=["einops==0.6"])
    assert (lines(found.required), found.optional) == ("einops==0.6 h5py torch>=2.4", [])
    assert found.oldest_torch == "2.4"
    with pytest.raises(UnusableInputError, match=r"named 'gpu'; it has dev, io,"):
        needs(tmp_path, {}, extras=["gpu"])


def test_a_project_chooses_no_index_url_path_or_variable(tmp_path):
    (tmp_path / "secret.txt").write_text("canary")
    hostile = [
        "--index-url http://127.0.0.1:9/simple",
        "-f ./wheels",
        "gadget @ file:///wheels/gadget.whl",
        "gadget-1-py3-none-any.whl",
        "-e git+http://127.0.0.1:9/gadget",
        "gadget===${TOKEN}",
        "-r ../secret.txt",
        f"-r {tmp_path}/secret.txt",
        "-r link.txt",
    ]
    root = write_checkout(tmp_path / "checkout", {"requirements.txt": "\n".join(hostile)})
    (root / "link.txt").symlink_to(tmp_path / "secret.txt")
    found = needs(root, {})
    assert (lines(found.all), found.left_out) == ("", hostile)


def test_a_broken_pyproject_is_named(tmp_path):
    with pytest.raises(UnusableInputError, match=r"pyproject\.toml is not valid TOML"):
        needs(tmp_path, {"pyproject.toml": "[project"})


FILES = {
    "tests/test_a.py": "def test_one(): ...",
    "my tests/checks.py": "class Things(Base):\n  def test_it(self): ...\nunittest.main()",
    "train.py": "def test(model): ...\ntest(None)",
    "compile/x.txt": "",
    "run.sh": "",
}


@pytest.mark.parametrize(
    ("test", "expected"),
    [
        ("./tests/", {"pytest": ["tests"]}),
        ("tests/test_a.py::test_one[it's a::b]", {"pytest": ["tests/test_a.py::test_one[it's a::b]"]}),
        ("my tests/checks.py", {"pytest": ["my tests/checks.py"]}),
        ("tests 'my tests' -k compile", {"pytest": ["tests", "my tests"], "options": ["-k", "compile"]}),
        ("A=1 python -m pytest -q", {"pytest": ["."], "options": ["-q"], "variables": {"A": "1"}}),
        ("train.py", {"script": ["train.py"]}),
        ("python3 train.py --name 'a b'", {"script": ["train.py", "--name", "a b"]}),
        ("accelerate launch \\\n train.py", {"command": ["accelerate", "launch", "train.py"]}),
        ("run.sh 2", {"command": ["bash", "run.sh", "2"]}),
    ],
)
def test_a_test_is_started_as_its_author_would(tmp_path, test, expected):
    launch, text = launch_of(test, write_checkout(tmp_path, FILES))
    assert launch.model_dump(exclude_defaults=True, exclude={"file", "digest"}) == expected
    assert text == FILES.get(launch.file, "")


@pytest.mark.parametrize(
    ("test", "cause"),
    [
        ("tests/test_b.py::test_one", "no file or folder tests/test_b.py"),
        ("../outside.py", "no file or folder"),
        ("link.py", "no file or folder"),
        ("train.py 'open", "no closing quotation"),
        (" ", "name a test"),
    ],
)
def test_a_test_that_is_not_there_is_refused(tmp_path, test, cause):
    root = write_checkout(tmp_path / "checkout", FILES)
    (tmp_path / "outside.py").write_text("canary")
    (root / "link.py").symlink_to(tmp_path / "outside.py")
    with pytest.raises(UnusableInputError, match=cause):
        launch_of(test, root)


def test_the_copy_has_no_history_no_environment_and_nothing_from_outside(tmp_path, monkeypatch):
    files = {"a/b.py": "b", ".git/config": "token", "env/pyvenv.cfg": "", "cache/x": ""}
    root, copy = write_checkout(tmp_path / "checkout", files), tmp_path / "copy"
    (root / "a/b.py").chmod(0o600)
    (root / "inside").symlink_to(root / "a/b.py")
    (root / "outside").symlink_to(tmp_path)
    os.mkfifo(root / "pipe")
    copy_checkout(root, copy, without=root / "cache")
    assert sorted(path.name for path in copy.iterdir()) == ["a", "inside", "outside"]
    assert (copy / "inside").resolve() == copy / "a/b.py"
    assert (copy / "outside").is_symlink()
    assert (copy / "a/b.py").stat().st_mode & 0o777 == 0o644
    monkeypatch.setattr(declarations, "MOST_FILES", 2)
    with pytest.raises(UnusableInputError, match="over 2 files"):
        copy_checkout(root, tmp_path / "second", without=tmp_path)
