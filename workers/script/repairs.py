"""What a run shows that a script needs. Each repair is one step, and the next run leads to the next.

The table of repairs: how each kind edits a script, what it is called, and how far it is trusted.
"""

import ast
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import islice

from workers.schema.observation import Error, Observation, Run
from workers.schema.triage import DescribedTensor, Job, Repair, RepairName
from workers.script import substitutes
from workers.script.editing import parses
from workers.script.substitutes import COMMENTED, missing_package, without_import


class RepairStage(IntEnum):
    """Repairs are listed, and applied again, in this order, however they were found."""

    WHOLE_SCRIPT = 0
    UNUSED_IMPORTS = 1
    PACKAGES = 2
    LINES = 3


@dataclass(frozen=True)
class RepairKind:
    """`name` and `change` may use a repair's fields, and {digest} for a short form of its subject."""

    name: str  # its part of a variant's name, which is stored
    change: str  # what the comment says of it
    edit: Callable[[str, Repair], str] = lambda script, repair: script  # some only change how it is run
    stage: RepairStage = RepairStage.LINES
    is_a_guess: bool = False  # it may be wrong, and is then no better than the script without it
    is_as_posted: bool = False  # the script is still one that the reporter ran


def _replace_script(script: str, repair: Repair) -> str:
    return repair.subject


def _add_line(script: str, repair: Repair) -> str:
    return substitutes.with_line(script, repair.line, repair.subject)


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
    "input": RepairKind("with {subject}", "made up an input: {subject}", _add_line, is_a_guess=True),
    "random-weights": RepairKind(
        "with random weights",
        "used random weights in place of downloaded ones",
        lambda script, repair: substitutes.with_random_weights(script),
    ),
    "no-checkpoint": RepairKind(
        "without line {line}",
        "skipped the checkpoint on line {line}",
        lambda script, repair: substitutes.without_the_checkpoint(script, repair.line),
        is_a_guess=True,
    ),
    "made-up-file": RepairKind(
        "with line {line} made up {subject}",
        "made up the contents of the file on line {line}",
        lambda script, repair: substitutes.with_made_up_file(script, repair.line, repair.subject),
        is_a_guess=True,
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
    "compiled-generate": RepairKind(
        "with generate compiling",
        "let generate compile by itself on a CPU, as it does on a GPU",
        lambda script, repair: substitutes.with_generate_compiling(script),
    ),
}


def kind_of(repair: Repair) -> RepairKind:
    return REPAIR_KINDS[repair.kind]


def name_and_change(repair: Repair) -> tuple[str, str]:
    """Return its part of a variant's name, and what the comment says of it."""
    kind, fields = kind_of(repair), dict(repair, digest=f"{zlib.crc32(repair.subject.encode()):x}")
    return kind.name.format(**fields).strip(), kind.change.format(**fields)


def in_order(repairs: list[Repair]) -> list[Repair]:
    return sorted(repairs, key=lambda repair: kind_of(repair).stage)


MOST_REPAIRS = 8
MOST_ADDED = 4  # packages, for one script
MOST_UNCOMMENTED = 3  # lines that are tried, each by itself
MOST_GUESSES = 2  # for one thing that the script lacks
USUAL_RANKS = 2
UNDEFINED = re.compile(r"name '([A-Za-z_]\w{0,60})' is not defined", re.ASCII)
NO_MEMORY = re.compile(r"MemoryError|can't allocate memory")
NO_LAUNCHER = re.compile(r"environment variable (RANK|WORLD_SIZE) expected|^'(LOCAL_)?(RANK|WORLD_SIZE)'$")
NO_PROCESS_GROUP = re.compile(r"Default process group has not been initialized|ProcessGroupNCCL is only")
START_GROUP = 'import torch.distributed; torch.distributed.init_process_group("gloo")'
# A package is often named after its main class: TensorDict, OmegaConf.
MAIN_CLASS = re.compile(r"name '((?:[A-Z][a-z]{1,20}){2,3})' is not defined")
COMPILES = re.compile(r"\bcompile\b|_dynamo\.optimize")
TO_UNCOMMENT = re.compile(
    r"un-?comment(?!.*\b(?:fix|work|pass|avoid))|#.*#.*\b(?:fails|breaks|crashes)\b", re.IGNORECASE
)


def repaired(script: str, repairs: Sequence[Repair]) -> str:
    for repair in repairs:
        script = kind_of(repair).edit(script, repair)
    return script


def subjects(repairs: Sequence[Repair], kind: str) -> list[str]:
    return [repair.subject for repair in repairs if repair.kind == kind]


