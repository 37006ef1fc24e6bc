"""Finds each mention of a package's version, and what the author says of that version."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from packaging.utils import canonicalize_name

# Only these are recognised in prose and in tables. Any package is in a pin: `name==1.0`.
KNOWN = frozenset(
    """accelerate bitsandbytes compel datasets deepspeed diffusers einops flash-attn huggingface-hub lightning
    nexfort numpy onediff onnx onnxscript optimum peft python pytorch-lightning safetensors scipy sglang
    tensordict timm tokenizers torch torchao torchaudio torchvision transformers triton trl vllm
    xformers""".split()
)
OTHER_NAMES = {"pytorch": "torch", "pt": "torch", "cpython": "python", "triton-windows": "triton"}
VERSION = re.compile(
    r"(?<![\d.])\d{1,4}\.\d{1,3}(?:\.\d{1,4})?(?:(?:a|b|rc)\d{1,3})?(?:\.?(?:post|dev)\d{0,14}){0,2}"
    r"(?:\+[a-zA-Z0-9]{1,40}(?:[._][a-zA-Z0-9]{1,40}){0,6})?"
)
# What may stand between a name and its version: "`diffusers` version: ", " (GPU?): ", " | ", "==", " v".
NAME_BEFORE = re.compile(
    r"""(?<![\w/\\.-])([a-z][a-z0-9_-]{0,40}?)
    ((?:\.__version__\)?|[\s`*'":=|@,(-]|\bversions?\b|\(gpu\?\)|\bis\b|\bto\b|\bnightly\b|\bstable\b|\brelease\b
      |\bbuild\b|\bcpu\b|\bverison\b){0,12}?v?)$""",
    re.VERBOSE,
)
PRINTED_VERSION = re.compile(r"\b(\w{1,30})\.__version__[)\"'; ]{0,6}\n['\"]?$")
NOT_A_VERSION_AFTER = re.compile(
    r"\.\d|[/\\%]|-py|e-?\d| ?(?:x|s|ms|us|sec|seconds|GB|GiB|MB|it/s|times)\b|[a-zA-Z]"
)
PREPOSITION = re.compile(
    r"(?:^|\b(?:on|in|with|from|to|had|was|is|under|using|at|and|or|since|until|than|as|version)[: ]|[\[(>:,]) ?[`*]{0,2}v?$"
)
CLAUSE_BREAK = re.compile(
    r"[.!?;]\s|\n|, | but | while | whereas | however|[()]| and (?=\w+ (?:\w+ )?(?:on|in|with) )| - "
)
FINE = re.compile(
    r"\bwork(?:s|ed|ing)?\b|\bfine\b|\bok(?:ay)?\b|\bpass(?:es|ed)\b|\bgood\b|succe|\bcorrect(?:ly)?\b|used to"
    r"|\b(?:it|this|that|still) compile[sd]\b|no (?:problem|issue|error)|(?:not|n't) (?:happen|occur|appear|reproduc|fail|present)|\u2705"
)
BROKEN = re.compile(
    r"\bfail|\bbroke|\bbreaks?\b|\bbad\b|\bcrash|\berror|\bbug\b|\brepro|regress|\bwrong|incorrect|\bhappens|\braises|\u274c"
)
NOT_FINE = re.compile(
    r"(?:not|n't|no longer|stop(?:s|ped)|never) (?:\w{1,12} )?(?:work|pass|compile|fine|ok|correct|succe)"
)
LEFT_BEHIND = re.compile(
    r"(?:upgrad|updat|went|mov|switch|migrat|bump|going|regress)\w* (?:\w{1,15} ){0,3}from (?:\w{1,15} ?){0,2}\W{0,3}$|downgrad|(?:rolling|roll|going|went|revert\w*) back"
)
A_RANGE = re.compile(
    r"(?:[<>]=?|\b(?:before|until|prior to|requires?|e\.g\.,?|than|will be \w+ in)) ?(?:\w{1,12} ?){0,2}$"
)


class Form(IntEnum):
    """How a version is given. The lower, the surer it is that it was the one installed."""

    REPORT = 0  # "PyTorch version: 2.4.1", as collect_env and its kin print it
    LISTING = 1  # a pin, a row of a table, a line of its own
    CONDA = 2  # conda lists packages that pip has replaced
    SENTENCE = 3
    BARE = 4  # a number without a name


@dataclass(frozen=True, slots=True)
class Mention:
    package: str
    version: str
    form: Form
    is_fine: bool = False
    is_broken: bool = False


def find_mentions(text: str, words: str) -> Iterator[Mention]:
    """Names with versions are looked for in the whole `text`, bare numbers only in the author's `words`."""
    for found in VERSION.finditer(text):
        if mention := _named_mention(found):
            yield mention
    subject = "torch"
    subject_end = 0
    for found in VERSION.finditer(words):
        start = found.start()
        if "\n" in words[subject_end:start]:
            subject = "torch"
        subject_end = start
        if named := _named_mention(found):
            subject = named.package
        elif mention := _bare_mention(found, subject):
            yield mention


