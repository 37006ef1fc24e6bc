"""Decides whether torch intends a failure, from what torch itself says about it on the newest release."""

import re

from workers.schema.observation import Error, Observation, TorchAdvice
from workers.schema.triage import Design, Override, Trial, Workaround
from workers.verdict.failure import Failure, is_explained_check
from workers.verdict.same_failure import REFUSALS

# These guards fail on purpose when an input has another value or kind than the graph was compiled for.
GUARDS_A_FLOAT = re.compile(r"== -?\d+(?:\.\d+(?:e-?\d+)?|e-\d+)\b")
GUARDS_A_KIND = re.compile(
    r"(?:dtype|rank|requires_grad) mismatch|GLOBAL_STATE changed|== (?:'|True\b|False\b)"
    r"|check_obj_id\(.*\.__code__,"
)
GUARDS_A_SIZE_OF_TWO = re.compile(r"2 <= \S+\.size\(\)\[\d+\]")
STATES_A_LIMIT = re.compile(
    r"(?:torch\.compile|aot_autograd|export)\b.{0,40} (?:does not|doesn't) (?:\w+ )?support"
    r"|not supported (?:\w+ )?(?:in|by|with|under) (?:torch\.compile|torch\.export)|trace forbidden callable"
)
# A warning of torch's that it may not do what eager does, as for a function under `lru_cache`.
WARNS_OF_A_DIFFERENCE = re.compile(r"/torch/\S+ \w*Warning: (.*(?:incorrect|wrong result|side effect).*)")
# torch raises these for a script's mistake, but also where its own reasoning about shapes falls short.
ABOUT_SHAPES = {"ConstraintViolationError", "GuardOnDataDependentSymNode"}
# By default torch knowingly differs from eager in these ways. Each setting restores eager's behaviour.
TRADE_OFFS = {
    "torch._dynamo.config.skip_nnmodule_hook_guards": "misses a hook that is added or removed later",
    "torch._dynamo.config.use_numpy_random_stream": "draws numpy's random numbers from torch's generator",
    "torch._functorch.config.backward_pass_autocast": "keeps autocast on for the backward pass",
}
# torch.export was strict by default, and no longer is.
OLD_DEFAULT, NEW_DEFAULT = (Override(arguments={"strict": strict}) for strict in (True, False))


def design_of(
    on_the_baseline: Failure, failure: Failure, seen: Observation, fixes: list[Workaround]
) -> Design | None:
    """Return whether the failure is a bug, unsupported or intended, or None if torch doesn't say.

    `failure` and `seen` come from the newest release, and `fixes` are the baseline's workarounds.
    """
    error, advice = failure.error, failure.advice or TorchAdvice()
    if error and error.type.endswith("Warning"):  # the script has asked Python to raise warnings
        return Design(kind="warning", words=error.message.strip().partition("\n")[0][:300])
    is_internal = any(
        each.error and "InternalTorchDynamoError" in each.error.chain for each in (on_the_baseline, failure)
    )
    if advice.hint == "bug" or is_internal or failure.kind == "crash":
        return Design(kind="bug")
    if failure.kind == "recompile":
        return _of_guards(seen)
    warning = WARNS_OF_A_DIFFERENCE.search(seen.compiled.output if seen.compiled else "")
    if warning and failure.kind == "wrong-result":
        return Design(kind="warning", words=warning[1][:300])
    if seen.backward_fails:
        return Design(kind="faulty backward")
    if failure.place and failure.place.package == "torch" and advice.hint != "supportable":
        return None  # the user can't change that line
    message = error.message.strip().partition("\n")[0][:300] if error else failure.aspect
    words = advice.explanation or message
    if advice.hint == "supportable":
        return Design(kind="not supported yet", words=words)
    if error and ABOUT_SHAPES & {*error.chain, *error.causes}:
        return Design(kind="fixed dimension") if seen.has_a_fixed_dimension else None
    is_refusal = failure.kind == "graph-break" or (error is not None and error.type in REFUSALS)
    # If torch names a setting, it leaves the choice to the user, but only if the user really has one.
    is_a_choice = advice.settings and any(map(_keeps_one_graph, fixes))
    if is_refusal and (advice.hint == "fundamental" or is_a_choice or (error and error.type == "UserError")):
        return Design(kind="refusal", words=words)
    return _stated_limit(error, advice, fixes) if error and not is_refusal else None


def _stated_limit(error: Error, advice: TorchAdvice, fixes: list[Workaround]) -> Design | None:
    """Quote the sentence of the error that states a limit, or that names a setting which cures it."""
    cures = [name for name in _settings_that_cure(fixes) if name in advice.settings]
    sentences = [advice.explanation or "", *re.split(r"\n|\. ", error.message)]
    limit = next(
        (text for text in sentences if STATES_A_LIMIT.search(text) or any(name in text for name in cures)),
        None,
    )
    return Design(kind="limit", words=limit.strip()[:300]) if limit else None


def _keeps_one_graph(fix: Workaround) -> bool:
    allows_breaks = fix.override and "fullgraph" in fix.override.arguments
    return fix.verified and not (allows_breaks or fix.disables_compile)


def design_of_a_default(fixes: list[Workaround]) -> Design | None:
    """Explain a failure as a default of torch's, if a setting that exists for this very case cures it."""
    settings = _settings_that_cure(fixes)
    return next((Design(kind="default", words=name) for name in settings if name in TRADE_OFFS), None)


def _settings_that_cure(fixes: list[Workaround]) -> list[str]:
    return [name for fix in fixes if fix.verified and fix.override for name in fix.override.settings]


def design_of_a_new_default(with_it_on_last_good: list[Trial]) -> Design | None:
    """Explain a change by export's new default, if the last good release fails too when it is given that."""
    fails = any(trial.observation.compiled and trial.outcome != "good" for trial in with_it_on_last_good)
    return Design(kind="new default") if fails else None


def _of_guards(seen: Observation) -> Design | None:
    """Explain recompiles as intended if each guard that failed is on a float, dtype, rank or the like."""
    events = seen.compiled.events if seen.compiled else []
    guards = [event.summary for event in events if event.kind == "recompile"]
    if guards and all(map(GUARDS_A_FLOAT.search, guards)):
        return Design(kind="guarded float", words=guards[-1])
    if guards and all(map(GUARDS_A_SIZE_OF_TWO.fullmatch, guards)):
        return Design(kind="size 0 or 1", words=guards[-1])
    if guards and all(GUARDS_A_FLOAT.search(guard) or GUARDS_A_KIND.search(guard) for guard in guards):
        return Design(kind="guard", words=guards[-1])
    return None


def design_of_a_pass(seen: Observation) -> Design | None:
    """Explain a script whose own check fails, or whose output differs, although the results are right."""
    fails_its_check = is_explained_check(seen)
    if seen.comparison and seen.comparison.fallback_random and (fails_its_check or seen.prints_differ):
        return Design(kind="random numbers")
    return Design(kind="rounding") if fails_its_check or seen.prints_show_rounding else None
