"""Reads what went wrong from a post: an exception, a crash, a hang, a wrong result, or a cost."""

import re

from bot.reading.blocks import split_off_sections
from bot.reading.posts import ParsedPost
from bot.reading.tracebacks import (
    NAMED,
    WRAPPERS,
    ExceptionContext,
    ParsedException,
    find_exception,
    find_exceptions,
)
from workers.schema.kinds import KINDS, RECOMPILE_ERRORS, SEVERAL_GRAPHS, CostKind, Kind
from workers.schema.triage import ReportedFailure

# Words about speed: "is slow", "latency". Names such as "slow tokenizer" and "faster r-cnn" don't match.
SPEED = re.compile(
    r"\bslow(?:er|down|ly|ness|s)\b|\b(?:is|are|very|too|so|\w{1,20}ly) slow\b"
    r"|\bslow(?:$|[,.:]| (?:compil|torch|infer|train|start|first|(?:when|with|on|in|for|after)\b))"
    r"|\bfaster (?:than|with|in)\b|(?:\bnot?|n't|\bany|\bbe) faster"
    r"|\bperf(?:ormance)?\b|speed-?\s?up|\blatency|throughput|compil(?:e|ation)[ -]time"
    r"|takes? (?:too |very |so )?long|\boverhead\b(?<!reduce-overhead)"
)
# Words that say that something got slower: "slower", "perf regression".
SLOWER = re.compile(r"\bslower\b|\bslow ?down|(?:times|\dx) as long|perf\w{0,7} (?:regress|drop|degrad)")
COMPILING = r"(?:compil(?:ation|ing|es?)|tracing|warm-?up|cold[ -]start|first (?:call|run|iteration|step))"
# Words about a long compilation: "compile time", "minutes to compile", "warmup takes".
LONG_COMPILE = re.compile(
    rf"{COMPILING}[ -](?:times?|latency)\b"
    r"|\b(?:s|seconds|minutes|hours|forever|long|longer|slow|slower) to (?:compile|trace|export)\b"
    rf"|\b(?:slow|slower|long|longer|lengthy|quadratic|exponential) (?:torch\.)?{COMPILING}\b"
    rf"|(?<![.\w]){COMPILING} (?:\w{{1,12}} ){{0,6}}?"
    r"(?:takes?|took|(?:is|are|got|became) (?:\w{1,12} ){0,4}slow)"
    r"|torch\.compile`? (?:now )?(?:takes|took) (?:\w{1,12} ){0,2}(?:minutes|hours|forever|long\b)"
    r"|compiles (?:\w{1,12} ){0,3}slow"
)
# A name in backticks, whose spelling says nothing about cost: "`slow_path`".
QUOTED_NAME = re.compile(r"`(?!torch\.compile`)[^`\s]*+`")
# Words about too much memory: "memory leak", "twice the memory".
MUCH_MEMORY = re.compile(
    r"\b(?:memory|v?ram|rss) (?:leak|usage|use\b|consumption|footprint|regression|overhead|blow|spike"
    r"|(?:\w{1,12} ){0,2}(?:grow|increas|ris|climb|doubl))"
    r"|\b(?:more|much|peak|high|higher|excessive|extra|leaks?|leaking|(?:twice|times|\dx|doubles) the) "
    r"(?:[cg]pu |host |peak )?(?:memory|v?ram)\b"
)


