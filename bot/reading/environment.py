"""The environment that one post describes.

What the author says of the device that it takes to fail.

The environment variables that a post runs its script with.
"""

import re
from itertools import islice
from typing import Any

from bot.reading.blocks import lead_of, set_apart
from bot.reading.posts import ParsedPost
from bot.reading.versions import (
    UNCOMPILED,
    VersionClaim,
    VersionMention,
    VersionSource,
    find_mentions,
    judgement,
)
from workers.schema.triage import OtherDevice, ReportedEnvironment
from workers.settings import is_allowed

MOST_ALSO_NAMED = 2
MAX_MENTIONS = 3000  # the longest lists of packages have a tenth of that
PYTHON_IN_PATH = re.compile(
    r"(?:[/\\]python(3)\.(\d\d?)|\\Python(3)(\d\d))[/\\](?:site-packages|dist-packages|[lL]ib)"
)
# In order of trust. The CUDA that torch was built for matters more than the machine's toolkit.
CUDA = [
    re.compile(r"CUDA used to build PyTorch *+: (\d\d?\.\d)"),
    re.compile(r"CUDA runtime version *+: (\d\d?\.\d)"),
    re.compile(r"(?:CUDA|[cC]uda)(?:toolkit| [vV]ersion)?[ :=|*`]{0,30}v?(\d\d\.\d)"),
]
GPU = [
    re.compile(r"GPU 0(?:,\d){0,15} *+: (?!\()([A-Za-z][^\n,(]{2,60})"),
    re.compile(
        r"^[-*\u2022| ]{0,4}(?:Accelerator|GPU(?: type| model)?)\** *+[:|]\** *+(?!NA\b|N/A"
        r"|[nN]o)(\w[^\n,(|]{1,60})",
        re.MULTILINE,
    ),
    re.compile(r"\b((?:RTX|GTX) ?[A\d]\d{3}(?: ?Ti)?|[AHVB][12]00|A10G?|L40S?|MI\d{3}X?)\b"),
]
# collect_env, SGLang's check_env, and the `env` commands of diffusers, transformers and accelerate.
GPU_AVAILABLE = re.compile(
    r"(?:CUDA|XPU) available *+: (True|False)"
    r"|PyTorch version \((?:GPU|accelerator)\?\): \S{1,60} \((\w{1,5})\)"
)
# Those reports ask about CUDA alone.
OTHER_GPU = re.compile(r"\b(?:mps|xpu|rocm)\b")
ON_OTHER_GPU = re.compile(r"""(?:device ?= ?|\.to\(|\.device\(|\bon (?:the )?)["'`]?(?:mps|xpu|rocm)\b""")
OS = [
    re.compile(
        r"^[-*\u2022| ]{0,4}(?:OS|Platform)\** *+[:|]\** *+((?!dynamo|inductor)\w[^\n|]{2,100})", re.MULTILINE
    ),
    re.compile(r"\b((?:Ubuntu|Debian|CentOS|Fedora|Windows|macOS|WSL2?|Linux)(?: \d[\d.]{0,8}\d)?)\b"),
]
COMMIT = re.compile(
    r"(?:^#{1,4} Versions\s{1,4}(?:[\w., ]{0,40} )?|\btorch\b[^\n]{0,30}\bcommit:? `?|\bmain (?:at|@) ?`?)"
    r"(?=[a-f]*\d)(?=\d*[a-f])([0-9a-f]{7,40})\b",
    re.MULTILINE,
)
ABOUT_A_SETUP = re.compile(
    r"\b(?:env|machine|set-?up|version|config|system|server|node|host|image|container)|^\S+(?: on| with)?$"
)


