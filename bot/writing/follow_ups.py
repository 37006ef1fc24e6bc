"""Words what the follow-ups found: causes, patches, commits, duplicates and the minimal script."""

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
FOLD_OVERHEAD = 400  # the characters that a folded section adds around its patch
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
WORKAROUND_RESULTS = {True: "works here too", False: "doesn't help here", None: "gives no answer here"}


def follow_up_paragraphs(followed: FollowUpResult, source: str) -> list[str]:
    """Return the follow-ups' results as Markdown paragraphs. `source` names the issue that they are for."""
    lines = [
        *([_duplicates(followed.duplicates, source)] if followed.duplicates else []),
        *cause_lines(followed),
        *map(_bisection, followed.bisections),
        *map(_pull_request, followed.pull_requests),
        *([_minimised(followed.shrinking)] if followed.shrinking else []),
        *(f"**{EMPTY_STEPS[step]}**: {reason}." for step, reason in followed.empty_steps.items()),
    ]
    return list(filter(None, ["  \n".join(lines), _suspects(followed.suspects)]))


def cause_lines(followed: FollowUpResult) -> list[str]:
    """Return a line for each search for the changed functions or classes that broke or fixed the script."""
    found = {"broke": followed.cause, "fixed": followed.fix}
    return [
        _cause_found(cause, search) if (cause := found[search.change]) else _cause_not_found(search)
        for search in followed.cause_searches
    ]


def patch_title(cause: Cause) -> str:
    return f"A patch for {cause.package} {cause.bad}, from {cause.good}"


def patch_folds(followed: FollowUpResult, room: int) -> list[str]:
    """Return a folded section for each patch that fits in `room` characters, and a note for each other.

    A patch is never cut, because it would no longer apply.
    """
    folds = []
    for cause in followed.causes:
        if len(cause.patch) + FOLD_OVERHEAD <= room:
            folds.append(folded(patch_title(cause), HOW_TO_APPLY, block(cause.patch, room, "diff")))
            room -= len(folds[-1])
        else:
            folds.append(
                f"{patch_title(cause)}, is too long for a comment. The issue's page and the JSON have it."
            )
    return folds


def _cause_found(cause: Cause, search: CauseSearch) -> str:
    names = _definition_names(cause.definitions, len(cause.definitions))
    if cause.compiles_less:
        return (
            f"**Avoided with** {names} of {cause.package} {cause.good} (verified). "
            "That compiles less of the script, so it may only hide the bug."
        )
    opening = "Caused by" if search.change == "broke" else "Fixed by"
    return f"**{opening}** the change to {names} (verified{' both ways' if cause.both_ways else ''})."


def _cause_not_found(search: CauseSearch) -> str:
    sought = "cause" if search.change == "broke" else "fix"
    ending = "" if search.is_complete else " in the time allowed"
    older, newer = (search.good, search.bad) if search.change == "broke" else (search.bad, search.good)
    text = (
        f"**The {sought} was not found** in the code between {search.package} {older} and {newer}{ending}. "
        f"The script runs {search.candidates} changed definitions"
    )
    if not search.ruled_out:
        return f"{text}, and none was ruled out."
    ruled_out = _definition_names(search.ruled_out, search.ruled_out_count)
    return f"{text}. Taken alone, these don't cure it: {ruled_out}."


def _definition_names(definitions: list[DefinitionName], count: int) -> str:
    """List the first few definitions by file, and say how many more there are out of `count`."""
    shown = definitions[:MOST_NAMED]
    by_file = [
        f"{', '.join(span(each.name, 80) for each in group)} in {span(file, 120)}"
        for file, group in groupby(shown, key=lambda definition: definition.file)
    ]
    return "; ".join(by_file) + (f", and {count - len(shown)} more" if count > len(shown) else "")


def minimal_script_fold(findings: Findings, followed: FollowUpResult) -> str:
    """Return the folded section with the minimised script and its pytest test, or '' if there is none."""
    if not followed.minimal:
        return ""
    stand_ins = "It was run with stand-ins for its models." if findings.models in ("tiny", "meta") else ""
    script = block(followed.minimal, CODE_LENGTH, "python")
    if followed.minimal_test is None:
        no_test = "No pytest test is offered, because none behaved like this script."
        return folded("The minimal script", stand_ins, script, no_test)
    has_good_release = followed.shrinking and followed.shrinking.passes_on
    passes = "where the script passes" if has_good_release else "without torch.compile"
    caption = f"As a pytest test, which was seen to fail as the script does and to pass {passes}:"
    test = block(followed.minimal_test, CODE_LENGTH, "python")
    return folded("The minimal script, and a test", stand_ins, script, caption, test)