# A word that may mean a wrong result: "differs", "ignores", "nan".
VAGUE_WRONGNESS = re.compile(
    r"\b(?:wrong|incorrect|differs?|different(?:ly)?|differences?|mismatch|inconsisten|diverge|discrepan"
    r"|ignores?\b|nans?\b|no effect|(?:not|n't) (?:match|equal|preserve|respect|update|raise)|drops|loses)"
)
# Words that only sound like a failure: "called with different shapes", "i am stuck", "the loss is stuck".
# Whatever is stuck at a value, as in "stuck at the old value", is not hanging.
LOOKALIKES = re.compile(
    r"\b(?:with|for|on|across|of|using|over) (?:a |two )?different"
    r"(?= (?:\w{1,20} )?(?:shape|size|dtype|stride|length|input|number|image|batch|resolution))"
    r"|\b(?:i|we|loss|accuracy)(?:'\w\w?)? "
    r"(?:(?:am|are|is|was|have|been|got|gets?|still|now|a bit|\w{1,20}ly) ){0,3}stuck"
    r"|\bstuck(?= (?:at|on|with|to) (?:(?:the|its|their|an?|one) (?:[\w'-]{1,20} ){0,2}|old |stale )?"
    r"(?:values?|results?|zeros?|nan)\b)"
)
# Words that say that a failure is occasional: "flaky", "sometimes", "1 in 10".
INTERMITTENT = re.compile(
    r"\b(?:flak(?:y|iness)\b|intermittent|sporadic|sometimes|occasional|non-?deterministic|now and then"
    r"|randomly|(?:at|is|seems) random\b|random (?:fail|crash|error|segf|hang|nan)"
    r"|(?:not|(?:do|does|is)n't) (?:\w{1,12} )?(?:always|every)|(?:some|most|half) (?:of )?(?:the )?runs\b"
    r"|\d\d?% of (?:the )?(?:time|runs)|(?:once|one|two|\d{1,3}) (?:(?:run|time)s? (?:in|of)|in|out of) "
    r"(?:every |about )?(?:\d{1,4}(?!\.\d)|a few|two|three|four|five|ten)\b)"
)
# Words that say that the values vary but the failure doesn't: "random, but always wrong".
ONLY_VALUES_VARY = re.compile(r"(?:non-?deterministic|random)\w{0,4},? but (?:(?!not\b)\w{1,20} ){0,5}always")
# A whole caption that labels eager mode's output: "eager output", "without torch.compile".
EAGER = re.compile(
    r"(?:(?:in|with|the|output|error|result|of|from) ){0,4}\(?"
    r"(?:eager|uncompiled|without (?:`?torch\.)?compil\w{1,5})`?\)?"
    r"(?: (?:mode|output|error|result|run|raises|gives|behaviou?r|\(?(?:expected|correct)\)?)){0,3}"
)
# A caption that labels compiled code's output: "compiled", "actual".
COMPILED = re.compile(r"compile|inductor|dynamo|actual|\bnow\b")
# A sign that output labelled "eager" comes from the backend of that name: "from user code".
FROM_THE_COMPILER = re.compile(r"_dynamo|_inductor|from user code")
# Output that shows a result instead of an error: `tensor([1.])`, "no error".
A_VALUE = re.compile(
    r"tensor\(|torch\.size\(|\bno (?:error|exception)|succe|\bok\b|^[\[(]*+-?(?:\d|nan|inf\b)", re.MULTILINE
)
# The traceback of an exception that Python ignored, from "Exception ignored in" to its last line.
IGNORED = re.compile(r"^Exception ignored .*\nTraceback .*\n(?: .*\n)*+.*", re.MULTILINE)
# A caption for something other than today's failure: "expected behavior", "it used to raise".
NOT_WHAT_HAPPENS = re.compile(r"^expected(?: \w{1,12})?$|\bused to (?:get|raise|give|fail)|^previously\b")
# A general complaint: "does not work", "broken".
DOES_NOT_WORK = re.compile(
    r"(?:\bnot|n't|\bno longer) (?:work|compile|run)|\bbroken?\b|\bwrong|incorrect|mismatch|\bnans?\b"
)
# A word for an error that names no class: "fails", "cannot compile".
VAGUE_ERROR = re.compile(
    r"error|exception|\bfail|crash|\braises?\b|\bthrows?\b|can(?:no|')t (?:be )?(?:compile|trace)"
)
# Words that say that an expected exception is missing: "does not raise", "silently".
SWALLOWED = re.compile(r"(?i:(?:not|n't|fails? to|never|no longer|instead of) (?:rais|throw)|silently)")
# Words that say that an exception is raised: "throws an error".
RAISING = re.compile(r"\b(?:rais|throw)\w{0,3} (?:an? )?(?:error|exception)|errors out")
# Words that deny what follows them, or make it a circumstance: "does not ", "without any ", "after the ".
DENIAL = re.compile(
    r"(?:\bno|\bnot|n't|\bwithout|\bnever|\bavoids?|\bafter|\bacross"
    r"|\bwith an?) (?:\w{1,12} ){0,2}[`\w.]{0,30}$"
)
# What a crashed process prints: "Segmentation fault", "SIGABRT", "exit code -11".
SIGNAL = re.compile(
    r"Segmentation fault|segmentation fault|core dumped|Fatal Python error|SIG(?:SEGV|ABRT|FPE|ILL|BUS)\b"
    r"|Floating point exception|double free or|Illegal instruction|Bus error"
    r"|fatal exception: access violation"
    r"|terminate called after|free\(\): invalid|exit ?code:? (?:-11|-6|139|134|136)\b"
    r"|0x[cC]0000(?:005|409|0[fF][dD])\b"
    r"|floating point exception {2}|bus error {2}|abort {2}|illegal hardware instruction"
    r"|Aborted(?<=\nAborted)(?=\n|$)|Abort trap: 6"
)
# Dynamo's log of a recompile: "Recompiling function f".
RECOMPILE_LOG = re.compile(
    r"Recompiling function|hit config\.(?:cache_size|recompile|accumulated_\w{1,20})_limit"
)
# Dynamo's log of a graph break: "Graph break in user code".
GRAPH_BREAK_LOG = re.compile(
    r"\[__graph_breaks\]|Graph break(?: in user code|: | from )|Graph Break (?:Reason|Count: [1-9])"
)
# A graph break's reason, as different releases log it: "Reason: Unsupported: call_method", "Graph break:
# ...".
BREAK_REASONS = [
    re.compile(r"Reason: (?:Unsupported: )?(.{1,300})"),
    re.compile(r"Unsupported: (.{1,300})"),
    re.compile(r"Graph break: (?!from user|skip: from)((?:(?! from user code).){1,300})"),
    re.compile(r"(Graph break due to (?:(?!\. ).){1,300})"),
    re.compile(r"reason\b[^`\n]{0,20}`([^`\n]{1,300})`"),
]
CAUSES = (
    r"(?:caus|trigger|lead|result|produc|hit|get|got|see|introduc|insert|there (?:is|are))"
    r"\w{0,4} (?:\w{1,12} ){0,3}"
)
# A complaint about recompiles or graph breaks, beyond the mere word: "keeps recompiling", "causes a graph
# break".
COMPLAINTS: dict[Kind, re.Pattern[str]] = {
    "recompile": re.compile(
        rf"(?:{CAUSES}|keeps (?:on )?|still |unnecessar\w{{1,3}} |excessive |it )"
        r"re-?compil(?![^.\n]{0,60}\?)"
        r"|(?:re-?compil\w{1,6}|compiles? again) (?:\w{1,12} ){0,3}(?:every|each)\b|cache[_ ]size[_ ]limit"
    ),
    "graph-break": re.compile(
        rf"(?<!should ){CAUSES}graph[ -]?break|graph[ -]?breaks? (?:happen|occur|on|at|here|due)"
        rf"|(?:break|split)s the graph"
        rf"|{SEVERAL_GRAPHS}"
    ),
}
# Words before an exception's class that show that it wasn't raised: "should raise ", "catching ".
NOT_RAISED = re.compile(
    r"\b(?:should|not|n't|catch\w*|handl\w+|instead of|except)\b(?: \w+){0,2} `?$", re.IGNORECASE
)
# A Markdown heading: `### Error logs`.
HEADING = re.compile(r"^#.*", re.MULTILINE)
# An argument that turns a graph break into an error: `fullgraph=True`.
DEMANDS_ONE_GRAPH = re.compile(r"(?:fullgraph|nopython) ?= ?True")
# The message of a failed comparison of results: "Tensor-likes are not close!".
COMPARISON = re.compile(
    r"(?:Tensor-likes|Scalars|Arrays) are not (?:close|equal|almost)|Not equal to tolerance"
    r"|values for attribute"
)
# A launcher raises these when its worker is gone.
LOST_WORKER = frozenset({"ProcessExitedException", "ChildFailedError"})
MOST_FURTHER_ERRORS = 3
# A word that suggests that graph breaks are errors here: "fullgraph", "export".
WHOLE_GRAPH = re.compile(r"(?:fullgraph|nopython)(?! ?= ?False)|error_on_graph_break|export")


