"""Runs an investigation. It tries the issue's script, then repaired and linked ones, then known failures."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime, time
from functools import partial
from typing import Literal

from workers.environments.packages import COMPANIONS, LIBRARIES, WELL_KNOWN, project_of
from workers.known import KnownFailure, known_failures
from workers.schema.kinds import COSTS
from workers.schema.observation import Observation
from workers.schema.reasons import Reason
from workers.schema.triage import Findings, Job, Progress, Repair, Trial
from workers.script.devices import asked_for_gpu, wants_gpu
from workers.script.links import LinkedScriptSettings, linked_scripts
from workers.script.repairs import (
    MOST_ADDED_PACKAGES,
    kind_of,
    lines_to_uncomment,
    next_repairs,
    repaired,
    subjects,
)
from workers.script.variants import script_variants, variant_of_test
from workers.search import other_scripts, workarounds
from workers.search.cost_search import examine_cost
from workers.search.examine import examine
from workers.search.executor import TrialExecutor
from workers.search.plan import Plan, make_plan
from workers.search.reproduce import Reproduction, judge_for
from workers.search.trials import TrialPool, VariantTrials
from workers.verdict import gate

FOUND = ("reproduced", "known-failure")
NO_VERDICT = ("needs-repro", "needs-gpu", "inconclusive")
SETTLED = ("not-a-compile-bug", "not-reproduced", "needs-repro")  # no other variant of the script is tried
# With these the script fails as reported, and no other variant could supply the missing proof.
UNPROVED = ("fails-by-itself", "perhaps-own-mistake", "own-path", "own-patch", "seen-once")
# With these a fork of a warm process and a new process gave different results.
ONLY_IN_FORKS = (Reason("not-in-plain-run"), Reason("differs-in-plain-run"))
# With these a repaired script got no further than before.
NO_FURTHER = (Reason("fails-in-eager"), Reason("not-installed"), Reason("stops-on-cpu"))


def investigate(
    job: Job, executor: TrialExecutor, on_progress: Callable[[Progress], None], known: Sequence[Trial] = ()
) -> Findings:
    """Run the job's trials and return the findings. `known` has an earlier attempt's trials, to reuse."""
    # A newer bot may name a known failure that this runner lacks.
    suspected = [known_failures()[name] for name in job.known_failures if name in known_failures()]
    with TrialPool(executor, on_progress, known) as pool:
        pool.remaining = ["other releases", "layer and workarounds"]
        findings = _investigate_test(job, pool) if job.test else _with_any_script(job, suspected, pool)
    return findings.model_copy(update={"trials": pool.judged()})


def _with_any_script(job: Job, suspected: list[KnownFailure], pool: TrialPool) -> Findings:
    """Investigate a script that was given to us, or else the issue's own and then a language model's."""

    def follow(written: Repair) -> Findings:
        return _investigate_variants("", job, pool, repairs=[written])

    if job.given_script:
        return other_scripts.try_given_script(job.given_script, job, follow)
    findings = _investigate_issue(job, suspected, pool)
    if findings.status not in NO_VERDICT:
        return findings
    return other_scripts.try_model_scripts(job, findings, follow) or findings


def _investigate_issue(job: Job, suspected: list[KnownFailure], pool: TrialPool) -> Findings:
    """Investigate the issue's own scripts. If they give no failure, try the suspected known failures."""
    for template in suspected:
        if other_scripts.lacks_gpu_for(template, job):
            return other_scripts.with_advice(gate.without_trials(Reason("known-gpu-failure")), template)
    findings = _investigate_snippet(job.snippet, job, pool) if job.snippet else gate.without_trials(None)
    if findings.status in NO_VERDICT:
        findings = _investigate_links(job, findings, pool)
    if findings.status in (*FOUND, "not-a-compile-bug"):
        return findings
    for template in suspected:
        # If the issue's own script runs and passes, only the reporter's machine can explain the failure.
        if template.script and (template.of_setup or not findings.passes_as_written):
            in_its_place = other_scripts.template_job(job, template, pool.executor.pythons())
            found = _investigate_variants(template.script, in_its_place, pool, template)
            if found.status == "known-failure":
                return found
    untried = [template for template in suspected if not template.script]
    return other_scripts.with_advice(findings, untried[0]) if untried else findings


