"""Whether what a job has stored is still on its issue. Pure."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from bot.reading.report import Report
from bot.writing.comment_context import TextState
from workers.schema.triage import Job

OUR_WORDS = {"evidence", "known_failures"}  # of a report: they come from our own lists
LONG_WORD = re.compile(r"\w{8,}")


@dataclass(frozen=True)
class CurrentText:
    report: Report  # as a job would get it now
    texts: Sequence[str]  # the author's own, and the scripts of commands
    other_reports: Sequence[Report]

    def state_of(self, report: Report, job: Job | None) -> TextState:
        """By lines, as a password may be made of common words."""
        quoted = [*_lines(report), *(attempt.script or "" for attempt in (job.attempts if job else []))]
        lines = {line.strip() for text in quoted for line in text.splitlines()}
        if any(line not in self._all for line in lines):
            return "removed"
        return "current" if _what_runs(report) == _what_runs(self.report) else "changed"

    def lacks_a_word_of(self, report: Report) -> bool:
        """For when no edit is known of. Another release's reader may differ, but coins no names."""
        words = set(LONG_WORD.findall(report.snippet or "")) - set(
            LONG_WORD.findall(" ".join(report.repairs))
        )
        return any(word not in self._all for word in words)

    @cached_property
    def _all(self) -> str:
        reports = [self.report, *self.other_reports]
        return "\n".join([*self.texts, *(line for report in reports for line in _lines(report))])


def _what_runs(report: Report) -> tuple[object, ...]:
    return report.snippet, report.variables, report.failure, report.environment


def _lines(report: Report) -> Iterator[str]:
    return _strings(report.model_dump(mode="json", exclude=OUR_WORDS, exclude_defaults=True))


def _strings(value: object, *, with_keys: bool = False) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from [key] if with_keys else []
            yield from _strings(
                item, with_keys=key in ("variables", "packages")
            )  # those keys are the author's
