"""What an issue shows beside its script: the packages that the reporter has, and the script's output."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from packaging.utils import canonicalize_name

from bot.reading.posts import ParsedPost
from bot.reading.versions import packages_in_paths
from workers.environments.packages import ALLOWED, NEIGHBOURS

MOST_PACKAGES, MOST_LINES, LONGEST_LINE = 500, 40, 300
INSTALL = re.compile(r"\b(?:pip3? install|uv add|poetry add|conda install)((?: +[^\s`;&|#]{1,100}){1,30})")
REQUIREMENT = re.compile(r"""["']?([A-Za-z][\w.-]{0,60})(?:[\[=<>~].*)?["']?""")
# What follows these is a file, a folder or an index, and no project.
TAKES_A_VALUE = re.compile(r" (?:-[rcefi]|--[\w-]*(?:url|links|requirement|constraint|editable|target)) +\S+")
INTO_THE_COMPILER = re.compile(r"torch[/\\]_(?:dynamo|inductor|functorch|export)|from user code")
OF_INSTALLING = re.compile(r"install|is present")
SHOWS_VALUES = re.compile(r"(?:tensor\(|torch\.Size\(|\[-?\d).*")
PRINT = re.compile(
    r"""print\((?:["'](?P<label>[^"'{}]{1,100})["'], ?)?[^#]*\) *(?:# *(?:=>|->)? *(?P<note>.+))?"""
)
A_VALUE = re.compile(r"-?\d[\d.e+-]*|True|False|nan|inf|None|\([-\d, ]*\)|\[[-\d.,e \[\]]*\]")
LOOKS_PRINTED = re.compile(r"\d|True|False|nan|inf|None|torch\.")
ENVIRONMENT = re.compile(
    r"^(?:#+ *(?:Versions|System Info)|Collecting environment|PyTorch version)", re.MULTILINE
)


def installed_packages(text: str, with_versions: Iterable[str]) -> list[str]:
    """Return the projects that the issue shows to be packages: by a version, a `pip install` or a path."""
    commands = (TAKES_A_VALUE.sub("", words) for words in INSTALL.findall(text))
    requirements = (REQUIREMENT.fullmatch(word) for words in commands for word in words.split())
    names = [
        *with_versions,
        *packages_in_paths(text),
        *(canonicalize_name(found[1]) for found in requirements if found),
    ]
    return list(dict.fromkeys(names))[:MOST_PACKAGES]


def packages_under_the_compiler(text: str) -> list[str]:
    """Return the projects that a traceback passes through once it is in the compiler, the innermost first."""
    entry = INTO_THE_COMPILER.search(text)
    names = packages_in_paths(text[entry.start() :]) if entry else []
    return [name for name in reversed(names) if name != "torch"][:MOST_PACKAGES]


def named_packages(words: str, script: str) -> list[str]:
    """Return the allowed packages that may change what the script does, and that the author speaks of."""
    beside = {name for library, names in NEIGHBOURS.items() if library in script for name in names}
    sentences = re.split(r"[.!?]\s|\n", INSTALL.sub("", words).lower())
    return [
        name
        for name in ALLOWED
        if name not in ("torch", "numpy")
        and any(
            re.search(rf"(?<![\w/.-]){name}(?![\w/-])", sentence)
            and (name in beside or OF_INSTALLING.search(sentence))
            for sentence in sentences
            if name in sentence
        )
    ]


def shown_output(post: ParsedPost, script: str) -> list[str]:
    """Return what may be the script's output: lines beside it, values in comments, and inline code."""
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
    return list(islice(printed, MOST_LINES))


def _printed_in_comments(script: str) -> Iterator[str]:
    """Yield the lines that comments say a `print` gives: beside it, or in the comments right below it."""
    label: str | None = None  # while the lines follow a print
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
        elif note and line.startswith("#"):
            yield note
