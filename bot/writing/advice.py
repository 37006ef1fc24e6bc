"""Words the explanations and the advice in a verdict: for passes, intended behaviour and workarounds."""

from bot.reading.report import Report
from bot.writing.history import baseline_trials
from bot.writing.markdown import span
from workers.schema.observation import Observation, TracedLine
from workers.schema.triage import Findings, Workaround
from workers.verdict.design import GUARDS_A_FLOAT, TRADE_OFFS

AGREEMENTS = {"identical": "the results match eager", "rounding": "the results match eager, but for rounding"}
CODE_LENGTH, REASON_LENGTH = 100, 300
EXPECTED = "**Expected behaviour**"
KEEPING_CASTS = (
    " Inductor skips casts to low precision, unless `torch._inductor.config.emulate_precision_casts = True` "
    "(untested here)."
)


def errors_against_float64(seen: Observation) -> str:
    """Return a sentence, after a space, on how far eager and compiled are from a float64 run, or ''."""
    comparison = seen.comparison
    if not comparison or comparison.eager_error is None or comparison.compiled_error is None:
        return ""
    eager = f"off by up to {comparison.eager_error:.3g}" if comparison.eager_error else "exact"
    return f" Against float64, eager is {eager} and compiled is off by up to {comparison.compiled_error:.3g}."


def how_results_differ(seen: Observation) -> str:
    """Return a sentence, after a space, on how a wrong result differs from eager's, or ''."""
    if seen.comparison and seen.comparison.result == "different":
        return errors_against_float64(seen) or _difference(seen.comparison.detail)
    printed = (effect.detail for effect in seen.side_effects if effect.aspect == "prints")
    return _difference(next(printed, ""))


def _difference(detail: str) -> str:
    line = detail.strip().partition("\n")[0]
    return f" What differs: {span(line, REASON_LENGTH)}." if line else ""


def not_reproduced_details(report: Report, findings: Findings) -> tuple[str, str]:
    """Return the end of a 'Not reproduced' headline (how well the results match eager), and the advice."""
    runs = sum(trial.outcome == "good" for trial in baseline_trials(findings))
    seen = _first_observation(findings)
    agreement = AGREEMENTS.get(seen.comparison.result if seen.comparison else "", "the script passes")
    return f" in {runs} runs: {agreement}.{errors_against_float64(seen)}", _advice_after_pass(report, seen)


def _first_observation(findings: Findings) -> Observation:
    return next((trial.observation for trial in baseline_trials(findings)), Observation())


def _advice_after_pass(report: Report, seen: Observation) -> str:
    # The plain run removes only torch.compile, so it shows nothing about a script that also exports.
    traces = seen.compiled and seen.compiled.traces
    prints_alike = seen.passes_unwrapped and not (seen.prints_differ or traces)
    if prints_alike and report.failure and report.failure.kind == "wrong-result":
        return (
            "The script prints the same with torch.compile taken out. If that still looks wrong, "
            "look for random numbers, or for state that changes between calls."
        )
    if report.environment.python and report.environment.os:
        return "If it still fails for you, please add what differs from this script, and the whole output."
    return "If it still fails for you, please add the output of `python -m torch.utils.collect_env`."


def design_headline(findings: Findings) -> str:
    """Return the headline for a failure that torch intends, or for code that it doesn't support yet."""
    assert findings.design
    words = span(findings.design.words or "", REASON_LENGTH)
    says = f" torch says: {words}." if words else ""
    guard = f" ({words})" if words else ""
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
            return f"{EXPECTED}: a graph is specialised to its inputs, and the script varies them{guard}."
        case "size 0 or 1":
            return f"{EXPECTED}: a size of 0 or 1 gets a graph of its own, even with `dynamic=True`{guard}."
        case "default":
            return f"{EXPECTED}: {possible_intent(findings)}"
        case _:
            return f"{EXPECTED}: this is a stated limit of torch.compile.{says}"


def possible_intent(findings: Findings) -> str:
    """Return what torch says or does that makes a failure look intended, as a sentence."""
    assert findings.design
    words = findings.design.words or ""
    if findings.design.kind == "new default":
        return "torch.export is no longer strict by default, and with `strict=False` it failed before too."
    if not words:  # they are removed along with the text
        return "torch states this limit."
    if findings.design.kind == "default":
        return f"by default torch.compile {TRADE_OFFS[words]}."
    return f"torch {'warns' if findings.design.kind == 'warning' else 'says'}: {span(words, REASON_LENGTH)}."