def read_failure(title: str, post: ParsedPost, script: str | None) -> ReportedFailure | None:
    """Return the failure that a post reports, or None if it reports none.

    A traceback counts most, then the title, then the post's logs and prose.
    """
    logged = _kind_in_logs(post.text)
    title_kinds = _kinds_in_words(title)
    if logged == "crash" and title_kinds[:1] == ["wrong-result"] and _is_signal_only_in_prose(post):
        logged = None
    title_kind = logged if logged in title_kinds else next(iter(title_kinds), None)
    happened = split_off_sections(IGNORED.sub("", post.text), _is_not_the_failure, COMPILED.search)[0]
    raised = find_exception(happened, title)
    if raised is None and happened != post.text:
        raised = find_exception(post.text, title)
        if raised and _only_eager_raises(post.text):
            return ReportedFailure(
                kind="wrong-result", type=raised.chain[-1], message=raised.message, chain=raised.chain
            )
    raised = raised or find_exception(f"title: {title}")
    is_only_quoted = raised is None or raised.context is ExceptionContext.QUOTED
    if is_only_quoted and logged == "crash":
        return _without_exception("crash", post, script)
    if is_only_quoted and title_kind in ("crash", "hang", "recompile"):
        return _without_exception(title_kind, post, script)
    if raised:
        return _with_exception(raised, title_kind, title, post, script)
    if title_kind:
        return _without_exception(title_kind, post, script)
    named = NAMED.search(title)
    if (
        named
        and named[0] not in ("Unsupported", "Exception")
        and not NOT_RAISED.search(title[: named.start()])
    ):
        return ReportedFailure(type=named[0], chain=[named[0]])
    kind = _guess_kind(title, post, logged)
    if script and (cost := _reported_cost(title, post, kind)):
        return ReportedFailure(kind=cost)
    return _without_exception(kind, post, script) if kind else None


