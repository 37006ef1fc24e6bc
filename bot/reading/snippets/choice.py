"""Which of a post's pieces are its script."""

import re

from bot.reading.snippets.completion import Script, complete
from bot.reading.snippets.imports import import_for
from bot.reading.snippets.modules import inline_modules
from bot.reading.snippets.pieces import Piece

COMPILES = re.compile(
    r"^[^#\n]{0,300}?(?:torch\.compile\b|dynamo\.(?:optimize|export|explain)\b|\.compile\((?:\)|[a-z_]+=)"
    r"|compile_repeated_blocks|dynamo_backend|torch_compile|\baot_\w{1,30}\(|run_repro\(|aoti_compile)",
    re.MULTILINE,
)
CALLED_A_REPRO = re.compile(
    r"repro|\bMRE\b|\bMWE\b|minimal|minified|script|snippet|(?<!for )example|test ?case|following code"
    r"|code below"
    r"|this code|my code|sample code",
    re.IGNORECASE,
)
CALLED_FAILING = re.compile(
    r"\b(?:fail|break|broken|crash|error|rais|trigger|wrong|incorrect|not work|n't work|no longer)",
    re.IGNORECASE,
)
CALLED_A_CURE = re.compile(
    r"work-? ?around|\bfix(?:e[sd])?\b|solution|solved|\bworks\b|\bworked\b|should work|is fine|\bpasses\b"
    r"|succeeds|propos|suggest|instead|should be|correct code|no (?:error|problem|issue)|\bpatch"
    r"|disappear|goes away|resolve|without (?:the )?(?:bug|error)|working version|(?:not|n't) fail",
    re.IGNORECASE,
)
CALLED_A_QUOTATION = re.compile(
    r"github\.com/\S{1,200}/blob/|\b(?:in|from|at) [`*\[]{0,3}[\w.]{0,60}/[\w/.]{1,200}\.py|\bline \d"
    r"|root cause"
    r"|source code|generated|implementation|is defined|output code|\bgraph:|culprit",
    re.IGNORECASE,
)
OTHER_SECTION = re.compile(
    r"\bfix|solution|propos|root cause|analysis|alternative|work-?around|versions|environment|system info",
    re.IGNORECASE,
)
ADVICE = re.compile(r"\b(?:you (?:can|could|should|need)|(?:can|could) you|try)\b", re.IGNORECASE)
SETTINGS_ONLY = re.compile(r"(?:(?:import |from |[\w.]*config\.|os\.environ)[^;\n]*+\n|#.*\n|\n)*+")
USES_A_FRAMEWORK = re.compile(r"\b(?:torch|nn|F)\.\w|\.from_pretrained\(")


def choose_script(pieces: list[Piece], is_reply: bool) -> Script | None:
    if is_reply:
        # Most code in a reply is advice.
        pieces = [piece for piece in pieces if not _is_cure(piece) and not ADVICE.search(piece.lead)]
    candidates = [index for index, piece in enumerate(pieces) if _could_be_script(piece, pieces[:index])]
    if not candidates:
        return None
    best = max(candidates, key=lambda index: _merit(pieces[index], pieces[:index]))
    chosen = _with_definitions(pieces[best], pieces[:best])
    chosen += _sequels(chosen, pieces[best + 1 :])
    repairs = list(dict.fromkeys(repair for piece in chosen for repair in piece.repairs))
    if len(chosen) > 1:
        repairs.insert(0, f"Joined {len(chosen)} blocks of code.")
    others = [piece for piece in pieces if piece not in chosen]
    code, inlined = inline_modules("\n\n".join(piece.code for piece in chosen), others)
    return complete(code, repairs + inlined)


def _lacks(pieces: list[Piece]) -> set[str]:
    bound = {name for piece in pieces for name in piece.binds}
    return {name for piece in pieces for name in piece.needs - bound if not import_for(name, piece.code)}


def _is_cure(piece: Piece) -> bool:
    last_sentence = re.split(r"[.!?] |\bbut\b", piece.lead)[-1]
    is_failing = CALLED_FAILING.search(CALLED_A_CURE.sub("", last_sentence)) or re.search(
        r"(?:not|n't|no longer) work", last_sentence
    )
    return bool(CALLED_A_CURE.search(last_sentence)) and not is_failing


