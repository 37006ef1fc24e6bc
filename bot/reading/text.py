"""Limits and normalises an issue's text, and tells a program's output from what a person wrote."""

import re
from collections.abc import Iterable

from workers.errors import UnusableInputError

LIMIT_BYTES = 2 * 1024 * 1024
MAX_COMMENTS = 2500  # GitHub closes a thread at that many
TOO_LARGE = "the issue's text is over the limit of 2 MB; cut its logs down"

# A terminal's colour code, even with its escape character mangled: ESC and then "[31m".
COLOUR_CODE = re.compile(r"[\x1b\ufffd\u241b]\[[0-9;]{0,20}[mKA]")
# A character that can't be stored: NUL, or half of a surrogate pair.
UNWRITABLE = re.compile(r"[\x00\ud800-\udfff]")

# The prefixes that launchers and loggers put before a line: "[rank0]:E0317 07:53:56.0 22 f.py:2] [1/0]".
LOG_PREFIX = re.compile(
    r"""(?:(?:
        \[(?:rank|default)\d{1,5}\]:
      | \([\w:. ]{1,50}pid=\d{1,9}[^()\n]{0,40}\)
      | [VIWEF]\d{4}\ \d\d:\d\d:[\d.]{2,12}\ {1,6}\d{1,20}\ \S{1,200}\]
      | (?:DEBUG|INFO|WARNING|ERROR|CRITICAL)\ \d\d-\d\d\ [\d:.]{8,12}(?:\ \[?[\w./]{1,80}:\d{1,6}\])?
      | \[(?:\d{4}-\d\d-\d\d[ T])?\d\d:\d\d:\d\d[^\]\n]{0,30}\]
      | \d{4}-\d\d-\d\d[ T]\d\d:\d\d:[\d.,]{2,14}Z?
      | torch\.[\w.]{1,80}:\ \[[A-Z]{4,8}\]
      | \[\d{1,4}/\d{1,4}(?:_\d)?\]
      | \[__[a-z_]{1,30}\]
      | E(?=\ \ \ )
    )\ ?){1,6}""",
    re.VERBOSE,
)
# A frame of a traceback: `File "repro.py", line 3, in f`.
FRAME = re.compile(r'File "([^"\n]{1,400})", line \d{1,7}(?:,? in ([\w<>.]{1,200}))?')
# A frame as IPython, pytest and rich print it: `File ~/repro.py:3, in f`, `Cell In[2], line 3`.
SHORT_FRAME = re.compile(
    r"(?:File |\u2502 )?\[?((?:[~/.]|[A-Z]:\\)[^\s\]]{1,400}\.py)(?:\]\(\S{1,400}\))?"
    r"(?::\d{1,7})?[,:]? in ([\w<>.]{1,200})"
    r"|Cell In ?\[\d{1,6}\], line \d|<ipython-input-[\w-]{1,40}> in "
)
# The start of a line of a log or of boilerplate: "INFO ready", "[pip3] torch==2.4.0", "Set TORCH_LOGS".
LOG_LINE = re.compile(
    r"\s*+(?:DEBUG\b|INFO\b|WARNING\b|\[(?:pip3?|conda)\]|\d\d/\d\d/\d{4} |[-*] \[[ xX]\] |Traceback \(most"
    r"|\S{1,300}:\d{1,6}: \w{0,40}Warning: |Set TORCH|Set torch\._dynamo|You can suppress this exception"
    r"|For more details about this graph break|Hint: |Explanation: |CUDA kernel errors|For debugging consider"
    r"|Compile with `TORCH_USE|cc:? @|(?:\w{0,20}Args|Namespace)\(|Vulnerability |Flags: )"
)


def refuse_oversize(texts: Iterable[str]) -> None:
    if sum(len(text.encode(errors="replace")) for text in texts) > LIMIT_BYTES:
        raise UnusableInputError(TOO_LARGE)


def clean(text: str) -> str:
    """Normalise line endings, and remove colour codes, unstorable characters and trailing whitespace."""
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    text = UNWRITABLE.sub("\ufffd", COLOUR_CODE.sub("", text))
    return "\n".join(line.rstrip() for line in text.split("\n")).strip("\n")


def without_prefix(line: str) -> str:
    """Remove what launchers and loggers put before a line, such as a rank or a timestamp."""
    found = LOG_PREFIX.match(line)
    return line[found.end() :] if found else line


def indentation(line: str) -> int:
    return len(line) - len(line.lstrip())


def mark_output(lines: list[str]) -> list[bool]:
    """Return for each line whether it belongs to a log, a diff or a traceback, quoted source included."""
    marks = []
    quoting = 0  # how many more lines may be quoted source
    depth = 0
    in_diff = False
    for line in lines:
        in_diff = line.startswith("@@ -") or (in_diff and line[:1] in " +-")
        if in_diff:
            marks.append(True)
        elif not line:
            marks.append(False)
            quoting = 0
        elif ('File "' in line and FRAME.search(line)) or line.endswith("fall back to eager by setting:"):
            marks.append(True)
            quoting, depth = 12, indentation(line)
        elif quoting and (
            indentation(line) > depth or line.startswith(("import torch._dy", "torch._dynamo.c"))
        ):
            marks.append(True)
            quoting -= 1
        else:
            marks.append(bool(LOG_PREFIX.match(line) or LOG_LINE.match(line)))
            quoting = 0
    return marks
