"""The definitions that broke or fixed a script, and the patch that they make."""

from itertools import groupby

from bot.writing.markdown import block, folded, span
from workers.schema.follow_up import Cause, CauseSearch, DefinitionName, FollowUpResult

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