def read_further_errors(posts: list[ParsedPost], failure: ReportedFailure | None) -> list[ReportedFailure]:
    """Return up to three other exceptions that have a traceback in the posts, if `failure` is an error.

    Another release, or a small change to the script, may raise one of them in place of `failure`.
    """
    if not (failure and failure.kind == "error" and failure.type):
        return []
    others = {
        (raised.chain[-1], raised.message): raised
        for post in posts
        for raised in find_exceptions(post.text)
        if raised.context is ExceptionContext.AFTER_FRAMES and raised.message not in (None, failure.message)
    }
    return [
        ReportedFailure(type=name, message=message, chain=raised.chain, line=raised.line)
        for (name, message), raised in others.items()
    ][:MOST_FURTHER_ERRORS]


def states_a_failure(title: str, post: ParsedPost, failure: ReportedFailure | None) -> bool:
    """Return whether the author plainly states a failure. A wrong result that we only inferred is none."""
    if failure and failure.kind != "wrong-result":
        return True
    words = f"{title}\n{HEADING.sub('', post.words)}".lower()
    return (
        bool(_kinds_in_words(title))
        or "wrong-result" in _kinds_in_words(words)
        or _is_affirmed(DOES_NOT_WORK, words)
        or _is_affirmed(VAGUE_ERROR, words)
    )


