"""Finds the exceptions in a text, whether their traceback is whole, flattened, cut off or missing."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from itertools import islice

from bot.reading.text import FRAME, SHORT_FRAME, without_prefix
from workers.schema.triage import TracebackLine

ENDINGS = r"(?:Error|Exception|Failed|Exceeded|NotFound|Interrupt)"
# The exception classes whose names have none of those endings.
ODD_NAMES = (
    r"Unsupported|GuardOnDataDependentSymNode|OutOfResources|StopIteration|FailOnRecompileLimitHit"
    r"|MissingOperatorWith(?:out)?Decomp|InvalidBackend|InvalidCxxCompiler|TritonMissing|GPUTooOldForTriton"
)
CLASS = rf"(?:(?:[A-Z][A-Za-z0-9]{{0,60}}{ENDINGS}|Exception|{ODD_NAMES})\b)"
# The name of an exception class: `RuntimeError`, `Unsupported`.
NAMED = re.compile(rf"\b{CLASS}")
# A class as Python prints it before the message: `KeyError:`, `torch._dynamo.exc.Unsupported:`.
HEAD = re.compile(
    rf"(?<![\w.])((?:[a-z_]\w{{0,40}}\.){{1,8}}[A-Z]\w{{1,60}}|(?:\w{{1,40}}\.){{0,8}}{CLASS})(:(?!:)|$)"
)
DOTTED_CLASS = rf"(?P<name>(?:[a-z_]\w{{0,40}}\.){{0,8}}{CLASS})"
QUOTATION = r"""(?P<quote>["'`])(?P<message>.{1,1000}?)(?P=quote)"""
# Other ways to write `Class: message`: "**KeyError**: x", "KeyError('x')", "a KeyError saying 'x'", "<class
# 'KeyError'> x", "FAILED (KeyError) x", "KeyError - x".
SPELLINGS = [
    re.compile(rf"(?:\*\*|<b>){DOTTED_CLASS}: (?P<message>[^*<]{{1,1000}})(?:\*\*|</b>)"),
    re.compile(rf"(?:\*\*|<b>|`){DOTTED_CLASS}(?::\*\*|:</b>|\*\*:|</b>:|`:) (?P<message>.+)"),
    re.compile(rf"(?:^|(?<=`)|(?<=: )|(?<=with )|(?<=raised )|(?<=raises )){DOTTED_CLASS}\({QUOTATION}\)"),
    re.compile(rf"`?\b{DOTTED_CLASS}`?,? (?:saying|that says|with (?:the )?message):? {QUOTATION}"),
    re.compile(rf"<class '{DOTTED_CLASS}'>:? (?P<message>.+)"),
    re.compile(rf"(?<=[A-Z]{{2}} )[(\[]{DOTTED_CLASS}[)\]]:? (?P<message>.+)"),
    re.compile(rf"(?:^|(?<=: )){DOTTED_CLASS}(?: : | - | ?\uff1a ?)(?P<message>.+)"),
]
# An exception that the script defines, which may have any name: "BadPlan: no steps".
OWN_CLASS = re.compile(rf"(?!{CLASS}|\w*Warning\b)((?:[A-Z][a-z]{{1,20}}){{2,6}}): (.+)")
# A cheap test for text that may name an exception: "Error", "Unsupported".
HINT = re.compile(rf"{ENDINGS}|{ODD_NAMES}")
# These only carry another exception out of the compiler.
WRAPPERS = frozenset(
    {
        "BackendCompilerFailed",
        "InductorError",
        "InternalTorchDynamoError",
        "LoweringException",
        "SubprocException",
    }
)
# The words with which a wrapper introduces the inner exception: "backend='inductor' raised:".
ANNOUNCEMENT = re.compile(r"(?:backend='[^'\n]{1,80}'|^\w{1,80}) raised(?:: ?| (?=[A-Z])|$)")
CAUSED = "The above exception was the direct cause"
WHILE_HANDLING = "During handling of the above exception"
# The path of a file that isn't the user's: `/site-packages/peft/lora.py`, `<frozen runpy>`.
LIBRARY_PATH = re.compile(
    r"-packages[/\\]|[/\\]torch[/\\]|^torch[/\\]|[/\\][lL]ib[/\\]|torchinductor_|^<(?!stdin|ipy)"
)
# Text before a class that shows it to be source code or eager's exception: "except ", "eager: ".
NOT_THE_FAILURE = re.compile(
    r"""(?:\b(?:except|class|raise|import|isinstance)\b[\w .,(]*|-> |\b(?:print|raises)\(.*["'][^"']*)$"""
    r"|^\W*[eE]ager(?: mode)?(?: raise[sd]| failed| error)?:? +`?$"
)
# The start of a line that can't be an exception's message: "from user code", "Traceback".
NOT_A_MESSAGE = re.compile(
    r"```|~~~|#|from user code|Set TORCH|You can suppress|While executing|The above|During handling"
    r'|target: |File "|Traceback'
)
# A frame's package: `File "/v/site-packages/peft/lora.py"`.
PACKAGE = re.compile(r'File "[^"\n]{0,300}-packages[/\\](\w{1,50})[/\\]')
# The failing line as IPython or rich marks it: `----> 3 f(x)`.
MARKED_LINE = re.compile(r"(?:-{1,6}>|\u2502 \u2771) {0,4}\d{1,6} (.*)")
# What follows the frames under "from user code": "Set TORCH_LOGS", or a closing fence.
TRACED_STACK_END = re.compile(r"```|Set (?:TORCH|torch)|You can suppress|Traceback \(most")
# Dynamo's explanation of a graph break: "Explanation: Dynamo can't trace this".
EXPLANATION = re.compile(r"^\W*Explanation: (.{1,500})", re.MULTILINE)
LONGEST_MESSAGE = 1000
TYPOS = (["NameError"], ["SyntaxError"], ["IndentationError"])
MAX_EXCEPTIONS = 40
# A frame in the compiler's own code, such as torch/_dynamo/utils.py, with the source line below it.
TORCH_FRAME = re.compile(
    r'/(torch/(?:_dynamo|_inductor|_functorch)(?:/\w{1,60}){1,4}\.py)", line (\d{1,6}), in '
    r".{1,100}\n {2,}(?!File )(\S.{7,120})$",
    re.ASCII | re.MULTILINE,
)
MOST_TORCH_LINES = 8


class ExceptionContext(IntEnum):
    """Where in the text an exception appears. The lower the value, the surer that the reporter got it."""

    AFTER_FRAMES = 0
    OWN_LINE = 1
    QUOTED = 2


@dataclass(frozen=True, slots=True)
class ParsedException:
    """An exception found in a text, with the exceptions that wrap it."""

    chain: list[str]  # outermost first
    message: str | None
    context: ExceptionContext
    line: str | None = None  # the failing line of the user's code
    in_library: bool = False  # the last frame is not the user's
    raised_in: str | None = None  # the function of an installed package that raised
    library_function: str | None = None  # the function of a package other than torch that Dynamo was tracing
    traced_packages: tuple[str, ...] = ()  # the packages that Dynamo was tracing, innermost first
    explanation: str | None = None  # the text of Dynamo's "Explanation:" line


@dataclass(frozen=True, slots=True)
class _Head:
    """A line that names an exception's class, such as `RuntimeError: bad shape`."""

    position: int  # the index of the line
    name: str
    rest: str | None  # what follows the colon, or None if there is no colon
    context: ExceptionContext


def find_exceptions(text: str) -> list[ParsedException]:
    """Return the text's exceptions in order. A chain of wrapped exceptions counts as one."""
    if not HINT.search(text) and 'File "' not in text:
        return []
    # The log of a graph break quotes an exception that Dynamo caught.
    lines = [_normalised(without_prefix(line)) for line in text.split("\n") if "[__graph_breaks]" not in line]
    heads = list(islice(_find_heads(lines), MAX_EXCEPTIONS))
    found = []
    index = 0
    while index < len(heads):
        raised, index = _read_chain(heads, index, lines)
        found.append(raised)
    return found


def _normalised(line: str) -> str:
    """Rewrite an exception in the line to the form that Python prints, `Class: message`."""
    if len(line) > 2 * LONGEST_MESSAGE or not HINT.search(line):
        return line
    found = next(filter(None, (spelling.search(line) for spelling in SPELLINGS)), None)
    if not found or HEAD.search(line[: found.start()] + " "):  # this is part of another exception's message
        return line
    return f"{line[: found.start()]}{found['name']}: {found['message']}"


def find_exception(text: str, title: str = "") -> ParsedException | None:
    """Return the exception that the title names, or else the text's first.

    Later exceptions usually come from a launcher, or from another attempt.
    """
    found = find_exceptions(text)
    if not found:
        return None
    shown = [exception for exception in found if exception.context is not ExceptionContext.QUOTED] or found
    if ">>> " in text:  # a session continues after a typo, so a typo's error is rarely the bug
        shown = [
            exception for exception in shown if exception.in_library or exception.chain not in TYPOS
        ] or shown
    named = set(NAMED.findall(title))
    first = next((exception for exception in shown if named.intersection(exception.chain)), shown[0])
    # People quote the message first, and give its traceback further down.
    same = [exception for exception in shown if exception.chain[-1] == first.chain[-1]]
    return next(
        (exception for exception in same if exception.context is ExceptionContext.AFTER_FRAMES), first
    )


def _read_chain(heads: list[_Head], index: int, lines: list[str]) -> tuple[ParsedException, int]:
    """Parse the chain of exceptions that begins at `heads[index]`. Also return the next unread index."""
    group = _chained_heads(heads, index, lines)
    chain, message = _unwrapped(group[0], heads, lines)
    for outer in group[1:]:
        chain = _unwrapped(outer, [], lines)[0] + chain
    after = heads.index(group[-1]) + 1
    if after < len(heads) and heads[after].position == group[-1].position + 1 and heads[after].name in chain:
        after += 1
    start = heads[index - 1].position + 1 if index else 0
    end = heads[after].position if after < len(heads) else len(lines)
    line, in_library = _failing_line(lines, start, group[-1].position, end)
    chain = list(dict.fromkeys(reversed(chain)))[::-1]
    raised_in = _library_function(lines[max(start, group[0].position - 4) : group[0].position])
    traced = "\n".join(lines[group[-1].position : end]).partition("from user code")[2]
    traced = TRACED_STACK_END.split(traced, maxsplit=1)[0]
    traced_in = _library_function(traced.split("\n"), "/torch/")
    packages = tuple(name for name in reversed(PACKAGE.findall(traced)) if name != "torch")[:10]
    below = "\n".join(lines[group[-1].position : min(end, group[-1].position + 4)])
    explanation = found[1] if (found := EXPLANATION.search(below)) else None
    exception = ParsedException(
        chain, message, group[0].context, line, in_library, raised_in, traced_in, packages, explanation
    )
    return exception, after


def _library_function(lines: list[str], *excluded_folders: str) -> str | None:
    """Return the last frame's function, if it is in an installed package and outside `excluded_folders`."""
    frames = FRAME.findall("\n".join(lines))
    path, function = frames[-1] if frames else ("", "")
    path = path.replace("\\", "/")
    is_in_package = "-packages/" in path and not any(folder in path for folder in excluded_folders)
    return function if is_in_package and function else None


def _find_heads(lines: list[str]) -> Iterator[_Head]:
    """Yield each line that names an exception."""
    last_frame = -100
    for position, line in enumerate(lines):
        frames = list(FRAME.finditer(line)) if 'File "' in line else []
        if frames or SHORT_FRAME.match(line) or line.startswith("Traceback (most") or MARKED_LINE.match(line):
            last_frame = position
        is_near = position - last_frame <= 12
        if (
            last_frame >= position - 3
            and (own := OWN_CLASS.fullmatch(line))
            and _ends_frames(lines, position)
        ):
            yield _Head(position, own[1], own[2][:LONGEST_MESSAGE], ExceptionContext.AFTER_FRAMES)
            last_frame = -100
            continue
        if not HINT.search(line) and not (is_near and line[:1].islower()):
            continue
        # In a flattened traceback the exception follows the last frame.
        found = HEAD.search(line, frames[-1].end() if frames else 0)
        if found is None and frames:
            found = HEAD.search(line)
        if found and (head := _parse_head(found, position, is_near, is_flat=bool(frames))):
            yield head
            if head.context is ExceptionContext.AFTER_FRAMES:
                last_frame = -100


def _ends_frames(lines: list[str], position: int) -> bool:
    """Return whether this is the first unindented line under a "Traceback" heading."""
    above = (line for line in reversed(lines[max(0, position - 200) : position]) if not line.startswith(" "))
    return next(above, "").startswith("Traceback (most")


def _parse_head(found: re.Match[str], position: int, is_near: bool, is_flat: bool) -> _Head | None:
    """Turn a match of `HEAD` into a head, or return None if it isn't a raised exception.

    `is_near` says that a frame is shortly above, and `is_flat` that a frame is on the same line.
    """
    line = found.string
    before, name = line[: found.start()], found[1].rpartition(".")[2]
    starts_line = not before.strip(" \t>`*\"'|")
    if NOT_THE_FAILURE.search(before[-80:]):
        return None
    if name == "Exception" and re.search(r"\b[A-Z]\w+ $", before):  # as a debugger's "CUDA Exception: ..."
        return None
    if not NAMED.fullmatch(name) and (name.endswith("Warning") or before or not is_near):
        return None
    if not found[2] and not (is_flat or (starts_line and (is_near or "." in found[1] or not before))):
        return None
    if is_flat or (starts_line and is_near):
        context = ExceptionContext.AFTER_FRAMES
    elif starts_line:
        context = ExceptionContext.OWN_LINE
    else:
        context = ExceptionContext.QUOTED
    rest = line[found.end() : found.end() + LONGEST_MESSAGE]
    if before.count("`") % 2 or before.endswith("```"):
        rest = rest.rpartition("`")[0].rstrip("`") if starts_line else rest.partition("`")[0]
    elif line.startswith("|"):  # a cell of a table
        rest = rest.partition(" |")[0]
    if context is ExceptionContext.QUOTED and not rest.strip() and "." not in found[1]:
        return None
    return _Head(position, name, rest.strip() if found[2] else None, context)


def _chained_heads(heads: list[_Head], index: int, lines: list[str]) -> list[_Head]:
    """Return the heads that Python printed as one chain, starting at `index`, with the cause first."""
    group = [heads[index]]
    previous = heads[index]
    for head in heads[index + 1 :]:
        if head.context is not ExceptionContext.AFTER_FRAMES:
            continue
        between = "\n".join(lines[previous.position : head.position + 1])
        if CAUSED in between or (WHILE_HANDLING in between and WRAPPERS & {head.name, group[0].name}):
            group.append(head)
        elif WHILE_HANDLING in between:
            group = [head]  # the earlier one was caught, and this one is the handler's own
        else:
            break
        previous = head
    return group


def _unwrapped(head: _Head, heads: list[_Head], lines: list[str]) -> tuple[list[str], str | None]:
    """Unwrap an exception such as BackendCompilerFailed.

    Return the classes from this one inwards, and the innermost message.
    """
    chain, rest, position = [head.name], head.rest, head.position
    while rest is not None and len(chain) < 8:
        announced = ANNOUNCEMENT.search(rest)
        is_wrapper = chain[-1] in WRAPPERS or announced is not None
        if announced:
            rest = rest[announced.end() :].removeprefix("\\n")
        if not rest:
            position, rest = _message_below(lines, position)
        inner = HEAD.match(rest) if is_wrapper else None
        if inner is None:
            break
        chain.append(inner[1].rpartition(".")[2])
        rest = rest[inner.end() :].strip() if inner[2] else None
    if chain[-1] in ("SubprocException", "ProcessRaisedException"):
        # Its message is the traceback of a compile worker, or of a rank.
        later = (
            head for head in heads if head.position > position and head.context is not ExceptionContext.QUOTED
        )
        if inner_head := next(later, None):
            names, rest = _unwrapped(inner_head, [], lines)
            chain += names
    return chain, rest or None


def _message_below(lines: list[str], position: int) -> tuple[int, str]:
    """Return the index and the text of a message that starts on a line below its class."""
    for after, line in enumerate(lines[position + 1 : position + 3], start=position + 1):
        if words := line.strip():
            return after, "" if NOT_A_MESSAGE.match(words) else words[:LONGEST_MESSAGE]
    return position, ""


def _failing_line(lines: list[str], start: int, raised_at: int, end: int) -> tuple[str | None, bool]:
    """Return the innermost line of the user's code, and whether the last frame was in a library.

    The frames under Dynamo's "from user code" count as the innermost.
    """
    line = None
    is_user_frame = in_library = False
    for position in range(start, end):
        text = lines[position].strip()
        if position > raised_at and text.startswith(("```", "Traceback (most", "###")):
            break
        if frame := FRAME.match(text) or SHORT_FRAME.match(text):
            is_user_frame = not LIBRARY_PATH.search(frame[1] or "")
            if position <= raised_at:
                in_library = not is_user_frame
            following = lines[position + 1].strip() if position + 1 < len(lines) else ""
            is_source = following and position + 1 != raised_at and not FRAME.match(following)
            if is_user_frame and frame.re is FRAME and is_source and not following.startswith(("```", "...")):
                line = following[:LONGEST_MESSAGE]
        elif is_user_frame and (marked := MARKED_LINE.match(text)):
            line = marked[1].strip(" \u2502")[:LONGEST_MESSAGE]
    return line, in_library


def lines_in_torch(text: str) -> list[TracebackLine]:
    """Return the text's last eight frames in the compiler's own code, each with its source line."""
    found = dict.fromkeys(TORCH_FRAME.findall(text.replace("\\", "/")))
    frames = [TracebackLine(file=file, line=line, code=code.strip()) for file, line, code in found]
    return frames[-MOST_TORCH_LINES:]
