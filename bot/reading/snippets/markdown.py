"""Undoes what Markdown does to code that was written outside a fence, and copied from the page."""

import re

ESCAPE = re.compile(r"\\([_*\[\]#<>])")
BOLD_NAME = re.compile(r"\*\*(init|name|main|call|len|getitem|setitem|getattr|iter|repr|enter|exit)\*\*")
STRING = re.compile(r"""("(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?)""")
EATEN_GUARD = re.compile(r"""^if name ?== ?(["'])main\1:""", re.MULTILINE)
EATEN_INIT = re.compile(r"(\bdef |\bsuper\([\w, ]{0,80}\)\.)init\(")


def without_markup(code: str) -> str:
    # A backslash in a string may be the author's own.
    parts = STRING.split(BOLD_NAME.sub(r"__\1__", code))
    parts[::2] = [ESCAPE.sub(r"\1", part) for part in parts[::2]]
    return "".join(parts).replace(r"\_\_main\_\_", "__main__")


def with_underscores(code: str) -> str:
    """`__init__` shows as a bold "init", and the copy still parses."""
    if (
        "__init__" not in code
        and "def init(self" in code
        and re.search(r"\bsuper\([\w, ]{0,80}\)\.init\(", code)
    ):
        code = EATEN_INIT.sub(r"\1__init__(", code)
    if not re.search(r"^name\b", code, re.MULTILINE):
        code = EATEN_GUARD.sub('if __name__ == "__main__":', code)
    return code
