"""Issue in, Report out."""

from bot.reading.classify import find_evidence, is_defect, third_party_backend
from bot.reading.corrections import names_its_variable, says_to_set, says_to_uncomment, with_corrections
from bot.reading.environment import (
    device_it_takes,
    merge,
    read_commit,
    read_environment,
    read_ranks,
    read_variables,
)
from bot.reading.failure import is_intermittent, read_failure, read_further_errors
from bot.reading.mentions import (
    ANY_SCRIPT_LINK,
    described_tensors,
    installed_packages,
    links_to_fetch,
    named_packages,
    named_test,
    packages_under_the_compiler,
    shown_output,
)
from bot.reading.posts import ParsedPost, parse_post, take_script, without_idle_code
from bot.reading.report import Issue, Report
from bot.reading.snippets.choose import choose_script, find_repro, has_other_code
from bot.reading.snippets.complete import Script, as_invoked, complete, invocations
from bot.reading.text import MAX_COMMENTS, clean, refuse_oversize
from bot.reading.tracebacks import NAMED, lines_in_torch
from workers.environments.packages import ALLOWED
from workers.known import fitting
from workers.schema.triage import ReportedEnvironment, ReportedFailure
from workers.script.language_model import LONGEST_ISSUE, ModelSettings, excerpt
from workers.verdict.tie import quotes_an_error

LONGEST_TITLE = 2000  # GitHub allows 256; a text file's first line may be a whole log
MOST_EARLIER_SCRIPTS = 2


def read_issue(issue: Issue) -> Report:
    if issue.report:
        return issue.report
    refuse_oversize([issue.title, issue.body, *(comment.body for comment in issue.comments)])
    title = " ".join(clean(issue.title).split())[:LONGEST_TITLE]
    if issue.is_script:
        title, opening, comments = "", take_script(issue.body), []
        piece = opening.pieces[0]
        script: Script | None = complete(piece.code, list(piece.repairs))
        source = opening
    else:
        opening = parse_post(issue.body, issue.author)
        comments = [
            parse_post(comment.body, comment.author)
            for comment in issue.comments[:MAX_COMMENTS]
            if not _is_bot(comment.author)
        ]
        script, source = _best_script(opening, comments)
    thread = with_corrections(script, comments[[opening, *comments].index(source) :], issue.author)
    script, earlier = thread.script, thread.earlier

    # The reporter speaks first. Of the others, only who gave the script adds to what the reporter left out.
    own = [post for post in comments if post.author is not None and post.author == issue.author]
    written = [opening, *own, *([] if any(source is post for post in [opening, *own]) else [source])]
    posts = [without_idle_code(post, script.unused if script else ()) for post in written]
    # Comments in code count only for what is said nowhere else: torch's version, and an exception.
    environment = _environment(title, posts)
    if environment.torch is None and posts != written and (noted := _environment(title, written)).torch:
        environment = noted
    if environment.torch is None:
        hints = {
            "date": issue.created_at and issue.created_at.date(),
            "traceback": lines_in_torch(opening.text),
        }
        environment = environment.model_copy(update=hints)
    words = "\n".join(post.words for post in [opening, *own])
    environment = environment.model_copy(update={"only_on": device_it_takes(title, words)})
    failure = None if issue.is_script else _failure(title, posts, script)  # a file's only words are comments
    if failure is None or (failure.kind == "error" and not failure.type):
        failure = _quoted_exception(title, written, script) or failure
    told = "\n".join([title, *(post.text for post in posts)])
    evidence = find_evidence(title, written)
    uncomment, other_code, commands = False, False, []
    if script and not issue.is_script:
        uncomment = "#" in script.code and says_to_uncomment(source.words)
        other_code = (
            uncomment
            or has_other_code(source, script, source is not opening)
            or says_to_set(source.words, script.effective_code)
        )
        commands = invocations(posts[written.index(source)].text, script)
        other_code |= not any(commands) and names_its_variable(source.words, script.effective_code)
    if script and any(commands):
        script = as_invoked(script, next(filter(None, commands)))
    installed = installed_packages(told, environment.packages)
    may_be_silent = (
        script and not issue.is_script and (not (failure and failure.type) or failure.kind == "wrong-result")
    )
    return Report(
        is_compile=bool(evidence),
        evidence=evidence,
        environment=environment,
        torch_commit=read_commit(environment.torch, opening),
        snippet=script.code if script else None,
        earlier_snippets=[each.code for each in earlier if each.is_repro][:MOST_EARLIER_SCRIPTS],
        is_script=issue.is_script,
        test=None if issue.is_script else named_test("\n".join([title, *(post.text for post in written)])),
        title="" if environment.torch or environment.date else title,
        repairs=script.repairs if script else [],
        undefined_names=script.undefined_names if script else [],
        tensors=described_tensors(
            "\n".join([title, *(post.text for post in written)]), script.undefined_names
        )
        if script and (script.undefined_names or "load(" in script.code)
        else [],
        syntax_error=script.syntax_error if script else None,
        other_code=other_code or thread.has_further_code or len(commands) > 1,
        uncomment=uncomment,
        script_link=not (script and script.is_runnable)
        and any(ANY_SCRIPT_LINK.search(post.text) for post in posts),
        links=[] if issue.is_script or (script and script.is_repro) else links_to_fetch(told),
        issue_text=_text_for_the_model(issue, title, written, failure),
        variables=read_variables(posts[written.index(source)].text),
        ranks=read_ranks(told),
        failure=failure,
        further_errors=read_further_errors(posts if earlier else posts[:1], failure),
        output=shown_output(source, script.code) if script and may_be_silent else [],
        # Looking a name up would tell it to the public index.
        installed=[name for name in installed if name in ALLOWED or not issue.is_private],
        passes_through=[name for name in packages_under_the_compiler(told) if name in environment.packages],
        named_packages=named_packages(f"{title}\n{words}", script.effective_code) if script else [],
        intermittent=not issue.is_script and is_intermittent(title, posts),
        known_failures=[known.name for known in fitting(failure, told)],
        backend=third_party_backend(title, told),
        is_defect=issue.is_script or is_defect(title, opening, failure, script),
    )


