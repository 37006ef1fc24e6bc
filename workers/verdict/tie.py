"""Decides whether a failure that we saw is the one that the issue reports.

The link between the two is called a tie. The less the issue says, the fewer failures are accepted.
"""

import ast
import re
from enum import StrEnum

from repro_templates.harness.request import short_guard
from repro_templates.parsing import parse_python
from workers.schema.kinds import KINDS
from workers.schema.observation import Error, Observation
from workers.schema.triage import Job, ReportedFailure
from workers.script.editing import PARSE_ERRORS
from workers.script.variants import ScriptVariant
from workers.verdict.failure import COUNT, FIRM_ASPECTS, Failure, is_own_check
from workers.verdict.same_failure import (
    ON_EVERY_STACK,
    REFUSALS,
    message_contains,
    messages_match,
    quotes_an_error,
    words_of,
)
from workers.verdict.shown import prints_the_quoted

# A script that holds this many words of the message has copied it. Fewer may be a name that both use.
FEWEST_COPIED_WORDS = 3
# These run hidden code, replace torch's, or make the compiler raise what they are given.
BUILTINS_THAT_HIDE = {"exec", "eval", "compile", "__builtins__"}
INTERFERES = re.compile(r"mock|patch|comptime|unimplemented\w*|exc|importlib|repro_templates|__traceback__")
SETTINGS = re.compile(r"config|backends")
# Such as `torch.Event`, but not `self.x` or a file name, which may differ in the reporter's real code.
DOTTED_NAME = re.compile(r"(?<![\w./])(?!self\.|__main__\.)[A-Za-z_]\w*(?:\.(?!py\b)[A-Za-z_]\w+)+")
# A name in a message: a quoted word, or one in snake_case or camelCase.
NAME = re.compile(r"""(?<=['"`.])[A-Za-z_]+\b|\b[A-Za-z]*(?:_|[a-z][A-Z])[A-Za-z_]*\b""")
WRAPPED_CLASS = re.compile(r"(?<=Variable)\([A-Z]\w*\)")
NO_SUBJECT = {"torch", "aten", "ops", "default", "float", "bfloat", "int", "bool"}
IN_ANY_TITLE = {"compile", "dynamo", "tensor", "self", "return", "for", "with", "not", "and", "the"}
BREAK_ON_PURPOSE = re.compile(r"\bdisable\(\)|\bgraph_break\b")
# A message of this many words identifies an error, even if a release has changed the error's class.
TELLING_WORDS = 6
OBJECT_ID = re.compile(r"\d{7,}")


class Tie(StrEnum):
    """What shows that a failure is the reported one."""

    QUOTED_ERROR = "quoted error"  # the class, the names in the message and the place all match
    QUOTED_LINE = "quoted line"  # the class and the place match, but the message is reworded
    QUOTED_OUTPUT = "quoted output"  # the issue shows what the script prints or logs
    OWN_CHECK = "own check"  # an assertion of the script fails
    THEIR_RELEASE = "their release"  # the unchanged script fails on the reporter's release and device


def tie_of(
    failure: Failure, seen: Observation, job: Job, variant: ScriptVariant, *, is_near: bool, passes_near: bool
) -> Tie | None:
    """Return what links this failure to the report, or None if nothing does.

    `is_near` says that it was seen on the reporter's release, and `passes_near` that the script passes there.
    """
    fitting = _fitting(failure, seen, job, variant)
    if not fitting:
        return None
    if variant.template or variant.is_rewritten:
        return Tie.QUOTED_ERROR  # a template's signature is in the issue
    if failure.error and not is_own_check(failure.error) and any(map(_has_details, fitting)):
        messages = [reported.message or "" for reported in fitting if reported]
        is_reworded = all(
            words_of(each) and not message_contains(failure.error.message, each) for each in messages
        )
        return Tie.QUOTED_LINE if is_reworded else Tie.QUOTED_ERROR
    if failure.kind == "graph-break" and any(reported and reported.message for reported in fitting):
        return Tie.QUOTED_OUTPUT
    if failure.kind == "recompile" and _quotes_the_guard(seen, job.output):
        return Tie.QUOTED_OUTPUT
    # Many bugs fail the same assertion. If the reporter's release passes, a failure elsewhere is another bug.
    is_possibly_theirs = is_near or not (passes_near and job.environment.torch)
    if is_possibly_theirs and is_own_check(failure.error):
        return Tie.OWN_CHECK
    if is_possibly_theirs and failure.kind == "wrong-result" and prints_the_quoted(seen, job.output):
        return Tie.QUOTED_OUTPUT
    # With no version and no date, any release may be theirs, but only for a failure that the title names.
    is_undated = not (job.environment.torch or job.environment.date)
    if not (is_near or (is_undated and _is_named_in_the_title(failure, job))):
        return None
    if any(_names_only_the_class(reported) for reported in fitting) and failure.kind != "wrong-result":
        return Tie.QUOTED_ERROR
    # If the release is only our guess, a side effect that the script never shows is too weak a match.
    is_unnoticed = failure.incidental and failure.aspect in FIRM_ASPECTS and not job.environment.torch
    return Tie.THEIR_RELEASE if variant.runs_as_posted and not is_unnoticed else None


