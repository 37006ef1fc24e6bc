"""Checks what a pull request or a release candidate does to each of many stored scripts."""

import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain

from workers.environments.mirror import GitError, Mirror
from workers.follow_ups.cause.definitions import SourceFile
from workers.follow_ups.git_history import head_and_base
from workers.follow_ups.overlays import Overlay, run_unrecorded, wheel_files
from workers.follow_ups.pull_requests import (
    EffectFields,
    effect_of,
    first_that_starts,
    is_named,
    overlays_for,
)
from workers.schema.follow_up import EmptyStepError, PullRequest, PullRequestAnswer
from workers.schema.triage import Cell
from workers.search.resume import ResumedInvestigation, with_inductor_ready

HUNK = re.compile(r"^@@ -(\d+)(?:,(\d+))? .*\n((?:[-+\\].*\n)*)", re.MULTILINE)
# Outside a function, these lines of a diff have no effect until a changed function uses them.
INERT = re.compile(r"[-+](\s.*|#.*|[)\]].*|(import|from|def|class) .*|)|\\.*")


@dataclass
class FileChange:
    """What a pull request changes in one file."""

    file: str  # its path in site-packages
    text: str  # its text on the base commit
    functions: set[str] = field(default_factory=set)
    is_outside_functions: bool = False  # such as a new method or an import
    runs_at_import: bool = False  # such as a constant, a registration, or a file that is not Python


class PullRequestCheck:
    """Runs stored scripts on one pull request. It is fetched once, so a later push doesn't mix results."""

    def __init__(self, asked: PullRequest, mirrors: Mapping[str, Mirror]) -> None:
        self._asked = asked
        name = (asked.repository or "").lower()
        self._mirror = next((mirror for mirror in mirrors.values() if is_named(mirror, name)), None)
        self._lock = threading.Lock()
        self._fetched: tuple[str, str, list[FileChange]] | None = None

    def answer_for(self, repro: ResumedInvestigation) -> PullRequestAnswer:
        """Return what the pull request does to one script: `untouched` if that runs no changed code."""
        answer, mirror = PullRequestAnswer(asked=self._asked, effect="no-answer"), self._mirror
        if not mirror:
            return answer.model_copy(update={"reason": "the runner was not given this repository"})
        if mirror.package not in repro.baseline.packages:
            return answer.model_copy(update={"effect": "untouched"})
        try:
            head, base, changes = self._fetch(mirror)
            answer = answer.model_copy(update={"head": head, "base": base})
            overlays = overlays_for(with_inductor_ready(repro), mirror, base, head)
            if not _runs_changed_code(first := next(overlays), base, changes):
                return answer.model_copy(update={"effect": "untouched"})
            overlay = first_that_starts(chain([first], overlays), base, head)
            answer = answer.model_copy(update={"cell": overlay.under})
            # Drop the error: it may quote a script that the pull request's readers are not allowed to see.
            return answer.model_copy(update=_effect(overlay, base, head) | {"error": None})
        except (GitError, EmptyStepError) as error:
            return answer.model_copy(update={"reason": str(error)})

    def _fetch(self, mirror: Mirror) -> tuple[str, str, list[FileChange]]:
        with self._lock:
            if not self._fetched:
                head, base = head_and_base(mirror, self._asked.number)
                self._fetched = head, base, file_changes(mirror, base, head)
            return self._fetched


class _ReleaseOverlay(Overlay):
    """An overlay that takes published versions in place of commits."""

    def cell(self, commit: str) -> Cell:
        return self.under.with_release(self.package, commit)


def candidate_effect(repro: ResumedInvestigation, package: str, release: str, candidate: str) -> EffectFields:
    """Return what a release candidate does to one script, compared with the release before it."""
    if package not in repro.baseline.packages:
        return {"effect": "untouched"}
    overlay = _ReleaseOverlay(with_inductor_ready(repro), package, repro.baseline)
    overlay.start(release, candidate)
    try:
        return _effect(overlay, release, candidate)
    except EmptyStepError as error:
        return {"effect": "no-answer", "reason": str(error)}


def _effect(overlay: Overlay, base: str, head: str) -> EffectFields:
    """Return `effect_of`, but if only the base passes, `breaks`, or `no-answer` if the head is unjudged."""
    found = effect_of(overlay, base, head)
    if found["effect"] != "base-passes" or overlay.outcome(head) == "good":
        return found
    if overlay.trials(head).judge.failures(overlay.observe(head)):
        return {"effect": "breaks"}
    return {"effect": "no-answer", "reason": "the script passes before it, and could not be judged with it"}


def file_changes(mirror: Mirror, base: str, head: str) -> list[FileChange]:
    """Return what changes in each of the package's files. The head is untrusted, so it is never parsed."""
    in_package = re.compile(rf"(?:src/)?({mirror.package}/.*)(?<!\.md)(?<!\.pyi)", re.DOTALL)
    changes = []
    for match in filter(None, map(in_package.fullmatch, mirror.changed_files(base, head))):
        path, file = match[0], match[1]
        is_python = path.endswith(".py")
        change = FileChange(
            file, mirror.file_at(base, path) if is_python else "", runs_at_import=not is_python
        )
        if change.text:
            _read_diff(change, mirror.git("diff-tree", "--patch", "--unified=0", base, head, "--", path))
        changes.append(change)
    return changes


def _read_diff(change: FileChange, diff: str) -> None:
    """Record in `change` which functions the diff touches, and whether it touches code outside them."""
    functions = [each for each in SourceFile(change.text).definitions.values() if each.kind == "function"]
    for first, count, lines in HUNK.findall(diff):
        start = int(first)
        end = start + max(1, int(count or 1)) - 1
        touched = [each for each in functions if each.start < end and start <= each.end]
        change.functions |= {each.name for each in touched}
        # Lines that are added after a function's last line may lie outside that function.
        reach = end + 1 if count == "0" else end
        if not any(each.start < start and reach <= each.end for each in touched):
            change.is_outside_functions = True
            if not (functions and all(map(INERT.fullmatch, lines.splitlines()))):
                change.runs_at_import = True


def _runs_changed_code(overlay: Overlay, base: str, changes: list[FileChange]) -> bool:
    """Return whether the script may reach the changes, judged by one run with coverage on the base.

    It does if it enters a changed function, or runs any line of a file that changed outside its functions.
    The answer is also yes if a change takes effect at import, or if the run left no coverage.
    """
    if not changes:
        return False
    if any(change.runs_at_import for change in changes):
        return True
    repro, cell = overlay.repro, overlay.cell(base)
    coverage = run_unrecorded(repro.trials, cell, covers=overlay.package, fresh=False).observation.coverage
    if not coverage:
        return True
    executed = [change for change in changes if coverage.get(change.file)]
    texts = [change.text for change in executed]
    if overlay.package == "torch":  # the wheel's files ran, and their line numbers differ from the base's
        texts = wheel_files(cell, repro, [change.file for change in executed])
    for change, text in zip(executed, texts, strict=True):
        changed = [each for each in SourceFile(text).definitions.values() if each.name in change.functions]
        changed_lines = {line for each in changed for line in each.body_lines}
        if change.is_outside_functions or changed_lines & coverage[change.file].keys():
            return True
    return False