def read_environment(title: str, post: ParsedPost) -> ReportedEnvironment:
    text, fine_text = set_apart(post.text, _is_said_to_work, judgement)
    fine = _described("", fine_text, "") if fine_text else None
    if fine and fine.torch:
        words = set_apart(post.words, _is_said_to_work, judgement)[0]
        failing = _described(title, text, words)
        # Where it is the only one, a "working environment" is where the author works.
        is_another = not f"{_release(fine.torch)}.".startswith(f"{_release(failing.torch or '')}.")
        if failing.torch and (is_another or set_apart(text, _is_said_to_fail, judgement)[1]):
            installed = failing.packages | {"torch": failing.torch}
            works_on = {
                name: version
                for name, version in (fine.packages | {"torch": fine.torch}).items()
                if _release(installed.get(name, version)) != _release(version)
            }
            return failing.model_copy(update={"works_on": works_on | failing.works_on})
    return _described(title, post.text, post.words)


def _is_said_to_work(caption: str) -> bool:
    is_about_a_setup = ABOUT_A_SETUP.search(caption) and not UNCOMPILED.search(caption)
    return bool(is_about_a_setup) and judgement(caption) is VersionClaim.FINE


def _is_said_to_fail(caption: str) -> bool:
    return bool(re.match(r"(?:bad|broken|failing|not? ?work|non-?work)|.* (?:fails|breaks)$", caption))


def _described(title: str, text: str, words: str) -> ReportedEnvironment:
    by_package: dict[str, list[VersionMention]] = {}
    # The title comes last: it rounds "2.4.1+cu118" to "2.4".
    for mention in islice(find_mentions(f"{text}\n\n{title}", f"{words}\n\n{title}"), MAX_MENTIONS):
        by_package.setdefault(mention.package, []).append(mention)
    versions = {name: version for name, mentions in by_package.items() if (version := _installed(mentions))}
    works_on = {
        name: version
        for name, mentions in by_package.items()
        if name != "python" and (version := _fine(mentions, versions.get(name)))
    }
    torch = versions.pop("torch", None)
    gpu = _first(GPU[:2], text) or _first(GPU[2:], words)
    return ReportedEnvironment(
        torch=torch,
        python=versions.pop("python", None) or _python_in_paths(text),
        packages=versions,
        cuda=_cuda_of_build(torch) or _first(CUDA, text),
        gpu=gpu,
        has_gpu=_has_gpu(title, text, torch, gpu),
        os=_first(OS[:1], text) or _first(OS[1:], words),
        works_on=works_on,
        also_named=_also_named(by_package.get("torch", []), torch),
    )


def _also_named(mentions: list[VersionMention], installed: str | None) -> list[str]:
    """Return the other releases in the sentences. The pasted environment may be of another machine."""
    fine = {_release(mention.version) for mention in mentions if mention.opinion is VersionClaim.FINE}
    named = (_release(mention.version) for mention in mentions if mention.form >= VersionSource.SENTENCE)
    own = f"{_release(installed or '')}."
    others = [each for each in dict.fromkeys(named) if each not in fine and not own.startswith(f"{each}.")]
    return others[:MOST_ALSO_NAMED]


def _has_gpu(title: str, text: str, torch: str | None, gpu: str | None) -> bool | None:
    """Whether the reporter's torch could use a GPU. A build for CUDA says nothing: it is pip's default."""
    answers = [found[1] or found[2] for found in GPU_AVAILABLE.finditer(text)]
    if any(answer not in ("False", "NA") for answer in answers):
        return True
    if OTHER_GPU.search(title.lower()) or _runs_on_other_gpu(text.lower()):
        return True
    # A machine's GPU is listed also where torch can't use it.
    if "False" in answers or "+cpu" in (torch or ""):
        return False
    return True if gpu else None


def _runs_on_other_gpu(text: str) -> bool:
    lines = (line for line in text.split("\n") if "mps" in line or "xpu" in line or "rocm" in line)
    # A line with `else` only takes one if there is one.
    return any(ON_OTHER_GPU.search(line) and " else " not in line for line in lines)


def read_commit(torch: str | None, post: ParsedPost) -> str | None:
    """The commit of a torch that was built from source."""
    found = re.search(r"a0\+(?:git)?([0-9a-f]{7,40})", torch) if torch else COMMIT.search(post.text)
    return found[1] if found else None


