"""The comment's first two lines: what is so, and what to do.

What was measured of run time, compile time or memory.
"""

from statistics import median

from packaging.version import Version

from bot.reading.report import Report
from bot.writing.advice import (
    design_headline,
    errors_against_float64,
    explained_pass,
    passing_account,
    whose_code,
    workaround_heading,
    workaround_title,
)
from bot.writing.history import entries_of, trials_in
from bot.writing.markdown import span
from bot.writing.project import lines_without_a_verdict, passing_lines
from bot.writing.reasons import next_step, reason_text
from bot.writing.releases import git_name, relapse_of
from workers.environments.packages import HOMES
from workers.schema.kinds import KINDS, CostKind
from workers.schema.observation import Observation
from workers.schema.triage import Findings, History, Layer, Measurement, Models, Workaround

SUBJECTS: dict[CostKind, str] = {
    "slow": "a call takes",
    "compile-time": "compiling takes",
    "memory": "memory peaks at",
}
TIMES = ((1, "s"), (1e-3, "ms"), (1e-6, "µs"))
SIZES = ((1e9, "GB"), (1e6, "MB"))
# Guards and wrappers take about so long, however little the function does.
FIXED_COST_SECONDS = 1e-4


def cost_account(measured: Measurement) -> str:
    amounts, others = measured.amounts, measured.other_amounts
    where = f" on {measured.release}" if measured.release else ""
    told = f"{SUBJECTS[measured.kind].capitalize()} {'over ' if measured.is_at_least else ''}"
    told += _amount(median(amounts), measured.kind) + where
    if others and all(others):
        ratios = sorted(amount / other for amount, other in zip(amounts, others, strict=True))
        reference = "in eager" if measured.against == "eager" else f"on {measured.against}"
        told += f", against {_amount(median(others), measured.kind)} {reference}: {median(ratios):.1f} times"
        spread = f"{ratios[0]:.1f} to {ratios[-1]:.1f}"
    else:
        spread = " to ".join(_amount(end, measured.kind) for end in (min(amounts), max(amounts)))
    return " ".join(
        filter(None, [f"{told} ({spread} in {len(amounts)} rounds).", _counts(measured), _why(measured)])
    )


def _amount(amount: float, kind: CostKind) -> str:
    units = SIZES if kind == "memory" else TIMES
    size, unit = next((pair for pair in units if amount >= pair[0]), units[-1])
    return f"{amount / size:.{0 if amount >= 10 * size else 1}f} {unit}"


def _counts(measured: Measurement) -> str:
    if not measured.counts:
        return ""
    ours, theirs = measured.counts[0], measured.counts[-1]
    counts = [
        f"{name} {count}" + (f" (was {theirs[name]})" if theirs.get(name, count) != count else "")
        for name, count in ours.items()
        if count
    ]
    return f"Counted: {', '.join(counts)}." if counts else ""


def _why(measured: Measurement) -> str:
    if (measured.kind, measured.against) != ("slow", "eager"):
        return ""
    extra = median(measured.amounts) - median(measured.other_amounts)
    return (
        "That is about the fixed cost of a compiled call, which pays off only where the call does more work."
        if median(measured.other_amounts) < 2 * extra < 2 * FIXED_COST_SECONDS
        else ""
    )


LAYERS: dict[Layer | None, str] = {
    "dynamo": "Dynamo",
    "export": "torch.export",
    "aot_autograd": "AOTAutograd",
    "inductor": "Inductor",
}
MODELS: dict[Models | None, str] = {
    "tiny": "with tiny stand-ins for the models",
    "meta": "with models that have shapes but no weights",
}
ENTRY_POINTS = {"onnx": "torch.onnx.export", "make_fx": "make_fx", "aot_function": "aot_function"}
PLACES: dict[str | None, str] = {
    "custom backend": "only with the script's own backend, so torch may not be at fault",
    "wrapper": "in the wrapper that torch.compile returns",
}
TIES: dict[str | None, str] = {"quoted line": " Its message here is not the issue's."}
ASK_FOR_SCRIPT = (
    "Please add a complete script, with its imports and inputs, that calls the compiled function."
)


