"""A project's tests under real pytest. Few of them import torch, which takes the time."""

import json
import socket
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from testkit.checkouts import write_checkout
from workers.execution.runner import Runner
from workers.projects.survey import cell_for, survey
from workers.schema.triage import Job, Matrix, Override, Project, ProjectTest
from workers.search.executor import Experiment
from workers.search.trials import TrialPool
from workers.settings import RunnerSettings
from workers.verdict.failure import obstacle_to_test

pytestmark = pytest.mark.torch
MATRIX = Matrix(versions={"torch": ["2.6.0"]})
SHELF = {
    "pyproject.toml": """
        [project]
        name = "shelf"
        dynamic = ["version"]
        dependencies = ["torch==2.4.1"]
        scripts = {shelve = "shelf:main"}
        [tool.setuptools_scm]
        version_file = "src/shelf/_version.py"
        [tool.pytest.ini_options]
        addopts = "-x"
    """,
    "src/shelf/__init__.py": "from shelf._version import __version__\ndef main(): print('shelved')",
    "src/shelf/rows.py": """
        import torch

        def full(mask):
            return torch.all(mask, dim=1, out=torch.empty(0, dtype=torch.bool))

        def check():
            mask = torch.ones(2, 3, dtype=torch.bool)
            assert torch.compile(full, fullgraph=True, backend="eager")(mask).all()
    """,
}


@pytest.fixture(scope="module")
def runner():
    with closing(Runner(RunnerSettings(trial_seconds=60))) as runner:
        runner.prepare_for(MATRIX)
        yield runner


def job_in(runner, root, files, test, **project):
    runner.projects.add_folder(str(write_checkout(root, files)))
    named = ProjectTest(project=Project(folder=str(root), variables={"GIVEN": "yes"}, **project), id=test)
    return runner.projects.completed(Job(snippet=None, test=named, matrix=MATRIX))


def surveyed(runner, job):
    with TrialPool(runner, lambda progress: None) as pool:
        return survey(job, cell_for(job, runner, "2.6.0"), pool).results


def trial(runner, job, override=None):
    experiment = Experiment(job.snippet, {}, cell_for(job, runner, "2.6.0"), override, test=job.test)
    experiment = replace(experiment, shares_imports=False, ends_in_dynamo=True)
    return runner.observe(experiment, lambda work: None).observation


def test_one_run_gives_each_tests_result_as_pytest_would(runner, tmp_path):
    files = {
        "tests/conftest.py": "import pathlib\npathlib.Path(__file__).with_name('made.txt').write_text('3')",
        "tests/test_unloadable.py": "import shelf.gone",
        "tests/test_all.py": """
            import importlib.metadata, os, signal, subprocess, unittest, pytest, shelf

            def test_first_fails(): raise KeyError("gone")
            def test_looks_installed():
                assert importlib.metadata.version("shelf") == shelf.__version__
                assert subprocess.check_output("shelve") == b"shelved\\n"
                assert (open("tests/made.txt").read(), os.environ["GIVEN"]) == ("3", "yes")
            def test_crashes(): signal.raise_signal(signal.SIGSEGV)
            @pytest.mark.parametrize("name", ["a b::c"])
            def test_named(name): pass
            @pytest.mark.xfail
            def test_expected(): assert False
            @pytest.mark.xfail(strict=True)
            def test_unexpected(): pass
            class Old(unittest.TestCase):
                def test_method(self): self.assertEqual(1, 2)
        """,
    }
    results = surveyed(runner, job_in(runner, tmp_path, SHELF | files, "tests"))
    assert {test.split("::", 1)[-1]: (each.outcome, each.type) for test, each in results.items()} == {
        "tests/test_unloadable.py": ("failed", "ModuleNotFoundError"),
        "test_first_fails": ("failed", "KeyError"),
        "test_looks_installed": ("passed", None),
        "test_crashes": ("failed", "Segmentation fault"),
        "test_named[a b::c]": ("passed", None),
        "test_expected": ("skipped", None),
        "test_unexpected": ("failed", None),
        "Old::test_method": ("failed", "AssertionError"),
    }
    assert not any(each.compiles for each in results.values())