def _named_mention(found: re.Match[str]) -> Mention | None:
    text, start = found.string, found.start()
    if NOT_A_VERSION_AFTER.match(text, found.end()):
        return None
    window = text[max(0, start - 100) : start].lower()
    line = window.rpartition("\n")[2]
    if not line.strip("'\"v "):
        # A form has the name as a heading, and a session has the question on the line before.
        if printed := PRINTED_VERSION.search(window):
            return _checked(Mention(printed[1], found[0], Form.LISTING))
        line = window.rstrip("v \n").rpartition("\n")[2]
        if not line.endswith(("version", "version:")):
            return None
    pinned = line.endswith("==")
    if not pinned and not KNOWN_NAME.search(line):
        return None
    line = re.sub(r"\s+", " ", line)
    named = NAME_BEFORE.search(line)
    if named is None:
        return None
    name = canonicalize_name(named[1])
    package = OTHER_NAMES.get(name, name)
    before = line[: named.start()]
    is_listed = not before.removeprefix("[pip3]").removeprefix("[pip]").strip(" -*|`#>+\u2022\U0001f917")
    if package not in KNOWN and not (pinned and (is_listed or " install " in before)):
        return None
    if before.startswith("[conda]"):
        return _checked(Mention(package, found[0], Form.CONDA))
    is_fine, is_broken, is_range = _opinion(found)
    if is_range:
        return None
    form = Form.LISTING if is_listed or pinned or " install " in before else Form.SENTENCE
    if is_listed and "version" in named[2] and ":" in named[2]:
        form, is_fine = Form.REPORT, False
    return _checked(Mention(package, found[0], form, is_fine, is_broken))


def _bare_mention(found: re.Match[str], subject: str) -> Mention | None:
    text, start = found.string, found.start()
    before = text[max(0, start - 40) : start].lower()
    line = before.rpartition("\n")[2]
    if NOT_A_VERSION_AFTER.match(text, found.end()) or not PREPOSITION.search(line) or subject == "python":
        return None
    if subject == "torch" and not re.match(r"2\.\d\d?\b", found[0]):
        return None
    is_fine, is_broken, is_range = _opinion(found)
    is_label = re.search(r"(?:^|\[)[ `*v(']{0,4}$", line) and not re.match(
        r" [a-zA-Z]", text[found.end() :][:2]
    )
    is_build = re.search(r"\+(?:cu|cpu|git|rocm)|\.dev20", found[0]) and not re.search(
        r"\w(?: version)?:", line
    )
    is_upgrade = re.search(r"\b(?:upgrad|updat|since|i'm on|i am on|using|tested)[\w ]{0,20}$", line)
    is_other = OTHER_SUBJECT.search(line) or (re.search(r"\w[:(,] ?$", line) and not (is_fine or is_broken))
    if (
        is_range
        or is_other
        or not (is_fine or is_broken or is_build or is_upgrade or (is_label and _is_alone(found)))
    ):
        return None
    return _checked(Mention(subject, found[0], Form.BARE, is_fine, is_broken))


def _is_alone(found: re.Match[str]) -> bool:
    """In a title's brackets, or the whole answer to a form's "Versions"."""
    before = found.string[max(0, found.start() - 20) : found.start()].lower()
    return bool(re.search(r"(?:\[v?|\bversions\n[`v']{0,2})$", before))


def _opinion(found: re.Match[str]) -> tuple[bool, bool, bool]:
    """Whether its clause calls a version fine, calls it broken, or names it only as a bound."""
    text = found.string
    before = CLAUSE_BREAK.split(text[max(0, found.start() - 100) : found.start()].lower())[-1]
    rest = text[found.end() : found.end() + 60].lower()
    after = CLAUSE_BREAK.split(re.sub(r"^[`*]* ?\((?=\w+\))|^, (?=(?:it|this|the|everything)\b)", " ", rest))[
        0
    ]
    after = VERSION.split(after)[0] if re.search(r"\b(?:and|to|,) .*(?:fail|broke)", after) else after
    clause = f"{before} {after}"
    if LEFT_BEHIND.search(before) or re.match(r"[`*]* ?(?:->|\u2192|=>)", rest):
        return True, False, False
    is_denied = bool(NOT_FINE.search(clause))
    is_fine = bool(FINE.search(clause)) and not is_denied
    if (
        is_fine
        and BROKEN.search(before)
        and not FINE.search(before)
        and not re.search(r"\bno |not |n't ", clause)
    ):
        is_fine = False
    is_range = not is_fine and (
        bool(A_RANGE.search(before)) or rest.startswith(("+", " or higher", " or later"))
    )
    return is_fine, not is_fine and (is_denied or bool(BROKEN.search(clause))), is_range


def _checked(mention: Mention) -> Mention | None:
    plausible = {"torch": r"[012]\.", "python": r"3\.\d"}.get(mention.package, "")
    is_wanted = re.match(plausible, mention.version) and not mention.package.startswith("nvidia-")
    return mention if is_wanted else None


KNOWN_NAME = re.compile("|".join([*(name.replace("-", "[-_]") for name in sorted(KNOWN)), r"\bpt ?$"]))
OTHER_SUBJECT = re.compile(
    r"\b(?:cuda|rocm|cudnn|nccl|gcc|ubuntu|driver|tensorflow|tf|keras|jax|sd|diffusion|glibc)\b"
)
