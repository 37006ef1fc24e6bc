"""Renders trials and findings for a terminal."""

from rich.console import Group
from rich.markdown import Markdown
from rich.table import Table
from rich.text import Text

from bot.reading.report import Report
from bot.writing.follow_ups import follow_up_paragraphs, patch_title
from bot.writing.history import first_failure_or_first, releases_tried
from bot.writing.reasons import reason_text
from bot.writing.upstream import UpstreamDraft
from bot.writing.verdict import diagnosis, verdict
from workers.schema.follow_up import DRAFT, MINIMAL, PATCHED, TEST, FollowUpResult
from workers.schema.triage import Findings, Trial

EXPERIMENTS_AT_ONCE = 3  # the search tries earlier releases, later releases and workarounds together
STYLES = {"good": "green", "bad": "bold red", "other": "yellow"}


class TrialLines:
    """Merges repeats of a trial into one progress line with a count, by holding the line back a while."""

    def __init__(self) -> None:
        self._waiting: list[list[Trial]] = []  # groups of repeats, the latest to be updated last

    def add(self, trial: Trial) -> list[Text]:
        """Take a finished trial, and return the lines that are now ready to print."""
        same = next((group for group in self._waiting if _experiment(group[0]) == _experiment(trial)), [])
        self._waiting = [*(group for group in self._waiting if group is not same), [*same, trial]]
        return self.flush(keep=EXPERIMENTS_AT_ONCE)

    def flush(self, keep: int = 0) -> list[Text]:
        """Return the lines that are held back, except for the `keep` that were updated last."""
        complete = max(0, len(self._waiting) - keep)
        groups, self._waiting = self._waiting[:complete], self._waiting[complete:]
        return [trial_line(group[0], len(group)) for group in groups]


def _experiment(trial: Trial) -> tuple[object, ...]:
    return trial.cell, trial.override, trial.form, trial.outcome


def trial_line(trial: Trial, runs: int = 1) -> Text:
    what = f"{trial.cell} with {trial.override}" if trial.override else str(trial.cell)
    if trial.form.startswith((DRAFT, MINIMAL, TEST, PATCHED)):
        what += f", {trial.form}"
    note = f"{runs} runs" if runs > 1 else f"{trial.seconds:.0f} s"
    if trial.why:
        note += f"; {_note(trial)}"
    return Text.assemble((f"{trial.outcome:6}", STYLES[trial.outcome]), what, (f"  ({note})", "dim"))


def summary(report: Report, findings: Findings, labels: list[str]) -> Group:
    parts: list[Table | Markdown | Text] = []
    for history in [findings, *findings.others] if findings.baseline else []:
        grid = Table(history.package or "", "result", "runs", "note")
        for entry in releases_tried(history, findings):
            trial = first_failure_or_first(entry.trials)
            result = Text(entry.word, STYLES[trial.outcome])
            grid.add_row(entry.version, result, str(len(entry.trials)), Text(_note(trial)))
        parts.append(grid)
    if findings.evidence:
        parts.append(Text(f"\n{harmless(findings.evidence)}\n", "dim"))
    parts += [
        Text(f"Changed in the script: {harmless(change)}") for change in [*findings.changes, *report.repairs]
    ]
    parts += [Markdown(harmless(line)) for line in [*verdict(report, findings), diagnosis(findings)] if line]
    if labels:
        parts.append(Text(f"Labels: {', '.join(labels)}"))
    return Group(*parts)


def follow_up_summary(followed: FollowUpResult, source: str, draft: UpstreamDraft | None) -> Group:
    paragraphs = follow_up_paragraphs(followed, source)
    parts: list[Markdown | Text] = [Markdown(harmless(each), hyperlinks=False) for each in paragraphs]
    texts = {
        **{patch_title(cause): cause.patch for cause in followed.causes},
        "The minimal script": followed.minimal,
        "As a pytest test": followed.minimal_test,
        "A draft for PyTorch's tracker": draft and f"{draft.title}\n\n{draft.body}",
    }
    for title, text in texts.items():
        if text:
            parts += [Text(f"\n{title}:\n", "bold"), Text(harmless(text))]
    return Group(*parts)


def _note(trial: Trial) -> str:
    return harmless(": ".join(filter(None, [reason_text(trial.why), trial.observation.problem])))


def harmless(text: str) -> str:
    """Replace control characters with spaces, so that a script's output can't steer the terminal."""
    return "".join(character if character.isprintable() or character == "\n" else " " for character in text)
