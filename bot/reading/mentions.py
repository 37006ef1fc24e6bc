"""Finds what an issue mentions beside its script: packages, output, links, a test, and tensor shapes."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from math import prod

from packaging.utils import canonicalize_name

from bot.reading.posts import ParsedPost
from bot.reading.versions import packages_in_paths
from workers.environments.packages import ALLOWED, NEIGHBOURS
from workers.schema.triage import ATTACHMENT, DescribedTensor

MOST_PACKAGES = 500
MOST_OUTPUT_LINES = 40
LONGEST_LINE = 300
# A command that installs packages, capturing its arguments: `pip install -U peft einops`.
INSTALL = re.compile(r"\b(?:pip3? install|uv add|poetry add|conda install)((?: +[^\s`;&|#]{1,100}){1,30})")
# A requirement, capturing the project's name: `"peft>=0.10"`.
REQUIREMENT = re.compile(r"""["']?([A-Za-z][\w.-]{0,60})(?:[\[=<>~].*)?["']?""")
# An option of pip with a value that is no project: ` -r requirements.txt`, ` --index-url URL`.
TAKES_A_VALUE = re.compile(r" (?:-[rcefi]|--[\w-]*(?:url|links|requirement|constraint|editable|target)) +\S+")
# The place where a traceback enters the compiler: `torch/_dynamo`, "from user code".
INTO_THE_COMPILER = re.compile(r"torch[/\\]_(?:dynamo|inductor|functorch|export)|from user code")
# Words that say that a package is there: "is installed", "is present".
ABOUT_INSTALLING = re.compile(r"install|is present")
# Printed values in a comment: `tensor([1., 2.])`, `[0, 1]`.
SHOWS_VALUES = re.compile(r"(?:tensor\(|torch\.Size\(|\[-?\d).*")
# A call of print, with its label and its comment: `print("sum", y)  # => 3`.
PRINT = re.compile(
    r"""print\((?:["'](?P<label>[^"'{}]{1,100})["'], ?)?[^#]*\) *(?:# *(?:=>|->)? *(?P<note>.+))?"""
)
# A simple printed value: `-1.5`, `True`, `(2, 3)`.
A_VALUE = re.compile(r"-?\d[\d.e+-]*|True|False|nan|inf|None|\([-\d, ]*\)|\[[-\d.,e \[\]]*\]")
# A sign that a line could be a script's output: a digit, `nan`, `torch.float32`.
LOOKS_PRINTED = re.compile(r"\d|True|False|nan|inf|None|torch\.")
# The start of the environment dump that ends an issue: `### Versions`.
ENVIRONMENT = re.compile(
    r"^(?:#+ *(?:Versions|System Info)|Collecting environment|PyTorch version)", re.MULTILINE
)

MOST_LINKS = 3
# A link that probably leads to a script, even if we can't fetch it: `https://pastebin.com/abc`.
ANY_SCRIPT_LINK = re.compile(
    r"https?://(?:gist\.github(?:usercontent)?\.com|colab\.research\.google\.com|(?:www\.)?kaggle\.com/code"
    r"|pastebin\.com|[^\s)]{1,300}\.ipynb|github\.com/[^\s)]{0,200}files/[^\s)]{1,200}\.(?:py|zip)\b)"
    r"|(?i:repro|script|example)[^\n]{0,60}https?://[^\s)]{1,300}\.py\b"
)
# A link that the runner can fetch, to an attachment or a gist: `https://gist.github.com/ann/0123abcd`.
ON_GITHUB = re.compile(
    r"https?://(?:gist\.github(?:usercontent)?\.com/(?:[\w-]{1,40}/)?(?P<gist>[0-9a-f]{8,32})"
    rf"(?:/(?:raw/)?(?P<revision>[0-9a-f]{{40}})(?!/))?|(?:www\.)?(?P<attachment>{ATTACHMENT}))(?![\w-]|\.\w)",
    re.ASCII,
)

MOST_FILES = 2000  # file names that are examined; a log can hold any number
NEARBY = 400  # characters on each side of a file's name
# The relative path of a Python file: `test/test_ops.py`. An absolute path fits only the reporter's machine.
FILE = re.compile(r"(?<![\w./\\:~-])(?:\.[/\\])?(\w[\w./\\-]{0,300}\.py)(?![\w/])")
# What follows the file in a pytest id: `::TestOps::test_add[cpu]`.
TEST_ID = re.compile(r"(?:::\w++){1,3}(?:\[(?:[^\[\]`]|\[[^\[\]`]*+\])++\])?")
# What follows the file in a unittest command: ` TestOps.test_add`.
METHOD = re.compile(r" +([A-Z]\w*)\.(test\w*)")
# pytest's filter with a single word: ` -k test_add`.
KEYWORD = re.compile(r" -k[ =]?['\"]?(\w+)(?=['\"`]| -| *$)")
# The start of a command up to its file: `python3 `.
PYTHON = re.compile(r"\bpython[\d.]* +$")
# The start of a pytest command up to its file: `python -m pytest -x `.
PYTEST = re.compile(r"(?:^ *|[`$>] ?|-m |=\S* )py\.?test(?: +-[\w=-]++)* +['\"]?$")

MOST_TENSORS = 12
MOST_ELEMENTS = 50_000_000  # in one tensor
MOST_LINES_READ = 200
# The size used for a symbol, as in (s0, 16) or (B, 3, 32, 32). Dynamo would specialise on 0 and 1.
ANY_SIZE = 4
SIZE = r"(?:\d{1,7}|s\d{1,3}|[A-Z]|batch(?:_size)?)"
# A tensor's shape: "shape (B, 3, 32, 32)", `torch.Size([2, 8])`, "the same shape". The groups `bare` and
# `crossed` count only after an input's name: `ids: [2, 16]`, "`x` is 8x4".
SHAPE = re.compile(
    r"(?!(?<=\.)(?:shape\[|size\())"  # code that reads one size, such as `x.shape[0]`
    r"(?:\b[Ss](?:hape[ds]?|ize)\b[^(\[\n]{0,20}(?:\(?\[|\()|\b(?:tensor|input)s? (?:of |is )?[(\[]"
    rf"|Tensor ?\[|(?P<bare>(?:[#:]|\b(?:is|are|an?|of|long|bool)|Tensor|(?<=`)) [(\[]))"
    rf" ?(?P<sizes>{SIZE}(?: ?, ?{SIZE}){{0,7}}),? ?[)\]]"
    rf"|(?<= )(?P<crossed>{SIZE}(?: ?[x\u00d7] ?{SIZE}){{1,7}})\b|\bsame (?:shape|size)\b"
)
# What may lie between names that share a shape: "`q`, `k` and `v`".
BETWEEN_NAMES = re.compile(r"`?(?:, |,? and )`?")
# A dtype's name: "bfloat16", "long", `LongTensor`.
DTYPE = re.compile(
    r"(?i)\b(b?float16|float32|float64|u?int8|int32|int64|bool|half|double|long|int(?:eger)?)(?:tensor)?\b"
)
DTYPES = {"half": "float16", "double": "float64", "long": "int64", "int": "int64", "integer": "int64"}
# The end of one tensor's description, within which its dtype is found: "; ", or the next `FakeTensor(`.
CLAUSE_END = re.compile(r"(?=FakeTensor\()|[.;] |(?<!`) and (?=`?\w+`? (?:is|has|an?|of)\b)")


def installed_packages(text: str, with_versions: Iterable[str]) -> list[str]:
    """Return the packages that the issue shows to be installed: by a version, a `pip install` or a path."""
    commands = (TAKES_A_VALUE.sub("", words) for words in INSTALL.findall(text))
    requirements = (REQUIREMENT.fullmatch(word) for words in commands for word in words.split())
    names = [
        *with_versions,
        *packages_in_paths(text),
        *(canonicalize_name(found[1]) for found in requirements if found),
    ]
    return list(dict.fromkeys(names))[:MOST_PACKAGES]


def packages_under_the_compiler(text: str) -> list[str]:
    """Return the packages other than torch whose paths follow the compiler's first frame, the last first."""
    entry = INTO_THE_COMPILER.search(text)
    names = packages_in_paths(text[entry.start() :]) if entry else []
    return [name for name in reversed(names) if name != "torch"][:MOST_PACKAGES]


def named_packages(words: str, script: str) -> list[str]:
    """Return the allowed packages that the prose names, if their presence may change the script's run.

    That is so if the sentence is about installing, or if a library in the script has them as `NEIGHBOURS`.
    """
    neighbours = {name for library, names in NEIGHBOURS.items() if library in script for name in names}
    sentences = re.split(r"[.!?]\s|\n", INSTALL.sub("", words).lower())
    return [
        name
        for name in ALLOWED
        if name not in ("torch", "numpy")
        and any(
            re.search(rf"(?<![\w/.-]){name}(?![\w/-])", sentence)
            and (name in neighbours or ABOUT_INSTALLING.search(sentence))
            for sentence in sentences
            if name in sentence
        )
    ]


def shown_output(post: ParsedPost, script: str) -> list[str]:
    """Return the lines that may be the script's output: pasted lines, values in comments, inline code."""
    text = ENVIRONMENT.split(post.text, maxsplit=1)[0]
    code, words = set(map(str.strip, script.split("\n"))), set(map(str.strip, post.words.split("\n")))
    lines = list(_printed_in_comments(script))
    for line in map(str.strip, text.split("\n")):
        if line in code:
            lines += SHOWS_VALUES.findall(line.partition("#")[2])
        elif line in words:
            lines += re.findall(r"`([^`]{1,300})`", line)
        elif not line.startswith(("```", "File ", ">>>")):
            lines.append(line)
    printed = (line[:LONGEST_LINE] for line in dict.fromkeys(lines) if LOOKS_PRINTED.search(line))
    return list(islice(printed, MOST_OUTPUT_LINES))


def _printed_in_comments(script: str) -> Iterator[str]:
    """Yield the output that a comment beside or just below a `print` says it gives."""
    label: str | None = None  # the label of the last print; None once other code follows it
    for line in (line.strip()[:LONGEST_LINE] for line in script.split("\n")):
        if printed := PRINT.fullmatch(line):
            label, note = printed["label"] or "", printed["note"] or ""
        elif line.startswith("#") and label is not None:
            note = line.lstrip("#=-> ")
        else:
            label = None
            continue
        if value := A_VALUE.match(note):
            yield f"{label} {value[0]}".strip()
        elif note:
            yield note


def links_to_fetch(text: str) -> list[str]:
    """Return the first three links to a gist or a GitHub attachment, each as a `ScriptLink`."""
    links = (
        found["attachment"] or "/".join(filter(None, ["gist.github.com", found["gist"], found["revision"]]))
        for found in ON_GITHUB.finditer(text)
    )
    return list(dict.fromkeys(links))[:MOST_LINKS]


def named_test(text: str) -> str | None:
    """Return pytest's arguments for the test that the text names, or None.

    A command outranks a log: it says what the reporter ran, while a log lists every test that failed.
    """
    found = filter(None, (_test_at(match, text) for match in islice(FILE.finditer(text), MOST_FILES)))
    _, test = min(found, key=lambda ranked: ranked[0], default=(0, None))
    return test


def _test_at(match: re.Match[str], text: str) -> tuple[int, str] | None:
    """Return a rank and the test that is named at this file name. A lower rank is more exact."""
    file = match[1].replace("\\", "/")
    before = text[max(0, match.start() - NEARBY) : match.start()].rpartition("\n")[2]
    after = text[match.end() : match.end() + NEARBY].partition("\n")[0]
    is_command = "test" in before and PYTEST.search(before) is not None
    if names := TEST_ID.match(after):
        return 0 if is_command else 1, file + names[0]
    if (method := METHOD.match(after)) and PYTHON.search(before):
        return 2, f"{file}::{method[1]}::{method[2]}"
    if not is_command:
        return None
    keyword = KEYWORD.search(after)
    return (3, shlex.join([file, "-k", keyword[1]])) if keyword else (4, file)


def described_tensors(text: str, names: Sequence[str]) -> list[DescribedTensor]:
    """Return the tensors whose shape the text gives, each with the one of `names` that it is said of."""
    lines = (line[:2000] for line in text.split("\n") if SHAPE.search(line[:2000]))
    found: list[DescribedTensor] = []
    for line in islice(lines, MOST_LINES_READ):
        for clause in CLAUSE_END.split(line):
            found += _tensors_in(clause, names, found[-1].shape if found else None)
    return sorted(dict.fromkeys(found), key=lambda tensor: tensor.name is None)[:MOST_TENSORS]


def _tensors_in(
    clause: str, names: Sequence[str], last_shape: tuple[int, ...] | None
) -> Iterator[DescribedTensor]:
    """Yield the tensors that one clause describes. `last_shape` is what "the same shape" means."""
    dtype = found[1].lower() if (found := DTYPE.search(clause)) else "float32"
    start = 0
    for match in SHAPE.finditer(clause):
        sizes = re.findall(SIZE, match["sizes"] or match["crossed"] or "")
        shape = tuple(int(size) if size.isdigit() else ANY_SIZE for size in sizes) or last_shape
        named = _last_names(clause[start : match.end()], names)
        start = match.end()
        is_surely_a_shape = match["sizes"] and not match["bare"]
        if shape and prod(shape) <= MOST_ELEMENTS and (named or is_surely_a_shape):
            for name in named or [None]:
                yield DescribedTensor(name=name, shape=shape, dtype=DTYPES.get(dtype, dtype))


def _last_names(text: str, names: Sequence[str]) -> Sequence[str | None]:
    """Return the last of `names` in the text, with those that are listed right before it."""
    found = [word for word in re.finditer(r"\w+", text) if word[0] in names]
    listed = found[-1:]
    for word in reversed(found[:-1]):
        if not BETWEEN_NAMES.fullmatch(text, word.end(), listed[0].start()):
            break
        listed.insert(0, word)
    return [word[0] for word in listed]
