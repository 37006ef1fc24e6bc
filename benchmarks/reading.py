"""The reader's speed against markdown-it-py's bare parse, its growth with the text, and its memory.

Usage: python -m benchmarks.reading REPORTS.jsonl. Exits 1 if a figure is over its bound.
"""

import argparse
import resource
import sys
import time
from collections.abc import Callable
from functools import partial

from markdown_it import MarkdownIt

from bot.reading.reader import read_issue
from bot.reading.report import Issue
from bot.reading.text import LIMIT_BYTES
from bot.sources import load_issue_lines

MAX_AGAINST_MARKDOWN = 5
MAX_GROWTH = 15
MAX_MEGABYTES = 200
# Each is repeated up to the size limit, and up to a tenth of it.
AWKWARD = {
    "one endless word": "a",
    "open brackets": "f(",
    "nested quotes": "> ",
    "blank lines": "\n",
    "fences": "```\nx = f(1)\n```\n",
    "statements": "value = step(value, 1)\n",
    "a flattened traceback": 'File "a.py", line 1, in f raise ValueError: no ',
    "versions": "it works on torch 2.4 but not on 2.5, they say. ",
}


def seconds(*jobs: Callable[[], object], rounds: int) -> list[float]:
    """The least CPU time of each job. They take turns, so that a busy machine slows all alike."""
    least = [float("inf")] * len(jobs)
    for _ in range(rounds):
        for index, job in enumerate(jobs):
            start = time.process_time()
            job()
            least[index] = min(least[index], time.process_time() - start)
    return least


def growth(unit: str, rounds: int) -> float:
    """How many times as long ten times the text takes, near the size limit."""
    room = LIMIT_BYTES // 10 - 10
    # Whole units only: one that is cut in two would make the longer text another kind of text.
    tenth = unit * (room // len(unit.encode())) or unit.encode()[:room].decode(errors="ignore")
    small, large = (Issue(title="t", body=f"a\n{tenth * times}z") for times in (1, 10))
    short, long = seconds(partial(read_issue, small), partial(read_issue, large), rounds=rounds)
    return long / short


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", help="a .jsonl file of issues")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    issues = [issue for _, issue in load_issue_lines(arguments.reports) if isinstance(issue, Issue)]

    markdown = MarkdownIt()
    ours, bare = seconds(
        lambda: [read_issue(issue) for issue in issues],
        lambda: [markdown.parse(issue.body) for issue in issues],
        rounds=arguments.rounds,
    )
    figures = [
        (
            f"{len(issues)} reports: {ours:.2f} s over markdown-it-py's {bare:.2f} s",
            ours / bare,
            MAX_AGAINST_MARKDOWN,
        )
    ]
    texts = {"the reports, end to end": "\n\n".join(issue.body for issue in issues), **AWKWARD}
    for name, unit in texts.items():
        figures.append((f"ten times the text: {name}", growth(unit, arguments.rounds), MAX_GROWTH))
    figures.append(
        ("peak memory, MB", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, MAX_MEGABYTES)
    )

    for name, value, bound in figures:
        print(f"{name:56}{value:7.1f}  (at most {bound})")
    return 0 if all(value <= bound for _, value, bound in figures) else 1


if __name__ == "__main__":
    sys.exit(main())
