"""Decides whether a test's failure has the same cause as another test's, or as an issue that is filed."""

import ast
import re
from collections.abc import Sequence

from packaging.version import Version

from repro_templates.parsing import parse_python
from workers.follow_ups.duplicates import operations_of, overlap_enough
from workers.schema.observation import Error
from workers.schema.sweep import KnownFailures
from workers.schema.triage import Cell, Findings, ProjectTest, ReportedFailure, Transition
from workers.script.editing import PARSE_ERRORS
from workers.search.resume import failures_seen
from workers.verdict.failure import Failure
from workers.verdict.own_result import is_a_check
from workers.verdict.same_failure import INNERMOST_FRAMES, are_reported_alike, messages_match, words_of


def look_alike(one: Failure, other: Failure, tests: tuple[ProjectTest, ProjectTest], sources: str) -> bool:
    """Return whether two tests' failures on the same release look alike. `sources` is their files' text."""
    if one.kind != other.kind:
        return False
    if one.error and other.error and not (is_a_check(one.error) or is_a_check(other.error)):
        return _is_same_error(one.error, other.error, sources)
    # A failed assertion or a crash says little about its cause, so only cases of one parametrised test match.
    places = [(each.error.script_lines if each.error else each.line, each.aspect) for each in (one, other)]
    return _function_of(tests[0]) == _function_of(tests[1]) and places[0] == places[1]


def have_one_cause(one: Findings, other: Findings) -> bool:
    """Return whether the verdicts on two tests point to the same cause."""
    first, second = _baseline_failure(one), _baseline_failure(other)
    if not (first and second and one.test and other.test) or _history(one) != _history(other):
        return False
    if first.error and second.error and not (is_a_check(first.error) or is_a_check(second.error)):
        same_torch = one.baseline_release == other.baseline_release
        sources = f"{one.script}\n{other.script}"
        return _is_same_error(first.error, second.error, sources, compares_stacks=same_torch)
    if _workarounds(one) != _workarounds(other):
        return False
    if look_alike(first, second, (one.test, other.test), ""):
        return True
    # One release can bring many unrelated wrong results, so the tests must also compute similar things.
    operations = [_operations(findings) for findings in (one, other)]
    total = min(map(len, operations)) if one.culprit else len(operations[0] | operations[1])
    return one.kind == other.kind and bool(one.good_releases) and overlap_enough(*operations, total=total)


def _baseline_failure(findings: Findings) -> Failure | None:
    return next(iter(failures_seen(findings, findings.baseline)), None) if findings.baseline else None


def _history(findings: Findings) -> object:
    releases = findings.package, findings.last_good, findings.first_bad, findings.next_good
    return findings.status, releases, findings.nightlies, findings.layer, findings.place, findings.culprit


def _workarounds(findings: Findings) -> list[str]:
    return [str(each.override) for each in findings.workarounds if each.override]


def _is_same_error(one: Error, other: Error, sources: str, *, compares_stacks: bool = True) -> bool:
    if (one.stage, one.type) != (other.stage, other.type):
        return False
    if compares_stacks and _stack(one) != _stack(other):
        return False
    is_same_line = one.place is not None and one.place == other.place
    messages = _message_without_values(one), _message_without_values(other)
    if is_same_line and messages_match(*messages):
        return True
    # Unrelated errors of Dynamo share most of their words, so all words but the tests' own names must agree.
    own_names = words_of(" ".join(re.findall(r"(?:class|def) (\w+)", sources)))
    return words_of(messages[0]) - own_names == words_of(messages[1]) - own_names


def _stack(error: Error) -> object:
    return error.raised_in, [(frame.file, frame.function) for frame in error.frames[:INNERMOST_FRAMES]]


def _message_without_values(error: Error) -> str:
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
        nodes = list(ast.walk(parse_python(findings.script or "")))
    except PARSE_ERRORS:  # it may use the syntax of a newer Python than ours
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
    """Return whether a filed issue has this failure of the test, and `cell` lacks that issue's fix."""
    return any(
        are_reported_alike(each.failures.get(test), failure) and not is_fixed_in(cell, each.turns)
        for each in known
    )


def is_fixed_in(cell: Cell, transitions: Sequence[Transition]) -> bool:
    """Return whether, for any package, the last of the transitions up to its version in `cell` is a fix.

    For a package that `cell` lacks, such as the watched repository itself, every transition counts.
    """
    passes = {}  # by package, after the last transition that the environment's version has reached
    for each in sorted(transitions, key=lambda each: Version(each.version)):
        installed = cell.packages.get(each.package)
        if installed is None or Version(each.version) <= Version(installed):
            passes[each.package] = each.passes
    return any(passes.values())
