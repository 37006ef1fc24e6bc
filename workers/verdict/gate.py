"""The gate: the only module that makes a status, a boundary, a layer, a workaround or a cause.

Each claim needs a witness, which is a typed record of the trials that prove it. Without one there is no
verdict. To mend a false verdict, make a witness stricter.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from packaging.version import Version

from workers.schema.follow_up import Cause
from workers.schema.observation import BrokenContract, ResultOfTest, Run
from workers.schema.reasons import Reason, ReasonCode
from workers.schema.triage import Cell, Design, Findings, History, Job, Outcome, Override, Status, Workaround
from workers.verdict import observations, own_result, reporter
from workers.verdict.design import (
    NEW_DEFAULT,
    design_of,
    design_of_a_default,
    design_of_a_new_default,
    design_of_a_pass,
)
from workers.verdict.failure import Failure
from workers.verdict.layers import CompilerLocation, locate, locate_in_later_releases
from workers.verdict.patches import PatchEvidence
from workers.verdict.tie import Tie, tie_of
from workers.verdict.witness import (
    CandidateFailure,
    Evidence,
    Fix,
    NoVerdict,
    Passed,
    Proposal,
    Repeated,
    Reproduced,
    SearchScope,
    UserError,
    Verdict,
    falls_back,
    is_proved_good,
    is_still_bad,
    plain_run,
    repeated,
    settled_outcome,
)

# Returns the releases of torchvision and torchaudio that must be installed with a cell's torch.
TiedReleases = Callable[[Cell], dict[str, str]]
# With no verdict, the status says whether a GPU or a better script would help. The default is `inconclusive`.
STATUS_OF: dict[ReasonCode, Status] = {
    **dict.fromkeys(("never-called", "fragment-fails-otherwise"), "needs-repro"),
    **dict.fromkeys(("uses-gpu", "known-gpu-failure", "needs-other-device", "cost-on-cpu"), "needs-gpu"),
    **dict.fromkeys(("passes-on-cpu", "differs-on-cpu", "stops-on-cpu", "no-tie-on-cpu"), "needs-gpu"),
}
PASSING_REASONS: tuple[ReasonCode, ...] = (
    "passes-elsewhere",
    "other-code",
    "passes-repaired",
    "not-as-shown",
)


def decide(
    job: Job, evidence: Evidence, scope: SearchScope, candidate: CandidateFailure | None = None
) -> Verdict:
    """Return the verdict that the trials prove, or a `NoVerdict` that says what they showed instead."""
    if blamed := _user_error(job, evidence, scope):
        return blamed
    if candidate:
        return _reproduced(job, evidence, scope, candidate)
    if obstacle := observations.obstacle_in(scope.cells[-1], job, evidence):
        return obstacle
    if not evidence.variant.is_the_original:
        untied = observations.without_a_tie(scope.cells, evidence)
        return untied or observations.of_a_changed_script(scope.cells[0], evidence)
    return _passed(job, evidence, scope)


def tie_for(job: Job, evidence: Evidence, scope: SearchScope, candidate: CandidateFailure) -> Tie | None:
    """Return what links the candidate to the failure that the issue reports, or None if nothing does."""
    passes_near = any(trial.outcome == "good" for cell in scope.near for trial in evidence.trials_in(cell))
    passes_near &= candidate.cell not in scope.own  # the reporter names the failing release too
    is_near = candidate.cell in scope.near
    seen, variant = candidate.observation, evidence.variant
    return tie_of(candidate.failure, seen, job, variant, is_near=is_near, passes_near=passes_near)


def _reproduced(
    job: Job, evidence: Evidence, scope: SearchScope, candidate: CandidateFailure
) -> Reproduced | NoVerdict:
    """Accept the candidate if it matches the report, fails repeatedly, and fails in a plain run too."""
    cell, failure, seen = candidate.baseline, candidate.failure, candidate.observation
    trials = evidence.trials_in(cell)
    tie = tie_for(job, evidence, scope, candidate)
    bad, plain = repeated(trials, "bad"), plain_run(evidence, cell, "bad")
    uncompiled = [trial.observation.plain or trial.observation.eager for trial in trials]
    errors = [(run.error.type, run.error.user_line) for run in uncompiled if run and run.error]
    # If only some eager runs raise this error, the script fails by chance. If all do, it is a later typo.
    is_chance = failure.error and (failure.error.type, failure.error.user_line) in errors
    lacking: ReasonCode
    if reporter.own_mistake(seen, job.failure, failure) or reporter.broken_contract(seen, failure):
        lacking = "perhaps-own-mistake"
    elif is_chance and len(errors) < len(trials):
        lacking = "fails-by-itself"
    elif not tie:
        lacking = "no-tie"
    elif candidate.own_code:
        return NoVerdict(candidate.own_code, cell, failure.evidence)
    elif not bad:
        lacking = "seen-once"
    elif not plain:
        return NoVerdict(Reason("not-in-plain-run"), cell, failure.evidence)
    else:
        return Reproduced(candidate, tie, bad, plain)
    return NoVerdict(Reason(lacking), cell, failure.evidence)


def _user_error(job: Job, evidence: Evidence, scope: SearchScope) -> UserError | None:
    """Blame the reporter only if the unchanged script, on their release, shows a mistake in every run."""
    if not evidence.variant.is_the_original or job.repaired:
        return None
    # With no version in the issue, only a quoted error can show that our release is like the reporter's.
    is_comparable = job.failure is not None or job.is_script
    for cell in scope.own or (scope.near if is_comparable else []):
        trials = evidence.trials_in(cell)
        seen = [(trial.observation, evidence.judge.bug_in(trial.observation)) for trial in trials]
        errors = [reporter.own_mistake(observation, job.failure, bug) for observation, bug in seen]
        contracts = [reporter.broken_contract(observation, bug) for observation, bug in seen]
        runs = repeated(trials, trials[0].outcome, len(trials)) if trials else None
        if runs and errors[0] and all(errors):
            return UserError(errors[0], runs)
        if runs and contracts[0] and all(contracts) and (failure := seen[0][1]):
            return UserError(
                contracts[0], runs, CandidateFailure(cell, trials[0].seed, failure, seen[0][0], cell)
            )
    return None


def _passed(job: Job, evidence: Evidence, scope: SearchScope) -> Passed | NoVerdict:
    """Say `not-reproduced` only if the unchanged script passes on each release that may be theirs."""
    runs = []
    for cell in scope.own or scope.cells[:1]:
        passes = _passes_in(cell, job, evidence)
        if isinstance(passes, NoVerdict):
            return passes
        runs.append(passes)
    if not scope.own:
        untied = observations.without_a_tie(scope.cells, evidence)
        return untied or NoVerdict(Reason("passes-elsewhere"), scope.cells[0])
    cell = scope.own[0]
    # If the script's own check fails from mere rounding or random numbers, the plain run can't pass either.
    compiled = evidence.first_in(cell).compiled
    is_explained = compiled and compiled.ended != "finished"
    unseen = reporter.shown_but_not_seen(job, [trial.observation for trial in runs[0].trials])
    requirements: list[tuple[object, Reason]] = [
        (is_explained or not job.other_code, Reason("other-code")),
        (not job.repaired, Reason("passes-repaired")),
        (is_explained or plain_run(evidence, cell, "good"), Reason("differs-in-plain-run")),
        (not unseen, Reason("not-as-shown", unseen or "")),
    ]
    lacking = next((reason for is_met, reason in requirements if not is_met), None)
    return NoVerdict(lacking, cell) if lacking else Passed(runs)


def _passes_in(cell: Cell, job: Job, evidence: Evidence) -> Repeated | NoVerdict:
    """Return the cell's passing trials if there are enough for `not-reproduced`, or else why not."""
    if no_gpu := observations.lacks_a_gpu(cell, evidence):
        return no_gpu
    trials = evidence.trials_in(cell)
    doubts = [(trial, reporter.doubt_about(trial.observation, evidence.judge)) for trial in trials]
    clear = [trial for trial, doubt in doubts if not doubt]
    doubted = [(trial.observation, doubt) for trial, doubt in doubts if doubt]
    # A seed may break the script itself. That says nothing about the compiler, so such runs are ignored.
    failing = [(seen, doubt) for seen, doubt in doubted if evidence.judge.failures(seen)]
    if doubted and (failing or trials[0] not in clear[:1] or len(doubted) > len(clear)):
        seen, doubt = (failing or doubted)[0]
        return observations.observed(doubt, cell, seen, evidence)
    fewest = reporter.FEWEST_PASSES_IF_INTERMITTENT if job.intermittent else reporter.FEWEST_PASSES
    return repeated(clear, "good", fewest) or NoVerdict(Reason("too-few-runs", str(len(clear))), cell)


