"""Chooses which of a post's fragments are its script, and joins them into one file."""

import re
from collections.abc import Mapping
from itertools import pairwise

from bot.reading.posts import ParsedPost
from bot.reading.snippets.complete import Script, complete, import_for
from bot.reading.snippets.fragments import CodeFragment
from bot.reading.snippets.usage import effective_lines, usage_of
from bot.reading.text import FRAME
from workers.script.editing import code_to_write_module, with_embedded_files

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
OPS_NAMESPACE = re.compile(r"\btorch\.ops\.(\w{1,60})\.")
FILE_NAME = re.compile(r"(?<![\w/.])(\w{1,60})\.py\b")


def choose_script(post: ParsedPost, is_reply: bool) -> Script | None:
    """The script that a post offers, going by its code and by what is said of it."""
    pieces = [piece for piece in post.pieces if not (is_reply and _is_advice(piece))]
    candidates = [index for index, piece in enumerate(pieces) if _could_be_script(piece, pieces[:index])]
    return _assemble(pieces, _ranked(candidates, pieces, post.text)[0], post.files) if candidates else None


def find_repro(post: ParsedPost, is_reply: bool, allow_fixes: bool) -> Script | None:
    """The best script that can be run and compiles something, whatever else is said of it."""
    pieces, is_fix = post.pieces, _is_advice if is_reply else _is_cure
    candidates = [
        index
        for index, piece in enumerate(pieces)
        if piece.is_sound
        and (allow_fixes or not is_fix(piece))
        and any(definition.compiles for definition in _with_definitions(piece, pieces[:index]))
    ]
    scripts = (_assemble(pieces, index, post.files) for index in _ranked(candidates, pieces, post.text))
    return next((script for script in scripts if script.is_repro), None)


def has_other_code(post: ParsedPost, script: Script, is_reply: bool) -> bool:
    """Whether the script may be the variant that works, or lack a setting or a call that stands apart."""
    is_fix = _is_advice if is_reply else _is_called_a_workaround
    taken = [piece for piece in post.pieces if _is_part_of(script, piece)]
    names = {name for piece in taken for name in piece.binds if not import_for(name, piece.code)}
    left = [piece for piece in post.pieces if piece not in taken and piece.is_sound and not _is_aside(piece)]
    return any(map(is_fix, taken)) or any(
        (piece.compiles and piece.acts) or (piece.acts and piece.needs & names) or _is_a_setting(piece)
        for piece in left
    )


def _is_called_a_workaround(piece: CodeFragment) -> bool:
    """In an opening post, the other words for a fix mostly tell what the script should do."""
    return _is_cure(piece) and bool(re.search("work-? ?around|solution", piece.lead, re.IGNORECASE))


def _is_part_of(script: Script, piece: CodeFragment) -> bool:
    """Repairs may have put lines between its own."""
    return set(piece.code.split("\n")) <= set(script.code.split("\n"))


def _is_a_setting(piece: CodeFragment) -> bool:
    is_torchs_hint = "suppress_errors" in piece.code
    return bool(SETTINGS_ONLY.fullmatch(piece.code + "\n")) and "=" in piece.code and not is_torchs_hint


def _ranked(candidates: list[int], pieces: list[CodeFragment], text: str) -> list[int]:
    """The best first. Of variants that are alike in merit, the one that the traceback quotes most failed."""
    if len(candidates) < 2:
        return candidates
    quoted = {source.strip() for line, source in pairwise(text.split("\n")) if FRAME.search(line)} - {""}

    def rank(index: int) -> tuple[int, int]:
        lines = map(str.strip, pieces[index].code.split("\n"))
        return _merit(pieces[index], pieces[:index]), len(quoted.intersection(lines))

    return sorted(candidates, key=rank, reverse=True)


