"""What cured a likely duplicate, tried on this issue's script."""

from collections.abc import Iterable
from itertools import islice

from workers.follow_ups.likeness import are_alike
from workers.follow_ups.messages import Duplicate, Relative, Tried
from workers.investigation.catalogue import Remedy
from workers.investigation.confirming import settled
from workers.investigation.restoring import Repro
from workers.messages import Cell, Findings, Override

MOST_RELATIVES = 3
MOST_OVERRIDES = 3


def relatives_among(findings: Findings, earlier: Iterable[tuple[str, Findings]]) -> list[Relative]:
    alike = (_as_relative(source, each) for source, each in earlier if are_alike(findings, each))
    return list(islice(alike, MOST_RELATIVES))


def _as_relative(source: str, findings: Findings) -> Relative:
    """With its verified workarounds and its maintainers' successful tries, as far as they carry over."""
    offered = {each.title for each in findings.workarounds if each.verified}
    passed = [trial.override for trial in findings.trials if trial.override and trial.outcome == "good"]
    overrides = [each for each in passed if Remedy(each, ()).title in offered]
    overrides += [
        answer.attempt.override
        for answer in findings.answers
        if answer.outcome == "good" and answer.attempt.override and not answer.attempt.script
    ]
    portable = {str(each): each for each in overrides if each.arguments or each.settings}
    moves = [each for each in findings.workarounds if each.verified and each.code.startswith("pip ")]
    return Relative(
        source=source,
        overrides=[*portable.values()][:MOST_OVERRIDES],
        releases=[(each.package or "", each.verified_on or "") for each in moves[:1]],
    )


def try_relative(relative: Relative, repro: Repro) -> Duplicate:
    tried = [_moved(*each, repro) for each in relative.releases if each[0] in repro.baseline.packages]
    tried += [_tried(str(each), repro, repro.baseline, each) for each in relative.overrides]
    return Duplicate(source=relative.source, workarounds=tried)


def _moved(package: str, version: str, repro: Repro) -> Tried:
    title = f"pip install {package}=={version}"
    if version not in repro.plan.varying(package, repro.baseline).versions:
        return Tried(title=title, works=None, is_tried=False)
    histories = [each for each in [repro.findings, *repro.findings.others] if each.package == package]
    known = (cell for each in histories for cell in each.cells if cell.packages[package] == version)
    return _tried(title, repro, next(known, repro.baseline.with_release(package, version)))


def _tried(title: str, repro: Repro, cell: Cell, override: Override | None = None) -> Tried:
    outcome = settled(repro.trials, cell, override)
    return Tried(title=title, works=None if outcome == "other" else outcome == "good")
