"""Chooses which of a post's code fragments make up its script, and joins them into one file."""

import re
from collections.abc import Mapping
from itertools import pairwise

from bot.reading.posts import ParsedPost
from bot.reading.snippets.complete import Script, complete, import_for
from bot.reading.snippets.fragments import CodeFragment
from bot.reading.snippets.usage import effective_lines, usage_of
from bot.reading.text import FRAME
from workers.script.editing import code_to_write_module, with_embedded_files

# Words that present code as the reproducer: "minimal example", "the following code".
CALLED_A_REPRO = re.compile(
    r"repro|\bMRE\b|\bMWE\b|minimal|minified|script|snippet|(?<!for )example|test ?case|following code"
    r"|code below|this code|my code|sample code",
    re.IGNORECASE,
)
# Words that say that code fails: "this crashes", "does not work".
CALLED_FAILING = re.compile(
    r"\b(?:fail|break|broken|crash|error|rais|trigger|wrong|incorrect|not work|n't work|no longer)",
    re.IGNORECASE,
)
# Words that present code as a fix, or as the version that works: "workaround", "this works".
CALLED_A_FIX = re.compile(
    r"work-? ?around|\bfix(?:e[sd])?\b|solution|solved|\bworks\b|\bworked\b|should work|is fine|\bpasses\b"
    r"|succeeds|propos|suggest|instead|should be|correct code|no (?:error|problem|issue)|\bpatch"
    r"|disappear|goes away|resolve|without (?:the )?(?:bug|error)|working version|(?:not|n't) fail",
    re.IGNORECASE,
)
# Words that present code as quoted from elsewhere: "in torch/fx/graph.py", "the generated code".
CALLED_A_QUOTATION = re.compile(
    r"github\.com/\S{1,200}/blob/|\b(?:in|from|at) [`*\[]{0,3}[\w.]{0,60}/[\w/.]{1,200}\.py|\bline \d"
    r"|root cause|source code|generated|implementation|is defined|output code|\bgraph:|culprit",
    re.IGNORECASE,
)
# A heading whose section holds no reproducer: "Root cause", "Versions".
OTHER_SECTION = re.compile(
    r"\bfix|solution|propos|root cause|analysis|alternative|work-?around|versions|environment|system info",
    re.IGNORECASE,
)
# Words that suggest something to the reporter: "you can", "try".
ADVICE = re.compile(r"\b(?:you (?:can|could|should|need)|(?:can|could) you|try)\b", re.IGNORECASE)
# Words that present code as the next step: "and then", "in the next cell".
NEXT_STEP = re.compile(r"\b(?:then|now|next|cell)\b", re.IGNORECASE)
# Code with nothing but imports, settings and comments: `torch._dynamo.config.verbose = True`.
SETTINGS_ONLY = re.compile(r"(?:(?:import |from |[\w.]*config\.|os\.environ)[^;\n]*+\n|#.*\n|\n)*+")
# A use of torch or of a pretrained model: `nn.Linear`, `Model.from_pretrained(name)`.
USES_A_FRAMEWORK = re.compile(r"\b(?:torch|nn|F)\.\w|\.from_pretrained\(")
# An operator's namespace, such as "mylib" in `torch.ops.mylib.add`.
OPS_NAMESPACE = re.compile(r"\btorch\.ops\.(\w{1,60})\.")
# A statement that compiles and doesn't call the result: `fast = torch.compile(f)`.
ONLY_COMPILES = re.compile(r"[\w.]++ = torch\.compile\((?:(?!\)\().)*+")
# A statement that makes a tensor: `x = torch.randn(3)`.
MAKES_AN_INPUT = re.compile(r"[\w, ]++= torch\.(?:rand|ones|zeros|arange|tensor|full)")
# A Python file's name without a folder: `model.py`.
FILE_NAME = re.compile(r"(?<![\w/.])(\w{1,60})\.py\b")


def choose_script(post: ParsedPost, is_reply: bool) -> Script | None:
    """Return the script that a post offers, judged by its code and by the words around it.

    The script may be incomplete. `find_repro` returns only one that runs the compiler.
    """
    fragments = [fragment for fragment in post.fragments if not (is_reply and _is_advice(fragment))]
    candidates = [
        index for index, fragment in enumerate(fragments) if _could_be_script(fragment, fragments[:index])
    ]
    if not candidates:
        return None
    return _assemble(fragments, _ranked(candidates, fragments, post.text)[0], post.files)