def _duplicates(duplicates: list[Duplicate], source: str) -> str:
    *others, last = (issue_reference(duplicate.source, source) for duplicate in duplicates)
    names = f"{', '.join(others)} and {last}" if others else last
    workarounds = dict.fromkeys(each for duplicate in duplicates for each in duplicate.workarounds)
    tried = [
        f"{span(workaround.title)} {WORKAROUND_RESULTS[workaround.works] if workaround.is_tried else UNTRIED}"
        for workaround in workarounds
    ]
    fixes = f" What worked there: {'; '.join(tried)}." if tried else ""
    return f"**Likely the same as** {names}: the same failure, and the same boundary.{fixes}"


def issue_reference(name: str, seen_from: str) -> str:
    """Return the GitHub reference to issue `name`: just `#123` if `seen_from` is in the same repository.

    A name that isn't of the form `owner/repo#123` is set as code.
    """
    target, here = ISSUE.fullmatch(name), ISSUE.fullmatch(seen_from)
    if target and here and target["repository"].lower() == here["repository"].lower():
        return name.removeprefix(target["repository"])
    return name if target else span(name)


def _bisection(search: Bisection) -> str:
    package, repository = search.package, search.repository
    if search.commit:
        opening, parent = ("Broken", "passes") if search.change == "broke" else ("Fixed", "fails")
        proof = f"On its parent the script {parent}."
        if search.laid_over:
            proof = f"Tested on torch {search.laid_over}: without its change the script {parent}."
        return f"**{opening} by {package} commit** {describe_commit(repository, search.commit)}. {proof}"
    subject = f"The commit that {search.change} it between {package} {search.older} and {search.newer}"
    if not search.among:
        return f"{subject} was not found: {search.reason}."
    listed = ", ".join(commit_link(repository, commit.hash) for commit in search.among)
    if more := search.among_count - len(search.among):
        listed += f" and {more} more"
    return f"{subject} is one of {listed}: {search.reason}."


def _pull_request(answer: PullRequestAnswer) -> str:
    repository, number = answer.repository, answer.asked.number
    if not (repository and answer.base and answer.head):
        return f"Pull request {span(str(answer.asked))} could not be tried: {answer.reason}."
    effect = EFFECTS.get(answer.effect, f"gives no answer: {answer.reason}")
    if answer.error:
        separator = " " if answer.effect in EFFECTS else ": "
        effect += separator + span(answer.error, 300)
    where = f", each laid over {answer.cell}" if answer.cell else ""
    commits = f"Base {commit_link(repository, answer.base)}, head {commit_link(repository, answer.head)}"
    return f"[Pull request {number}]({_pull_request_url(repository, number)}) {effect}. {commits}{where}."


def _minimised(script: MinimisedScript) -> str:
    cells = [*script.fails_on, *script.passes_on]
    text = f"**Minimal script**: {script.lines_after} lines of code, from {script.lines_before}. "
    text += f"It shows the same bug on {_releases(script.fails_on, cells)}"
    if script.passes_on:
        text += f", and passes on {_releases(script.passes_on, cells)}"
    return f"{text}." if script.is_complete else f"{text}. The time ran out before every cut was tried."


def _releases(cells: list[Cell], among: list[Cell]) -> str:
    """Name each environment by the packages whose versions vary in `among`, or by torch if none does."""
    varied = {
        name for cell in among for name in cell.packages if cell.packages[name] != among[0].packages[name]
    }
    shown = varied or {"torch"}
    return " and ".join(
        " with ".join(f"{name} {version}" for name, version in cell.packages.items() if name in shown)
        for cell in cells
    )


def _suspects(suspects: list[Suspect]) -> str:
    # These are guesses, so link no pull request: GitHub would leave a mention on each.
    lines = ["**Suspects in torch** (untested), which change the suspected functions:"]
    for suspect in suspects:
        commit = f"{commit_link(suspect.repository, suspect.hash)} {span(suspect.subject, 120)}"
        touched = ", ".join(map(span, suspect.touches[:MOST_PLACES]))
        lines.append(f"- {commit}: {touched}" + (" (for the fix)" if suspect.change == "fixed" else ""))
    return "\n".join(lines) if suspects else ""


def describe_commit(repository: str, commit: Commit, digits: int = 10) -> str:
    """Return links to a commit and to the pull request that it came from, followed by its subject."""
    number = commit.pull_request
    origin = f" from [pull request {number}]({_pull_request_url(repository, number)})" if number else ""
    return f"{commit_link(repository, commit.hash, digits)}{origin}: {span(commit.subject)}"


def commit_link(repository: str, commit: str, digits: int = 10) -> str:
    return f"[{commit[:digits]}](https://github.com/{repository}/commit/{commit})"


def _pull_request_url(repository: str, number: int) -> str:
    return f"https://github.com/{repository}/pull/{number}"
