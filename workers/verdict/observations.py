"""Explains why there is no verdict, and what was seen instead. Nothing here makes a claim."""

import re

from workers.schema.observation import Error, Observation
from workers.schema.reasons import Reason
from workers.schema.triage import Cell, Job
from workers.script.devices import asked_for_gpu
from workers.script.repairs import fails_on_every_release, subjects
from workers.script.substitutes import missing_package
from workers.verdict.failure import Failure, account_of, failures_in
from workers.verdict.judge import error_in_eager
from workers.verdict.same_failure import is_another_error
from workers.verdict.witness import Evidence, NoVerdict

# Python's words for a missing file, and numpy's.
MISSING_PATH = re.compile(r"No such file or directory: ['\"]?([^'\"\n]{1,200})|^(\S{1,200}) not found\.$")


def obstacle_in(cell: Cell, job: Job, evidence: Evidence) -> NoVerdict | None:
    """Return what stops the script on every release, such as a missing package, or None if nothing does."""
    seen = evidence.first_in(cell)
    package = missing_package(seen.eager) or missing_package(seen.compiled)
    if package and package != "triton":  # a GPU runner has that
        return observed(Reason("missing-package", package), cell, seen, evidence)
    if fails_on_every_release(seen.eager):
        return observed(Reason("fails-in-eager"), cell, seen, evidence)
    if seen.not_run == "not-installed" and subjects(evidence.variant.repairs, "added"):
        return observed(Reason("not-installed"), cell, seen, evidence)
    why = evidence.judge.outcome(seen)[1]
    if why != Reason("never-called") or job.intermittent:
        return None
    if seen.prints_differ and evidence.judge.looking_for == "wrong-result":
        return observed(Reason("prints-without-calls"), cell, seen, evidence)
    return NoVerdict(why, cell)


def without_a_tie(cells: list[Cell], evidence: Evidence) -> NoVerdict | None:
    """Describe the first failure that may be the reported one, although nothing shows that it is."""
    bad = [trial for cell in cells for trial in evidence.trials_in(cell) if trial.outcome == "bad"]
    if not bad:
        return None
    why = Reason("no-tie-on-cpu" if evidence.variant.lacks_gpu else "no-tie")
    return NoVerdict(why, bad[0].cell, account(bad[0].observation, evidence))


def of_a_changed_script(cell: Cell, evidence: Evidence) -> NoVerdict:
    """Explain why a script that we changed gave no verdict. Its passing proves nothing about the original."""
    seen, variant = evidence.first_in(cell), evidence.variant
    outcome, why = evidence.judge.outcome(seen)
    if variant.lacks_gpu and why not in (Reason("no-stand-in"), Reason("arguments-refused")):
        if outcome == "good":
            why = Reason("passes-on-cpu")
        elif seen.eager and seen.eager.ended != "finished" and not seen.eager.calls:
            why = Reason("stops-on-cpu")
        else:
            why = Reason("differs-on-cpu")
        return NoVerdict(why, cell, account(seen, evidence))
    if outcome == "good" and (added := subjects(variant.repairs, "added")):
        why = Reason("passes-with-added", ", ".join(added))
    elif outcome == "good":
        why = Reason("passes-with-stand-ins" if variant.has_stand_ins else "passes-repaired")
    return observed(why, cell, seen, evidence)


def lacks_a_gpu(cell: Cell, evidence: Evidence) -> NoVerdict | None:
    seen = evidence.first_in(cell)
    if cell.device == "cpu" and seen.eager and asked_for_gpu(seen.eager):
        return NoVerdict(Reason("uses-gpu"), cell, account(seen, evidence))
    return None


def observed(why: Reason | None, cell: Cell, seen: Observation, evidence: Evidence) -> NoVerdict:
    """Return a `NoVerdict` for the trial. If it fails under the compiler, that replaces the reason `why`."""
    failures = failures_in(seen, evidence.judge.looking_for)
    if any(map(evidence.judge.is_the_bug, failures)):
        why = Reason("no-tie")
    elif any(not failure.incidental for failure in failures):
        why = Reason("not-as-reported")
    elif why == Reason("fails-in-eager") and seen.eager and seen.eager.error:
        why = _what_the_sandbox_lacks(seen.eager.error) or _another_error(seen, evidence) or why
    return NoVerdict(why, cell, account(seen, evidence))


def _another_error(seen: Observation, evidence: Evidence) -> Reason | None:
    """Return a reason if the compiled run has the reported error, and eager another."""
    in_eager, compiled = error_in_eager(seen), seen.compiled and seen.compiled.error
    if not (in_eager and compiled and is_another_error(in_eager, compiled)):
        return None
    is_reported = evidence.judge.is_the_bug(Failure("error", compiled.traceback, compiled))
    return Reason("fails-otherwise-in-eager", in_eager.type) if is_reported else None


def _what_the_sandbox_lacks(error: Error) -> Reason | None:
    if error.lacks_the_network:
        return Reason("no-network")
    path = MISSING_PATH.search(error.message)
    return Reason("missing-file", path[1] or path[2]) if path else None


def account(seen: Observation, evidence: Evidence) -> str | None:
    """Return the text that best shows what happened in a trial, such as a traceback or a difference."""
    runs = [run for run in (seen.eager, seen.compiled) if run]
    accounts = [failure.evidence for failure in failures_in(seen, evidence.judge.looking_for)]
    accounts += [run.error.traceback for run in runs if run.error]
    if seen.comparison and seen.comparison.detail and seen.comparison.detail not in "".join(accounts[:1]):
        accounts = ["\n\n".join([*accounts[:1], account_of(seen.comparison)])]
    accounts += [effect.detail for effect in seen.side_effects]
    accounts += [f"It stood here at the limit:\n{run.stack}" for run in runs if run.stack]
    if seen.prints_differ and seen.plain and seen.compiled:
        accounts.append(f"Uncompiled:\n{seen.plain.output[:1500]}\nCompiled:\n{seen.compiled.output[:1500]}")
    return next(iter(accounts), None)
