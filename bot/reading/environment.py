"""Reads the environment that a post describes: versions, hardware, environment variables and ranks."""

import re
from itertools import islice
from typing import Any

from bot.reading.blocks import FENCES, intro_before, split_off_sections
from bot.reading.posts import ParsedPost
from bot.reading.versions import (
    UNCOMPILED,
    VersionClaim,
    VersionMention,
    VersionSource,
    claim_in,
    find_mentions,
)
from workers.schema.triage import OtherDevice, ReportedEnvironment
from workers.settings import is_allowed

MOST_ALSO_NAMED = 2
MAX_MENTIONS = 3000  # the longest lists of packages have a tenth of that
# Python's version in a path: `/python3.11/site-packages`.
PYTHON_IN_PATH = re.compile(
    r"(?:[/\\]python(3)\.(\d\d?)|\\Python(3)(\d\d))[/\\](?:site-packages|dist-packages|[lL]ib)"
)
# CUDA's version, in order of trust: "CUDA used to build PyTorch: 12.1", "CUDA runtime version: 12.4", "cuda
# 12.4". The CUDA that torch was built for matters more than the machine's toolkit.
CUDA = [
    re.compile(r"CUDA used to build PyTorch *+: (\d\d?\.\d)"),
    re.compile(r"CUDA runtime version *+: (\d\d?\.\d)"),
    re.compile(r"(?:CUDA|[cC]uda)(?:toolkit| [vV]ersion)?[ :=|*`]{0,30}v?(\d\d\.\d)"),
]
# The GPU's name, in order of trust: "GPU 0: NVIDIA A10G", "- Accelerator: NVIDIA L4", "RTX 4090".
GPU = [
    re.compile(r"GPU 0(?:,\d){0,15} *+: (?!\()([A-Za-z][^\n,(]{2,60})"),
    re.compile(
        r"^[-*\u2022| ]{0,4}(?:Accelerator|GPU(?: type| model)?)\** *+[:|]\** *+(?!NA\b|N/A"
        r"|[nN]o)(\w[^\n,(|]{1,60})",
        re.MULTILINE,
    ),
    re.compile(r"\b((?:RTX|GTX) ?[A\d]\d{3}(?: ?Ti)?|[AHVB][12]00|A10G?|L40S?|MI\d{3}X?)\b"),
]
# Whether torch can use a GPU, as collect_env and the Hugging Face `env` commands print it: "Is CUDA
# available: True", "PyTorch version (GPU?): 2.4.0 (True)".
GPU_AVAILABLE = re.compile(
    r"(?:CUDA|XPU) available *+: (True|False)"
    r"|PyTorch version \((?:GPU|accelerator)\?\): \S{1,60} \((\w{1,5})\)"
)
# A GPU that those commands may not report: "mps", "rocm".
OTHER_GPU = re.compile(r"\b(?:mps|xpu|rocm)\b")
# A use of such a GPU: `device="mps"`, "on xpu".
ON_OTHER_GPU = re.compile(r"""(?:device ?= ?|\.to\(|\.device\(|\bon (?:the )?)["'`]?(?:mps|xpu|rocm)\b""")
# The operating system, in order of trust: "OS: Ubuntu 22.04.3 LTS", "Windows 11".
OS = [
    re.compile(
        r"^[-*\u2022| ]{0,4}(?:OS|Platform)\** *+[:|]\** *+((?!dynamo|inductor)\w[^\n|]{2,100})", re.MULTILINE
    ),
    re.compile(r"\b((?:Ubuntu|Debian|CentOS|Fedora|Windows|macOS|WSL2?|Linux)(?: \d[\d.]{0,8}\d)?)\b"),
]
# A commit of torch: "torch commit 1a2b3c4", "main at 1a2b3c4".
COMMIT = re.compile(
    r"(?:^#{1,4} Versions\s{1,4}(?:[\w., ]{0,40} )?|\btorch\b[^\n]{0,30}\bcommit:? `?|\bmain (?:at|@) ?`?)"
    r"(?=[a-f]*\d)(?=\d*[a-f])([0-9a-f]{7,40})\b",
    re.MULTILINE,
)
# A caption that describes an environment: "working environment", "fails on".
ABOUT_A_SETUP = re.compile(
    r"\b(?:env|machine|set-?up|version|config|system|server|node|host|image|container)|^\S+(?: on| with)?$"
)

