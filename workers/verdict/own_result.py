"""Judges a project's test. It has its own assertions, so it passes or fails as it does under plain pytest."""

from workers.schema.observation import Error, Observation, Run
from workers.schema.reasons import Reason
from workers.schema.triage import Outcome, Override, Trial
from workers.verdict.failure import Failure, checks_numbers, obstacle_to_test
from workers.verdict.same_failure import is_another_error, message_contains

UNCOMPILED = Override(arguments={"disable": True})
# Beside an assertion, these are what `pytest.raises`, `sys.exit` and a failed command give.
CHECKS = ("AssertionError", "Failed", "SystemExit", "CommandFailedError", "CalledProcessError")


def outcome_of(observation: Observation, failures: list[Failure]) -> tuple[Outcome, Reason | None]:
    """Return the outcome of a test's trial that doesn't show the exact failure that is looked for."""
    assert observation.test
    if obstacle := obstacle_to_test(observation):
        return "other", obstacle
    if not failures:
        return "good", None
    # Any failure makes a release bad for the project. Under an override, it may be the override's fault.
    return "other" if observation.test.is_changed else "bad", Reason("another-failure", failures[0].kind)


def compiles(run: Run | None) -> bool:
    """Tell whether a test compiled anything, in its own process or in one that it started."""
    return run is not None and bool(run.unrecorded or run.graphs)


def takes_overrides(seen: Observation) -> bool:
    """Tell whether the test calls torch.compile, so that an override can apply. After a crash, assume so."""
    return seen.compiled is not None and (bool(seen.compiled.backends) or seen.compiled.ended == "crashed")


def is_a_check(error: Error) -> bool:
    return error.stage == "script" and (error.type in CHECKS or (error.user_code or "").startswith("raise "))


def fails_uncompiled(seen: Observation, uncompiled: Observation) -> bool:
    """Tell whether the test fails in the same way with torch.compile switched off."""
    if not (seen.compiled and uncompiled.compiled) or compiles(uncompiled.compiled):
        return False
    ours, plain = seen.compiled.error, uncompiled.compiled.error
    if not (ours and plain) or plain.stage not in ("script", "runtime"):
        return False
    if ours.script_line != plain.script_line or is_another_error(plain, ours):
        return False
    # A check of anything but numbers, such as a count of graphs, may need the compiler in order to hold.
    if is_a_check(plain) and seen.compiled.backends and not checks_numbers(plain):
        return False
    return ours.stage == "dynamo" or (
        ours.type == plain.type and message_contains(ours.message, plain.message)
    )


def always_fails_uncompiled(seen: Observation, uncompiled: list[Trial]) -> bool:
    is_repeated = seen.test is not None and len(uncompiled) > 1
    return is_repeated and all(fails_uncompiled(seen, trial.observation) for trial in uncompiled)