def find_repro(post: ParsedPost, is_reply: bool, allow_fixes: bool) -> Script | None:
    """Return the post's best script that can run and reaches the compiler.

    Code that the post presents as a fix is considered only with `allow_fixes`.
    """
    fragments = post.fragments
    is_fix = _is_advice if is_reply else _is_fix
    candidates = [
        index
        for index, fragment in enumerate(fragments)
        if fragment.is_valid
        and (allow_fixes or not is_fix(fragment))
        and any(definition.compiles for definition in _with_definitions(fragment, fragments[:index]))
    ]
    scripts = (_assemble(fragments, index, post.files) for index in _ranked(candidates, fragments, post.text))
    return next((script for script in scripts if script.is_repro), None)


def has_other_code(post: ParsedPost, script: Script, is_reply: bool) -> bool:
    """Return whether the code that fails may differ from `script`.

    That is so if the script is presented as a workaround, or the post has other code with its names.
    """
    is_fix = _is_advice if is_reply else _is_called_a_workaround
    taken = [fragment for fragment in post.fragments if _is_part_of(script, fragment)]
    names = _own_names(taken)
    left = [
        fragment
        for fragment in post.fragments
        if fragment not in taken and fragment.is_valid and not _is_aside(fragment)
    ]
    return any(map(is_fix, taken)) or any(
        (fragment.compiles and fragment.runs_code)
        or (fragment.needs | fragment.binds) & names
        or _is_a_setting(fragment)
        for fragment in left
    )


def _is_called_a_workaround(fragment: CodeFragment) -> bool:
    """Return whether the words before the fragment call it a workaround or a solution.

    In an opening post, milder words such as "should work" usually describe the failing script.
    """
    return _is_fix(fragment) and bool(re.search("work-? ?around|solution", fragment.intro, re.IGNORECASE))


def _is_part_of(script: Script, fragment: CodeFragment) -> bool:
    """Return whether the script has all of the fragment's lines. Repairs may have put others between."""
    return set(fragment.code.split("\n")) <= set(script.code.split("\n"))


def _is_a_setting(fragment: CodeFragment) -> bool:
    is_hint_from_torch = "suppress_errors" in fragment.code
    return (
        bool(SETTINGS_ONLY.fullmatch(fragment.code + "\n"))
        and "=" in fragment.code
        and not is_hint_from_torch
    )


def _ranked(candidates: list[int], fragments: list[CodeFragment], text: str) -> list[int]:
    """Sort the indices in `candidates`, best first. In a tie, prefer the code that a traceback quotes."""
    if len(candidates) < 2:
        return candidates
    quoted = {source.strip() for line, source in pairwise(text.split("\n")) if FRAME.search(line)} - {""}

    def rank(index: int) -> tuple[int, int]:
        lines = map(str.strip, fragments[index].code.split("\n"))
        return _score(fragments[index], fragments[:index]), len(quoted.intersection(lines))

    return sorted(candidates, key=rank, reverse=True)


def _assemble(fragments: list[CodeFragment], best: int, files: Mapping[str, str]) -> Script:
    """Join the fragment at index `best` with the fragments and files that it needs, into one script."""
    chosen = _with_definitions(fragments[best], fragments[:best])
    joined = [*chosen, *_cells_before(fragments[: best + 1])]
    if _missing_names(joined) <= _missing_names(chosen):
        chosen = [fragment for fragment in fragments if any(fragment is other for other in joined)]
    chosen += _continuations(chosen, fragments[best + 1 :])
    repairs = list(dict.fromkeys(repair for fragment in chosen for repair in fragment.repairs))
    if len(chosen) > 1:
        repairs.insert(0, f"Joined {len(chosen)} blocks of code.")
    others = [fragment for fragment in fragments if fragment not in chosen]
    code, inlined = _inline_modules("\n\n".join(fragment.code for fragment in chosen), others)
    missing = {name: text for name, text in files.items() if text.strip() not in code}
    code, written = with_embedded_files(code, missing)
    repairs += [*inlined, *(f"Made the script write {name}, as the issue gives it." for name in written)]
    return complete(code, repairs)


def _own_names(fragments: list[CodeFragment]) -> set[str]:
    """Return the names that the fragments bind, apart from well-known imports."""
    return {name for fragment in fragments for name in fragment.binds if not import_for(name, fragment.code)}


