"""Splits a post into fenced blocks and prose, the way its author meant.

A CommonMark parser is too strict for this: one fence that is left open, or glued to a line of code, would
turn the rest of the post inside out.
"""

import html
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

# A fence: three or more backticks or tildes, or three quotes typed by mistake before "python".
FENCE = r"(`{3,}+|~{3,}+|'''(?=py))"
# A line that opens a fence, perhaps in a quote or a list: "> ```python".
OPENING = re.compile(rf"((?:[ \t]*+>)*+)[ \t]*+(?:[-*] |\d\. )?{FENCE}[ \t]*+(.*)")
# A fence that opens at the end of a sentence: "My script: ```python".
OPENING_AFTER_WORDS = re.compile(r"([^`]*+(?:`[^`]++`[^`]*+)*+)(`{3,}+) ?(\w{0,12})")
# A fence that closes between code and prose on one line: "f(x)``` and it fails".
CLOSING_BEFORE_WORDS = re.compile(r"""([^`#]*+)(?<=[)\]])``` [^`"]*+""")
# What may follow an opening fence: `python`, `{.py}`, `json title="config.json"`.
LANGUAGE = re.compile(r"\{?\.?([\w+#-]{0,20})\}?(?:[ :](?:title|linenums|filename)\b.*|:[\w./]+)?")
# A heading of an issue template, which ends a fence that was left open: `### Versions`.
FORM_HEADING = re.compile(
    r"### (?:Versions|Error logs|Logs|System Info|Minified repro|Expected behavior|Environment)",
    re.IGNORECASE,
)
# A line that acts as a heading: `## Repro`, `**Repro**`, `<summary>Repro</summary>`.
HEADING = re.compile(r"#{1,6} .*|\*\*[^*]+\*\*:?|(?:<details> ?)?<summary>.*")
# The start of an HTML code block: `<pre><code>`.
HTML_CODE_START = re.compile(
    r"(?<![^\n>: ])<pre\b[^<>]{0,200}>(?:\s{0,9}<code\b[^<>]{0,200}>)?|^<code>$", re.MULTILINE
)
# The end of an HTML code block: `</code></pre>`.
HTML_CODE_END = re.compile(r"(?:</code>\s{0,9})?</pre>|^</code>$", re.MULTILINE)
INTRO_CHARACTERS = 200
# The name of a source or data file: `model.py`, `config.json`.
FILE_NAME = re.compile(
    r"(?<![\w.-])(\w[\w-]{0,60}\.(?:py|jsonl?|ya?ml|toml|txt|csv|tsv|ini|cfg))\b(?![.(]\w)"
)
# A comment that holds only a path: `# file: configs/small.yaml`.
FILE_COMMENT = re.compile(r"(?:#|//) ?(?:(?i:file)(?:name)?: ?)?[\w./-]{1,200}:?")
# Words that show that a block is a file's output, not its text: "output of repro.py".
OUTPUT_OF = re.compile(r"\b(?:output|prints|logs?|python3?) (?!title|filename)", re.IGNORECASE)
# A line that labels what follows: `<summary>Eager</summary>`, `## Eager`, `=== Eager ===`, `Eager:`.
CAPTION = re.compile(
    r"(?:<details> ?)?<summary>(.*)</summary>|#{1,6} (.*)|\*\*(.*)\*\*:?|[-=]{2,}+(.*?)[-=]{2,}|(.*):"
)
LONGEST_CAPTION = 120
FENCES = ("```", "~~~")


@dataclass(frozen=True, slots=True)
class Block:
    """A fenced block of a post, or the prose between two such blocks."""

    lines: list[str]
    is_fenced: bool = False
    language: str = ""
    heading: str = ""  # the heading of its section
    intro: str = ""  # the words just before it
    info: str = ""  # what follows the opening fence, such as `json title="config.json"`

    @property
    def file_name(self) -> str | None:
        """The file that this block holds, if the fence's title, a first comment or the intro names one."""
        first_line = self.lines[0] if self.lines and FILE_COMMENT.fullmatch(self.lines[0]) else ""
        for caption in (self.info, first_line, self.intro):
            names = set(FILE_NAME.findall(caption))
            if len(names) == 1 and not OUTPUT_OF.search(caption):
                return str(names.pop())
        return None


