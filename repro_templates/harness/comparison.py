"""Compares a compiled run with an eager run, call by call."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Iterator

from repro_templates.harness.closeness import Difference, Reference, difference, show
from repro_templates.harness.recording import Call, TensorCopy, Values
from repro_templates.harness.request import MOST_WRONG_VALUES, NAME_LENGTH, TEXT_LENGTH, Json

CLOSE = ("identical", "rounding")
BY_SEVERITY = (*CLOSE, "shapes-only", "unclear", "different")
ABSENT = "nothing"


@dataclass(frozen=True)
class Runs:
    """The recorded calls of each run in a trial. A run that wasn't made has an empty list."""

    eager: list[Call]
    compiled: list[Call]
    twin: list[Call]
    float64: list[Call]
    jittered: list[list[Call]]
    side_effects: bool  # whether to compare side effects too
    same_random_stream: bool  # whether the compiled run draws eager's random numbers, which Inductor doesn't


def compare_runs(runs: Runs) -> Json:
    """Return the worst difference in values, the side effects that differ, and whether float64 would help."""
    worst, worst_call = Difference("identical"), Call(None)
    side_effects: dict[str, Json] = {}
    comparable, inexact, has_raised = True, False, False
    changing: set[str] = set()
    wrong: list[str] = []
    for place, (expected, got) in enumerate(zip(runs.eager, runs.compiled)):
        has_raised |= bool(got.raised and not expected.raised)
        if has_raised and (got.raised or not got.line):  # after a failed call, the gradients are incomplete
            continue
        # A script that asks whether it is being exported, or has a polyfill, differs on purpose.
        in_step = comparable and not expected.asks_if_tracing and expected.line == got.line
        comparable = in_step and _draws_the_same(expected, got, runs.same_random_stream)
        pair = _Pair(runs, place, comparable, changing)
        differences = list(pair.differences())
        found = max(differences, key=_severity, default=worst)
        if has_raised and found.result == "different":  # the difference may only follow from the error
            found = replace(found, result="unclear")
        has_side_effects = in_step and runs.side_effects and not has_raised
        for aspect, subject, detail in pair.side_effects() if has_side_effects else ():
            effect = {"aspect": aspect, "subject": subject[:NAME_LENGTH], "detail": detail[:TEXT_LENGTH]}
            side_effects.setdefault(aspect, {**effect, "script_line": got.line, "call": got.number})
        inexact |= pair.inexact
        if found.result == "unclear" and not found.errors and worst.result == "rounding":
            break  # an earlier rounding error has probably just grown from step to step
        if _severity(found) > _severity(worst):
            worst, worst_call = found, got
        if found.result == "different":
            wrong = [each.subject for each in differences if each.result == "different" and each.subject]
            break
    comparison: Json = {
        "result": worst.result,
        "aspect": worst.aspect,
        "script_line": worst_call.line,
        "call": worst_call.number,
        "is_pure": not changing and not any(call.drew_from for call in runs.eager),
        "subject": worst.subject and worst.subject[:NAME_LENGTH],
        "wrong_values": [name[:NAME_LENGTH] for name in wrong] if len(wrong) <= MOST_WRONG_VALUES else [],
        "detail": worst.detail[:TEXT_LENGTH],
    }
    for name, error in zip(("eager_error", "compiled_error"), worst.errors or ()):
        comparison[name] = error if math.isfinite(error) else None
    return {"comparison": comparison, "side_effects": list(side_effects.values()), "inexact": inexact}


def _severity(found: Difference) -> tuple[int, float]:
    return BY_SEVERITY.index(found.result), max(found.errors or (0,))


def _draws_the_same(expected: Call, got: Call, same_stream: bool) -> bool:
    if "torch" in expected.drew_from and not same_stream:
        return False
    return all(
        (expected.generators_before.get(name), expected.generators_after[name])
        == (got.generators_before.get(name), got.generators_after.get(name))
        for name in expected.drew_from
    )


