"""Runs the repro on a pull request's head and on its base. Its code is only ever laid into a sandbox.

Whether a script executes code that a pull request changes.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from workers.environments.mirror import GitError, Mirror
from workers.environments.packages import HOMES, LIBRARIES
from workers.follow_ups.cause.definitions import Definition, SourceFile
from workers.follow_ups.git_history import head_and_base
from workers.follow_ups.hotpatch import Hotpatch, wheel_files, wheels_near
from workers.follow_ups.overlays import Overlay
from workers.schema.follow_up import EmptyStepError, PullRequest, PullRequestAnswer
from workers.script.substitutes import missing_package
from workers.search.boundaries import cannot_start
from workers.search.resume import ResumedInvestigation
from workers.verdict.failure import Failure, is_runner_trouble
from workers.verdict.same_failure import is_unmoved

ERROR_LENGTH = 300
EFFECTS = {
    ("bad", "good"): "fixes",
    ("bad", "bad"): "nothing",
    ("good", "bad"): "brings",
    ("good", "good"): "base-passes",
    ("good", "other"): "base-passes",
}


def try_pull_request(
    asked: PullRequest, repro: ResumedInvestigation, mirrors: Mapping[str, Mirror]
) -> PullRequestAnswer:
    answer = PullRequestAnswer(asked=asked, effect="no-answer")
    try:
        mirror = _mirror_for(asked, repro, mirrors)
        home = asked.repository if "/" in (asked.repository or "") else mirror.home
        head, base = head_and_base(mirror, asked.number)
        answer = answer.model_copy(update={"repository": home, "head": head, "base": base})
        overlay = first_that_starts(overlays_for(repro, mirror, base, head), base, head)
        answer = answer.model_copy(update={"cell": overlay.under})
        return answer.model_copy(update=effect_of(overlay, base, head))
    except (GitError, EmptyStepError) as error:
        return answer.model_copy(update={"reason": str(error)})


def overlays_for(repro: ResumedInvestigation, mirror: Mirror, base: str, head: str) -> Iterator[Overlay]:
    """At least one, the best first. Raises EmptyStepError."""
    if mirror.package != "torch":
        yield from _overlays(repro, mirror, base)
        return
    patch = Hotpatch.of_pull_request(mirror, base, head)
    overlays = filter(None, (patch.laid_over(cell, repro) for cell in wheels_near(base, mirror, repro)))
    if not (first := next(overlays, None)):
        raise EmptyStepError("its changes conflict with each wheel of torch that is near its base")
    yield first
    yield from overlays


def first_that_starts(overlays: Iterable[Overlay], base: str, head: str) -> Overlay:
    """Or else the last."""
    for overlay in overlays:
        overlay.start(base, head)
        if not cannot_start(overlay.observe(base)):
            break
    return overlay


def effect_of(overlay: Overlay, base: str, head: str) -> dict[str, str | None]:
    outcomes = overlay.outcome(base), overlay.outcome(head)
    if outcomes[0] == "other":
        raise EmptyStepError("on its base the script neither passes nor shows this bug")
    if not overlay.are_confirmed(base, head):
        raise EmptyStepError("repeats of a trial disagreed")
    seen, judge = overlay.observe(head), overlay.repro.trials.judge
    before, after = judge.bug_in(overlay.observe(base)), judge.bug_in(seen)
    # One of two faults in a function may be fixed, which leaves the same bug at another line.
    if before and after and not is_unmoved(before, after):
        return {"effect": "changes-error", "error": _headline(after)}
    if outcomes in EFFECTS:
        return {"effect": EFFECTS[outcomes]}
    if failures := judge.failures(seen):
        return {"effect": "changes-error", "error": _headline(failures[0])}
    error = seen.eager.error if seen.eager else None
    if error and not (is_runner_trouble(error) or missing_package(seen.eager)):
        return {"effect": "changes-error", "error": _headline(Failure("error", "", error))}
    words = _headline(Failure("error", "", error)) if error else str(judge.outcome(seen)[1])
    return {"reason": "its head could not be judged here", "error": words[:ERROR_LENGTH]}


def _headline(failure: Failure) -> str:
    error = failure.error
    words = f"{error.type}: {error.message}" if error else f"{failure.kind}: {failure.evidence}"
    where = f"at {error.library_code}, " if error and error.library_code else ""
    return (where + words.strip().partition("\n")[0])[:ERROR_LENGTH]


def _mirror_for(asked: PullRequest, repro: ResumedInvestigation, mirrors: Mapping[str, Mirror]) -> Mirror:
    name = (asked.repository or "").lower()
    used = [package for package in LIBRARIES if package in repro.baseline.packages]
    if name:
        fitting = [mirror for mirror in mirrors.values() if is_named(mirror, name)]
    else:
        fitting = [mirrors[package] for package in used if package in mirrors]
        fitting = fitting or [mirror for mirror in mirrors.values() if mirror.package == "torch"]
    if not fitting:
        raise EmptyStepError("the runner was not given that repository")
    if len(fitting) > 1:
        raise EmptyStepError(
            f"it could be of several repositories: write {fitting[0].package}#{asked.number}"
        )
    if fitting[0].package not in repro.baseline.packages:
        raise EmptyStepError(f"the script doesn't use {fitting[0].package}")
    return fitting[0]


def is_named(mirror: Mirror, name: str) -> bool:
    """A fork numbers its own pull requests. Only a copy that isn't on GitHub may be anyone's."""
    short_names = mirror.package, HOMES[mirror.package].partition("/")[2]
    if mirror.github_name:
        return name in (*short_names, mirror.github_name.lower())
    return name.rpartition("/")[2] in short_names


def _overlays(repro: ResumedInvestigation, mirror: Mirror, base: str) -> Iterator[Overlay]:
    """The environment of the report; then, as the base may be years later, that of its own date."""
    package, baseline = mirror.package, repro.baseline
    yield Overlay(repro, package, baseline)
    plan = repro.plan.varying(package, baseline)
    date = mirror.date_of(base)
    release = next(
        (release for release in plan.releases if release.date and release.date >= date), plan.releases[-1]
    )
    yield Overlay(repro, package, plan.dated_cell(release.version, baseline.python))


HUNK = re.compile(r"^@@ -(\d+)(?:,(\d+))? .*\n((?:[-+\\].*\n)*)", re.MULTILINE)
# Outside a function, these lines do nothing until a changed function uses them.
INERT = re.compile(r"[-+](\s.*|#.*|[)\]].*|(import|from|def|class) .*|)|\\.*")


@dataclass(frozen=True)
class FileChange:
    file: str  # from site-packages
    text: str  # on the base
    functions: frozenset[str] = frozenset()
    is_outside_functions: bool = False  # a new method, say, or an import
    runs_at_import: bool = False  # a constant, a registration, or a file that is not Python


def file_changes(mirror: Mirror, base: str, head: str) -> list[FileChange]:
    """Of the package's own files. Only the base's text is parsed, as the head's is a stranger's."""
    inside = re.compile(rf"(?:src/)?({mirror.package}/.*)(?<!\.md)(?<!\.pyi)", re.DOTALL)
    changes = []
    for path in filter(None, map(inside.fullmatch, mirror.changed_files(base, head))):
        source = SourceFile(mirror.file_at(base, path[0]) if path[0].endswith(".py") else "")
        change = FileChange(path[1], source.text, runs_at_import=not path[0].endswith(".py"))
        functions = [each for each in source.definitions.values() if each.kind == "function"]
        diff = (
            mirror.git("diff-tree", "--patch", "--unified=0", base, head, "--", path[0])
            if source.text
            else ""
        )
        for first, count, lines in HUNK.findall(diff):
            start, end = int(first), int(first) + max(1, int(count or 1)) - 1
            touched = [each for each in functions if each.start < end and start <= each.end]
            change = replace(change, functions=change.functions | {each.name for each in touched})
            # Lines that are added after a function's last one may be its own, or may be the next thing.
            if not any(each.start < start and end < each.end + (count != "0") for each in touched):
                is_inert = all(map(INERT.fullmatch, lines.splitlines())) and bool(functions)
                change = replace(
                    change, is_outside_functions=True, runs_at_import=change.runs_at_import or not is_inert
                )
        changes.append(change)
    return changes


def is_touched(overlay: Overlay, base: str, changes: list[FileChange]) -> bool:
    """True also where that can't be told, as after a crash."""
    if not changes or any(change.runs_at_import for change in changes):
        return bool(changes)
    repro, cell = overlay.repro, overlay.cell(base)
    experiment = replace(
        repro.trials.experiment(cell, None, repro.trials.rate.seeds[0]), covers=overlay.package
    )
    coverage = repro.trials.pool.executor.observe(
        replace(experiment, fresh=False), lambda _: None
    ).observation.coverage
    ran = [change for change in changes if coverage.get(change.file)]
    is_torch = overlay.package == "torch"  # which ran as its wheel has it, with other line numbers
    texts = wheel_files(cell, repro, [each.file for each in ran]) if is_torch else [each.text for each in ran]

    def has_run(change: FileChange, definition: Definition) -> bool:
        return definition.name in change.functions and not coverage[change.file].keys().isdisjoint(
            definition.body_lines
        )

    return not coverage or any(
        change.is_outside_functions
        or any(has_run(change, each) for each in SourceFile(text).definitions.values())
        for change, text in zip(ran, texts, strict=True)
    )
