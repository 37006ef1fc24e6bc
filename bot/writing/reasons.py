"""Puts reason codes into words: why a trial or an issue has no answer, and why work is waiting."""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, computed_field

from bot.writing.markdown import counted, span
from workers.schema.reasons import Reason, ReasonCode
from workers.schema.triage import Device

BORDERLINE = "the results differ from eager's, and the bot can't tell a bug from rounding or chance here"
ON_CPU = "the script or its failure needs a GPU, and on this runner's CPU it"
# Both fields take the reason's subject. {name} sets it as code, for text that may come from the script.
WORDS: dict[ReasonCode, str] = {
    "time-limit": "the trial hit its time limit",
    "memory-limit": "the trial hit its memory limit",
    "output-limit": "the trial hit its output limit",
    "process-limit": "the trial hit its process limit",
    "disk-limit": "the trial hit its scratch disk limit",
    "not-installed": "its packages could not be installed",
    "unsupported-python": "one of its packages doesn't support this Python",
    "models-lost": "the model files that earlier trials used could not be downloaded again",
    "missing-setting": "this release has no {name}",
    "no-report": "the trial gave no usable report",
    "the-bug": "{subject}",
    "graph-break": "with a graph break",
    "falls-back": "though Dynamo leaves the call uncompiled at a graph break",
    "fails-later": "the reported call passes, and another one fails in another way",
    "plain-run": "the reproducer, by itself, exits {subject}",
    "another-failure": "another failure ({subject})",
    "fails-in-eager": "the script fails without torch.compile",
    "eager-timed-out": "the script hits the time limit even without torch.compile",
    "no-stand-in": "no stand-in could be made for a model that the script loads",
    "compiles-in-eager": "the compiler fails outside the script's torch.compile, so there is no eager run",
    "fails-on-wrapper": "the script fails on the wrapper that torch.compile returns, with nothing compiled",
    "compile-timed-out": "the compiled run hit the time limit",
    "arguments-refused": "torch.compile refuses its arguments, before it compiles anything",
    "runner-lacks-backend": "compiling needs something that isn't here, such as the backend named",
    "killed": "the compiled run was killed, as happens when memory runs out",
    "ended-early": "the compiled run ended early",
    "raises-where-eager-survives": "the compiled run stops at an exception that the script survives in eager",
    "not-as-traced": (
        "the script calls traced code with other shapes, strides, dtypes, keywords or constants than it "
        "was traced for, or after changing something that the trace took as fixed"
    ),
    "export-refuses": "torch.export refuses, by design, the way in which the script uses it",
    "check-unsteady": "the script's own check also fails in some eager runs, or in slower ones",
    "check-borderline": f"the script's own check fails, and {BORDERLINE}",
    "check-on-random-numbers": (
        "the script's own check fails with Inductor's random numbers; with eager's the results agree"
    ),
    "check-incomparable": "the script's own check fails, on values that can't be compared with eager's",
    "check-on-ops": "the script's own check of its graphs or their ops fails, which eager can't judge",
    "never-called": "the script calls no compiled function",
    "unrecorded": "the script traces or compiles in a way that the bot can't compare with eager",
    "no-graph": "no graph was compiled",
    "gpu-skips-frame": "torch leaves bfloat16 code uncompiled on this runner's GPU",
    "borderline": BORDERLINE,
    "incomparable": "the results can't be compared with eager's",
    "too-rare": "the failure is too rare to tell a fix from luck",
    "untimed": "its compiled calls could not be timed",
    "cost-between": "its cost lies between a clear failure and a clear pass",
    "cost-measured": "its cost was measured, but there is nothing to compare it with",
    "cost-on-cpu": "the script is for a GPU, and its cost on a CPU would say nothing of that",
    "cost-of-stand-ins": "the cost of stand-ins would say nothing of the real models",
    "cost-not-seen": "neither eager nor an earlier release was clearly and steadily cheaper here",
    "uses-gpu": "the script uses a GPU, and this runner has none",
    "known-gpu-failure": "the traceback is that of a known failure which only a GPU shows",
    "passes-on-cpu": f"{ON_CPU} passes, which proves nothing",
    "differs-on-cpu": f"{ON_CPU} doesn't fail as reported",
    "stops-on-cpu": f"{ON_CPU} stops before it compiles anything",
    "needs-other-device": "the issue says that the failure needs {subject}, which this runner doesn't have",
    "missing-file": "the script reads {name}, which the bot's sandbox doesn't have",
    "no-network": "the script downloads something, and the bot's sandbox has no network",
    "no-tie": "it fails under torch.compile here, but perhaps not as you saw",
    "no-tie-on-cpu": f"{ON_CPU} fails under torch.compile, but perhaps not as you saw",
    "no-quoted-error": "the issue quotes no error, so another script can't be matched to its failure",
    "seen-once": "it failed as reported in one run, and in none of the repeats",
    "not-in-plain-run": "it fails as reported under the bot's harness, but not when it runs by itself",
    "differs-in-plain-run": "it passes under the bot's harness, but not when it runs by itself",
    "perhaps-own-mistake": (
        "it fails under torch.compile, but the script or its custom op also shows a fault without it"
    ),
    "fails-otherwise-in-eager": (
        "the compiler raises the reported error where eager raises {name}. If eager's error is meant, "
        "that difference may be the bug"
    ),
    "own-patch": "it fails only once the script has changed torch or Python itself, with {name}",
    "own-path": (
        "the results differ from eager's, but the two runs don't take the same path through the script, "
        "so torch may not be at fault. They part at {name}"
    ),
    "not-as-shown": "the script passes on the reported release, without what the issue shows ({name})",
    "passes-without-import": "the script passes without an import, which proves nothing of the original",
    "passes-repaired": "the script passes once it is repaired, which proves nothing of the original",
    "passes-with-added": "the script passes with {name}, which may not be what the reporter has",
    "passes-with-stand-ins": (
        "the script passes with stand-ins for its models, which proves nothing of the real ones"
    ),
    "passes-elsewhere": "the script passes here, but in no environment that is known to be the reporter's",
    "passes-lacking-package": "the script passes, but it looks for a package that the runner doesn't install",
    "other-code": "the script passes here, but the failure may be in other code that the issue mentions",
    "line-not-reached": "the script passes here, but never runs the line of the traceback, {name}",
    "gpu-skips-templates": "the script passes, but this runner's GPU is too small for GEMM templates",
    "test-skipped": "the script passes here, but skips one of its tests",
    "missing-package": "the script imports {name}, which the runner doesn't install",
    "not-as-reported": "the script fails under torch.compile, but not in the way reported",
    "fragment-fails-otherwise": (
        "it uses names that it doesn't define. With the bot's guesses it fails, but perhaps not as you saw"
    ),
    "fails-by-itself": "the script fails in the same way in some runs without torch.compile",
    "too-few-runs": "only {subject} runs could be made, too few to show that the script passes",
    "many-graphs": "the script compiles {subject} graphs, but none of its compiled functions more than twice",
    "side-effect": "each compiled call gives eager's values, but one differs from eager in another way",
    "prints-differ": "each compiled call gives eager's results, yet the script prints something else",
    "prints-without-calls": (
        "the script prints something else with torch.compile, but has no compiled call to compare"
    ),
    "nothing-to-compare": "the failure was not seen here, so there is nothing to compare with",
    "many-tests": "plain pytest: {subject}",
    "skipped": "the test is skipped, or expected to fail ({name})",
    "no-such-test": "pytest finds nothing to run ({name})",
    "needs-build": "the project's compiled extension {name} needs a build, and only wheels are installed",
    "only-with-other-tests": "the test failed in a run with the project's other tests, but passes by itself",
    "text-removed": "the reason was removed with the text that it quoted",
    "as-stored": "{subject}",  # a sentence that an older version of the bot stored without a code
}
NEXT_STEPS: dict[tuple[ReasonCode, ...], str] = {
    ("missing-file", "no-network"): "The bot can run a script that generates its own data.",
    ("no-tie", "no-tie-on-cpu"): (
        "Please add the error or the output that you get, or an assertion that fails."
    ),
    ("not-as-traced",): (
        "Call it as it was traced, or trace it again. Give `dynamic_shapes` for a size that varies, "
        "and pass a number that varies as a tensor. A function that is marked `allow_in_graph` or "
        "`assume_constant_result` is traced only once. So are weights under `freezing`, and whatever "
        "`guard_filter_fn` or `skip_guard_eval_unsafe` leaves unguarded."
    ),
    ("fails-otherwise-in-eager",): "The bot can compare a script that catches eager's error.",
    ("own-patch",): "The compiler relies on what that changes. Can the script do without it?",
    ("own-path",): (
        "Please check that code. A pass, decomposition or pytree function must keep the results. "
        "torch.export and make_fx see fake tensors and symbolic sizes, and keep no custom `backward`."
    ),
    ("not-as-shown",): (
        "Did that come from this very script, with these versions and no other settings? "
        "If so, the cause may be your machine or your build of torch."
    ),
    ("fails-on-wrapper",): "It holds the module as `_orig_mod`. `module.compile()` compiles with no wrapper.",
    ("arguments-refused",): "Please check them against the error below.",
    ("fails-in-eager",): "Please add a script that runs by itself when nothing is compiled.",
    ("missing-package", "passes-lacking-package"): "The bot can run a script without that package.",
    ("other-code", "test-skipped"): "Please put everything that the failure needs into one script.",
    ("time-limit", "memory-limit", "output-limit", "disk-limit", "eager-timed-out", "compile-timed-out"): (
        "A script with smaller tensors or fewer steps may fit."
    ),
    ("incomparable", "check-incomparable"): (
        "Do they depend on unseeded inputs, uninitialised memory, the order of a set, or `is_compiling()`?"
    ),
}


