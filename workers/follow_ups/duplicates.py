"""Finds an issue's likely duplicates, and tries their workarounds on its script."""

import ast
import re
from collections.abc import Iterable
from itertools import islice

from repro_templates.parsing import parse_python
from workers.schema.follow_up import BorrowedWorkaround, Duplicate, DuplicateCandidate
from workers.schema.observation import Error
from workers.schema.triage import Cell, Findings, Override
from workers.search.confirm import settled
from workers.search.resume import ResumedInvestigation, crossings, failure_in
from workers.verdict.same_failure import have_one_aspect, have_one_origin, messages_match

# Every script makes inputs, compiles and checks, so these calls say nothing about its bug.
COMMON_CALLS = {
    *("compile", "manual_seed", "no_grad", "inference_mode", "reset", "eval", "to", "cpu", "cuda"),
    *("tensor", "rand", "randn", "randint", "ones", "zeros", "arange", "range", "dict", "list", "super"),
    *("print", "assert_close", "allclose", "equal", "__init__", "Module"),
}
# The share of their operations that two scripts must have in common, if no traceback tells them apart.
MIN_OVERLAP = 0.6
MOST_CANDIDATES = 3
MOST_OVERRIDES = 3


def are_alike(one: Findings, other: Findings) -> bool:
    """Return whether two verdicts show the same failure, which broke or was fixed in the same release."""
    if not all(findings.status == "reproduced" and findings.script for findings in (one, other)):
        return False
    if (one.kind, one.package) != (other.kind, other.package) or not _share_a_boundary(one, other):
        return False
    if any(a and b and a != b for a, b in ((one.layer, other.layer), (one.culprit, other.culprit))):
        return False
    cells, other_cells = _bad_cells(one), _bad_cells(other)
    # Messages and line numbers change between releases, so compare the two failures in the same release.
    shared = cells.keys() & other_cells.keys()
    return any(_is_same_failure(one, cells[version], other, other_cells[version]) for version in shared)


def _share_a_boundary(one: Findings, other: Findings) -> bool:
    outcomes = _outcomes(one)
    if any(outcomes.get(version, outcome) != outcome for version, outcome in _outcomes(other).items()):
        return False
    ends = [(one.first_bad, other.first_bad), (one.fixed_in, other.fixed_in)]
    return bool(_boundaries(one) & _boundaries(other)) or any(a and a == b for a, b in ends)


def _boundaries(findings: Findings) -> set[tuple[str, str]]:
    return {each.versions for each in crossings(findings) if each.package == findings.package}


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


def _is_same_failure(one: Findings, cell: Cell, other: Findings, other_cell: Cell) -> bool:
    first, second = failure_in(cell, one), failure_in(other_cell, other)
    assert first and second
    operations = operations_of(one.script or ""), operations_of(other.script or "")
    if one.kind == "error" and first.error and second.error:
        same_torch = cell.packages["torch"] == other_cell.packages["torch"]
        return _is_same_error(first.error, second.error, operations, same_torch=same_torch)
    if not have_one_aspect(first, second):
        return False
    # One release can bring many unrelated wrong results, so the scripts must also compute similar things.
    if one.culprit and other.culprit:
        return _is_mostly_contained(*operations)
    return overlap_enough(*operations, total=len(operations[0] | operations[1]))


def _is_same_error(
    first: Error, second: Error, operations: tuple[set[str], set[str]], *, same_torch: bool
) -> bool:
    if not have_one_origin(first, second, same_torch=same_torch):
        return False
    if first.library_function:
        return True
    if not messages_match(first.message, second.message):
        return False
    # Dynamo names the line that it was tracing. A backend fails on the whole graph.
    on_the_line = [
        set(re.findall(r"\w+", error.user_code or "")) & used
        for error, used in zip((first, second), operations, strict=True)
    ]
    traced = first.stage == "dynamo" and all(on_the_line)
    return _is_mostly_contained(*(on_the_line if traced else operations))


def _is_mostly_contained(one: set[str], other: set[str]) -> bool:
    return one == other or overlap_enough(one, other, total=min(len(one), len(other)))


def overlap_enough(one: set[str], other: set[str], *, total: int) -> bool:
    """Return whether the operations that two scripts share make up most of `total`."""
    return len(one & other) >= MIN_OVERLAP * max(1, total)


def operations_of(script: str) -> set[str]:
    """Return the names of the external functions that a script calls, and the operators in its functions."""
    nodes = list(ast.walk(parse_python(script)))
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.Lambda)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    own |= {_last_name(node) for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)}
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    # `out.sum()` is torch's even in a script that has a variable `sum`.
    names = {_last_name(each) for each in called if _last_name(each) not in own or _is_foreign_method(each)}
    operators = {
        type(node).__name__
        for function in functions
        for node in ast.walk(function)
        if isinstance(node, ast.operator | ast.Subscript)
    }
    return (names | operators) - COMMON_CALLS - {""}


def _is_foreign_method(called: ast.expr) -> bool:
    return isinstance(called, ast.Attribute) and _last_name(called.value) != "self"


def _last_name(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def duplicates_among(findings: Findings, earlier: Iterable[tuple[str, Findings]]) -> list[DuplicateCandidate]:
    """Return the first few of the earlier issues, given as (source, verdict), that have the same bug."""
    alike = (_as_candidate(source, other) for source, other in earlier if are_alike(findings, other))
    return list(islice(alike, MOST_CANDIDATES))


def _as_candidate(source: str, findings: Findings) -> DuplicateCandidate:
    """Describe an earlier issue by those of its workarounds that can be tried on another script."""
    verified = [workaround for workaround in findings.workarounds if workaround.verified]
    overrides = [workaround.override for workaround in verified if workaround.override]
    overrides += [
        answer.attempt.override
        for answer in findings.answers
        if answer.outcome == "good" and answer.attempt.override and not answer.attempt.script
    ]
    portable = {str(override): override for override in overrides if override.arguments or override.settings}
    upgrades = [workaround for workaround in verified if workaround.changes_release]
    return DuplicateCandidate(
        source=source,
        overrides=[*portable.values()][:MOST_OVERRIDES],
        releases=[(each.package or "", each.verified_on or "") for each in upgrades[:1]],
    )


def try_candidate(candidate: DuplicateCandidate, repro: ResumedInvestigation) -> Duplicate:
    """Try a likely duplicate's workarounds on this issue's script."""
    tried = [
        _try_release(*release, repro)
        for release in candidate.releases
        if release[0] in repro.baseline.packages
    ]
    tried += [
        _try_workaround(str(override), repro, repro.baseline, override) for override in candidate.overrides
    ]
    return Duplicate(source=candidate.source, workarounds=tried)


def _try_release(package: str, version: str, repro: ResumedInvestigation) -> BorrowedWorkaround:
    title = f"pip install {package}=={version}"
    if version not in repro.plan.varying(package, repro.baseline).versions:
        return BorrowedWorkaround(title=title, works=None, is_tried=False)
    histories = [each for each in [repro.findings, *repro.findings.others] if each.package == package]
    known = (cell for history in histories for cell in history.cells if cell.packages[package] == version)
    return _try_workaround(title, repro, next(known, repro.baseline.with_release(package, version)))


def _try_workaround(
    title: str, repro: ResumedInvestigation, cell: Cell, override: Override | None = None
) -> BorrowedWorkaround:
    outcome = settled(repro.trials, cell, override)
    return BorrowedWorkaround(title=title, works=None if outcome == "other" else outcome == "good")
