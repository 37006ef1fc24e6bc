"""Trials of a package's commits, each laid over an environment that is there already."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from workers.environments.mirror import Mirror
from workers.follow_ups.git_history import message_of, pull_request_of
from workers.schema.channels import commit_version, release_under
from workers.schema.follow_up import PATCHED, Commit
from workers.schema.observation import Observation
from workers.schema.triage import Cell, Outcome
from workers.search.confirm import are_confirmed
from workers.search.resume import ResumedInvestigation
from workers.search.trials import VariantTrials

SUBJECT_LENGTH = 200
Sources = Mapping[str, str]  # files' texts, by their paths from site-packages


@dataclass(frozen=True)
class Overlay:
    """A library's whole source takes the place of its release."""

    repro: ResumedInvestigation
    package: str
    under: Cell

    def cell(self, commit: str) -> Cell:
        release = release_under(self.under.packages[self.package])
        return self.under.with_release(self.package, commit_version(release, commit))

    def trials(self, commit: str) -> VariantTrials:
        return self.repro.trials

    def observe(self, commit: str) -> Observation:
        return self.trials(commit).observe(self.cell(commit))

    def outcome(self, commit: str) -> Outcome:
        return self.trials(commit).outcome(self.cell(commit))

    def start(self, *commits: str) -> None:
        for commit in commits:
            self.trials(commit).start(self.cell(commit))

    def are_confirmed(self, *commits: str) -> bool:
        return all(are_confirmed(self.trials(commit), self.cell(commit)) for commit in commits)


@dataclass(frozen=True)
class WheelOverlay(Overlay):
    """torch can't run from its source, so a commit stands for some of the wheel's files, changed."""

    sources: Mapping[str, Sources]  # by commit

    def cell(self, commit: str) -> Cell:
        return self.under

    def trials(self, commit: str) -> VariantTrials:
        return with_sources(self.repro.trials, self.sources[commit])


def with_sources(trials: VariantTrials, sources: Sources) -> VariantTrials:
    """Trials in fresh processes, in which these files take the place of the release's."""
    if not sources:
        return trials
    digest = hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:10]
    return replace(trials, form=replace(trials.form, name=f"{PATCHED} {digest}", sources=sources))


def describe(mirror: Mirror, commit: str) -> Commit:
    subject = message_of(mirror, commit).strip().partition("\n")[0]
    return Commit(hash=commit, subject=subject[:SUBJECT_LENGTH], pull_request=pull_request_of(mirror, commit))
