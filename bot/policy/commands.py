"""Decides which of a comment's commands are new and allowed, and which reactions and replies they get.

Decides which commands count on a pull request, and which reactions and replies a comment there gets.

Decides whose issues run without a command, and what job an issue and its commands make.
"""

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
# Or a stranger could spend the writes that GitHub allows us.
MOST_NOTICES_A_DAY = 20
MISTAKE = "slip"  # how the key of a reply to a typo begins

ParsedCommands = Mapping[str, Command | ParseMistake]  # by digest


@dataclass(frozen=True)
class Notice:
    key: str  # an issue gets each key once
    content: str
    addressee: str | None = None
    reacts_to: int | None = None


def reaction_to(comment_id: int, reaction: str, writer: str) -> Notice:
    return Notice(f"{reaction} {comment_id}", reaction, writer, reacts_to=comment_id)


def mistake_key(comment_id: int, digest: str) -> str:
    return f"{MISTAKE} {comment_id} {digest[:8]}"


def config_notice(person: str, mistake: str) -> Notice:
    """Return the reply to a command while the configuration is invalid. Each person gets it once."""
    return Notice(f"config {_digest(f'{person} {mistake}')[:16]}", config_reply(person, mistake), person)


def commands_by_digest(body: str) -> dict[str, Command | ParseMistake]:
    said = (CHECK_IS_FOR_PULL_REQUESTS if each.verb == "check" else each for each in parse_comment(body))
    return {_digest(parsed.model_dump_json(exclude_defaults=True) + parsed.verb): parsed for parsed in said}


def added_commands(body: str | None, former_body: str | None) -> dict[str, Command | ParseMistake]:
    """Return the commands that a comment holds now and did not hold before an edit."""
    before = commands_by_digest(former_body or "")
    return {digest: each for digest, each in commands_by_digest(body or "").items() if digest not in before}


def refusals_of(
    said: ParsedCommands, writer: str, author: str | None, against_author: Callable[[], str | None]
) -> dict[str, str]:
    """Return why each command is refused to a writer who is no maintainer. An author may use `run`."""
    is_author = writer.lower() == (author or "").lower()
    reasons = {
        digest: against_author() if is_author and isinstance(command, RunCommand) else "role"
        for digest, command in said.items()
        if isinstance(command, Command)
    }
    return {digest: reason for digest, reason in reasons.items() if reason}


def refusal_of_author(
    command_state: CommandState, read: Callable[[], Report], *, is_over_quota: bool
) -> str | None:
    """Return why the issue's author may not run it, if there is a reason."""
    if command_state.retracted:
        return "retracted"
    if command_state.muted:
        return "role"
    if is_over_quota:
        return "quota"
    return None if command_state.report(read()).is_compile else "off-topic"


def allowed_among(said: ParsedCommands, refusals: Mapping[str, str]) -> dict[str, Command]:
    return {
        digest: parsed
        for digest, parsed in said.items()
        if isinstance(parsed, Command) and digest not in refusals
    }


def notices_for(
    comment_id: int, writer: str, said: ParsedCommands, refusals: Mapping[str, str]
) -> list[Notice]:
    """Return the reaction to a comment, and the replies to its typos and its refused commands."""
    if allowed_among(said, refusals):
        reaction = "+1"
    elif refusals:
        reaction = "-1"
    else:
        reaction = "confused"
    notices = [reaction_to(comment_id, reaction, writer)]
    if typos := {digest: parsed for digest, parsed in said.items() if isinstance(parsed, ParseMistake)}:
        key = mistake_key(comment_id, next(iter(typos)))
        notices.append(Notice(key, mistake_reply(writer, list(typos.values())), writer))
    for reason in dict.fromkeys(refusals.values()):  # the key makes it once for each person
        notices.append(Notice(f"{reason} {_digest(writer)[:16]}", refusal_reply(writer, reason), writer))
    return notices


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


VERBS = ("check", "cancel")


def added_on_pull_request(event: IssueEvent) -> list[Command | ParseMistake]:
    """Return the commands and typos that a person has just written, or has added by an edit."""
    if not event.comment or event.comment.is_by_bot or event.is_from_bot or event.action == "deleted":
        return []
    before = parse_comment(event.former_body or "")
    return [each for each in parse_comment(event.comment.body or "") if each not in before]


def last_verb(said: Sequence[Command | ParseMistake]) -> str | None:
    return next((each.verb for each in reversed(said) if each.verb in VERBS), None)


def pull_request_notices(
    comment_id: int, writer: str, said: Sequence[Command | ParseMistake], *, by_maintainer: bool
) -> list[Notice]:
    """Return the reaction and the replies. They quote nothing, so no edit of the comment concerns them."""
    notices = []
    if last_verb(said) and not by_maintainer:
        key = f"role {hashlib.sha256(writer.encode()).hexdigest()[:16]}"  # once for each person
        notices += [reaction_to(comment_id, "-1", writer), Notice(key, pull_request_refusal(writer), writer)]
    elif last_verb(said) or any(each.verb == "help" for each in said):
        notices.append(reaction_to(comment_id, "+1", writer))
    else:
        notices.append(reaction_to(comment_id, "confused", writer))
    if other := next((each for each in said if each.verb not in VERBS), None):
        reply = pull_request_usage(writer, other, VERBS)
        notices.append(Notice(mistake_key(comment_id, "usage"), reply, writer))
    return notices


def runs_unasked(unasked: str, author: str | None, is_maintainer: Callable[[str], bool]) -> bool:
    """`unasked` is the repository's setting of that name."""
    return unasked == "everyone" or (
        unasked == "maintainers" and author is not None and is_maintainer(author)
    )


def plan_with_commands(
    read: Report, command_state: CommandState, matrix: Matrix, project: Project
) -> tuple[Report, Job | Findings]:
    """Return the report as the commands have changed it, and its job, or its verdict if nothing need run."""
    report = command_state.report(read)
    matrix = command_state.matrix(matrix)
    planned: Job | Findings
    if report.test and _is_for_its_test(report, project):
        test = ProjectTest(project=project, id=report.test)
        planned = job_for_report(report, matrix, snippet=None, test=test)
    else:
        planned = plan(report, matrix)
    if isinstance(planned, Job):
        planned = planned.model_copy(update={"attempts": list(command_state.attempts)})
    return report, planned


def _is_for_its_test(report: Report, project: Project) -> bool:
    """A test in torch's own repository goes with a build of its commit, and with no release."""
    has_script = report.snippet and not (report.undefined_names or report.syntax_error)
    is_torchs = (project.repository or "").lower() == HOMES["torch"]
    return report.is_compile and report.is_defect and not has_script and not is_torchs
