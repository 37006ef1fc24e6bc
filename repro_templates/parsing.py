"""Parses Python in a way that is safe in threads."""

import ast
import threading

# Before Python 3.11.8 and 3.12.2, two parses at once share a counter, and one may raise SystemError.
_ONE_AT_A_TIME = threading.RLock()


def parse_python(source: str) -> ast.Module:
    with _ONE_AT_A_TIME:
        return ast.parse(source)  # noqa: TID251