def _investigate_test(job: Job, pool: TrialPool) -> Findings:
    """Investigate a project's test. It is never repaired, and only a reported error is matched."""
    if job.failure and job.failure.kind != "error":
        job = job.model_copy(update={"failure": None})
    script, forked = job.snippet or "", variant_of_test(job)
    plan = make_plan(script, job, pool.executor)
    for variant in forked, forked.without_forks():
        findings = _look(
            script, job, plan, VariantTrials(pool, variant, job.variables, judge_for(job, variant))
        )
        # A fork misses what a conftest.py sets before it imports torch.
        if findings.why not in ONLY_IN_FORKS:
            break
    return findings.model_copy(update={"test": job.test})


def _investigate_snippet(script: str, job: Job, pool: TrialPool) -> Findings:
    """Investigate the issue's script. If that reproduces nothing, try other readings of the thread."""
    # Where Dynamo was tracing another package, the reporter's release of it is the nearest to theirs.
    traced = [name for name in job.passes_through if name in _traced_projects(job)]
    if pinned := _reported_pins(traced, script, job, pool.executor):
        findings = _investigate_variants(script, job, pool, repairs=pinned)
        if findings.status == "reproduced":
            return findings
    findings = _investigate_variants(script, job, pool)
    if findings.status == "reproduced":
        return findings
    for repairs in _what_the_thread_suggests(script, job, findings, pool.executor):
        further = _investigate_variants(script, job, pool, repairs=repairs)
        if further.status == "reproduced":
            return further
    return gate.of_a_fragment(findings) if job.lacks_names else findings


def _investigate_links(job: Job, so_far: Findings, pool: TrialPool) -> Findings:
    """Investigate the scripts behind the issue's links. As they may have changed, only a failure counts."""
    for link in job.links:
        for script in linked_scripts(link, LinkedScriptSettings.load()):
            linked = Repair(kind="linked", subject=script, source=f"https://{link}")
            found = _investigate_variants("", job, pool, repairs=[linked])
            if found.status == "reproduced":
                return found
            if so_far.status == "needs-repro":
                so_far = found
    return so_far


def _what_the_thread_suggests(
    script: str, job: Job, findings: Findings, executor: TrialExecutor
) -> Iterator[list[Repair]]:
    """Yield repairs for other readings of the thread, such as an earlier script or a named package."""
    yield from ([Repair(kind="earlier", subject=earlier)] for earlier in job.earlier_snippets)
    if findings.baseline and findings.status != "not-a-compile-bug":
        pinned = _reported_pins(job.passes_through, script, job, executor)
        if any(repair.subject not in findings.baseline.companions for repair in pinned):
            yield pinned
        present = {*findings.baseline.packages, *findings.baseline.companions}
        yield from (
            [Repair(kind="added", subject=name)] for name in job.named_packages if name not in present
        )
    is_never_called = findings.why == Reason("never-called")
    if job.failure and (is_never_called or findings.passes_as_written):
        lines = lines_to_uncomment(script, is_never_called=is_never_called, is_told=job.uncomment)
        yield from ([repair] for repair in lines)


def _traced_projects(job: Job) -> list[str]:
    return [project_of(module) for module in job.failure.traced_packages] if job.failure else []


