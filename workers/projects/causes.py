"""Tells whether two failing tests have one cause.

Tells whether a watched test's failure has an issue. A runner asks before a search, the bot after it.
"""

import ast
import re
from collections.abc import Sequence

from packaging.version import Version

from workers.follow_ups.duplicates import MOSTLY, operations_of
from workers.schema.observation import Error
from workers.schema.sweep import KnownFailures
from workers.schema.triage import Cell, Findings, ProjectTest, ReportedFailure, Transition
from workers.script.editing import PARSE_ERRORS
from workers.search.resume import failures_seen
from workers.verdict.failure import Failure
from workers.verdict.own_result import is_a_check
from workers.verdict.same_failure import INNERMOST_FRAMES, are_reported_alike, messages_match, words_of


def look_alike(one: Failure, other: Failure, tests: tuple[ProjectTest, ProjectTest], sources: str) -> bool:
    """Tell this from one run of each test, in the same release. `sources` is the text of their files."""
    if one.kind != other.kind:
        return False
    if one.error and other.error and not (is_a_check(one.error) or is_a_check(other.error)):
        return _is_one_error(one.error, other.error, sources)
    # A failed check or a crash says little of its cause, unless one test has it with other parameters.
    places = [(each.error.script_lines if each.error else each.line, each.aspect) for each in (one, other)]
    return _function_of(tests[0]) == _function_of(tests[1]) and places[0] == places[1]


def have_one_cause(one: Findings, other: Findings) -> bool:
    """Tell this from the verdicts on two tests."""
    ours, theirs = failure_of(one), failure_of(other)
    if not (ours and theirs and one.test and other.test) or _history(one) != _history(other):
        return False
    if ours.error and theirs.error and not (is_a_check(ours.error) or is_a_check(theirs.error)):
        same_torch = one.baseline_release == other.baseline_release
        sources = f"{one.script}\n{other.script}"
        return _is_one_error(ours.error, theirs.error, sources, compares_stacks=same_torch)
    if _remedies(one) != _remedies(other):
        return False
    if look_alike(ours, theirs, (one.test, other.test), ""):
        return True
    # Many unrelated wrong results came with any one release.
    operations = [_operations(findings) for findings in (one, other)]
    shared = len(operations[0] & operations[1])
    fewest = min(map(len, operations)) if one.culprit else len(operations[0] | operations[1])
    return one.kind == other.kind and bool(one.good_releases) and shared >= MOSTLY * max(1, fewest)


def failure_of(findings: Findings) -> Failure | None:
    """Return the failure that a verdict is about."""
    return next(iter(failures_seen(findings, findings.baseline)), None) if findings.baseline else None


def _history(findings: Findings) -> object:
    releases = findings.package, findings.last_good, findings.first_bad, findings.next_good
    return findings.status, releases, findings.nightlies, findings.layer, findings.place, findings.culprit


def _remedies(findings: Findings) -> list[str]:
    return [str(each.override) for each in findings.workarounds if each.override]


def _is_one_error(one: Error, other: Error, sources: str, *, compares_stacks: bool = True) -> bool:
    if (one.stage, one.type) != (other.stage, other.type):
        return False
    if compares_stacks and _stack(one) != _stack(other):
        return False
    is_at_one_line = one.place is not None and one.place == other.place
    if is_at_one_line and messages_match(_gist(one), _gist(other)):
        return True
    # Unrelated refusals share most of their words, so all must agree but the tests' own names.
    own_names = words_of(" ".join(re.findall(r"(?:class|def) (\w+)", sources)))
    return words_of(_gist(one)) - own_names == words_of(_gist(other)) - own_names


def _stack(error: Error) -> object:
    return error.raised_in, [(frame.file, frame.function) for frame in error.frames[:INNERMOST_FRAMES]]


def _gist(error: Error) -> str:
    """Return the message without the values that Dynamo lists after a call, which differ between tests."""
    headline = error.message.strip().partition("\n")[0]
    explanation = error.advice.explanation if error.advice else None
    return re.sub(r"[\[({].*?[\])}]+", " ", f"{headline} {explanation or ''}")


def _function_of(test: ProjectTest) -> str:
    return test.id.partition("[")[0]


def _operations(findings: Findings) -> set[str]:
    """Return what the test's function calls and compiles, with the functions of its file that it names."""
    assert findings.test
    try:
        nodes = list(ast.walk(ast.parse(findings.script or "")))
    except PARSE_ERRORS:  # the syntax of a newer Python than ours
        return set()
    defined = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    imports = (node for node in nodes if isinstance(node, ast.ImportFrom))
    imported = {alias.asname or alias.name for node in imports for alias in node.names}
    test = defined.get(_function_of(findings.test).rpartition("::")[2])
    if test is None:
        return set()
    names = {node.id for node in ast.walk(test) if isinstance(node, ast.Name)}
    test.decorator_list = []
    parts = [test, *(defined[name] for name in sorted(names & defined.keys()))]
    return operations_of("\n".join(map(ast.unparse, parts))) | (names & imported)


def is_covered(test: str, failure: ReportedFailure, cell: Cell, known: Sequence[KnownFailures]) -> bool:
    return any(
        are_reported_alike(each.failures.get(test), failure) and not is_fixed_in(cell, each.turns)
        for each in known
    )


def is_fixed_in(cell: Cell, turns: Sequence[Transition]) -> bool:
    """Return whether an issue with these turns says that its failure is gone in this cell."""
    reached = [
        turn
        for turn in turns
        if turn.package not in cell.packages or Version(turn.version) <= Version(cell.packages[turn.package])
    ]
    latest = {turn.package: turn for turn in sorted(reached, key=lambda turn: Version(turn.version))}
    return any(turn.passes for turn in latest.values())
