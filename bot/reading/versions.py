"""Finds each mention of a package's version, and what the author says of that version."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from packaging.utils import canonicalize_name

from bot.reading.version_claims import VersionClaim, opinion_of
from workers.environments.packages import project_of

# These, and those in a traceback's paths, are recognised in prose and in tables. Any is in `name==1.0`.
KNOWN_NAMES = """
    accelerate bitsandbytes compel datasets deepspeed diffusers einops flash-attn huggingface-hub lightning
    nexfort numpy onediff onnx onnxscript optimum peft python pytorch-lightning safetensors scipy sglang
    tensordict timm tokenizers torch torchao torchaudio torchvision transformers triton trl vllm
    xformers
"""
KNOWN = frozenset(KNOWN_NAMES.split())
OTHER_NAMES = {
    "pytorch": "torch",
    "pt": "torch",
    "cpython": "python",
    "py": "python",
    "triton-windows": "triton",
}
IN_A_PATH = re.compile(r"-packages[/\\]([A-Za-z]\w{0,60})[/\\]")
MOST_IN_PATHS = 30
VERSION = re.compile(
    r"\d(?<![\d.]\d)\d{0,3}\.\d{1,3}(?:\.\d{1,4})?(?:(?:a|b|rc)\d{1,3})?(?:\.?(?:post|dev)\d{0,14}){0,2}"
    r"(?:\+[a-zA-Z0-9]{1,40}(?:[._][a-zA-Z0-9]{1,40}){0,6})?"
)
# What may stand between a name and its version: "`diffusers` version: ", " (GPU?): ", " | ", "==", " v".
NAME_BEFORE = re.compile(
    r"""(?<![\w/\\.-])([a-z][a-z0-9_-]{0,40}?)
    ((?:\.__version__\)?|[\s`*'":=|@,(-]|\bversions?\b|\(gpu\?\)|\bis\b|\bto\b
      |\b(?:nightly|stable|release|build|cpu)\b){0,12}?v?)$""",
    re.VERBOSE,
)
PRINTED_VERSION = re.compile(r"\b(\w{1,30})\.__version__[)\"'; ]{0,6}\n['\"]?$")
PIP_SHOW = re.compile(r"\bname: ([\w.-]{1,40})\nversion: $")
NOT_A_VERSION_AFTER = re.compile(
    r"\.\d|[/\\%]|-py|e-?\d| ?(?:x|s|ms|us|sec|seconds|GB|GiB|MB|it/s|times)\b|[a-zA-Z]"
)
PREPOSITION = re.compile(
    r"(?:^|\b(?:on|in|with|from|to|had|was|is|under|using|at|and|or|since|not|version)[: ]|[-\[(>:,|*\u2192])"
    r" ?[`*']{0,2}v?$"
)
A_RELEASE = re.compile(r" (?:RC|rc|release|nightly|wheel|build)")
KNOWN_NAME = re.compile("|".join([*(name.replace("-", "[-_]") for name in sorted(KNOWN)), r"\bp[ty] ?$"]))
# The package that a number without a name is about: the last one named, unless only as part of a path.
SUBJECT = re.compile(
    r"(?<![\w./-])(?:py(?=torch))?(torch|diffusers|transformers|accelerate|peft|triton|numpy|vllm|sglang"
    r"|einops)"
    r"(?![\w/-]|\.\w)"
)
OTHER_SUBJECT = re.compile(
    r"\b(?:cuda|rocm|cudnn|nccl|gcc|ubuntu|driver|tensorflow|tf|keras|jax|sd|diffusion|glibc|returns?"
    r"|gives?|values?|(?:error|result|output|diff) (?:is|was))\b"
    r"[^,;]{0,20}$"
)


class VersionSource(IntEnum):
    """How a version is given. The lower, the surer it is that it was the one installed."""

    COLLECTED = 0  # the head of collect_env's output
    REPORT = 1  # "Accelerate version: 0.17.1"
    LISTING = 2  # a pin, a row of a table, a line of its own
    CONDA = 3  # conda lists packages that pip has replaced
    SENTENCE = 4
    BARE = 5  # a number without a name


@dataclass(frozen=True, slots=True)
class VersionMention:
    package: str
    version: str
    form: VersionSource
    opinion: VersionClaim = VersionClaim.NONE


def find_mentions(text: str, words: str) -> Iterator[VersionMention]:
    """Names with versions are looked for in the whole `text`, bare numbers only in the author's `words`."""
    in_paths = set(packages_in_paths(text)[:MOST_IN_PATHS])
    yield from filter(None, (_named_mention(found, in_paths) for found in VERSION.finditer(text)))
    if "orch" not in text and re.search("[tT]ensor[fF]low|[kK]eras", text):
        return  # their releases are numbered as torch's are
    for found in VERSION.finditer(words):
        if (mention := _bare_mention(found)) and not _named_mention(found, in_paths):
            yield mention


def packages_in_paths(text: str) -> list[str]:
    """Return the projects whose installed files the text names, as a traceback does."""
    return [project_of(module) for module in dict.fromkeys(IN_A_PATH.findall(text))]


def _named_mention(found: re.Match[str], in_paths: set[str]) -> VersionMention | None:
    text, start = found.string, found.start()
    if NOT_A_VERSION_AFTER.match(text, found.end()):
        return None
    window = text[max(0, start - 100) : start].lower()
    line = window.rpartition("\n")[2]
    if shown := PIP_SHOW.search(window):
        return _checked(VersionMention(canonicalize_name(shown[1]), found[0], VersionSource.LISTING))
    if line.strip("'\"v "):
        return _after_its_name(found, line, in_paths)
    # A session has the question on the line before, and a form has it as a heading.
    if printed := PRINTED_VERSION.search(window):
        return _checked(VersionMention(printed[1], found[0], VersionSource.LISTING))
    heading = window.rstrip("v \n").rpartition("\n")[2]
    return _after_its_name(found, heading, in_paths) if heading.endswith(("version", "version:")) else None


def _after_its_name(found: re.Match[str], line: str, in_paths: set[str]) -> VersionMention | None:
    """`line` is what stands before the version, in lower case."""
    is_pinned = line.endswith("==")
    may_be_in_a_path = any(name in line.replace("_", "-") for name in in_paths)
    if not (is_pinned or may_be_in_a_path or KNOWN_NAME.search(line)):
        return None
    line = re.sub(r"\s+", " ", line).replace("pytorch/pytorch:", "pytorch ")
    named = NAME_BEFORE.search(line)
    if named is None:
        return None
    name = canonicalize_name(named[1])
    package = OTHER_NAMES.get(name, name)
    before = line[: named.start()]
    is_packaged = before.startswith("[pip") or " install " in before
    is_listed = not before.strip(" -*|`#>+\u2022\U0001f917")
    if package not in KNOWN | in_paths and not (is_pinned and (is_listed or is_packaged)):
        return None
    if before.startswith(("[conda]", "[pip")):
        return _checked(
            VersionMention(package, found[0], VersionSource.LISTING if is_packaged else VersionSource.CONDA)
        )
    opinion = opinion_of(found.string, found.start(), found.end())
    form = VersionSource.LISTING if is_listed or is_pinned or is_packaged else VersionSource.SENTENCE
    if is_listed and "version" in named[2] and ":" in named[2]:
        is_collected = "Is debug build" in found.string[found.end() : found.end() + 40]
        form = VersionSource.COLLECTED if is_collected else VersionSource.REPORT
    return (
        None if opinion is VersionClaim.BOUND else _checked(VersionMention(package, found[0], form, opinion))
    )


def _bare_mention(found: re.Match[str]) -> VersionMention | None:
    text, start, version = found.string, found.start(), found[0]
    before = text[max(0, start - 150) : start].lower()
    line = before.rpartition("\n")[2]
    if A_RELEASE.match(text, found.end()):
        line = line.removesuffix("the ")
    if NOT_A_VERSION_AFTER.match(text, found.end()) or not PREPOSITION.search(line[-20:]):
        return None
    is_item = not line.strip("-*|`'v ")
    subjects = SUBJECT.findall(before if is_item else line.rpartition(". ")[2])
    is_like_torch = re.match(r"2\.\d\d?\b", version)
    package = subjects[-1] if subjects else "torch"
    if is_like_torch and package not in ("triton", "numpy"):
        package = "torch"
    opinion = opinion_of(text, start, found.end())
    if (
        (package == "torch" and not is_like_torch)
        or opinion is VersionClaim.BOUND
        or OTHER_SUBJECT.search(line)
    ):
        return None
    if re.search(r"(?:\[v?|(?:^|\n)[#* ]{0,6}versions?[:*]{0,3}\n[-*`v' ]{0,4})$", before):
        # A title's tag, or the whole answer to a form's "Versions".
        return VersionMention(
            package,
            version,
            VersionSource.SENTENCE if line.endswith(("[", "[v")) else VersionSource.LISTING,
            opinion,
        )
    is_labelled = re.search(r"\w[:(,] ?$", line)  # as something that we don't know
    is_sure = (
        version.count(".") > 1
        or "+" in version
        or re.search(r"\b(?:i'm on|i am on|using|tested)[\w ]{0,20}$", line)
    )
    if opinion is VersionClaim.NONE and (is_labelled or not is_sure or package != "torch"):
        return None
    return VersionMention(package, version, VersionSource.BARE, opinion)


def _checked(mention: VersionMention) -> VersionMention | None:
    plausible = {"torch": r"[012]\.", "python": r"3\.\d"}.get(mention.package, "")
    is_wanted = re.match(plausible, mention.version) and not mention.package.startswith("nvidia-")
    return mention if is_wanted else None
