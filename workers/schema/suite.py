"""The results of running a project's tests on several releases of torch, to see what an upgrade breaks."""

from typing import Literal

from workers.schema.triage import Findings, Job, Message

# A test's state on the newest release tried. `breaks` means that it fails there and passes on an earlier
# release, and `fixed` means the reverse.
Standing = Literal["breaks", "fails", "no-answer", "fixed", "passes", "skipped"]


class SuiteEntry(Message):
    """One test that uses the compiler, or that the newest release breaks."""

    id: str
    standing: Standing
    job: Job
    findings: Findings
    cause: int | None = None  # a group number, shared by the tests that fail for the same reason


class Suite(Message):
    torch: str  # the newest release tried
    entries: list[SuiteEntry]
    others: dict[str, int] = {}  # the number of remaining tests with each outcome on that release

    def with_standing(self, standing: Standing) -> list[SuiteEntry]:
        return [entry for entry in self.entries if entry.standing == standing]

    @property
    def not_passing(self) -> list[SuiteEntry]:
        """Return the tests that fail on the newest release or can't run there, for whatever reason."""
        return [entry for entry in self.entries if entry.standing in ("breaks", "fails", "no-answer")]