WorkKind = Literal["job", "follow-up", "pull-request-check", "comment"]
Why = Literal[
    "turn",
    "retry",
    "no-runner",
    "runner-version",
    "author-quota",
    "repository-quota",
    "invalid-config",
    "paused",
    "control-down",
    "pace",
    "github-errors",
    "locked",
    "given-up",
]

NOUNS: dict[WorkKind, str] = {
    "job": "job",
    "follow-up": "follow-up",
    "pull-request-check": "pull request check",
    "comment": "comment",
}
PHRASES: dict[Why, str] = {
    "turn": "waiting in the queue for a {device} runner",
    "retry": "waiting to be tried again after a failed attempt",
    "no-runner": "waiting for a {device} runner, and none is alive",
    "runner-version": "waiting for a {device} runner, and those alive have another version than the bot",
    "author-quota": "held back by the author's daily quota, even while a runner is idle",
    "repository-quota": "held back by the repository's daily quota, even while a runner is idle",
    "invalid-config": "held back by a mistake in the repository's configuration",
    "paused": "held back while posting is paused",
    "control-down": "held back while the bot's control process, its clock or the broker is down",
    "pace": "held back by the pace of writes, or by GitHub's rate limit",
    "github-errors": "held back by GitHub's errors, and being tried again",
    "locked": "held back until the issue is unlocked",
    "given-up": "given up",
}
LACKS_A_RUNNER: tuple[Why, ...] = ("no-runner", "runner-version")
OVER_QUOTA: tuple[Why, ...] = ("author-quota", "repository-quota")
# These waits last until someone acts.
NEEDS_ATTENTION: tuple[Why, ...] = (*LACKS_A_RUNNER, "invalid-config", "control-down", "given-up")


