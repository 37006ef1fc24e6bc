"""What went wrong, by the surest evidence that a post gives.

Which cost an issue complains of: run time, compile time or memory.
"""

import re

from bot.reading.blocks import set_apart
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

# "Slow" and "faster" are also in names: a slow tokenizer, Faster R-CNN.
SPEED = re.compile(
    r"\bslow(?:er|down|ly|ness|s)\b|\b(?:is|are|very|too|so|\w{1,20}ly) slow\b"
    r"|\bslow(?:$|[,.:]| (?:compil|torch|infer|train|start|first|(?:when|with|on|in|for|after)\b))"
    r"|\bfaster (?:than|with|in)\b|(?:\bnot?|n't|\bany|\bbe) faster"
    r"|\bperf(?:ormance)?\b|speed-?\s?up|\blatency|throughput|compil(?:e|ation)[ -]time"
    r"|takes? (?:too |very |so )?long|\boverhead\b(?<!reduce-overhead)"
)
SLOWER = re.compile(r"\bslower\b|\bslow ?down|(?:times|\dx) as long|perf\w{0,7} (?:regress|drop|degrad)")
COMPILING = r"(?:compil(?:ation|ing|es?)|tracing|warm-?up|cold[ -]start|first (?:call|run|iteration|step))"
LONG_COMPILE = re.compile(
    rf"{COMPILING}[ -](?:times?|latency)\b"
    r"|\b(?:s|seconds|minutes|hours|forever|long|longer|slow|slower) to (?:compile|trace|export)\b"
    rf"|\b(?:slow|slower|long|longer|lengthy|quadratic|exponential) (?:torch\.)?{COMPILING}\b"
    rf"|(?<![.\w]){COMPILING} (?:\w{{1,12}} ){{0,6}}?"
    r"(?:takes?|took|(?:is|are|got|became) (?:\w{1,12} ){0,4}slow)"
    r"|torch\.compile`? (?:now )?(?:takes|took) (?:\w{1,12} ){0,2}(?:minutes|hours|forever|long\b)"
    r"|compiles (?:\w{1,12} ){0,3}slow"
)
MUCH_MEMORY = re.compile(
    r"\b(?:memory|v?ram|rss) (?:leak|usage|use\b|consumption|footprint|regression|overhead|blow|spike"
    r"|(?:\w{1,12} ){0,2}(?:grow|increas|ris|climb|doubl))"
    r"|\b(?:more|much|peak|high|higher|excessive|extra|leaks?|leaking|(?:twice|times|\dx|doubles) the) "
    r"(?:[cg]pu |host |peak )?(?:memory|v?ram)\b"
)


def cost_in(title: str, words: str) -> CostKind | None:
    """The title decides. Where it only says "slow", the text tells whether that is the compiling."""
    title, words = re.sub(r"`(?!torch\.compile`)[^`\s]*+`", "name", title.lower()), words.lower()
    for text in (title, words):
        if MUCH_MEMORY.search(text):
            return "memory"
        if LONG_COMPILE.search(text):
            return "compile-time"
        if (SPEED if text is title else SLOWER).search(text):
            is_unsaid = text is title and "eager" not in title + words
            return "compile-time" if is_unsaid and LONG_COMPILE.search(words) else "slow"
    return None