def _missing_names(fragments: list[CodeFragment]) -> set[str]:
    """Return the names that the fragments use and don't define, apart from well-known imports."""
    bound = {name for fragment in fragments for name in fragment.binds}
    return {
        name
        for fragment in fragments
        for name in fragment.needs - bound
        if not import_for(name, fragment.code)
    }


def _is_fix(fragment: CodeFragment) -> bool:
    """Return whether the last sentence before the fragment presents it as a fix, or as working."""
    last_sentence = re.split(r"[.!?] |\bbut\b", fragment.intro)[-1]
    if not CALLED_A_FIX.search(last_sentence) or re.search(r"(?:not|n't|no longer) work", last_sentence):
        return False
    return not CALLED_FAILING.search(CALLED_A_FIX.sub("", last_sentence))


def _is_advice(fragment: CodeFragment) -> bool:
    """Return whether a reply's fragment is something for the reporter to try, as most code in replies is."""
    return _is_fix(fragment) or bool(ADVICE.search(fragment.intro))


def _is_aside(fragment: CodeFragment) -> bool:
    """Return whether the post presents the fragment as a fix, a quotation or an analysis."""
    if _is_fix(fragment):
        return True
    if CALLED_A_REPRO.search(fragment.heading) and fragment.has_imports:
        return False
    return bool(OTHER_SECTION.search(fragment.heading) or CALLED_A_QUOTATION.search(fragment.intro))


def _could_be_script(fragment: CodeFragment, earlier: list[CodeFragment]) -> bool:
    """Return whether the fragment could be the main part of a script, given the `earlier` fragments."""
    code = fragment.code
    if SETTINGS_ONLY.fullmatch(code + "\n"):
        # An import alone can be enough to fail.
        return (
            fragment.is_fenced and not fragment.needs and " = " not in code and _is_offered_as_repro(fragment)
        )
    only_asks_a_version = code.count("\n") < 3 and "__version__" in code and not fragment.compiles
    if "(" not in code or only_asks_a_version:
        return False
    if fragment.has_imports:
        return fragment.runs_code or not fragment.is_valid or fragment.compiles or not _is_aside(fragment)
    if _is_aside(fragment):
        return False
    is_whole = fragment.is_valid and not _missing_names(_with_definitions(fragment, earlier))
    if fragment.is_remark:
        return is_whole and any(definition.compiles for definition in _with_definitions(fragment, earlier))
    if fragment.compiles:
        return is_whole or "\n" in code or _is_offered_as_repro(fragment)
    if is_whole:
        return bool(USES_A_FRAMEWORK.search(code)) and (fragment.runs_code or _is_offered_as_repro(fragment))
    return fragment.is_valid and fragment.is_fenced and "\n" in code and _is_offered_as_repro(fragment)


def _is_offered_as_repro(fragment: CodeFragment) -> bool:
    is_called_a_repro = CALLED_A_REPRO.search(fragment.intro) or "repro" in fragment.heading.lower()
    return bool(is_called_a_repro) and not _is_aside(fragment)


def _score(fragment: CodeFragment, earlier: list[CodeFragment]) -> int:
    """Score how likely the fragment is to be the main part of the reproducer."""
    joined = _with_definitions(fragment, earlier)
    signs = [
        (6, any(other.compiles for other in joined)),
        (4, fragment.is_valid and not _missing_names(joined)),
        (3, fragment.runs_code),
        (2, fragment.has_imports),
        (1, _is_offered_as_repro(fragment)),
        (-7, _is_aside(fragment)),
    ]
    return sum(points for points, holds in signs if holds)


def _with_definitions(fragment: CodeFragment, earlier: list[CodeFragment]) -> list[CodeFragment]:
    """Return the earlier fragments that give this one its names, custom ops or imports, and then itself."""
    chosen = [fragment]
    lacking = _missing_names(chosen)
    for other in reversed(earlier):
        has_the_imports = other.has_imports and not fragment.has_imports and not other.defines
        is_preamble = has_the_imports and SETTINGS_ONLY.fullmatch(other.code + "\n") and not _is_fix(other)
        namespaces = OPS_NAMESPACE.findall("\n".join(part.code for part in chosen))
        new_namespaces = _namespaces_defined([other], namespaces) - _namespaces_defined(chosen, namespaces)
        if other.binds & lacking or new_namespaces or is_preamble:
            chosen.insert(0, other)
            lacking = _missing_names(chosen)
    return chosen


