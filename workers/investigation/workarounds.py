"""Tries the catalogue on a bad release. Only what passed is offered."""

from workers.investigation.catalogue import ALLOW_GRAPH_BREAKS, CATALOGUE, Remedy
from workers.investigation.trials import Trials
from workers.messages import Cell, Kind, Layer, Workaround


def other_release(package: str, verb: str, version: str) -> Workaround:
    title = f"{verb} to {package} {version}"
    return Workaround(
        title=title, code=f"pip install {package}=={version}", verified=True, verified_on=version
    )


def in_place(cell: Cell, package: str, kind: Kind, layer: Layer | None, trials: Trials) -> list[Workaround]:
    """The cheapest remedy that keeps compiling, then the cheapest that gives it up."""
    run = trials.observe(cell).compiled
    fitting = [
        remedy
        for remedy in CATALOGUE
        if kind in remedy.kinds
        and (layer is None or layer in remedy.layers)
        and (remedy is not ALLOW_GRAPH_BREAKS or (run and run.fullgraph))
    ]
    found = []
    for gives_up in (False, True):
        remedies = (remedy for remedy in fitting if remedy.disables_compile == gives_up)
        if cure := next((each for each in remedies if trials.outcome(cell, each.override) == "good"), None):
            found.append(_verified(cure, cell.packages[package]))
    return found


def _verified(remedy: Remedy, version: str) -> Workaround:
    return Workaround(
        title=remedy.title,
        code=remedy.code,
        verified=True,
        disables_compile=remedy.disables_compile,
        verified_on=version,
    )
