"""What a project's tests say of a move to another release of torch."""

from typing import Literal

from workers.schema.triage import Findings, Job, Message

# On the newest release tried. A test `breaks` if an earlier one passes it, and is `fixed` if one fails it.
Standing = Literal["breaks", "fails", "no-answer", "fixed", "passes", "skipped"]


class SuiteEntry(Message):
    """One test that compiles something, or that the newest release breaks."""

    id: str
    standing: Standing
    job: Job
    findings: Findings
    cause: int | None = None  # the number that it shares with the tests that fail for the same reason


class Suite(Message):
    torch: str  # the newest release tried
    entries: list[SuiteEntry]
    others: dict[str, int] = {}  # by outcome there, the tests that compile nothing and don't break

    def with_standing(self, standing: Standing) -> list[SuiteEntry]:
        return [entry for entry in self.entries if entry.standing == standing]

    @property
    def not_passing(self) -> list[SuiteEntry]:
        """Return the tests that fail on the newest release or can't run there, for whatever reason."""
        return [entry for entry in self.entries if entry.standing in ("breaks", "fails", "no-answer")]
