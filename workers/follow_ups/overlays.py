"""Trials of a library's commits, each laid over an environment that is there already."""

import re
from dataclasses import dataclass

from workers.environments.mirror import Mirror
from workers.investigation.confirm import are_confirmed
from workers.investigation.resume import ResumedInvestigation
from workers.schema.channels import commit_version, release_under
from workers.schema.follow_up import Commit
from workers.schema.observation import Observation
from workers.schema.triage import Cell, Outcome

SUBJECT_LENGTH = 200
# As GitHub writes a squash and a merge, and as PyTorch's merge bot does.
PULL_REQUEST = re.compile(
    r"\A[^\n]*\(#(\d{1,9})\)|\AMerge pull request #(\d{1,9})|^Pull Request resolved: \S+/pull/(\d{1,9})",
    re.MULTILINE | re.ASCII,
)


@dataclass(frozen=True)
class Overlay:
    repro: ResumedInvestigation
    package: str
    under: Cell

    def cell(self, commit: str) -> Cell:
        release = release_under(self.under.packages[self.package])
        return self.under.with_release(self.package, commit_version(release, commit))

    def observe(self, commit: str) -> Observation:
        return self.repro.trials.observe(self.cell(commit))

    def outcome(self, commit: str) -> Outcome:
        return self.repro.trials.outcome(self.cell(commit))

    def start(self, *commits: str) -> None:
        for commit in commits:
            self.repro.trials.start(self.cell(commit))

    def are_confirmed(self, *commits: str) -> bool:
        return are_confirmed(self.repro.trials, *map(self.cell, commits))


def describe(mirror: Mirror, commit: str) -> Commit:
    message = mirror.git("log", "-1", "--format=%B", commit)
    named = PULL_REQUEST.search(message)
    return Commit(
        hash=commit,
        subject=message.strip().partition("\n")[0][:SUBJECT_LENGTH],
        pull_request=int(next(filter(None, named.groups()))) if named else None,
    )
