"""Chooses the repairs that a script needs in order to run, from the way its last run failed.

Each repair is one step: the repaired script is run, and that run suggests the next. `REPAIR_KINDS` says how
each kind edits a script, how it is described, and how far it is trusted.
"""

import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import islice

from repro_templates.parsing import parse_python
from workers.schema.observation import Error, Observation, Run
from workers.schema.triage import DescribedTensor, Job, Repair, RepairName
from workers.script import substitutes
from workers.script.editing import first_line, insert_lines, parses
from workers.script.substitutes import COMMENTED, missing_package, without_import

MOST_REPAIRS = 8
MOST_ADDED_PACKAGES = 4  # packages installed for one script
MOST_UNCOMMENTED = 3  # lines, each tried by itself
MOST_GUESSES = 2  # repairs tried for one thing that the script lacks
DEFAULT_RANKS = 2
ANY_TENSOR = DescribedTensor(shape=(8, 8))
# A NameError's message: "name 'x' is not defined".
UNDEFINED = re.compile(r"name '([A-Za-z_]\w{0,60})' is not defined", re.ASCII)
# An error for lack of memory: "DefaultCPUAllocator: can't allocate memory".
NO_MEMORY = re.compile(r"MemoryError|can't allocate memory")
# An error from a script that needs torchrun: "environment variable RANK expected", or `KeyError: 'RANK'`.
NO_LAUNCHER = re.compile(r"environment variable (RANK|WORLD_SIZE) expected|^'(LOCAL_)?(RANK|WORLD_SIZE)'$")
# An error for lack of a usable process group: "Default process group has not been initialized".
NO_PROCESS_GROUP = re.compile(r"Default process group has not been initialized|ProcessGroupNCCL is only")
START_GROUP = 'import torch.distributed; torch.distributed.init_process_group("gloo")'
# A NameError for a class that may be named like its package: "name 'TensorDict' is not defined".
MAIN_CLASS = re.compile(r"name '((?:[A-Z][a-z]{1,20}){2,3})' is not defined")
# A line that compiles: `# model = torch.compile(model)`.
COMPILES = re.compile(r"\bcompile\b|_dynamo\.optimize")
# A comment that says a line triggers the bug: "# uncomment to see the error", `# f(x)  # fails`. "Uncomment
# to fix" doesn't match.
TO_UNCOMMENT = re.compile(
    r"un-?comment(?!.*\b(?:fix|work|pass|avoid))|#.*#.*\b(?:fails|breaks|crashes)\b", re.IGNORECASE
)


class RepairStage(IntEnum):
    """The order in which repairs are listed and reapplied, whatever order they were found in."""

    WHOLE_SCRIPT = 0
    UNUSED_IMPORTS = 1
    PACKAGES = 2
    LINES = 3


@dataclass(frozen=True)
class RepairKind:
    """How one kind of repair is applied and described.

    `name` and `change` are format strings over a Repair's fields, and `{digest}`, a checksum of its subject.
    """

    name: str  # this repair's part of a variant's name; it is stored, so it must not change
    change: str  # how the issue comment describes the repair
    edit: Callable[[str, Repair], str] = lambda script, repair: script  # by default the text stays
    stage: RepairStage = RepairStage.LINES
    is_a_guess: bool = False  # the repair may be wrong, so it is dropped unless the run gets further
    is_as_posted: bool = False  # the repaired script still counts as the one that the reporter ran
    makes_up: str = ""  # what it invents, for the comment's headline


def _replace_script(script: str, repair: Repair) -> str:
    return repair.subject


def _add_line(script: str, repair: Repair) -> str:
    return insert_lines(script, repair.line, repair.subject)