def verdict(report: Report, findings: Findings) -> tuple[str, str]:
    if findings.test and findings.status == "not-reproduced":
        return passing_lines(findings)
    if findings.test and findings.status in ("inconclusive", "needs-repro"):
        return lines_without_a_verdict(findings)
    if findings.design and findings.status == "not-reproduced":
        return explained_pass(findings)
    if findings.design and findings.status == "reproduced" and findings.by_design is not False:
        return f"{design_headline(findings)} {_seen_in(findings)}{_how_seen(findings)}", _what_to_do(findings)
    if findings.is_outside_the_compiler and findings.place == "wrapper":
        return (
            "**Comes from the wrapper, not from compiling**: it also happens when nothing is compiled, as "
            f"torch.compile returns a new object, whose module is under `_orig_mod`. {_seen_in(findings)}",
            _what_to_do(findings),
        )
    if findings.is_outside_the_compiler:
        return (
            "**Fails only with the script's own backend**, so torch may not be at fault: it passes with "
            f"`eager` and `aot_eager`. {_seen_in(findings)}{_rate(findings)}{_measurements(findings)}",
            "Please look at what that backend does with the graph and with the example inputs.",
        )
    return _by_status(report, findings)


def _by_status(report: Report, findings: Findings) -> tuple[str, str]:
    where = f" on {findings.baseline}" if findings.baseline else ""
    match findings.status:
        case "reproduced":
            return _reproduced(findings) + TIES.get(findings.tie, ""), _what_to_do(findings)
        case "known-failure":
            title = findings.known.title if findings.known else ""
            return f"**Known failure**: {title}. {_reproduced(findings)}", _what_to_do(findings)
        case "not-reproduced":
            agreement, advice = passing_account(report, findings)
            return f"**Not reproduced**{where} (Linux, {_device(findings)}){agreement}", advice
        case "not-a-compile-bug":
            return _not_a_compile_bug(findings, where)
        case "needs-repro":
            return (
                f"**Needs a script that runs**: {reason_text(findings.why) or _lack(report)}.",
                ASK_FOR_SCRIPT + _further_questions(report),
            )
        case "needs-gpu":
            is_a_guess = findings.why is not None and findings.why.code.endswith("-on-cpu")
            headline = "May need a GPU" if is_a_guess else "Needs a GPU"
            return (
                f"**{headline}**: {reason_text(findings.why)}.",
                f"No version is known to be good or bad. {next_step(findings.why)}".strip(),
            )
        case "inconclusive":
            return (
                f"**No verdict**: {reason_text(findings.why)}.{_measurements(findings)}",
                f"Tried{where}. {next_step(findings.why)}".strip() + _further_questions(report),
            )
        case "labelled":
            return "**About torch.compile**, but no failure is reported.", "Nothing was run."
        case "ignored":
            return "Not about torch.compile.", "Nothing was run, and the bot would post nothing."


def _device(findings: Findings) -> str:
    device = findings.baseline.device.upper() if findings.baseline else ""
    return f"{device}, {span(findings.gpu, 80)}" if findings.gpu else device


def _not_a_compile_bug(findings: Findings, where: str) -> tuple[str, str]:
    if findings.good_releases:  # a project's test, which a release breaks outside the compiler
        bad_versions = _bad_versions(findings, findings)
        headline, beginning = _beginning(findings, bad_versions)
        error = f", with {span(findings.torch_says, 300)}" if findings.torch_says else ""
        return (
            f"**{headline}**, {_end(findings, bad_versions)}. {beginning}"
            f"**Not a torch.compile bug**: it fails in the same way without torch.compile{error}.",
            _what_to_do(findings),
        )
    if findings.custom_op:
        return (
            f"**Not a torch.compile bug**: the custom op {span(findings.custom_op, 80)} doesn't do what "
            "it declares, and the compiler relies on that.",
            f"What checks like those of `torch.library.opcheck` found{where} is below. "
            "Fix the op, its schema or its fake kernel, then compile again.",
        )
    return (
        f"**Not a torch.compile bug**: it fails in the same way without torch.compile{where}.",
        "The uncompiled error is below. Fix that first, then compile again.",
    )


def diagnosis(findings: Findings) -> str:
    """The known failure behind it, if there is one: its cause, and what has been seen of its remedies."""
    known = findings.known
    if not known:
        return ""
    opening = {
        "known-failure": "Our template gave the issue's failure, and the versions here are the template's.",
        "reproduced": f"This is a known failure: {known.title}.",
    }.get(findings.status, f"This looks like a known failure, which was not confirmed here: {known.title}.")
    remedies = [
        f"- {workaround_heading(workaround)} ({'verified' if workaround.verified else 'untested'})"
        for workaround in findings.workarounds
        if workaround.remedy and workaround.remedy.title in known.remedies and not workaround.withdrawn_in
    ]
    return "\n\n".join([f"{opening} {' '.join(known.cause.split())}", "\n".join(remedies)]).strip()


