"""Which cost an issue complains of: run time, compile time or memory."""

import re

from workers.schema.kinds import CostKind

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
