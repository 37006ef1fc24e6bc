"""What a run shows that a script needs. Each repair is one step, and the next run leads to the next."""

import ast
import re
import zlib
from collections.abc import Callable, Iterator, Sequence

from workers.schema.observation import Observation, Run
from workers.schema.triage import Repair
from workers.script.editing import PARSE_ERRORS
from workers.script.imports import missing_package, without_import

MOST_REPAIRS = 8
MOST_ADDED = 4  # packages, for one script
MOST_UNCOMMENTED = 3  # lines that are tried, each by itself
USUAL_RANKS = 2
NO_LAUNCHER = re.compile(r"environment variable (RANK|WORLD_SIZE) expected|^'(LOCAL_)?(RANK|WORLD_SIZE)'$")
# A package is often named after its main class: TensorDict, OmegaConf.
MAIN_CLASS = re.compile(r"name '((?:[A-Z][a-z]{1,20}){2,3})' is not defined")
COMMENTED = re.compile(r"(?P<margin>\s*)# ?(?P<code>\S.*)")
COMPILES = re.compile(r"\bcompile\b|_dynamo\.optimize")
TO_UNCOMMENT = re.compile(
    r"un-?comment(?!.*\b(?:fix|work|pass|avoid))|#.*#.*\b(?:fails|breaks|crashes)\b", re.IGNORECASE
)


def repaired(script: str, repairs: Sequence[Repair]) -> str:
    for repair in repairs:
        lines = script.split("\n")
        match repair.kind:
            case "earlier":
                script = repair.subject
            case "left-out":
                script = without_import(script, repair.subject) or script
            case "import":
                script = "\n".join([*lines[: repair.line - 1], repair.subject, *lines[repair.line - 1 :]])
            case "uncomment":
                lines[repair.line - 1] = COMMENTED.sub(r"\g<margin>\g<code>", lines[repair.line - 1], count=1)
                script = "\n".join(_without_the_replaced(lines, repair.line - 1))
    return script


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
    }[repair.kind]


def subjects(repairs: Sequence[Repair], kind: str) -> list[str]:
    return [repair.subject for repair in repairs if repair.kind == kind]


def next_repairs(
    script: str,
    done: Sequence[Repair],
    seen: Observation,
    ranks: int | None,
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
        yield Repair(kind="ranks", subject=str(ranks or USUAL_RANKS))
    elif eager and (found := _import_for(script, eager, find_packages)):
        yield from [found] if found.subject not in subjects(done, "import") else []
    elif (
        compiled
        and compiled.error
        and compiled.error.type == "InvalidBackend"
        and not subjects(done, "backend")
    ):
        yield Repair(kind="backend", subject="eager")


def stops_everywhere(run: Run | None) -> bool:
    """Whether no other release is worth a try before the script is repaired."""
    error = run.error if run else None
    return bool(
        error and (error.type == "NameError" or NO_LAUNCHER.search(error.message)) and run and not run.calls
    )


def lines_to_uncomment(script: str, *, is_never_called: bool, is_told: bool) -> list[Repair]:
    """Those that the script or the issue tells to uncomment; or those that compile, if nothing else does."""
    lines, found = script.split("\n"), []
    for index, line in enumerate(lines):
        commented = COMMENTED.fullmatch(line)
        remarks = [line, *(above for above in lines[max(0, index - 1) : index] if COMMENTED.fullmatch(above))]
        is_meant = (
            is_told or any(map(TO_UNCOMMENT.search, remarks)) or (is_never_called and COMPILES.search(line))
        )
        repair = Repair(kind="uncomment", subject="", line=index + 1)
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
    statements = ast.parse(script).body
    starts = [
        min(part.lineno for part in [node, *getattr(node, "decorator_list", ())]) for node in statements
    ]
    line = error.script_line
    return Repair(
        kind="import", subject=code, line=max((start for start in starts if start <= line), default=1)
    )


def _parses(code: str) -> bool:
    try:
        ast.parse(code)
    except PARSE_ERRORS:
        return False
    return True