def _further_questions(report: Report) -> str:
    versions = " The issue names no version of torch: `python -m torch.utils.collect_env` prints it."
    backend = (
        f" The failure is under a third-party backend, {report.backend}, which the bot doesn't install: "
        "does it fail with plain Inductor too?"
    )
    return ("" if report.environment.torch else versions) + (backend if report.backend else "")


def _lack(report: Report) -> str:
    if report.syntax_error:
        return f"it is not valid Python: {span(report.syntax_error)}"
    if report.undefined_names:
        return f"it doesn't define {', '.join(span(name, 80) for name in report.undefined_names[:20])}"
    return "it is behind a link that the bot got none from" if report.script_link else "the issue has none"


def symptom_of(findings: Findings) -> str:
    return KINDS[findings.kind or "error"].verb


def _entry_point(findings: Findings) -> str:
    runs = [trial.observation.compiled for trial in findings.trials if trial.outcome == "bad"]
    used = (backend for run in runs if run for backend in run.backends)
    return next(filter(None, map(ENTRY_POINTS.get, used)), "torch.compile")


def _reproduced(findings: Findings) -> str:
    layer = (
        f" in {LAYERS[findings.layer]}" if findings.layer in LAYERS else f" under {_entry_point(findings)}"
    )
    stage = PLACES.get(findings.place, findings.place)
    place = " ".join(filter(None, [stage, span(findings.culprit or "", 80)]))
    place += f", as seen in torch {findings.place_seen_in}" if findings.place_seen_in else ""
    symptom = f"{symptom_of(findings)}{layer}" + (f" ({place})." if place else ".")
    symptom = whose_code(findings, symptom) + _measurements(findings)
    if findings.failure_rate and not findings.cells:
        bad, runs = findings.failure_rate
        return f"**Reproduced on {findings.baseline}**, in {bad} of {runs} runs. {symptom}"
    symptom += _rate(findings)
    if findings.status == "known-failure" and len(findings.releases) == 1:
        return f"Seen on {findings.baseline}."
    bad_versions = _bad_versions(findings, findings)
    headline, beginning = _beginning(findings, bad_versions)
    others = "".join(_other_package(other, findings) for other in findings.others if other.good_releases)
    return (
        f"**{headline}**, {_end(findings, bad_versions)}. {beginning}{others}{symptom}{_how_seen(findings)}"
    )


def _rate(findings: Findings) -> str:
    if not findings.failure_rate:
        return ""
    bad, runs = findings.failure_rate
    return f" It is intermittent: {bad} of {runs} runs fail on {findings.baseline_release}."


def _seen_in(findings: Findings) -> str:
    bad = _bad_versions(findings, findings)
    if len(bad) < 2:
        return f"Seen on {findings.baseline}."
    return f"Seen from {findings.package} {bad[0]} to {bad[-1]}."


def _measurements(findings: Findings) -> str:
    if findings.measurement:
        return f" {cost_account(findings.measurement)}"
    trials = trials_in(findings.baseline, findings) if findings.baseline else []
    seen = next((trial.observation for trial in trials if trial.outcome == "bad"), Observation())
    if findings.kind == "hang" and seen.eager and seen.compiled and seen.compiled.limit:
        seconds, limit = seen.eager.seconds, seen.compiled.limit
        return f" Eager takes {seconds:.1f} s; compiled, it was stopped at the limit, {limit:.0f} s later."
    is_numeric = findings.kind == "wrong-result" and seen.comparison and seen.comparison.result == "different"
    return errors_against_float64(seen) if is_numeric else ""


def _bad_versions(history: History, findings: Findings) -> list[str]:
    return [entry.version for entry in entries_of(history, findings) if entry.fails]


def _other_package(history: History, findings: Findings) -> str:
    fix = f"{history.package} {history.next_good} fixes it{' too' if findings.next_good else ''}"
    again = f", but {relapse_of(history, findings)} fails again" if history.fails_again else ""
    since = f"It also takes {history.package} after {history.last_good}. " if history.last_good else ""
    return since + (f"{fix}{again}. " if history.next_good else "")


