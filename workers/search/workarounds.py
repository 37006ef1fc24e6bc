"""Tries the catalogue on a bad release. Only what passed is offered."""

import ast
import difflib
import textwrap
from functools import partial

from repro_templates.harness.request import settings_code
from repro_templates.models.live_code import LiveCode
from workers import known
from workers.schema.observation import Observation
from workers.schema.triage import Cell, Job, Layer, NamedRemedy, Override, Workaround
from workers.script.arguments import with_arguments
from workers.search.catalogue import GIVING_UP, NARROW, CatalogueEntry, keeping_out
from workers.search.confirm import settled
from workers.search.executor import TrialExecutor
from workers.search.trials import VariantTrials
from workers.verdict.evidence import Fix
from workers.verdict.failure import Failure
from workers.verdict.releases import TiedReleases

MOST_FUNCTIONS = 3
# Each is built for one release of torch, and no longer imports beside another.
TIED_TO_TORCH = ("torchvision", "torchaudio")


def tied_releases(job: Job, baseline: Cell, executor: TrialExecutor) -> TiedReleases:
    tied = [name for name in TIED_TO_TORCH if name in (*job.environment.packages, *baseline.companions)]
    return partial(executor.matching_releases, packages=tied)


def of_known_failure(failure: known.KnownFailure, cell: Cell, trials: VariantTrials) -> list[Fix]:
    """Its remedies, without those that were tried in vain. One that doesn't fit the script is untested."""
    found = []
    for remedy in failure.remedies:
        edited = remedy.applied_to(trials.form.script)
        if edited is None:
            found.append(Fix(untested(remedy)))
        elif settled(trials.edited(edited), cell, remedy.override) == "good":
            change = _change(trials.form.script, edited)
            # A template's lines are of no use to the reporter.
            code = {"code": remedy.code.strip()} if trials.form.template else {}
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


def in_place(cell: Cell, failure: Failure, layer: Layer | None, trials: VariantTrials) -> list[Fix]:
    """The cheapest remedy that keeps compiling, then the cheapest that gives it up."""
    facts = _facts(cell, trials.observe(cell))
    run = trials.observe(cell).compiled
    functions = [] if "fullgraph" in facts else _functions(trials.form.script, failure)
    # With no layer known, any may be at fault, but not one that never runs.
    layers: set[str] = {layer} if layer else {"dynamo", "aot_autograd"}
    layers |= (
        {"inductor"} if not layer and (not run or not run.backends or "inductor" in run.backends) else set()
    )
    found = []
    for remedies in ([*NARROW, *map(keeping_out, functions)], GIVING_UP):
        fitting = (
            remedy
            for remedy in remedies
            if failure.kind in remedy.kinds and remedy.needs in facts and layers & set(remedy.layers)
        )
        if fix := next((entry for entry in fitting if _works_as_written(entry, cell, trials)), None):
            printed = _printed(fix.override, trials.form.script)
            workaround = Workaround(
                kind="override",
                override=fix.override,
                verified=False,  # that is for the gate to say
                disables_compile=fix.disables_compile,
                code=printed["code"],
                diff=printed.get("diff"),
            )
            found.append(Fix(workaround, fix.override))
    return found


def _facts(cell: Cell, observation: Observation) -> set[str | None]:
    """What a remedy may need."""
    run = observation.compiled
    cudagraphs = run and run.cudagraphs and cell.device == "cuda"
    holding = {
        "fullgraph": run and run.fullgraph,
        "mode": cudagraphs or (run and run.autotunes),
        "cudagraphs and autotuning": cudagraphs and run and run.autotunes,
        "numpy": any(effect.aspect == "generator" for effect in observation.side_effects),
    }
    return {None, cell.device, *(fact for fact, holds in holding.items() if holds)}


def _works_as_written(remedy: CatalogueEntry, cell: Cell, trials: VariantTrials) -> bool:
    """An argument is no fix where a library makes the call, and the harness had to force it."""
    script, arguments = trials.form.script, remedy.override.arguments
    if arguments and with_arguments(script, arguments) == script:
        return False
    run = trials.observe(cell, remedy.override).compiled
    # A stand-in's own backend is forced too, and the comment says so.
    is_forced = run and run.forced and not (trials.form.backend and "backend" not in arguments)
    return not is_forced and settled(trials, cell, remedy.override) == "good"


def _printed(override: Override, script: str) -> dict[str, str]:
    """The lines that its trials ran."""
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
    """The edit as a diff, and the whole statements that it leaves."""
    old, new = script.split("\n"), edited.split("\n")
    opcodes = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    changed = {
        line for change, _, _, start, end in opcodes if change != "equal" for line in range(start, end)
    }
    simple = [
        node
        for node in ast.walk(ast.parse(edited))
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
    """The script's inner functions, the failing one first. With the outermost out, nothing would compile."""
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
    return sorted(inner, key=lambda name: name != failing)[:MOST_FUNCTIONS]
