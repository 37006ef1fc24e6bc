"""Finds what stands under a caption such as "Eager:" or "Working environment", to set it apart."""

import re
from collections.abc import Callable

CAPTION = re.compile(
    r"(?:<details> ?)?<summary>(.*)</summary>|#{1,6} (.*)|\*\*(.*)\*\*:?|[-=]{2,}+(.*?)[-=]{2,}|(.*):"
)
LONGEST_CAPTION = 120
FENCES = ("```", "~~~")


def caption_of(line: str) -> str:
    """A caption's words in lower case; nothing for any other line."""
    found = CAPTION.fullmatch(line) if len(line) <= LONGEST_CAPTION else None
    return "".join(filter(None, found.groups())).strip(" *`:").lower() if found else ""


def set_apart(text: str, opens: Callable[[str], object], closes: Callable[[str], object]) -> tuple[str, str]:
    """The rest of the text, and what is under the captions that `opens` accepts.

    That is one fence, or else all down to a heading, a fence or a caption that `closes` accepts.
    """
    lines = text.split("\n")
    captions = [caption_of(line) if line[-1:] == ":" or line[:1] in "<#*-=" else "" for line in lines]
    if not any(map(opens, filter(None, captions))):
        return text, ""
    rest: list[str] = []
    apart: list[str] = []
    is_apart = has_begun = in_fence = False
    for line, caption in zip(lines, captions, strict=True):
        if is_apart and line.lstrip().startswith(FENCES):
            is_apart = in_fence = not has_begun
        elif is_apart and not in_fence:
            is_apart = not (line.startswith(("#", "</details>")) or (caption and closes(caption)))
        if not is_apart and caption and opens(caption):
            is_apart, has_begun = True, False
        else:
            has_begun |= bool(line) and not line.startswith("<")
        (apart if is_apart else rest).append(line)
    return "\n".join(rest), "\n".join(apart)
