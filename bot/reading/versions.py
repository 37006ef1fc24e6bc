"""Finds each mention of a package's version, and what the author says of that version.

What a sentence says of a version in it: that it works, that it fails, or neither.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from packaging.utils import canonicalize_name

from workers.environments.packages import project_of

CLAUSE_BREAK = re.compile(r"[.!?;]\s|\n|, | but | while | whereas | however| though\b|[()]| - (?=\w+ \w)")
A_VERSION = re.compile(r"\d\.\d")
FINE = re.compile(
    r"\bwork(?:s|ed|ing)?\b|\bfine\b|\bok(?:ay)?\b|\bpass(?:es|ed)?\b(?! (?:a|an|the|it)\b)|\bgood\b|succe"
    r"|\bcorrect(?:ly)?\b|\bright (?:result|answer|value)|used to|(?:was|were) supported|\bunaffected|\u2705"
    r"|\b(?:it|this|that|still) (?:compile[sd]|ran)\b"
    r"|\b(?:is|was|been|seems(?: to be)?) (?:already )?fixed\b"
)
# These hold one of those words in another sense: "I am working with", "the backward pass", "fine-tuning".
OTHER_SENSE = re.compile(
    r"\b(?:i|we|while|when)(?:'\w\w?)? "
    r"(?:(?:am|are|was|were|have|had|been|also|still|now|\w{1,20}ly) ){0,3}work\w*"
    r"|^\W*(?:currently )?working with\b|\b(?:at|my|our) work\b|\bwork\w* around\b"
    r"|\b(?:forward|backward|fusion|graph) pass\w*|\bfine[- ](?:tun|grain)|successfully installed"
)
BROKEN = re.compile(
    r"\bfail|\bbroke|\bbreaks?\b|\bbad\b|\bcrash|\berror|\bbug\b|\brepro|regress|\bwrong|incorrect|\bhappen"
    r"|\braise|\boccur|\bproblem|\bissue\b|\baffected|\bpresent\b|segfault|\bhangs\b|\bstarted\b|\u274c"
)
DENIAL = re.compile(
    r"(?:\bnot|n't|\bno(?: longer)?|\bstop(?:s|ped)|\bnever|\bwithout|\bcannot|\bunable to)"
    r" (?:\w{1,12} ){0,2}$"
)
LEFT_BEHIND = re.compile(
    r"(?:upgrad|updat|went|mov|switch|migrat|bump|going"
    r"|regress)\w*+ (?:\w{1,15} ){0,3}from (?:\w{1,15}+ ?)?\W{0,3}$"
    r"|downgrad|(?:rolling|roll|going|went|revert\w*) back|\brevert"
    r"|work-?around\W{1,4}(?:\w{1,12} ){0,2}(?:install|pin|use)"
)
MOVED_TO = re.compile(
    r"(?:\d[`*]* (?:\w+ )?to|->|\u2192|(?:upgrad|updat)\w+ to|\bsince) (?:\w{1,15}+ ?)?\W{0,3}$"
)
CONTRAST = re.compile(
    r"^(.*),? but (?:not|does|did|it does) (?:on|in|with) (?:\w{1,15}+ ?)?\W{0,3}\Z", re.MULTILINE
)
UNCOMPILED = re.compile(r"\beager|without (?:`?torch.)?compil|uncompiled")
A_BOUND = re.compile(
    r"(?:(?<![-=])[<>]=?|\b(?:before|until|prior to|requires?|e\.g\.,?|than"
    r"|will be \w+ in)) ?(?:\w{1,12}+ ?){0,2}$"
)
# "- torch 2.5, python 3.10: works" judges every version in the row.
ROW_VERDICT = re.compile(r"[^\n:;]{0,60}?(?::|->|=>|\u2192| -) ([^\n\d,.]{1,20})\.?(?:\n|\Z)")


class VersionClaim(Enum):
    NONE = auto()
    FINE = auto()
    BROKEN = auto()
    BOUND = auto()  # "2.7+", "before 2.4": nobody says that it was run


OPPOSITE: dict[VersionClaim | None, VersionClaim] = {
    VersionClaim.FINE: VersionClaim.BROKEN,
    VersionClaim.BROKEN: VersionClaim.FINE,
}


def opinion_of(text: str, start: int, end: int) -> VersionClaim:
    """The opinion on the version at text[start:end]."""
    lead = text[max(0, start - 100) : start].lower()
    before = CLAUSE_BREAK.split(lead)[-1]
    rest = text[end : end + 60].lower()
    if LEFT_BEHIND.search(before) or re.match(r"[`*]* ?(?:->|\u2192|=>) ?v?\d", rest):
        return (
            VersionClaim.BROKEN
            if judgement(before) is VersionClaim.BROKEN and "downgrad" in before
            else VersionClaim.FINE
        )
    if A_BOUND.search(before) or rest.startswith(("+", " or higher", " or later")):
        return VersionClaim.BOUND
    # "2.4 (works)" and "On 2.4, it works" go on past their punctuation.
    rest = re.sub(r"^[`*]* ?\((?=[\w ]{1,12}\))|^, (?=(?:it|this|the|everything|there)\b)", " ", rest)
    after = CLAUSE_BREAK.split(rest)[0]
    # In "passes on 2.4 and fails on 2.5" the second verb is the second version's.
    own, _, others = after.partition(" and ")
    if judgement(own) or not re.match(r"(?:(?:py)?torch ?)?v?\d", others):
        after = own
    if A_VERSION.search(before) and judgement(after) and " and " in before:
        before = before.rpartition(" and ")[2]
    opinion = judgement(after) or judgement(before)
    if opinion is None and (row := ROW_VERDICT.match(text, end)):
        opinion = judgement(row[1].lower())
        after = row[1].lower()
    if opinion is None and (contrast := CONTRAST.search(lead)):
        return OPPOSITE.get(judgement(contrast[1]), VersionClaim.NONE)
    if opinion is VersionClaim.FINE and judgement(before) is VersionClaim.BROKEN:
        return VersionClaim.BROKEN
    if opinion is VersionClaim.FINE and UNCOMPILED.search(f"{before} {after}"):
        return VersionClaim.NONE
    return opinion or (VersionClaim.BROKEN if MOVED_TO.search(before) else VersionClaim.NONE)


def judgement(words: str) -> VersionClaim | None:
    """By the last word that judges, as in "it worked and now fails"."""
    words = OTHER_SENSE.sub("", words)
    fine, broken = list(FINE.finditer(words)), list(BROKEN.finditer(words))
    if not fine and not broken:
        return None
    last = max(fine + broken, key=lambda found: found.start())
    is_denied = bool(DENIAL.search(words[: last.start()]))
    return VersionClaim.FINE if (last in fine) != is_denied else VersionClaim.BROKEN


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
