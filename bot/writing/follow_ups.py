"""What the follow-ups have found: the cause, commits, pull requests, duplicates and the minimal script.

The definitions that broke or fixed a script, and the patch that they make.
"""

import re
from itertools import groupby

from bot.writing.markdown import block, folded, span
from workers.schema.follow_up import (
    Bisection,
    Cause,
    CauseSearch,
    Commit,
    DefinitionName,
    Duplicate,
    FollowUpResult,
    MinimisedScript,
    PullRequestAnswer,
    Suspect,
)
from workers.schema.triage import Cell, Findings

MOST_NAMED = 4
HOW_TO_APPLY = "The script passes with it. Save it, and run `patch -p1 < FILE` in site-packages."
FOLD_LENGTH = 400  # of all but its patch


def cause_lines(followed: FollowUpResult) -> list[str]:
    found = {"broke": followed.cause, "fixed": followed.fix}
    return [
        _found(cause, search) if (cause := found[search.change]) else _not_found(search)
        for search in followed.cause_searches
    ]


def patch_title(cause: Cause) -> str:
    return f"A patch for {cause.package} {cause.bad}, from {cause.good}"


def patch_folds(followed: FollowUpResult, room: int) -> list[str]:
    """A patch is shown whole or not at all, as a cut one would not apply."""
    folds = []
    for cause in followed.causes:
        if len(cause.patch) + FOLD_LENGTH <= room:
            folds.append(folded(patch_title(cause), HOW_TO_APPLY, block(cause.patch, room, "diff")))
            room -= len(folds[-1])
        else:
            folds.append(
                f"{patch_title(cause)}, is too long for a comment. The issue's page and the JSON have it."
            )
    return folds


def _found(cause: Cause, search: CauseSearch) -> str:
    names = _names(cause.definitions, len(cause.definitions))
    if cause.compiles_less:
        return (
            f"**Avoided with** {names} of {cause.package} {cause.good} (verified). "
            "That compiles less of the script, so it may only hide the bug."
        )
    opening = "Caused by" if search.change == "broke" else "Fixed by"
    return f"**{opening}** the change to {names} (verified{' both ways' if cause.both_ways else ''})."


def _not_found(search: CauseSearch) -> str:
    sought = "cause" if search.change == "broke" else "fix"
    ending = "" if search.is_complete else " in the time allowed"
    older, newer = (search.good, search.bad) if search.change == "broke" else (search.bad, search.good)
    text = (
        f"**The {sought} was not found** in the code between {search.package} {older} and {newer}{ending}. "
        f"The script runs {search.candidates} changed definitions"
    )
    if not search.ruled_out:
        return f"{text}, and none was ruled out."
    return f"{text}. Taken alone, these don't cure it: {_names(search.ruled_out, search.ruled_out_count)}."


def _names(definitions: list[DefinitionName], count: int) -> str:
    shown = definitions[:MOST_NAMED]
    by_file = [
        f"{', '.join(span(each.name, 80) for each in group)} in {span(file, 120)}"
        for file, group in groupby(shown, key=lambda definition: definition.file)
    ]
    return "; ".join(by_file) + (f", and {count - len(shown)} more" if count > len(shown) else "")


CODE_LENGTH = 6_000
MOST_PLACES = 3
ISSUE = re.compile(r"(?P<repository>[\w.-]+/[\w.-]+)#\d+", re.ASCII)
EFFECTS = {
    "fixes": "**fixes it**: the script fails on its base and passes on its head",
    "changes-error": "**changes the error**: the bug shows on its base, and its head gives",
    "nothing": "**does nothing for it**: the script fails alike on its base and its head",
    "brings": "**brings the bug**: the script passes on its base and fails on its head",
    "base-passes": "**isn't needed for it**: the script passes on its base already",
}
EMPTY_STEPS = {
    "duplicates": "No duplicate",
    "cause": "No cause",
    "suspects": "No suspects",
    "commit": "No commit",
    "minimise": "No minimal script",
    "upstream": "No draft for PyTorch",
}
UNTRIED = "is outside the matrix here, and untested"
RESULTS = {True: "works here too", False: "doesn't help here", None: "gives no answer here"}


def follow_up_paragraphs(followed: FollowUpResult, source: str) -> list[str]:
    lines = [
        *([_duplicates(followed.duplicates, source)] if followed.duplicates else []),
        *cause_lines(followed),
        *map(_bisection, followed.bisections),
        *map(_pull_request, followed.pull_requests),
        *([_shrinking(followed.shrinking)] if followed.shrinking else []),
        *(f"**{EMPTY_STEPS[step]}**: {reason}." for step, reason in followed.empty_steps.items()),
    ]
    return list(filter(None, ["  \n".join(lines), _suspects(followed.suspects)]))