def reason_text(why: Reason | None) -> str:
    """Return the words for a reason code as Markdown, or '' for None."""
    return WORDS[why.code].format(subject=why.subject, name=span(why.subject, 120)) if why else ""


def next_step(why: Reason | None) -> str:
    """Return what the reporter can do about this reason, or '' if there is no advice for it."""
    return next((step for codes, step in NEXT_STEPS.items() if why and why.code in codes), "")


class Wait(BaseModel):
    """A piece of work that is waiting, and why. `status`, `/healthz` and the dashboard all show these."""

    repository: str
    number: int  # of the issue or the pull request
    work: WorkKind
    why: Why
    device: Device | None = None  # the device of the runners that could take it
    queued_at: datetime | None = None  # None unless it is in the runners' queue
    detail: str | None = None  # only the operator sees this, as it may contain a runner's paths

    @property
    def source(self) -> str:
        return f"{self.repository}#{self.number}"

    @property
    def phrase(self) -> str:
        return PHRASES[self.why].format(device=(self.device or "").upper())

    @property
    def is_queued_job(self) -> bool:
        return self.queued_at is not None and self.work != "pull-request-check"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def reason(self) -> str:
        subject = f"check of pull request {self.source}" if self.work == "pull-request-check" else self.work
        return f"The {subject} {'was' if self.why == 'given-up' else 'is'} {self.phrase}."


def count_by_reason(waits: Iterable[Wait]) -> dict[Why, int]:
    return dict(Counter(wait.why for wait in waits).most_common())


def wait_totals(waits: Iterable[Wait]) -> list[str]:
    """Return a sentence for each reason to wait, such as '63 jobs held back by ...'. Skip plain queuing."""
    counts = Counter((NOUNS[wait.work], wait.phrase) for wait in waits if wait.why != "turn")
    return [f"{counted(count, noun)} {phrase}." for (noun, phrase), count in counts.most_common()]
