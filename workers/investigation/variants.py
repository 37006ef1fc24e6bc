"""The versions of a script that a runner can try, the nearest to the reporter's first."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from workers.hub import loads_models
from workers.investigation.devices import is_a_gpus, move_to_cpu, to_bfloat16, wants_gpu
from workers.investigation.executor import TrialExecutor
from workers.known import KnownFailure
from workers.schema.triage import Job, Models, ReportedFailure

DYNAMO_ALONE = 'compiled with backend="eager", which is Dynamo alone'
EAGER_BACKEND = re.compile(r"""backend ?= ?["']eager["']""")
DYNAMOS_OWN = {"Unsupported", "UserError", "TorchRuntimeError", "InternalTorchDynamoError"}


@dataclass(frozen=True)
class ScriptVariant:
    script: str
    name: str = ""
    changes: list[str] = field(default_factory=list)
    lacks_gpu: bool = False
    names_a_gpu: bool = False  # and is tried as written all the same
    models: Models | None = None
    backend: str | None = None  # in place of the script's own
    left_out: Sequence[str] = ()  # packages whose import might have had an effect
    added: Sequence[str] = ()  # packages that we took a missing module to be from
    template: KnownFailure | None = None  # if the script is ours, and not the issue's

    @property
    def has_stand_ins(self) -> bool:
        return self.models in ("tiny", "meta")

    @property
    def is_the_original(self) -> bool:
        """Only then does a pass say anything of the report."""
        return not (self.lacks_gpu or self.has_stand_ins or self.left_out or self.added or self.template)


def script_variants(
    script: str,
    job: Job,
    executor: TrialExecutor,
    template: KnownFailure | None = None,
    left_out: Sequence[str] = (),
    added: Sequence[str] = (),
) -> Iterator[ScriptVariant]:
    fails_on_a_gpu = not template and is_a_gpus(job.failure) and job.environment.has_gpu is not False
    lacks_gpu = (fails_on_a_gpu or wants_gpu(script)) and job.matrix.device == "cpu"
    moved, moves = move_to_cpu(script) if lacks_gpu else (script, [])
    dropped = [f"left out the import of {package}, which it doesn't use" for package in left_out]
    dropped += [f"installed {package} for its import" for package in added]
    widened, more = to_bfloat16(moved)
    for models, backend in _models_and_backends(script, job, executor):
        names = [name for name in (template.name if template else None, models, backend) if name]
        names += [f"without {package}" for package in left_out]
        names += [f"with {package}" for package in added]
        changes = [*dropped, DYNAMO_ALONE] if backend and not EAGER_BACKEND.search(script) else dropped
        form = ScriptVariant(
            script,
            " ".join(names),
            changes,
            models=models,
            backend=backend,
            left_out=left_out,
            added=added,
            template=template,
        )
        if lacks_gpu and not (fails_on_a_gpu or template):
            yield replace(form, name=" ".join([*names, "as written"]), names_a_gpu=True)
        form = replace(form, script=moved, changes=moves + changes, lacks_gpu=lacks_gpu)
        yield form
        # A hub's model in float16 was meant for a GPU too. The meta device has every kernel.
        is_on_the_cpu = lacks_gpu or (models == "tiny" and job.matrix.device == "cpu")
        if more and is_on_the_cpu and models != "meta":
            yield replace(
                form, script=widened, name=" ".join([*names, "bfloat16"]), changes=form.changes + more
            )


def _models_and_backends(
    script: str, job: Job, executor: TrialExecutor
) -> Iterator[tuple[Models | None, str | None]]:
    if not loads_models(script):
        yield None, None
        return
    # Inductor takes minutes over a whole model on a CPU, and has no part in a failure to trace it.
    backend = "eager" if job.matrix.device == "cpu" and _is_in_tracing(job.failure) else None
    yield "tiny", backend
    # Asked only now, since the answer takes a download.
    if executor.has_weights_for(script):
        yield "real", None
    yield "meta", "eager"


def _is_in_tracing(failure: ReportedFailure | None) -> bool:
    if failure is None or {"BackendCompilerFailed", "InductorError"} & set(failure.chain):
        return False
    named = bool(DYNAMOS_OWN & {*failure.chain, failure.type})
    return named or failure.library_function is not None or failure.kind in ("graph-break", "recompile")