VAGUE_WRONGNESS = re.compile(
    r"\b(?:wrong|incorrect|differs?|different(?:ly)?|differences?|mismatch|inconsisten|diverge|discrepan"
    r"|ignores?\b|"
    r"nans?\b|no effect|(?:not|n't) (?:match|equal|preserve|respect|update|raise)|drops|loses)"
)
# These only sound like a failure: "called with different shapes", "I am stuck", "the loss is stuck".
LOOKALIKES = re.compile(
    r"\b(?:with|for|on|across|of|using|over) (?:a |two )?different"
    r"(?= (?:\w{1,20} )?(?:shape|size|dtype|stride|length|input|number|image|batch|resolution))"
    r"|\b(?:i|we|loss|accuracy)(?:'\w\w?)? "
    r"(?:(?:am|are|is|was|have|been|got|gets?|still|now|a bit|\w{1,20}ly) ){0,3}stuck"
)
INTERMITTENT = re.compile(
    r"\b(?:flak(?:y|iness)\b|intermittent|sporadic|sometimes|occasional|non-?deterministic|now and then"
    r"|randomly|(?:at|is|seems) random\b|random (?:fail|crash|error|segf|hang|nan)"
    r"|(?:not|(?:do|does|is)n't) (?:\w{1,12} )?(?:always|every)|(?:some|most|half) (?:of )?(?:the )?runs\b"
    r"|\d\d?% of (?:the )?(?:time|runs)|(?:once|one|two|\d{1,3}) (?:(?:run|time)s? (?:in|of)|in|out of) "
    r"(?:every |about )?(?:\d{1,4}(?!\.\d)|a few|two|three|four|five|ten)\b)"
)
ONLY_VALUES_VARY = re.compile(r"(?:non-?deterministic|random)\w{0,4},? but (?:(?!not\b)\w{1,20} ){0,5}always")
EAGER = re.compile(
    r"(?:(?:in|with|the|output|error|result|of|from) ){0,4}\(?"
    r"(?:eager|uncompiled|without (?:`?torch\.)?compil\w{1,5})`?\)?"
    r"(?: (?:mode|output|error|result|run|raises|gives|behaviou?r|\(?(?:expected|correct)\)?)){0,3}"
)
COMPILED = re.compile(r"compile|inductor|dynamo|actual|\bnow\b")
FROM_THE_COMPILER = re.compile(r"_dynamo|_inductor|from user code")  # "eager" is a backend too
A_VALUE = re.compile(
    r"tensor\(|torch\.size\(|\bno (?:error|exception)|succe|\bok\b|^[\[(]*+-?(?:\d|nan|inf\b)", re.MULTILINE
)
IGNORED = re.compile(r"^Exception ignored .*\nTraceback .*\n(?: .*\n)*+.*", re.MULTILINE)
NOT_WHAT_HAPPENS = re.compile(r"^expected(?: \w{1,12})?$|\bused to (?:get|raise|give|fail)|^previously\b")
DOES_NOT_WORK = re.compile(
    r"(?:\bnot|n't|\bno longer) (?:work|compile|run)|\bbroken?\b|\bwrong|incorrect|mismatch|\bnans?\b"
)
VAGUE_ERROR = re.compile(
    r"error|exception|\bfail|crash|\braises?\b|\bthrows?\b|can(?:no|')t (?:be )?(?:compile|trace)"
)
SWALLOWED = re.compile(r"(?i:(?:not|n't|fails? to|never|no longer|instead of) (?:rais|throw)|silently)")
RAISING = re.compile(r"\b(?:rais|throw)\w{0,3} (?:an? )?(?:error|exception)|errors out")
DENIAL = re.compile(
    r"(?:\bno|\bnot|n't|\bwithout|\bnever|\bavoids?|\bafter|\bacross"
    r"|\bwith an?) (?:\w{1,12} ){0,2}[`\w.]{0,30}$"
)
SIGNAL = re.compile(
    r"Segmentation fault|segmentation fault|core dumped|Fatal Python error|SIG(?:SEGV|ABRT|FPE|ILL|BUS)\b"
    r"|Floating point exception|double free or|Illegal instruction|Bus error"
    r"|fatal exception: access violation"
    r"|terminate called after|free\(\): invalid|exit ?code:? (?:-11|-6|139|134|136)\b"
    r"|0x[cC]0000(?:005|409|0[fF][dD])\b"
    r"|floating point exception {2}|bus error {2}|abort {2}|illegal hardware instruction"
    r"|Aborted(?<=\nAborted)(?=\n|$)|Abort trap: 6"
)
RECOMPILE_LOG = re.compile(
    r"Recompiling function|hit config\.(?:cache_size|recompile|accumulated_\w{1,20})_limit"
)
GRAPH_BREAK_LOG = re.compile(
    r"\[__graph_breaks\]|Graph break(?: in user code|: | from )|Graph Break (?:Reason|Count: [1-9])"
)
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
WISHED_FOR = re.compile(
    r"\b(?:should|not|n't|catch\w*|handl\w+|instead of|except)\b(?: \w+){0,2} `?$", re.IGNORECASE
)
HEADING = re.compile(r"^#.*", re.MULTILINE)
DEMANDS_ONE_GRAPH = re.compile(r"(?:fullgraph|nopython) ?= ?True")
COMPARISON = re.compile(
    r"(?:Tensor-likes|Scalars|Arrays) are not (?:close|equal|almost)|Not equal to tolerance"
    r"|values for attribute"
)
# A launcher raises these when its worker is gone.
LOST_WORKER = frozenset({"ProcessExitedException", "ChildFailedError"})
MOST_FURTHER_ERRORS = 3
WHOLE_GRAPH = re.compile(r"(?:fullgraph|nopython)(?! ?= ?False)|error_on_graph_break|export")