def findings_of(
    verdict: Verdict,
    evidence: Evidence,
    proposal: Proposal | None = None,
    tied_to: TiedReleases = lambda cell: {},
) -> Findings:
    """Turn a verdict into findings. Keep only those parts of the search's proposal that trials prove."""
    match verdict:
        case Reproduced():
            findings = _with_claims(verdict, evidence, proposal or Proposal(), tied_to)
            uncompiled = evidence.trials_in(verdict.candidate.baseline, own_result.UNCOMPILED)
            if own_result.always_fails_uncompiled(verdict.candidate.observation, uncompiled):
                # The test fails without the compiler too, but its project still wants the first bad release.
                return findings.model_copy(
                    update={"status": "not-a-compile-bug", "layer": "user", "design": None}
                )
            return findings
        case UserError(cause=BrokenContract() as contract, candidate=CandidateFailure(failure=failure)):
            return Findings(
                status="not-a-compile-bug",
                kind=failure.kind,
                layer="user",
                baseline=verdict.runs.trials[0].cell,
                custom_op=contract.operator,
                evidence=f"{contract.operator}: {contract.detail}\n\n{failure.evidence}",
            )
        case UserError():
            cell, account = verdict.runs.trials[0].cell, getattr(verdict.cause, "traceback", None)
            return Findings(
                status="not-a-compile-bug", kind="error", layer="user", baseline=cell, evidence=account
            )
        case Passed():
            first = verdict.runs[0].trials[0]
            account = observations.account(first.observation, evidence)
            return Findings(
                status="not-reproduced",
                baseline=first.cell,
                passes_as_written=True,
                evidence=account,
                design=design_of_a_pass(first.observation),
            )
        case NoVerdict():
            why = verdict.why or Reason("no-report")
            passes = evidence.variant.is_the_original and why.code in PASSING_REASONS
            return without_trials(why).model_copy(
                update={"baseline": verdict.cell, "evidence": verdict.account, "passes_as_written": passes}
            )