def _assemble(pieces: list[CodeFragment], best: int, files: Mapping[str, str]) -> Script:
    """The piece at `best`, joined to those that belong to it."""
    chosen = _with_definitions(pieces[best], pieces[:best])
    joined = [*chosen, *_cells_before(pieces[: best + 1])]
    if _lacks(joined) <= _lacks(chosen):
        chosen = [piece for piece in pieces if any(piece is fragment for fragment in joined)]
    chosen += _sequels(chosen, pieces[best + 1 :])
    repairs = list(dict.fromkeys(repair for piece in chosen for repair in piece.repairs))
    if len(chosen) > 1:
        repairs.insert(0, f"Joined {len(chosen)} blocks of code.")
    others = [piece for piece in pieces if piece not in chosen]
    code, inlined = inline_modules("\n\n".join(piece.code for piece in chosen), others)
    code, written = with_embedded_files(code, _still_missing(files, code))
    repairs += [*inlined, *(f"Made the script write {name}, as the issue gives it." for name in written)]
    return complete(code, repairs)


def _still_missing(files: Mapping[str, str], code: str) -> dict[str, str]:
    """Return the files whose text is no part of the code."""
    return {name: text for name, text in files.items() if text.strip() not in code}


def _lacks(pieces: list[CodeFragment]) -> set[str]:
    bound = {name for piece in pieces for name in piece.binds}
    return {name for piece in pieces for name in piece.needs - bound if not import_for(name, piece.code)}


def _is_cure(piece: CodeFragment) -> bool:
    last_sentence = re.split(r"[.!?] |\bbut\b", piece.lead)[-1]
    is_failing = CALLED_FAILING.search(CALLED_A_CURE.sub("", last_sentence)) or re.search(
        r"(?:not|n't|no longer) work", last_sentence
    )
    return bool(CALLED_A_CURE.search(last_sentence)) and not is_failing


def _is_advice(piece: CodeFragment) -> bool:
    """Whether a reply's code is for the reporter to try, as most is."""
    return _is_cure(piece) or bool(ADVICE.search(piece.lead))


def _is_aside(piece: CodeFragment) -> bool:
    if CALLED_A_REPRO.search(piece.heading) and piece.has_imports:
        return _is_cure(piece)
    return _is_cure(piece) or bool(
        OTHER_SECTION.search(piece.heading) or CALLED_A_QUOTATION.search(piece.lead)
    )


def _could_be_script(piece: CodeFragment, earlier: list[CodeFragment]) -> bool:
    code = piece.code
    if SETTINGS_ONLY.fullmatch(code + "\n"):
        # An import can be all that it takes to fail.
        return piece.is_fenced and not piece.needs and " = " not in code and _is_offered(piece)
    only_asks_a_version = code.count("\n") < 3 and "__version__" in code and not piece.compiles
    if "(" not in code or only_asks_a_version:
        return False
    if piece.has_imports:
        return piece.acts or not piece.is_sound or piece.compiles or not _is_aside(piece)
    if _is_aside(piece):
        return False
    is_whole = piece.is_sound and not _lacks(_with_definitions(piece, earlier))
    if piece.is_remark:
        return is_whole and any(definition.compiles for definition in _with_definitions(piece, earlier))
    if piece.compiles:
        return is_whole or "\n" in code or _is_offered(piece)
    if is_whole:
        return bool(USES_A_FRAMEWORK.search(code)) and (piece.acts or _is_offered(piece))
    return piece.is_sound and piece.is_fenced and "\n" in code and _is_offered(piece)


def _is_offered(piece: CodeFragment) -> bool:
    return bool(CALLED_A_REPRO.search(piece.lead) or "repro" in piece.heading.lower()) and not _is_aside(
        piece
    )


def _merit(piece: CodeFragment, earlier: list[CodeFragment]) -> int:
    joined = _with_definitions(piece, earlier)
    return (
        6 * any(fragment.compiles for fragment in joined)
        + 4 * (piece.is_sound and not _lacks(joined))
        + 3 * piece.acts
        + 2 * piece.has_imports
        + 1 * _is_offered(piece)
        - 7 * _is_aside(piece)
    )


def _with_definitions(piece: CodeFragment, earlier: list[CodeFragment]) -> list[CodeFragment]:
    """The piece, after those earlier ones that define what it lacks."""
    chosen = [piece]
    lacking = _lacks(chosen)
    for other in reversed(earlier):
        is_preamble = other.has_imports and not piece.has_imports and not other.defines
        namespaces = OPS_NAMESPACE.findall("\n".join(each.code for each in chosen))
        registers_an_op = _registered([other], namespaces) - _registered(chosen, namespaces)
        if (
            other.binds & lacking
            or registers_an_op
            or (is_preamble and SETTINGS_ONLY.fullmatch(other.code + "\n") and not _is_cure(other))
        ):
            chosen.insert(0, other)
            lacking = _lacks(chosen)
    return chosen


