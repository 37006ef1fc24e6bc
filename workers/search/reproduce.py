"""Looks for the reported failure, and says what it means when it isn't there."""

from dataclasses import dataclass, replace

from repro_templates.harness.request import OWN_CODE
from workers.schema.kinds import EXPECTED_RECOMPILES
from workers.schema.observation import Observation, Run
from workers.schema.reasons import Reason, ReasonCode
from workers.schema.triage import Cell, Findings, Job
from workers.script.devices import is_about_a_mock, missed_a_gpu
from workers.script.imports import missing_package
from workers.script.repairs import stops_everywhere, subjects
from workers.script.variants import ScriptVariant
from workers.search.confirm import batches
from workers.search.plan import Plan
from workers.search.trials import VariantTrials
from workers.verdict.failure import FIRM_ASPECTS, Failure, account_of, failures_in
from workers.verdict.judge import (
    Judge,
    compiles_unrecorded,
    own_mistake,
)
from workers.verdict.same_failure import is_in_the_reported_place, is_the_reported


@dataclass(frozen=True)
class SeedBudget:
    """How far other seeds are tried before a script counts as passing."""

    seeds: int
    seconds: float  # of trials, after which a slow script is spared the rest
    fewest: int  # passes, without which it isn't cleared


# These miss a failure of one run in three, and one of one in twenty, once in a hundred times.
USUAL_HUNT = SeedBudget(seeds=12, seconds=60, fewest=2)
HUNT_IF_INTERMITTENT = SeedBudget(seeds=90, seconds=900, fewest=20)


@dataclass(frozen=True)
class Baseline:
    cell: Cell
    failure: Failure
    seed: int = 0


def judge_for(job: Job, form: ScriptVariant) -> Judge:
    reported, template = job.failure, form.template

    def is_the_bug(failure: Failure) -> bool:
        if template:
            # Releases word a complaint about the set-up as they like, and the signature knows their ways.
            return template.signature.describes(failure) and (
                template.of_setup or is_the_reported(failure, reported)
            )
        if form.is_the_original:
            return any(is_the_reported(failure, one) for one in [reported, *job.further_errors])
        if is_about_a_mock(failure.evidence, form.script):
            return False
        if (
            failure.kind == "wrong-result"
            and failure.incidental
            and (form.has_stand_ins or failure.aspect != "prints")
        ):
            return False
        if reported is None:
            # Nothing says that it is the reporter's. A refusal to compile speaks for itself, unless
            # the move to the CPU may have caused it; there, a wrong result does.
            if form.lacks_gpu:
                return failure.kind == "wrong-result" and not (failure.incidental or form.has_stand_ins)
            return failure.error is not None and failure.error.stage == "dynamo"
        return is_the_reported(failure, reported) and is_in_the_reported_place(failure, reported)

    return Judge(reported.kind if reported else None, is_the_bug, bool(template and template.of_setup))


def reproduce(job: Job, plan: Plan, trials: VariantTrials) -> Baseline | Findings:
    form = trials.form
    cells = [plan.start(version) for version in plan.starts]
    # The newest release is tried whatever comes of the nearest, so it need not wait.
    for cell in cells:
        if cell is cells[0] or cell == plan.cell(plan.versions[-1], cells[0].python):
            trials.start(cell)
    for place, cell in enumerate(cells):
        # Once the likeliest have passed, the search may be long: keep the other cores busy.
        for coming in cells[place : place + trials.pool.executor.width] if place > 1 else []:
            trials.start(coming)
        if found := _answer_from(cell, job, plan, trials):
            return found
        # Before any other release, where a failure would look like a regression.
        if job.intermittent and place == 0 and (found := _hunt(cell, job, plan, trials)):
            return found
    return _without_failure(job, plan, trials, cells) if form.is_the_original else _unproved(cells[0], trials)


def _is_unnoticed(failure: Failure, cell: Cell, job: Job, plan: Plan) -> bool:
    """A side effect that the script doesn't show, in a torch that the reporter can't have seen it in."""
    is_near_theirs = job.environment.torch and (
        plan.package != "torch" or cell.packages["torch"] in plan.neighbours
    )
    return failure.incidental and failure.aspect in FIRM_ASPECTS and not is_near_theirs


