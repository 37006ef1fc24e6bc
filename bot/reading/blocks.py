"""Splits a post at its fences, as its author meant them.

CommonMark is too strict for this: one fence that is left open, or glued to a line of code, turns the
rest of a post inside out."""

import html
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

FENCE = r"(`{3,}+|~{3,}+|'''(?=py))"
OPENING = re.compile(rf"((?:[ \t]*+>)*+)[ \t]*+(?:[-*] |\d\. )?{FENCE}[ \t]*+(.*)")
OPENING_AFTER_WORDS = re.compile(r"([^`]*+(?:`[^`]++`[^`]*+)*+)(`{3,}+) ?(\w{0,12})")
CLOSING_BEFORE_WORDS = re.compile(r"""([^`#]*+)(?<=[)\]])``` [^`"]*+""")
LANGUAGE = re.compile(r"\{?\.?([\w+#-]{0,20})\}?(?:[ :](?:title|linenums|filename)\b.*|:[\w./]+)?")
FORM_HEADING = re.compile(
    r"### (?:Versions|Error logs|Logs|System Info|Minified repro|Expected behavior|Environment)",
    re.IGNORECASE,
)
HEADING = re.compile(r"#{1,6} .*|\*\*[^*]+\*\*:?|(?:<details> ?)?<summary>.*")
HTML_CODE_START = re.compile(
    r"(?<![^\n>: ])<pre\b[^<>]{0,200}>(?:\s{0,9}<code\b[^<>]{0,200}>)?|^<code>$", re.MULTILINE
)
HTML_CODE_END = re.compile(r"(?:</code>\s{0,9})?</pre>|^</code>$", re.MULTILINE)
LEAD_CHARACTERS = 200
FILE_NAME = re.compile(
    r"(?<![\w.-])(\w[\w-]{0,60}\.(?:py|jsonl?|ya?ml|toml|txt|csv|tsv|ini|cfg))\b(?![.(]\w)"
)
FILE_COMMENT = re.compile(r"(?:#|//) ?(?:(?i:file)(?:name)?: ?)?[\w./-]{1,200}:?")
OUTPUT_OF = re.compile(r"\b(?:output|prints|logs?|python3?) (?!title|filename)", re.IGNORECASE)
CAPTION = re.compile(
    r"(?:<details> ?)?<summary>(.*)</summary>|#{1,6} (.*)|\*\*(.*)\*\*:?|[-=]{2,}+(.*?)[-=]{2,}|(.*):"
)
LONGEST_CAPTION = 120
FENCES = ("```", "~~~")


@dataclass(frozen=True, slots=True)
class Block:
    lines: list[str]
    is_fenced: bool = False
    language: str = ""
    heading: str = ""  # of the section that it stands in
    lead: str = ""  # the words just before it
    info: str = ""  # what follows the opening fence, such as `json title="config.json"`

    @property
    def file_name(self) -> str | None:
        """The file that the fence's title, a comment on its first line, or the words before it name."""
        first_line = self.lines[0] if self.lines and FILE_COMMENT.fullmatch(self.lines[0]) else ""
        for caption in (self.info, first_line, self.lead):
            names = set(FILE_NAME.findall(caption))
            if len(names) == 1 and not OUTPUT_OF.search(caption):
                return str(names.pop())
        return None


def split_blocks(text: str) -> list[Block]:
    if ("<pre" in text or "<code>" in text) and HTML_CODE_START.search(text):
        text = HTML_CODE_END.sub("\n```\n", HTML_CODE_START.sub("\n```\n", text))
    blocks: list[Block] = []
    heading = lead = ""
    for lines, named in _stretches(text.split("\n")):
        if named is not None:
            language = "".join(LANGUAGE.findall(named)[:1]).lower()
            blocks.append(Block(lines, True, language, heading, lead, named[:LEAD_CHARACTERS]))
            lead = ""
        elif any(lines):
            blocks.append(Block(lines, heading=heading))
            heading = next((line for line in reversed(lines) if HEADING.fullmatch(line)), heading)
            heading = heading[:LEAD_CHARACTERS]
            lead = lead_of(lines, len(lines))
    return blocks


def lead_of(lines: list[str], position: int) -> str:
    """The end of the last line with words in it before `position`."""
    for line in reversed(lines[max(0, position - 5) : position]):
        if line.strip() not in ("", "<details>", "<p>"):
            return html.unescape(line[-LEAD_CHARACTERS:])
    return ""


def _stretches(lines: list[str]) -> Iterator[tuple[list[str], str | None]]:
    """Runs of lines, each with what follows its opening fence, or with None outside of fences."""
    position = 0
    prose: list[str] = []
    while position < len(lines):
        line = lines[position]
        position += 1
        opening = _opening(line) if "```" in line or "~~~" in line or "'''" in line else None
        if opening is None:
            prose.append(line)
            continue
        words, quote_depth, fence, rest = opening
        yield [*prose, words], None
        prose = []
        named = LANGUAGE.fullmatch(rest)
        content, position = _fenced_lines(lines, position, fence, quote_depth)
        yield (content, rest) if named else ([rest, *content], "")
    yield prose, None


def _opening(line: str) -> tuple[str, int, str, str] | None:
    if found := OPENING.fullmatch(line):
        # Python underlines a traceback's lines with tildes and carets.
        is_underline = found[2][0] == "~" and (line[0] == " " or "^" in line or len(found[2]) > 4)
        return None if is_underline or "```" in found[3] else ("", found[1].count(">"), found[2], found[3])
    if found := OPENING_AFTER_WORDS.fullmatch(line):
        return (found[1], 0, found[2], found[3]) if found[3] or found[1].endswith((":", " ")) else None
    return None


def _fenced_lines(lines: list[str], start: int, fence: str, quote_depth: int) -> tuple[list[str], int]:
    """What a fence holds, and the position after it."""
    content: list[str] = []
    for position in range(start, len(lines)):
        line = lines[position]
        if quote_depth:
            line = re.sub(rf"^(?: *+> ?){{1,{min(quote_depth, 9)}}}", "", line)
        if line.startswith("### ") and FORM_HEADING.fullmatch(line):
            return content, position
        if fence[:3] in line:
            bare = line.strip()
            is_underline = fence[0] == "~" and (line[0] == " " or "^" in line)
            if bare.startswith(fence) and not is_underline:
                opens_another = any(content) and bare.lstrip(fence[0]).isalpha()
                return content, position if opens_another else position + 1
            if fence[0] == "`" and bare.endswith(fence) and bare.count("```") == 1:
                return [*content, line.rstrip("`")], position + 1
            if closed := CLOSING_BEFORE_WORDS.fullmatch(line):
                return [*content, closed[1]], position + 1
        elif fence[0] == "`" and line == "``":
            return content, position + 1
        content.append(line)
    return content, len(lines)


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
