"""Lists the variants of a script that a runner can try, starting with the closest to the reporter's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from workers.hub import loads_models
from workers.known import KnownFailure
from workers.schema.observation import WRAPPER
from workers.schema.triage import Job, Models, ProjectTest, Repair, ReportedFailure, SurveyScope
from workers.script.devices import mentions_gpu, move_to_cpu, to_bfloat16, wants_gpu, with_fake_tensors
from workers.script.repairs import in_order, kind_of, name_and_change, repaired, subjects

DYNAMO_ALONE = 'compiled with backend="eager", which is Dynamo alone'
FAKE_CUDA = "made its CUDA tensors fake, with a device and a shape but no values"
WITHOUT_FORKS = "in new processes"
DYNAMO_ERRORS = {"Unsupported", "UserError", "TorchRuntimeError", "InternalTorchDynamoError"}


@dataclass(frozen=True)
class ScriptVariant:
    """One version of a script and the way to run it. `changes` says how it differs from the issue's."""

    script: str
    name: str = ""
    changes: list[str] = field(default_factory=list)
    lacks_gpu: bool = False  # the report needs a GPU, and this variant runs without one
    names_a_gpu: bool = False  # the script names a GPU, but is tried on the CPU unchanged
    models: Models | None = None
    backend: str | None = None  # replaces the script's own backend
    repairs: Sequence[Repair] = ()
    sources: Mapping[str, str] = field(default_factory=dict)  # files that replace a release's own
    trace: bool = False
    shares_imports: bool = True  # False if forking from a process with torch loaded changes the error
    is_reproducer: bool = False  # the script is run once, with no harness
    template: KnownFailure | None = None  # set if the script is a known failure's, not the issue's
    test: ProjectTest | None = None  # set if the script is the file of a project's test
    survey: SurveyScope | None = None  # set for one plain run of all the tests that `test` selects

    def without_forks(self) -> "ScriptVariant":
        """Return this variant, set to run in new processes instead of forks of a warm one."""
        return replace(self, name=f"{self.name} {WITHOUT_FORKS}".strip(), shares_imports=False)

    @property
    def has_stand_ins(self) -> bool:
        """Whether the script's hub models are replaced by tiny or meta-device ones."""
        return self.models in ("tiny", "meta")

    @property
    def ranks(self) -> int:
        """The number of processes to launch as torchrun would, or 0 for an ordinary run."""
        return sum(map(int, subjects(self.repairs, "ranks")))

    @property
    def is_the_original(self) -> bool:
        """Whether this is the issue's script, unrepaired and on its device. Only then does a pass count."""
        return not (self.lacks_gpu or self.has_stand_ins or self.repairs or self.template)

    @property
    def is_rewritten(self) -> bool:
        """Whether someone other than the reporter, such as a language model, wrote the script."""
        return bool(subjects(self.repairs, "written"))

    @property
    def runs_as_posted(self) -> bool:
        """Whether the script has only repairs that can't cause a failure, such as an added import."""
        is_as_posted = all(kind_of(repair).is_as_posted for repair in self.repairs)
        return is_as_posted and not (self.lacks_gpu or self.has_stand_ins or self.backend or self.template)


def variant_of_test(job: Job) -> ScriptVariant:
    """Return the only variant of a project's test. Its name keeps the trials of two commits apart."""
    assert job.test
    commit = job.test.project.commit
    return ScriptVariant(job.snippet or "", f"at {commit}" if commit else "", test=job.test)