def _how_seen(findings: Findings) -> str:
    ways = [
        "on a CPU, not on the script's GPU" if findings.moved_to_cpu else None,
        MODELS.get(findings.models),
    ]
    if findings.status != "reproduced":
        return ""
    seen = f" Seen {', and '.join(filter(None, ways))}." if any(ways) else ""
    if author := findings.script_author:
        seen += f" The script is not the reporter's: it came from {span(author, 140)}."
    return seen


def _beginning(findings: Findings, bad_versions: list[str]) -> tuple[str, str]:
    package, good = findings.package, findings.last_good
    if not good:
        earlier = findings.baseline_release != findings.releases[0]
        lacking = "passes, so no regression was seen" if findings.measurement else "passes"
        known = f"No earlier release that was tried {lacking}. " if earlier else ""
        return f"Reproduced on {package} {findings.baseline_release}", known
    bad = next(version for version in bad_versions if Version(version) > Version(good))
    url = (
        f"https://github.com/{HOMES[package]}/compare/{git_name(good)}...{git_name(bad)}"
        if package in HOMES and git_name(good) and git_name(bad)
        else ""
    )
    last_good = f"Last good: {good}" + (f" ([compare]({url})). " if url else ". ")
    last_good += (
        f"Not tried between them: {between}. " if (between := _unlisted_between(findings, good, bad)) else ""
    )
    if "first_bad" in findings.nightlies:
        last_good += f"First bad nightly: {findings.nightlies['first_bad']}. "
    if findings.first_bad:
        return f"Regression in {package} {bad}", last_good
    return (
        f"Regression in {package} after {good}, by {bad}",
        f"{last_good}The releases between give no answer. ",
    )


def _is_a_range(findings: Findings, bad_versions: list[str]) -> bool:
    """Tell whether the headline names an earlier bad release than the baseline."""
    good = findings.last_good
    return bool(good) and any(
        Version(good or "") < Version(each) < Version(findings.releases[-1]) for each in bad_versions
    )


def _unlisted_between(findings: Findings, older: str, newer: str) -> str:
    """Name the releases that the matrix leaves out between two of its own."""
    between = [each for each in findings.unlisted if Version(older) < Version(each) < Version(newer)]
    return f"{between[0]} to {between[-1]}" if len(between) > 2 else " and ".join(between)


def _end(findings: Findings, bad_versions: list[str]) -> str:
    newest, good = findings.releases[-1], findings.next_good
    if not good:
        if findings.baseline_release == newest and not _is_a_range(findings, bad_versions):
            return "the newest release tried"
        if bad_versions[-1] == newest:
            return f"still failing in {newest}, the newest tried"
        return f"not known to be fixed: releases after {bad_versions[-1]} give no answer"
    fixed = f"fixed in {good}" if findings.fixed_in else f"passing again by {good}"
    last_bad = max(
        (each for each in bad_versions if Version(each) < Version(good)), key=Version, default=good
    )
    if "fixed_in" in findings.nightlies:
        fixed += f" (nightly {findings.nightlies['fixed_in']})"
    elif findings.fixed_in and (between := _unlisted_between(findings, last_bad, good)):
        fixed += f" or before ({between} not tried)"
    return (
        f"{fixed}, but failing again in {relapse_of(findings, findings)}" if findings.fails_again else fixed
    )


def _what_to_do(findings: Findings) -> str:
    if findings.failure_rate and not findings.cells:
        return "It is too rare to tell a pass from luck, so no release is blamed and no workaround offered."
    offered = [workaround for workaround in findings.workarounds if workaround.verified][:2]
    if not offered and findings.place == "wrapper":
        return "**What to write instead** (untested): keep the original module for all but the calls."
    if not offered and findings.by_design:
        return (
            "**The script has to change**, though no edit that was tried is enough. torch's message is below."
        )
    if not offered:
        return "**No workaround found** among those tried."
    label = "**What to write instead**" if findings.by_design else "**Workaround**"
    offers = [_offer(workaround) for workaround in offered]
    if findings.status == "known-failure":
        return f"{label} (verified on the template): {', or '.join(offers)}."
    stays = [not workaround.changes_release for workaround in offered]
    if all(stays):
        return (
            f"{label} (verified on {findings.package} {findings.baseline_release}): {', or '.join(offers)}."
        )
    offers = [
        f"stay on {findings.baseline_release} and {offer}" if stay else offer
        for offer, stay in zip(offers, stays, strict=True)
    ]
    return f"{label} (verified): {', or '.join(offers)}."


def _offer(workaround: Workaround) -> str:
    title = workaround_title(workaround)
    return f"{title} (gives up the speed of compiling)" if workaround.disables_compile else title
