"""The fragments of Python in a post, in fences or among other lines, each with what was said about it."""

import ast
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from bot.reading.blocks import LEAD_CHARACTERS, Block, lead_of
from bot.reading.snippets.repair import (
    ENTITY,
    MAGIC,
    PLAIN_SPACES,
    PROMPT,
    STRAIGHT_QUOTES,
    is_session,
    typed_lines,
    undo_pasting,
)
from bot.reading.snippets.syntax import (
    MAX_SCRIPT_CHARACTERS,
    analyse,
    opens_block,
    parse,
    parses,
    statement_end,
)
from bot.reading.snippets.usage import has_entry_point, references_in, undefined_in_reach, usage_of
from bot.reading.text import FRAME, SHORT_FRAME, indentation

TARGET = r"[A-Za-z_][\w.]*+(?:\[[^\]]{0,80}\])?"
STATEMENT = re.compile(
    rf"""import\ [a-zA-Z_] | from\ [\w.]++\ import\b | (?:async\ )?def\ \w++\( | class\ \w++[(:]
    | @[a-z_][\w.]*+(?:\(|$|\ \ ?\#)
    | (?:for|while|if|with)\ .*[:(,\[\\](?:\ *+\#.*)?$ | try:
    | \(?{TARGET}(?:,\ ?\*?{TARGET}){{0,20}}\)?(?::\ [\w.\[\], ]{{1,60}})?\ {{0,20}}[-+*/@|&]?=(?!=)
    | (?!tensor\(|array\(|torch\.Size\()[A-Za-z_][\w.]*+\(""",
    re.VERBOSE,
)
FOLLOWER = re.compile(
    r"(?:elif|else|except|finally|assert|del|return|raise|pass|global|for|while|if|with)\b"
    r"|[rf]?(?:\"\"\"|''')|\.\.\.$|[a-z_][\w.]*+\[|\((?!tensor\()"
    r"|[a-z_]\w*+(?:\.(?!py\b|com\b|org\b)\w++)++(?:$|\s*+#)"
    r"|[a-z_]\w*+, .*= |[a-z_][\w.]*+ (?://|\*\*|[%^]|[<>]{2}|=)= "
)
CLAUSE = re.compile(r"(?:elif|else|except|finally|try)\b")
SETTING = re.compile(r"[A-Z][A-Za-z0-9_]*+=\S*+(?: |$)")
MARKDOWN_HEADING = re.compile(r"#{2,6} \S")
LONGEST_STATEMENT = 200  # lines
PYTHON = frozenset({"python", "python3", "py", "py3", "pycon", "ipython"})
NEVER_PYTHON = frozenset(
    {"diff", "patch", "json", "yaml", "yml", "toml", "cpp", "c++", "cuda", "cmake", "llvm"}
)
# What the compiler prints of its own work: FX graphs, wrappers, kernels, guards.
GENERATED = re.compile(
    r"; {1,2}\w{1,80} = (?:\w{1,80} = ){0,20}None$|^ *+def forward\(self, (?:arg0_1|primals_1|L_\w{1,80})\b"
    r"|async_compile\.|@triton_heuristics|^ *+def triton_\w{0,200}\((?:in|out)_|empty_strided_c[pu]"
    r"|assert_size_stride\(arg|^ *+%\w{1,80} : |___check_|^ *+def call\((?:self, )?args\)",
    re.MULTILINE,
)
MINIFIED = re.compile(r"\brun_repro\(|\btorch\.compile\b|\bcompile_fx\w{0,9}\(")
DIFF = re.compile(r"^(?:diff --git |@@ -\d|\+\+\+ b/)", re.MULTILINE)
IMPORT = re.compile(r"^ *+(?:import [a-zA-Z_][\w.]*+(?:$|[,;]| as | +#)|from [\w.]++ import )", re.MULTILINE)
INLINE_COMMAND = re.compile(r"""python3? -c (["'])((?:import|from) (?:(?!\1).){1,5000})\1""", re.DOTALL)
INLINE_CALL = re.compile(r"`(torch\.compile\([^`]{1,200}\)\([^`]{0,200}\))`")
PRINTED = ("tensor(", "torch.Size(", "(tensor(", "[tensor(")
SENTENCE = re.compile(r"[A-Za-z][^=(]* [^=(]*|tensor\(.*|torch\.Size\(.*|[-=]{3,}")


