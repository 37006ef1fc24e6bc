"""Finds each mention of a package's version, and whether the author says that it works or fails."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from packaging.utils import canonicalize_name

from workers.environments.packages import project_of

# The end of a clause: ". ", ", ", " but ".
CLAUSE_BREAK = re.compile(r"[.!?;]\s|\n|, | but | while | whereas | however| though\b|[()]| - (?=\w+ \w)")
# The least that looks like a version: "2.4".
A_VERSION = re.compile(r"\d\.\d")
# A word that says that a version works: "works", "passes", "is fixed".
FINE = re.compile(
    r"\bwork(?:s|ed|ing)?\b|\bfine\b|\bok(?:ay)?\b|\bpass(?:es|ed)?\b(?! (?:a|an|the|it)\b)|\bgood\b|succe"
    r"|\bcorrect(?:ly)?\b|\bright (?:result|answer|value)|used to|(?:was|were) supported|\bunaffected|\u2705"
    r"|\b(?:it|this|that|still) (?:compile[sd]|ran)\b"
    r"|\b(?:is|was|been|seems(?: to be)?) (?:already )?fixed\b"
)
# One of those words in another sense: "i am working with", "the backward pass", "fine-tuning".
OTHER_SENSE = re.compile(
    r"\b(?:i|we|while|when)(?:'\w\w?)? "
    r"(?:(?:am|are|was|were|have|had|been|also|still|now|\w{1,20}ly) ){0,3}work\w*"
    r"|^\W*(?:currently )?working with\b|\b(?:at|my|our) work\b|\bwork\w* around\b"
    r"|\b(?:forward|backward|fusion|graph) pass\w*|\bfine[- ](?:tun|grain)|successfully installed"
)
# A word that says that a version fails: "fails", "regression".
BROKEN = re.compile(
    r"\bfail|\bbroke|\bbreaks?\b|\bbad\b|\bcrash|\berror|\bbug\b|\brepro|regress|\bwrong|incorrect|\bhappen"
    r"|\braise|\boccur|\bproblem|\bissue\b|\baffected|\bpresent\b|segfault|\bhangs\b|\bstarted\b|\u274c"
)
# Words that negate the word after them: "does not ", "no longer ".
DENIAL = re.compile(
    r"(?:\bnot|n't|\bno(?: longer)?|\bstop(?:s|ped)|\bnever|\bwithout|\bcannot|\bunable to)"
    r" (?:\w{1,12} ){0,2}$"
)
# Words before a version that imply that it worked: "upgraded from ", "downgrading to ".
LEFT_BEHIND = re.compile(
    r"(?:upgrad|updat|went|mov|switch|migrat|bump|going"
    r"|regress)\w*+ (?:\w{1,15} ){0,3}from (?:\w{1,15}+ ?)?\W{0,3}$"
    r"|downgrad|(?:rolling|roll|going|went|revert\w*) back|\brevert"
    r"|work-?around\W{1,4}(?:\w{1,12} ){0,2}(?:install|pin|use)"
)
# Words before a version that imply that it fails: "upgraded to ", "since ".
MOVED_TO = re.compile(
    r"(?:\d[`*]* (?:\w+ )?to|->|\u2192|(?:upgrad|updat)\w+ to|\bsince) (?:\w{1,15}+ ?)?\W{0,3}$"
)
# Words before a version that reverse an earlier claim: "it works on 2.4 but not on ".
CONTRAST = re.compile(
    r"^(.*),? but (?:not|does|did|it does) (?:on|in|with) (?:\w{1,15}+ ?)?\W{0,3}\Z", re.MULTILINE
)
# Words that make a claim about eager mode: "in eager", "without torch.compile".
UNCOMPILED = re.compile(r"\beager|without (?:`?torch.)?compil|uncompiled")
# Words before a version that make it a bound: ">=", "prior to ", "requires torch ".
A_BOUND = re.compile(
    r"(?:(?<![-=])[<>]=?|\b(?:before|until|prior to|requires?|e\.g\.,?|than"
    r"|will be \w+ in)) ?(?:\w{1,12}+ ?){0,2}$"
)
# The rest of a row that ends in a verdict on all its versions: ", python 3.10: works".
ROW_VERDICT = re.compile(r"[^\n:;]{0,60}?(?::|->|=>|\u2192| -) ([^\n\d,.]{1,20})\.?(?:\n|\Z)")

# These packages, and those in a traceback's paths, are recognised in prose and in tables. Any other package
# is recognised only as `name==1.0`.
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
# The module in an installed file's path: `site-packages/peft/`.
IN_A_PATH = re.compile(r"-packages[/\\]([A-Za-z]\w{0,60})[/\\]")
MOST_IN_PATHS = 30
# A version number: `2.4`, `2.6.0.dev20241112+cu121`.
VERSION = re.compile(
    r"\d(?<![\d.]\d)\d{0,3}\.\d{1,3}(?:\.\d{1,4})?(?:(?:a|b|rc)\d{1,3})?(?:\.?(?:post|dev)\d{0,14}){0,2}"
    r"(?:\+[a-zA-Z0-9]{1,40}(?:[._][a-zA-Z0-9]{1,40}){0,6})?"
)
# A name and what separates it from its version: "`diffusers` version: ", "torch==", "numpy | ".
NAME_BEFORE = re.compile(
    r"""(?<![\w/\\.-])([a-z][a-z0-9_-]{0,40}?)
    ((?:\.__version__\)?|[\s`*'":=|@,(-]|\bversions?\b|\(gpu\?\)|\bis\b|\bto\b
      |\b(?:nightly|stable|release|build|cpu)\b){0,12}?v?)$""",
    re.VERBOSE,
)
# Code that printed the version on the next line: `print(torch.__version__)`.
PRINTED_VERSION = re.compile(r"\b(\w{1,30})\.__version__[)\"'; ]{0,6}\n['\"]?$")
# The output of `pip show` up to the version: "name: torch", and "version: " on the next line.
PIP_SHOW = re.compile(r"\bname: ([\w.-]{1,40})\nversion: $")
# What follows a number that is no version: "x", " seconds", "e-5", "%".
NOT_A_VERSION_AFTER = re.compile(
    r"\.\d|[/\\%]|-py|e-?\d| ?(?:x|s|ms|us|sec|seconds|GB|GiB|MB|it/s|times)\b|[a-zA-Z]"
)
# What may precede a version that has no name: "on ", "since ", "- v".
PREPOSITION = re.compile(
    r"(?:^|\b(?:on|in|with|from|to|had|was|is|under|using|at|and|or|since|not|version)[: ]|[-\[(>:,|*\u2192])"
    r" ?[`*']{0,2}v?$"
)
# What precedes a version that is a title's tag, as in "[2.4]", or the whole answer under "### Versions".
TAG_OR_ANSWER = re.compile(r"(?:\[v?|(?:^|\n)[#* ]{0,6}versions?[:*]{0,3}\n[-*`v' ]{0,4})$")
# What follows a number that is surely a release: " nightly", " wheel".
A_RELEASE = re.compile(r" (?:RC|rc|release|nightly|wheel|build)")
# A cheap test for a line that may name a known package: "flash_attn", "pt ".
KNOWN_NAME = re.compile("|".join([*(name.replace("-", "[-_]") for name in sorted(KNOWN)), r"\bp[ty] ?$"]))
# A package that a later bare number may refer to: "pytorch", "diffusers", but not as part of a path.
SUBJECT = re.compile(
    r"(?<![\w./-])(?:py(?=torch))?(torch|diffusers|transformers|accelerate|peft|triton|numpy|vllm|sglang"
    r"|einops)"
    r"(?![\w/-]|\.\w)"
)
# Words that make a bare number something else: "cuda is ", "it returns ".
OTHER_SUBJECT = re.compile(
    r"\b(?:cuda|rocm|cudnn|nccl|gcc|ubuntu|driver|tensorflow|tf|keras|jax|sd|diffusion|glibc|returns?"
    r"|gives?|values?|(?:error|result|output|diff) (?:is|was))\b"
    r"[^,;]{0,20}$"
)


class VersionClaim(Enum):
    """What the author says about a version."""

    NONE = auto()
    FINE = auto()
    BROKEN = auto()
    BOUND = auto()  # "2.7+", "before 2.4": nobody says that it was run


OPPOSITE: dict[VersionClaim | None, VersionClaim] = {
    VersionClaim.FINE: VersionClaim.BROKEN,
    VersionClaim.BROKEN: VersionClaim.FINE,
}


class VersionSource(IntEnum):
    """How a version is given. The lower the value, the surer that it is the installed one."""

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
    source: VersionSource
    claim: VersionClaim = VersionClaim.NONE


def find_mentions(text: str, words: str) -> Iterator[VersionMention]:
    """Yield each version that is mentioned: named ones anywhere in `text`, bare numbers only in `words`."""
    in_paths = set(packages_in_paths(text)[:MOST_IN_PATHS])
    yield from filter(None, (_named_mention(found, in_paths) for found in VERSION.finditer(text)))
    if "orch" not in text and re.search("[tT]ensor[fF]low|[kK]eras", text):
        return  # their version numbers look like torch's
    for found in VERSION.finditer(words):
        if (mention := _bare_mention(found)) and not _named_mention(found, in_paths):
            yield mention


def packages_in_paths(text: str) -> list[str]:
    """Return the projects whose installed files the text names, as a traceback does."""
    return [project_of(module) for module in dict.fromkeys(IN_A_PATH.findall(text))]


def _named_mention(found: re.Match[str], in_paths: set[str]) -> VersionMention | None:
    """Return the mention if a package's name precedes this version, on its line or the line above."""
    text, start = found.string, found.start()
    if NOT_A_VERSION_AFTER.match(text, found.end()):
        return None
    window = text[max(0, start - 100) : start].lower()
    line = window.rpartition("\n")[2]
    if shown := PIP_SHOW.search(window):
        return _if_plausible(VersionMention(canonicalize_name(shown[1]), found[0], VersionSource.LISTING))
    if line.strip("'\"v "):
        return _after_its_name(found, line, in_paths)
    # The name may be on the line above: in a Python session, or as a heading of an issue template.
    if printed := PRINTED_VERSION.search(window):
        return _if_plausible(VersionMention(printed[1], found[0], VersionSource.LISTING))
    heading = window.rstrip("v \n").rpartition("\n")[2]
    return _after_its_name(found, heading, in_paths) if heading.endswith(("version", "version:")) else None


def _after_its_name(found: re.Match[str], line: str, in_paths: set[str]) -> VersionMention | None:
    """Return the mention if `line`, the lower-case text before the version, ends in a package's name."""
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
        source = VersionSource.LISTING if is_packaged else VersionSource.CONDA
        return _if_plausible(VersionMention(package, found[0], source))
    claim = _claim_about(found.string, found.start(), found.end())
    source = VersionSource.LISTING if is_listed or is_pinned or is_packaged else VersionSource.SENTENCE
    if is_listed and "version" in named[2] and ":" in named[2]:
        is_collected = "Is debug build" in found.string[found.end() : found.end() + 40]
        source = VersionSource.COLLECTED if is_collected else VersionSource.REPORT
    if claim is VersionClaim.BOUND:
        return None
    return _if_plausible(VersionMention(package, found[0], source, claim))


def _bare_mention(found: re.Match[str]) -> VersionMention | None:
    """Return the mention if a number with no name, as in "fails on 2.4.1", is likely a version."""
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
    claim = _claim_about(text, start, found.end())
    if (
        (package == "torch" and not is_like_torch)
        or claim is VersionClaim.BOUND
        or OTHER_SUBJECT.search(line)
    ):
        return None
    if TAG_OR_ANSWER.search(before):
        source = VersionSource.SENTENCE if line.endswith(("[", "[v")) else VersionSource.LISTING
        return VersionMention(package, version, source, claim)
    is_labelled = re.search(r"\w[:(,] ?$", line)  # the number belongs to a name that we don't know
    is_sure = (
        version.count(".") > 1
        or "+" in version
        or re.search(r"\b(?:i'm on|i am on|using|tested)[\w ]{0,20}$", line)
    )
    if claim is VersionClaim.NONE and (is_labelled or not is_sure or package != "torch"):
        return None
    return VersionMention(package, version, VersionSource.BARE, claim)


def _if_plausible(mention: VersionMention) -> VersionMention | None:
    """Return the mention, unless it is an impossible version of torch or Python, or an NVIDIA wheel's."""
    plausible = {"torch": r"[012]\.", "python": r"3\.\d"}.get(mention.package, "")
    is_wanted = re.match(plausible, mention.version) and not mention.package.startswith("nvidia-")
    return mention if is_wanted else None


def _claim_about(text: str, start: int, end: int) -> VersionClaim:
    """Return what the surrounding sentence claims about the version at `text[start:end]`."""
    intro = text[max(0, start - 100) : start].lower()
    before = CLAUSE_BREAK.split(intro)[-1]
    rest = text[end : end + 60].lower()
    if LEFT_BEHIND.search(before) or re.match(r"[`*]* ?(?:->|\u2192|=>) ?v?\d", rest):
        fails_after_downgrade = "downgrad" in before and claim_in(before) is VersionClaim.BROKEN
        return VersionClaim.BROKEN if fails_after_downgrade else VersionClaim.FINE
    if A_BOUND.search(before) or rest.startswith(("+", " or higher", " or later")):
        return VersionClaim.BOUND
    # "2.4 (works)" and "On 2.4, it works" continue the claim past their punctuation.
    rest = re.sub(r"^[`*]* ?\((?=[\w ]{1,12}\))|^, (?=(?:it|this|the|everything|there)\b)", " ", rest)
    after = CLAUSE_BREAK.split(rest)[0]
    # In "passes on 2.4 and fails on 2.5" the second verb is the second version's.
    own, _, others = after.partition(" and ")
    if claim_in(own) or not re.match(r"(?:(?:py)?torch ?)?v?\d", others):
        after = own
    if A_VERSION.search(before) and claim_in(after) and " and " in before:
        before = before.rpartition(" and ")[2]
    claim = claim_in(after) or claim_in(before)
    if claim is None and (row := ROW_VERDICT.match(text, end)):
        claim = claim_in(row[1].lower())
        after = row[1].lower()
    if claim is None and (contrast := CONTRAST.search(intro)):
        return OPPOSITE.get(claim_in(contrast[1]), VersionClaim.NONE)
    if claim is VersionClaim.FINE and claim_in(before) is VersionClaim.BROKEN:
        return VersionClaim.BROKEN
    if claim is VersionClaim.FINE and UNCOMPILED.search(f"{before} {after}"):
        return VersionClaim.NONE
    if claim is None and MOVED_TO.search(before):
        return VersionClaim.BROKEN
    return claim or VersionClaim.NONE


def claim_in(words: str) -> VersionClaim | None:
    """Return FINE if the lower-case words say "works", BROKEN if they say "fails", or else None.

    The last such word decides. So "it worked and now fails" gives BROKEN, and so does "it does not work".
    """
    words = OTHER_SENSE.sub("", words)
    fine, broken = list(FINE.finditer(words)), list(BROKEN.finditer(words))
    if not fine and not broken:
        return None
    last = max(fine + broken, key=lambda found: found.start())
    claim = VersionClaim.FINE if last in fine else VersionClaim.BROKEN
    return OPPOSITE[claim] if DENIAL.search(words[: last.start()]) else claim