def _fitting(
    failure: Failure, seen: Observation, job: Job, variant: ScriptVariant
) -> list[ReportedFailure | None]:
    """Return those of the issue's failures that this one may be."""
    fitting = [reported for reported in reported_failures(job) if fits(failure, reported, variant)]
    if not variant.is_rewritten:
        return fitting
    return [each for each in fitting if is_the_quoted_error(failure.error, each, seen, variant.script)]


def reported_failures(job: Job) -> list[ReportedFailure | None]:
    return [job.failure, *job.further_errors]


def fits(failure: Failure, reported: ReportedFailure | None, variant: ScriptVariant) -> bool:
    """Tell whether nothing in the report contradicts this failure. A tie needs that, and more."""
    if template := variant.template:
        if not template.signature.describes(failure):
            return False
        # Each release words an error about the set-up differently, and the signature covers them all.
        return template.of_setup or is_the_reported(failure, reported)
    return is_the_reported(failure, reported, variant.script)


def is_the_reported(failure: Failure, reported: ReportedFailure | None, script: str = "") -> bool:
    """Tell whether the failure has the kind that the issue reports and, for an error, its details."""
    if reported is None:
        return True
    if failure.aspect == COUNT:
        return reported.type == "AssertionError" or reported.kind == failure.kind
    if reported.kind == "graph-break" and failure.error:  # a graph break under fullgraph=True
        return failure.error.type in REFUSALS and _has_the_reason(failure.error.message, reported)
    if reported.kind == "graph-break" == failure.kind:
        if reported.message:
            return _has_the_reason(failure.evidence, reported)
        return not BREAK_ON_PURPOSE.search(failure.aspect or "")
    if reported.kind != "error":
        return failure.kind == reported.kind
    if not (reported.type or reported.message):
        return failure.kind in ("error", "crash", "wrong-result")
    if failure.lost_error and is_the_reported_error(failure.lost_error, reported):
        return True  # the issue quotes eager's traceback, which has other lines of the script
    return failure.error is not None and is_the_reported_error(failure.error, reported, script)


def is_the_reported_error(error: Error, reported: ReportedFailure, script: str = "") -> bool:
    """Tell whether the class, the names and the place of an error are those of the issue's traceback."""
    if not _is_in_the_place(error, reported, script):
        return False
    message, has_the_class = WRAPPED_CLASS.sub("", reported.message or ""), _has_the_class(error, reported)
    if not words_of(message):
        return has_the_class
    if reported.type in REFUSALS and not _refuses_the_same(message, error):
        return False
    if message_contains(error.message, message):
        is_telling = len(words_of(message)) >= TELLING_WORDS and messages_match(message, error.message)
        return (has_the_class or is_telling) and not _names_other_things(message, error.message, script)
    # Releases reword a message, but Dynamo names the very line that it was tracing.
    is_at_a_named_line = error.has_traced_line or is_own_check(error)
    return (
        has_the_class
        and is_at_a_named_line
        and reported.line is not None
        and reported.line == error.user_code
    )


def _has_the_class(error: Error, reported: ReportedFailure) -> bool:
    """Tell whether the error has the reported class, also as a cause: releases wrap errors differently."""
    if reported.type is None or {reported.type, error.type} <= REFUSALS:
        return True
    return (
        reported.type in (*error.chain, *error.causes)
        or error.type in reported.chain
        or reported.type in error.message
    )


def _is_in_the_place(error: Error, reported: ReportedFailure, script: str) -> bool:
    """Tell whether both tracebacks agree on the traced packages, the functions and the script's line."""
    if any(
        ours != theirs
        for ours, theirs in zip(error.traced_packages[:2], reported.traced_packages, strict=False)
    ):
        return False
    functions = [(reported.library_function, error.library_function)]
    if not words_of(reported.message or "") and not (reported.line and reported.line == error.user_code):
        functions.append((reported.raised_in, error.raised_in))
    if any(theirs != ours for theirs, ours in functions if theirs and ours):
        return False
    if reported.line and reported.line == error.library_code:
        return True  # it is in another file of the reporter's, which the script writes
    if reported.line and reported.line in map(str.strip, error.message.split("\n")):
        return True  # our message quotes it too, as where a backend names the line that its node came from
    lines = script.split("\n")
    quoted = [number for number, line in enumerate(lines, start=1) if line.strip() == reported.line]
    return not (quoted and error.script_lines) or any(
        _are_in_one_statement(lines, theirs, ours) for theirs in quoted for ours in error.script_lines
    )


def _are_in_one_statement(lines: list[str], one: int, other: int) -> bool:
    """Tell whether two lines belong to one call. Python's versions name different lines of a long one."""
    between = lines[min(one, other) - 1 : max(one, other) - 1]
    return all(line.rstrip().endswith(("(", ",", "[", "{", "\\")) for line in between)