def _namespaces_defined(fragments: list[CodeFragment], namespaces: list[str]) -> set[str]:
    """Return those namespaces of `torch.ops` in which the fragments define an operator."""
    code = "\n".join(fragment.code for fragment in fragments)
    return {
        name for name in namespaces if re.search(rf"""(?:Library|custom_op|define)\(\s*["']{name}\b""", code)
    }


def _cells_before(fragments: list[CodeFragment]) -> list[CodeFragment]:
    """Return the fenced blocks from the imports up to the last fragment, if no prose lies between them.

    A pasted notebook looks like that. The nearest block comes first, and the last fragment is left out.
    """
    cells = [fragments[-1]]
    for fragment in reversed(fragments[:-1]):
        if cells[-1].has_imports or cells[-1].intro or not cells[-1].is_fenced:
            break
        is_variant = fragment.compiles or any(fragment.defines & cell.defines for cell in cells)
        if not fragment.is_valid or is_variant or _is_aside(fragment):
            break
        cells.append(fragment)
    return cells[1:] if cells[-1].has_imports else []


def _continuations(chosen: list[CodeFragment], later: list[CodeFragment]) -> list[CodeFragment]:
    """Return the later fragments to append to the script. They use its names, and need no others.

    One must also make the first compiled call, finish what the script left open, or be called the next step.
    """
    script = list(chosen)
    for fragment in later:
        if not fragment.runs_code or any(fragment.defines & other.defines for other in script):
            continue
        if not (
            fragment.needs & _own_names(script)
            and _missing_names([*script, fragment]) <= _missing_names(script)
        ):
            continue
        goes_on = len(script) > len(chosen) or _ends_open(script[-1]) or _is_called_next_step(fragment)
        # The first call of a compiled function is needed, whatever the post says about it.
        makes_first_call = not _runs_compiler(script) and _runs_compiler([*script, fragment])
        if makes_first_call or (goes_on and not _is_aside(fragment)):
            script.append(fragment)
    return script[len(chosen) :]


def _runs_compiler(fragments: list[CodeFragment]) -> bool:
    usage = usage_of("\n\n".join(fragment.code for fragment in fragments))
    return usage is not None and usage.runs_compiler


def _ends_open(fragment: CodeFragment) -> bool:
    """Return whether the fragment ends with a definition, an uncalled `torch.compile` or a new tensor."""
    usage = usage_of(fragment.code)
    lines = effective_lines(fragment.code, usage.unused if usage and fragment.runs_compiler else ())
    last_statement = next((line for line in reversed(lines) if line[:1] not in " \t)]}"), "")
    if last_statement.startswith(("def ", "class ")):
        return True
    return bool(ONLY_COMPILES.fullmatch(last_statement) or MAKES_AN_INPUT.match(last_statement))


def _is_called_next_step(fragment: CodeFragment) -> bool:
    return bool(CALLED_FAILING.search(fragment.intro) or NEXT_STEP.search(fragment.intro))


def _inline_modules(code: str, others: list[CodeFragment]) -> tuple[str, list[str]]:
    """Add the modules that the code imports and the post gives in other fragments.

    Return the new code, and a sentence for each change.
    """
    repairs = []
    for fragment in others:
        first_line = fragment.code.partition("\n")[0][:100]
        named = FILE_NAME.search(first_line if first_line.startswith("#") else fragment.intro)
        if not named or not fragment.is_valid or "__main__" in fragment.code:
            continue
        used = re.search(rf"^from {named[1]} import (\*|\w++(?:, ?\w++)*+)$", code, re.MULTILINE)
        if used and set(re.findall(r"\w+", used[1])) <= fragment.binds:
            code = f"{code[: used.start()]}{fragment.code}\n{code[used.end() :]}"
            repairs.append(f"Put the code of {named[0]} in place of its import.")
        elif used := re.search(
            rf"^(?:import {named[1]}(?: as \w+)?$|from {named[1]} import )", code, re.MULTILINE
        ):
            writer = code_to_write_module(named[0], fragment.code)
            code = f"{code[: used.start()]}{writer}\n{code[used.start() :]}"
            repairs.append(f"Made the script write {named[0]} before it imports it.")
    return code, repairs
