"""Decides who may give a slash command, how the bot replies to it, and which job it starts."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from bot.commands.command import Command, ParseMistake, RunCommand
from bot.commands.parser import parse_comment
from bot.commands.state import CommandState
from bot.github.events import IssueEvent
from bot.jobs import job_for_report, plan
from bot.reading.report import Report
from bot.writing.app_comment import config_reply, mistake_reply, refusal_reply
from bot.writing.checks import pull_request_refusal, pull_request_usage
from workers.environments.packages import HOMES
from workers.schema.triage import Findings, Job, Matrix, Project, ProjectTest

CHECK_IS_FOR_PULL_REQUESTS = ParseMistake(problem="`check` is for pull requests", nearest="run")
# Replies are capped, so that a stranger can't use up the writes that GitHub allows us.
MOST_NOTICES_A_DAY = 20
MISTAKE = "slip"  # how the key of a reply to a typo begins
PULL_REQUEST_VERBS = ("check", "cancel")

ParsedCommands = Mapping[str, Command | ParseMistake]  # by digest


@dataclass(frozen=True)
class Notice:
    """A short reply or an emoji reaction that the bot should post."""

    key: str  # a notice with the same key is never posted twice on an issue
    content: str
    addressee: str | None = None
    reacts_to: int | None = None  # if set, `content` is a reaction to add to the comment with this id


def reaction_to(comment_id: int, reaction: str, writer: str) -> Notice:
    return Notice(f"{reaction} {comment_id}", reaction, writer, reacts_to=comment_id)


def mistake_key(comment_id: int, digest: str) -> str:
    """Return the key of the bot's reply to a mistyped command in this comment."""
    return f"{MISTAKE} {comment_id} {digest[:8]}"


def config_notice(person: str, mistake: str) -> Notice:
    """Return the reply to a command while the configuration is invalid, once for each person and mistake."""
    return Notice(f"config {_digest(f'{person} {mistake}')[:16]}", config_reply(person, mistake), person)


def commands_by_digest(body: str) -> dict[str, Command | ParseMistake]:
    """Return the commands and typos in a comment on an issue, by digest. There, `check` counts as a typo."""
    commands = (CHECK_IS_FOR_PULL_REQUESTS if each.verb == "check" else each for each in parse_comment(body))
    return {
        _digest(parsed.model_dump_json(exclude_defaults=True) + parsed.verb): parsed for parsed in commands
    }


def added_commands(body: str | None, former_body: str | None) -> dict[str, Command | ParseMistake]:
    """Return the commands that a comment holds now and did not hold before an edit."""
    before = commands_by_digest(former_body or "")
    return {digest: each for digest, each in commands_by_digest(body or "").items() if digest not in before}


def refusals_of(
    commands: ParsedCommands, writer: str, author: str | None, why_author_is_refused: Callable[[], str | None]
) -> dict[str, str]:
    """Return, by digest, the reason code of each refused command of a writer who is not a maintainer.

    All are refused, except the `run` of the issue's author if `why_author_is_refused` returns None.
    """
    is_author = writer.lower() == (author or "").lower()
    refusals = {}
    for digest, command in allowed_among(commands, {}).items():
        reason = why_author_is_refused() if is_author and isinstance(command, RunCommand) else "role"
        if reason:
            refusals[digest] = reason
    return refusals


def refusal_of_author(
    command_state: CommandState, read: Callable[[], Report], *, is_over_quota: bool
) -> str | None:
    """Return the reason code for refusing a `/triage run` from the issue's author, or None to allow it."""
    if command_state.retracted:
        return "retracted"
    if command_state.muted:
        return "role"
    if is_over_quota:
        return "quota"
    return None if command_state.report(read()).is_compile else "off-topic"


def allowed_among(commands: ParsedCommands, refusals: Mapping[str, str]) -> dict[str, Command]:
    """Return the commands that are neither typos nor refused, by digest."""
    return {
        digest: parsed
        for digest, parsed in commands.items()
        if isinstance(parsed, Command) and digest not in refusals
    }


