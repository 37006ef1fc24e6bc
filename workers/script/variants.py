"""The versions of a script that a runner can try, the nearest to the reporter's first.

Makes one script of several files, by having it write the others before it uses them.
"""

import ast
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from workers.environments.packages import ALLOWED
from workers.hub import loads_models
from workers.known import KnownFailure
from workers.schema.observation import WRAPPER
from workers.schema.triage import Job, Models, ProjectTest, Repair, ReportedFailure, SurveyScope
from workers.script.devices import is_a_gpus, move_to_cpu, to_bfloat16, wants_gpu, with_fake_tensors
from workers.script.editing import parses
from workers.script.repairs import in_order, kind_of, name_and_change, repaired, subjects

DYNAMO_ALONE = 'compiled with backend="eager", which is Dynamo alone'
FAKE_CUDA = "made its CUDA tensors fake, with a device and a shape but no values"
WITHOUT_FORKS = "in new processes"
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
    repairs: Sequence[Repair] = ()
    sources: Mapping[str, str] = field(default_factory=dict)  # files in place of a release's own
    trace: bool = False
    shares_imports: bool = True  # False where a fork of a process that has torch changes the error
    is_reproducer: bool = False  # it is run once, with no harness
    template: KnownFailure | None = None  # if the script is ours, and not the issue's
    test: ProjectTest | None = None  # if the script is the file of a project's test
    survey: SurveyScope | None = None  # for one plain run of all the tests that `test` selects

    def without_forks(self) -> "ScriptVariant":
        return replace(self, name=f"{self.name} {WITHOUT_FORKS}".strip(), shares_imports=False)

    @property
    def has_stand_ins(self) -> bool:
        return self.models in ("tiny", "meta")

    @property
    def ranks(self) -> int:
        return sum(map(int, subjects(self.repairs, "ranks")))

    @property
    def is_the_original(self) -> bool:
        """Only then does a pass say anything of the report."""
        return not (self.lacks_gpu or self.has_stand_ins or self.repairs or self.template)

    @property
    def is_rewritten(self) -> bool:
        """Whether a language model, or anyone else but the reporter, wrote the script."""
        return bool(subjects(self.repairs, "written"))

    @property
    def runs_as_posted(self) -> bool:
        """Whether it differs from a script of the issue at most in imports, which can't cause a failure."""
        only_imports = all(kind_of(repair).is_as_posted for repair in self.repairs)
        return only_imports and not (self.lacks_gpu or self.has_stand_ins or self.backend or self.template)


def variant_of_test(job: Job) -> ScriptVariant:
    """A project's files run as they are. The name keeps the trials of two commits apart."""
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
    if job.test:
        yield variant_of_test(job)
        return
    script = repaired(script, repairs)
    fails_on_a_gpu = not template and is_a_gpus(job.failure) and job.environment.has_gpu is not False
    lacks_gpu = (fails_on_a_gpu or wants_gpu(script)) and job.matrix.device == "cpu"
    moved, moves = move_to_cpu(script) if lacks_gpu else (script, [])
    told = [name_and_change(repair) for repair in in_order(list(repairs))]
    widened, more = to_bfloat16(moved)
    # Where the issue says that a CPU is right, a CPU's failure is another one.
    is_bound = job.environment.only_on not in (None, job.matrix.device)
    for models, usual in [] if is_bound else _models_and_backends(script, job, has_weights_for):
        backend = next(iter(subjects(repairs, "backend")), usual)
        names = [name for name in (template.name if template else None, models, backend) if name]
        names += [name for name, _ in told]
        changes = [change for _, change in told]
        changes += [DYNAMO_ALONE] if backend else []
        form = ScriptVariant(
            script,
            " ".join(names),
            changes,
            models=models,
            backend=backend,
            repairs=repairs,
            template=template,
        )
        if lacks_gpu and not (fails_on_a_gpu or template or form.ranks):
            yield replace(form, name=" ".join([*names, "as written"]), names_a_gpu=True)
        form = replace(form, script=moved, changes=moves + changes, lacks_gpu=lacks_gpu)
        yield form
        # A hub's model in float16 was meant for a GPU too. The meta device has every kernel.
        is_on_the_cpu = lacks_gpu or (models == "tiny" and job.matrix.device == "cpu")
        if more and is_on_the_cpu and models != "meta":
            yield replace(
                form, script=widened, name=" ".join([*names, "bfloat16"]), changes=form.changes + more
            )
    # A CPU loses what lies between two devices. Dynamo needs no values to get that wrong.
    if (
        wants_gpu(script)
        and lacks_gpu
        and job.environment.only_on in (None, "cuda")
        and not (template or loads_models(script))
        and _is_a_named_error(job.failure)
    ):
        name = " ".join(["fake CUDA", *(name for name, _ in told)])
        changes = [*(change for _, change in told), FAKE_CUDA, DYNAMO_ALONE]
        yield ScriptVariant(
            with_fake_tensors(script), name, changes, lacks_gpu=True, backend="eager", repairs=repairs
        )