def read_failure(title: str, post: ParsedPost, script: str | None) -> ReportedFailure | None:
    logged = _kind_in_logs(post.text)
    title_kinds = _kinds_in_words(title)
    if logged == "crash" and title_kinds[:1] == ["wrong-result"] and _is_only_talked_of(post):
        logged = None
    title_kind = logged if logged in title_kinds else next(iter(title_kinds), None)
    happened = set_apart(IGNORED.sub("", post.text), _is_not_the_failure, COMPILED.search)[0]
    raised = find_exception(happened, title)
    if raised is None and happened != post.text:
        raised = find_exception(post.text, title)
        if raised and _only_eager_raises(post.text):
            return ReportedFailure(
                kind="wrong-result", type=raised.chain[-1], message=raised.message, chain=raised.chain
            )
    raised = raised or find_exception(f"title: {title}")
    is_only_quoted = raised is None or raised.setting is ExceptionContext.QUOTED
    if is_only_quoted and (logged == "crash" or title_kind in ("crash", "hang", "recompile")):
        return _without_exception("crash" if logged == "crash" else title_kind or "error", post, script)
    if raised:
        return _with_exception(raised, title_kind, title, post, script)
    if title_kind:
        return _without_exception(title_kind, post, script)
    named = NAMED.search(title)
    if (
        named
        and named[0] not in ("Unsupported", "Exception")
        and not WISHED_FOR.search(title[: named.start()])
    ):
        return ReportedFailure(type=named[0], chain=[named[0]])
    kind = _kind_without_a_name(title, post, logged)
    if script and (cost := _cost(title, post, kind)):
        return ReportedFailure(kind=cost)
    return _without_exception(kind, post, script) if kind else None


def read_further_errors(posts: list[ParsedPost], failure: ReportedFailure | None) -> list[ReportedFailure]:
    """The posts' other tracebacks. Releases, and small changes to a script, turn one into another."""
    if not (failure and failure.kind == "error" and failure.type):
        return []
    others = {
        (raised.chain[-1], raised.message): raised
        for post in posts
        for raised in find_exceptions(post.text)
        if raised.setting is ExceptionContext.AFTER_FRAMES and raised.message not in (None, failure.message)
    }
    return [
        ReportedFailure(type=name, message=message, chain=raised.chain, line=raised.line)
        for (name, message), raised in others.items()
    ][:MOST_FURTHER_ERRORS]


def states_a_failure(title: str, post: ParsedPost, failure: ReportedFailure | None) -> bool:
    """Whether the author complains of a failure in so many words, so that it is no guess of ours."""
    if failure and failure.kind != "wrong-result":
        return True
    words = f"{title}\n{HEADING.sub('', post.words)}".lower()
    return (
        bool(_kinds_in_words(title))
        or "wrong-result" in _kinds_in_words(words)
        or _is_affirmed(DOES_NOT_WORK, words)
        or _is_affirmed(VAGUE_ERROR, words)
    )


def _cost(title: str, post: ParsedPost, guessed: Kind | None) -> Kind | None:
    """A cost in the title outranks a guess from the text. One in the text yields to any stated failure."""
    if guessed in ("recompile", "graph-break") or VAGUE_ERROR.search(title.lower()):
        return None
    is_stated = states_a_failure(title, post, ReportedFailure(kind=guessed) if guessed else None)
    if cost_in(title, "") or not (is_stated or VAGUE_WRONGNESS.search(title.lower())):
        return cost_in(title, post.words)
    return None


def is_intermittent(title: str, posts: list[ParsedPost]) -> bool:
    """Whether the failure is said to come only now and then."""
    texts = (ONLY_VALUES_VARY.sub("", words.lower()) for words in [title, *(post.words for post in posts)])
    return any(map(INTERMITTENT.search, texts))