def notices_for(
    comment_id: int, writer: str, commands: ParsedCommands, refusals: Mapping[str, str]
) -> list[Notice]:
    """Return the reaction to a comment, and the replies to its typos and its refused commands."""
    if allowed_among(commands, refusals):
        reaction = "+1"
    elif refusals:
        reaction = "-1"
    else:
        reaction = "confused"
    notices = [reaction_to(comment_id, reaction, writer)]
    if typos := {digest: parsed for digest, parsed in commands.items() if isinstance(parsed, ParseMistake)}:
        key = mistake_key(comment_id, next(iter(typos)))
        notices.append(Notice(key, mistake_reply(writer, list(typos.values())), writer))
    for reason in dict.fromkeys(refusals.values()):  # the key limits it to one reply for each person
        notices.append(Notice(f"{reason} {_digest(writer)[:16]}", refusal_reply(writer, reason), writer))
    return notices


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def added_on_pull_request(event: IssueEvent) -> list[Command | ParseMistake]:
    """Return the commands and typos that a person has just written, or has added by an edit."""
    if not event.comment or event.comment.is_by_bot or event.is_from_bot or event.action == "deleted":
        return []
    before = parse_comment(event.former_body or "")
    return [each for each in parse_comment(event.comment.body or "") if each not in before]


def last_verb(commands: Sequence[Command | ParseMistake]) -> str | None:
    """Return the last `check` or `cancel` among the commands, or None."""
    return next((each.verb for each in reversed(commands) if each.verb in PULL_REQUEST_VERBS), None)


def pull_request_notices(
    comment_id: int, writer: str, commands: Sequence[Command | ParseMistake], *, by_maintainer: bool
) -> list[Notice]:
    """Return the reaction and the replies to commands on a pull request.

    The replies quote nothing, so they never have to be withdrawn when the comment is edited.
    """
    notices = []
    if last_verb(commands) and not by_maintainer:
        key = f"role {_digest(writer)[:16]}"  # once for each person
        notices += [reaction_to(comment_id, "-1", writer), Notice(key, pull_request_refusal(writer), writer)]
    elif last_verb(commands) or any(each.verb == "help" for each in commands):
        notices.append(reaction_to(comment_id, "+1", writer))
    else:
        notices.append(reaction_to(comment_id, "confused", writer))
    if other := next((each for each in commands if each.verb not in PULL_REQUEST_VERBS), None):
        reply = pull_request_usage(writer, other, PULL_REQUEST_VERBS)
        notices.append(Notice(mistake_key(comment_id, "usage"), reply, writer))
    return notices


def runs_unasked(unasked: str, author: str | None, is_maintainer: Callable[[str], bool]) -> bool:
    """Return whether the repository's `unasked` setting has this author's issues triaged with no command."""
    if unasked == "maintainers":
        return author is not None and is_maintainer(author)
    return unasked == "everyone"


def plan_with_commands(
    read: Report, command_state: CommandState, matrix: Matrix, project: Project
) -> tuple[Report, Job | Findings]:
    """Apply the commands to the report. Return it with its job, or its findings if nothing needs to run."""
    report = command_state.report(read)
    matrix = command_state.matrix(matrix)
    planned: Job | Findings
    if report.test and _should_run_named_test(report, project):
        test = ProjectTest(project=project, id=report.test)
        planned = job_for_report(report, matrix, snippet=None, test=test)
    else:
        planned = plan(report, matrix)
    if isinstance(planned, Job):
        planned = planned.model_copy(update={"attempts": list(command_state.attempts)})
    return report, planned


def _should_run_named_test(report: Report, project: Project) -> bool:
    """Return whether to run the repository's test that the issue names, for lack of a usable script.

    Torch's own tests are never run, because they need a build of their commit and not a release.
    """
    has_script = report.snippet and not (report.undefined_names or report.syntax_error)
    is_torchs = (project.repository or "").lower() == HOMES["torch"]
    return report.is_compile and report.is_defect and not has_script and not is_torchs
