"""An executor that reads a repository's real checkouts, whose tests behave as their docstrings say."""

import ast
import itertools

from testkit.fake_executor import error
from tests.sweep.releases import Index
from workers.environments.disk_cache import GB, CacheDir
from workers.environments.projects import Projects
from workers.environments.repositories import Repositories
from workers.schema.observation import Observation, ReproducerRun, ResultOfTest, Run, RunOfTest, Survey
from workers.search.executor import TrialResult

FILE = "tests/test_model.py"
ERRORS = {
    "set": error(message="cannot trace set update"),
    "dict": error(chain=["KeyError"], message="no such lowering"),
    "private": error(stage="script", chain=["AttributeError"], message="no attribute helper", call=None),
    "broken": error(message="cannot trace print"),
    "flaky": error(message="lost a race"),
    "uncompiled": error(stage="script", chain=["ValueError"], message="bad shape", call=None),
}
BY_VERSION = ("set", "dict", "private")  # these fail on the versions marked x; the last even uncompiled


def file_with(**tests):
    """Return the files of a commit. Each test is given as name="a key of ERRORS", or name="passes"."""
    return {FILE: "".join(f"def test_{name}():\n    {word!r}\n\n\n" for name, word in tests.items())}


class ProjectIndex(Index):
    def __init__(self, history, folder, git_source):
        super().__init__(history)
        self.repositories = Repositories(CacheDir(folder, GB), git_source)
        self.projects = Projects(self.repositories.disk, None, self.repositories)
        self._runs = itertools.count()
        self._words = {}

    @property
    def surveys(self):
        return [each.cell.packages["torch"] for each in self.experiments if each.survey]

    def observe(self, experiment, on_work):
        if not experiment.test:
            return super().observe(experiment, on_work)
        with self.lock:
            self.experiments.append(experiment)
            errors = {
                test: self._error(word, experiment) for test, word in self._selected(experiment).items()
            }
            return TrialResult(self._observation(experiment, errors), 1.0, experiment.fresh)

    def _selected(self, experiment):
        project, only = experiment.test.project, experiment.survey and experiment.survey.only
        if project.commit not in self._words:
            with self.repositories.mirror(project.repository).checkout(project.commit) as folder:
                functions = ast.parse((folder / FILE).read_text()).body
            self._words[project.commit] = {
                f"{FILE}::{each.name}": ast.get_docstring(each) for each in functions
            }
        return {
            test: word
            for test, word in self._words[project.commit].items()
            if test.startswith(tuple(experiment.test.launch.pytest)) and (not only or test in only)
        }

    def _error(self, word, experiment):
        mark = self.marks[experiment.cell.packages["torch"]]
        arguments = experiment.override.arguments if experiment.override else {}
        if mark == "!":
            return ERRORS["broken"]
        if (word in BY_VERSION and mark != "x") or (word == "flaky" and next(self._runs) % 3):
            return None
        is_avoided = arguments.get("disable") or arguments.get("dynamic") is False
        return None if is_avoided and word != "private" else ERRORS.get(word)

    def _observation(self, experiment, errors):
        words = self._words[experiment.test.project.commit]
        if experiment.survey:
            results = [
                ResultOfTest(
                    id=test,
                    outcome="failed" if raised else "passed",
                    compiles=words[test] not in ("uncompiled", "plain"),
                    type=raised and raised.type,
                    message=raised.message if raised else "",
                )
                for test, raised in errors.items()
            ]
            return Observation(survey=Survey(results=results))
        raised = next(filter(None, errors.values()), None)
        if experiment.is_reproducer:
            return Observation(reproducer=ReproducerRun(exit_status=int(bool(raised))))
        is_disabled = experiment.override and experiment.override.arguments.get("disable")
        run = Run(
            ended="raised" if raised else "finished",
            error=raised,
            calls=1,
            graphs=0 if is_disabled else 1,
            backends=["inductor"],
        )
        return Observation(compiled=run, test=RunOfTest(is_changed=bool(experiment.override)))
