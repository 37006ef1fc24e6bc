"""The kinds of failure, with the words for each and the way to detect it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from workers.schema.observation import CompileEvent, Run

CostKind = Literal["slow", "compile-time", "memory"]
Kind = Literal["crash", "hang", "wrong-result", "recompile", "graph-break", "error", CostKind]
COSTS: dict[Kind | None, CostKind] = {kind: kind for kind in get_args(CostKind)}

# Dynamo needs one recompile to learn that a size or a number is dynamic.
EXPECTED_RECOMPILES = 1
# The exceptions that settings such as `error_on_recompile` raise on a recompile.
RECOMPILE_ERRORS = ("RecompileError", "FailOnCacheLimitHit", "FailOnRecompileLimitHit")
COUNTERS = "torch._dynamo.utils.counters"
RESULT = r"(?:result|output|value|answer|number|numeric|grad|gradient|shape|dtype|stride|loss|image)s?"
SEVERAL_GRAPHS = r"\b(?:as|into|in|counts?|gets?|gives|produces) (?:two|three|[2-9]|several) (?:sub)?graphs"
# Matches after a verb that has no object: "it freezes on ...", but not "it freezes constants".
NO_OBJECT = (
    r"(?= ?(?:[^\w `'\"-]|$)| (?:at|on|in|when|while|during|after|before|for|forever|with|without|if|and"
    r"|under|until|from|here|there|\w{1,20}ly|(?:my|the) (?:machine|computer|system|process))\b)"
)


class Symptom(NamedTuple):
    """One run's evidence of a failure that raises no exception, such as a hang or a recompile."""

    evidence: str  # a description for the comment
    aspect: str | None = None  # distinguishes two failures of the same kind
    incidental: bool = False  # the run still counts as a pass, unless this is the reported bug
    event: CompileEvent | None = None


@dataclass(frozen=True)
class FailureKind:
    title: str  # the name on the dashboard
    verb: str  # the verb in the verdict, as in "Hangs in Dynamo"
    label: str | None = None  # the issue label
    keywords: str | None = None  # a regex for how reporters describe it, in lower case
    # Finds it in the eager and compiled runs, and is called only if the reporter complains of this kind. None
    # for the kinds that always count as failures, which workers/verdict/failure.py finds.
    detect: Callable[[Run, Run], list[Symptom]] | None = None
    baseline_runs: int = 8  # this many runs must all fail for the failure to count as deterministic
    assertion: str | None = None  # the check to add to a generated test, if this kind raises no exception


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
    # Even one recompile counts with dynamic=True, which should need none, or if there were only two calls.
    is_all_it_can_show = compiled.recompiles and (compiled.dynamic or compiled.calls == 2)
    return [Symptom(evidence, "once", incidental=True, event=event)] if is_all_it_can_show else []


def _graph_breaks(eager: Run, compiled: Run) -> list[Symptom]:
    events = {event.reason: event for event in reversed(compiled.events)}
    return [
        Symptom(f"Graph break: {reason}", reason, event=events.get(reason))
        for reason in compiled.graph_breaks
    ]


# Keywords are matched in this order, so "wrong results after a graph break" is a wrong result.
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
        baseline_runs=3,  # each run takes the whole time limit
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
        keywords=r"\bre-?compil|cache[_ ]size[_ ]limit|compiles? (?:again|twice)|guard failure"
        r"|(?:always|over|unnecessarily|needlessly)[ -]?speciali[sz]",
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
    # The keywords for these are in bot/reading/failure.py, and workers/verdict/costs.py judges them.
    "slow": FailureKind("Slow", "Runs slowly", label="slow"),
    "compile-time": FailureKind("Compile time", "Compiles slowly", label="compile time"),
    "memory": FailureKind("Memory", "Takes much memory", label="memory"),
}
