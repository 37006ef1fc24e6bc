"""One post of a thread, taken apart once for all that reads it."""

import re
from collections.abc import Container
from dataclasses import dataclass, field, replace
from itertools import islice

from bot.reading.blocks import Block, split_blocks
from bot.reading.snippets.fragments import CodeFragment, find_pieces, find_runs, make_piece
from bot.reading.snippets.usage import effective_lines
from bot.reading.text import clean, mark_output

# Joining pieces compares each with each.
MAX_PIECES = 24
# A longer line is a dump of settings or a flattened log, of which only the start can be a person's.
LONGEST_PARAGRAPH = 2000
COMMENT_START = re.compile(r"<!--(?:(?<=^<!--)|(?<=: <!--))", re.MULTILINE)  # elsewhere it may be in a string
BACKTICKED_CODE = re.compile(r"^`{1,2}((?:import|from|def|class) [^`\n]*+\n[^`]*+)`{1,2}$", re.MULTILINE)
ONE_LINE_SCRIPT = re.compile(r"^`{1,3}((?:import|from) [^`\n;]*+;[^`\n]*+)`{1,3}$", re.MULTILINE)
ESCAPED_TRACEBACK = "Traceback (most recent call last):\\n"


@dataclass(frozen=True, slots=True)
class ParsedPost:
    author: str | None
    text: str
    words: str  # what its author wrote, without code, logs and tracebacks
    pieces: list[CodeFragment]
    shows_output: bool  # something that is not code stands in a fence, or a session was pasted
    files: dict[str, str] = field(default_factory=dict)  # the blocks whose captions name a file


def parse_post(body: str, author: str | None) -> ParsedPost:
    text = _without_comments(clean(body))
    words: list[str] = []
    pieces: list[CodeFragment] = []
    files: dict[str, str] = {}
    shows_output = False
    fenced = ONE_LINE_SCRIPT.sub(r"```\n\1\n```", BACKTICKED_CODE.sub(r"```\n\1\n```", text))
    for block in split_blocks(fenced):
        is_output = mark_output(block.lines)
        runs = [] if block.is_fenced else find_runs(block.lines, is_output)
        found = list(islice(find_pieces(block, is_output, runs), MAX_PIECES - len(pieces)))
        pieces += found
        if block.is_fenced:
            if block.file_name and len(files) < MAX_PIECES and not any(is_output):
                files.setdefault(block.file_name, "\n".join(block.lines))
            opening = "\n".join([block.heading, *block.lines[:3]])
            is_environment = re.search("version|environment|system", opening, re.IGNORECASE)
            shows_output |= bool(pieces) and not found and not is_environment and not _only_warns(block)
        else:
            words += _own_lines(block, is_output, runs)
    shows_output |= ">>> " in text
    return ParsedPost(author, _unescaped(text), "\n".join(words), pieces, shows_output, files)


def take_script(body: str) -> ParsedPost:
    """A Python file as a post: all of it is the script, and its comments are its words."""
    text = clean(body)
    lines = text.split("\n")
    comments = [line.lstrip("# ")[:LONGEST_PARAGRAPH] for line in lines if line.lstrip().startswith("#")]
    words = "\n".join(comments)
    return ParsedPost(None, words, words, [make_piece(text, [], Block(lines, is_fenced=True), "")], False)


def without_idle_code(post: ParsedPost, unused: Container[str]) -> ParsedPost:
    """The post, less what makes no difference to its code: comments, `unused` definitions, chosen names."""
    lines = post.text.split("\n")
    unindented = "\n".join(["", *(line.strip() for line in lines), ""]) if post.pieces else ""
    position = 0
    for piece in post.pieces:
        written = "\n".join(["", *(line.strip() for line in piece.code.split("\n")), ""])
        found = unindented.find(written, position) if piece.is_sound else -1
        if found >= 0:
            first, effective = unindented.count("\n", 0, found), effective_lines(piece.code, unused)
            lines[first : first + len(effective)] = [_unnamed(line, piece.defines) for line in effective]
            position = found + len(written) - 1
    return replace(post, text="\n".join(lines))


def _unnamed(line: str, names: frozenset[str]) -> str:
    return (
        re.sub(r"(?<![\w.])\w++", lambda word: "_" if word[0] in names else word[0], line) if names else line
    )


def _without_comments(text: str) -> str:
    """Issue templates give their instructions, sample versions among them, in HTML comments."""
    first, *others = COMMENT_START.split(text)
    return first + "".join(part.partition("-->")[2] if "-->" in part else "<!--" + part for part in others)


def _unescaped(text: str) -> str:
    """Servers and JSON logs give a traceback as one string."""
    if ESCAPED_TRACEBACK not in text:
        return text
    return "\n".join(
        line.replace("\\n", "\n").replace('\\"', '"') if ESCAPED_TRACEBACK in line else line
        for line in text.split("\n")
    )


def _only_warns(block: Block) -> bool:
    unindented = [line for line in block.lines if line and not line.startswith(" ")]
    return all("Warning: " in line for line in unindented)


def _own_lines(block: Block, is_output: list[bool], runs: list[tuple[int, int]]) -> list[str]:
    is_other = list(is_output)
    for start, end in runs:
        if end - start > 1:
            is_other[start:end] = [True] * (end - start)
    return [
        line[:LONGEST_PARAGRAPH]
        for line, skip in zip(block.lines, is_other, strict=True)
        if line and not skip
    ]