def _reported_cost(title: str, post: ParsedPost, guessed: Kind | None) -> Kind | None:
    """Return "slow", "compile-time" or "memory" if that, and not `guessed`, is the post's complaint.

    A cost in the title outranks a guess from the text. A cost in the text yields to any stated failure.
    """
    if guessed in ("recompile", "graph-break") or VAGUE_ERROR.search(title.lower()):
        return None
    is_stated = states_a_failure(title, post, ReportedFailure(kind=guessed) if guessed else None)
    if _cost_in(title, "") or not (is_stated or VAGUE_WRONGNESS.search(title.lower())):
        return _cost_in(title, post.words)
    return None


def _cost_in(title: str, words: str) -> CostKind | None:
    """Return the cost that is named: run time, compile time or memory.

    The title decides. If it only says "slow", the prose tells whether compiling is what is slow.
    """
    title = QUOTED_NAME.sub("name", title.lower())
    words = words.lower()
    if MUCH_MEMORY.search(title):
        return "memory"
    if LONG_COMPILE.search(title):
        return "compile-time"
    if SPEED.search(title):
        is_about_compiling = "eager" not in title + words and LONG_COMPILE.search(words)
        return "compile-time" if is_about_compiling else "slow"
    if MUCH_MEMORY.search(words):
        return "memory"
    if LONG_COMPILE.search(words):
        return "compile-time"
    return "slow" if SLOWER.search(words) else None


def is_intermittent(title: str, posts: list[ParsedPost]) -> bool:
    """Return whether the failure is said to happen only now and then."""
    texts = (ONLY_VALUES_VARY.sub("", words.lower()) for words in [title, *(post.words for post in posts)])
    return any(map(INTERMITTENT.search, texts))


def _is_signal_only_in_prose(post: ParsedPost) -> bool:
    """Return whether every mention of a crash signal is inside a sentence, and none is in a log."""
    in_sentences = sum(len(SIGNAL.findall(line)) for line in post.words.split("\n") if line.endswith("."))
    return in_sentences == len(SIGNAL.findall(post.text))


def _is_not_the_failure(caption: str) -> bool:
    """Return whether a caption labels eager, expected or earlier output."""
    return bool(EAGER.fullmatch(caption) or NOT_WHAT_HAPPENS.search(caption))


def _only_eager_raises(text: str) -> bool:
    """Return whether the text shows an exception from eager mode, and a result from compiled code."""
    rest, eager = split_off_sections(text, EAGER.fullmatch, COMPILED.search)
    compiled = split_off_sections(rest, COMPILED.search, EAGER.fullmatch)[1].lower()
    is_error = _is_affirmed(VAGUE_ERROR, compiled) or SIGNAL.search(text)
    is_from_eager = find_exception(eager) and not FROM_THE_COMPILER.search(eager)
    return bool(is_from_eager and A_VALUE.search(compiled) and not is_error)


def _with_exception(
    raised: ParsedException, title_kind: Kind | None, title: str, post: ParsedPost, script: str | None
) -> ReportedFailure:
    """Build the failure for an exception, deciding its kind: a failed comparison is a wrong result."""
    name, message = raised.chain[-1], raised.message
    kind: Kind = "error"
    if name == "AssertionError" and not WRAPPERS & set(raised.chain) and _is_own_check(raised, script):
        kind = title_kind if title_kind in ("recompile", "graph-break") else "wrong-result"
    elif name in RECOMPILE_ERRORS:
        kind = "recompile"
    elif _is_graph_break(raised, title_kind, title, post, script):
        kind = "graph-break"
    elif SWALLOWED.search(title) and not WRAPPERS & set(raised.chain) and "from user code" not in post.text:
        kind = "wrong-result"  # eager raises this exception, and compiled code fails to
    elif (title_kind == "crash" or name in LOST_WORKER) and SIGNAL.search(post.text):
        kind = "crash"
    elif name == "KeyboardInterrupt":
        kind = "hang"
    return ReportedFailure(
        kind=kind,
        type=name,
        message=message,
        chain=raised.chain,
        line=raised.line,
        raised_in=raised.raised_in,
        library_function=raised.library_function,
        traced_packages=list(raised.traced_packages),
        explanation=raised.explanation,
    )