def merge(environments: list[ReportedEnvironment]) -> ReportedEnvironment:
    """Each value from the first that gives it."""
    values: dict[str, Any] = {}
    packages: dict[str, str] = {}
    works_on: dict[str, str] = {}
    for environment in reversed(environments):
        values |= environment.model_dump(exclude={"packages", "works_on"}, exclude_defaults=True)
        packages |= environment.packages
        works_on |= environment.works_on
    return ReportedEnvironment(**values, packages=packages, works_on=works_on)


def _installed(mentions: list[VersionMention]) -> str | None:
    fine = {_release(mention.version) for mention in mentions if mention.opinion is VersionClaim.FINE}
    broken = {_release(mention.version) for mention in mentions if mention.opinion is VersionClaim.BROKEN}
    # People also paste the environment in which it works.
    candidates = [mention for mention in mentions if mention.opinion is not VersionClaim.FINE]
    if broken - fine:
        candidates = [
            candidate for candidate in candidates if _release(candidate.version) not in fine - broken
        ]
    if not candidates:
        return None
    best = min(
        candidates,
        key=lambda source: (
            source.form,
            source.form >= VersionSource.SENTENCE and source.opinion is not VersionClaim.BROKEN,
        ),
    )
    # "2.4" in a sentence is the "2.4.1" that stands in full elsewhere.
    fuller = (
        candidate.version for candidate in candidates if candidate.version.startswith(f"{best.version}.")
    )
    return next(fuller, best.version) if best.version.count(".") == 1 else best.version


def _fine(mentions: list[VersionMention], installed: str | None) -> str | None:
    others = (mention.version for mention in mentions if mention.opinion is VersionClaim.FINE)
    return next(
        (other for other in others if not f"{_release(installed or '')}.".startswith(f"{_release(other)}.")),
        None,
    )


def _release(version: str) -> str:
    return version.partition("+")[0]


def _python_in_paths(text: str) -> str | None:
    found = PYTHON_IN_PATH.search(text)
    return ".".join(filter(None, found.groups())) if found else None


def _cuda_of_build(torch: str | None) -> str | None:
    found = re.search(r"\+cu(\d\d)(\d)", torch or "")
    return f"{found[1]}.{found[2]}" if found else None


def _first(patterns: list[re.Pattern[str]], text: str) -> str | None:
    return next((found[1].strip(" *`") for pattern in patterns if (found := pattern.search(text))), None)


GPU_WORDS = r"(?:cuda|gpus?|nvidia|rocm|amd|mps|xpu)"
CPU = r"(?:on|with|for|using) (?:the |an? )?`?cpus?\b(?! (?:offload|tensor|input|scalar|backend))"
IS_RIGHT = (
    r"(?:works?|worked|fine|right|correct(?:ly)?|pass(?:es)?|ok(?:ay)?|no (?:issue|problem|error|bug)s?)"
)
FAILS = r"(?:happen|occur|repro|fail|crash|show|appear|break|trigger)\w*"
BOUND = re.compile(
    rf"\b{IS_RIGHT}\b(?:(?!\bbut\b|\bfail|\bwrong|\bcrash|\bnot\b|n't)[^,;]){{0,50}} {CPU}"
    rf"|\bcpus? (?:is|are|works?|gives?) (?:the )?{IS_RIGHT}\b"
    rf"|{CPU},? (?:it|this|everything|the \w{{1,12}}) (?:is |are )?{IS_RIGHT}\b"
    rf"|(?:\bnot|n't|\bnever) (?:\w{{1,12}} )?{FAILS} (?:it |this )?{CPU}"
    rf"|(?<!not )\bonly (?:{FAILS} )?(?:on|with) (?:an? |the )?{GPU_WORDS}\b"
    rf"|\b(?:on (?:\w{{1,10}} )?{GPU_WORDS}) only\b|\b(?:cuda|gpu|rocm|mps|xpu)[- ](?:only|specific)\b"
)
# Such a sentence is about the uncompiled script, or about what the author has got round to.
OTHER_SUBJECT = re.compile(
    r"\beager|uncompiled|without (?:`?torch\.)?compil"
    r"|\b(?:tested|tried|checked|should|expect|would|whether|if)\b|\?"
    rf"|(?:\bnot|n't|no longer) (?:\w{{1,12}} )?{IS_RIGHT}\b"
)
FAILS_ON_CPU = re.compile(
    rf"(?<!not )(?<!n't )\b(?:fails?|crash(?:es)?|wrong|incorrect|errors?) (?:\w{{1,12}} )?{CPU}"
)
VENDORS: dict[OtherDevice, str] = {"rocm": r"\b(?:rocm|amd gpus?)\b", "mps": r"\bmps\b", "xpu": r"\bxpu\b"}
SENTENCE_END = re.compile(r"[.!]\s|\n")
LONGEST_SENTENCE = 500


