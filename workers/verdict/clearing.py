"""What a passing run must show before it clears a report. That takes more than a `good` outcome."""

from workers.schema.kinds import EXPECTED_RECOMPILES
from workers.schema.observation import Observation, Run
from workers.schema.reasons import Reason
from workers.schema.triage import Cell, Job
from workers.verdict import own_result
from workers.verdict.judge import Judge, compiles_unrecorded

# These miss a failure of one run in three, and one of one in twenty, once in a hundred times.
SEEDS, SEEDS_IF_INTERMITTENT = 12, 90
# A slow script is spared some seeds, but is not cleared with fewer passes than these.
FEWEST_PASSES, FEWEST_PASSES_IF_INTERMITTENT = 2, 20


def doubt_about(observation: Observation, judge: Judge) -> Reason | None:
    """Return why this run doesn't show that the reported failure is absent."""
    outcome, why = judge.outcome(observation)
    if outcome != "good":
        return why
    if observation.test:
        return None if own_result.compiles(observation.compiled) else Reason("never-called")
    eager, compiled = (
        observation.eager or Run(ended="finished"),
        observation.compiled or Run(ended="finished"),
    )
    if compiles_unrecorded(observation):
        return Reason("unrecorded")
    if "missing package" in eager.asked:
        return Reason("passes-lacking-package")
    if "templates" in compiled.skipped_for_gpu:
        return Reason("gpu-skips-templates")
    if "skip" in eager.asked:
        return Reason("test-skipped")
    if compiled.traces == compiled.calls > 0 and judge.looking_for not in ("error", "crash", "hang"):
        return Reason("incomparable")  # it traces, and never calls the result
    if judge.looking_for == "recompile" and compiled.graphs > 1 + EXPECTED_RECOMPILES:
        return Reason("many-graphs", str(compiled.graphs))
    if judge.looking_for not in (None, "wrong-result") or observation.prints_show_rounding:
        return None
    return _unexplained_difference(observation)


def _unexplained_difference(observation: Observation) -> Reason | None:
    if observation.side_effects and not observation.check:
        return Reason("side-effect")
    # Prints that differ beside rounding are most often timings.
    if observation.prints_differ and observation.comparison and observation.comparison.result == "identical":
        return Reason("prints-differ")
    return None


def is_their_platform(job: Job, cell: Cell) -> bool:
    """An error or a crash may depend on the system or on Python, so a pass needs both to match."""
    if not (
        job.failure and (job.failure.kind == "crash" or (job.failure.kind == "error" and job.failure.type))
    ):
        return True
    python, system = job.environment.python or cell.python, (job.environment.os or "").lower()
    is_linux = not any(name in system for name in ("windows", "macos", "darwin"))
    return is_linux and python.split(".")[:2] == cell.python.split(".")


def reported_lines(job: Job, script: str) -> set[int]:
    """Return the numbers of the script's lines that are the traceback's failing line."""
    reported = (job.failure.line or "").strip() if job.failure else ""
    lines = enumerate(script.split("\n"), start=1)
    return {number for number, line in lines if reported and line.strip() == reported}
