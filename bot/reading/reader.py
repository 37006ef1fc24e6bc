"""Reads an Issue into a Report, using the other modules of this package."""

from bot.reading.classify import find_evidence, is_defect, third_party_backend
from bot.reading.corrections import may_need_an_edit, says_to_uncomment, with_corrections
from bot.reading.environment import (
    merge_environments,
    read_commit,
    read_environment,
    read_ranks,
    read_variables,
    required_device,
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
from bot.reading.posts import ParsedPost, parse_post, post_from_script, without_idle_code
from bot.reading.report import Issue, Report
from bot.reading.snippets.choose import choose_script, find_repro, has_other_code
from bot.reading.snippets.complete import Script, as_invoked, complete, invocations
from bot.reading.text import MAX_COMMENTS, clean, refuse_oversize
from bot.reading.tracebacks import NAMED, lines_in_torch
from workers.environments.packages import ALLOWED
from workers.known import fitting
from workers.schema.triage import ReportedEnvironment, ReportedFailure
from workers.script.language_model import LONGEST_ISSUE, ModelSettings, excerpt
from workers.verdict.same_failure import quotes_an_error

LONGEST_TITLE = 2000  # GitHub allows 256; a text file's first line may be a whole log
MOST_EARLIER_SCRIPTS = 2


def read_issue(issue: Issue) -> Report:
    """Extract the script, the environment and the failure from an issue and its comments.

    If the issue carries a saved `report`, return that. Raise UnusableInputError if the text is over 2 MB.
    """
    if issue.report:
        return issue.report
    refuse_oversize([issue.title, issue.body, *(comment.body for comment in issue.comments)])
    title = " ".join(clean(issue.title).split())[:LONGEST_TITLE]
    if issue.is_script:
        title, opening, comments = "", post_from_script(issue.body), []
        fragment = opening.fragments[0]
        script: Script | None = complete(fragment.code, list(fragment.repairs))
        source = opening
    else:
        opening = parse_post(issue.body, issue.author)
        comments = [
            parse_post(comment.body, comment.author)
            for comment in issue.comments[:MAX_COMMENTS]
            if not _is_bot(comment.author)
        ]
        script, source = _best_script(opening, comments)
    later_replies = comments[[opening, *comments].index(source) :]
    thread = with_corrections(script, later_replies, issue.author)
    script = thread.script

    # The reporter's posts count first. Of other people's, only the one that gave the script counts.
    own = [opening, *(post for post in comments if post.author is not None and post.author == issue.author)]
    full_posts = own if any(source is post for post in own) else [*own, source]
    # Comments in code count only for what is said nowhere else: torch's version, and an exception.
    posts = [without_idle_code(post, script.unused if script else ()) for post in full_posts]
    full_text = "\n".join([title, *(post.text for post in full_posts)])
    text = "\n".join([title, *(post.text for post in posts)])
    source_text = posts[full_posts.index(source)].text
    words = "\n".join(post.words for post in own)

    environment = _environment(issue, title, posts, full_posts)
    environment = environment.model_copy(update={"only_on": required_device(title, words)})
    failure = None if issue.is_script else _failure(title, posts, script)  # a file's only words are comments
    if failure is None or (failure.kind == "error" and not failure.type):
        failure = _quoted_exception(title, full_posts, script) or failure
    evidence = find_evidence(title, full_posts)

    uncomment = False
    other_code = thread.has_further_code
    output: list[str] = []
    if script and not issue.is_script:
        uncomment = "#" in script.code and says_to_uncomment(source.words)
        commands = invocations(source_text, script)
        other_code |= uncomment or _may_be_incomplete(
            script, source, commands, is_reply=source is not opening
        )
        if any(commands):
            script = as_invoked(script, next(filter(None, commands)))
        if not (failure and failure.type) or failure.kind == "wrong-result":
            output = shown_output(source, script.code)
    tensors = []
    if script and (script.undefined_names or any(call in script.code for call in ("load(", "txt("))):
        tensors = described_tensors(full_text, script.undefined_names)
    has_script_link = any(ANY_SCRIPT_LINK.search(post.text) for post in posts)
    installed = installed_packages(text, environment.packages)
    return Report(
        is_compile=bool(evidence),
        evidence=evidence,
        environment=environment,
        torch_commit=read_commit(environment.torch, opening),
        snippet=script.code if script else None,
        earlier_snippets=[old.code for old in thread.earlier if old.is_repro][:MOST_EARLIER_SCRIPTS],
        is_script=issue.is_script,
        test=None if issue.is_script else named_test(full_text),
        title="" if environment.torch or environment.date else title,
        repairs=script.repairs if script else [],
        undefined_names=script.undefined_names if script else [],
        tensors=tensors,
        syntax_error=script.syntax_error if script else None,
        other_code=other_code,
        uncomment=uncomment,
        script_link=has_script_link and not (script and script.is_runnable),
        links=[] if issue.is_script or (script and script.is_repro) else links_to_fetch(text),
        issue_text=_text_for_the_model(issue, title, full_posts, failure),
        variables=read_variables(source_text),
        ranks=read_ranks(text),
        failure=failure,
        further_errors=read_further_errors(posts if thread.earlier else posts[:1], failure),
        output=output,
        # Looking up a private issue's package would reveal its name to the public index.
        installed=[name for name in installed if name in ALLOWED or not issue.is_private],
        passes_through=[name for name in packages_under_the_compiler(text) if name in environment.packages],
        named_packages=named_packages(f"{title}\n{words}", script.effective_code) if script else [],
        intermittent=not issue.is_script and is_intermittent(title, posts),
        known_failures=[known.name for known in fitting(failure, text)],
        backend=third_party_backend(title, text),
        is_defect=issue.is_script or is_defect(title, opening, failure, script),
    )


def _may_be_incomplete(
    script: Script, post: ParsedPost, commands: list[tuple[str, ...]], is_reply: bool
) -> bool:
    """Return whether the post suggests that the failure needs code or a setting that the script lacks."""
    return (
        len(commands) > 1
        or has_other_code(post, script, is_reply)
        or may_need_an_edit(post.words, script.effective_code)
    )


def _text_for_the_model(
    issue: Issue, title: str, posts: list[ParsedPost], failure: ReportedFailure | None
) -> str | None:
    """Return an excerpt of the issue if it quotes an error and the operator's language model may see it."""
    if not (quotes_an_error(failure) and ModelSettings.load().may_see(is_private=issue.is_private)):
        return None
    return excerpt("\n\n".join([title, *(post.text for post in posts)]), LONGEST_ISSUE)


def _is_bot(author: str | None) -> bool:
    """Return whether the author is a bot. Bots are skipped, because our own comment has a script too."""
    return author is not None and author.endswith("[bot]")


def _best_script(opening: ParsedPost, comments: list[ParsedPost]) -> tuple[Script | None, ParsedPost]:
    """Return the thread's most complete script, the earliest in a tie, and the post that holds it.

    If that script doesn't run the compiler, prefer any that does, even one that is presented as a fix.
    """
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
    # A fix would pass, so it must not replace a reporter's script that merely lacks something.
    is_whole_script = (
        best
        and best.compiles
        and any(fragment.has_imports and fragment.code in best.code for fragment in source.fragments)
    )
    for post in [opening, *comments]:
        if script := find_repro(post, is_reply=post is not opening, allow_fixes=not is_whole_script):
            return script, post
    return best, source


def _environment(
    issue: Issue, title: str, posts: list[ParsedPost], full_posts: list[ParsedPost]
) -> ReportedEnvironment:
    """Read the environment from `posts`, or from `full_posts` if only a code comment names torch's version.

    If neither names it, add the issue's date and traceback, from which the runner can guess the version.
    """
    environment = _merged_environment(title, posts)
    if environment.torch is not None:
        return environment
    if posts != full_posts and (with_comments := _merged_environment(title, full_posts)).torch:
        return with_comments
    date = issue.created_at and issue.created_at.date()
    return environment.model_copy(update={"date": date, "traceback": lines_in_torch(full_posts[0].text)})


def _merged_environment(title: str, posts: list[ParsedPost]) -> ReportedEnvironment:
    opening, *later = posts
    return merge_environments(
        [read_environment(title, opening), *(read_environment("", post) for post in later)]
    )


def _quoted_exception(title: str, posts: list[ParsedPost], script: Script | None) -> ReportedFailure | None:
    """Return the posts' failure only if it names an exception's class."""
    failure = _failure(title, posts, script) if any(NAMED.search(post.text) for post in posts) else None
    return failure if failure and failure.type else None


def _failure(title: str, posts: list[ParsedPost], script: Script | None) -> ReportedFailure | None:
    """Return the opening post's failure. If it has none or only says "it fails", prefer a later post's."""
    code = script.effective_code if script else None
    first = read_failure(title, posts[0], code)
    if first is not None and (first.type or first.kind != "error"):
        return first
    for post in posts[1:]:
        failure = read_failure("", post, code)
        if failure and (failure.type or (first is None and failure.kind != "error")):
            return failure
    return first
