"""A torch of one file in a git repository, and an executor that runs it with any patch applied."""

import sys

from repro_templates.harness.patching import LAZY_ANNOTATIONS
from testkit.fake_executor import FakeExecutor, error, failing, job, passing, releases
from tests.follow_ups.repositories import followed
from workers.schema.observation import Frame

FILE = "torch/_dynamo/sets.py"
SOURCE = """\
LIMIT = {limit}


def prepare():
    return {prepare}


def unused():
    return {unused}


def update():
    size = prepare()
    first = {first}
    gap = 0
    more = 0
    return {update}


def trace():
    if update() > LIMIT:
        raise NotImplementedError("cannot trace this")
"""


class ToyTorch(FakeExecutor):
    def __init__(self, repository):
        super().__init__(self._run)
        self.repository, self.files = repository, {}
        self.values = {"limit": 5, "prepare": 0, "unused": 0, "first": 0, "update": "size"}
        self.nightlies = lambda: releases([each for each in self.files if "dev" in each])
        (repository.folder / FILE).parent.mkdir(parents=True)
        self.change()

    def change(self, message="Change it", more="", **values):
        self.values |= values | ({"more": more} if more else {})
        (self.repository.folder / FILE).write_text(SOURCE.format(**self.values) + self.values.get("more", ""))
        return self.repository.save(message)

    def release(self, version):
        self.files[version] = (self.repository.folder / FILE).read_text()
        self.offered["torch"] = releases(sorted(each for each in self.files if "dev" not in each))
        if "dev" not in version:
            self.repository.git("tag", f"v{version}")

    def follow(self, reported="2.5.0", address=None, seconds=600, **request):
        mirrors = {"torch": self.repository.mirror("torch", address)}
        return followed(job(reported), self, mirrors, seconds, **request)

    def source_of(self, package, version, file):
        return {FILE: self.files[version], "torch/__init__.py": "import sys\n"}.get(file)

    def _run(self, experiment):
        source = experiment.sources.get(FILE) or self.files[experiment.cell.packages["torch"]]
        names, lines = {}, {}

        def on_line(frame, event, argument):
            lines[frame.f_lineno] = len(lines)
            return on_line

        try:
            exec(compile(source, FILE, "exec"), names)
            for swap in experiment.swaps:
                exec(compile(swap.source, FILE, "exec", LAZY_ANNOTATIONS), names)
            sys.settrace(on_line)
            names["trace" if "def f(" in experiment.script else "prepare"]()
            seen = passing()
        except Exception as raised:
            is_the_bug = isinstance(raised, NotImplementedError)
            line = source.splitlines().index("    size = prepare()") + 1
            frames = [
                Frame(file="torch/../--output=x.py", line=1, function="f"),
                Frame(file=FILE, line=line, function="update"),
            ]
            seen = failing(
                error(frames=frames)
                if is_the_bug
                else error(chain=[type(raised).__name__], message=str(raised))
            )
        finally:
            sys.settrace(None)
        return seen.model_copy(update={"coverage": {FILE: lines} if experiment.covers == "torch" else {}})