def find_runs(lines: list[str], is_output: list[bool]) -> list[tuple[int, int]]:
    """The start and the end of each run."""
    runs = []
    position = 0
    while position < len(lines):
        bare = _plain(lines[position]).lstrip()
        if bare and not is_output[position] and STATEMENT.match(bare) and not SETTING.match(bare):
            end, resume = _run_end(lines, is_output, position)
            if end > position:
                runs.append((position, end))
            position = max(position + 1, resume)
        else:
            position += 1
    return runs


def _plain(line: str) -> str:
    return line if line.isascii() else line.translate(PLAIN_SPACES).translate(STRAIGHT_QUOTES)


def _run_end(lines: list[str], is_output: list[bool], start: int) -> tuple[int, int]:
    """Where the run ends, and where the search goes on, so that no line is scanned often."""
    margin = indentation(lines[start])
    end = position = start
    in_block = False
    while position < len(lines) and not is_output[position]:
        line = _plain(lines[position])
        bare = line.lstrip()
        is_heading = MARKDOWN_HEADING.match(line) and not any(lines[position + 1 : position + 2])
        if is_heading or bare.startswith("$ "):
            break
        if not bare or bare[0] == "#" or MAGIC.match(line):
            position += 1
            continue
        is_body = in_block and indentation(line) > margin
        if not (is_body or STATEMENT.match(bare) or FOLLOWER.match(bare)):
            break
        after = statement_end(lines, position, LONGEST_STATEMENT)
        if after is None:
            return end, _paragraph_end(lines, position)
        statement = lines[position:after]
        if not is_body and not _is_python(statement):
            return end, after
        in_block = is_body or opens_block(statement)
        end = position = after
    return end, position


def _paragraph_end(lines: list[str], position: int) -> int:
    while position < len(lines) and lines[position]:
        position += 1
    return position


def _is_python(statement: list[str]) -> bool:
    code = "\n".join(statement).lstrip()
    if CLAUSE.match(code):
        return opens_block(statement)
    if ENTITY.search(code):
        return True
    code += "\ndef f(): pass" if code[0] == "@" else "\n pass" if opens_block(statement) else ""
    return parses(code) or (not code.isascii() and parses(_plain(code)))


@dataclass(frozen=True, slots=True)
class CodeFragment:
    code: str
    repairs: tuple[str, ...]
    is_fenced: bool
    heading: str
    lead: str
    is_sound: bool  # it parses
    binds: frozenset[str]
    needs: frozenset[str]
    defines: frozenset[str]  # its functions and classes
    acts: bool  # its top level does more than import and define
    references: tuple[str, ...]  # the dotted names and keyword arguments that it uses
    compiles: bool
    runs_compiler: bool  # its top level reaches what it compiles

    @property
    def is_remark(self) -> bool:
        """One line among prose is more often a remark than a script."""
        return not self.is_fenced and "\n" not in self.code

    @property
    def has_imports(self) -> bool:
        return bool(IMPORT.search(self.code))


def find_pieces(block: Block, is_output: list[bool], runs: list[tuple[int, int]]) -> Iterator[CodeFragment]:
    """`runs` are those of an unfenced block."""
    if test := _added_test(block.lines):
        yield make_piece(test, ["Took the test out of a diff."], block, block.lead)
        return
    if block.language in NEVER_PYTHON:
        return
    found = _fenced(block, is_output) if block.is_fenced else _unfenced(block, runs)
    for lines, repairs, lead in found:
        code = "\n".join(lines)
        if DIFF.search(code) or (GENERATED.search(code) and not MINIFIED.search(code)):
            continue
        if "(" in code or " = " in code or IMPORT.search(code):
            yield make_piece(code, repairs, block, lead)


def _added_test(lines: list[str]) -> str | None:
    """The first run of added lines in a diff that holds a whole test."""
    for is_added, run in groupby(lines, key=lambda line: line[:1] == "+" and line[:3] != "+++"):
        code = textwrap.dedent("\n".join(line[1:] for line in run)) if is_added else ""
        if re.search("^def test", code, re.MULTILINE) and parses(code):
            return code
    return None