def _names_other_things(theirs: str, ours: str, script: str) -> bool:
    """Tell whether two messages of one pattern have different names in it, such as 'shape' and 'dtype'."""
    their_names, our_names = (
        set(NAME.findall(text.strip().partition("\n")[0][:300])) for text in (theirs, ours)
    )
    # The traceback may be of the reporter's real code, and the script of a small copy with other names.
    own_names = set(re.findall(r"(?:class|def) (\w+)|(\w+) ?[=,:)]", script))
    own = {name for pair in own_names for name in pair}
    return bool(their_names - set(re.findall(r"\w+", ours))) and bool(our_names - their_names - own)


def _refuses_the_same(message: str, error: Error) -> bool:
    """Tell whether Dynamo's refusal names the same thing, such as `torch.Event`, as the quoted one.

    The other words prove little, as most refusals share them.
    """
    sentence = re.split(r"\. |\n", message.strip()[:300])[0]
    subjects = words_of(" ".join(DOTTED_NAME.findall(sentence))) - NO_SUBJECT
    return not subjects or bool(subjects & words_of(f"{error.message} {error.library_code}"))


def _has_the_reason(text: str, reported: ReportedFailure) -> bool:
    return not reported.message or message_contains(text, reported.message)


def _has_details(reported: ReportedFailure | None) -> bool:
    """Tell whether the issue gives more of its error than the class."""
    if reported is None or reported.kind == "wrong-result":
        return False
    return bool(words_of(reported.message or "") or reported.line or reported.raised_in)


def _names_only_the_class(reported: ReportedFailure | None) -> bool:
    """Tell whether the issue at least names an exception's class or a signal."""
    return reported is not None and bool(reported.type or (reported.kind == "crash" and reported.message))


def _is_named_in_the_title(failure: Failure, job: Job) -> bool:
    """Tell whether the title has the kind of failure, or names what Dynamo was tracing when it failed."""
    if (error := failure.error) and error.has_traced_line:
        message = error.message.partition("from user code")[0]
        names = words_of(message) & words_of(error.user_code or "")
        names |= words_of(" ".join([error.library_function or "", *error.traced_packages])) - ON_EVERY_STACK
        return bool((names & words_of(job.title)) - NO_SUBJECT - IN_ANY_TITLE)
    if failure.kind == "recompile" and re.search(r"(?i)\bguard|speciali[sz]", job.title):
        return True
    keywords = KINDS[failure.kind].keywords
    return failure.kind != "wrong-result" and bool(keywords and re.search(keywords, job.title.lower()))


def _quotes_the_guard(seen: Observation, quoted: list[str]) -> bool:
    """Tell whether the issue's log has the guard that failed here."""
    events = seen.compiled.events if seen.compiled else []
    guards = [event.summary for event in events if event.kind == "recompile"]
    log = OBJECT_ID.sub("", short_guard("\n".join(quoted)))
    return any(
        re.search(rf"(?<![\w.]){re.escape(OBJECT_ID.sub('', guard))}(?![\w.])", log)
        for guard in guards
        if guard
    )


def is_the_quoted_error(
    error: Error | None, reported: ReportedFailure | None, seen: Observation, script: str
) -> bool:
    """Tell whether a script that the reporter didn't write makes the compiler raise the quoted error.

    Its author, often a language model, has read the error and could fake it, so this is stricter than `fits`.
    """
    if not (error and reported and quotes_an_error(reported) and error.is_the_compilers):
        return False
    if seen.eager and seen.eager.asks_if_compiled:
        return False
    has_the_class = error.type == reported.type or {error.type, reported.type} <= REFUSALS
    if words_of(reported.message or ""):
        has_the_words = messages_match(reported.message or "", error.message.strip().partition("\n")[0])
    else:
        has_the_words = error.raised_in == reported.raised_in
    # Thousands of refusals share a first line, and differ only in their explanation.
    has_the_subject = words_of(reported.explanation or "") <= words_of(error.message)
    return (
        has_the_class and has_the_words and has_the_subject and not _imitates(script, reported.message or "")
    )


def _imitates(script: str, message: str) -> bool:
    """Tell whether the script could have faked the error: it holds the message, or tampers with torch."""
    try:
        nodes = list(ast.walk(parse_python(script)))
    except PARSE_ERRORS:
        return True
    strings = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    if len(words_of(message)) >= FEWEST_COPIED_WORDS and message_contains(" ".join(strings), message):
        return True
    imported = {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    return any(_interferes(node, imported) for node in nodes)


def _interferes(node: ast.AST, imported: set[str]) -> bool:
    match node:
        case ast.Name(id=name):
            return name in BUILTINS_THAT_HIDE
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            return _changes_a_library(node, imported)
        case ast.Call(func=ast.Name(id="setattr"), args=[target, *_]):
            return _changes_a_library(target, imported)
        case ast.Attribute(value=owner, attr="patch") if SETTINGS.search(ast.unparse(owner)):
            return False
        case ast.Attribute(attr=name) | ast.alias(name=name) | ast.ImportFrom(module=str(name)):
            return any(map(INTERFERES.fullmatch, name.split(".")))
    return False


def _changes_a_library(target: ast.AST, imported: set[str]) -> bool:
    path = ast.unparse(target)
    root = re.split(r"[.\[(]", path)[0]
    return root in imported and not (SETTINGS.search(path) or path.startswith("os.environ"))