def _is_own_check(raised: ParsedException, script: str | None) -> bool:
    """Return whether an AssertionError comes from a comparison of results, or from the script's `assert`."""
    if COMPARISON.search(raised.message or ""):
        return True
    is_assert = bool(raised.line and raised.line.startswith("assert") and raised.line in (script or ""))
    return is_assert and not raised.in_library


def _is_graph_break(
    raised: ParsedException, title_kind: Kind | None, title: str, post: ParsedPost, script: str | None
) -> bool:
    """Return whether an `Unsupported` exception is only the logged reason of a graph break.

    Dynamo raises it to the user only if a single graph was demanded.
    """
    if raised.chain != ["Unsupported"] or WHOLE_GRAPH.search(title) or WHOLE_GRAPH.search(post.text):
        return False
    if GRAPH_BREAK_LOG.search(post.text):
        return True
    if "from user code" in post.text:
        return False
    if script and "compile" in script:
        return True
    return title_kind == "graph-break" and raised.context is not ExceptionContext.AFTER_FRAMES


def _guess_kind(title: str, post: ParsedPost, logged: Kind | None) -> Kind | None:
    """Guess the kind of failure for a post that names no exception. `logged` is what its logs show."""
    title = LOOKALIKES.sub("", title.lower())
    words = LOOKALIKES.sub("", HEADING.sub("", post.words.lower()))
    if logged in ("recompile", "graph-break") and "wrong-result" not in _kinds_in_words(words):
        return logged
    if "Traceback (most recent call last)" in post.text:  # cut off before its exception
        return "error"
    if VAGUE_WRONGNESS.search(title):  # "differs from eager" may also mean that only one of them raises
        is_raised = _is_affirmed(RAISING, words) and "wrong-result" not in _kinds_in_words(words)
        return "error" if is_raised else "wrong-result"
    # Recompiles and graph breaks are everyday words: in the body, only a complaint of them counts.
    kinds = [
        kind
        for kind in _kinds_in_words(words)
        if kind not in COMPLAINTS or _is_affirmed(COMPLAINTS[kind], words)
    ]
    if VAGUE_ERROR.search(title):
        return next((kind for kind in kinds if kind not in COMPLAINTS), "error")
    if kinds:
        return kinds[0]
    if _is_affirmed(VAGUE_ERROR, words):
        return "error"
    # People paste output that is not an error because it is wrong.
    return "wrong-result" if post.fragments and (post.shows_output or VAGUE_WRONGNESS.search(words)) else None


def _kinds_in_words(words: str) -> list[Kind]:
    """Return the kinds of failure whose keywords the prose uses and doesn't deny."""
    words = LOOKALIKES.sub("", words.lower())
    return [
        name
        for name, kind in KINDS.items()
        if kind.keywords and _is_affirmed(re.compile(kind.keywords), words)
    ]


def _is_affirmed(wording: re.Pattern[str], words: str) -> bool:
    """Return whether the pattern matches somewhere without a denial such as "no" just before it."""
    return any(
        not DENIAL.search(words[max(0, found.start() - 40) : found.start()].lower())
        for found in wording.finditer(words)
    )


def _kind_in_logs(text: str) -> Kind | None:
    if _is_affirmed(SIGNAL, text):
        return "crash"
    if RECOMPILE_LOG.search(text):
        return "recompile"
    return "graph-break" if GRAPH_BREAK_LOG.search(text) else None


def _without_exception(kind: Kind, post: ParsedPost, script: str | None) -> ReportedFailure:
    """Build a failure that has no exception. Its message is a graph break's reason or a crash's signal.

    A graph break becomes an error if the script passes `fullgraph=True`.
    """
    message = None
    if kind == "graph-break":
        reason = next(filter(None, (pattern.search(post.text) for pattern in BREAK_REASONS)), None)
        message = reason[1].strip(" `") if reason else None
        if DEMANDS_ONE_GRAPH.search(script or ""):
            kind = "error"
    elif kind == "crash" and (signal := SIGNAL.search(post.text)):
        message = signal[0].strip()
    return ReportedFailure(kind=kind, message=message)