def _unproved(cell: Cell, trials: VariantTrials) -> Findings:
    """A changed script that doesn't show the failure says nothing of the original."""
    observation = trials.observe(cell)
    outcome, why = trials.judge.outcome(observation)
    if trials.form.lacks_gpu and why not in (Reason("no-stand-in"), Reason("arguments-refused")):
        eager = observation.eager
        stops_early = eager and eager.ended != "finished" and not eager.calls
        why = Reason(
            "passes-on-cpu" if outcome == "good" else "stops-on-cpu" if stops_early else "differs-on-cpu"
        )
        return Findings(status="needs-gpu", why=why, baseline=cell, evidence=_evidence(observation, trials))
    repairs = trials.form.repairs
    if outcome == "good" and (added := subjects(repairs, "added")):
        why = Reason("passes-with-added", ", ".join(added))
    elif outcome == "good" and subjects(repairs, "left-out"):
        why = Reason("passes-without-import")
    elif outcome == "good":
        why = Reason("passes-repaired" if repairs else "passes-with-stand-ins")
    return in_doubt(cell, observation, why, trials)


def _hunt(cell: Cell, job: Job, plan: Plan, trials: VariantTrials) -> Baseline | Findings | None:
    hunt = HUNT_IF_INTERMITTENT if job.intermittent else USUAL_HUNT
    # No number of passes of a changed script clears the report, and each form of it is hunted in turn.
    seconds = hunt.seconds if trials.form.is_the_original else USUAL_HUNT.seconds
    eager = trials.observe(cell).eager
    if not eager or not (eager.calls or eager.ended == "finished"):
        return None
    for seeds in batches(trials, cell, range(hunt.seeds), max(2, trials.pool.executor.width), seconds):
        if found := next(filter(None, (_failure_in(cell, seed, job, plan, trials) for seed in seeds)), None):
            return found
    return None


def _failure_in(
    cell: Cell, seed: int, job: Job, plan: Plan, trials: VariantTrials
) -> Baseline | Findings | None:
    """The compiler's failure, or the reporter's own."""
    observation = trials.observe(cell, seed=seed)
    failure = trials.judge.bug_in(observation)
    if failure and _is_unnoticed(failure, cell, job, plan):
        return None
    blame = Findings(status="not-a-compile-bug", kind="error", layer="user", baseline=cell)
    error = own_mistake(observation, job.failure, failure)
    if error and _may_be_blamed(cell, job, trials):
        return blame.model_copy(update={"evidence": error.traceback})
    contract = observation.broken_contract
    if failure and contract and _may_follow_from(contract.operator, failure):
        evidence = f"{contract.operator}: {contract.detail}\n\n{failure.evidence}"
        return blame.model_copy(
            update={"kind": failure.kind, "custom_op": contract.operator, "evidence": evidence}
        )
    # With an edit of ours in it, an error that eager meets too is nobody's that we know of.
    return Baseline(cell, failure, seed) if failure and not error else None


def _may_be_blamed(cell: Cell, job: Job, trials: VariantTrials) -> bool:
    """Whether an error without torch.compile is the reporter's, and not of our making."""
    if not trials.form.is_the_original:
        return False
    # Their own traceback shows that neither the reader's repairs nor another release brought it about.
    is_their_release = (job.environment.torch or "").partition("+")[0] in ("", cell.packages["torch"])
    return job.failure is not None or (is_their_release and not job.repaired)


def _may_follow_from(operator: str, failure: Failure) -> bool:
    """Dynamo only calls an op's fake kernel. The later layers rely on all that the op declares."""
    if failure.kind == "error" and failure.error and failure.error.stage == "dynamo":
        is_named = operator.replace("::", ".") in failure.error.message.replace("::", ".")
        return (
            is_named or "TorchRuntimeError" in failure.error.chain
        )  # a later op is upset by its fake result
    return failure.kind in ("error", "wrong-result", "crash")


def _answer_from(cell: Cell, job: Job, plan: Plan, trials: VariantTrials) -> Baseline | Findings | None:
    if found := _failure_in(cell, 0, job, plan, trials):
        return found
    observation = trials.observe(cell)
    if (
        package := missing_package(observation.eager) or missing_package(observation.compiled)
    ) and package != "triton":  # a GPU runner has that
        return in_doubt(cell, observation, Reason("missing-package", package), trials)
    if stops_everywhere(observation.eager):
        return in_doubt(cell, observation, Reason("fails-in-eager"), trials)
    if observation.not_run == "not-installed" and subjects(trials.form.repairs, "added"):
        return in_doubt(cell, observation, Reason("not-installed"), trials)
    _, why = trials.judge.outcome(observation)
    if why != Reason("never-called") or job.intermittent:
        return None
    if observation.prints_differ and trials.judge.looking_for == "wrong-result":
        return in_doubt(cell, observation, Reason("prints-without-calls"), trials)
    return Findings(status="needs-repro", why=why, baseline=cell)


