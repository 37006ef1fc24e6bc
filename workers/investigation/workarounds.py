"""Tries the catalogue on a bad release. Only what passed is offered."""

import ast

from workers import known
from workers.failure import Failure
from workers.investigation.catalogue import GIVING_UP, NARROW, keeping_out
from workers.investigation.trials import Trials
from workers.messages import Cell, History, Layer, Override, Workaround

MOST_FUNCTIONS = 3


def ranked(histories: list[History], baseline: Cell, on_the_baseline: list[Workaround]) -> list[Workaround]:
    """By what they cost the user: the nearest good release, then those on the bad one in their order."""
    package = histories[0].package or ""
    stays = {"package": package, "verified_on": baseline.packages[package]}
    in_place = [each.model_copy(update=stays) if each.verified else each for each in on_the_baseline]
    moves = [("upgrade", each, each.next_good) for each in histories]
    moves += [("downgrade", each, each.last_good) for each in histories]
    releases = [
        _move(verb, history, version, baseline)
        for verb, history, version in moves
        if version and "+" not in version  # a local build is on no index
    ]
    return sorted(
        [*releases[:1], *in_place, *releases[1:]], key=lambda each: (not each.verified, each.disables_compile)
    )


def _move(verb: str, history: History, version: str, baseline: Cell) -> Workaround:
    package = history.package or ""
    cell = next(each for each in history.cells if each.packages[package] == version)
    along = {name: each for name, each in cell.packages.items() if each != baseline.packages[name]}
    pins = {package: version} | along
    return Workaround(
        title=f"{verb} to {package} {version}" + (", with the libraries of its date" * (len(pins) > 1)),
        code=f"pip install {' '.join(f'{name}=={each}' for name, each in pins.items())}",
        verified=True,
        package=package,
        verified_on=version,
    )


def of_known_failure(failure: known.KnownFailure, cell: Cell, trials: Trials) -> list[Workaround]:
    """Its remedies, without those that were tried in vain. One that doesn't fit the script is untested."""
    found = []
    for remedy in failure.remedies:
        edited = remedy.applied_to(trials.form.script)
        if edited is None:
            found.append(untested(remedy))
        elif trials.edited(edited).outcome(cell, Override(edit=remedy.title.replace("`", ""))) == "good":
            found.append(untested(remedy).model_copy(update={"verified": True}))
    return found


def untested(remedy: known.Remedy) -> Workaround:
    return Workaround(
        title=remedy.title, code=remedy.code.strip(), verified=False, disables_compile=remedy.disables_compile
    )


def in_place(cell: Cell, failure: Failure, layer: Layer | None, trials: Trials) -> list[Workaround]:
    """The cheapest remedy that keeps compiling, then the cheapest that gives it up."""
    run = trials.observe(cell).compiled
    facts: set[str | None] = {None, cell.device}
    facts |= {"fullgraph"} if run and run.fullgraph else set()
    facts |= {"cudagraphs"} if run and run.cudagraphs and cell.device == "cuda" else set()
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
        if cure := next((each for each in fitting if trials.outcome(cell, each.override) == "good"), None):
            found.append(
                Workaround(
                    title=cure.title, code=cure.code, verified=True, disables_compile=cure.disables_compile
                )
            )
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
