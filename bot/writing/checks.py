"""Words the result of a check, which runs the stored scripts on a pull request or a release candidate."""

from collections import Counter
from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel

from bot.commands.command import Command, ParseMistake
from bot.writing.follow_ups import issue_reference
from bot.writing.markdown import counted, span
from workers.schema.follow_up import Effect, PullRequestAnswer

MOST_NAMED = 100
MOST_REASONS = 5
USAGE = "On a pull request, `/triage check` runs the stored scripts, and `/triage cancel` stops that."


class CheckedIssue(BaseModel):
    """What the checked change does to one issue's stored script."""

    issue: str  # owner/repo#123
    is_open: bool
    effect: Effect
    reason: str | None = None
    head: str | None = None
    laid_over: str | None = None  # the torch wheel that the change was tested with

    @classmethod
    def of(cls, issue: str, is_open: bool, answer: PullRequestAnswer | None) -> Self:
        if not answer:
            return cls(issue=issue, is_open=is_open, effect="no-answer", reason="no runner could run it")
        torch = answer.cell and f"torch {answer.cell.packages['torch']}"
        return cls(
            issue=issue,
            is_open=is_open,
            effect=answer.effect,
            reason=answer.reason,
            head=answer.head,
            laid_over=torch,
        )


def check_lines(checked: Sequence[CheckedIssue], seen_from: str = "") -> list[str]:
    """Return Markdown lines that say which issues the change fixes or brings back, and count the rest.

    `seen_from` is the `owner/repo#123` on which they are posted. That repository's issues are named `#123`.
    """

    def having(*effects: Effect) -> list[CheckedIssue]:
        return [each for each in checked if each.effect in effects]

    def named(issues: list[CheckedIssue]) -> str:
        more = f" and {len(issues) - MOST_NAMED} more" if len(issues) > MOST_NAMED else ""
        return ", ".join(issue_reference(each.issue, seen_from) for each in issues[:MOST_NAMED]) + more

    if not checked:
        return ["**Nothing to check**: no reproduced issue is stored."]
    fixed = having("fixes")
    found = {
        "**Brings back** {}: passing before, and failing with it as reported.": having("brings"),
        "**Fixes** {}: failing before, and passing with it.": [each for each in fixed if each.is_open],
        "Also fixes {}, closed already.": [each for each in fixed if not each.is_open],
        "Changes the error of {}.": having("changes-error"),
        "Stops {} from passing, though not with the reported failure.": having("breaks"),
    }
    lines = [words.format(named(issues)) for words, issues in found.items() if issues]
    unanswered, untouched, same = having("no-answer"), having("untouched"), having("nothing", "base-passes")
    if unanswered and len(unanswered) + len(untouched) == len(checked):
        lines.append("**No answer**.")
    elif not lines:
        lines.append("**No change**: it fixes no issue that was checked, and brings none back.")
    counts = {
        "behave as before": len(same),
        "don't execute what it changes": len(untouched),
        "gave no answer": len(unanswered),
    }
    if summary := ", ".join(f"{count} {words}" for words, count in counts.items() if count):
        lines.append(f"Of {counted(len(checked), 'stored script')}, {summary}.")
    reasons = Counter(each.reason for each in unanswered).most_common(MOST_REASONS)
    # Don't name these issues, as GitHub would leave a useless mention on each.
    return lines + [f"No answer from {count}: {reason}." for reason, count in reasons]


def check_comment(checked: Sequence[CheckedIssue], owed: int, source: str, *, is_cancelled: bool) -> str:
    """Return the comment on a checked pull request. It has no results while `owed` scripts remain to run."""
    if owed:
        return f"**Checking** the stored scripts: {owed + len(checked)} in all. This comment will be updated."
    lines = ["**Cancelled**."] if is_cancelled else []
    if checked or not is_cancelled:
        lines += check_lines(checked, source)
    heads = list(dict.fromkeys(each.head for each in checked if each.head))
    if heads:
        wheels = sorted({each.laid_over for each in checked if each.laid_over})[:MOST_REASONS]
        where = f", with {' or '.join(wheels)}" if wheels else ""
        moved = " New commits were pushed during the check." if len(heads) > 1 else ""
        lines.append(
            f"Checked at {' and '.join(heads[:MOST_REASONS])}{where}.{moved} `/triage check` checks it again."
        )
    return "  \n".join(lines)


def pull_request_refusal(author: str) -> str:
    return f"{span(author)}: Commands on a pull request need the triage role or higher."


def pull_request_usage(author: str, said: Command | ParseMistake, verbs: Sequence[str]) -> str:
    """Return the reply to a typo, to `help`, or to a command that is for issues."""
    if isinstance(said, Command):
        problem = "" if said.verb == "help" else "That command is for issues. "
    elif (meant := said.nearest.partition(" ")[0]) in verbs:
        problem = f"That is not a command. Did you mean `/triage {meant}`? "
    else:
        problem = "That is not a command here. "
    return f"{span(author)}: {problem}{USAGE}"
