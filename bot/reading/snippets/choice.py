"""Which of a post's pieces are its script."""

import re

from bot.reading.opinions import UNCOMPILED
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
# The words after a fence are about it when they finish its sentence, or point back.
POINTS_BACK = r"(?:(?:[Tt]his|[Tt]he above|[Ii]t|which|that)(?: code| script| one)? )?"
THEN_WORKS = re.compile(
    rf"{POINTS_BACK}(?:works|passes|succeeds|(?:runs|compiles|is) (?:just )?(?:fine|ok))\b[^:]*"
)
THEN_FAILS = re.compile(rf"{POINTS_BACK}(?:fails|raises|throws|crashes|errors|breaks)\b")
MARKED_AS_WORKING = re.compile(r"# ?(?:this )?(?:works|working|ok|good|passes)\b.*", re.IGNORECASE)
CALLED_NECESSARY = re.compile(
    r"\bonly (?:fails|happens|occurs|breaks|crashes|repro\w*) (?:when|with|if|after)"
    r"|(?:needed|required|necessary) to (?:repro|trigger)",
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
    joined = [*chosen, *_cells_before(pieces[: best + 1])]
    if _lacks(joined) <= _lacks(chosen):
        chosen = [piece for piece in pieces if any(piece is each for each in joined)]
    chosen += _sequels(chosen, pieces[best + 1 :])
    chosen[:0] = [piece for piece in pieces if piece not in chosen and _is_needed_setting(piece)]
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


def _is_said_to_work(piece: Piece) -> bool:
    """By its first comment or the words after it. Less sure than its lead: they may mean a part of it."""
    sentence = re.split(r"[.!?] ", piece.tail)[0]
    said = MARKED_AS_WORKING.match(piece.code) or THEN_WORKS.fullmatch(sentence)
    if said is None:
        return False
    words = said[0].lower()
    return not (CALLED_FAILING.search(words) or UNCOMPILED.search(words) or " but " in words)


def _is_needed_setting(piece: Piece) -> bool:
    is_setting = piece.is_sound and SETTINGS_ONLY.fullmatch(piece.code + "\n")
    return bool(is_setting and CALLED_NECESSARY.search(piece.lead))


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
        - 3 * _is_said_to_work(piece)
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


def _cells_before(pieces: list[Piece]) -> list[Piece]:
    """The fences that lead from the imports to the last piece with no word between, as a notebook's do."""
    cells = [pieces[-1]]
    for piece in reversed(pieces[:-1]):
        if cells[-1].has_imports or cells[-1].lead or not cells[-1].is_fenced:
            break
        is_variant = COMPILES.search(piece.code) or any(piece.defines & cell.defines for cell in cells)
        if not piece.is_sound or is_variant or _is_aside(piece):
            break
        cells.append(piece)
    return cells[1:] if cells[-1].has_imports else []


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
        or THEN_FAILS.match(piece.tail)
        or re.search(r"\b(?:then|now|next|cell)\b", piece.lead, re.IGNORECASE)
    )
