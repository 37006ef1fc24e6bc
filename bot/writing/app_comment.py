"""The verdict comment as the App posts it, and its short replies to commands that were not carried out.

The comments that announce the closing of a fixed issue, and give its evidence.
"""

from collections.abc import Sequence

from bot.commands.command import (
    BisectCommand,
    Command,
    DeviceCommand,
    ParseMistake,
    RunCommand,
    TryCommand,
    TryPullRequestCommand,
    VersionsCommand,
)
from bot.commands.table import USAGE, help_line
from bot.repository_config import PATH
from bot.writing.comment import write_comment
from bot.writing.comment_context import CommentContext, Verdict
from bot.writing.history import entries_of, release_tables
from bot.writing.markdown import folded, span, table
from bot.writing.verdict import verdict as verdict_lines
from workers.schema.follow_up import FollowUpRequest
from workers.schema.triage import Findings

MOST_ANSWERS = 5
WHO_MAY = (
    "Begin a line of a comment with one of these. They need the triage role or higher, "
    "but the issue's author may use `/triage run`."
)
OLDER_TEXT = {
    "changed": "**On an older text**: the issue has been edited since this run. "
    "`/triage run` triages it as it is.",
    "removed": "**On an older text**: some of it has since been removed, and with it the bot's copy of the "
    "script, the logs and the workarounds. `/triage run` triages the issue as it is.",
}
RETRACTED = "**Retracted**: a maintainer has withdrawn the bot's verdict and labels."
# For a comment that must lose what it quotes, where the bot is otherwise to keep quiet.
WITHDRAWN = "**Withdrawn**: this comment quoted an older text, of which some has been removed."
ABRIDGED = (
    "**Abridged**: the script, the logs and the workarounds were too long to keep in this comment. "
    "The workflow run that made the verdict has them as an artifact."
)
BARE_ANSWERS = {
    "cancel": "nothing waits or runs any more",
    "retract": "the verdict and the bot's labels are withdrawn",
    "mute": "the bot leaves this issue alone",
    "help": "the commands are listed below",
}
REFUSALS = {
    "role": "Commands need the triage role or higher here. The issue's author may use `/triage run`.",
    "quota": "You have used up your runs for the day. Try again tomorrow, or ask a maintainer.",
    "retracted": "A maintainer has retracted the verdict, so only a maintainer can run it again.",
    "off-topic": "This issue doesn't seem to be about torch.compile, so only a maintainer can run it.",
}


def compose_comment(context: CommentContext, page: str | None = None) -> str:
    news, following = _news(context), context.following
    verdict = context.shown_verdict
    if verdict and (verdict.text_state == "removed" or verdict.is_abridged):
        opening, rest = verdict_lines(verdict.report, verdict.findings)[0], _releases(verdict)
    elif verdict:
        comment = write_comment(
            verdict.report, verdict.findings, context.source, following.sequel, context.public_name
        )
        opening, _, rest = comment.partition("\n\n")
    else:
        opening, rest = news.pop(0) if news else "**No verdict**: nothing has been run on this issue.", ""
    has_trials = context.is_running or (verdict and verdict.findings.trials)
    link = f"[All trials and their logs]({page})" if page and has_trials else ""
    parts = [opening, *(f"> {line}" for line in news), rest, link, _answers(context), _usage(context)]
    return "\n\n".join(part.strip("\n") for part in parts if part)


def _releases(verdict: Verdict) -> str:
    baseline = verdict.findings.baseline
    return (
        "\n\n".join(filter(None, release_tables(verdict.report, verdict.findings, baseline)))
        if baseline
        else ""
    )


def _news(context: CommentContext) -> list[str]:
    command_state, verdict, following = context.command_state, context.shown_verdict, context.following
    told = {
        RETRACTED: command_state.retracted,
        OLDER_TEXT.get(verdict.text_state, "") if verdict else "": True,
        ABRIDGED: verdict and verdict.is_abridged,
        _job_news(context): not command_state.retracted,
        "**Muted**: the bot does nothing here until a maintainer writes `/triage run`.": command_state.muted,
        f"**Still to come**: {_commands(following.awaited)}.": following.awaited
        and (verdict or context.is_running),
        f"**Could not run**: {_commands(following.given_up)}. The bot has recorded why for its operator.": (
            following.given_up
        ),
        "CUDA was asked for, but no CUDA runner was there, so this was tried on a CPU.": (
            verdict and verdict.moved_to_cpu and verdict.findings.trials
        ),
        "`/triage try` had nothing to change, as there is no script that runs.": (
            verdict and command_state.attempts and not context.is_running and not verdict.ran_a_script
        ),
    }
    return [text for text, holds in told.items() if text and holds]


