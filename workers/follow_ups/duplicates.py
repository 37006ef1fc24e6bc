"""Finds an issue's likely duplicates, and tries their workarounds on its script."""

import ast
import re
from collections.abc import Iterable
from itertools import islice

from workers.follow_ups.overlays import crossings, failure_in
from workers.schema.follow_up import BorrowedWorkaround, Duplicate, DuplicateCandidate
from workers.schema.observation import Error
from workers.schema.triage import Cell, Findings, Override
from workers.search.confirm import settled
from workers.search.resume import ResumedInvestigation
from workers.verdict.same_failure import have_one_aspect, have_one_origin, messages_match

# Any script makes inputs, compiles and checks.
SCAFFOLDING = {
    *("compile", "manual_seed", "no_grad", "inference_mode", "reset", "eval", "to", "cpu", "cuda"),
    *("tensor", "rand", "randn", "randint", "ones", "zeros", "arange", "range", "dict", "list", "super"),
    *("print", "assert_close", "allclose", "equal", "__init__", "Module"),
}
# Of the operations of two scripts, where no traceback tells them apart.
MOSTLY = 0.6
MOST_CANDIDATES = 3
MOST_OVERRIDES = 3


def are_alike(one: Findings, other: Findings) -> bool:
    if not all(findings.status == "reproduced" and findings.script for findings in (one, other)):
        return False
    if (one.kind, one.package) != (other.kind, other.package) or not _have_one_boundary(one, other):
        return False
    if any(a and b and a != b for a, b in ((one.layer, other.layer), (one.culprit, other.culprit))):
        return False
    ours, theirs = _bad_cells(one), _bad_cells(other)
    # Releases reword a message and move a line, so both are looked at in the same one.
    return any(
        _is_one_failure(one, ours[version], other, theirs[version]) for version in ours.keys() & theirs.keys()
    )


def _have_one_boundary(one: Findings, other: Findings) -> bool:
    ours, theirs = _outcomes(one), _outcomes(other)
    if any(ours[version] != theirs[version] for version in ours.keys() & theirs.keys()):
        return False
    spans = [
        {c.versions for c in crossings(findings) if c.package == findings.package}
        for findings in (one, other)
    ]
    ends = [(one.first_bad, other.first_bad), (one.fixed_in, other.fixed_in)]
    return bool(spans[0] & spans[1]) or any(a and a == b for a, b in ends)


def _outcomes(findings: Findings) -> dict[str, str]:
    return {
        trial.packages[findings.package or ""]: trial.outcome
        for trial in findings.trials
        if trial.form == findings.form and not trial.override and trial.outcome != "other"
        if trial.cell in findings.cells
    }


def _bad_cells(findings: Findings) -> dict[str, Cell]:
    return {
        cell.packages[findings.package or ""]: cell for cell in findings.cells if failure_in(cell, findings)
    }


def _is_one_failure(one: Findings, our_cell: Cell, other: Findings, their_cell: Cell) -> bool:
    ours, theirs = failure_in(our_cell, one), failure_in(their_cell, other)
    assert ours and theirs
    operations = operations_of(one.script or ""), operations_of(other.script or "")
    if one.kind == "error" and ours.error and theirs.error:
        same_torch = our_cell.packages["torch"] == their_cell.packages["torch"]
        return _is_one_error(ours.error, theirs.error, operations, same_torch=same_torch)
    if not have_one_aspect(ours, theirs):
        return False
    # Many unrelated wrong results came with any one release.
    if one.culprit and other.culprit:
        return _one_holds_most_of_the_other(*operations)
    return len(operations[0] & operations[1]) >= MOSTLY * max(1, len(operations[0] | operations[1]))


def _is_one_error(
    ours: Error, theirs: Error, operations: tuple[set[str], set[str]], *, same_torch: bool
) -> bool:
    if not have_one_origin(ours, theirs, same_torch=same_torch):
        return False
    if ours.library_function:
        return True
    if not messages_match(ours.message, theirs.message):
        return False
    # Dynamo names the line that it was tracing. A backend fails on the whole graph.
    on_the_line = [
        set(re.findall(r"\w+", error.user_code or "")) & used
        for error, used in zip((ours, theirs), operations, strict=True)
    ]
    traced = ours.stage == "dynamo" and all(on_the_line)
    return _one_holds_most_of_the_other(*(on_the_line if traced else operations))


def _one_holds_most_of_the_other(one: set[str], other: set[str]) -> bool:
    return one == other or len(one & other) >= MOSTLY * max(1, min(len(one), len(other)))


def operations_of(script: str) -> set[str]:
    """What it calls of torch and Python, and its functions' operators. The script's own names don't count."""
    nodes = list(ast.walk(ast.parse(script)))
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.Lambda)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    own |= {_last_name(node) for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)}
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    # `out.sum()` is torch's even in a script that has a variable `sum`.
    names = {
        _last_name(callee) for callee in called if _last_name(callee) not in own or _is_foreign_method(callee)
    }
    operators = {
        type(node).__name__
        for function in functions
        for node in ast.walk(function)
        if isinstance(node, ast.operator | ast.Subscript)
    }
    return (names | operators) - SCAFFOLDING - {""}


def _is_foreign_method(called: ast.expr) -> bool:
    return isinstance(called, ast.Attribute) and _last_name(called.value) != "self"


def _last_name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def duplicates_among(findings: Findings, earlier: Iterable[tuple[str, Findings]]) -> list[DuplicateCandidate]:
    alike = (_as_candidate(source, other) for source, other in earlier if are_alike(findings, other))
    return list(islice(alike, MOST_CANDIDATES))


def _as_candidate(source: str, findings: Findings) -> DuplicateCandidate:
    """With its verified workarounds and its maintainers' successful tries, as far as they carry over."""
    verified = [workaround for workaround in findings.workarounds if workaround.verified]
    overrides = [workaround.override for workaround in verified if workaround.override]
    overrides += [
        answer.attempt.override
        for answer in findings.answers
        if answer.outcome == "good" and answer.attempt.override and not answer.attempt.script
    ]
    portable = {str(override): override for override in overrides if override.arguments or override.settings}
    moves = [workaround for workaround in verified if workaround.changes_release]
    return DuplicateCandidate(
        source=source,
        overrides=[*portable.values()][:MOST_OVERRIDES],
        releases=[(move.package or "", move.verified_on or "") for move in moves[:1]],
    )


def try_candidate(candidate: DuplicateCandidate, repro: ResumedInvestigation) -> Duplicate:
    tried = [
        _moved(*release, repro) for release in candidate.releases if release[0] in repro.baseline.packages
    ]
    tried += [_tried(str(override), repro, repro.baseline, override) for override in candidate.overrides]
    return Duplicate(source=candidate.source, workarounds=tried)


def _moved(package: str, version: str, repro: ResumedInvestigation) -> BorrowedWorkaround:
    title = f"pip install {package}=={version}"
    if version not in repro.plan.varying(package, repro.baseline).versions:
        return BorrowedWorkaround(title=title, works=None, is_tried=False)
    histories = [
        history for history in [repro.findings, *repro.findings.others] if history.package == package
    ]
    known = (cell for history in histories for cell in history.cells if cell.packages[package] == version)
    return _tried(title, repro, next(known, repro.baseline.with_release(package, version)))


def _tried(
    title: str, repro: ResumedInvestigation, cell: Cell, override: Override | None = None
) -> BorrowedWorkaround:
    outcome = settled(repro.trials, cell, override)
    return BorrowedWorkaround(title=title, works=None if outcome == "other" else outcome == "good")
