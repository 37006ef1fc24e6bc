"""A script is one file. Where a post gives it a module of its own, that is put in the import's place."""

import re

from bot.reading.snippets.pieces import Piece

FILE_NAME = re.compile(r"(?<![\w/.])(\w{1,60})\.py\b")


def inline_modules(code: str, others: list[Piece]) -> tuple[str, list[str]]:
    """The code, and a sentence for each change to it."""
    repairs = []
    for piece in others:
        first_line = piece.code.partition("\n")[0][:100]
        named = FILE_NAME.search(first_line if first_line.startswith("#") else piece.lead)
        if not named or not piece.is_sound or "__main__" in piece.code:
            continue
        used = re.search(rf"^from {named[1]} import (\*|\w++(?:, ?\w++)*+)$", code, re.MULTILINE)
        if used and set(re.findall(r"\w+", used[1])) <= piece.binds:
            code = f"{code[: used.start()]}{piece.code}\n{code[used.end() :]}"
            repairs.append(f"Put the code of {named[0]} in place of its import.")
    return code, repairs