GPU_WORDS = r"(?:cuda|gpus?|nvidia|rocm|amd|mps|xpu)"
# A phrase that means running on the CPU: "on the cpu", but not "with cpu offload".
CPU = r"(?:on|with|for|using) (?:the |an? )?`?cpus?\b(?! (?:offload|tensor|input|scalar|backend))"
IS_RIGHT = (
    r"(?:works?|worked|fine|right|correct(?:ly)?|pass(?:es)?|ok(?:ay)?|no (?:issue|problem|error|bug)s?)"
)
FAILS = r"(?:happen|occur|repro|fail|crash|show|appear|break|trigger)\w*"
# A claim that only a GPU fails: "works fine on cpu", "only happens on cuda", "gpu-specific".
GPU_ONLY = re.compile(
    rf"\b{IS_RIGHT}\b(?:(?!\bbut\b|\bfail|\bwrong|\bcrash|\bnot\b|n't)[^,;]){{0,50}} {CPU}"
    rf"|\bcpus? (?:is|are|works?|gives?) (?:the )?{IS_RIGHT}\b"
    rf"|{CPU},? (?:it|this|everything|the \w{{1,12}}) (?:is |are )?{IS_RIGHT}\b"
    rf"|(?:\bnot|n't|\bnever) (?:\w{{1,12}} )?{FAILS} (?:it |this )?{CPU}"
    rf"|(?<!not )\bonly (?:{FAILS} )?(?:on|with) (?:an? |the )?{GPU_WORDS}\b"
    rf"|\b(?:on (?:\w{{1,10}} )?{GPU_WORDS}) only\b|\b(?:cuda|gpu|rocm|mps|xpu)[- ](?:only|specific)\b"
)
# A sign that such a sentence is about eager mode, or is no claim at all: "eager", "only tested on cuda".
OTHER_SUBJECT = re.compile(
    r"\beager|uncompiled|without (?:`?torch\.)?compil"
    r"|\b(?:tested|tried|checked|should|expect|would|whether|if)\b|\?"
    rf"|(?:\bnot|n't|no longer) (?:\w{{1,12}} )?{IS_RIGHT}\b"
)
# A claim that the CPU fails too: "fails on cpu".
FAILS_ON_CPU = re.compile(
    rf"(?<!not )(?<!n't )\b(?:fails?|crash(?:es)?|wrong|incorrect|errors?) (?:\w{{1,12}} )?{CPU}"
)
VENDORS: dict[OtherDevice, str] = {"rocm": r"\b(?:rocm|amd gpus?)\b", "mps": r"\bmps\b", "xpu": r"\bxpu\b"}
# The end of a sentence or of a line: ". ", "! ".
SENTENCE_END = re.compile(r"[.!]\s|\n")
LONGEST_SENTENCE = 500

# A shell variable and its value: `TORCH_LOGS="+dynamo"`.
ASSIGNMENT = re.compile(r"""\b([A-Z][A-Z0-9_]{2,80})=("[^"\n]{0,200}"|'[^'\n]{0,200}'|[^\s`]{0,200})""")
# A program that runs Python code: `python3 repro.py`, `torchrun train.py`.
COMMAND = re.compile(r"(?:^|\s)(?:python[\d.]{0,5}|pytest|torchrun|accelerate launch)\s")
# The start of a line that sets a variable: `export A=1`, `%env A=1`.
EXPORT = re.compile(r"[\s$!]*+(?:(?:export|%env|set) |env:)")
# Settings that a sentence gives in backticks: "Run it with `TORCHINDUCTOR_FREEZING=1`".
IN_A_SENTENCE = re.compile(
    r"\b(?:[Rr]un|[Rr]epro\w{0,6}|fails|happens|occurs|crashes)\b[\w ]{0,40} (?:with|under|set|setting)"
    r" `([^`]{1,200})`"
)
# Words that present a setting as a fix: "workaround", "goes away".
FIXES = re.compile(
    r"work-?around|\bworks\b|\bpasses\b|\bfix(?:es|ed)\b|goes away|disappears|avoids?\b|\balso tried",
    re.IGNORECASE,
)
# torchrun's number of processes: `--nproc-per-node=2`.
RANKS = re.compile(r"--nproc[-_]per[-_]node[ =]([1-9]\d?)\b")
MOST_RANKS = 4
LONGEST_COMMAND = 2000


def read_environment(title: str, post: ParsedPost) -> ReportedEnvironment:
    """Return the environment in which the post's script fails.

    If the post also has a section for an environment that works, its versions go into `works_on`.
    """
    text, fine_text = split_off_sections(post.text, _is_said_to_work, claim_in)
    fine = _environment_in("", fine_text, "") if fine_text else None
    if fine and fine.torch:
        words = split_off_sections(post.words, _is_said_to_work, claim_in)[0]
        failing = _environment_in(title, text, words)
        # With no second environment, "working environment" just means the one that the author works in.
        is_another = not _is_covered_by(fine.torch, failing.torch)
        if failing.torch and (is_another or split_off_sections(text, _is_said_to_fail, claim_in)[1]):
            installed = failing.packages | {"torch": failing.torch}
            works_on = {
                name: version
                for name, version in (fine.packages | {"torch": fine.torch}).items()
                if _release(installed.get(name, version)) != _release(version)
            }
            return failing.model_copy(update={"works_on": works_on | failing.works_on})
    return _environment_in(title, post.text, post.words)