def _is_only_talked_of(post: ParsedPost) -> bool:
    """Whether every signal's name stands inside a sentence, and none in a log."""
    in_sentences = sum(len(SIGNAL.findall(line)) for line in post.words.split("\n") if line.endswith("."))
    return in_sentences == len(SIGNAL.findall(post.text))


def _is_not_the_failure(caption: str) -> bool:
    return bool(EAGER.fullmatch(caption) or NOT_WHAT_HAPPENS.search(caption))


def _only_eager_raises(text: str) -> bool:
    rest, eager = set_apart(text, EAGER.fullmatch, COMPILED.search)
    compiled = set_apart(rest, COMPILED.search, EAGER.fullmatch)[1].lower()
    is_error = _is_affirmed(VAGUE_ERROR, compiled) or SIGNAL.search(text)
    is_eagers = find_exception(eager) and not FROM_THE_COMPILER.search(eager)
    return bool(is_eagers and A_VALUE.search(compiled) and not is_error)


def _with_exception(
    raised: ParsedException, title_kind: Kind | None, title: str, post: ParsedPost, script: str | None
) -> ReportedFailure:
    name, message = raised.chain[-1], raised.message
    kind: Kind = "error"
    if name == "AssertionError" and not WRAPPERS & set(raised.chain) and _is_own_check(raised, script):
        kind = title_kind if title_kind in ("recompile", "graph-break") else "wrong-result"
    elif name in RECOMPILE_ERRORS:
        kind = "recompile"
    elif _is_graph_break(raised, title_kind, title, post, script):
        kind = "graph-break"
    elif SWALLOWED.search(title) and not WRAPPERS & set(raised.chain) and "from user code" not in post.text:
        kind = "wrong-result"  # the exception is eager's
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
    """Whether an assertion is the script's comparison of results, and not one inside the compiler."""
    if COMPARISON.search(raised.message or ""):
        return True
    is_assert = bool(raised.line and raised.line.startswith("assert") and raised.line in (script or ""))
    return is_assert and not raised.in_library


def _is_graph_break(
    raised: ParsedException, title_kind: Kind | None, title: str, post: ParsedPost, script: str | None
) -> bool:
    """Dynamo lets `Unsupported` out only where one graph was demanded; elsewhere it is a break's reason."""
    if raised.chain != ["Unsupported"] or WHOLE_GRAPH.search(title) or WHOLE_GRAPH.search(post.text):
        return False
    is_logged = GRAPH_BREAK_LOG.search(post.text) or (
        script and "compile" in script and "from user code" not in post.text
    )
    return bool(is_logged) or (
        title_kind == "graph-break"
        and "from user code" not in post.text
        and raised.setting is not ExceptionContext.AFTER_FRAMES
    )


def _kind_without_a_name(title: str, post: ParsedPost, logged: Kind | None) -> Kind | None:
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
    worded = [
        kind
        for kind in _kinds_in_words(words)
        if kind not in COMPLAINTS or _is_affirmed(COMPLAINTS[kind], words)
    ]
    if VAGUE_ERROR.search(title):
        return next((kind for kind in worded if kind not in COMPLAINTS), "error")
    if worded:
        return worded[0]
    if _is_affirmed(VAGUE_ERROR, words):
        return "error"
    # Output that is shown and is no error is shown because it is wrong.
    return "wrong-result" if post.pieces and (post.shows_output or VAGUE_WRONGNESS.search(words)) else None


def _kinds_in_words(words: str) -> list[Kind]:
    words = LOOKALIKES.sub("", words.lower())
    return [
        name
        for name, kind in KINDS.items()
        if kind.keywords and _is_affirmed(re.compile(kind.keywords), words)
    ]


def _is_affirmed(wording: re.Pattern[str], words: str) -> bool:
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
    message = None
    if kind == "graph-break":
        reason = next(filter(None, (pattern.search(post.text) for pattern in BREAK_REASONS)), None)
        message = reason[1].strip(" `") if reason else None
        if DEMANDS_ONE_GRAPH.search(script or ""):
            kind = "error"
    elif kind == "crash" and (signal := SIGNAL.search(post.text)):
        message = signal[0].strip()
    return ReportedFailure(kind=kind, message=message)