def _commands(requested: FollowUpRequest) -> str:
    pull_requests = (f"try {request}" for request in requested.pull_requests)
    return ", ".join(span(f"/triage {command}") for command in [*requested.asked, *pull_requests])


def _job_news(context: CommentContext) -> str:
    job = context.job
    if job is None or job.state == "done":
        return ""
    earlier = " The verdict shown is from the run before." if context.shown_verdict else ""
    if job.awaited_label:
        return (
            "**Waiting for a maintainer**: the script runs once a maintainer has read it, and writes "
            f"`/triage run` or adds the label {span(job.awaited_label)}.{earlier}"
        )
    if context.is_running:
        return f"**Triage is under way**, and this comment will be updated.{earlier}"
    if job.state == "cancelled":
        return f"**Cancelled**: the run was stopped before it had a verdict.{earlier}"
    if job.failed_without_script:
        why = span(job.objection, 400) if job.objection else "the bot has recorded why for its operator"
        return f"The error resembles a known failure, but the run to check that was given up: {why}."
    if job.objection:
        return f"**Could not run**: {span(job.objection, 400)}.{earlier}"
    # Any other reason may hold a runner's paths, and is for the operator.
    return (
        f"**Could not run**: the bot gave up after {job.failures} failed attempts, "
        f"and has recorded why for its operator. `/triage run` tries again.{earlier}"
    )


def _answers(context: CommentContext) -> str:
    return "\n".join(
        f"- `/triage {_verb(accepted.command)}` by {span(accepted.author)}: {_answer(accepted.command)}."
        for accepted in context.accepted_commands[-MOST_ANSWERS:]
    )


def _verb(command: Command) -> str:
    return "try" if isinstance(command, TryPullRequestCommand) else command.verb


def _answer(command: Command) -> str:
    match command:
        case RunCommand(script_removed=True) | TryCommand(script_removed=True):
            return "with text that has since been removed"
        case RunCommand():
            return "with the comment's own script" if command.own else "with the issue's script"
        case VersionsCommand():
            listed = " ".join(f"{name}={','.join(versions)}" for name, versions in command.versions.items())
            return f"the releases are limited to {span(listed, 400)}" if listed else "the usual releases"
        case BisectCommand():
            return f"the releases of {command.package} are searched"
        case DeviceCommand():
            return f"the device is {command.device}"
        case TryCommand(attempt=attempt):
            changes = [span(str(attempt.override or "")), "the comment's script" if attempt.script else ""]
            return f"also with {' and '.join(filter(None, changes))}"
        case TryPullRequestCommand():
            return f"on the head and the base of {span(str(command.pull_request))}"
        case _:
            return BARE_ANSWERS.get(command.verb) or help_line(command)


def _usage(context: CommentContext) -> str:
    rows = ([f"`/triage {form}`", meaning] for form, meaning in USAGE.items())
    usage = folded("Commands", WHO_MAY, table(["command", "does"], *rows))
    return usage.replace("<details>", "<details open>") if context.asks_for_help else usage


def mistake_reply(author: str, typos: Sequence[ParseMistake]) -> str:
    lines = (f"{typo.problem}. Did you mean {span(f'/triage {typo.nearest}', 400)}?" for typo in typos)
    return f"{span(author)}: " + "  \n".join(dict.fromkeys(lines))


def refusal_reply(author: str, reason: str) -> str:
    return f"{span(author)}: {REFUSALS[reason]}"


def config_reply(author: str, mistake: str) -> str:
    return (
        f"{span(author)}: `{PATH}` has a mistake, {span(mistake, 400)}. "
        "The bot posts nothing else in this repository until that is fixed."
    )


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
