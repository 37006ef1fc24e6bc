"""What a script must show if the reporter didn't write it: the quoted error, as the compiler raises it.

Its author, often a language model, has read the error and may imitate it. So the less it could have
done by hand, the more it proves.
"""

import ast
import re

from workers.schema.observation import Error, Observation
from workers.schema.triage import ReportedFailure
from workers.script.editing import PARSE_ERRORS
from workers.verdict.same_failure import REFUSALS, message_contains, messages_match, words_of

# A string with so many of a message's words is no name that the script and the message merely share.
FEWEST_COPIED_WORDS = 3
# These run hidden code, replace torch's, or make the compiler raise what they are given.
BUILTINS_THAT_HIDE = {"exec", "eval", "compile", "__builtins__"}
INTERFERES = re.compile(r"mock|patch|comptime|unimplemented\w*|exc|importlib|repro_templates|__traceback__")
SETTINGS = re.compile(r"config|backends")


def quotes_an_error(reported: ReportedFailure | None) -> bool:
    if not (reported and reported.type and reported.kind in ("error", "graph-break", "recompile")):
        return False
    return bool(words_of(reported.message or "") or reported.raised_in)


def is_the_quoted_error(
    error: Error | None, reported: ReportedFailure | None, seen: Observation, script: str
) -> bool:
    if not (error and reported and quotes_an_error(reported) and error.is_the_compilers):
        return False
    if seen.eager and "compiling" in seen.eager.asked:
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
    try:
        nodes = list(ast.walk(ast.parse(script)))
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
