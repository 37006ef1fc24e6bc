"""The kinds of failure, as one table."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from workers.schema.observation import CompileEvent, Run

CostKind = Literal["slow", "compile-time", "memory"]
Kind = Literal["crash", "hang", "wrong-result", "recompile", "graph-break", "error", CostKind]
COSTS: dict[Kind | None, CostKind] = {kind: kind for kind in get_args(CostKind)}

# One recompile is how Dynamo learns that a size or a number varies.
EXPECTED_RECOMPILES = 1
# What `error_on_recompile` and its like make of a recompile.
RECOMPILE_ERRORS = ("RecompileError", "FailOnCacheLimitHit", "FailOnRecompileLimitHit")
COUNTERS = "torch._dynamo.utils.counters"
RESULT = r"(?:result|output|value|answer|number|numeric|grad|gradient|shape|dtype|stride|loss|image)s?"
SEVERAL_GRAPHS = r"\b(?:as|into|in|counts?|gets?|gives|produces) (?:two|three|[2-9]|several) (?:sub)?graphs"
# What follows a verb that has no object: "it freezes on ...", but not "it freezes constants".
NO_OBJECT = (
    r"(?= ?(?:[^\w `'\"-]|$)| (?:at|on|in|when|while|during|after|before|for|forever|with|without|if|and"
    r"|under|until|from|here|there|\w{1,20}ly|(?:my|the) (?:machine|computer|system|process))\b)"
)


class Symptom(NamedTuple):
    evidence: str
    aspect: str | None = None  # what tells two failures of one kind apart
    incidental: bool = False  # it spoils no pass, unless it is the bug
    event: CompileEvent | None = None


@dataclass(frozen=True)
class FailureKind:
    title: str  # on the dashboard
    verb: str  # in the verdict: "Hangs in Dynamo"
    label: str | None = None
    keywords: str | None = None  # a pattern for how reporters say it, in lower case
    # Finds it in the eager and the compiled run, but only where the reporter complains of it.
    # None for the kinds that are always failures, which workers/verdict/failure.py finds.
    detect: Callable[[Run, Run], list[Symptom]] | None = None
    baseline_runs: int = 8  # that must all fail before it counts as steady
    assertion: str | None = None  # for the minimal script's test, if it raises nothing by itself


def _hang(eager: Run, compiled: Run) -> list[Symptom]:
    if compiled.ended != "timed-out" or eager.ended != "finished":
        return []
    evidence = (
        f"In eager the script takes {eager.seconds:.1f} s. Compiled, it was stopped at the limit, "
        f"{compiled.limit or 0:.0f} s later. It stood here (most recent call last):\n{compiled.stack}"
    )
    return [Symptom(evidence)]


def last_recompile(run: Run) -> CompileEvent | None:
    return next((event for event in reversed(run.events) if event.kind == "recompile"), None)


def _recompile(eager: Run, compiled: Run) -> list[Symptom]:
    evidence = f"One function was compiled {compiled.recompiles + 1} times in {compiled.calls} calls."
    event = last_recompile(compiled)
    evidence += f" The last guard to fail: {event.reason}" if event else ""
    if compiled.recompiles > EXPECTED_RECOMPILES:
        return [Symptom(evidence, event=event)]
    # With dynamic=True there is nothing to learn, and two calls can show no more.
    is_all_it_can_show = compiled.recompiles and (compiled.dynamic or compiled.calls == 2)
    return [Symptom(evidence, "once", incidental=True, event=event)] if is_all_it_can_show else []


def _graph_breaks(eager: Run, compiled: Run) -> list[Symptom]:
    events = {event.reason: event for event in reversed(compiled.events)}
    return [
        Symptom(f"Graph break: {reason}", reason, event=events.get(reason))
        for reason in compiled.graph_breaks
    ]


# In the order that keywords count: "wrong results after a graph break" is about the results.
KINDS: dict[Kind, FailureKind] = {
    "crash": FailureKind(
        "Crash",
        "Crashes",
        label="crash",
        keywords=r"seg(?:mentation)?[ -]?fault|sig(?:segv|abrt|fpe|ill|bus)\b|core dump"
        r"|(?:interpreter|process|kernel) (?:die|(?:appears to have|has) died)|(?:kernel|session) crashed"
        r"|kills the (?:interpreter|process|kernel)",
    ),
    "hang": FailureKind(
        "Hang",
        "Hangs",
        label="hang",
        keywords=r"\bhang(?:s|ing)?\b|\bhung\b|deadlock|\bstuck\b|never (?:finish|complete)|infinite loop"
        rf"|\b(?:freezes|never (?:return|end)s?){NO_OBJECT}",
        detect=_hang,
        baseline_runs=3,  # each costs the whole time limit
    ),
    "wrong-result": FailureKind(
        "Wrong result",
        "Wrong result",
        label="wrong result",
        keywords=r"(?:wrong|incorrect|different|inconsistent|mismatch(?:ed|ing)?|stale|corrupt(?:ed)?"
        rf"|garbage|bad|nan) (?:\w{{1,20}} ){{0,2}}{RESULT}\b"
        rf"|{RESULT} (?:\w{{1,20}} ){{0,3}}(?:wrong|incorrect|differ|mismatch|diverge|inconsisten)"
        r"|silent(?:ly)? (?!fall|graph|break|re-?compil)|miscompil"
        r"|\b(?:black|blank) (?:image|video|frame|output)"
        r"|(?:image|video)s? (?:\w{1,12} ){1,3}(?:black|blank)\b"
        r"|(?:accuracy|correctness|numerical) (?:issue|bug|problem|fail|drop|err|diff)",
    ),
    "recompile": FailureKind(
        "Recompile",
        "Recompiles",
        label="recompile",
        keywords=r"\bre-?compil|cache[_ ]size[_ ]limit|compiles? (?:again|twice)|guard failure",
        detect=_recompile,
        assertion=f"assert {COUNTERS}['stats']['unique_graphs'] <= {1 + EXPECTED_RECOMPILES}",
    ),
    "graph-break": FailureKind(
        "Graph break",
        "Graph break",
        label="graph break",
        keywords=r"graph[ _-]?break|breaks? (?:the |a )?graph|(?:splits?|splitting) (?:the |a )?graph|"
        r"(?:does(?:n't| not) \w{1,12} any|(?:generate|produce|capture|create)s no) graphs?\b|"
        + SEVERAL_GRAPHS,
        detect=_graph_breaks,
        assertion=f"assert not {COUNTERS}['graph_break']",
    ),
    "error": FailureKind("Error", "Fails"),
    # bot/reading/failure.py has their words, and workers/verdict/costs.py their judge.
    "slow": FailureKind("Slow", "Runs slowly", label="slow"),
    "compile-time": FailureKind("Compile time", "Compiles slowly", label="compile time"),
    "memory": FailureKind("Memory", "Takes much memory", label="memory"),
}
