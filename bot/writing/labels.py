"""Decides which labels an issue gets, and which of its labels the bot adds or removes.

Every label is named in a profile, so no text from an issue or a script can become one.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal

from bot.reading.report import Report
from workers.schema.kinds import KINDS
from workers.schema.triage import Findings, Override

ProfileName = Literal["neutral", "pytorch", "diffusers"]
# A profile maps facts about an issue to label names. This one names all facts but `cpu-inductor`.
NEUTRAL: dict[str, str] = {
    "compile": "compile",
    "reproduced": "reproduced",
    "known-failure": "known failure",
    "not-reproduced": "not reproduced",
    "not-a-compile-bug": "fails in eager",
    "by-design": "expected behaviour",
    "custom-op": "faulty custom op",
    "needs-repro": "needs repro",
    "needs-gpu": "needs gpu",
    "needs-versions": "needs versions",
    "regression": "regression",
    "fixed": "fixed in newer release",
    "back": "failing again",
    **{str(name): kind.label for name, kind in KINDS.items() if kind.label},
    "dynamo": "dynamo",
    "export": "export",
    "aot_autograd": "aot-autograd",
    "inductor": "inductor",
    "dynamic-shapes": "dynamic shapes",
    "cuda-graphs": "cuda graphs",
    "workaround": "has workaround",
}
# PyTorch keeps `needs reproduction`, `high priority` and `actionable` for its maintainers.
PYTORCH = {
    "compile": "oncall: pt2",
    "regression": "module: regression",
    "wrong-result": "module: correctness (silent)",
    "crash": "module: crash",
    "slow": "module: performance",
    "compile-time": "module: compile-time",
    "memory": "module: memory usage",
    "dynamo": "module: dynamo",
    "export": "oncall: export",
    "aot_autograd": "module: pt2-dispatcher",
    "inductor": "module: inductor",
    "cpu-inductor": "oncall: cpu inductor",
    "dynamic-shapes": "module: dynamic shapes",
    "cuda-graphs": "module: cuda graphs",
    "workaround": "has workaround",
}
# PyTorch's own labeller skips issues that have this label, so add it only for a confirmed compiler bug.
ONLY_FOR_BUGS = PYTORCH["compile"]
DIFFUSERS = {
    "compile": "torch.compile",
    "needs-repro": "needs-code-example",
    "needs-versions": "needs-env-info",
}
PROFILES: dict[ProfileName, dict[str, str]] = {"neutral": NEUTRAL, "pytorch": PYTORCH, "diffusers": DIFFUSERS}


def labels_for(report: Report, findings: Findings | None, profile: Mapping[str, str] = NEUTRAL) -> list[str]:
    """Return the labels for an issue, as the profile names them. `findings` is None if nothing has run.

    An issue that isn't about the compiler gets none. Facts that the profile doesn't name are left out.
    """
    if not report.is_compile:
        return []
    facts = ["compile", *(_facts(report, findings) if findings else [])]
    labels = [profile[fact] for fact in facts if fact in profile]
    if findings and _is_compiler_bug(findings):
        return labels
    return [label for label in labels if label != ONLY_FOR_BUGS]


def _is_compiler_bug(findings: Findings) -> bool:
    is_confirmed = findings.status in ("reproduced", "known-failure")
    return is_confirmed and not (
        findings.by_design or findings.may_be_intended or findings.is_outside_the_compiler
    )


def _facts(report: Report, findings: Findings) -> list[str]:
    """Return the profile keys that are true of these findings, such as `regression` or `inductor`."""
    # Imported here because it loads libcst, and every command imports this module at start-up.
    from bot.writing.transitions import is_back, is_fixed_ahead, is_fixed_in_a_release

    fixes = [each for each in findings.workarounds if each.verified and not each.disables_compile]
    if findings.by_design:  # nobody on call needs to look at it
        return ["by-design", "workaround"] if fixes else ["by-design"]
    if findings.may_be_intended:
        return ["workaround"] if fixes else []
    if findings.is_outside_the_compiler:
        return []
    on_cpu = findings.baseline is not None and findings.baseline.device == "cpu" and not findings.moved_to_cpu
    holds = {
        "needs-versions": findings.status in ("inconclusive", "needs-repro") and not report.environment.torch,
        "regression": findings.last_good or is_back(findings),
        "fixed": is_fixed_in_a_release(findings) or (is_fixed_ahead(findings) and not is_back(findings)),
        "back": is_back(findings),
        # Without a GPU trial, only a failure in the C++ code generator is known to be specific to CPUs.
        "cpu-inductor": findings.layer == "inductor" and on_cpu and _blames_cpp(findings),
        "dynamic-shapes": any(fix.override == Override(arguments={"dynamic": False}) for fix in fixes),
        "cuda-graphs": findings.place == "CUDA graphs",
        "workaround": fixes,
    }
    named = ["custom-op"] if findings.custom_op else [findings.status, findings.kind, findings.layer]
    return [*(fact for fact in named if fact), *(fact for fact, true in holds.items() if true)]


def _blames_cpp(findings: Findings) -> bool:
    overrides = [workaround.override for workaround in findings.workarounds if workaround.override]
    is_avoided = any(".cpp." in setting for override in overrides for setting in override.settings)
    return is_avoided or any(
        mark in (findings.evidence or "") for mark in ("CppCompileError", "_inductor/codegen/cpp")
    )


def label_changes(
    present: Collection[str], wanted: Sequence[str], states: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """Return the labels to remove and those to add.

    The bot removes only labels that it added, and never puts back one that a person removed. `states` marks
    those as `ours` and `refused`. Its keys, like `present`, are names in lower case.
    """
    wanted_by_key = {name.lower(): name for name in wanted}
    stale = [key for key, state in states.items() if state == "ours" and key not in wanted_by_key]
    missing = [name for key, name in wanted_by_key.items() if key not in present and key not in states]
    return stale, missing
