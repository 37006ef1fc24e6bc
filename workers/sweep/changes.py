"""One change to a package, a pull request or a release candidate, against many stored scripts."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain

from workers.environments.mirror import GitError, Mirror
from workers.follow_ups.git_history import head_and_base
from workers.follow_ups.overlays import Overlay
from workers.follow_ups.pull_requests import (
    FileChange,
    effect_of,
    file_changes,
    first_that_starts,
    is_named,
    is_touched,
    overlays_for,
)
from workers.schema.follow_up import EmptyStepError, PullRequest, PullRequestAnswer
from workers.schema.triage import Cell
from workers.search.resume import ResumedInvestigation


class PullRequestCheck:
    """All of its scripts meet the same head, whatever is pushed meanwhile."""

    def __init__(self, asked: PullRequest, mirrors: Mapping[str, Mirror]) -> None:
        self._asked = asked
        self._mirror = next(
            (m for m in mirrors.values() if is_named(m, (asked.repository or "").lower())), None
        )
        self._lock = threading.Lock()
        self._fetched: tuple[str, str, list[FileChange]] | None = None

    def answer_for(self, repro: ResumedInvestigation) -> PullRequestAnswer:
        answer, mirror = PullRequestAnswer(asked=self._asked, effect="no-answer"), self._mirror
        if not mirror:
            return answer.model_copy(update={"reason": "the runner was not given this repository"})
        untouched = {"effect": "untouched"}
        if mirror.package not in repro.baseline.packages:
            return answer.model_copy(update=untouched)
        try:
            head, base, changes = self._fetch(mirror)
            answer = answer.model_copy(update={"head": head, "base": base})
            overlays = overlays_for(_with_inductor_ready(repro), mirror, base, head)
            if not is_touched(first := next(overlays), base, changes):
                return answer.model_copy(update=untouched)
            overlay = first_that_starts(chain([first], overlays), base, head)
            answer = answer.model_copy(update={"cell": overlay.under})
            # The head's error may quote the script, which the pull request's readers may not see.
            return answer.model_copy(update=_effect(overlay, base, head) | {"error": None})
        except (GitError, EmptyStepError) as error:
            return answer.model_copy(update={"reason": str(error)})

    def _fetch(self, mirror: Mirror) -> tuple[str, str, list[FileChange]]:
        with self._lock:
            if not self._fetched:
                head, base = head_and_base(mirror, self._asked.number)
                self._fetched = head, base, file_changes(mirror, base, head)
            return self._fetched


@dataclass(frozen=True)
class _Releases(Overlay):
    def cell(self, commit: str) -> Cell:
        return self.under.with_release(self.package, commit)


def candidate_effect(
    repro: ResumedInvestigation, package: str, release: str, candidate: str
) -> dict[str, str | None]:
    """As a pull request's, with the release before it as the base."""
    if package not in repro.baseline.packages:
        return {"effect": "untouched"}
    overlay = _Releases(_with_inductor_ready(repro), package, repro.baseline)
    overlay.start(release, candidate)
    try:
        return {"effect": "no-answer"} | _effect(overlay, release, candidate)
    except EmptyStepError as error:
        return {"effect": "no-answer", "reason": str(error)}


def _effect(overlay: Overlay, base: str, head: str) -> dict[str, str | None]:
    """For one issue, a base that passes is all there is to say. Here it matters what the head does."""
    found = effect_of(overlay, base, head)
    if found.get("effect") != "base-passes" or overlay.outcome(head) == "good":
        return found
    if overlay.trials(head).judge.failures(overlay.observe(head)):
        return {"effect": "breaks"}
    return {"effect": "no-answer", "reason": "the script passes before it, and could not be judged with it"}


def _with_inductor_ready(repro: ResumedInvestigation) -> ResumedInvestigation:
    return replace(repro, trials=replace(repro.trials, failed_in_dynamo=None))
