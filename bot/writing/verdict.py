"""Writes the comment's first two lines: the headline with the verdict, and the advice on what to do."""

from statistics import median

from packaging.version import Version

from bot.reading.report import Report
from bot.writing.advice import (
    design_headline,
    harmless_difference_lines,
    how_results_differ,
    not_reproduced_details,
    possible_intent,
    with_traced_line,
    workaround_heading,
    workaround_title,
)
from bot.writing.history import baseline_trials, outcome_on_the_newest, releases_tried
from bot.writing.markdown import paragraphs, span
from bot.writing.project import lines_without_a_verdict, passing_lines
from bot.writing.reasons import next_step, reason_text
from bot.writing.transitions import git_ref, relapse_of
from workers.environments.packages import HOMES
from workers.schema.kinds import KINDS, CostKind
from workers.schema.observation import Observation
from workers.schema.triage import Findings, History, Layer, Measurement, Models, Workaround
from workers.script.repairs import kind_of

LAYERS: dict[Layer | None, str] = {
    "dynamo": "Dynamo",
    "export": "torch.export",
    "aot_autograd": "AOTAutograd",
    "inductor": "Inductor",
}
STAND_INS: dict[Models | None, str] = {
    "tiny": "with tiny stand-ins for the models",
    "meta": "with models that have shapes but no weights",
}
ENTRY_POINTS = {"onnx": "torch.onnx.export", "make_fx": "make_fx", "aot_function": "aot_function"}
PLACES: dict[str | None, str] = {
    "custom backend": "only with the script's own backend, so torch may not be at fault",
    "wrapper": "in the wrapper that torch.compile returns",
}
NOT_PROVED_A_BUG = " No release is known to match eager, so the bot can't tell whether this is intended."
ASK_FOR_SCRIPT = (
    "Please add a complete script, with its imports and inputs, that calls the compiled function."
)
COST_OPENINGS: dict[CostKind, str] = {
    "slow": "A call takes",
    "compile-time": "Compiling takes",
    "memory": "Memory peaks at",
}
TIME_UNITS = ((1, "s"), (1e-3, "ms"), (1e-6, "µs"))
SIZE_UNITS = ((1e9, "GB"), (1e6, "MB"))
# Guards and wrappers add about this much to every compiled call, however little the function does.
FIXED_COST_SECONDS = 1e-4


def verdict(report: Report, findings: Findings) -> tuple[str, str]:
    """Return the comment's headline and the line of advice under it, as Markdown."""
    if findings.test and findings.status == "not-reproduced":
        return passing_lines(findings)
    if findings.test and findings.status in ("inconclusive", "needs-repro"):
        return lines_without_a_verdict(findings)
    if findings.design and findings.status == "not-reproduced":
        return harmless_difference_lines(findings)
    if findings.may_be_intended and findings.status == "reproduced":
        return _possibly_intended_headline(findings), _what_to_do(findings)
    if findings.design and findings.status == "reproduced" and findings.by_design is not False:
        return f"{design_headline(findings)} {_seen_in(findings)}{_caveats(findings)}", _what_to_do(findings)
    if findings.is_outside_the_compiler and findings.place == "wrapper":
        return (
            "**Comes from the wrapper, not from compiling**: it also happens when nothing is compiled, as "
            f"torch.compile returns a new object, whose module is under `_orig_mod`. {_seen_in(findings)}",
            _what_to_do(findings),
        )
    if findings.is_outside_the_compiler:
        return (
            "**Fails only with the script's own backend**, so torch may not be at fault: it passes with "
            f"`eager` and `aot_eager`. {_seen_in(findings)}{_passes_on(findings)}{_rate(findings)}"
            f"{_measurements(findings)}",
            "Please look at what that backend does with the graph and with the example inputs.",
        )
    return _lines_for_status(report, findings)