def without_trials(why: Reason | None) -> Findings:
    """Return findings that claim nothing. If `why` is None, the issue had no script to run."""
    return Findings(status=STATUS_OF.get(why.code, "inconclusive") if why else "needs-repro", why=why)


def of_a_fragment(findings: Findings) -> Findings:
    """Ask for a whole script, as this one lacks names. Keep any failure that it had once it was repaired."""
    if not (findings.repairs and findings.why in (Reason("not-as-reported"), Reason("no-tie"))):
        return without_trials(None)
    why = Reason("fragment-fails-otherwise")
    return findings.model_copy(update={"status": STATUS_OF[why.code], "why": why})


def of_a_plain_run(result: ResultOfTest, cell: Cell | None) -> Findings:
    """Return the findings for a project's test from its result in the pytest run of the whole suite.

    Nobody has reported that the test fails, so one pass is enough. A test that failed there has since passed
    when run alone.
    """
    if result.outcome == "passed":
        return Findings(status="not-reproduced", baseline=cell, passes_as_written=True)
    reasons = {"skipped": Reason("skipped", result.message), "timed-out": Reason("time-limit")}
    findings = without_trials(reasons.get(result.outcome, Reason("only-with-other-tests")))
    evidence = ": ".join(filter(None, [result.type, result.message])) if result.outcome == "failed" else None
    return findings.model_copy(update={"baseline": cell, "evidence": evidence})


def located_like(leader: Findings, findings: Findings) -> Findings:
    """Copy the leader's layer to another test's findings, if both have the same releases and cures."""
    cures = [[fix.override for fix in each.workarounds if fix.override] for each in (leader, findings)]
    is_alike = (leader.status, leader.good_releases) == (findings.status, findings.good_releases)
    if not (is_alike and cures[0] == cures[1]):
        return findings
    return findings.model_copy(update={name: getattr(leader, name) for name in ("layer", "place", "culprit")})


