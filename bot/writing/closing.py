"""The comments that announce the closing of a fixed issue, and give its evidence."""

from bot.writing.history import entries_of
from bot.writing.markdown import table
from workers.schema.triage import Findings


def announcement(findings: Findings, release: str, days: int) -> str:
    return (
        f"**This seems fixed**: the script passes on {findings.package} {release}, the newest release "
        f"that the bot tries. It will close this issue in {days} day{'s' if days > 1 else ''}. "
        "To keep it open, write any comment."
    )


def withdrawn_announcement(why: str) -> str:
    return f"The bot was going to close this issue as fixed, and won't: {why}."


def closing_comment(findings: Findings, release: str) -> str:
    entries = entries_of(findings, findings)
    runs = sum(len(entry.trials) for entry in entries if entry.version == release)
    return "\n\n".join(
        [
            f"**Closed as fixed**: the script failed on {findings.package} {findings.baseline_release}, "
            f"and passed on {release} in {runs} of {runs} runs. The bot reopens this issue if the bug "
            "comes back. If you reopen it, it stays open.",
            table(
                [findings.package or "", *(entry.version for entry in entries)],
                ["", *(entry.word for entry in entries)],
            ),
        ]
    )
