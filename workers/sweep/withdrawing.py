"""Tries a verdict's workarounds again, on a new release that still has the bug."""

from collections.abc import Iterator
from dataclasses import replace

from workers.investigation.catalogue import Remedy
from workers.investigation.chance import FRESH_SEED
from workers.investigation.confirming import settled
from workers.investigation.restoring import Repro
from workers.investigation.trials import Trials
from workers.known import known_failures
from workers.messages import Cell, Override, Workaround
from workers.sweep.messages import Withdrawal


def withdraw(
    offered: list[Workaround], package: str, cell: Cell, repro: Repro
) -> tuple[list[Workaround], list[Withdrawal]]:
    """The workarounds as they stand now, and those of them that have stopped working."""
    version, verified = cell.packages[package], {each.title for each in offered if each.verified}
    # With a workaround, a script gets past Dynamo, so Inductor should be ready for it.
    ways = dict(_ways(repro, replace(repro.trials, failed_in_dynamo=None)))
    stopped = [title for title, way in ways.items() if title in verified and _has_stopped(cell, *way)]
    withdrawn = {"verified": False, "withdrawn_in": f"{package} {version}"}
    return (
        [each.model_copy(update=withdrawn) if each.title in stopped else each for each in offered],
        [Withdrawal(package=package, version=version, title=title) for title in stopped],
    )


def _ways(repro: Repro, trials: Trials) -> Iterator[tuple[str, tuple[Trials, Override]]]:
    """How each change that passed was tried, by the title that a workaround would have."""
    findings = repro.findings
    for trial in findings.trials:
        if trial.override and not trial.override.edit and trial.outcome == "good":
            yield Remedy(trial.override, ()).title, (trials, trial.override)
    known = known_failures().get(findings.known.name) if findings.known else None
    for remedy in known.remedies if known else []:
        if edited := remedy.applied_to(trials.form.script):
            yield remedy.title, (trials.edited(edited), Override(edit=remedy.title.replace("`", "")))


def _has_stopped(cell: Cell, trials: Trials, override: Override) -> bool:
    """Another failure must come twice, once in a fresh process. A limit of ours is no failure."""

    def fails(seed: int | None) -> bool:
        seen = trials.observe(cell, override, seed)
        raised = any(run and run.ended == "raised" for run in (seen.eager, seen.compiled))
        return raised or bool(seen.missing_setting or trials.judge.failures(seen))

    outcome = settled(trials, cell, override)
    return outcome == "bad" or (outcome == "other" and fails(None) and fails(FRESH_SEED))