def _text_for_the_model(
    issue: Issue, title: str, posts: list[ParsedPost], failure: ReportedFailure | None
) -> str | None:
    """Return the issue's words, if the operator's language model may see them and has an error to aim at."""
    if not (quotes_an_error(failure) and ModelSettings.load().may_see(is_private=issue.is_private)):
        return None
    return excerpt("\n\n".join([title, *(post.text for post in posts)]), LONGEST_ISSUE)


def _is_bot(author: str | None) -> bool:
    """Our own comment holds a script and versions too."""
    return author is not None and author.endswith("[bot]")


def _best_script(opening: ParsedPost, comments: list[ParsedPost]) -> tuple[Script | None, ParsedPost]:
    """The earliest script that is as complete as any, and the post that holds it."""
    best: Script | None = None
    source, best_rank = opening, (False, False, False)
    for post in [opening, *comments]:
        script = choose_script(post, is_reply=post is not opening)
        if script is None:
            continue
        rank = (True, script.is_runnable, script.is_runnable and script.compiles)
        if rank > best_rank:
            best, source, best_rank = script, post, rank
        if all(rank):
            break
    if best and best.is_repro:
        return best, source
    # A fix would pass, so it doesn't stand in for a script of the reporter's that only lacks something.
    is_whole_script = (
        best
        and best.compiles
        and any(piece.has_imports and piece.code in best.code for piece in source.pieces)
    )
    for post in [opening, *comments]:
        if script := find_repro(post, is_reply=post is not opening, allow_fixes=not is_whole_script):
            return script, post
    return best, source


def _environment(title: str, posts: list[ParsedPost]) -> ReportedEnvironment:
    return merge([read_environment("" if index else title, post) for index, post in enumerate(posts)])


def _quoted_exception(title: str, posts: list[ParsedPost], script: Script | None) -> ReportedFailure | None:
    failure = _failure(title, posts, script) if any(NAMED.search(post.text) for post in posts) else None
    return failure if failure and failure.type else None


def _failure(title: str, posts: list[ParsedPost], script: Script | None) -> ReportedFailure | None:
    """The opening post's failure; a later post's where the opening one only says that something fails."""
    code = script.effective_code if script else None
    first = read_failure(title, posts[0], code)
    if first is not None and (first.type or first.kind != "error"):
        return first
    later = (read_failure("", post, code) for post in posts[1:])
    return next(
        (
            failure
            for failure in later
            if failure and (failure.type or (first is None and failure.kind != "error"))
        ),
        first,
    )
