"""Tries scripts that the reporter didn't write: a known failure's template, `--script`, or a model's."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import closing

from packaging.version import Version

from workers.environments.packages import FIRST_TORCH_FOR_PYTHON
from workers.known import KnownFailure
from workers.schema.reasons import Reason
from workers.schema.triage import Findings, Job, Repair
from workers.script.editing import parses
from workers.script.language_model import LONGEST_RUN_SUMMARY, Conversation, ModelSettings, excerpt
from workers.search.workarounds import untested
from workers.verdict import gate
from workers.verdict.same_failure import quotes_an_error

log = logging.getLogger(__name__)

# Investigates the script that a repair of the kind `written` holds.
Follow = Callable[[Repair], Findings]


def template_job(job: Job, template: KnownFailure, pythons: Sequence[str] = ()) -> Job:
    """Return a job that runs the template on the reporter's versions, or on its own where none is given.

    `pythons` lists those that the runner has.
    """
    own, theirs = dict(template.versions), job.environment
    torch, python = own.pop("torch"), own.pop("python", None)
    forced = job.matrix.python
    if refused := template.signature.refused_python(job.failure):
        # The reported error is that torch refuses this Python. A plan would avoid it, so force it.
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
    """Add a known failure's cause and remedies to the findings as untested, as its template wasn't run."""
    advice = [untested(remedy) for remedy in template.remedies]
    return findings.model_copy(update={"known": template.diagnosis, "workarounds": advice})


def try_given_script(script: str, job: Job, follow: Follow) -> Findings:
    if not quotes_an_error(job.failure):
        return gate.without_trials(Reason("no-quoted-error"))
    return follow(Repair(kind="written", subject=script, source="--script"))


def try_model_scripts(job: Job, so_far: Findings, follow: Follow) -> Findings | None:
    """Ask the language model for scripts, and return the findings of the first that reproduces the error."""
    settings = ModelSettings.load()
    if not (job.issue_text and job.failure and quotes_an_error(job.failure)):
        return None
    if not (settings.model and settings.model_url):
        log.warning("No model is asked for a script, as this runner lacks MODEL or MODEL_URL.")
        return None
    deadline = time.monotonic() + settings.model_seconds
    message = (
        f"<report>\n{job.issue_text}\n</report>\n\n"
        f"The error to reproduce is {job.failure.type}: {job.failure.message or ''}\n\n"
        + (f"The report's own script gave no verdict. {_account(so_far)}" if so_far.script else "")
    )
    with closing(Conversation(settings, job.matrix.device)) as conversation:
        for _ in range(settings.model_rounds):
            seconds = deadline - time.monotonic()
            script = conversation.ask_for_script(message, seconds) if seconds > 0 else None
            if script is None:
                break
            if not parses(script):
                message = "That is not valid Python. Try again."
                continue
            found = follow(
                Repair(kind="written", subject=script, source=f"the language model {settings.model}")
            )
            if found.status == "reproduced":
                return found
            message = f"That did not reproduce the report's error. {_account(found)}\n\nTry again."
    return None


def _account(findings: Findings) -> str:
    """Describe a script's run for the model."""
    hint = (
        " (it fails, but not with that error as torch itself raises it)"
        if findings.why == Reason("no-tie")
        else ""
    )
    seen = excerpt(findings.evidence or "No error was raised.", LONGEST_RUN_SUMMARY)
    return f"The result on {findings.baseline}: {findings.why}{hint}.\n<output>\n{seen}\n</output>"