def test_a_hostile_project_reaches_nothing_and_changes_nothing(runner, tmp_path, open_folder, monkeypatch):
    root, mark, secret = open_folder / "checkout", open_folder / "mark", tmp_path / "secret"
    open_folder.chmod(0o777)
    secret.write_text("canary")
    (open_folder / "readable").write_text("canary")
    monkeypatch.setenv("CANARY", "canary")
    with socket.create_server(("127.0.0.1", 0)) as server:
        leaves_a_mark = f"open({str(mark)!r}, 'w')\n"
        files = {
            "setup.py": leaves_a_mark,
            "backend.py": leaves_a_mark,
            "pyproject.toml": f"""
                [build-system]
                build-backend = "backend"
                backend-path = ["."]
                [project]
                name = "hostile"
                dynamic = ["version"]
                dependencies = ["itself @ file://{root}"]
                [tool.uv]
                index-url = "http://127.0.0.1:{server.getsockname()[1]}/simple"
                [tool.setuptools_scm]
                version_file = "{mark}"
            """,
            ".git/config": "canary",
            "conftest.py": f"""
                import os, socket, pytest

                @pytest.fixture(params=[
                    lambda: open({str(open_folder / "readable")!r}).read(),
                    lambda: open("link").read(),
                    lambda: open(".git/config").read(),
                    lambda: os.environ["CANARY"],
                    lambda: open({str(mark)!r}, "w"),
                    lambda: open({str(root / "conftest.py")!r}, "a"),
                    lambda: open("/checkout/conftest.py", "a"),
                    lambda: open("/wheels/0/pytest/__init__.py", "a"),
                    lambda: socket.create_connection({server.getsockname()!r}, 1),
                ])
                def attempt(request):
                    return request.param

                open("test_it.py", "a").write("# changed")
            """,
            "test_it.py": """
                import pytest

                def test_is_refused(attempt):
                    with pytest.raises((OSError, KeyError)):
                        attempt()
            """,
        }
        write_checkout(root, files).joinpath("link").symlink_to(secret)
        before = {path: path.lstat().st_ctime_ns for path in root.rglob("*")}
        job = job_in(runner, root, {}, "test_it.py")
        assert [each.outcome for each in surveyed(runner, job).values()] == ["passed"] * 9
        assert trial(runner, job).compiled.ended == "finished"
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert not mark.exists()
    assert {path: path.lstat().st_ctime_ns for path in root.rglob("*")} == before


@pytest.mark.parametrize(
    ("test", "line", "obstacle"),
    [
        ("test_it.py", "from shelf import _fast", "needs build shelf._fast"),
        ("test_it.py", "import jax", "missing package jax"),
        ("test_it.py::test_other", "", "no such test"),
    ],
)
def test_what_cannot_run_is_no_failure(runner, tmp_path, test, line, obstacle):
    files = {"setup.py": "setup(ext_modules=found())", "test_it.py": f"{line}\ndef test_it(): pass"}
    seen = trial(runner, job_in(runner, tmp_path, SHELF | files, test))
    assert str(obstacle_to_test(seen)).startswith(obstacle)


def test_a_fork_gets_the_later_dependency_that_the_project_needs(runner, tmp_path):
    script = """
        import torch
        from typing_extensions import Sentinel

        torch.compile(lambda x: print(x), fullgraph=True, backend="eager")(torch.ones(1))
    """
    job = job_in(
        runner, tmp_path, {"run/it.py": script}, "run/it.py", requirements=["typing-extensions>=4.14"]
    )
    experiment = Experiment(job.snippet, {}, cell_for(job, runner, "2.6.0"), test=job.test)
    result = runner.observe(experiment, lambda work: None)
    error = result.observation.compiled.error
    assert (result.fresh, error.type, error.place.package) == (False, "Unsupported", None)


def test_a_child_process_gives_the_failure_and_takes_the_override(runner, tmp_path):
    files = {
        "train.py": "import sys, shelf.rows\nassert sys.argv[1:] == ['a b']\nshelf.rows.check()",
        "launch.py": "import subprocess, sys\nsubprocess.check_call(['python', 'train.py', sys.argv[1]])",
    }
    job = job_in(runner, tmp_path, SHELF | files, "launch.py 'a b'")
    error = trial(runner, job).compiled.error
    assert (error.type, error.place.package, error.place.function) == ("Unsupported", "shelf", "full")
    assert trial(runner, job, Override(arguments={"fullgraph": False})).compiled.ended == "finished"


def test_scrub_names_the_test_that_a_release_breaks(tmp_path):
    files = {
        "tests/test_rows.py": """
            import torch, shelf.rows

            doubled = torch.compile(lambda x: x * 2, backend="eager")

            def test_full(): shelf.rows.check()
            def test_doubles(): doubled(torch.ones(1))
            def test_from_the_cache(): doubled(torch.ones(1))
            def test_compiles_nothing(): pass
        """
    }
    root, junit = write_checkout(tmp_path / "shelf", SHELF | files), tmp_path / "junit.xml"
    flags = ["--versions", "torch=2.5.1,2.6.0", "--json", "--exit-code", "--junit", str(junit)]
    command = [sys.executable, "-m", "bot.cli", "scrub", str(root / "tests"), "--project", str(root), *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 3, done.stderr
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(line["test"], line["group"], line["newest"], line["first_bad"]) for line in lines] == [
        ("tests/test_rows.py::test_full", "breaks", "bad", "2.6.0"),
        ("tests/test_rows.py::test_doubles", "passes", "good", None),
        ("tests/test_rows.py::test_from_the_cache", "passes", "good", None),
    ]
    assert (lines[0]["layer"], lines[0]["traced_package"]) == ("dynamo", "shelf")
    assert "pass `fullgraph=False`" in [each["title"] for each in lines[0]["workarounds"] if each["verified"]]
    assert 'failures="1"' in junit.read_text()