def device_it_takes(title: str, words: str) -> OtherDevice | None:
    """Return the device, if the author says that only it fails, or that a CPU is right."""
    text = f"{title}\n{words}".lower()
    if not re.search(r"cpu|only|specific", text):
        return None
    sentences = [sentence[:LONGEST_SENTENCE] for sentence in SENTENCE_END.split(text)]
    binding = [each for each in sentences if BOUND.search(each) and not OTHER_SUBJECT.search(each)]
    if not binding or any(map(FAILS_ON_CPU.search, sentences)):
        return None
    said = " ".join([title.lower(), *binding])
    return next((vendor for vendor, pattern in VENDORS.items() if re.search(pattern, said)), "cuda")


ASSIGNMENT = re.compile(r"""\b([A-Z][A-Z0-9_]{2,80})=("[^"\n]{0,200}"|'[^'\n]{0,200}'|[^\s`]{0,200})""")
COMMAND = re.compile(r"(?:^|\s)(?:python[\d.]{0,5}|pytest|torchrun|accelerate launch)\s")
EXPORT = re.compile(r"[\s$!]*+(?:(?:export|%env|set) |env:)")
IN_A_SENTENCE = re.compile(
    r"\b(?:[Rr]un|[Rr]epro\w{0,6}|fails|happens|occurs|crashes)\b[\w ]{0,40} (?:with|under|set|setting)"
    r" `([^`]{1,200})`"
)
FIXES = re.compile(
    r"work-?around|\bworks\b|\bpasses\b|\bfix(?:es|ed)\b|goes away|disappears|avoids?\b|\balso tried",
    re.IGNORECASE,
)
RANKS = re.compile(r"--nproc[-_]per[-_]node[ =]([1-9]\d?)\b")
MOST_RANKS = 4
LONGEST_COMMAND = 2000


def read_variables(text: str) -> dict[str, str]:
    """Those that are exported, and those before the first command that isn't given as a fix."""
    variables: dict[str, str] = {}
    lines = [line for line in text.replace("\\\n", " ").split("\n") if not line.startswith(("```", "~~~"))]
    for position, line in enumerate(lines):
        if "=" not in line or len(line) > LONGEST_COMMAND:
            continue
        command = COMMAND.search(line)
        settings = ASSIGNMENT.findall(line[: command.start()] if command else _without_a_command(line))
        if not settings or is_cure(lines, position):
            continue
        for name, quoted in settings:
            value = quoted.strip("\"'")
            if is_allowed(name, value):
                variables.setdefault(name, value)
        if command:
            break
    return variables


def read_ranks(text: str) -> int | None:
    given = RANKS.search(text)
    return min(int(given[1]), MOST_RANKS) if given else None


def _without_a_command(line: str) -> str:
    if EXPORT.match(line):
        return line
    said = IN_A_SENTENCE.search(line)
    return said[1] if said else ""


def is_cure(lines: list[str], position: int) -> bool:
    lead = lead_of(lines, position)
    is_another_run = COMMAND.search(lead) and "#" in lead  # its comment is about itself
    line = lines[position]
    remark = line if "`" in line else line.partition("#")[2]
    return judgement(remark.lower()) is VersionClaim.FINE or bool(
        FIXES.search(line) or (FIXES.search(lead) and not is_another_run)
    )
