"""Tries the catalogue on a bad release. Only what passed is offered."""

import ast
import difflib
import textwrap
from collections.abc import Callable
from functools import partial

from repro_templates.harness.request import settings_code
from repro_templates.models.live_code import LiveCode
from workers import known
from workers.schema.observation import Observation
from workers.schema.triage import Cell, History, Job, Layer, NamedRemedy, Override, Workaround
from workers.script.arguments import with_arguments
from workers.search.catalogue import GIVING_UP, NARROW, CatalogueEntry, keeping_out
from workers.search.confirm import settled
from workers.search.executor import TrialExecutor
from workers.search.trials import VariantTrials
from workers.verdict.failure import Failure

MOST_FUNCTIONS = 3
# Each is built for one release of torch, and no longer imports beside another.
TIED_TO_TORCH = ("torchvision", "torchaudio")


def ranked(
    histories: list[History],
    baseline: Cell,
    on_the_baseline: list[Workaround],
    job: Job,
    executor: TrialExecutor,
) -> list[Workaround]:
    """By what they cost the user: the nearest good release, then those on the bad one in their order."""
    package = histories[0].package or ""
    stays = {"package": package, "verified_on": baseline.packages[package]}
    in_place = [
        workaround.model_copy(update=stays) if workaround.verified else workaround
        for workaround in on_the_baseline
    ]
    moves = [(history, history.next_good) for history in histories]
    moves += [(history, history.last_good) for history in histories]
    tied = [name for name in TIED_TO_TORCH if name in (*job.environment.packages, *baseline.companions)]
    releases = [
        _move(history, version, baseline, partial(executor.matching_releases, packages=tied))
        for history, version in moves
        if version and "+" not in version  # a local build is on no index
    ]
    return sorted(
        [*releases[:1], *in_place, *releases[1:]],
        key=lambda workaround: (not workaround.verified, workaround.disables_compile),
    )


def _move(
    history: History, version: str, baseline: Cell, tied_to: Callable[[Cell], dict[str, str]]
) -> Workaround:
    package = history.package or ""
    cell = next(cell for cell in history.cells if cell.packages[package] == version)
    along = {name: release for name, release in cell.packages.items() if release != baseline.packages[name]}
    pins = {package: version} | along
    with_libraries = len(pins) > 1
    pins |= tied_to(cell) if "torch" in pins else {}
    return Workaround(
        kind="upgrade" if version == history.next_good else "downgrade",
        with_libraries=with_libraries,
        code=f"pip install {' '.join(f'{name}=={release}' for name, release in pins.items())}",
        verified=True,
        package=package,
        verified_on=version,
    )


def of_known_failure(failure: known.KnownFailure, cell: Cell, trials: VariantTrials) -> list[Workaround]:
    """Its remedies, without those that were tried in vain. One that doesn't fit the script is untested."""
    found = []
    for remedy in failure.remedies:
        edited = remedy.applied_to(trials.form.script)
        if edited is None:
            found.append(untested(remedy))
        elif settled(trials.edited(edited), cell, remedy.override) == "good":
            change = _change(trials.form.script, edited)
            # A template's lines are of no use to the reporter.
            code = {"code": remedy.code.strip()} if trials.form.template else {}
            found.append(untested(remedy).model_copy(update={"verified": True, **change, **code}))
    return found


def untested(remedy: known.Remedy) -> Workaround:
    return Workaround(
        kind="remedy",
        remedy=NamedRemedy(name=remedy.name, title=remedy.title),
        code=remedy.code.strip(),
        verified=False,
        disables_compile=remedy.disables_compile,
    )


def in_place(cell: Cell, failure: Failure, layer: Layer | None, trials: VariantTrials) -> list[Workaround]:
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
            found.append(
                Workaround(
                    kind="override",
                    override=fix.override,
                    verified=True,
                    disables_compile=fix.disables_compile,
                    code=printed["code"],
                    diff=printed.get("diff"),
                )
            )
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