def _is_said_to_work(caption: str) -> bool:
    is_about_a_setup = ABOUT_A_SETUP.search(caption) and not UNCOMPILED.search(caption)
    return bool(is_about_a_setup) and claim_in(caption) is VersionClaim.FINE


def _is_said_to_fail(caption: str) -> bool:
    return bool(re.match(r"(?:bad|broken|failing|not? ?work|non-?work)|.* (?:fails|breaks)$", caption))


def _environment_in(title: str, text: str, words: str) -> ReportedEnvironment:
    """Read one environment from a text. `words` is the prose within that text."""
    by_package: dict[str, list[VersionMention]] = {}
    # The title comes last: it rounds "2.4.1+cu118" to "2.4".
    for mention in islice(find_mentions(f"{text}\n\n{title}", f"{words}\n\n{title}"), MAX_MENTIONS):
        by_package.setdefault(mention.package, []).append(mention)
    versions = {
        name: version for name, mentions in by_package.items() if (version := _installed_version(mentions))
    }
    works_on = {
        name: version
        for name, mentions in by_package.items()
        if name != "python" and (version := _working_version(mentions, versions.get(name)))
    }
    torch = versions.pop("torch", None)
    gpu = _first_match(GPU[:2], text) or _first_match(GPU[2:], words)
    return ReportedEnvironment(
        torch=torch,
        python=versions.pop("python", None) or _python_in_paths(text),
        packages=versions,
        cuda=_cuda_of_build(torch) or _first_match(CUDA, text),
        gpu=gpu,
        has_gpu=_has_gpu(title, text, torch, gpu),
        os=_first_match(OS[:1], text) or _first_match(OS[1:], words),
        works_on=works_on,
        also_named=_also_named(by_package.get("torch", []), torch),
    )


def _also_named(mentions: list[VersionMention], installed: str | None) -> list[str]:
    """Return up to two other torch releases that the prose names and doesn't say to work.

    The environment that was pasted may not be the one that fails.
    """
    fine = _releases_claimed(mentions, VersionClaim.FINE)
    named = (_release(mention.version) for mention in mentions if mention.source >= VersionSource.SENTENCE)
    others = [
        release
        for release in dict.fromkeys(named)
        if release not in fine and not _is_covered_by(installed, release)
    ]
    return others[:MOST_ALSO_NAMED]


def _has_gpu(title: str, text: str, torch: str | None, gpu: str | None) -> bool | None:
    """Return whether the reporter's torch could use a GPU, or None if the post doesn't show it.

    A CUDA build proves nothing, because it is pip's default.
    """
    answers = [found[1] or found[2] for found in GPU_AVAILABLE.finditer(text)]
    if any(answer not in ("False", "NA") for answer in answers):
        return True
    if OTHER_GPU.search(title.lower()) or _runs_on_other_gpu(text.lower()):
        return True
    # collect_env lists the machine's GPU even if torch can't use it.
    if "False" in answers or "+cpu" in (torch or ""):
        return False
    return True if gpu else None


def _runs_on_other_gpu(text: str) -> bool:
    lines = (line for line in text.split("\n") if "mps" in line or "xpu" in line or "rocm" in line)
    # A line with `else` uses that device only if it is available, which proves nothing.
    return any(ON_OTHER_GPU.search(line) and " else " not in line for line in lines)


def read_commit(torch: str | None, post: ParsedPost) -> str | None:
    """Return the commit in a source build's version. Search the text only if `torch` is None."""
    found = re.search(r"a0\+(?:git)?([0-9a-f]{7,40})", torch) if torch else COMMIT.search(post.text)
    return found[1] if found else None


def merge_environments(environments: list[ReportedEnvironment]) -> ReportedEnvironment:
    """Combine environments, taking each field and each package's version from the first that has it."""
    values: dict[str, Any] = {}
    packages: dict[str, str] = {}
    works_on: dict[str, str] = {}
    for environment in reversed(environments):
        values |= environment.model_dump(exclude={"packages", "works_on"}, exclude_defaults=True)
        packages |= environment.packages
        works_on |= environment.works_on
    return ReportedEnvironment(**values, packages=packages, works_on=works_on)