def minimal_folds(findings: Findings, followed: FollowUpResult) -> list[str]:
    if not followed.minimal:
        return []
    stand_ins = "It was run with stand-ins for its models." if findings.models in ("tiny", "meta") else ""
    test = [] if followed.minimal_test is None else [block(followed.minimal_test, CODE_LENGTH, "python")]
    passes = (
        "as the script does" if followed.shrinking and followed.shrinking.passes_on else "only uncompiled"
    )
    told = f"As a pytest test, seen to fail, and to pass {passes}:"
    return [
        folded(
            "The minimal script, and a test" if test else "The minimal script",
            stand_ins,
            block(followed.minimal, CODE_LENGTH, "python"),
            told if test else "No test that was made of it behaved as it does, so none is offered.",
            *test,
        )
    ]


def _duplicates(duplicates: list[Duplicate], source: str) -> str:
    *others, last = (issue_reference(duplicate.source, source) for duplicate in duplicates)
    names = f"{', '.join(others)} and {last}" if others else last
    workarounds = dict.fromkeys(
        workaround for duplicate in duplicates for workaround in duplicate.workarounds
    )
    tried = [
        f"{span(workaround.title)} {RESULTS[workaround.works] if workaround.is_tried else UNTRIED}"
        for workaround in workarounds
    ]
    fixes = f" What worked there: {'; '.join(tried)}." if tried else ""
    return f"**Likely the same as** {names}: the same failure, and the same boundary.{fixes}"


def issue_reference(name: str, seen_from: str) -> str:
    theirs, ours = ISSUE.fullmatch(name), ISSUE.fullmatch(seen_from)
    if theirs and ours and theirs["repository"].lower() == ours["repository"].lower():
        return name.removeprefix(theirs["repository"])
    return name if theirs else span(name)


def _bisection(search: Bisection) -> str:
    package, repository = search.package, search.repository
    if search.commit:
        commit, number = search.commit, search.commit.pull_request
        opening, parent = ("Broken", "passes") if search.change == "broke" else ("Fixed", "fails")
        origin = f" from [pull request {number}]({_url(repository, 'pull', number)})" if number else ""
        proof = f"On its parent the script {parent}."
        if search.laid_over:
            proof = f"Tested on torch {search.laid_over}: without its change the script {parent}."
        named = f"{_link(repository, commit.hash)}{origin}: {span(commit.subject)}"
        return f"**{opening} by {package} commit** {named}. {proof}"
    subject = f"The commit that {search.change} it between {package} {search.older} and {search.newer}"
    if not search.among:
        return f"{subject} was not found: {search.reason}."
    listed = ", ".join(_link(repository, commit.hash) for commit in search.among)
    if more := search.among_count - len(search.among):
        listed += f" and {more} more"
    return f"{subject} is one of {listed}: {search.reason}."


def _pull_request(answer: PullRequestAnswer) -> str:
    repository, number = answer.repository, answer.asked.number
    if not (repository and answer.base and answer.head):
        return f"Pull request {span(str(answer.asked))} could not be tried: {answer.reason}."
    told = EFFECTS.get(answer.effect) or f"gives no answer: {answer.reason}" + (":" if answer.error else "")
    told += f" {span(answer.error, 300)}" if answer.error else ""
    where = f", each laid over {answer.cell}" if answer.cell else ""
    commits = f"Base {_link(repository, answer.base)}, head {_link(repository, answer.head)}{where}."
    return f"[Pull request {number}]({_url(repository, 'pull', number)}) {told}. {commits}"


def _shrinking(shrinking: MinimisedScript) -> str:
    cells = [*shrinking.fails_on, *shrinking.passes_on]
    fails, passes = (_releases(group, cells) for group in (shrinking.fails_on, shrinking.passes_on))
    return (
        f"**Minimal script**: {shrinking.lines_after} lines, from {shrinking.lines_before}. "
        f"It fails alike on {fails}" + (f", and passes on {passes}." if passes else ".")
    ) + ("" if shrinking.is_complete else " The time ran out before every cut was tried.")


def _releases(cells: list[Cell], among: list[Cell]) -> str:
    """Each by the packages that tell it from the others."""
    varied = {
        name for cell in among for name in cell.packages if cell.packages[name] != among[0].packages[name]
    }
    names = (
        " with ".join(
            f"{name} {version}" for name, version in cell.packages.items() if name in (varied or {"torch"})
        )
        for cell in cells
    )
    return " and ".join(names)


def _suspects(suspects: list[Suspect]) -> str:
    # No pull request is linked: that would leave a mention on each, for a guess.
    lines = [
        f"- {_described(suspect.repository, suspect)}: {', '.join(map(span, suspect.touches[:MOST_PLACES]))}"
        + (" (for the fix)" if suspect.change == "fixed" else "")
        for suspect in suspects
    ]
    opening = "**Suspects in torch** (untested), which change the suspected functions:"
    return "\n".join([opening, *lines]) if lines else ""


def _described(repository: str, commit: Commit) -> str:
    return f"{_link(repository, commit.hash)} {span(commit.subject, 120)}"


def _link(repository: str, commit: str) -> str:
    return f"[{commit[:10]}]({_url(repository, 'commit', commit)})"


def _url(repository: str, kind: str, name: str | int) -> str:
    return f"https://github.com/{repository}/{kind}/{name}"
