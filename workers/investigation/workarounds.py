"""Tries the catalogue on a bad release. Only what passed is offered."""

import ast

from workers.failure import Failure
from workers.investigation.catalogue import GIVING_UP, NARROW, Remedy, keeping_out
from workers.investigation.trials import Trials
from workers.messages import Cell, Layer, Workaround

MOST_FUNCTIONS = 3


def ranked(
    package: str, later: str | None, earlier: str | None, in_place: list[Workaround]
) -> list[Workaround]:
    """By what they cost the user: the nearest good release, then those on the bad one in their order."""
    moves = [("upgrade", later), ("downgrade", earlier)]
    releases = [
        Workaround(
            title=f"{verb} to {package} {version}",
            code=f"pip install {package}=={version}",
            verified=True,
            verified_on=version,
        )
        for verb, version in moves
        if version and "+" not in version  # a local build is on no index
    ]
    return sorted([*releases[:1], *in_place, *releases[1:]], key=lambda each: each.disables_compile)


def in_place(
    cell: Cell, version: str, failure: Failure, layer: Layer | None, trials: Trials
) -> list[Workaround]:
    """The cheapest remedy that keeps compiling, then the cheapest that gives it up."""
    run = trials.observe(cell).compiled
    facts: set[str | None] = {None, cell.device}
    facts |= {"fullgraph"} if run and run.fullgraph else set()
    facts |= {"cudagraphs"} if run and run.cudagraphs and cell.device == "cuda" else set()
    functions = [] if "fullgraph" in facts else _functions(trials.script, failure)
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
        if cure := next((each for each in fitting if trials.outcome(cell, each.override) == "good"), None):
            found.append(_verified(cure, version))
    return found


def _functions(script: str, failure: Failure) -> list[str]:
    """The script's inner functions, the failing one first. With the outermost out, nothing would compile."""
    defined = [node for node in ast.walk(ast.parse(script)) if isinstance(node, ast.FunctionDef)]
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


def _verified(remedy: Remedy, version: str) -> Workaround:
    return Workaround(
        title=remedy.title,
        code=remedy.code,
        verified=True,
        disables_compile=remedy.disables_compile,
        verified_on=version,
    )