def _is_a_named_error(failure: ReportedFailure | None) -> bool:
    return bool(failure and failure.kind == "error" and failure.message and _is_in_tracing(failure))


def _models_and_backends(
    script: str, job: Job, has_weights_for: Callable[[str], bool]
) -> Iterator[tuple[Models | None, str | None]]:
    if not loads_models(script):
        yield None, None
        return
    # Inductor takes minutes over a whole model on a CPU, and has no part in a failure to trace it.
    backend = "eager" if job.matrix.device == "cpu" and _is_in_tracing(job.failure) else None
    yield "tiny", backend
    # Asked only now, since the answer takes a download.
    if has_weights_for(script):
        yield "real", None
    yield "meta", "eager"


def _is_in_tracing(failure: ReportedFailure | None) -> bool:
    if failure is None or {"BackendCompilerFailed", "InductorError"} & set(failure.chain):
        return False
    named = bool(DYNAMOS_OWN & {*failure.chain, failure.type}) or WRAPPER in (failure.message or "")
    return named or failure.library_function is not None or failure.kind in ("graph-break", "recompile")


# A path below the working folder.
RELATIVE_PATH = r"(?:\./)?(?:\w[\w-]{0,60}/){0,5}"


def with_files(script: str, files: Mapping[str, str]) -> tuple[str, list[str]]:
    """Return the script with those `files` that it imports or names, and their names."""
    needed: list[str] = []
    users = [script]
    for user in users:  # the list grows, as a module may need further files
        found = [name for name in files if name not in needed and _is_used(name, user)]
        needed += found
        users += [files[name] for name in found if name.endswith(".py")]
    if not (needed and parses(script)):
        return script, []
    code = "\n".join(users)
    writing = [
        writing_a_module(name, files[name])
        if name.endswith(".py")
        else _writing_data(name, files[name], code)
        for name in needed
    ]
    futures = [node for node in ast.parse(script).body if getattr(node, "module", "") == "__future__"]
    start, lines = max((node.end_lineno or 0 for node in futures), default=0), script.split("\n")
    return "\n".join([*lines[:start], *writing, *lines[start:]]), needed


def writing_a_module(name: str, module: str) -> str:
    """Return statements that put the module where an import finds it."""
    return (
        "import pathlib, sys, tempfile\n"
        "sys.path.insert(0, tempfile.mkdtemp())\n"
        f'pathlib.Path(sys.path[0], "{name}").write_text({_literal(f"{chr(10)}{module}")})'
    )


def _is_used(name: str, code: str) -> bool:
    if name.endswith(".py"):
        module = name.removesuffix(".py")
        if not module.isidentifier() or module in sys.stdlib_module_names or module in ALLOWED:
            return False  # an excerpt of a library's file must not hide the library
        return bool(re.search(rf"^ *(?:import|from) {module}\b", code, re.MULTILINE))
    return _path_of(name, code) is not None


def _path_of(name: str, code: str) -> str | None:
    found = re.search(rf"""(["'])({RELATIVE_PATH}{re.escape(name)})\1""", code)
    return found[2] if found else None


def _writing_data(name: str, text: str, code: str) -> str:
    path = PurePosixPath(_path_of(name, code) or name)
    lines = ["import pathlib"]
    if path.parent.name:
        lines.append(f"pathlib.Path({str(path.parent)!r}).mkdir(parents=True, exist_ok=True)")
    return "\n".join([*lines, f"pathlib.Path({str(path)!r}).write_text({_literal(text)})"])


def _literal(text: str) -> str:
    text = text.removesuffix("\n") + "\n"
    return repr(text) if "'''" in text else f"r'''{text}'''"
