"""Finds the fragments of Python in a post, inside fences or among prose and logs."""

import ast
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from bot.reading.blocks import INTRO_CHARACTERS, Block, intro_before
from bot.reading.snippets.repair import (
    ENTITY,
    MAGIC,
    PLAIN_SPACES,
    PROMPT,
    STRAIGHT_QUOTES,
    is_session,
    session_input,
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
from bot.reading.snippets.usage import (
    Definition,
    has_entry_point,
    references_in,
    undefined_in_reach,
    usage_of,
)
from bot.reading.text import FRAME, SHORT_FRAME, indentation

# The target of an assignment: `self.cache[0]`.
TARGET = r"[A-Za-z_][\w.]*+(?:\[[^\]]{0,80}\])?"
# The start of a line that is almost surely Python: `import torch`, `def f(`, `x = 1`, `f(x)`.
STATEMENT = re.compile(
    rf"""import\ [a-zA-Z_] | from\ [\w.]++\ import\b | (?:async\ )?def\ \w++\( | class\ \w++[(:]
    | @[a-z_][\w.]*+(?:\(|$|\ \ ?\#)
    | (?:for|while|if|with)\ .*[:(,\[\\](?:\ *+\#.*)?$ | try:
    | \(?{TARGET}(?:,\ ?\*?{TARGET}){{0,20}}\)?(?::\ [\w.\[\], ]{{1,60}})?\ {{0,20}}[-+*/@|&]?=(?!=)
    | (?!tensor\(|array\(|torch\.Size\()[A-Za-z_][\w.]*+\(""",
    re.VERBOSE,
)
# The start of a line that counts as Python only right after other code: `return x`, `x.shape`.
FOLLOWER = re.compile(
    r"(?:elif|else|except|finally|assert|del|return|raise|pass|global|for|while|if|with)\b"
    r"|[rf]?(?:\"\"\"|''')|\.\.\.$|[a-z_][\w.]*+\[|\((?!tensor\()"
    r"|[a-z_]\w*+(?:\.(?!py\b|com\b|org\b)\w++)++(?:$|\s*+#)"
    r"|[a-z_]\w*+, .*= |[a-z_][\w.]*+ (?://|\*\*|[%^]|[<>]{2}|=)= "
)
# The start of a clause that doesn't parse by itself: `else:`, `try:`.
CLAUSE = re.compile(r"(?:elif|else|except|finally|try)\b")
# A shell variable, which looks like an assignment: `TORCH_LOGS=dynamo python repro.py`.
SETTING = re.compile(r"[A-Z][A-Za-z0-9_]*+=\S*+(?: |$)")
# A heading, which looks like a comment: `### Versions`.
MARKDOWN_HEADING = re.compile(r"#{2,6} \S")
LONGEST_STATEMENT = 200  # lines
PYTHON = frozenset({"python", "python3", "py", "py3", "pycon", "ipython"})
NEVER_PYTHON = frozenset(
    {"diff", "patch", "json", "yaml", "yml", "toml", "cpp", "c++", "cuda", "cmake", "llvm"}
)
# Code that the compiler prints, such as an FX graph, a kernel or a guard: `def forward(self, arg0_1`.
GENERATED = re.compile(
    r"; {1,2}\w{1,80} = (?:\w{1,80} = ){0,20}None$|^ *+def forward\(self, (?:arg0_1|primals_1|L_\w{1,80})\b"
    r"|async_compile\.|@triton_heuristics|^ *+def triton_\w{0,200}\((?:in|out)_|empty_strided_c[pu]"
    r"|assert_size_stride\(arg|^ *+%\w{1,80} : |___check_|^ *+def call\((?:self, )?args\)",
    re.MULTILINE,
)
# A sign that generated code is a runnable reproducer, as the minifier's is: `run_repro(mod)`.
MINIFIED = re.compile(r"\brun_repro\(|\btorch\.compile\b|\bcompile_fx\w{0,9}\(")
# A header line of a diff: `@@ -1,3 +1,4 @@`.
DIFF = re.compile(r"^(?:diff --git |@@ -\d|\+\+\+ b/)", re.MULTILINE)
# A line that imports: `import torch`, `from torch import nn`.
IMPORT = re.compile(r"^ *+(?:import [a-zA-Z_][\w.]*+(?:$|[,;]| as | +#)|from [\w.]++ import )", re.MULTILINE)
# A script inside a command: `python -c "import torch"`.
INLINE_COMMAND = re.compile(r"""python3? -c (["'])((?:import|from) (?:(?!\1).){1,5000})\1""", re.DOTALL)
# A compiled call in backticks inside a sentence: "`torch.compile(f)(x)`".
INLINE_CALL = re.compile(r"`(torch\.compile\([^`]{1,200}\)\([^`]{0,200}\))`")
PRINTED = ("tensor(", "torch.Size(", "(tensor(", "[tensor(")
# A line between statements that is prose or output: "This prints", `tensor([1.])`, `-----`.
SENTENCE = re.compile(r"[A-Za-z][^=(]* [^=(]*|tensor\(.*|torch\.Size\(.*|[-=]{3,}")

# Code found in a block: its lines, the repairs made to get them, and the words just before them.
RawCode = tuple[list[str], list[str], str]


@dataclass(frozen=True, slots=True)
class CodeFragment:
    """A stretch of code from a post, with the words around it and what the code defines and needs."""

    code: str
    repairs: tuple[str, ...]
    is_fenced: bool
    heading: str
    intro: str  # the words just before it
    is_valid: bool  # it parses
    binds: frozenset[str]  # the names that its top level assigns, imports or defines
    needs: frozenset[str]  # the names that it uses and doesn't define
    defines: frozenset[str]  # the names of its functions and classes
    runs_code: bool  # its top level does more than import and define
    references: tuple[str, ...]  # the dotted names and keyword arguments that it uses
    compiles: bool  # it has a call of the compiler, which may never be reached
    runs_compiler: bool  # running it reaches the compiler

    @property
    def is_remark(self) -> bool:
        """Whether this is a single line among prose, which is more often a remark than a script."""
        return not self.is_fenced and "\n" not in self.code

    @property
    def has_imports(self) -> bool:
        return bool(IMPORT.search(self.code))


def find_runs(lines: list[str], is_output: list[bool]) -> list[tuple[int, int]]:
    """Return the start and end index of each run of consecutive Python lines."""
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
    """Replace typographic spaces and quotes with their ASCII forms."""
    return line if line.isascii() else line.translate(PLAIN_SPACES).translate(STRAIGHT_QUOTES)


def _run_end(lines: list[str], is_output: list[bool], start: int) -> tuple[int, int]:
    """Return where the run of Python at `start` ends, and where to resume so that no line is rescanned."""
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
    """Return whether these lines could be one Python statement, or the head of one."""
    code = "\n".join(statement).lstrip()
    if CLAUSE.match(code):
        return opens_block(statement)
    if ENTITY.search(code):
        return True
    if code[0] == "@":
        code += "\ndef f(): pass"
    elif opens_block(statement):
        code += "\n pass"
    return parses(code) or (not code.isascii() and parses(_plain(code)))


def find_fragments(
    block: Block, is_output: list[bool], runs: list[tuple[int, int]]
) -> Iterator[CodeFragment]:
    """Yield the fragments of Python in a block. For an unfenced block, `runs` comes from `find_runs`."""
    if test := _added_test(block.lines):
        yield make_fragment(test, ["Took the test out of a diff."], block, block.intro)
        return
    if block.language in NEVER_PYTHON:
        return
    found = _fenced(block, is_output) if block.is_fenced else _unfenced(block, runs)
    for lines, repairs, intro in found:
        code = "\n".join(lines)
        if DIFF.search(code) or (GENERATED.search(code) and not MINIFIED.search(code)):
            continue
        if "(" in code or " = " in code or IMPORT.search(code):
            yield make_fragment(code, repairs, block, intro)


def _added_test(lines: list[str]) -> str | None:
    """Return the first run of added lines in a diff that holds a whole test."""
    for is_added, run in groupby(lines, key=lambda line: line[:1] == "+" and line[:3] != "+++"):
        code = textwrap.dedent("\n".join(line[1:] for line in run)) if is_added else ""
        if re.search("^def test", code, re.MULTILINE) and parses(code):
            return code
    return None


def _unfenced(block: Block, runs: list[tuple[int, int]]) -> Iterator[RawCode]:
    """Yield the code among prose: runs of Python, compiled calls in backticks, and a pasted session."""
    for start, end in runs:
        yield block.lines[start:end], [], intro_before(block.lines, start)
    for line in block.lines:
        if call := INLINE_CALL.search(line):
            yield [call[1]], [], line[: call.start()][-INTRO_CHARACTERS:]
    if any(PROMPT.match(line) for line in block.lines):
        yield *session_input(block.lines), ""


def _fenced(block: Block, is_output: list[bool]) -> Iterator[RawCode]:
    """Yield the code in a fenced block, which may also hold a session, a command or output."""
    lines = block.lines
    if is_session(lines):
        yield *session_input(lines), block.intro
        return
    text = "\n".join(lines)
    if command := INLINE_COMMAND.search(text):
        yield command[2].split("\n"), ["Took the script out of a python -c command."], block.intro
    written = [line.lstrip() for line, skip in zip(lines, is_output, strict=True) if not skip]
    if not any(STATEMENT.match(line.lstrip("0123456789 \u00a0\u200b")) for line in written):
        return
    is_oversize = len(text) > MAX_SCRIPT_CHARACTERS and block.language in PYTHON and not any(is_output)
    is_log = is_output.count(True) > len(lines) / 2
    if is_oversize or (not is_log and not _ends_in_output(lines) and parses(undo_pasting(text)[0])):
        yield lines, [], block.intro
    else:
        yield from _among_output(block, is_output)


def _ends_in_output(lines: list[str]) -> bool:
    """Return whether the block seems to end in output. Parsing can't tell, as `tensor([1.])` parses."""
    last = next((line for line in reversed(lines) if line and not line.startswith(" ")), "")
    return last.startswith(PRINTED) or any(line.startswith("$ ") for line in lines[1:])


def _among_output(block: Block, is_output: list[bool]) -> Iterator[RawCode]:
    """Yield the code of a fenced block that also holds a command, output or remarks."""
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
        # Keep a broken statement, because without it this would be a different script.
        kept += [line for line in lines[end:start] if not SENTENCE.fullmatch(line) or line.endswith(":")]
        kept += lines[start:after]
        end = after
    rest = [line for line in lines[end:stop] if line.strip() and not line.lstrip().startswith("#")]
    if rest and STATEMENT.match(rest[0].lstrip()):
        kept += lines[end:stop]
    is_whole = len(list(filter(None, kept))) == len(list(filter(None, lines)))
    yield kept, [] if is_whole else ["Left out the lines around the code that aren't Python."], block.intro


def _starts_traceback(line: str) -> bool:
    return "Traceback (most recent" in line or bool(FRAME.match(line.lstrip()) or SHORT_FRAME.match(line))


def make_fragment(code: str, repairs: list[str], block: Block, intro: str) -> CodeFragment:
    """Undo the damage that pasting did to the code, and analyse it."""
    code, undone = undo_pasting(code)
    tree = parse(code)
    body = [] if isinstance(tree, str) else tree.body
    names, usage, references = analyse(code), usage_of(code), references_in(code)
    runs_compiler = usage is not None and usage.runs_compiler
    return CodeFragment(
        code=code,
        repairs=(*repairs, *undone),
        is_fenced=block.is_fenced,
        heading=block.heading,
        intro=intro,
        is_valid=bool(body),
        binds=names.bound,
        # If the fragment doesn't run the compiler, another one may call any of its functions.
        needs=frozenset(undefined_in_reach(code) if runs_compiler else names.undefined),
        defines=frozenset(node.name for node in body if isinstance(node, Definition)),
        runs_code=any(not isinstance(node, Definition | ast.Import | ast.ImportFrom) for node in body),
        references=tuple(references),
        compiles=has_entry_point(references),
        runs_compiler=runs_compiler,
    )
