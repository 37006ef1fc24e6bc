"""Is it the same failure? The comparisons differ in strictness, by what may have changed between the two.

same_bug            one script, two releases
is_unchanged        a script and a cut of it, one release
is_unmoved          one script, a pull request's base and head
is_alike            a script and a maintainer's rewrite of it
is_another_error    one script, uncompiled and compiled
have_one_origin     two issues' errors; have_one_aspect for other kinds
are_reported_alike  two probes of a sweep
is_the_reported     a trial and the issue's traceback
"""

import re

from workers.schema.observation import Error
from workers.schema.triage import ReportedFailure
from workers.verdict.failure import COUNT, Failure, is_own_check

# Releases have moved the same refusals from one to the other.
SAME_TYPES = {"UserError": "Unsupported"}
ON_EVERY_STACK = {"forward", "__call__", "wrapper", "inner"}
# The reporter's own names may not be the script's, and a path is no name.
DOTTED_NAME = re.compile(r"(?<![\w./])(?!self\.|__main__\.)[A-Za-z_]\w*(?:\.(?!py\b)[A-Za-z_]\w+)+")
WRAPPED_CLASS = re.compile(r"(?<=Variable)\([A-Z]\w*\)")
NO_SUBJECT = {"torch", "aten", "ops", "default", "float", "bfloat", "int", "bool"}
INNERMOST_FRAMES = 4
BREAK_ON_PURPOSE = re.compile(r"\bdisable\(\)|\bgraph_break\b")


def same_bug(one: Failure, other: Failure) -> bool:
    if one.kind != other.kind:
        return False
    if one.kind == "error" and one.error and other.error:
        return _same_error(one.error, other.error)
    if one.kind == "graph-break" and one.aspect != COUNT:
        return says_the_same(one.aspect or "", other.aspect or "")
    return (one.line, one.aspect) == (other.line, other.aspect)


def _same_error(one: Error, other: Error) -> bool:
    place = [(e.stage, SAME_TYPES.get(e.type, e.type), e.script_line, e.user_line) for e in (one, other)]
    if place[0] != place[1]:
        return False
    if one.library_function != other.library_function:
        return _has_moved(one, other) and says_the_same(one.message, other.message)
    if one.stage == "dynamo" and one.user_line != one.script_line:
        return True
    # With no traced line, every failure of a whole graph has this place. Something more must agree.
    return says_the_same(one.message, other.message) or (
        one.raised_in == other.raised_in and one.type not in ("RuntimeError", "Unsupported")
    )


def _has_moved(one: Error, other: Error) -> bool:
    """Whether a library has only renamed the function, or folded it into its caller."""
    if one.library_code and one.library_code == other.library_code and not one.library_code.endswith("("):
        return True
    return any(
        caller.library_function in set(helper.library_callers) - ON_EVERY_STACK
        for caller, helper in ((one, other), (other, one))
    )


def is_unchanged(original: Failure, seen: Failure) -> bool:
    """In the same release the words must stay too: a cut can leave another error on the same line."""
    if original.kind == "error" and original.error and seen.error:
        return same_bug(original, seen) and says_the_same(original.error.message, seen.error.message)
    return same_bug(original, seen)


def is_unmoved(before: Failure, after: Failure) -> bool:
    if not (before.error and after.error):
        return True
    same_line = before.error.library_code == after.error.library_code
    return same_line and says_the_same(before.error.message, after.error.message)


def is_alike(one: Failure, other: Failure) -> bool:
    """Another script has other lines, so only the kind and the words can be compared."""
    if one.kind == other.kind == "error" and one.error and other.error:
        return one.error.type == other.error.type and says_the_same(one.error.message, other.error.message)
    return (one.kind, one.aspect) == (other.kind, other.aspect)


def is_another_error(plain: Error, compiled: Error) -> bool:
    """Any two errors inside one compiled call share the script's outermost line."""
    if compiled.stage in ("script", "runtime") or says_the_same(plain.message, compiled.message):
        return False
    return compiled.stage == "backend" or compiled.user_line != plain.user_line