REPAIR_KINDS: dict[RepairName, RepairKind] = {
    "earlier": RepairKind(
        "as first posted {digest}",
        "ran the script as it was before a reply changed it",
        _replace_script,
        RepairStage.WHOLE_SCRIPT,
        is_as_posted=True,
    ),
    "linked": RepairKind(
        "as linked {digest}",
        "fetched the script from {source}",
        _replace_script,
        RepairStage.WHOLE_SCRIPT,
        is_as_posted=True,
    ),
    "written": RepairKind(
        "as rewritten {digest}",
        "ran a script from {source}, not the reporter's",
        _replace_script,
        RepairStage.WHOLE_SCRIPT,
    ),
    "left-out": RepairKind(
        "without {subject}",
        "left out the import of {subject}, which it doesn't use",
        lambda script, repair: without_import(script, repair.subject) or script,
        RepairStage.UNUSED_IMPORTS,
        is_as_posted=True,
    ),
    "added": RepairKind("with {subject}", "installed {subject}", stage=RepairStage.PACKAGES, is_a_guess=True),
    "import": RepairKind("with line {line} added", "added the line: {subject}", _add_line, is_as_posted=True),
    "uncomment": RepairKind(
        "with line {line}",
        "uncommented line {line}",
        lambda script, repair: substitutes.with_line_uncommented(script, repair.line),
        is_as_posted=True,
    ),
    "ranks": RepairKind("with ranks: {subject}", "ran it as torchrun --nproc-per-node={subject} would"),
    "process-group": RepairKind(
        "with a process group",
        "started a process group on the CPU: {subject}",
        _add_line,
        is_a_guess=True,
    ),
    "backend": RepairKind("without its backend", "took out its backend, which is not installed"),
    "export": RepairKind(
        "with export.export",
        "called torch.export.export in place of torch.export",
        lambda script, repair: substitutes.with_export_as_a_module(script),
        is_as_posted=True,
    ),
    "input": RepairKind(
        "with {subject}", "made up an input: {subject}", _add_line, is_a_guess=True, makes_up="data"
    ),
    "random-weights": RepairKind(
        "with random weights",
        "used random weights in place of downloaded ones",
        lambda script, repair: substitutes.with_random_weights(script),
        makes_up="weights",
    ),
    "no-checkpoint": RepairKind(
        "without line {line}",
        "skipped the checkpoint on line {line}, and the lines that use it",
        lambda script, repair: substitutes.without_the_checkpoint(script, repair.line),
        is_a_guess=True,
        makes_up="weights",
    ),
    "made-up-file": RepairKind(
        "with line {line} made up {subject}",
        "made up the contents of the file on line {line}",
        lambda script, repair: substitutes.with_made_up_file(script, repair.line, repair.subject),
        is_a_guess=True,
        makes_up="data",
    ),
    "small-config": RepairKind(
        "with a small config",
        "shrank the model's config, as it passed the memory limit",
        lambda script, repair: substitutes.with_small_configs(script),
        is_a_guess=True,
    ),
    "fewer-steps": RepairKind(
        "with fewer steps",
        f"cut its outer loops to {substitutes.FEW_STEPS} steps, as it passed the time limit",
        lambda script, repair: substitutes.with_fewer_steps(script),
        is_a_guess=True,
    ),
    "cut": RepairKind(
        "up to line {line}",
        "left out everything from line {line} on, which runs only when compiled",
        lambda script, repair: "".join(script.splitlines(keepends=True)[: repair.line - 1]),
        is_a_guess=True,
    ),
    "compiled-generate": RepairKind(
        "with generate compiling",
        "let generate compile by itself on a CPU, as it does on a GPU",
        lambda script, repair: substitutes.with_generate_compiling(script),
    ),
}


def kind_of(repair: Repair) -> RepairKind:
    return REPAIR_KINDS[repair.kind]


def name_and_change(repair: Repair) -> tuple[str, str]:
    """Return the repair's part of a variant's name, and its description for the issue comment."""
    kind = kind_of(repair)
    fields = dict(repair, digest=f"{zlib.crc32(repair.subject.encode()):x}")
    return kind.name.format(**fields).strip(), kind.change.format(**fields)


def in_order(repairs: list[Repair]) -> list[Repair]:
    return sorted(repairs, key=lambda repair: kind_of(repair).stage)


def repaired(script: str, repairs: Sequence[Repair]) -> str:
    for repair in repairs:
        script = kind_of(repair).edit(script, repair)
    return script


def subjects(repairs: Sequence[Repair], kind: str) -> list[str]:
    """Return the subject of each repair of this kind, such as the package names for "added"."""
    return [repair.subject for repair in repairs if repair.kind == kind]


def next_repairs(
    script: str,
    done: Sequence[Repair],
    seen: Observation,
    job: Job,
    find_packages: Callable[[str], list[str]],
) -> Iterator[Repair]:
    """Yield the repairs to try next, each by itself, for a script whose run didn't reach the compiler.

    `script` already has the repairs in `done`, and `seen` is its last run.
    """
    eager, compiled = seen.eager, seen.compiled
    lacks_backend = compiled and compiled.error and compiled.error.type == "InvalidBackend"
    if len(done) >= MOST_REPAIRS:
        return
    if missing := missing_package(eager) or missing_package(compiled):
        if without_import(script, missing):
            yield Repair(kind="left-out", subject=missing)
        elif len(subjects(done, "added")) < MOST_ADDED_PACKAGES:
            yield from (Repair(kind="added", subject=package) for package in find_packages(missing))
    elif eager and eager.error and NO_LAUNCHER.search(eager.error.message) and not subjects(done, "ranks"):
        yield Repair(kind="ranks", subject=str(job.ranks or DEFAULT_RANKS))
    elif eager and (found := _import_for(script, eager, find_packages)):
        if found.subject not in subjects(done, "import"):
            yield found
    elif lacks_backend and not subjects(done, "backend"):
        yield Repair(kind="backend", subject="eager")
    elif parses(script):
        offered = (
            repair for repair in _substitutes(script, seen, _tensors_to_try(job)) if repair not in done
        )
        effective = (repair for repair in offered if repaired(script, [repair]) != script)
        yield from islice(effective, MOST_GUESSES)


def _tensors_to_try(job: Job) -> list[DescribedTensor]:
    """Return the tensors that the issue describes, and any other if its quoted error can check the guess."""
    may_guess = job.failure and job.failure.is_detailed and all(tensor.name for tensor in job.tensors)
    return [*job.tensors, ANY_TENSOR] if may_guess else job.tensors


