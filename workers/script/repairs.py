"""What a run shows that a script needs. Each repair is one step, and the next run leads to the next."""

import ast
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import islice

from workers.schema.observation import Observation, Run
from workers.schema.triage import DescribedTensor, Job, Repair
from workers.script import substitutes
from workers.script.editing import PARSE_ERRORS
from workers.script.imports import missing_package, without_import

MOST_REPAIRS = 8
MOST_ADDED = 4  # packages, for one script
MOST_UNCOMMENTED = 3  # lines that are tried, each by itself
MOST_GUESSES = 2  # for one thing that the script lacks
USUAL_RANKS = 2
# These may be wrong, and are then no better than the script without them.
GUESSES = {"added", "input", "made-up-file", "no-checkpoint", "small-config"}
UNDEFINED = re.compile(r"name '([A-Za-z_]\w{0,60})' is not defined", re.ASCII)
NO_MEMORY = re.compile(r"MemoryError|can't allocate memory")
NO_LAUNCHER = re.compile(r"environment variable (RANK|WORLD_SIZE) expected|^'(LOCAL_)?(RANK|WORLD_SIZE)'$")
# A package is often named after its main class: TensorDict, OmegaConf.
MAIN_CLASS = re.compile(r"name '((?:[A-Z][a-z]{1,20}){2,3})' is not defined")
COMMENTED = re.compile(r"(?P<margin>\s*)# ?(?P<code>\S.*)")
COMPILES = re.compile(r"\bcompile\b|_dynamo\.optimize")
TO_UNCOMMENT = re.compile(
    r"un-?comment(?!.*\b(?:fix|work|pass|avoid))|#.*#.*\b(?:fails|breaks|crashes)\b", re.IGNORECASE
)


def repaired(script: str, repairs: Sequence[Repair]) -> str:
    return reduce(_with_repair, repairs, script)


def _with_repair(script: str, repair: Repair) -> str:
    subject, line = repair.subject, repair.line
    edits: dict[str, Callable[[], str]] = {
        "earlier": lambda: subject,
        "left-out": lambda: without_import(script, subject) or script,
        "import": lambda: _with_line(script, line, subject),
        "input": lambda: _with_line(script, line, subject),
        "uncomment": lambda: _uncommented(script, line),
        "export": lambda: substitutes.with_export_as_a_module(script),
        "random-weights": lambda: substitutes.with_random_weights(script),
        "no-checkpoint": lambda: substitutes.without_the_checkpoint(script, line),
        "made-up-file": lambda: substitutes.with_made_up_file(script, line, subject),
        "small-config": lambda: substitutes.with_small_configs(script),
    }
    return edits[repair.kind]() if repair.kind in edits else script  # the others change how it is run


def _with_line(script: str, line: int, code: str) -> str:
    lines = script.split("\n")
    return "\n".join([*lines[: line - 1], code, *lines[line - 1 :]])


def _uncommented(script: str, line: int) -> str:
    lines = script.split("\n")
    lines[line - 1] = COMMENTED.sub(r"\g<margin>\g<code>", lines[line - 1], count=1)
    return "\n".join(_without_the_replaced(lines, line - 1))


def name_and_change(repair: Repair) -> tuple[str, str]:
    """Its part of a form's name, and what the comment says of it."""
    subject = repair.subject
    return {
        "earlier": (
            f"as first posted {zlib.crc32(subject.encode()):x}",
            "ran the script as it was before a reply changed it",
        ),
        "left-out": (f"without {subject}", f"left out the import of {subject}, which it doesn't use"),
        "added": (f"with {subject}", f"installed {subject}"),
        "import": (f"with line {repair.line} added", f"added the line: {subject}"),
        "uncomment": (f"with line {repair.line}", f"uncommented line {repair.line}"),
        "ranks": (f"with ranks: {subject}", f"ran it as torchrun --nproc-per-node={subject} would"),
        "backend": ("without its backend", "took out its backend, which is not installed"),
        "export": ("with export.export", "called torch.export.export in place of torch.export"),
        "input": (f"with {subject}", f"made up an input: {subject}"),
        "random-weights": ("with random weights", "used random weights in place of downloaded ones"),
        "no-checkpoint": (f"without line {repair.line}", f"skipped the checkpoint on line {repair.line}"),
        "made-up-file": (
            f"with line {repair.line} made up {subject}".strip(),
            f"made up the contents of the file on line {repair.line}",
        ),
        "small-config": ("with a small config", "shrank the model's config, as it passed the memory limit"),
    }[repair.kind]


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
    elif _parses(script):
        offered = (repair for repair in _substitutes(script, seen, job.tensors) if repair not in done)
        yield from islice(
            (repair for repair in offered if repaired(script, [repair]) != script), MOST_GUESSES
        )


def _substitutes(script: str, seen: Observation, tensors: Sequence[DescribedTensor]) -> Iterator[Repair]:
    """Yield what may stand for the thing that the eager run lacked, the smallest change first."""
    error = seen.eager.error if seen.eager else None
    if seen.not_run == "memory-limit" or (error and NO_MEMORY.search(f"{error.type} {error.message}")):
        yield Repair(kind="small-config")
    if not (error and error.script_line):
        return
    if error.message == "'module' object is not callable":
        yield Repair(kind="export")
    elif undefined := UNDEFINED.match(error.message):
        name, line = undefined[1], _start_of_statement(script, error.script_line)
        its_own = [tensor for tensor in tensors if tensor.name == name]
        for tensor in its_own or [tensor for tensor in tensors if not tensor.name]:
            yield Repair(kind="input", subject=f"{name} = {substitutes.code_for(tensor)}", line=line)
    elif error.lacks_the_network or "FileNotFoundError" in error.chain:
        line = error.user_line or error.script_line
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
            and _parses(repaired(script, [repair]))
        ):
            found.append(repair)
        if len(found) == MOST_UNCOMMENTED:
            break
    return found


def _without_the_replaced(lines: list[str], index: int) -> list[str]:
    """Of two neighbours that assign one name, the comment was the other's alternative."""
    target, equals, _ = lines[index].partition(" = ")
    for neighbour in (index - 1, index + 1):
        other = lines[neighbour] if 0 <= neighbour < len(lines) else ""
        is_a_wrapper = re.search(rf"compile\({re.escape(target.strip())}[,)]", lines[index])
        if equals and not is_a_wrapper and other.startswith(f"{target} = ") and _parses(other.strip()):
            margin = other[: len(other) - len(other.lstrip())]
            return [*lines[:neighbour], f"{margin}# {other.strip()}", *lines[neighbour + 1 :]]
    return lines


def _import_for(script: str, run: Run, find_packages: Callable[[str], list[str]]) -> Repair | None:
    """It goes before the statement that failed."""
    found, error = run.missing_name, run.error
    if not (error and error.script_line and _parses(script)):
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


def _parses(code: str) -> bool:
    try:
        ast.parse(code)
    except PARSE_ERRORS:
        return False
    return True
