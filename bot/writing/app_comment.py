"""Writes what the bot posts on an issue: the verdict with its status, replies, and closing notices."""

from collections.abc import Mapping, Sequence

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
from bot.writing.history import release_tables, releases_tried
from bot.writing.markdown import counted, folded, paragraphs, span, table
from bot.writing.verdict import verdict as verdict_lines
from workers.schema.follow_up import FollowUpRequest
from workers.schema.triage import Findings

MOST_CONFIRMATIONS = 5
HOW_TO_COMMAND = (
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
# This replaces a comment that quotes removed text, on an issue where the bot must otherwise keep quiet.
WITHDRAWN = "**Withdrawn**: this comment quoted an older text, of which some has been removed."
ABRIDGED = (
    "**Abridged**: the script, the logs and the workarounds were too long to keep in this comment. "
    "The workflow run that made the verdict has them as an artifact."
)
CONFIRMATIONS = {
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


def compose_comment(
    context: CommentContext, page: str | None = None, commands: Mapping[str, str] = USAGE
) -> str:
    """Return the issue's comment: the verdict, status notices, accepted commands, and the command list.

    `page` is the address of the issue's page on the dashboard.
    """
    notices, verdict = _notices(context), context.shown_verdict
    if verdict and (verdict.text_state == "removed" or verdict.is_abridged):
        opening, _ = verdict_lines(verdict.report, verdict.findings)
        rest = release_tables(verdict.report, verdict.findings)
    elif verdict:
        comment = write_comment(
            verdict.report, verdict.findings, context.source, context.following.result, context.public_name
        )
        opening, _, rest = comment.partition("\n\n")
    else:
        opening = notices.pop(0) if notices else "**No verdict**: nothing has been run on this issue."
        rest = ""
    has_trials = context.is_running or (verdict and verdict.findings.trials)
    link = f"[All trials and their logs]({page})" if page and has_trials else ""
    parts = [
        opening,
        *(f"> {line}" for line in notices),
        rest,
        link,
        _confirmations(context),
        _usage(context, commands),
    ]
    return "\n\n".join(part.strip("\n") for part in parts if part)


def _notices(context: CommentContext) -> list[str]:
    """Return the notices that are quoted under the headline, such as 'Muted' or 'Triage is under way'."""
    command_state, verdict, follow_ups = context.command_state, context.shown_verdict, context.following
    notices = [RETRACTED] if command_state.retracted else []
    if verdict and verdict.text_state in OLDER_TEXT:
        notices.append(OLDER_TEXT[verdict.text_state])
    if verdict and verdict.is_abridged:
        notices.append(ABRIDGED)
    if not command_state.retracted and (job_notice := _job_notice(context)):
        notices.append(job_notice)
    if command_state.muted:
        notices.append("**Muted**: the bot does nothing here until a maintainer writes `/triage run`.")
    if follow_ups.awaited and (verdict or context.is_running):
        notices.append(f"**Still to come**: {_commands(follow_ups.awaited)}.")
    if follow_ups.given_up:
        commands = _commands(follow_ups.given_up)
        notices.append(f"**Could not run**: {commands}. The bot has recorded why for its operator.")
    return notices + (_verdict_notices(context, verdict) if verdict else [])


def _verdict_notices(context: CommentContext, verdict: Verdict) -> list[str]:
    notices = []
    if verdict.moved_to_cpu and verdict.findings.trials:
        notices.append("CUDA was asked for, but no CUDA runner was there, so this was tried on a CPU.")
    if context.command_state.attempts and not context.is_running and not verdict.ran_a_script:
        notices.append("`/triage try` had nothing to change, as there is no script that runs.")
    return notices


def _commands(requested: FollowUpRequest) -> str:
    pull_requests = (f"try {request}" for request in requested.pull_requests)
    return ", ".join(span(f"/triage {command}") for command in [*requested.asked, *pull_requests])


def _job_notice(context: CommentContext) -> str:
    """Say why the latest job has no verdict, or return '' if it is done or there is no job."""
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
    # Any other reason may contain a runner's paths, so only the operator sees it.
    return (
        f"**Could not run**: the bot gave up after {job.failures} failed attempts, "
        f"and has recorded why for its operator. `/triage run` tries again.{earlier}"
    )


def _confirmations(context: CommentContext) -> str:
    """Return one bullet for each of the latest commands, which confirms what the bot understood."""
    return "\n".join(
        f"- `/triage {_verb(each.command)}` by {span(each.author)}: {_confirmation(each.command)}."
        for each in context.accepted_commands[-MOST_CONFIRMATIONS:]
    )


def _verb(command: Command) -> str:
    return "try" if isinstance(command, TryPullRequestCommand) else command.verb


def _confirmation(command: Command) -> str:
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
            return CONFIRMATIONS.get(command.verb) or help_line(command)


def _usage(context: CommentContext, commands: Mapping[str, str]) -> str:
    rows = ([f"`/triage {syntax}`", meaning] for syntax, meaning in commands.items())
    usage = folded("Commands", HOW_TO_COMMAND, table(["command", "does"], *rows))
    return usage.replace("<details>", "<details open>") if context.asks_for_help else usage


def mistake_reply(author: str, typos: Sequence[ParseMistake]) -> str:
    """Return the reply to mistyped commands, which suggests the nearest valid one for each."""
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
    """Return the comment that warns that a fixed issue will be closed in `days` days."""
    return (
        f"**This seems fixed**: the script passes on {findings.package} {release}, the newest release "
        f"that the bot tries. It will close this issue in {counted(days, 'day')}. "
        "To keep it open, write any comment."
    )


def withdrawn_announcement(why: str) -> str:
    return f"The bot was going to close this issue as fixed, and won't: {why}."


def closing_comment(findings: Findings, release: str) -> str:
    entries = releases_tried(findings, findings)
    runs = sum(len(entry.trials) for entry in entries if entry.version == release)
    return paragraphs(
        f"**Closed as fixed**: the script failed on {findings.package} {findings.baseline_release}, "
        f"and passed on {release} in {runs} of {runs} runs. The bot reopens this issue if the bug "
        "comes back. If you reopen it, it stays open.",
        table(
            [findings.package or "", *(entry.version for entry in entries)],
            ["", *(entry.word for entry in entries)],
        ),
    )