def _installed_version(mentions: list[VersionMention]) -> str | None:
    """Choose, among the mentions of one package, the version with which the reporter saw the failure."""
    fine = _releases_claimed(mentions, VersionClaim.FINE)
    broken = _releases_claimed(mentions, VersionClaim.BROKEN)
    # People also paste the environment in which it works.
    candidates = [mention for mention in mentions if mention.claim is not VersionClaim.FINE]
    if broken - fine:
        candidates = [
            candidate for candidate in candidates if _release(candidate.version) not in fine - broken
        ]
    if not candidates:
        return None

    def rank(mention: VersionMention) -> tuple[VersionSource, bool]:
        is_in_prose = mention.source >= VersionSource.SENTENCE
        return mention.source, is_in_prose and mention.claim is not VersionClaim.BROKEN

    best = min(candidates, key=rank)
    # "2.4" in a sentence means the "2.4.1" that is given in full elsewhere.
    fuller = (
        candidate.version for candidate in candidates if candidate.version.startswith(f"{best.version}.")
    )
    return next(fuller, best.version) if best.version.count(".") == 1 else best.version


def _working_version(mentions: list[VersionMention], installed: str | None) -> str | None:
    """Return the first version that is said to work, other than the installed one."""
    others = (mention.version for mention in mentions if mention.claim is VersionClaim.FINE)
    return next((other for other in others if not _is_covered_by(installed, other)), None)


def _is_covered_by(version: str | None, prefix: str | None) -> bool:
    """Return whether `version` is the release `prefix` or a patch of it, as 2.4.1+cu118 is of 2.4."""
    return f"{_release(version or '')}.".startswith(f"{_release(prefix or '')}.")


def _releases_claimed(mentions: list[VersionMention], claim: VersionClaim) -> set[str]:
    return {_release(mention.version) for mention in mentions if mention.claim is claim}


def _release(version: str) -> str:
    """Drop a version's local part, turning "2.4.1+cu118" into "2.4.1"."""
    return version.partition("+")[0]


def _python_in_paths(text: str) -> str | None:
    found = PYTHON_IN_PATH.search(text)
    return ".".join(filter(None, found.groups())) if found else None


def _cuda_of_build(torch: str | None) -> str | None:
    found = re.search(r"\+cu(\d\d)(\d)", torch or "")
    return f"{found[1]}.{found[2]}" if found else None


def _first_match(patterns: list[re.Pattern[str]], text: str) -> str | None:
    return next((found[1].strip(" *`") for pattern in patterns if (found := pattern.search(text))), None)


def required_device(title: str, words: str) -> OtherDevice | None:
    """Return the kind of GPU that the bug needs, if the author says that only a GPU fails or a CPU works."""
    text = f"{title}\n{words}".lower()
    if not re.search(r"cpu|only|specific", text):
        return None
    sentences = [sentence[:LONGEST_SENTENCE] for sentence in SENTENCE_END.split(text)]
    claims = [
        sentence for sentence in sentences if GPU_ONLY.search(sentence) and not OTHER_SUBJECT.search(sentence)
    ]
    if not claims or any(map(FAILS_ON_CPU.search, sentences)):
        return None
    said = " ".join([title.lower(), *claims])
    return next((vendor for vendor, pattern in VENDORS.items() if re.search(pattern, said)), "cuda")


def shell_lines(text: str) -> list[str]:
    """Return the text's lines without fences, joining those that a backslash continues."""
    return [line for line in text.replace("\\\n", " ").split("\n") if not line.startswith(FENCES)]


def read_variables(text: str) -> dict[str, str]:
    """Return the allowed environment variables that the text sets, up to its first command that sets any.

    Settings that the text presents as a fix are skipped.
    """
    variables: dict[str, str] = {}
    lines = shell_lines(text)
    for position, line in enumerate(lines):
        if "=" not in line or len(line) > LONGEST_COMMAND:
            continue
        command = COMMAND.search(line)
        settings = ASSIGNMENT.findall(line[: command.start()] if command else _without_a_command(line))
        if not settings or is_given_as_fix(lines, position):
            continue
        for name, quoted in settings:
            value = quoted.strip("\"'")
            if is_allowed(name, value):
                variables.setdefault(name, value)
        if command:
            break
    return variables


def read_ranks(text: str) -> int | None:
    """Return the number of processes in the post's torchrun command, at most `MOST_RANKS`."""
    given = RANKS.search(text)
    return min(int(given[1]), MOST_RANKS) if given else None


def _without_a_command(line: str) -> str:
    """Return the part of a line that sets variables, for a line that runs no command."""
    if EXPORT.match(line):
        return line
    said = IN_A_SENTENCE.search(line)
    return said[1] if said else ""


def is_given_as_fix(lines: list[str], position: int) -> bool:
    """Return whether the line at `position`, or the words before it, present it as a fix."""
    intro = intro_before(lines, position)
    is_another_run = COMMAND.search(intro) and "#" in intro  # that comment is about the earlier command
    line = lines[position]
    remark = line if "`" in line else line.partition("#")[2]
    return claim_in(remark.lower()) is VersionClaim.FINE or bool(
        FIXES.search(line) or (FIXES.search(intro) and not is_another_run)
    )
