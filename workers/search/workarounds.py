"""Tries workarounds on a bad release: edits of the script, the catalogue, and `/triage try`."""

import ast
import difflib
import re
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from hashlib import sha256
from itertools import chain, islice
from typing import get_args

from repro_templates.harness.request import settings_code
from repro_templates.models.live_code import LiveCode
from repro_templates.parsing import parse_python
from workers import known
from workers.schema.observation import Run
from workers.schema.reasons import Reason
from workers.schema.triage import Cell, Job, Layer, NamedRemedy, Override, TryRequest, TryResult, Workaround
from workers.script import remedies
from workers.script.devices import move_to_cpu
from workers.script.editing import with_arguments
from workers.script.remedies import LineEdit
from workers.search.catalogue import FAILURES, GIVING_UP, NARROW, CatalogueEntry, keeping_out
from workers.search.confirm import settle, settled
from workers.search.executor import TrialExecutor
from workers.search.trials import VariantTrials
from workers.verdict.design import GUARDS_A_FLOAT
from workers.verdict.failure import Failure
from workers.verdict.gate import TiedReleases
from workers.verdict.same_failure import is_alike
from workers.verdict.witness import Fix, falls_back

MOST_FUNCTIONS = 3
# For a project's test, an argument is shown on this example, as it was given to every call of torch.compile.
ANY_CALL = "import torch\ncompiled = torch.compile(model)\n"
# The settings that capture data-dependent ops matter only where Dynamo has stopped at one, and said so.
DATA_DEPENDENT = re.compile(r"(?i)\bitem\b|tolist|scalar|data.?dependent|dynamic.?(?:output.)?shape")
# What shows, in the script or its error, that a setting has something to act on.
SIGNS = {
    "modules": r"\bnn\b|Module",
    "hooks": r"register_\w+_hook",
    "low precision": r"half|float16|float8|autocast",
    "autocast": r"autocast",
}
# Each is built for one release of torch, and no longer imports beside another.
TIED_TO_TORCH = ("torchvision", "torchaudio")


def tied_releases(job: Job, baseline: Cell, executor: TrialExecutor) -> TiedReleases:
    tied = [name for name in TIED_TO_TORCH if name in (*job.environment.packages, *baseline.companions)]
    return partial(executor.matching_releases, packages=tied)


def of_known_failure(failure: known.KnownFailure, cell: Cell, trials: VariantTrials) -> list[Fix]:
    """Try a known failure's remedies. Drop those that leave the bug, and mark undecided ones as untested."""
    found = []
    for remedy in failure.remedies:
        edited = remedy.applied_to(trials.variant.script)
        outcome = "other" if edited is None else settled(trials.edited(edited), cell, remedy.override)
        if edited is None or outcome == "other":
            found.append(Fix(untested(remedy)))
        elif outcome == "good":
            change = _change(trials.variant.script, edited)
            # A template's lines are of no use to the reporter.
            code = {"code": remedy.code.strip()} if trials.variant.template else {}
            found.append(Fix(untested(remedy).model_copy(update=change | code), remedy.override))
    return found


def untested(remedy: known.Remedy) -> Workaround:
    return Workaround(
        kind="remedy",
        remedy=NamedRemedy(name=remedy.name, title=remedy.title),
        code=remedy.code.strip(),
        verified=False,
        disables_compile=remedy.disables_compile,
    )


def in_place(
    cell: Cell, failure: Failure, layer: Layer | None, trials: VariantTrials, on_newest: Failure | None = None
) -> list[Fix]:
    """Return the cheapest cure on this release that keeps compiling, then the cheapest that gives it up.

    `on_newest` is the same failure on the newest release, whose message may name a setting that works here.
    """
    # If eager's backward fails too, a change could only delay the error.
    if trials.observe(cell).backward_fails:
        return []
    facts, run = _facts(cell, failure, trials), trials.observe(cell).compiled
    functions = (
        [] if "fullgraph" in facts or trials.variant.test else _functions(trials.variant.script, failure)
    )
    # With no layer known, any may be at fault, but not one that never runs.
    layers: set[str] = {layer} if layer else {"dynamo", "aot_autograd"}
    if not layer and (not run or not run.backends or "inductor" in run.backends):
        layers.add("inductor")

    def tried(entries: list[CatalogueEntry]) -> Iterator[Fix]:
        for entry in entries:
            can_matter = failure.kind in entry.kinds and entry.needs in facts and layers & set(entry.layers)
            if can_matter and _works_as_written(entry, cell, trials):
                yield _fix_for(entry, ANY_CALL if trials.variant.test else trials.variant.script)

    at_the_line, last_resorts = _line_edits(failure, trials.variant.script, facts, run)
    keeping = chain(
        _tried_edits(at_the_line, cell, trials),
        tried([*_named_by_torch(failure, on_newest), *NARROW]),
        tried(list(map(keeping_out, functions))),
        _tried_edits(last_resorts, cell, trials),
    )
    falling_back = []
    for fix in keeping:
        if not falls_back(trials.evidence([cell]), cell, fix.tried_as):
            return [fix, *islice(tried(GIVING_UP), 1)]
        falling_back.append(fix)
    return list(islice(chain(tried(GIVING_UP), falling_back), 1))


