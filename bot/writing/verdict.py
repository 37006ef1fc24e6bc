"""The comment's first two lines: what is so, and what to do."""

from packaging.version import Version

from bot.reading.report import Report
from bot.writing.history import history
from bot.writing.markdown import span
from workers.messages import Findings, Kind, Layer, Workaround

REPOSITORIES = {
    "torch": "pytorch/pytorch",
    **{name: f"huggingface/{name}" for name in ("diffusers", "transformers", "accelerate", "peft")},
}
SYMPTOMS: dict[Kind | None, str] = {
    "error": "Fails",
    "wrong-result": "Wrong result",
    "crash": "Crashes",
    "hang": "Hangs",
    "graph-break": "Graph break",
    "recompile": "Recompiles",
}
LAYERS: dict[Layer | None, str] = {"dynamo": "Dynamo", "aot_autograd": "AOTAutograd", "inductor": "Inductor"}
ASK_FOR_SCRIPT = (
    "Please add a complete script, with its imports and inputs, that calls the compiled function."
)


def verdict(report: Report, findings: Findings) -> tuple[str, str]:
    where = f" on {findings.baseline}" if findings.baseline else ""
    device = findings.baseline.device.upper() if findings.baseline else ""
    match findings.status:
        case "reproduced" | "known-failure":
            return _reproduced(findings), _what_to_do(findings)
        case "not-reproduced":
            return (
                f"**Not reproduced**{where} (Linux, {device}): results are eager's, but for rounding.",
                "If it still fails for you, please add the output of `python -m torch.utils.collect_env`.",
            )
        case "not-a-compile-bug":
            return (
                f"**Not a torch.compile bug**: it fails in the same way without torch.compile{where}.",
                "The uncompiled error is below. Mend that first, then compile again.",
            )
        case "needs-repro":
            return f"**Needs a script that runs**: {findings.reason or _lack(report)}.", ASK_FOR_SCRIPT
        case "needs-gpu":
            return f"**Needs a GPU**: {findings.reason}.", "No version is known to be good or bad."
        case "inconclusive":
            return (
                f"**No verdict**: {findings.reason}.",
                f"The nearest environment here was {findings.baseline}.",
            )
        case "labelled":
            return "**About torch.compile**, but no failure is reported.", "Nothing was run."
        case "ignored":
            return "Not about torch.compile.", "Nothing was run, and the bot would post nothing."


def _lack(report: Report) -> str:
    if report.syntax_error:
        return f"it is not valid Python: {span(report.syntax_error)}"
    if report.undefined_names:
        return f"it doesn't define {', '.join(span(name, 80) for name in report.undefined_names[:20])}"
    return "it is behind a link, and the bot follows none" if report.script_link else "the issue has none"


def _reproduced(findings: Findings) -> str:
    layer = f" in {LAYERS[findings.layer]}" if findings.layer in LAYERS else " under torch.compile"
    place = " ".join(filter(None, [findings.place, span(findings.culprit or "", 80)]))
    symptom = f"{SYMPTOMS[findings.kind]}{layer}" + (f" ({place})." if place else ".")
    if findings.failure_rate:
        bad, runs = findings.failure_rate
        return f"**Reproduced on {findings.baseline}**, in {bad} of {runs} runs. {symptom}"
    bad_versions = [entry.version for entry in history(findings) if entry.word == "FAIL"]
    moved = " Seen on a CPU, not on the script's GPU." if findings.changes else ""
    headline, beginning = _beginning(findings, bad_versions)
    return f"**{headline}**, {_end(findings, bad_versions)}. {beginning}{symptom}{moved}"


def _beginning(findings: Findings, bad_versions: list[str]) -> tuple[str, str]:
    package, good = findings.package, findings.last_good
    if not good:
        earlier = findings.baseline_release != findings.releases[0]
        known = "No earlier release that was tried passes. " if earlier else ""
        return f"Reproduced on {package} {findings.baseline_release}", known
    bad = next(version for version in bad_versions if Version(version) > Version(good))
    url = (
        f"https://github.com/{REPOSITORIES[package]}/compare/v{good}...v{bad}"
        if package in REPOSITORIES
        else ""
    )
    last_good = f"Last good: {good}" + (f" ([compare]({url})). " if url else ". ")
    if "first_bad" in findings.nightlies:
        last_good += f"First bad nightly: {findings.nightlies['first_bad']}. "
    if findings.first_bad:
        return f"Regression in {package} {bad}", last_good
    return (
        f"Regression in {package} after {good}, by {bad}",
        f"{last_good}The releases between give no answer. ",
    )


def _end(findings: Findings, bad_versions: list[str]) -> str:
    newest, good = findings.releases[-1], findings.next_good
    if not good:
        if findings.baseline_release == newest:
            return "and no later release is in the matrix"
        if bad_versions[-1] == newest:
            return f"still failing in {newest}, the newest tried"
        return f"not known to be fixed: releases after {bad_versions[-1]} give no answer"
    fixed = f"fixed in {good}" if findings.fixed_in else f"passing again by {good}"
    if "fixed_in" in findings.nightlies:
        fixed += f" (nightly {findings.nightlies['fixed_in']})"
    return f"{fixed}, but failing again in {bad_versions[-1]}" if findings.fails_again else fixed


def _what_to_do(findings: Findings) -> str:
    if findings.failure_rate:
        return "Repeats of a trial disagreed, so no release is blamed and no workaround is offered."
    offered = [each for each in findings.workarounds if each.verified][:2]
    if not offered:
        return "**No workaround found** among those tried."
    return f"**Workaround** (verified): {', or '.join(_offer(each) for each in offered)}."


def _offer(workaround: Workaround) -> str:
    stays = f" on {workaround.verified_on}" if str(workaround.verified_on) not in workaround.title else ""
    return (
        workaround.title
        + stays
        + (" (gives up the speed of compiling)" if workaround.disables_compile else "")
    )
