"""Tells whether two failures are the same. The more may have changed between them, the looser the comparison.

same_bug            one script on two releases
is_unchanged        a script and a shortened copy, on one release
is_unmoved          one script on a pull request's base and head
is_alike            a script and a maintainer's rewrite of it
is_another_error    one script, uncompiled and compiled
have_one_origin     the errors of two issues; have_one_aspect for other kinds
are_reported_alike  two runs of a watched test
"""

import re
from dataclasses import replace

from workers.schema.observation import Error
from workers.schema.triage import ReportedFailure
from workers.verdict.failure import COUNT, Failure

# Dynamo raises these for code that it can't trace. Releases have moved errors from one class to the other.
REFUSALS = {"Unsupported", "UserError"}
# Many unrelated errors have one of these classes, and are raised in one function.
GENERIC_TYPES = {"RuntimeError", *REFUSALS}
ON_EVERY_STACK = {"forward", "__call__", "wrapper", "inner"}
INNERMOST_FRAMES = 4
FEWEST_WORDS = 4  # a shorter message may come from unrelated errors


def same_bug(one: Failure, other: Failure) -> bool:
    """Tell whether two releases fail in the same way, and at the same place, on one script."""
    if one.kind != other.kind:
        return False
    if one.kind == "error" and one.error and other.error:
        return _same_error(one.error, other.error)
    if one.kind == "graph-break" and one.aspect != COUNT:
        is_in_one_place = one.place is not None and one.place == other.place  # releases reword the reason
        return is_in_one_place or message_contains(other.aspect or "", one.aspect or "")
    # If only some of the wrong values are still wrong, they may never have been the reported bug.
    is_partly_right = bool(other.wrong_values) and not set(one.wrong_values) <= set(other.wrong_values)
    return (one.line, one.aspect) == (other.line, other.aspect) and not is_partly_right


def _same_error(one: Error, other: Error) -> bool:
    place = [(e.stage, e.script_line, e.user_line) for e in (one, other)]
    if place[0] != place[1] or not (_class_of(one) == _class_of(other) or _has_only_a_new_class(one, other)):
        return False
    if one.library_function != other.library_function:
        return _has_moved(one, other) and message_contains(other.message, one.message)
    if one.has_traced_line or (one.place and one.place == other.place):
        return True
    # With no traced line, all failures of one graph have the same place, so the message or raiser must match.
    return message_contains(other.message, one.message) or (
        one.raised_in == other.raised_in and one.type not in GENERIC_TYPES
    )


def _class_of(error: Error) -> str:
    return "Unsupported" if error.type in REFUSALS else error.type


def _has_only_a_new_class(one: Error, other: Error) -> bool:
    """Tell whether a release raises the very same sentence with another class, as a ValueError, say."""
    return one.message == other.message and len(words_of(one.message)) >= FEWEST_WORDS


def _has_moved(one: Error, other: Error) -> bool:
    """Tell whether the library has only renamed the failing function, or folded it into its caller."""
    if one.library_code and one.library_code == other.library_code and not one.library_code.endswith("("):
        return True
    return any(
        caller.library_function in set(helper.library_callers) - ON_EVERY_STACK
        for caller, helper in ((one, other), (other, one))
    )


def is_unchanged(original: Failure, seen: Failure) -> bool:
    """Tell whether a shortened script has the original's bug. On one release the message must match too."""
    if original.kind == "error" and original.error and seen.error:
        return same_bug(original, seen) and message_contains(seen.error.message, original.error.message)
    return same_bug(replace(original, wrong_values=()), seen)  # a shorter script may return fewer values


def is_unmoved(before: Failure, after: Failure) -> bool:
    """Tell whether the error still has the same line of the library and the same message."""
    if not (before.error and after.error):
        return True
    same_line = before.error.library_code == after.error.library_code
    return same_line and message_contains(after.error.message, before.error.message)


def is_alike(one: Failure, other: Failure) -> bool:
    """Tell whether two different scripts fail alike. Their lines differ, so only kind and message count."""
    if one.kind == other.kind == "error" and one.error and other.error:
        return one.error.type == other.error.type and message_contains(other.error.message, one.error.message)
    return (one.kind, one.aspect) == (other.kind, other.aspect)


def is_another_error(plain: Error, compiled: Error) -> bool:
    """Tell whether the compiled run's error is the compiler's own, not the script's error from eager."""
    if compiled.stage in ("script", "runtime") or message_contains(compiled.message, plain.message):
        return False
    # Dynamo passes the script's error on, or refuses the line. Any other class is a fault of its own.
    is_dynamos_own = compiled.type not in (plain.type, "TorchRuntimeError", *REFUSALS)
    return compiled.stage == "backend" or compiled.user_line != plain.user_line or is_dynamos_own


def have_one_origin(ours: Error, theirs: Error, *, same_torch: bool) -> bool:
    """Tell whether two issues' errors come from one place. On one torch, their frames must match too."""
    places = {
        (error.stage, _class_of(error), error.library_function, error.library_code)
        for error in (ours, theirs)
    }
    if len(places) > 1:
        return False
    stacks = [
        [(frame.file, frame.function) for frame in error.frames[:INNERMOST_FRAMES]]
        for error in (ours, theirs)
    ]
    return not same_torch or (stacks[0] == stacks[1] and messages_match(ours.message, theirs.message))


def have_one_aspect(ours: Failure, theirs: Failure) -> bool:
    if COUNT in (ours.aspect, theirs.aspect):
        return True
    return messages_match(ours.aspect or "", theirs.aspect or "")


def are_reported_alike(one: ReportedFailure | None, other: ReportedFailure | None) -> bool:
    if not (one and other) or one.type != other.type:
        return False
    return message_contains(other.message or "", one.message or "")


def messages_match(one: str, other: str) -> bool:
    """Tell whether each message has most words of the other's first line."""
    return message_contains(one, other) and message_contains(other, one)


def message_contains(text: str, message: str) -> bool:
    """Tell whether the text has most words of the message's first line. Numbers and paths are ignored."""
    opening = words_of(message.strip().partition("\n")[0][:300]) or words_of(message)
    if not opening:
        return not words_of(text)
    return len(opening & words_of(text[:2000])) >= 0.7 * len(opening)


def words_of(text: str) -> set[str]:
    return set(re.findall(r"[a-z][a-z_]{2,}", re.sub(r"0x\w+|/\S+/\S+", "", text.lower())))


def quotes_an_error(reported: ReportedFailure | None) -> bool:
    """Tell whether the issue quotes enough of an error to check a script that someone else wrote."""
    if not (reported and reported.type and reported.kind in ("error", "graph-break", "recompile")):
        return False
    return bool(words_of(reported.message or "") or reported.raised_in)