def harmless_difference_lines(findings: Findings) -> tuple[str, str]:
    """Return the headline and advice when results differ from eager only by rounding or random numbers."""
    assert findings.design and findings.baseline
    if findings.design.kind == "random numbers":
        return (
            f"{EXPECTED}: Inductor draws other random numbers than eager, also from the same seed. "
            f"Seen on {findings.baseline}.",
            "**What to write instead** (verified): `torch._inductor.config.fallback_random = True`. "
            "It then draws the same, and the results agree.",
        )
    return (
        f"{EXPECTED}: compiled code rounds differently from eager, and the difference is no more than that."
        f"{errors_against_float64(_first_observation(findings))} Seen on {findings.baseline}.",
        "**What to write instead**: compare both with a float64 run, or allow for the dtype's rounding."
        + (KEEPING_CASTS if _may_skip_casts(findings) else ""),
    )


def _may_skip_casts(findings: Findings) -> bool:
    """Tell whether Inductor is far more exact than eager, in a script that uses low precision."""
    seen, script = _first_observation(findings), findings.script or ""
    if not (seen.comparison and seen.compiled and "inductor" in seen.compiled.backends):
        return False
    is_more_exact = (seen.comparison.eager_error or 0) > 10 * (seen.comparison.compiled_error or 0)
    return is_more_exact and ("float16" in script or "half" in script)


def with_traced_line(findings: Findings, symptom: str) -> str:
    """Add torch's reason, and the line that Dynamo was tracing if known, to a symptom: 'Fails in Dynamo.'"""
    traced, says = findings.traced, span(findings.torch_says or "", REASON_LENGTH)
    if not traced:
        return f"{symptom} The error: {says}." if says and findings.kind == "error" else symptom
    if findings.kind == "recompile" and GUARDS_A_FLOAT.search(findings.torch_says or ""):
        sentence = f"{_reads_a_float(traced)} ({says})."
        return sentence if traced.package else _capitalised(sentence)  # a package's name keeps its case
    reason = f": {says}." if says else "."
    if traced.package:
        return f"The code is {_function(traced)}, at {span(traced.code, CODE_LENGTH)}{reason} {symptom}"
    return f"{symptom} The line is {span(traced.code, CODE_LENGTH)}{reason}"


def _reads_a_float(traced: TracedLine | None) -> str:
    reader = _function(traced) if traced and traced.package else "the compiled code"
    return f"{reader} reads a Python float, so each new value recompiles"


def _place(traced: TracedLine | None) -> str:
    if traced is None:
        return ""
    return span(traced.code, CODE_LENGTH) + (f" in {_function(traced)}" if traced.package else "")


def _function(traced: TracedLine) -> str:
    """Name the traced function with its package, such as "peft's `Linear.forward`"."""
    name = traced.package or ""
    # The name comes from the sandbox. Its schema allows only letters, digits and underscores.
    package = name if name.isalnum() else span(name)
    possessive = "'" if name.endswith("s") else "'s"
    return f"{package}{possessive} {span(traced.function, CODE_LENGTH)}"


def workaround_title(workaround: Workaround) -> str:
    """Name a workaround in Markdown that fits in mid-sentence, such as 'upgrade to torch 2.8.0'."""
    if workaround.remedy:
        return workaround.remedy.title
    override = workaround.override
    if not override:
        libraries = ", with the libraries of its date" if workaround.with_libraries else ""
        return f"{workaround.kind} to {workaround.package} {workaround.verified_on}{libraries}"
    if override.uncompiled:
        return f"keep `{override.uncompiled}` out of the graph"
    if override.settings:
        return f"set `{str(override).replace('=', ' = ')}`"
    return f"pass `{override}`"


def workaround_heading(workaround: Workaround) -> str:
    return _capitalised(workaround_title(workaround))


def workaround_status(workaround: Workaround) -> str:
    if workaround.verified:
        return f"verified on {workaround.package} {workaround.verified_on}"
    if workaround.withdrawn_in:
        return f"withdrawn: it no longer works on {workaround.withdrawn_in}"
    return "untested"


def _capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]  # str.capitalize would put the rest in lower case
