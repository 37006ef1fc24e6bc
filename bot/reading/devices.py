"""What the author says of the device that it takes to fail."""

import re

from workers.schema.triage import OtherDevice

GPU = r"(?:cuda|gpus?|nvidia|rocm|amd|mps|xpu)"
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
    rf"|(?<!not )\bonly (?:{FAILS} )?(?:on|with) (?:an? |the )?{GPU}\b"
    rf"|\b(?:on (?:\w{{1,10}} )?{GPU}) only\b|\b(?:cuda|gpu|rocm|mps|xpu)[- ](?:only|specific)\b"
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
