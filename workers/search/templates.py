"""A known failure's template in place of a script that the issue lacks."""

from collections.abc import Sequence

from packaging.version import Version

from workers.environments.packages import FIRST_TORCH_FOR_PYTHON
from workers.known import KnownFailure
from workers.schema.triage import Findings, Job
from workers.search.workarounds import untested


def template_job(job: Job, template: KnownFailure, pythons: Sequence[str] = ()) -> Job:
    """In the reporter's versions, or the template's own where the issue gives none.

    `pythons` are the runner's.
    """
    own, theirs = dict(template.versions), job.environment
    torch, python = own.pop("torch"), own.pop("python", None)
    forced = job.matrix.python
    if refused := template.signature.refused_python(job.failure):
        # A plan passes over a Python that its torch can't compile on, and here that one is the point.
        torch, python = _last_torch_without(refused), refused
        forced = forced or (refused if refused in pythons else None)
    environment = theirs.model_copy(
        update={
            "torch": theirs.torch or torch,
            # The template's Python is one that its own torch runs on.
            "python": theirs.python or (None if theirs.torch and not template.of_setup else python),
            "packages": own | theirs.packages,
        }
    )
    vary = job.matrix.vary if job.matrix.vary in template.vary else None
    matrix = job.matrix.model_copy(update={"vary": vary, "python": forced})
    return Job(snippet=template.script, environment=environment, failure=job.failure, matrix=matrix)


def _last_torch_without(python: str) -> str:
    newest_known = max(FIRST_TORCH_FOR_PYTHON.values(), key=Version)
    first = Version(FIRST_TORCH_FOR_PYTHON.get(python, newest_known))
    return f"{first.major}.{first.minor - 1}"


def lacks_gpu_for(template: KnownFailure, job: Job) -> bool:
    return template.needs_gpu and job.matrix.device == "cpu"


def with_advice(findings: Findings, template: KnownFailure) -> Findings:
    """Where the template couldn't be run, its cause is a likeness, and its remedies are untested."""
    advice = [untested(remedy) for remedy in template.remedies]
    return findings.model_copy(update={"known": template.diagnosis, "workarounds": advice})