def _fix_for(entry: CatalogueEntry, script: str) -> Fix:
    printed = _printed(entry.override, script)
    workaround = Workaround(
        kind="override",
        override=entry.override,
        verified=False,  # that is for the gate to say
        disables_compile=entry.disables_compile,
        code=printed["code"],
        diff=None if script == ANY_CALL else printed.get("diff"),
    )
    return Fix(workaround, entry.override)


def _named_by_torch(failure: Failure, on_newest: Failure | None) -> list[CatalogueEntry]:
    """Return an entry for each setting that torch's own message suggests, here or on the newest release."""
    advice = [each.advice for each in (failure, on_newest) if each and each.advice]
    named = {name: value for each in advice for name, value in each.settings.items() if value is not None}
    return [
        CatalogueEntry(Override(settings={name: value}), get_args(Layer), (failure.kind,))
        for name, value in named.items()
    ]


def _line_edits(
    failure: Failure, script: str, facts: set[str | None], run: Run | None
) -> tuple[list[LineEdit], list[LineEdit]]:
    """Return the edits that deal with the failure's reason, and those that only run a line in eager."""
    error, event = failure.error, failure.event
    edits: list[LineEdit] = list(remedies.for_the_wrapper(script)) if failure.on_the_wrapper else []
    if error and "ConstraintViolationError" in (*error.chain, *error.causes):
        edits += remedies.for_marked_dimensions(script)
    if event and event.kind == "recompile" and GUARDS_A_FLOAT.search(event.reason):
        edits += remedies.for_a_guarded_float(script, event.reason)
    is_traced = (
        failure.kind in ("error", "graph-break") and failure.place and failure.place.package != "torch"
    )
    failing_line = None
    if is_traced:
        failing_line = error.user_line if error else event.line if event else None
    if failing_line:
        edits += remedies.for_logging(script, failing_line)
    if not run or failure.kind not in FAILURES or "fullgraph" in facts:
        return edits, []
    return edits, list(remedies.lines_in_eager(script, failing_line, run.traced_functions))


def _tried_edits(edits: list[LineEdit], cell: Cell, trials: VariantTrials) -> Iterator[Fix]:
    script = trials.variant.script
    for number, edit in enumerate(edits, start=1):
        is_ambiguous = sum(each.title == edit.title for each in edits) > 1
        override = Override(edit=edit.title.replace("`", "") + (f" ({number})" if is_ambiguous else ""))
        if edit.script != script and settled(trials.edited(edit.script), cell, override) == "good":
            remedy, change = NamedRemedy(name=edit.name, title=edit.title), _change(script, edit.script)
            workaround = Workaround(
                kind="remedy", remedy=remedy, verified=False, code=change["code"], diff=change["diff"]
            )
            yield Fix(workaround, override)


def _facts(cell: Cell, failure: Failure, trials: VariantTrials) -> set[str | None]:
    """Return the facts that hold of this run, such as `fullgraph`. Entries that need others are skipped."""
    observation = trials.observe(cell)
    run = observation.compiled or Run(ended="crashed")
    text = f"{trials.variant.script}\n{failure.evidence}"
    is_unrecorded = run.ended == "crashed" or observation.test is not None
    is_opaque = is_unrecorded or len(cell.packages) > 1 or bool(cell.companions)
    refusals = "\n".join([*run.graph_breaks, failure.error.message if failure.error else ""])
    may_be_symbolic = run.calls != 1 or run.graphs > 1 or run.dynamic or "dynamic" in text
    cudagraphs = run.cudagraphs and cell.device == "cuda"
    holding = {
        "fullgraph": run.fullgraph,
        "mode": cudagraphs or run.autotunes,
        "cudagraphs and autotuning": cudagraphs and run.autotunes,
        "numpy": any(effect.aspect == "generator" for effect in observation.side_effects),
        "symbolic shapes": is_unrecorded or may_be_symbolic,
        "data-dependent": is_unrecorded or DATA_DEPENDENT.search(refusals),
        **{fact: is_opaque or re.search(pattern, text) for fact, pattern in SIGNS.items()},
    }
    return {None, cell.device, *(fact for fact, holds in holding.items() if holds)}


