"""What a sentence says of a version in it: that it works, that it fails, or neither."""

import re
from enum import Enum, auto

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
