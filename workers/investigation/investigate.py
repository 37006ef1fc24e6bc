"""The steps of an investigation: the issue's own script first, then the templates of known failures."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime, time
from typing import Literal

from workers.environments.packages import COMPANIONS, project_of
from workers.investigation import templates, tries
from workers.investigation.devices import missed_a_gpu, wants_gpu
from workers.investigation.examine import examine
from workers.investigation.executor import TrialExecutor
from workers.investigation.imports import missing_package, without_import
from workers.investigation.plan import Plan, make_plan
from workers.investigation.reproduce import Baseline, judge_for, reproduce
from workers.investigation.trials import TrialPool, VariantTrials
from workers.investigation.variants import script_variants
from workers.known import KnownFailure, known_failures
from workers.schema.reasons import Reason
from workers.schema.triage import Findings, Job, Progress, Trial

MOST_ADDED = 4  # packages, for one script
VERDICTS = ("reproduced", "known-failure", "not-a-compile-bug")


def investigate(
    job: Job, executor: TrialExecutor, on_progress: Callable[[Progress], None], known: Sequence[Trial] = ()
) -> Findings:
    # The bot may be of a later release than this runner, and know more.
    suspected = [known_failures()[name] for name in job.known_failures if name in known_failures()]
    with TrialPool(executor, on_progress, known) as pool:
        pool.remaining = ["other releases", "layer and workarounds"]
        findings = _conclude(job, suspected, pool)
    return findings.model_copy(update={"trials": pool.judged()})


def _conclude(job: Job, suspected: list[KnownFailure], pool: TrialPool) -> Findings:
    for template in suspected:
        if templates.lacks_gpu_for(template, job):
            return templates.with_advice(
                Findings(status="needs-gpu", why=Reason("known-gpu-failure")), template
            )
    findings = _follow(job.snippet, job, pool) if job.snippet else Findings(status="needs-repro")
    if findings.status in VERDICTS:
        return findings
    for template in suspected:
        # If the issue's own script runs and passes, only the reporter's machine can explain the failure.
        if template.script and (template.of_setup or not findings.passes_as_written):
            in_its_place = templates.template_job(job, template, pool.executor.pythons())
            found = _follow(template.script, in_its_place, pool, template)
            if found.status == "known-failure":
                return found
    untried = [template for template in suspected if not template.script]
    return templates.with_advice(findings, untried[0]) if untried else findings


def _follow(
    script: str,
    job: Job,
    pool: TrialPool,
    template: KnownFailure | None = None,
    left_out: Sequence[str] = (),
    added: Sequence[str] = (),
) -> Findings:
    """Looks for the failure in each form of the script, and examines the first that has it."""
    plan = make_plan(script, job, pool.executor, nearest_only=template is not None, added=added)
    misses, fit = [], None
    for form in script_variants(script, job, pool.executor, template, left_out, added):
        trials = VariantTrials(pool, form, job.variables, judge_for(job, form))
        fit = _device_fit(job, plan, trials) if form.names_a_gpu else fit
        if (form.names_a_gpu and fit == "other") or (form.lacks_gpu and fit == "same"):
            continue
        found = reproduce(job, plan, trials)
        if isinstance(found, Baseline):
            findings = examine(found, plan, trials, job)
            asked = tries.answer(job.attempts, findings.baseline or found.cell, found.failure, trials)
            return _described(findings.model_copy(update={"answers": asked}), script, plan, trials)
        if form.names_a_gpu and fit == "perhaps":
            continue  # only a failure says anything of a reporter who may have had a GPU
        missing = missing_package(trials.observe(found.baseline).eager) if found.baseline else None
        if missing and (shorter := without_import(script, missing)):
            return _follow(shorter, job, pool, template, [*left_out, missing], added)
        if missing and (package := _package_for(missing, job, plan, pool.executor, added)):
            further = _follow(script, job, pool, template, left_out, [*added, package])
            # A project of that name may be anyone's, and then the script still lacks its own.
            if further.why not in (Reason("fails-in-eager"), Reason("not-installed")):
                return further
        unanswered = {"answers": tries.unanswered(job.attempts)}
        misses.append(_described(found.model_copy(update=unanswered), script, plan, trials))
        if found.status in ("not-a-compile-bug", "not-reproduced", "needs-repro") or found.passes_as_written:
            return misses[-1]
        plan = plan.narrowed()
    return misses[0]


def _package_for(
    module: str, job: Job, plan: Plan, executor: TrialExecutor, added: Sequence[str]
) -> str | None:
    name = project_of(module)
    if len(added) >= MOST_ADDED or name in [companion.partition("==")[0] for companion in plan.companions]:
        return None
    if name in COMPANIONS.values():  # a package that we added imports it
        return name
    start = plan.start(plan.starts[0])
    date = plan.release(plan.starts[0]).date
    if job.environment.date:
        date = datetime.combine(job.environment.date, time.max, UTC)
    return executor.find_wheel(name, job.environment.packages.get(name), date, start.python)


def _device_fit(job: Job, plan: Plan, trials: VariantTrials) -> Literal["same", "perhaps", "other"]:
    """Whether a script that names a GPU takes, as written, the same path on this CPU as for the reporter."""
    eager, has_gpu = trials.observe(plan.start(plan.starts[0])).eager, job.environment.has_gpu
    if eager is None or missed_a_gpu(eager):
        return "other"
    # A library may choose the device, too.
    if has_gpu is False or not ("gpu" in eager.asked or plan.imported):
        return "same"
    return "other" if has_gpu or plan.imported else "perhaps"


def _described(findings: Findings, script: str, plan: Plan, trials: VariantTrials) -> Findings:
    form = trials.form
    run = trials.observe(findings.baseline).eager if findings.baseline else None
    return findings.model_copy(
        update={
            **({} if findings.package else {"package": plan.package, "releases": plan.versions}),
            "script": form.script,
            "form": form.name,
            "moved_to_cpu": form.lacks_gpu and wants_gpu(script),
            "models": form.models,
            "left_out": list(form.left_out),
            "added": list(form.added),
            "changes": form.changes + (run.stand_ins if run else []),
        }
    )
