"""All that follows once the failure has been seen: its releases, its place and its cures."""

from collections.abc import Callable
from functools import partial
from typing import Any

from workers import known
from workers.failure import Failure, same_bug
from workers.investigation import blame, workarounds
from workers.investigation.boundaries import Boundary, Line
from workers.investigation.judging import Judge
from workers.investigation.locate import OWN_BACKEND, Place, locate
from workers.investigation.plan import Plan
from workers.investigation.reproduce import Baseline
from workers.investigation.trials import Trials
from workers.messages import Cell, Findings, History, Workaround

FLAKY_RUNS = 6
CURES = "layer and workarounds"


def examine(baseline: Baseline, plan: Plan, trials: Trials) -> Findings:
    failure, template = baseline.failure, trials.form.template
    if not trials.judge.of_setup:
        trials.judge = Judge(failure.kind, partial(same_bug, failure))
    suspects, bystanders = blame.suspects(plan, failure, trials)
    cell = _with_widest_python(baseline.cell, suspects, plan, trials)
    trials.failed_in_dynamo = cell if failure.error and failure.error.stage == "dynamo" else None
    line_of = partial(line_for, plan, cell, failure, trials)
    diagnosed = template or known.behind(failure, trials.form.script)
    findings = Findings(
        status="known-failure" if template else "reproduced",
        kind=failure.kind,
        baseline=cell,
        evidence=failure.evidence,
        known=template.diagnosis if template else None,
    )

    lines = [line_of(package) for package in suspects or [plan.package]]
    searched = _search(
        lines if suspects else [], {CURES: partial(_cures, cell, failure, diagnosed, trials)}, trials
    )
    place, cures = searched.pop(CURES)
    if not any(boundary.edge.good for boundary in searched.values()):
        more = list(filter(blame.makes_a_difference, map(line_of, bystanders)))
        lines += more
        searched |= _search(more, {}, trials)
    if not _is_steady(list(searched.values()), lines[0]):
        # Where repeats disagree, no single pass is evidence: not of a boundary, a layer or a cure.
        outcomes = [trials.outcome(cell, repeat=repeat) for repeat in range(FLAKY_RUNS)]
        return findings.model_copy(update={"failure_rate": (outcomes.count("bad"), FLAKY_RUNS)})

    # If a known failure's remedies were all in vain, its cause is not this one's.
    if diagnosed and any(cure.title in diagnosed.diagnosis.remedies for cure in cures):
        findings = findings.model_copy(update={"known": diagnosed.diagnosis})
    histories = blame.by_blame([_history(line, searched) for line in lines], plan)
    blame.fill_grid(histories, cell, trials)
    return findings.model_copy(
        update={
            **dict(histories[0]),
            "others": histories[1:],
            "layer": place.layer,
            "place": place.part,
            "culprit": place.culprit,
            "workarounds": workarounds.ranked(histories, cell, cures),
        }
    )


def line_for(plan: Plan, cell: Cell, failure: Failure, trials: Trials, package: str) -> Line:
    libraries = [name for name in failure.error.libraries if name != "torch"] if failure.error else []
    confirmations = 3 if failure.may_be_chance and not trials.judge.of_setup else 1
    return Line(plan.varying(package, cell), cell, trials, confirmations, libraries[:1] == [package])


def _steps(line: Line) -> tuple[str, str]:
    return f"earlier releases of {line.plan.package}", f"later releases of {line.plan.package}"


def _search(lines: list[Line], beside: dict[str, Callable[[], Any]], trials: Trials) -> dict[str, Any]:
    steps: dict[str, Callable[[], Any]] = {}
    for line in lines:
        steps |= zip(_steps(line), (line.earlier, line.later), strict=True)
    return trials.ledger.side_by_side(steps | beside)


def _history(line: Line, searched: dict[str, Boundary]) -> History:
    earlier, later = _steps(line)
    if earlier in searched:
        return line.history(searched[earlier], searched[later])
    return History(package=line.plan.package, releases=[line.origin], cells=[line.baseline])


def _is_steady(boundaries: list[Boundary], line: Line) -> bool:
    # A bad side that has been repeated already shows that the bug is steady.
    repeated = any(boundary.edge.good for boundary in boundaries)
    return all(boundary.steady for boundary in boundaries) and (repeated or line.repeats(line.origin))


def _cures(
    cell: Cell, failure: Failure, diagnosed: known.KnownFailure | None, trials: Trials
) -> tuple[Place, list[Workaround]]:
    remedies = workarounds.of_known_failure(diagnosed, cell, trials) if diagnosed else []
    if trials.judge.of_setup:
        return Place(None), remedies
    place = locate(cell, trials)
    # No setting of torch's mends a script's own backend, and a template's functions aren't the reporter's.
    if place.part == OWN_BACKEND or trials.form.template:
        return place, remedies
    # A known failure's remedy may be the catalogue's in other words.
    told = " ".join(f"{each.title} {each.code}" for each in remedies).replace(" = ", "=")
    settings = workarounds.in_place(cell, failure, place.layer, trials)
    return place, remedies + [
        each for each in settings if each.title.split("`")[1].replace(" = ", "=") not in told
    ]


def _with_widest_python(cell: Cell, packages: list[str], plan: Plan, trials: Trials) -> Cell:
    """One Python serves the whole search. The reporter's gives way to one that runs more of the matrix."""
    plans = [plan.varying(package, cell) for package in packages]
    python = max(
        plan.pythons_for(cell.packages[plan.package]),
        key=lambda python: sorted(p.reach(python) for p in plans),
    )
    wider = cell.model_copy(update={"python": python})
    return wider if trials.outcome(wider) == "bad" else cell