def _reported_pins(names: Sequence[str], script: str, job: Job, executor: TrialExecutor) -> list[Repair]:
    """Return repairs that install the reporter's release of each package that the plan doesn't pin."""
    unpinned = [name for name in names if name not in LIBRARIES][:MOST_ADDED_PACKAGES]
    if not unpinned:
        return []
    plan = make_plan(script, job, executor)
    python = plan.start(plan.starts[0]).python
    pinned = []
    for name in unpinned:
        version = job.environment.packages.get(name, "").partition("+")[0]
        pin = executor.find_wheel(name, version, None, python)
        if pin == f"{name}=={version}":
            pinned.append(Repair(kind="added", subject=pin))
    return pinned


def _investigate_variants(
    script: str,
    job: Job,
    pool: TrialPool,
    template: KnownFailure | None = None,
    repairs: Sequence[Repair] = (),
) -> Findings:
    """Look for the failure in each variant of the script, and examine the first that has it."""
    code, added = repaired(script, repairs), subjects(repairs, "added")
    plan = make_plan(code, job, pool.executor, nearest_only=template is not None, added=added)
    misses, fit = [], None
    for variant in script_variants(script, job, pool.executor.has_weights_for, template, repairs):
        trials = VariantTrials(pool, variant, job.variables, judge_for(job, variant))
        fit = _device_fit(job, plan, trials) if variant.names_a_gpu else fit
        if (variant.names_a_gpu and fit == "other") or (variant.lacks_gpu and fit == "same"):
            continue
        found = _look(script, job, plan, trials)
        if found.status in FOUND or (found.why and found.why.code in UNPROVED):
            return found
        if unforked := _look_without_forks(found, script, job, plan, trials):
            return unforked
        if variant.names_a_gpu and fit == "perhaps":
            continue  # the reporter may have had a GPU, so a pass here proves nothing
        seen = _run_to_repair(found, trials)
        if further := _investigate_repaired(script, job, plan, trials, seen):
            return further
        misses.append((_progress(seen, found), found))
        if found.status in SETTLED or found.passes_as_written or found.measurement:
            return found
        plan = plan.narrowed()
    if job.environment.only_on not in (None, job.matrix.device):
        return gate.without_trials(Reason("needs-other-device", job.environment.only_on or ""))
    return max(misses, key=lambda miss: miss[0])[1]


def _run_to_repair(found: Findings, trials: VariantTrials) -> Observation:
    """Return the baseline's trial, whose errors show which repair the script needs."""
    if not found.baseline:
        return Observation()
    # A warm process has loaded submodules of torch that the script may use without importing them.
    variant = trials.variant.without_forks() if found.why in ONLY_IN_FORKS else trials.variant
    return replace(trials, variant=variant).observe(found.baseline)


def _investigate_repaired(
    script: str, job: Job, plan: Plan, trials: VariantTrials, seen: Observation
) -> Findings | None:
    """Repair what stopped this run, and investigate again. Return None if no repair gets any further."""
    pool, template, repairs = trials.pool, trials.variant.template, trials.variant.repairs
    find_packages = partial(_packages_for, job=job, plan=plan, executor=pool.executor)
    needs = partial(next_repairs, repaired(script, repairs), repairs, job=job, find_packages=find_packages)
    needed = list(needs(seen))
    for repair in needed:
        further = _investigate_variants(script, job, pool, template, [*repairs, repair])
        if not kind_of(repair).is_a_guess or further.why not in NO_FURTHER:
            return further
    # A nightly lies between two releases, and only the second may need a repair.
    for cell in [] if needed else filter(trials.has_run, map(plan.start, plan.near[1:2])):
        for repair in needs(trials.observe(cell)):
            further = _investigate_variants(script, job, pool, template, [*repairs, repair])
            if further.status in FOUND:
                return further
    return None


def _progress(seen: Observation, found: Findings) -> tuple[bool, ...]:
    """Return a sort key for how far a variant's script got. The furthest gives the most useful reason."""
    eager, compiled = seen.eager, seen.compiled
    return (
        found.why in (Reason("no-tie"), Reason("no-tie-on-cpu")),
        bool(eager and eager.calls),
        bool(compiled and compiled.graphs),
        bool(eager and eager.ended == "finished"),
    )