def without_a_failure(*, is_compile: bool) -> Findings:
    """Return the findings for an issue that reports no compiler bug, such as a question or a request."""
    return Findings(status="labelled" if is_compile else "ignored")


def _with_claims(
    verdict: Reproduced, evidence: Evidence, proposal: Proposal, tied_to: TiedReleases
) -> Findings:
    """Return the findings for a reproduced failure, with its proved boundaries, layer and workarounds."""
    candidate, template, rate = verdict.candidate, evidence.variant.template, evidence.rate
    cell, compiled = candidate.baseline, candidate.observation.compiled
    histories = [_proved(history, evidence) for history in proposal.histories]
    location = CompilerLocation(None)
    if proposal.is_located:
        location = locate(_Recorded(evidence, cell), on_gpu=cell.device == "cuda")
        location = locate_in_later_releases(location, cell, histories, partial(_Recorded, evidence))
    elif candidate.measurement and histories[0].last_good and compiled and compiled.backends == ["eager"]:
        location = CompilerLocation("dynamo")  # with this backend, only Dynamo runs
    if candidate.failure.on_the_wrapper and candidate.failure.kind == "wrong-result":
        location = CompilerLocation(location.layer, "wrapper")
    package = (histories[0].package if histories else None) or "torch"
    in_place = [each for fix in proposal.fixes if (each := _verified(fix, evidence, cell, package))]
    answered = [trial for trial in evidence.trials_in(cell) if trial.outcome != "other"]
    return Findings(
        **dict(histories[0]) if histories else {},
        status="known-failure" if template else "reproduced",
        kind=candidate.failure.kind,
        baseline=cell,
        evidence=candidate.failure.evidence or None,
        reproducer=None if template else verdict.plain.reproducer,
        tie=verdict.tie.value,
        failure_rate=None if rate.is_steady else (len(verdict.bad.trials), len(answered)),
        measurement=candidate.measurement,
        design=_design(verdict, evidence, histories, in_place),
        traced=None if template else candidate.failure.place,
        torch_says=_reason_given(candidate.failure),
        others=histories[1:],
        known=template.diagnosis if template else proposal.known,
        layer=location.layer,
        place=location.part,
        culprit=location.culprit,
        place_seen_in=location.seen_in,
        workarounds=ranked_workarounds(histories, cell, in_place, tied_to),
    )


def _verified(fix: Fix, evidence: Evidence, cell: Cell, package: str) -> Workaround | None:
    """Return the workaround as verified if its trials pass, else None. Untried advice stays untested."""
    if not fix.tried_as:
        return fix.workaround
    if settled_outcome(evidence, cell, fix.tried_as) != "good":
        return None
    proved = {"verified": True, "package": package, "verified_on": cell.packages[package]}
    if falls_back(evidence, cell, fix.tried_as):
        proved["disables_compile"] = True
    return fix.workaround.model_copy(update=proved)


def _design(
    verdict: Reproduced, evidence: Evidence, histories: list[History], fixes: list[Workaround]
) -> Design | None:
    """Return whether torch intends the failure. It can only do so if the newest release fails too."""
    if not histories:
        return None
    history = histories[0]
    if history.last_good and not history.next_good:
        with_the_default = evidence.trials_in(history.cell_of(history.last_good), NEW_DEFAULT)
        if design := design_of_a_new_default(with_the_default):
            return design
    newest = [cell for cell in history.cells if cell.packages[history.package or ""] == history.releases[-1]]
    for seen in (trial.observation for cell in newest for trial in evidence.trials_in(cell)):
        if failure := evidence.judge.bug_in(seen):
            return design_of(verdict.candidate.failure, failure, seen, fixes) or design_of_a_default(fixes)
    return None


def _reason_given(failure: Failure) -> str | None:
    """Return torch's own one-line explanation of the failure."""
    if failure.advice and failure.advice.explanation:
        return failure.advice.explanation
    if failure.event:
        return failure.event.summary
    if not (failure.error and failure.kind == "error"):
        return None
    line = f"{failure.error.type}: {failure.error.message}".strip().partition("\n")[0].rstrip(": ")
    # torch puts the arguments in the middle of a long message, and the reason at its end.
    return line if len(line) <= 300 else f"{line[:110]} ... {line[-180:]}"