def _without_failure(job: Job, plan: Plan, trials: VariantTrials, cells: list[Cell]) -> Baseline | Findings:
    own = [cell for cell in cells if cell.packages[plan.package] in plan.reporters]
    for cell in own or cells[:1]:
        first = trials.observe(cell)
        if cell.device == "cpu" and first.eager and missed_a_gpu(first.eager):
            return Findings(
                status="needs-gpu", why=Reason("uses-gpu"), baseline=cell, evidence=_evidence(first, trials)
            )
        if (job.intermittent or not _doubt(first, trials)) and (found := _hunt(cell, job, plan, trials)):
            return found
        seen = trials.observed(cell)
        doubts = [(observation, doubt) for observation in seen if (doubt := _doubt(observation, trials))]
        # Another seed may upset the script itself, which says nothing of the compiler.
        passes = len(seen) - len(doubts)
        if (
            _doubt(first, trials)
            or len(doubts) > passes
            or any(trials.judge.failures(observation) for observation, _ in doubts)
        ):
            return in_doubt(cell, *doubts[0], trials)
        if passes < (HUNT_IF_INTERMITTENT if job.intermittent else USUAL_HUNT).fewest:
            return in_doubt(cell, first, Reason("too-few-runs", str(passes)), trials)
    if own and (line := _unreached_line(job, own[0], trials)):
        return Findings(status="inconclusive", why=Reason("line-not-reached", line), baseline=own[0])
    if own and not job.other_code:
        evidence = _evidence(trials.observe(own[0]), trials)
        return Findings(status="not-reproduced", baseline=own[0], passes_as_written=True, evidence=evidence)
    code: ReasonCode = "other-code" if own else "passes-elsewhere"
    return Findings(status="inconclusive", why=Reason(code), baseline=cells[0], passes_as_written=True)


def _unreached_line(job: Job, cell: Cell, trials: VariantTrials) -> str | None:
    """The reported failing line, if the script has it and an eager run doesn't come to it."""
    reported = (job.failure.line or "").strip() if job.failure else ""
    lines = enumerate(trials.form.script.split("\n"), start=1)
    places = {number for number, line in lines if reported and line.strip() == reported}
    if not places:
        return None
    experiment = replace(trials.experiment(cell, None, 0), covers=OWN_CODE)
    coverage = trials.pool.executor.observe(experiment, lambda activity: None).observation.coverage
    return None if any(places & ran.keys() for ran in coverage.values()) else reported


def _doubt(observation: Observation, trials: VariantTrials) -> Reason | None:
    """Why this run doesn't clear the report. That takes more than a `good` outcome."""
    outcome, why = trials.judge.outcome(observation)
    if outcome == "other":
        return why
    if compiles_unrecorded(observation):
        return Reason("unrecorded")
    if observation.eager and (gap := _not_put_to_the_test(observation.eager)):
        return gap
    compiled = observation.compiled or Run(ended="finished")
    if compiled.traces == compiled.calls > 0 and trials.judge.looking_for not in ("error", "crash", "hang"):
        return Reason("incomparable")  # it traces, and never calls the result
    graphs = compiled.graphs
    if trials.judge.looking_for == "recompile" and graphs > 1 + EXPECTED_RECOMPILES:
        return Reason("many-graphs", str(graphs))
    if trials.judge.looking_for not in (None, "wrong-result") or observation.prints_show_rounding:
        return None
    if observation.side_effects and not observation.check:
        return Reason("side-effect")
    # Prints that differ beside rounding are most often timings.
    if observation.prints_differ and observation.comparison and observation.comparison.result == "identical":
        return Reason("prints-differ")
    return None


def _not_put_to_the_test(eager: Run) -> Reason | None:
    if "missing package" in eager.asked:
        return Reason("passes-lacking-package")
    if eager.uncovered_call is not None:
        return Reason("not-as-traced")
    return Reason("test-skipped") if "skip" in eager.asked else None


def _evidence(observation: Observation, trials: VariantTrials) -> str | None:
    runs = [run for run in (observation.eager, observation.compiled) if run]
    accounts = [failure.evidence for failure in failures_in(observation, trials.judge.looking_for)]
    accounts += [run.error.traceback for run in runs if run.error]
    if observation.comparison and observation.comparison.detail:
        accounts = ["\n\n".join([*accounts[:1], account_of(observation.comparison)])]
    accounts += [effect.detail for effect in observation.side_effects]
    accounts += [f"It stood here at the limit:\n{run.stack}" for run in runs if run.stack]
    if observation.prints_differ and observation.plain and observation.compiled:
        accounts.append(
            f"Uncompiled:\n{observation.plain.output[:1500]}\nCompiled:\n{observation.compiled.output[:1500]}"
        )
    return next(iter(accounts), None)


def in_doubt(cell: Cell, observation: Observation, why: Reason | None, trials: VariantTrials) -> Findings:
    if any(not failure.incidental for failure in failures_in(observation, trials.judge.looking_for)):
        why = Reason("not-as-reported")
    return Findings(status="inconclusive", why=why, baseline=cell, evidence=_evidence(observation, trials))