def _look(script: str, job: Job, plan: Plan, trials: VariantTrials) -> Findings:
    """Look for the failure in one variant of the script and, if it is there, examine it."""
    if not trials.variant.template and (cost := COSTS.get(trials.judge.looking_for)):
        findings, candidate = examine_cost(cost, job, plan, trials), None
    else:
        search = Reproduction(job, plan, trials)
        findings, candidate = examine(search, search.run()), search.candidate
    answers = workarounds.unanswered(job.attempts)
    if candidate and findings.status in FOUND:
        if trials.pool.executor.keeps_traces and findings.status == "reproduced" and findings.kind != "hang":
            traced = replace(
                trials.variant, name=f"{trials.variant.name} with TORCH_TRACE".strip(), trace=True
            )
            replace(trials, variant=traced).observe(candidate.baseline)
        answers = workarounds.answer(job.attempts, candidate.baseline, candidate.failure, trials)
    return _described(findings.model_copy(update={"answers": answers}), script, plan, trials)


def _look_without_forks(
    found: Findings, script: str, job: Job, plan: Plan, trials: VariantTrials
) -> Findings | None:
    """Try again in new processes after a mismatch, as a fork of a warm one can fail with another error."""
    cell = found.baseline
    is_quoted = job.failure and job.failure.message
    if not (found.why == Reason("not-as-reported") and cell and is_quoted) or trials.variant.has_stand_ins:
        return None
    unforked = replace(trials, variant=trials.variant.without_forks())
    return _look(script, job, plan, unforked) if unforked.outcome(cell) == "bad" else None


def _packages_for(module: str, job: Job, plan: Plan, executor: TrialExecutor) -> list[str]:
    """Return pins that could provide a missing module: the release of the issue's date, then the newest."""
    name = project_of(module)
    if name in [companion.partition("==")[0] for companion in plan.companions]:
        return []
    if name in COMPANIONS.values():  # a package that we added imports it
        return [name]
    # Anyone may own the name of a reporter's own module on the public index.
    if name not in WELL_KNOWN and name not in job.installed:
        return []
    python, date = plan.start(plan.starts[0]).python, plan.release(plan.starts[0]).date
    if job.environment.date:
        date = datetime.combine(job.environment.date, time.max, UTC)
    dated = executor.find_wheel(name, job.environment.packages.get(name), date, python)
    if not dated:
        return []
    return list(dict.fromkeys([dated, executor.find_wheel(name, None, None, python) or dated]))


def _device_fit(job: Job, plan: Plan, trials: VariantTrials) -> Literal["same", "perhaps", "other"]:
    """Tell whether a script that mentions a GPU takes the same path on this CPU as for the reporter."""
    eager, has_gpu = trials.observe(plan.start(plan.starts[0])).eager, job.environment.has_gpu
    if eager is None or asked_for_gpu(eager):
        return "other"
    # A library may choose the device, too.
    if has_gpu is False or not ("gpu" in eager.asked or plan.imported):
        return "same"
    return "other" if has_gpu or plan.imported else "perhaps"


def _described(findings: Findings, script: str, plan: Plan, trials: VariantTrials) -> Findings:
    """Add to the findings which script was run, and how it differs from the issue's."""
    variant = trials.variant
    run = trials.observe(findings.baseline).eager if findings.baseline else None
    return findings.model_copy(
        update={
            **({} if findings.package else {"package": plan.package, "releases": plan.versions}),
            "script": variant.script,
            "form": variant.name,
            "moved_to_cpu": variant.lacks_gpu and wants_gpu(repaired(script, variant.repairs)),
            "models": variant.models,
            "left_out": subjects(variant.repairs, "left-out"),
            "added": subjects(variant.repairs, "added"),
            "repairs": [repair for repair in variant.repairs if repair.kind not in ("left-out", "added")],
            "changes": variant.changes + (run.stand_ins if run else []),
        }
    )