def _substitutes(script: str, seen: Observation, tensors: Sequence[DescribedTensor]) -> Iterator[Repair]:
    """Yield repairs that replace what the eager run lacked, such as memory or a file, smallest first."""
    error = seen.eager.error if seen.eager else None
    if seen.not_run == "memory-limit" or (error and NO_MEMORY.search(f"{error.type} {error.message}")):
        yield Repair(kind="small-config")
    if seen.eager and seen.eager.ended == "timed-out":
        yield Repair(kind="fewer-steps")
    if seen.eager and seen.eager.ended == "finished" and not seen.eager.calls:
        yield Repair(kind="compiled-generate")
    if not (error and error.script_line):
        return
    start = _start_of_statement(script, error.script_line)
    yield from _substitutes_for_error(script, error, start, tensors)
    if _inspects_compiled_code(seen, error):
        yield Repair(kind="cut", line=start)


def _inspects_compiled_code(seen: Observation, error: Error) -> bool:
    """Tell whether eager's error comes after a call, from an attribute that only compiling provides."""
    follows_a_call = seen.eager is not None and seen.eager.calls > 0 and error.call is None
    runs_compiled = seen.compiled is not None and seen.compiled.ended == "finished"
    return error.type == "AttributeError" and follows_a_call and runs_compiled


def _substitutes_for_error(
    script: str, error: Error, start: int, tensors: Sequence[DescribedTensor]
) -> Iterator[Repair]:
    """Yield repairs for an eager error. `start` is the first line of the top-level statement that failed."""
    if NO_PROCESS_GROUP.search(error.message) and "init_process_group" not in script:
        yield Repair(kind="process-group", subject=START_GROUP, line=start)
    elif error.message == "'module' object is not callable":
        yield Repair(kind="export")
    elif undefined := UNDEFINED.match(error.message):
        name = undefined[1]
        named = [tensor for tensor in tensors if tensor.name == name]
        for tensor in named or [tensor for tensor in tensors if not tensor.name]:
            yield Repair(
                kind="input", subject=f"{name} = {substitutes.random_tensor_code(tensor)}", line=start
            )
    elif error.lacks_the_network or "FileNotFoundError" in error.chain:
        line = error.user_line or error.script_line or start
        if error.lacks_the_network:
            yield Repair(kind="random-weights")
        yield Repair(kind="no-checkpoint", line=line)
        for code in [*map(substitutes.random_tensor_code, tensors)] or [""]:
            yield Repair(kind="made-up-file", subject=code, line=line)


def fails_on_every_release(run: Run | None) -> bool:
    """Return whether the script itself is broken, so that it would fail the same on every release."""
    if not (run and run.error) or run.calls:
        return False
    error = run.error
    return error.type in ("NameError", "FileNotFoundError") or bool(NO_LAUNCHER.search(error.message))


def lines_to_uncomment(script: str, *, is_never_called: bool, is_told: bool) -> list[Repair]:
    """Return a repair for each commented-out line of code that may be needed to trigger the bug.

    A line counts if a comment on or above it says to uncomment it. Any line counts if the issue's text says
    so (`is_told`), and a line that compiles counts if nothing compiled ran (`is_never_called`).
    """
    lines = script.split("\n")
    found: list[Repair] = []
    for index, line in enumerate(lines):
        commented = COMMENTED.fullmatch(line)
        if not (commented and re.search("[=(]", commented["code"])):
            continue
        above = lines[index - 1] if index else ""
        is_marked = TO_UNCOMMENT.search(line) or (COMMENTED.fullmatch(above) and TO_UNCOMMENT.search(above))
        is_wanted = is_told or is_marked or (is_never_called and COMPILES.search(line))
        repair = Repair(kind="uncomment", line=index + 1)
        if is_wanted and parses(repaired(script, [repair])):
            found.append(repair)
        if len(found) == MOST_UNCOMMENTED:
            break
    return found


def _import_for(script: str, run: Run, find_packages: Callable[[str], list[str]]) -> Repair | None:
    """Return a repair that imports the name which the run lacked, just before the statement that failed."""
    found, error = run.missing_name, run.error
    if not (error and error.script_line and parses(script)):
        return None
    if found and found.is_a_module:
        code = f"import {found.module}.{found.found}"
    elif found and found.wanted_in:
        modules = ", ".join(dict.fromkeys([found.wanted_in, found.module]))
        code = f"import {modules}; {found.wanted_in}.{found.name} = {found.module}.{found.found}"
    elif found:
        code = f"from {found.module} import {found.found}"
    elif (named := MAIN_CLASS.fullmatch(error.message)) and find_packages(named[1].lower()):
        code = f"from {named[1].lower()} import {named[1]}"
    else:
        return None
    return Repair(kind="import", subject=code, line=_start_of_statement(script, error.script_line))


def _start_of_statement(script: str, line: int) -> int:
    """Return the first line of the top-level statement that holds this line."""
    starts = map(first_line, parse_python(script).body)
    return max((start for start in starts if start <= line), default=1)