def next_repairs(
    script: str,
    done: Sequence[Repair],
    seen: Observation,
    job: Job,
    find_packages: Callable[[str], list[str]],
) -> Iterator[Repair]:
    """For a script that doesn't get as far as the compiler. `script` has the repairs that are `done`."""
    eager, compiled = seen.eager, seen.compiled
    if len(done) >= MOST_REPAIRS:
        return
    if missing := missing_package(eager) or missing_package(compiled):
        if without_import(script, missing):
            yield Repair(kind="left-out", subject=missing)
        elif len(subjects(done, "added")) < MOST_ADDED:
            yield from (Repair(kind="added", subject=package) for package in find_packages(missing))
    elif eager and eager.error and NO_LAUNCHER.search(eager.error.message) and not subjects(done, "ranks"):
        yield Repair(kind="ranks", subject=str(job.ranks or USUAL_RANKS))
    elif eager and (found := _import_for(script, eager, find_packages)):
        yield from [found] if found.subject not in subjects(done, "import") else []
    elif (
        compiled
        and compiled.error
        and compiled.error.type == "InvalidBackend"
        and not subjects(done, "backend")
    ):
        yield Repair(kind="backend", subject="eager")
    elif parses(script):
        offered = (repair for repair in _substitutes(script, seen, job.tensors) if repair not in done)
        yield from islice(
            (repair for repair in offered if repaired(script, [repair]) != script), MOST_GUESSES
        )


def _substitutes(script: str, seen: Observation, tensors: Sequence[DescribedTensor]) -> Iterator[Repair]:
    """Yield what may stand for the thing that the eager run lacked, the smallest change first."""
    error = seen.eager.error if seen.eager else None
    if seen.not_run == "memory-limit" or (error and NO_MEMORY.search(f"{error.type} {error.message}")):
        yield Repair(kind="small-config")
    if seen.eager and seen.eager.ended == "timed-out":
        yield Repair(kind="fewer-steps")
    if seen.eager and seen.eager.ended == "finished" and not seen.eager.calls:
        yield Repair(kind="compiled-generate")
    if error and error.script_line:
        yield from _for_an_error(script, error, _start_of_statement(script, error.script_line), tensors)


def _for_an_error(
    script: str, error: Error, start: int, tensors: Sequence[DescribedTensor]
) -> Iterator[Repair]:
    """`start` is the first line of the top-level statement that failed."""
    if NO_PROCESS_GROUP.search(error.message) and "init_process_group" not in script:
        yield Repair(kind="process-group", subject=START_GROUP, line=start)
    elif error.message == "'module' object is not callable":
        yield Repair(kind="export")
    elif undefined := UNDEFINED.match(error.message):
        name = undefined[1]
        its_own = [tensor for tensor in tensors if tensor.name == name]
        for tensor in its_own or [tensor for tensor in tensors if not tensor.name]:
            yield Repair(kind="input", subject=f"{name} = {substitutes.code_for(tensor)}", line=start)
    elif error.lacks_the_network or "FileNotFoundError" in error.chain:
        line = error.user_line or error.script_line or start
        if error.lacks_the_network:
            yield Repair(kind="random-weights")
        yield Repair(kind="no-checkpoint", line=line)
        for code in [*map(substitutes.code_for, tensors)] or [""]:
            yield Repair(kind="made-up-file", subject=code, line=line)


def stops_everywhere(run: Run | None) -> bool:
    """Whether no other release is worth a try before the script is repaired."""
    if not (run and run.error) or run.calls:
        return False
    error = run.error
    return error.type in ("NameError", "FileNotFoundError") or bool(NO_LAUNCHER.search(error.message))


def lines_to_uncomment(script: str, *, is_never_called: bool, is_told: bool) -> list[Repair]:
    """Those that the script or the issue tells to uncomment; or those that compile, if nothing else does."""
    lines, found = script.split("\n"), []
    for index, line in enumerate(lines):
        commented = COMMENTED.fullmatch(line)
        remarks = [line, *(above for above in lines[max(0, index - 1) : index] if COMMENTED.fullmatch(above))]
        is_meant = (
            is_told or any(map(TO_UNCOMMENT.search, remarks)) or (is_never_called and COMPILES.search(line))
        )
        repair = Repair(kind="uncomment", line=index + 1)
        if (
            commented
            and is_meant
            and re.search("[=(]", commented["code"])
            and parses(repaired(script, [repair]))
        ):
            found.append(repair)
        if len(found) == MOST_UNCOMMENTED:
            break
    return found


def _import_for(script: str, run: Run, find_packages: Callable[[str], list[str]]) -> Repair | None:
    """It goes before the statement that failed."""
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
    """Return the first line of the top-level statement that holds this one."""
    statements = ast.parse(script).body
    starts = [
        min(part.lineno for part in [node, *getattr(node, "decorator_list", ())]) for node in statements
    ]
    return max((start for start in starts if start <= line), default=1)