def _unfenced(block: Block, runs: list[tuple[int, int]]) -> Iterator[tuple[list[str], list[str], str]]:
    for start, end in runs:
        yield block.lines[start:end], [], lead_of(block.lines, start)
    for line in block.lines:
        if call := INLINE_CALL.search(line):
            yield [call[1]], [], line[: call.start()][-LEAD_CHARACTERS:]
    if any(PROMPT.match(line) for line in block.lines):
        yield *typed_lines(block.lines), ""


def _fenced(block: Block, is_output: list[bool]) -> Iterator[tuple[list[str], list[str], str]]:
    lines = block.lines
    if is_session(lines):
        yield *typed_lines(lines), block.lead
        return
    text = "\n".join(lines)
    if command := INLINE_COMMAND.search(text):
        yield command[2].split("\n"), ["Took the script out of a python -c command."], block.lead
    written = [line.lstrip() for line, skip in zip(lines, is_output, strict=True) if not skip]
    if not any(STATEMENT.match(line.lstrip("0123456789 \u00a0\u200b")) for line in written):
        return
    is_oversize = len(text) > MAX_SCRIPT_CHARACTERS and block.language in PYTHON and not any(is_output)
    is_log = sum(is_output) * 2 > len(lines)
    if is_oversize or (not is_log and not _ends_in_output(lines) and parses(undo_pasting(text)[0])):
        yield lines, [], block.lead
    else:
        yield from _among_output(block, is_output)


def _ends_in_output(lines: list[str]) -> bool:
    """What a script prints may well parse."""
    last = next((line for line in reversed(lines) if line and not line.startswith(" ")), "")
    return last.startswith(PRINTED) or any(line.startswith("$ ") for line in lines[1:])


def _among_output(block: Block, is_output: list[bool]) -> Iterator[tuple[list[str], list[str], str]]:
    """The code of a fence that holds more: a command before it, its output after it, remarks between."""
    lines = block.lines
    stop = next((index for index, line in enumerate(lines) if _starts_traceback(line)), len(lines))
    runs = find_runs(lines[:stop], is_output)
    if not runs:
        return
    first = next((run for run in runs if IMPORT.match(lines[run[0]])), runs[0])
    before = [line for line in lines[: first[0]] if line.strip() and not line.lstrip().startswith("#")]
    if not IMPORT.match(lines[first[0]]) and not all(MAGIC.match(line) for line in before):
        return
    kept, end = lines[first[0] : first[1]], first[1]
    for start, after in runs[runs.index(first) + 1 :]:
        between = [line for line in lines[end:start] if line.strip()]
        if any(is_output[end:start]) or any(line.startswith("$ ") for line in between):
            break
        # A broken statement stays in: without it the script would be another.
        kept += [line for line in lines[end:start] if not SENTENCE.fullmatch(line) or line.endswith(":")]
        kept += lines[start:after]
        end = after
    rest = [line for line in lines[end:stop] if line.strip() and not line.lstrip().startswith("#")]
    if rest and STATEMENT.match(rest[0].lstrip()):
        kept += lines[end:stop]
    is_whole = sum(map(bool, kept)) == sum(map(bool, lines))
    yield kept, [] if is_whole else ["Left out the lines around the code that aren't Python."], block.lead


def _starts_traceback(line: str) -> bool:
    return "Traceback (most recent" in line or bool(FRAME.match(line.lstrip()) or SHORT_FRAME.match(line))


def make_piece(code: str, repairs: list[str], block: Block, lead: str) -> CodeFragment:
    code, undone = undo_pasting(code)
    tree = parse(code)
    body = [] if isinstance(tree, str) else tree.body
    definitions = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
    names, usage, references = analyse(code), usage_of(code), references_in(code)
    runs_compiler = usage is not None and usage.runs_compiler
    return CodeFragment(
        code=code,
        repairs=(*repairs, *undone),
        is_fenced=block.is_fenced,
        heading=block.heading,
        lead=lead,
        is_sound=bool(body),
        binds=names.bound,
        # Until it runs the compiler, any of its functions may be for another piece to call.
        needs=frozenset(undefined_in_reach(code) if runs_compiler else names.undefined),
        defines=frozenset(node.name for node in body if isinstance(node, definitions)),
        acts=any(not isinstance(node, (*definitions, ast.Import, ast.ImportFrom)) for node in body),
        references=tuple(references),
        compiles=has_entry_point(references),
        runs_compiler=runs_compiler,
    )