def split_blocks(text: str) -> list[Block]:
    if ("<pre" in text or "<code>" in text) and HTML_CODE_START.search(text):
        text = HTML_CODE_END.sub("\n```\n", HTML_CODE_START.sub("\n```\n", text))
    blocks: list[Block] = []
    heading = intro = ""
    for lines, info in _split_at_fences(text.split("\n")):
        if info is not None:
            language = "".join(LANGUAGE.findall(info)[:1]).lower()
            blocks.append(Block(lines, True, language, heading, intro, info[:INTRO_CHARACTERS]))
            intro = ""
        elif any(lines):
            blocks.append(Block(lines, heading=heading))
            heading = next((line for line in reversed(lines) if HEADING.fullmatch(line)), heading)
            heading = heading[:INTRO_CHARACTERS]
            intro = intro_before(lines, len(lines))
    return blocks


def intro_before(lines: list[str], position: int) -> str:
    """Return the last 200 characters of the nearest non-blank line among the five before `position`."""
    for line in reversed(lines[max(0, position - 5) : position]):
        if line.strip() not in ("", "<details>", "<p>"):
            return html.unescape(line[-INTRO_CHARACTERS:])
    return ""


def _split_at_fences(lines: list[str]) -> Iterator[tuple[list[str], str | None]]:
    """Yield each run of lines with the text after its opening fence, or with None if it is prose."""
    position = 0
    prose: list[str] = []
    while position < len(lines):
        line = lines[position]
        position += 1
        opening = _parse_opening_fence(line) if "```" in line or "~~~" in line or "'''" in line else None
        if opening is None:
            prose.append(line)
            continue
        words, quote_depth, fence, rest = opening
        yield [*prose, words], None
        prose = []
        content, position = _fenced_lines(lines, position, fence, quote_depth)
        if LANGUAGE.fullmatch(rest):
            yield content, rest
        else:  # the code starts on the fence's own line
            yield [rest, *content], ""
    yield prose, None


def _parse_opening_fence(line: str) -> tuple[str, int, str, str] | None:
    """Parse a line that opens a fence, or return None.

    The result is the words before the fence, its depth in block quotes, the fence, and the text after it.
    """
    if found := OPENING.fullmatch(line):
        # Python underlines a traceback's lines with tildes and carets.
        is_underline = found[2][0] == "~" and (line[0] == " " or "^" in line or len(found[2]) > 4)
        if is_underline or "```" in found[3]:
            return None
        return "", found[1].count(">"), found[2], found[3]
    if found := OPENING_AFTER_WORDS.fullmatch(line):
        return (found[1], 0, found[2], found[3]) if found[3] or found[1].endswith((":", " ")) else None
    return None


def _fenced_lines(lines: list[str], start: int, fence: str, quote_depth: int) -> tuple[list[str], int]:
    """Return the lines inside the fence that opened before `start`, and the index at which to go on."""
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
    """Return the words of a caption in lower case, or "" if the line is not a caption."""
    found = CAPTION.fullmatch(line) if len(line) <= LONGEST_CAPTION else None
    return "".join(filter(None, found.groups())).strip(" *`:").lower() if found else ""


def split_off_sections(
    text: str, opens: Callable[[str], object], closes: Callable[[str], object]
) -> tuple[str, str]:
    """Return the text without the sections whose caption `opens` accepts, and then those sections.

    A section is one fenced block, or else runs to the next heading, fence or caption that `closes` accepts.
    """
    lines = text.split("\n")
    captions = [caption_of(line) if line[-1:] == ":" or line[:1] in "<#*-=" else "" for line in lines]
    if not any(map(opens, filter(None, captions))):
        return text, ""
    rest: list[str] = []
    section: list[str] = []
    in_section = has_begun = in_fence = False
    for line, caption in zip(lines, captions, strict=True):
        if in_section and line.lstrip().startswith(FENCES):
            in_section = in_fence = not has_begun
        elif in_section and not in_fence:
            in_section = not (line.startswith(("#", "</details>")) or (caption and closes(caption)))
        if not in_section and caption and opens(caption):
            in_section, has_begun = True, False
        else:
            has_begun |= bool(line) and not line.startswith("<")
        (section if in_section else rest).append(line)
    return "\n".join(rest), "\n".join(section)