class _Pair:
    """One call as eager (`expected`) and compiled (`got`) made it, with the same call in the other runs."""

    def __init__(self, runs: Runs, place: int, comparable: bool, changing: set[str]) -> None:
        """Pair the calls at index `place`, and add to `changing` the state that eager changes."""
        self.expected, self.got, self.comparable = runs.eager[place], runs.compiled[place], comparable
        self.twin = self._same_call(runs.twin, place) or (Call(None) if runs.twin else self.expected)
        self.float64 = self._same_call(runs.float64, place)
        self.jittered = [call for run in runs.jittered if (call := self._same_call(run, place))]
        copies = [*self.expected.inputs.values(), *self.expected.results.values()]
        self.dtypes = {copy.dtype for copy in copies if isinstance(copy, TensorCopy)}
        self.dtypes |= self.expected.dtypes | (self.float64.dtypes if self.float64 else set())
        self.inexact = False
        # Inputs can drift apart: an optimizer turns the rounding of a gradient near zero into a full step.
        self.has_drifted = place > 0 and any(
            difference(value, _part(self.got, part).get(name), self.dtypes).result not in CLOSE
            for part in ("inputs", "state_before")
            for name, value in _part(self.expected, part).items()
            if isinstance(value, TensorCopy) and value.values is not None
        )
        before, after = self.expected.state_before, self.expected.state_after
        for name in {**before, **after} if not self.expected.raised else ():
            if difference(before.get(name, ABSENT), after.get(name, ABSENT), self.dtypes).aspect:
                changing.add(name)
        self.changing = sorted(changing & {*before, *after})
        self.same_inputs = self.expected.line == self.got.line and self._inputs_agree()

    def differences(self) -> Iterator[Difference]:
        expected, got, twin = self.expected, self.got, self.twin
        if not self.same_inputs:
            yield Difference("shapes-only")
        elif expected.raised and not got.raised:
            result = "different" if self.comparable and twin.raised else "unclear"
            yield Difference(result, "exception", f"eager raises {expected.raised}, compiled raises nothing")
        elif name := self._missing_result():
            side = "eager" if name in expected.results else "compiled"
            is_steady = self.comparable and expected.results.keys() == twin.results.keys()
            detail = f"{name}: only the {side} run has it"
            yield Difference("different" if is_steady else "unclear", "structure", detail, subject=name)
        elif (
            expected.line
            and not expected.raised
            and all(result is None for result in expected.results.values())
        ):
            yield self._state_difference()
        else:
            yield from (
                self._steady_difference("results", name) for name in expected.results if name in got.results
            )

    def side_effects(self) -> Iterator[tuple[str, str, str]]:
        """Yield the aspect, value's path and description of each side effect that differs from eager."""
        expected, got = self.expected, self.got
        if not self.same_inputs or expected.raised:
            return
        for aspect, values in expected.metadata.items():
            for name, value in values.items():
                compiled = got.metadata.get(aspect, {}).get(name, value)
                if compiled != value and self.twin.metadata.get(aspect, {}).get(name) == value:
                    detail = f"{_metadata(aspect, value)} in eager, {_metadata(aspect, compiled)} compiled"
                    yield aspect, name, f"{name}: {detail}"
        for name, found in self._state_changes():
            if found.result == "different":
                yield "state", name, f"{name}, after the call: {found.detail}"
        for name in sorted((expected.drew_from | got.drew_from) - {"torch"}):
            before, after = expected.generators_before.get(name), expected.generators_after.get(name)
            if before == got.generators_before.get(name) and after != got.generators_after.get(name):
                detail = f"the call leaves {name}'s random generator in another state than in eager"
                yield "generator", name, detail

    def _missing_result(self) -> str | None:
        """Return the name of a result that only one of the two runs has, if there is any."""
        expected, got = self.expected.results, self.got.results
        # A compiled backward pass gives zeros where eager leaves no gradient, which is no difference.
        zeros = {name for name, copy in got.items() if not self.got.line and _is_zero(copy)}
        names = (expected.keys() - got.keys()) | (got.keys() - expected.keys() - zeros)
        return min(names, default=None)

    def _state_difference(self) -> Difference:
        """Judge a call that returns nothing, such as an optimizer's step, by the state that it changes.

        This can only show agreement. State that differs gives "shapes-only", and `side_effects` reports it.
        """
        changes = [found for _, found in self._state_changes()]
        close = changes and all(change.result in CLOSE for change in changes)
        return max(changes, key=_severity) if close else Difference("shapes-only")

    def _state_changes(self) -> Iterator[tuple[str, Difference]]:
        """Compare only the state that eager changes, as a backend or fake kernel may count its own calls."""
        for name in self.changing:
            if self._difference("state_before", name).result in CLOSE:
                yield name, self._steady_difference("state_after", name)

    def _steady_difference(self, part: str, name: str) -> Difference:
        """Compare one value. Count a difference only if both eager runs agree, for a dtype on that alone."""
        found = self._difference(part, name)
        detail = f"{name}: {found.detail}" if part == "results" else found.detail
        found = replace(found, detail=detail, subject=name)
        if found.result == "identical":
            return found
        if found.aspect == "dtype" and self._against_eager(self.twin, part, name).aspect != "dtype":
            return found
        if self.comparable and self._is_like_eager(self.twin, part, name):
            return found
        return replace(found, result="unclear") if found.aspect == "shape" else Difference("shapes-only")

    def _difference(self, part: str, name: str) -> Difference:
        eager = _part(self.expected, part).get(name, ABSENT)
        compiled = _part(self.got, part).get(name, ABSENT)
        found = difference(eager, compiled, self.dtypes)
        are_tensors = isinstance(eager, TensorCopy) and isinstance(compiled, TensorCopy)
        if found.aspect != "value" or not are_tensors:
            return found
        self.inexact |= self.comparable
        exact, *jittered = (self._in_float64(call, part, name) for call in (self.float64, *self.jittered))
        if exact is None:
            return found
        reference = Reference(exact, [values for values in jittered if values is not None], self.has_drifted)
        return difference(eager, compiled, self.dtypes, reference)

    def _in_float64(self, call: Call | None, part: str, name: str) -> Any:
        """Return a value's float64 shadow in a float64 or jitter run, if that run matched eager."""
        if call is None or not self._is_like_eager(call, part, name):
            return None
        return getattr(_part(call, part).get(name), "float64", None)

    def _is_like_eager(self, call: Call, part: str, name: str) -> bool:
        return self._against_eager(call, part, name).result in CLOSE

    def _against_eager(self, call: Call, part: str, name: str) -> Difference:
        eager, other = _part(self.expected, part).get(name, ABSENT), _part(call, part).get(name, ABSENT)
        return Difference("identical") if call is self.expected else difference(eager, other, self.dtypes)

    def _inputs_agree(self) -> bool:
        names = self.expected.inputs.keys()
        return names == self.got.inputs.keys() and all(
            self._difference("inputs", name).result in (*CLOSE, "shapes-only") for name in names
        )

    def _same_call(self, calls: list[Call], place: int) -> Call | None:
        return calls[place] if place < len(calls) and calls[place].line == self.expected.line else None


def _part(call: Call, part: str) -> Values:
    values: Values = getattr(call, part)
    return values


def _is_zero(copy: Any) -> bool:
    return isinstance(copy, TensorCopy) and copy.values is not None and not copy.values.any()


def _metadata(aspect: str, value: Any) -> str:
    if aspect == "aliasing":
        return f"shares memory with {' and '.join(value)}" if value else "has memory of its own"
    return f"{aspect} {show(value)}"
