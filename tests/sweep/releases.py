"""An executor whose index gains versions as a test goes on."""

from dataclasses import replace

from testkit.fake_executor import FakeExecutor, error, failing, passing, releases
from workers.schema.channels import commit_version
from workers.schema.observation import Observation
from workers.sweep.shared_executor import CANARY, Uninstallable

BUG = failing(error(message="call_method add"))
MARKS = {
    "+": passing(),
    "x": BUG,
    "?": failing(error(user_line=3, message="something else")),
    "!": BUG,  # and so does the canary
    "-": Observation(not_run="not-installed"),
}


class Index(FakeExecutor):
    """An index of torch's versions, each followed by a mark, as in '2.5.1x 2.6.0+'.

    `+` passes, `x` has the bug, `?` has another bug, `!` fails every script, and `-` can't be installed.
    """

    def __init__(self, history, **offered):
        super().__init__(self.by_mark, **offered)
        self.marks, self.main = {}, []
        self.nightlies = lambda: releases([each for each in self.marks if "dev" in each])
        self.publish(history)

    def publish(self, history):
        self.marks |= {word[:-1]: word[-1] for word in history.split()}
        self.offered["torch"] = releases(sorted(each for each in self.marks if "dev" not in each))
        self.experiments.clear()

    def by_mark(self, experiment):
        mark = self.marks[experiment.cell.packages["torch"]]
        return MARKS["+" if is_canary(experiment) and mark in "x?" else mark]

    def observe(self, experiment, on_work):
        result = super().observe(experiment, on_work)
        return Uninstallable(result.observation, 0) if result.observation.not_run else result

    def commits(self, package, release):
        return [
            replace(release, version=commit_version(release.version, commit, depth))
            for depth, commit in enumerate(self.main)
        ]

    def prepare_for(self, matrix):
        pass

    @property
    def tried(self):
        return [each.cell.packages["torch"] for each in self.experiments if not is_canary(each)]


def is_canary(experiment):
    return experiment.script == CANARY.format(device="cpu")