def have_one_origin(ours: Error, theirs: Error, *, same_torch: bool) -> bool:
    places = {
        (error.stage, SAME_TYPES.get(error.type, error.type), error.library_function, error.library_code)
        for error in (ours, theirs)
    }
    if len(places) > 1:
        return False
    stacks = [
        [(frame.file, frame.function) for frame in error.frames[:INNERMOST_FRAMES]]
        for error in (ours, theirs)
    ]
    return not same_torch or (stacks[0] == stacks[1] and say_the_same(ours.message, theirs.message))


def have_one_aspect(ours: Failure, theirs: Failure) -> bool:
    if COUNT in (ours.aspect, theirs.aspect):
        return True
    return say_the_same(ours.aspect or "", theirs.aspect or "")


def are_reported_alike(one: ReportedFailure | None, other: ReportedFailure | None) -> bool:
    if not (one and other) or one.type != other.type:
        return False
    return says_the_same(one.message or "", other.message or "")


def is_the_reported(failure: Failure, reported: ReportedFailure | None) -> bool:
    if reported is None:
        return True
    if failure.aspect == COUNT:
        return reported.type == "AssertionError" or reported.kind == failure.kind
    if reported.kind == "graph-break" and failure.error:
        return failure.error.type == "Unsupported"  # a graph break under fullgraph=True
    if reported.kind == "graph-break" == failure.kind:
        if reported.message:
            return says_the_same(reported.message, failure.evidence)
        return not BREAK_ON_PURPOSE.search(failure.aspect or "")
    if reported.kind != "error":
        return failure.kind == reported.kind
    if not (reported.type or reported.message):
        return failure.kind in ("error", "crash", "wrong-result")
    return failure.error is not None and is_the_reported_error(failure.error, reported)


def is_in_the_reported_place(failure: Failure, reported: ReportedFailure | None) -> bool:
    """A changed script may fail for a reason of its own, so the traceback must not speak against it."""
    error = failure.error
    if not (error and reported):
        return True
    places = [(reported.library_function, error.library_function)]
    places += [] if _words(reported.message or "") else [(reported.raised_in, error.raised_in)]
    return all(theirs == ours for theirs, ours in places if theirs and ours)


def is_the_reported_error(error: Error, reported: ReportedFailure) -> bool:
    same_type = reported.type in error.chain
    if not _words(reported.message or ""):
        return same_type
    if reported.type == "Unsupported" and not _refuses_the_same(reported.message or "", error):
        return False
    if says_the_same(reported.message or "", error.message):
        return True
    # The traceback may be of the reporter's own class, and the script of a small one in its place.
    if same_type and says_the_same(WRAPPED_CLASS.sub("", reported.message or ""), error.message):
        return True
    # Releases reword a message, but Dynamo names the very line that it was tracing.
    traced = error.stage == "dynamo" and error.user_line != error.script_line
    return same_type and (traced or is_own_check(error)) and (reported.line or "?") == error.user_code


def _refuses_the_same(message: str, error: Error) -> bool:
    """Dynamo's refusals share their boilerplate, and often a line. A dotted name in one is its subject."""
    sentence = re.split(r"\. |\n", message.strip()[:300])[0]
    subjects = _words(" ".join(DOTTED_NAME.findall(sentence))) - NO_SUBJECT
    return not subjects or bool(subjects & _words(f"{error.message} {error.library_code}"))


def say_the_same(one: str, other: str) -> bool:
    return says_the_same(one, other) and says_the_same(other, one)


def says_the_same(one: str, other: str) -> bool:
    """Whether most words of one's opening are in the other; numbers and addresses drift."""
    opening = _words(one.strip().partition("\n")[0][:300]) or _words(one)
    if not opening:
        return not _words(other)
    return len(opening & _words(other[:2000])) >= 0.7 * len(opening)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z][a-z_]{2,}", re.sub(r"0x\w+|/\S+/\S+", "", text.lower())))
