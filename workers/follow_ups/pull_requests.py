"""Runs a script on a pull request's base and head. The pull request's code only ever runs in the sandbox."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TypedDict

from workers.environments.mirror import GitError, Mirror
from workers.environments.packages import HOMES, LIBRARIES
from workers.follow_ups.git_history import head_and_base
from workers.follow_ups.overlays import Hotpatch, Overlay, wheels_near
from workers.schema.follow_up import Effect, EmptyStepError, PullRequest, PullRequestAnswer
from workers.schema.triage import Outcome
from workers.script.substitutes import missing_package
from workers.search.boundaries import cannot_start
from workers.search.resume import ResumedInvestigation
from workers.verdict.failure import Failure, is_runner_trouble
from workers.verdict.same_failure import is_unmoved

ERROR_LENGTH = 300
EFFECTS: dict[tuple[Outcome, Outcome], Effect] = {  # by the outcomes on the base and on the head
    ("bad", "good"): "fixes",
    ("bad", "bad"): "nothing",
    ("good", "bad"): "brings",
    ("good", "good"): "base-passes",
    ("good", "other"): "base-passes",
}


class EffectFields(TypedDict, total=False):
    """The fields of a PullRequestAnswer that say what a change does to a script."""

    effect: Effect
    reason: str
    error: str | None


def try_pull_request(
    asked: PullRequest, repro: ResumedInvestigation, mirrors: Mapping[str, Mirror]
) -> PullRequestAnswer:
    """Return what a pull request does to the issue's script, or why that could not be found out."""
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
    """Yield the environments to try a pull request in, best first. Raise EmptyStepError if there is none."""
    if mirror.package != "torch":
        yield from _library_overlays(repro, mirror, base)
        return
    patch = Hotpatch.of_pull_request(mirror, base, head)
    overlays = filter(None, (patch.laid_over(cell, repro) for cell in wheels_near(base, mirror, repro)))
    if not (first := next(overlays, None)):
        raise EmptyStepError("its changes conflict with each wheel of torch that is near its base")
    yield first
    yield from overlays


def first_that_starts(overlays: Iterable[Overlay], base: str, head: str) -> Overlay:
    """Return the first overlay in which the script can start on the base commit, or else the last one."""
    for overlay in overlays:
        overlay.start(base, head)
        if not cannot_start(overlay.observe(base)):
            break
    return overlay


def effect_of(overlay: Overlay, base: str, head: str) -> EffectFields:
    """Run the script on both commits and return what the change does to it. May raise EmptyStepError."""
    outcomes = overlay.outcome(base), overlay.outcome(head)
    if outcomes[0] == "other":
        raise EmptyStepError("on its base the script neither passes nor shows this bug")
    if not overlay.are_confirmed(base, head):
        raise EmptyStepError("repeats of a trial disagreed")
    seen, judge = overlay.observe(head), overlay.repro.trials.judge
    before, after = judge.bug_in(overlay.observe(base)), judge.bug_in(seen)
    # If only one of two faults in a function is fixed, the same bug shows at another line.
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
    return {
        "effect": "no-answer",
        "reason": "its head could not be judged here",
        "error": words[:ERROR_LENGTH],
    }


def _headline(failure: Failure) -> str:
    error = failure.error
    words = f"{error.type}: {error.message}" if error else f"{failure.kind}: {failure.evidence}"
    where = f"at {error.library_code}, " if error and error.library_code else ""
    return (where + words.strip().partition("\n")[0])[:ERROR_LENGTH]


def _mirror_for(asked: PullRequest, repro: ResumedInvestigation, mirrors: Mapping[str, Mirror]) -> Mirror:
    name = (asked.repository or "").lower()
    used = [package for package in LIBRARIES if package in repro.baseline.packages]
    if name:
        matching = [mirror for mirror in mirrors.values() if is_named(mirror, name)]
    else:
        matching = [mirrors[package] for package in used if package in mirrors]
        matching = matching or [mirror for mirror in mirrors.values() if mirror.package == "torch"]
    if not matching:
        raise EmptyStepError("the runner was not given that repository")
    if len(matching) > 1:
        raise EmptyStepError(
            f"several repositories could be meant: write {matching[0].package}#{asked.number}"
        )
    if matching[0].package not in repro.baseline.packages:
        raise EmptyStepError(f"the script doesn't use {matching[0].package}")
    return matching[0]


def is_named(mirror: Mirror, name: str) -> bool:
    """Return whether `name`, a lower-case package, repository or owner/repository, means this mirror."""
    short_names = mirror.package, HOMES[mirror.package].partition("/")[2]
    if mirror.github_name:  # the owner must match, because a fork numbers its own pull requests
        return name in (*short_names, mirror.github_name.lower())
    return name.rpartition("/")[2] in short_names


def _library_overlays(repro: ResumedInvestigation, mirror: Mirror, base: str) -> Iterator[Overlay]:
    """Yield the issue's environment, then one from the base commit's date, which may be years later."""
    package, baseline = mirror.package, repro.baseline
    yield Overlay(repro, package, baseline)
    plan = repro.plan.varying(package, baseline)
    date = mirror.date_of(base)
    release = next((each for each in plan.releases if each.date and each.date >= date), plan.releases[-1])
    yield Overlay(repro, package, plan.dated_cell(release.version, baseline.python))
