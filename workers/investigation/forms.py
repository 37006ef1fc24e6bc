"""The versions of a script that a runner can try, the nearest to the reporter's first."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from workers.hub import loads_models
from workers.investigation.bench import Bench
from workers.investigation.devices import is_a_gpus, move_to_cpu, to_bfloat16, wants_gpu
from workers.known import KnownFailure
from workers.messages import Job, Models


@dataclass(frozen=True)
class Form:
    script: str
    name: str = ""
    changes: list[str] = field(default_factory=list)
    lacks_gpu: bool = False
    models: Models | None = None
    template: KnownFailure | None = None  # if the script is ours, and not the issue's

    @property
    def has_stand_ins(self) -> bool:
        return self.models in ("tiny", "meta")

    @property
    def is_the_original(self) -> bool:
        """Only then does a pass say anything of the report."""
        return not (self.lacks_gpu or self.has_stand_ins or self.template)


def forms_of(script: str, job: Job, bench: Bench, template: KnownFailure | None = None) -> Iterator[Form]:
    lacks_gpu = job.matrix.device == "cpu" and (
        wants_gpu(script) or (not template and is_a_gpus(job.failure))
    )
    moved, changes = move_to_cpu(script) if lacks_gpu else (script, [])
    widened, more = to_bfloat16(moved) if lacks_gpu else (moved, [])
    for models in _kinds_of_model(script, bench):
        name = [template.name if template else "", models or ""]
        yield Form(moved, " ".join(name).strip(), changes, lacks_gpu, models, template)
        # The meta device has every kernel.
        if more and models != "meta":
            named = " ".join([*name, "bfloat16"]).strip()
            yield Form(widened, named, changes + more, lacks_gpu, models, template)


def _kinds_of_model(script: str, bench: Bench) -> Iterator[Models | None]:
    if not loads_models(script):
        yield None
        return
    yield "tiny"
    # Asked only now, since the answer takes a download.
    if bench.has_weights_for(script):
        yield "real"
    yield "meta"