def script_variants(
    script: str,
    job: Job,
    has_weights_for: Callable[[str], bool],
    template: KnownFailure | None = None,
    repairs: Sequence[Repair] = (),
) -> Iterator[ScriptVariant]:
    """Apply the repairs, then yield each variant to try, the closest to the reporter's first.

    Variants differ in their device, their float precision, and what stands in for a hub model.
    """
    if job.test:
        yield variant_of_test(job)
        return
    script = repaired(script, repairs)
    fails_on_a_gpu = not template and mentions_gpu(job.failure) and job.environment.has_gpu is not False
    lacks_gpu = (fails_on_a_gpu or wants_gpu(script)) and job.matrix.device == "cpu"
    moved, moves = move_to_cpu(script) if lacks_gpu else (script, [])
    in_bfloat16, precision_changes = to_bfloat16(moved)
    described = [name_and_change(repair) for repair in in_order(list(repairs))]
    repair_names = [name for name, _ in described]
    repair_changes = [change for _, change in described]
    # If the issue says that only another device fails, a failure on this one would be a different bug.
    if job.environment.only_on in (None, job.matrix.device):
        for models, default_backend in _models_and_backends(script, job, has_weights_for):
            backend = next(iter(subjects(repairs, "backend")), default_backend)
            names = [name for name in (template.name if template else None, models, backend) if name]
            names += repair_names
            changes = [*repair_changes, DYNAMO_ALONE] if backend else [*repair_changes]
            variant = ScriptVariant(
                script,
                " ".join(names),
                changes,
                models=models,
                backend=backend,
                repairs=repairs,
                template=template,
            )
            if lacks_gpu and not (fails_on_a_gpu or template or variant.ranks):
                yield replace(variant, name=" ".join([*names, "as written"]), names_a_gpu=True)
            variant = replace(variant, script=moved, changes=moves + changes, lacks_gpu=lacks_gpu)
            yield variant
            # A hub model in float16 was meant for a GPU too. The meta device has every float16 kernel.
            was_meant_for_gpu = lacks_gpu or (models == "tiny" and job.matrix.device == "cpu")
            if precision_changes and was_meant_for_gpu and models != "meta":
                changes = variant.changes + precision_changes
                yield replace(
                    variant, script=in_bfloat16, name=" ".join([*names, "bfloat16"]), changes=changes
                )
    if lacks_gpu and not template and _may_fail_with_fake_cuda(script, job):
        name = " ".join(["fake CUDA", *repair_names])
        changes = [*repair_changes, FAKE_CUDA, DYNAMO_ALONE]
        yield ScriptVariant(
            with_fake_tensors(script), name, changes, lacks_gpu=True, backend="eager", repairs=repairs
        )


def _may_fail_with_fake_cuda(script: str, job: Job) -> bool:
    """Return whether the issue quotes a Dynamo error that fake CUDA tensors could reproduce.

    Moving a script to the CPU hides bugs that involve two devices, and Dynamo needs no values to hit them.
    """
    failure = job.failure
    if not (failure and failure.kind == "error" and failure.message and _is_in_tracing(failure)):
        return False
    return job.environment.only_on in (None, "cuda") and wants_gpu(script) and not loads_models(script)


def _models_and_backends(
    script: str, job: Job, has_weights_for: Callable[[str], bool]
) -> Iterator[tuple[Models | None, str | None]]:
    """Yield each way to build the script's hub models, with the backend to force (None keeps its own)."""
    if not loads_models(script):
        yield None, None
        return
    # Inductor takes minutes over a whole model on a CPU, and has no part in a failure to trace it.
    backend = "eager" if job.matrix.device == "cpu" and _is_in_tracing(job.failure) else None
    yield "tiny", backend
    # Ask only after the tiny model was tried, because the answer takes a download.
    if has_weights_for(script):
        yield "real", None
    yield "meta", "eager"


def _is_in_tracing(failure: ReportedFailure | None) -> bool:
    """Return whether the reported failure happens while Dynamo traces, before any backend runs."""
    if failure is None or {"BackendCompilerFailed", "InductorError"} & set(failure.chain):
        return False
    named = bool(DYNAMO_ERRORS & {*failure.chain, failure.type}) or WRAPPER in (failure.message or "")
    return named or failure.library_function is not None or failure.kind in ("graph-break", "recompile")