def _registered(pieces: list[CodeFragment], namespaces: list[str]) -> set[str]:
    """Return those namespaces of `torch.ops` in which the pieces define an op."""
    code = "\n".join(piece.code for piece in pieces)
    return {
        name for name in namespaces if re.search(rf"""(?:Library|custom_op|define)\(\s*["']{name}\b""", code)
    }


def _cells_before(pieces: list[CodeFragment]) -> list[CodeFragment]:
    """The fences that lead from the imports to the last piece with no word between, as a notebook's do."""
    cells = [pieces[-1]]
    for piece in reversed(pieces[:-1]):
        if cells[-1].has_imports or cells[-1].lead or not cells[-1].is_fenced:
            break
        is_variant = piece.compiles or any(piece.defines & cell.defines for cell in cells)
        if not piece.is_sound or is_variant or _is_aside(piece):
            break
        cells.append(piece)
    return cells[1:] if cells[-1].has_imports else []


def _sequels(chosen: list[CodeFragment], later: list[CodeFragment]) -> list[CodeFragment]:
    """The later pieces that carry a script on: they use its names, and lack none."""
    script = list(chosen)
    for piece in later:
        if not piece.acts or any(piece.defines & fragment.defines for fragment in script):
            continue
        own_names = {
            name for fragment in script for name in fragment.binds if not import_for(name, fragment.code)
        }
        if not (piece.needs & own_names and _lacks([*script, piece]) <= _lacks(script)):
            continue
        goes_on = len(script) > len(chosen) or _ends_open(script[-1]) or _announces_failure(piece)
        # Whatever is said of it, the first call of a compiled function is needed.
        if (goes_on and not _is_aside(piece)) or (
            not _runs_compiler(script) and _runs_compiler([*script, piece])
        ):
            script.append(piece)
    return script[len(chosen) :]


def _runs_compiler(pieces: list[CodeFragment]) -> bool:
    usage = usage_of("\n\n".join(piece.code for piece in pieces))
    return usage is not None and usage.runs_compiler


def _ends_open(piece: CodeFragment) -> bool:
    """Whether it ends by defining or compiling something, with nothing left to use it."""
    usage = usage_of(piece.code)
    lines = effective_lines(piece.code, usage.unused if usage and piece.runs_compiler else ())
    last_statement = next((line for line in reversed(lines) if line[:1] not in " \t)]}"), "")
    is_compiled_only = re.fullmatch(r"[\w.]++ = torch\.compile\((?:(?!\)\().)*+", last_statement)
    is_input = re.match(r"[\w, ]++= torch\.(?:rand|ones|zeros|arange|tensor|full)", last_statement)
    return last_statement.startswith(("def ", "class ")) or bool(is_compiled_only or is_input)


def _announces_failure(piece: CodeFragment) -> bool:
    return bool(
        CALLED_FAILING.search(piece.lead)
        or re.search(r"\b(?:then|now|next|cell)\b", piece.lead, re.IGNORECASE)
    )


def inline_modules(code: str, others: list[CodeFragment]) -> tuple[str, list[str]]:
    """The code, and a sentence for each change to it."""
    repairs = []
    for piece in others:
        first_line = piece.code.partition("\n")[0][:100]
        named = FILE_NAME.search(first_line if first_line.startswith("#") else piece.lead)
        if not named or not piece.is_sound or "__main__" in piece.code:
            continue
        used = re.search(rf"^from {named[1]} import (\*|\w++(?:, ?\w++)*+)$", code, re.MULTILINE)
        if used and set(re.findall(r"\w+", used[1])) <= piece.binds:
            code = f"{code[: used.start()]}{piece.code}\n{code[used.end() :]}"
            repairs.append(f"Put the code of {named[0]} in place of its import.")
        elif used := re.search(
            rf"^(?:import {named[1]}(?: as \w+)?$|from {named[1]} import )", code, re.MULTILINE
        ):
            code = (
                f"{code[: used.start()]}{code_to_write_module(named[0], piece.code)}\n{code[used.start() :]}"
            )
            repairs.append(f"Made the script write {named[0]} before it imports it.")
    return code, repairs