def _is_aside(piece: Piece) -> bool:
    if CALLED_A_REPRO.search(piece.heading) and piece.has_imports:
        return _is_cure(piece)
    return _is_cure(piece) or bool(
        OTHER_SECTION.search(piece.heading) or CALLED_A_QUOTATION.search(piece.lead)
    )


def _could_be_script(piece: Piece, earlier: list[Piece]) -> bool:
    code = piece.code
    if SETTINGS_ONLY.fullmatch(code + "\n"):
        # An import can be all that it takes to fail.
        return piece.is_fenced and not piece.needs and " = " not in code and _is_offered(piece)
    only_asks_a_version = code.count("\n") < 3 and "__version__" in code and not COMPILES.search(code)
    if "(" not in code or only_asks_a_version:
        return False
    if piece.has_imports:
        return piece.acts or not piece.is_sound or bool(COMPILES.search(code)) or not _is_aside(piece)
    if _is_aside(piece):
        return False
    is_whole = piece.is_sound and not _lacks(_with_definitions(piece, earlier))
    if piece.is_remark:
        return is_whole and any(COMPILES.search(each.code) for each in _with_definitions(piece, earlier))
    if COMPILES.search(code):
        return is_whole or "\n" in code or _is_offered(piece)
    if is_whole:
        return bool(USES_A_FRAMEWORK.search(code)) and (piece.acts or _is_offered(piece))
    return piece.is_sound and piece.is_fenced and "\n" in code and _is_offered(piece)


def _is_offered(piece: Piece) -> bool:
    return bool(CALLED_A_REPRO.search(piece.lead) or "repro" in piece.heading.lower()) and not _is_aside(
        piece
    )


def _merit(piece: Piece, earlier: list[Piece]) -> int:
    joined = _with_definitions(piece, earlier)
    return (
        6 * any(COMPILES.search(each.code) for each in joined)
        + 4 * (piece.is_sound and not _lacks(joined))
        + 3 * piece.acts
        + 2 * piece.has_imports
        + 1 * _is_offered(piece)
        - 7 * _is_aside(piece)
    )


def _with_definitions(piece: Piece, earlier: list[Piece]) -> list[Piece]:
    """The piece, after those earlier ones that define what it lacks."""
    chosen = [piece]
    lacking = _lacks(chosen)
    for other in reversed(earlier):
        is_preamble = other.has_imports and not piece.has_imports and not other.defines
        if other.binds & lacking or (
            is_preamble and SETTINGS_ONLY.fullmatch(other.code + "\n") and not _is_cure(other)
        ):
            chosen.insert(0, other)
            lacking = _lacks(chosen)
    return chosen


def _sequels(chosen: list[Piece], later: list[Piece]) -> list[Piece]:
    """The later pieces that carry a script on: they use its names, and lack none."""
    script = list(chosen)
    for piece in later:
        if not piece.is_sound or _is_aside(piece) or any(piece.defines & each.defines for each in script):
            continue
        own_names = {name for each in script for name in each.binds if not import_for(name, each.code)}
        is_dependent = piece.needs & own_names and _lacks([*script, piece]) <= _lacks(script)
        goes_on = len(script) > len(chosen) or _ends_open(script[-1]) or _announces_failure(piece)
        if piece.acts and is_dependent and goes_on:
            script.append(piece)
    return script[len(chosen) :]


def _ends_open(piece: Piece) -> bool:
    """Whether it ends by defining or compiling something, with nothing left to use it."""
    last_statement = "".join(re.findall(r"^[^\s#)\]}].*", piece.code, re.MULTILINE)[-1:])
    is_compiled_only = re.fullmatch(r"[\w.]++ = torch\.compile\((?:(?!\)\().)*+", last_statement)
    is_input = re.match(r"[\w, ]++= torch\.(?:rand|ones|zeros|arange|tensor|full)", last_statement)
    return last_statement.startswith(("def ", "class ")) or bool(is_compiled_only or is_input)


def _announces_failure(piece: Piece) -> bool:
    return bool(
        CALLED_FAILING.search(piece.lead)
        or re.search(r"\b(?:then|now|next|cell)\b", piece.lead, re.IGNORECASE)
    )