def diagnosis(findings: Findings) -> str:
    """Describe the known failure that the issue matches, if any: its cause, and which remedies worked."""
    known = findings.known
    if not known:
        return ""
    opening = {
        "known-failure": "The bot's template script fails as the issue does, and gave the versions here.",
        "reproduced": f"This is a known failure: {known.title}.",
    }.get(findings.status, f"This looks like a known failure, which was not confirmed here: {known.title}.")
    remedies = [
        f"- {workaround_heading(workaround)} ({'verified' if workaround.verified else 'untested'})"
        for workaround in findings.workarounds
        if workaround.remedy and workaround.remedy.title in known.remedies and not workaround.withdrawn_in
    ]
    return paragraphs(f"{opening} {' '.join(known.cause.split())}", "\n".join(remedies)).strip()


def symptom_of(findings: Findings) -> str:
    """Return the words for the kind of failure, such as 'Hangs' or 'Wrong result'."""
    return KINDS[findings.kind or "error"].verb


def _lines_for_status(report: Report, findings: Findings) -> tuple[str, str]:
    where = f" on {findings.baseline}" if findings.baseline else ""
    match findings.status:
        case "reproduced":
            caveat = " The error's message differs from the issue's." if findings.tie == "quoted line" else ""
            return _reproduced_headline(findings) + caveat, _what_to_do(findings)
        case "known-failure":
            title = findings.known.title if findings.known else ""
            return f"**Known failure**: {title}. {_reproduced_headline(findings)}", _what_to_do(findings)
        case "not-reproduced":
            agreement, advice = not_reproduced_details(report, findings)
            return f"**Not reproduced**{where} (Linux, {_device(findings)}){agreement}", advice
        case "not-a-compile-bug":
            return _not_a_compile_bug(findings, where)
        case "needs-repro":
            return (
                f"**Needs a script that runs**: {reason_text(findings.why) or _why_no_script(report)}.",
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


def _possibly_intended_headline(findings: Findings) -> str:
    opening, last_good = "Differs from eager", ""
    if findings.last_good:
        release = findings.first_bad or f"after {findings.last_good}"
        opening, last_good = f"Changed in {findings.package} {release}", f" Last good: {findings.last_good}."
    return (
        f"**{opening}, perhaps on purpose**: {possible_intent(findings)} "
        f"{_seen_in(findings)}{last_good}{_caveats(findings)}"
    )


def _device(findings: Findings) -> str:
    device = findings.baseline.device.upper() if findings.baseline else ""
    return f"{device}, {span(findings.gpu, 80)}" if findings.gpu else device


def _not_a_compile_bug(findings: Findings, where: str) -> tuple[str, str]:
    if findings.good_releases:  # a release broke a project's test, but not through the compiler
        error = f", with {span(findings.torch_says, 300)}" if findings.torch_says else ""
        return (
            f"{_release_history(findings)}"
            f"**Not a torch.compile bug**: it fails in the same way without torch.compile{error}.",
            _what_to_do(findings),
        )
    if findings.custom_op:
        return (
            f"**Not a torch.compile bug**: the custom op {span(findings.custom_op, 80)} doesn't do what "
            "it declares, and the compiler relies on that.",
            f"Checks like those of `torch.library.opcheck` found this{where}, as shown below. "
            "Fix the op, its schema or its fake kernel, then compile again.",
        )
    return (
        f"**Not a torch.compile bug**: it fails in the same way without torch.compile{where}.",
        "The uncompiled error is below. Fix that first, then compile again.",
    )


def _further_questions(report: Report) -> str:
    questions = ""
    if not report.environment.torch:
        questions += " The issue names no version of torch: `python -m torch.utils.collect_env` prints it."
    if report.backend:
        questions += (
            f" The failure is under a third-party backend, {report.backend}, which the bot doesn't install: "
            "does it fail with plain Inductor too?"
        )
    return questions


def _why_no_script(report: Report) -> str:
    if report.syntax_error:
        return f"it is not valid Python: {span(report.syntax_error)}"
    if report.undefined_names:
        return f"it doesn't define {', '.join(span(name, 80) for name in report.undefined_names[:20])}"
    if report.script_link:
        return "it is behind a link, from which no script could be read"
    return "the issue has none"


def _reproduced_headline(findings: Findings) -> str:
    symptom = with_traced_line(findings, _symptom_sentence(findings)) + _measurements(findings)
    if findings.failure_rate and not findings.cells:  # too rare to search the releases
        failed, runs = findings.failure_rate
        return f"**Reproduced on {findings.baseline}**, in {failed} of {runs} runs. {symptom}"
    if findings.status == "known-failure" and len(findings.releases) == 1:
        return f"Seen on {findings.baseline}."
    others = "".join(_other_package(history, findings) for history in findings.others)
    never_passes = findings.by_design is None and outcome_on_the_newest(findings) != "good"
    if never_passes and _only_differs_from_eager(findings):
        symptom += NOT_PROVED_A_BUG
    return f"{_release_history(findings)}{others}{symptom}{_rate(findings)}{_caveats(findings)}"


def _only_differs_from_eager(findings: Findings) -> bool:
    """Tell whether the compiler raises nothing itself: a result differs, or the script trips over one."""
    runs = [trial.observation.compiled for trial in baseline_trials(findings) if trial.outcome == "bad"]
    errors = [run.error for run in runs if run and run.error]
    trips = any(error.call is None and error.stage in ("script", "runtime") for error in errors)
    return findings.kind == "wrong-result" or (findings.kind == "error" and trips)


def _symptom_sentence(findings: Findings) -> str:
    """Say how and where the script fails, such as 'Wrong result in Inductor (lowering `aten.sum`).'"""
    layer = f"in {LAYERS[findings.layer]}" if findings.layer in LAYERS else f"under {_entry_point(findings)}"
    stage = PLACES.get(findings.place, findings.place)
    place = " ".join(filter(None, [stage, span(findings.culprit or "", 80)]))
    if findings.place_seen_in:
        place += f", as seen in torch {findings.place_seen_in}"
    return f"{symptom_of(findings)} {layer}" + (f" ({place})." if place else ".")


def _entry_point(findings: Findings) -> str:
    runs = [trial.observation.compiled for trial in findings.trials if trial.outcome == "bad"]
    backends = (backend for run in runs if run for backend in run.backends)
    return next((ENTRY_POINTS[backend] for backend in backends if backend in ENTRY_POINTS), "torch.compile")


def _rate(findings: Findings) -> str:
    if not findings.failure_rate:
        return ""
    failed, runs = findings.failure_rate
    return f" It is intermittent: {failed} of {runs} runs fail on {findings.baseline_release}."


def _seen_in(findings: Findings) -> str:
    bad = _bad_versions(findings)
    if len(bad) < 2:
        return f"Seen on {findings.baseline}."
    return f"Seen from {findings.package} {bad[0]} to {bad[-1]}."


def _passes_on(findings: Findings) -> str:
    good = " and ".join(filter(None, [findings.last_good, findings.next_good]))
    return f" That backend works on {good}." if good else ""


def _caveats(findings: Findings) -> str:
    """Say how the failing run differed from the reporter's: in its device, its models or its script."""
    if findings.status != "reproduced":
        return ""
    differences = ["on a CPU, not on the script's GPU"] if findings.moved_to_cpu else []
    if findings.models in STAND_INS:
        differences.append(STAND_INS[findings.models])
    if made_up := sorted({kind_of(repair).makes_up for repair in findings.repairs} - {""}):
        differences.append(f"with made-up {' and '.join(made_up)}")
    text = f" Seen {', and '.join(differences)}." if differences else ""
    if author := findings.script_author:
        text += f" The script is not the reporter's: it came from {span(author, 140)}."
    return text


def _bad_versions(findings: Findings) -> list[str]:
    return [entry.version for entry in releases_tried(findings, findings) if entry.fails]


def _other_package(history: History, findings: Findings) -> str:
    """Say which releases of a second package the failure needs, and which one fixes it."""
    text = f"It fails only with {history.package} after {history.last_good}. " if history.last_good else ""
    if history.next_good:
        too = " too" if findings.next_good else ""
        again = f", but {relapse_of(history, findings)} fails again" if history.fails_again else ""
        text += f"{history.package} {history.next_good} fixes it{too}{again}. "
    return text


def _release_history(findings: Findings) -> str:
    """Say in which release the failure began, whether a later one fixes it, and which was the last good."""
    package, good = findings.package, findings.last_good
    bad_versions = _bad_versions(findings)
    fix = _fix_status(findings, bad_versions)
    if not good:
        text = f"**Reproduced on {package} {findings.baseline_release}**, {fix}. "
        if findings.baseline_release == findings.releases[0]:
            return text
        if not any(Version(bad) < Version(findings.baseline_release or bad) for bad in bad_versions):
            return f"{text}Earlier releases give no answer. "
        conclusion = ", so no regression was seen" if findings.measurement else ""
        return f"{text}No earlier release that was tried passes{conclusion}. "
    bad = next(version for version in bad_versions if Version(version) > Version(good))
    details = f"Last good: {good}{_compare_link(package, good, bad)}. "
    if between := _unlisted_between(findings, good, bad):
        details += f"Not tried between them: {between}. "
    if "first_bad" in findings.nightlies:
        details += f"First bad nightly: {findings.nightlies['first_bad']}. "
    if findings.first_bad:
        return f"**Regression in {package} {bad}**, {fix}. {details}"
    details += "The releases between give no answer. "
    return f"**Regression in {package} after {good}, by {bad}**, {fix}. {details}"


def _compare_link(package: str | None, good: str, bad: str) -> str:
    if not (package in HOMES and git_ref(good) and git_ref(bad)):
        return ""
    return f" ([compare](https://github.com/{HOMES[package]}/compare/{git_ref(good)}...{git_ref(bad)}))"


def _fix_status(findings: Findings, bad_versions: list[str]) -> str:
    """Return the clause after the bold words, such as 'fixed in 2.8.0' or 'still failing in 2.9.0'."""
    newest, good = findings.releases[-1], findings.next_good
    if not good:
        if findings.baseline_release == newest and not _broke_before_newest(findings, bad_versions):
            return "the newest release tried"
        if bad_versions[-1] == newest:
            return f"still failing in {newest}, the newest tried"
        if outcome_on_the_newest(findings) == "good":
            return f"not known to be fixed: {newest} passes, but a check didn't confirm the boundary"
        return f"not known to be fixed: releases after {bad_versions[-1]} give no answer"
    text = f"fixed in {good}" if findings.fixed_in else f"passing again by {good}"
    earlier = [version for version in bad_versions if Version(version) < Version(good)]
    last_bad = max(earlier, key=Version, default=good)
    if "fixed_in" in findings.nightlies:
        text += f" (nightly {findings.nightlies['fixed_in']})"
    elif findings.fixed_in and (between := _unlisted_between(findings, last_bad, good)):
        text += f" or before ({between} not tried)"
    if findings.fails_again:
        text += f", but failing again in {relapse_of(findings, findings)}"
    return text


def _broke_before_newest(findings: Findings, bad_versions: list[str]) -> bool:
    good, newest = findings.last_good, Version(findings.releases[-1])
    return good is not None and any(Version(good) < Version(bad) < newest for bad in bad_versions)


def _unlisted_between(findings: Findings, older: str, newer: str) -> str:
    """Name the published releases between `older` and `newer` that the matrix leaves out."""
    between = [each for each in findings.unlisted if Version(older) < Version(each) < Version(newer)]
    return f"{between[0]} to {between[-1]}" if len(between) > 2 else " and ".join(between)


def _what_to_do(findings: Findings) -> str:
    """Return the line of advice for a failure: the first two verified workarounds, or why there are none."""
    if findings.failure_rate and not findings.cells:
        return "It is too rare to tell a pass from luck, so no release is blamed and no workaround offered."
    offered = [workaround for workaround in findings.workarounds if workaround.verified][:2]
    if not offered and findings.place == "wrapper":
        return (
            "**What to write instead** (untested): call the wrapper, but use the original module otherwise."
        )
    if not offered and findings.by_design:
        return (
            "**The script has to change**, though no edit that was tried is enough. torch's message is below."
        )
    if not offered:
        return "**No workaround found** among those tried."
    label = "**What to write instead**" if findings.by_design else "**Workaround**"
    if findings.status == "known-failure":
        where, stay = " on the template", ""
    elif any(workaround.changes_release for workaround in offered):
        where, stay = "", f"stay on {findings.baseline_release} and "
    else:
        where, stay = f" on {findings.package} {findings.baseline_release}", ""
    return f"{label} (verified{where}): {', or '.join(_offer(workaround, stay) for workaround in offered)}."


def _offer(workaround: Workaround, stay: str) -> str:
    """Word one workaround. `stay` is put before a workaround that keeps the failing release."""
    title = workaround_title(workaround)
    if workaround.disables_compile:
        title += " (gives up the speed of compiling)"
    return title if workaround.changes_release else stay + title


def _measurements(findings: Findings) -> str:
    """Return a space and a sentence with the figures of a cost, a hang or a wrong result, or else ''."""
    if findings.measurement:
        return f" {describe_cost(findings.measurement)}"
    failures = (trial.observation for trial in baseline_trials(findings) if trial.outcome == "bad")
    seen = next(failures, Observation())
    if findings.kind == "hang" and seen.eager and seen.compiled and seen.compiled.limit:
        seconds, limit = seen.eager.seconds, seen.compiled.limit
        return f" Eager takes {seconds:.1f} s; compiled, it was stopped at the limit, {limit:.0f} s later."
    return how_results_differ(seen) if findings.kind == "wrong-result" else ""


def describe_cost(measured: Measurement) -> str:
    """Describe a measured run time, compile time or peak memory, compared with eager or a good release."""
    amounts, others = measured.amounts, measured.other_amounts
    over = "over " if measured.is_at_least else ""
    where = f" on {measured.release}" if measured.release else ""
    text = f"{COST_OPENINGS[measured.kind]} {over}{_with_unit(median(amounts), measured.kind)}{where}"
    if others and all(others):
        ratios = sorted(amount / other for amount, other in zip(amounts, others, strict=True))
        reference = "in eager" if measured.against == "eager" else f"on {measured.against}"
        text += f", against {_with_unit(median(others), measured.kind)} {reference}"
        text += f": {median(ratios):.1f} times"
        spread = f"{ratios[0]:.1f} to {ratios[-1]:.1f}"
    else:
        spread = f"{_with_unit(min(amounts), measured.kind)} to {_with_unit(max(amounts), measured.kind)}"
    return f"{text} ({spread} in {len(amounts)} rounds).{_counts(measured)}{_fixed_cost_note(measured)}"


def _with_unit(amount: float, kind: CostKind) -> str:
    units = SIZE_UNITS if kind == "memory" else TIME_UNITS
    size, unit = next((pair for pair in units if amount >= pair[0]), units[-1])
    decimals = 0 if amount >= 10 * size else 1
    return f"{amount / size:.{decimals}f} {unit}"


def _counts(measured: Measurement) -> str:
    """List the numbers of graphs, nodes, kernels and guards, with the good release's where they differ."""
    if not measured.counts:
        return ""
    now, before = measured.counts[0], measured.counts[-1]
    counts = [
        f"{name} {count}" + (f" (was {before[name]})" if before.get(name, count) != count else "")
        for name, count in now.items()
        if count
    ]
    return f" Counted: {', '.join(counts)}." if counts else ""


def _fixed_cost_note(measured: Measurement) -> str:
    if (measured.kind, measured.against) != ("slow", "eager"):
        return ""
    eager = median(measured.other_amounts)
    if not eager / 2 < median(measured.amounts) - eager < FIXED_COST_SECONDS:
        return ""
    return (
        " That is about the fixed cost of a compiled call, which pays off only where the call does more work."
    )
