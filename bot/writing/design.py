"""The words for whose code fails, and for behaviour that torch intends."""

from bot.writing.advice import errors_against_float64
from bot.writing.history import trials_in
from bot.writing.markdown import span
from workers.schema.observation import TracedLine
from workers.schema.triage import Findings
from workers.verdict.design import GUARDS_A_FLOAT, TRADE_OFFS

CODE_LENGTH, REASON_LENGTH = 100, 300
EXPECTED = "**Expected behaviour**"


def design_headline(findings: Findings) -> str:
    assert findings.design
    words = span(findings.design.words or "", REASON_LENGTH)
    says, guard = (f" torch says: {words}.", f" ({words})") if words else ("", "")
    place = _place(findings.traced) or "this code"
    match findings.design.kind:
        case "not supported yet":
            return f"**Not supported yet**: Dynamo can't trace {place}.{says}"
        case "refusal" if findings.kind == "graph-break":
            return f"{EXPECTED}: {place} breaks the graph.{says}"
        case "refusal":
            return f"{EXPECTED}: {place} can't be part of one whole graph.{says}"
        case "fixed dimension":
            return f"{EXPECTED}: a dimension is declared dynamic, but at another size even eager fails."
        case "faulty backward":
            return f"{EXPECTED}: the script's own `backward` is traced early, and {place} fails in eager too."
        case "guarded float":
            return f"{EXPECTED}: {_reads_a_float(findings.traced)}{guard}."
        case "guard":
            return f"{EXPECTED}: a graph holds for one kind of input, and the script changes that{guard}."
        case "default":
            return f"{EXPECTED}: by default torch.compile {TRADE_OFFS[findings.design.words or '']}."
        case _:
            return f"{EXPECTED}: this is a stated limit of torch.compile.{says}"


def explained_pass(findings: Findings) -> tuple[str, str]:
    """Return the two lines for a script that complains although its results are right."""
    assert findings.design and findings.baseline
    if findings.design.kind == "random numbers":
        return (
            f"{EXPECTED}: Inductor draws other random numbers than eager, also from the same seed. "
            f"Seen on {findings.baseline}.",
            "**What to write instead** (verified): `torch._inductor.config.fallback_random = True`. "
            "It then draws the same, and the results agree.",
        )
    errors = "".join(
        errors_against_float64(trial.observation) for trial in trials_in(findings.baseline, findings)[:1]
    )
    return (
        f"{EXPECTED}: compiled code rounds differently from eager, and the difference is no more than that."
        f"{errors} Seen on {findings.baseline}.",
        "**What to write instead**: hold each against a float64 run, or allow for the dtype's rounding.",
    )


def whose_code(findings: Findings, symptom: str) -> str:
    """Add the innermost traced line and torch's reason to a symptom such as "Fails in Dynamo."."""
    traced, says = findings.traced, span(findings.torch_says or "", REASON_LENGTH)
    if not traced:
        return f"{symptom} The error: {says}." if says and findings.kind == "error" else symptom
    if findings.kind == "recompile" and GUARDS_A_FLOAT.search(findings.torch_says or ""):
        sentence = _reads_a_float(traced)
        return f"{sentence if traced.package else sentence[0].upper() + sentence[1:]} ({says})."
    reason = f": {says}." if says else "."
    if traced.package:
        return f"The code is {_owner(traced)}, at {span(traced.code, CODE_LENGTH)}{reason} {symptom}"
    return f"{symptom} The line is {span(traced.code, CODE_LENGTH)}{reason}"


def _reads_a_float(traced: TracedLine | None) -> str:
    reader = _owner(traced) if traced and traced.package else "the compiled code"
    return f"{reader} reads a Python float, so each new value recompiles"


def _place(traced: TracedLine | None) -> str:
    if traced is None:
        return ""
    return span(traced.code, CODE_LENGTH) + (f" in {_owner(traced)}" if traced.package else "")


def _owner(traced: TracedLine) -> str:
    """A package's name comes from the sandbox, but can hold only letters, digits and underscores."""
    name = traced.package or ""
    named = name if name.isalnum() else span(name)
    ending = "'" if name.endswith("s") else "'s"
    return f"{named}{ending} {span(traced.function, CODE_LENGTH)}"