def _proved(history: History, evidence: Evidence) -> History:
    """Return the history without any boundary that lacks a proved good release and a bad one."""
    cells = {cell.packages[history.package or ""]: cell for cell in history.cells}
    bad = [Version(version) for version, cell in cells.items() if is_still_bad(evidence, cell)]

    def is_good(version: str | None) -> bool:
        return version in cells and is_proved_good(evidence, cells[version or ""])

    nightlies: dict[str, str] = {str(name): day for name, day in history.nightlies.items()}
    lacking: dict[str, Any] = {}
    if not (is_good(history.last_good) and any(each > Version(history.last_good or "") for each in bad)):
        lacking |= {"last_good": None, "first_bad": None}
    if history.first_bad and Version(history.first_bad) not in bad:
        lacking["first_bad"] = None
    if not (is_good(history.next_good) and any(each < Version(history.next_good or "") for each in bad)):
        lacking |= {"next_good": None, "fixed_in": None, "fails_again": False}
    for release, good, other in (
        ("last_good", "last_good", "first_bad"),
        ("next_good", "fixed_in", "last_bad"),
    ):
        if release in lacking or not is_good(nightlies.get(good)):
            nightlies = {name: day for name, day in nightlies.items() if name not in (good, other)}
    return history.model_copy(update=lacking | {"nightlies": nightlies})


def is_proved_bad(evidence: Evidence, cell: Cell) -> bool:
    """Tell whether the reproducer, run with no harness, shows the bug in this cell."""
    return plain_run(evidence, cell, "bad") is not None


def is_confirmed(evidence: Evidence, cell: Cell) -> bool:
    """Tell whether the cell's outcome is certain enough for it to be named as one side of a boundary."""
    return is_proved_good(evidence, cell) or is_still_bad(evidence, cell)


def cause_of(proposed: Cause, evidence: PatchEvidence) -> Cause | None:
    """Return the cause as verified, if its patch cures the script and leaves the compiler whole."""
    return proposed.model_copy(update={"verified": True}) if evidence.is_a_cure else None


@dataclass(frozen=True)
class _Recorded:
    """Answers the questions of `locate` from trials that have already run, and starts none."""

    evidence: Evidence
    cell: Cell

    def settled(self, override: Override | None) -> Outcome:
        return settled_outcome(self.evidence, self.cell, override)

    def first_outcome(self, override: Override) -> Outcome:
        return next((trial.outcome for trial in self.evidence.trials_in(self.cell, override)), "other")

    def compiled_run(self, override: Override | None) -> Run | None:
        trials = self.evidence.trials_in(self.cell, override)
        failing = [trial for trial in trials if trial.seed == self.evidence.rate.seeds[0]]
        return failing[0].observation.compiled if failing else None


def ranked_workarounds(
    histories: Sequence[History], baseline: Cell, on_the_baseline: list[Workaround], tied_to: TiedReleases
) -> list[Workaround]:
    """Return all workarounds, the cheapest for the user first.

    The nearest good release leads, then come the changes that work on the bad release. Untested workarounds
    and those that give up compiling go last.
    """
    moves = [(history, history.next_good) for history in histories]
    moves += [(history, history.last_good) for history in histories]
    releases = [
        _move(history, version, baseline, tied_to)
        for history, version in moves
        if version and "+" not in version  # pip can't install a local build
    ]
    return sorted(
        [*releases[:1], *on_the_baseline, *releases[1:]],
        key=lambda workaround: (not workaround.verified, workaround.disables_compile),
    )


def _move(history: History, version: str, baseline: Cell, tied_to: TiedReleases) -> Workaround:
    """Return the workaround that upgrades or downgrades to a good release."""
    package = history.package or ""
    cell = history.cell_of(version)
    along = {name: release for name, release in cell.packages.items() if release != baseline.packages[name]}
    pins = {package: version} | along
    with_libraries = len(pins) > 1
    pins |= tied_to(cell) if "torch" in pins else {}
    return Workaround(
        kind="upgrade" if version == history.next_good else "downgrade",
        with_libraries=with_libraries,
        code=f"pip install {' '.join(f'{name}=={release}' for name, release in pins.items())}",
        verified=True,
        package=package,
        verified_on=version,
    )