def _works_as_written(remedy: CatalogueEntry, cell: Cell, trials: VariantTrials) -> bool:
    """Tell whether the change cures the script. An argument doesn't count if only a library could pass it."""
    if trials.variant.test:  # the project's files are its own to change
        return settled(trials, cell, remedy.override) == "good"
    script, arguments = trials.variant.script, remedy.override.arguments
    if arguments and with_arguments(script, arguments) == script:
        return False
    run = trials.observe(cell, remedy.override).compiled
    # A stand-in's own backend is forced too, and the comment says so.
    is_forced = run and run.forced and not (trials.variant.backend and "backend" not in arguments)
    return not is_forced and settled(trials, cell, remedy.override) == "good"


def _printed(override: Override, script: str) -> dict[str, str]:
    """Return the code, and any diff, with which the comment shows an override."""
    if override.settings:
        return {"code": settings_code(override.settings)}
    if override.arguments:
        return _change(script, with_arguments(script, override.arguments))
    function = next(
        definition for definition in _definitions(script) if definition.name == override.uncompiled
    )
    heading = f"def {function.name}({ast.unparse(function.args)}):"
    return {"code": f"import torch._dynamo\n\n\n@torch._dynamo.disable\n{heading}\n    ...  # as it is"}


def _change(script: str, edited: str) -> dict[str, str]:
    """Return an edit as a diff, and as the changed statements in full."""
    old, new = script.split("\n"), edited.split("\n")
    opcodes = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    changed = {
        line for change, _, _, start, end in opcodes if change != "equal" for line in range(start, end)
    }
    simple = [
        node
        for node in ast.walk(parse_python(edited))
        if isinstance(node, ast.stmt) and not hasattr(node, "body")
    ]
    spans = [set(range(node.lineno - 1, node.end_lineno or node.lineno)) for node in simple]
    shown = sorted(changed.union(*(span for span in spans if span & changed)))
    diff = list(difflib.unified_diff(old, new, lineterm="", n=1))[2:]
    return {
        "code": textwrap.dedent("\n".join(new[line] for line in shown)).strip("\n"),
        "diff": "\n".join(diff),
    }


def _definitions(script: str) -> list[ast.FunctionDef]:
    return [node for node in LiveCode(script).nodes if isinstance(node, ast.FunctionDef)]


def _functions(script: str, failure: Failure) -> list[str]:
    """Return the functions to try under `torch._dynamo.disable`, the failing one first.

    The outermost is left out, as nothing would be compiled without it.
    """
    defined = sorted(_definitions(script), key=lambda function: function.lineno)
    names = [function.name for function in defined]
    called = {
        getattr(node.func, "id", None) or getattr(node.func, "attr", None)
        for function in defined
        for node in ast.walk(function)
        if isinstance(node, ast.Call)
    }
    failing = failure.error.user_function if failure.error else None
    inner = [name for name in names if name in called and names.count(name) == 1 and name.isascii()]
    if failure.error and failure.error.has_traced_line and failure.error.script_lines:
        lines = failure.error.script_lines
        on_the_stack = [
            each for each in defined if any(each.lineno <= line <= (each.end_lineno or 0) for line in lines)
        ]
        inner = [name for name in inner if name in {each.name for each in on_the_stack}]
    inner = [name for name in inner if name == failing or not name.startswith("__")]
    return sorted(inner, key=lambda name: name != failing)[:MOST_FUNCTIONS]


def answer(
    attempts: list[TryRequest], cell: Cell, failure: Failure, trials: VariantTrials
) -> list[TryResult]:
    """Run each `/triage try` in the cell where the script fails, and return the results."""
    answers = []
    for attempt in attempts:
        tried, override = _changed(attempt, failure, trials)
        outcome, why = settle(tried, cell, override)
        answers.append(TryResult(attempt=attempt, outcome=outcome, why=why))
    return answers


def unanswered(attempts: list[TryRequest]) -> list[TryResult]:
    return [
        TryResult(attempt=attempt, outcome="other", why=Reason("nothing-to-compare")) for attempt in attempts
    ]


def _changed(
    attempt: TryRequest, failure: Failure, trials: VariantTrials
) -> tuple[VariantTrials, Override | None]:
    """Return the trials and the override with which to run a `/triage try`."""
    if attempt.script is None:
        return trials, attempt.override
    script = move_to_cpu(attempt.script)[0] if trials.variant.lacks_gpu else attempt.script
    override = attempt.override or Override()
    name = ", ".join(
        filter(None, [f"the changed script {sha256(script.encode()).hexdigest()[:7]}", str(override)])
    )
    judge = replace(trials.judge, is_the_bug=partial(is_alike, failure))
    return replace(trials.edited(script), judge=judge), override.model_copy(update={"edit": name})
